"""Sorting samples into bins of equal size."""

import numpy as np
import numpy.typing as npt

from keras_aradals.math.class_scores import get_array_namespace
from keras_aradals.utils.types import Array, Tensor
from keras_aradals.utils.validation import validate_integer

MAX_BINS = 10_000


def robustness_bins(distances: npt.ArrayLike, num_bins: int = 10) -> Array:
    """Sort samples into bins of equal size by their adversarial robustness.

    Args:
        distances: One distance for each sample. `inf` ranks as the most robust, and equal
            distances rank in the order given.
        num_bins: The number of bins. Their sizes differ by one sample at most.

    Returns:
        Each sample's bin, as int32. Bin 0 holds the least robust samples.

    >>> robustness_bins([0.3, float("inf"), 0.1, 0.7], num_bins=2).tolist()
    [0, 1, 0, 1]
    """
    validate_integer("num_bins", num_bins, maximum=MAX_BINS)
    values = np.asarray(distances, dtype=np.float64)
    if values.ndim != 1 or len(values) < num_bins:
        raise ValueError(
            "`distances` must hold one number for each sample, and at least one for each bin. "
            f"Received: shape {values.shape}, num_bins={num_bins}. Use more samples or fewer bins."
        )
    if np.isnan(values).any():
        raise ValueError(
            f"`distances` must not hold NaN. Received: NaN at index {np.isnan(values).argmax()}. "
            "Give `inf` to a sample that could not be flipped."
        )
    return assign_bins_by_order(np.argsort(values, kind="stable"), num_bins)


def assign_bins_by_order(order: Array, num_bins: int) -> Array:
    """Return each sample's bin, given the sample indices from the least to the most robust."""
    bins = np.empty(len(order), np.int32)
    bins[order] = np.arange(len(order)) * num_bins // max(1, len(order))
    return bins


def assign_bins_by_margin(margins: Tensor, num_bins: Tensor) -> Tensor:
    """Return equal-sized bins in ascending order of `margins`, for an array or a tensor."""
    xp = get_array_namespace(margins)
    return (2 * xp.argsort(xp.argsort(margins)) + 1) * num_bins // (2 * xp.shape(margins)[0])


def compute_bin_means(
    values: Array, bins: Array, num_bins: int, weights: Array | None = None
) -> Array:
    """Return the weighted mean of `values` in each bin, or NaN for an empty bin."""
    totals = np.bincount(bins, values if weights is None else values * weights, num_bins)
    mass = np.bincount(bins, weights, num_bins)
    return np.divide(totals, mass, out=np.full(num_bins, np.nan), where=mass > 0)
