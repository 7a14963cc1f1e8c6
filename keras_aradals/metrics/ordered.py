"""Metrics of the confidences' order, computed from a fine histogram in place of a sort."""

import numpy as np

from keras_aradals.math.class_scores import cast, get_array_namespace
from keras_aradals.metrics.base import StreamingMetric, register
from keras_aradals.metrics.calibration import DEFAULT_NUM_BINS, BinnedMetric, compute_gaps
from keras_aradals.metrics.sums import assign_bins, divide_safely, get_weights, sum_by_bin
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Array, Tensor

# Confidences concentrate near 1, so the cells have equal width in log-odds, up to float32's limit.
_NUM_CELLS, _MIN_LOG_ODDS, _MAX_LOG_ODDS = 2048, -10.0, 17.0
_MAX_CELL_WIDTH = (_MAX_LOG_ODDS - _MIN_LOG_ODDS) / _NUM_CELLS / 4


def sum_confidence_cells(batch: PredictionBatch, columns: list[Tensor]) -> Tensor:
    """Return `sum_by_bin` over the histogram's cells, from the least confident to the most."""
    xp = get_array_namespace(batch.scores)
    log_odds = xp.log(batch.confidence / xp.maximum(1 - batch.confidence, 1e-9))
    positions = (log_odds - _MIN_LOG_ODDS) / (_MAX_LOG_ODDS - _MIN_LOG_ODDS)
    return sum_by_bin(batch, columns, assign_bins(positions, _NUM_CELLS), _NUM_CELLS)


def _compute_fractions_below_edges(mass: Tensor, num_bins: int) -> Tensor:
    """Return the fraction of each cell below each inner bin edge, as `(num_bins - 1, cells)`."""
    xp = get_array_namespace(mass)
    cumulative = xp.cumsum(mass)
    edges = xp.arange(1, num_bins, dtype="float32") / num_bins * cumulative[-1]
    return xp.clip(divide_safely(xp, edges[:, None] - (cumulative - mass), mass), 0, 1)


def compute_ace(mass: Tensor, gaps: Tensor, num_bins: int = DEFAULT_NUM_BINS) -> Tensor:
    """Return the calibration error over equal-mass bins, from each cell's weight and gap."""
    xp = get_array_namespace(mass)
    below = xp.sum(_compute_fractions_below_edges(mass, num_bins) * gaps, axis=1)
    cumulative = xp.concatenate([xp.zeros((1,)), below, xp.sum(gaps, keepdims=True)])
    return divide_safely(xp, xp.sum(xp.abs(cumulative[1:] - cumulative[:-1])), xp.sum(mass))


def compute_aurc(mass: Tensor, errors: Tensor, counts: Tensor) -> Tensor:
    """Return the AURC from each cell's weight, errors and row count, most confident first."""
    xp = get_array_namespace(mass)
    # The fraction of a cell that follows its average row, which is 0 for a single row.
    following = divide_safely(xp, counts - 1, 2 * counts)
    risk = divide_safely(
        xp, xp.cumsum(errors) - following * errors, xp.cumsum(mass) - following * mass
    )
    return divide_safely(xp, xp.sum(mass * risk), xp.sum(mass))


def compute_risk_coverage(counts: Array, errors: Array, num_points: int = 200) -> dict[str, Array]:
    """Return the risk-coverage curve from each cell's rows and errors, most confident first."""
    accepted, cumulative_errors = (np.r_[0, np.cumsum(values)] for values in (counts, errors))
    points = np.unique(np.ceil(np.linspace(0, accepted[-1], num_points + 1)[1:]))
    log_odds = np.linspace(_MAX_LOG_ODDS, _MIN_LOG_ODDS, _NUM_CELLS + 1)
    return {
        "coverage": points / accepted[-1],
        "risk": np.interp(points, accepted, cumulative_errors) / points,
        "threshold": 1 / (1 + np.exp(-log_odds[accepted.searchsorted(points)])),
    }


@register
class AdaptiveCalibrationError(BinnedMetric):
    """The expected calibration error over bins of equal mass, logged as "ace".

    It takes the arguments of `ExpectedCalibrationError`. Confidences are counted in 2,048 cells,
    and a cell that contains a bin edge is split in proportion.
    """

    default_name = "ace"

    def _get_sums_shape(self) -> tuple[int, int]:
        return 2, _NUM_CELLS

    def _compute_sums(self, batch: PredictionBatch) -> Tensor:
        return sum_confidence_cells(batch, [compute_gaps(batch)])

    def _compute_value(self, sums: Tensor) -> Tensor:
        return compute_ace(sums[0], sums[1], self.num_bins)

    def error_bound(self) -> float:
        """Return an upper bound on the difference from the value that an exact sort gives."""
        mass = self._read_sums()[0][0]
        fractions = _compute_fractions_below_edges(mass, self.num_bins)
        # The gaps of a split cell's rows differ by at most 1, and they count in two bins.
        bound = 2 * (1 + _MAX_CELL_WIDTH) * np.sum(fractions * (1 - fractions) * mass)
        return float(divide_safely(np, bound, mass.sum()))


@register
class AURC(StreamingMetric):
    """The area under the risk-coverage curve: the mean error rate among the k most confident rows.

    Confidences are counted in 2,048 cells, within which the errors count as evenly spread.

    Args:
        from_logits: Whether `y_pred` holds logits, as opposed to probabilities.
        task: As in `ExpectedCalibrationError`.
        ignore_class: A label whose predictions are excluded.
        name: The key in the logs. The default is "aurc".
    """

    default_name = "aurc"

    def _get_sums_shape(self) -> tuple[int, int]:
        return 3, _NUM_CELLS

    def _compute_sums(self, batch: PredictionBatch) -> Tensor:
        xp = get_array_namespace(batch.scores)
        # The weighted sum of inverse weights is the row count.
        columns = [1 - cast(batch.correct, "float32"), divide_safely(xp, 1.0, get_weights(batch))]
        return xp.flip(sum_confidence_cells(batch, columns), axis=1)

    def _compute_value(self, sums: Tensor) -> Tensor:
        return compute_aurc(sums[0], sums[1], sums[2])

    def error_bound(self) -> float:
        """Return an upper bound on the difference from the value that an exact sort gives."""
        mass, errors, counts = self._read_sums()[0]
        accepted, cumulative_errors = mass.cumsum(), errors.cumsum()
        # The risk within a cell is highest if its errors come first, and lowest if last.
        highest = divide_safely(np, cumulative_errors, accepted - mass + errors)
        lowest = divide_safely(np, cumulative_errors - errors, accepted - errors)
        bound = np.sum(mass * (highest - lowest), where=counts > 1.5)
        return float(divide_safely(np, bound, mass.sum()))
