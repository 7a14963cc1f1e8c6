"""The statistics of one validation pass: the confidence gap by bin, and the best temperature."""

from typing import NamedTuple, Self

import numpy as np
from keras import ops
from scipy import interpolate, special

from keras_aradals.math.binning import compute_bin_means
from keras_aradals.utils.types import Array, Tensor

# The factors of the logits at which each prediction's NLL is recorded. The middle one is 1.
SCALES = (2.0 ** np.linspace(-3, 3, 13)).astype(np.float32)
_FINE_LOG_SCALES = np.linspace(-3, 3, 601) * np.log(2)
# The matrix that interpolates values at `SCALES` to the fine grid, by a cubic spline.
_SPLINE = interpolate.CubicSpline(np.log(SCALES), np.eye(len(SCALES)))(_FINE_LOG_SCALES)


def compute_scaled_scores(logits: Tensor, class_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the confidence `(rows,)`, and the NLL `(rows, len(SCALES))` at each logit scale."""
    scales = ops.convert_to_tensor(SCALES)
    if logits.shape[1] == 2:
        # The same as below, without reductions over two classes, which XLA does not fuse.
        odds = ops.clip(logits[:, 1] - logits[:, 0], -1e6, 1e6)
        error_odds = ops.where(class_indices > 0, -odds, odds)
        return ops.sigmoid(ops.abs(odds)), ops.softplus(error_odds[:, None] * scales)
    logits = ops.maximum(logits - ops.max(logits, axis=1, keepdims=True), -1e6)
    partitions = ops.sum(ops.exp(logits[:, None] * scales[:, None]), axis=2)
    label_logits = ops.take_along_axis(logits, class_indices[:, None], axis=1)
    return 1 / partitions[:, len(SCALES) // 2], ops.log(partitions) - label_logits * scales


class BinStatistics(NamedTuple):
    """The mean confidence, the accuracy and the row count of each validation bin."""

    confidence: Array
    accuracy: Array
    count: Array  # type: ignore[assignment]

    @classmethod
    def create_empty(cls, num_bins: int) -> Self:
        return cls(np.full(num_bins, np.nan), np.full(num_bins, np.nan), np.zeros(num_bins, int))

    @classmethod
    def from_records(cls, records: dict[str, Array], bins: Array, num_bins: int) -> Self:
        """Rows with a negative bin are unranked. An empty bin gets the means of all rows."""
        is_ranked, weights = bins >= 0, records["weight"]

        def compute_means(values: Array) -> Array:
            means = compute_bin_means(
                values[is_ranked], bins[is_ranked], num_bins, weights[is_ranked]
            )
            return np.nan_to_num(means, nan=np.average(values.astype(float), weights=weights))

        count = np.bincount(bins[is_ranked], minlength=num_bins)
        return cls(compute_means(records["confidence"]), compute_means(records["correct"]), count)


class TemperatureFit(NamedTuple):
    """Temperature scaling (Guo et al., 2017) on the validation rows, under one weighting.

    Attributes:
        nll: The least mean NLL over the logit scales.
        prior_nll: The NLL of always predicting the class frequencies.
        log_scale: The logarithm of the scale with the least NLL.
        regularized_log_scale: The same with one more error, which keeps it finite.
    """

    nll: float
    prior_nll: float
    log_scale: float
    regularized_log_scale: float

    @classmethod
    def from_records(cls, records: dict[str, Array], weights: Array) -> Self:
        weights = weights / weights.sum(dtype=float)
        nll = weights @ records["scaled_nll"]
        # The extra error is a row of average weight whose label is the runner-up class.
        margins = records["margin"].clip(max=1e6)
        error_nll = (weights @ margins) * SCALES + [
            weights @ np.log1p(np.exp(np.maximum(-scale * margins, -30))) for scale in SCALES
        ]
        curves = np.stack([nll, nll + (weights @ weights) * error_nll], axis=1)
        curves = _SPLINE @ np.log(curves + 1e-9)
        prior_nll = special.entr(np.bincount(records["label"], weights)).sum()
        log_scales = _FINE_LOG_SCALES[curves.argmin(axis=0)]
        return cls(float(np.exp(curves[:, 0].min())), prior_nll, *log_scales)


def choose_logit_scale(fits: list[TemperatureFit]) -> float:
    """Return the scale nearest to 1 within the range that the `fits` span."""
    log_scales = [scale for fit in fits for scale in (fit.log_scale, fit.regularized_log_scale)]
    return float(np.exp(np.clip(0, min(log_scales), max(log_scales))))
