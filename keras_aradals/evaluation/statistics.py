"""The sufficient statistics of the audit's tests. Their size does not grow with the data."""

import functools
import math
from typing import Any

import numpy as np
from scipy import sparse

from keras_aradals.evaluation.events import EventCounts
from keras_aradals.math.reliability import Reliability
from keras_aradals.metrics.calibration import DEFAULT_NUM_BINS
from keras_aradals.metrics.sums import assign_bins, sum_segments
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Array

# The bins narrow towards 0 and 1, where a rare class and a confident model have their samples.
BIN_EDGES = np.array([0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1])
MIN_CONFIDENCES = (0, 0.9, 0.99, 0.999, 0.9999)
_NUM_BINS = len(BIN_EDGES) - 1
_BIN_BY_PERCENT = np.searchsorted(100 * BIN_EDGES[1:-1], np.arange(101) + 0.5)
# A confidence that was rounded to 1 does not claim that an error is impossible.
_MIN_ERROR_PROBABILITY = 1e-5
_FLOAT32_ROUNDING = 1e-6


class CalibrationStatistics:
    """Event counts for all audited predictions, or for a subset of them.

    In a multi-label task each label takes the role of a class.

    Attributes:
        num_samples: The number of samples with a counted prediction.
        is_clustered: Whether a sample has several predictions.
        tables: `EventCounts` by name. `errors` has the shape `(MIN_CONFIDENCES,)`, and
            `class_errors` `(labels * classes, MIN_CONFIDENCES)`, by predicted class. The
            occurrences of the classes are in `class_bins`, of shape `(classes, probability bins)`,
            and in its margins `base_rates` and `pooled_bins`. `confidence_bins` counts the correct
            predictions in the bins of the ECE.
    """

    def __init__(self) -> None:
        self.num_samples, self.is_clustered, self.is_multilabel = 0, False, False
        self.tables: dict[str, EventCounts] = {}
        self._bin_moments: Any = 0.0

    def add(self, batch: PredictionBatch, is_selected: Array | None = None) -> None:
        """Add the rows of `batch` that have weight and, if it is given, `is_selected`."""
        is_counted = batch.is_counted if is_selected is None else batch.is_counted & is_selected
        if not is_counted.any():
            return
        rows = slice(None) if is_counted.all() else np.flatnonzero(is_counted)
        self.is_clustered = bool(batch.prediction_shape)
        self.is_multilabel = batch.task.has_independent_labels
        confidence, correct = batch.confidence[rows].clip(0, 1), batch.correct[rows]
        zeros = np.zeros(len(correct), np.intp)
        # Independent predictions need no sums by sample, so they all count as sample 0.
        samples = zeros
        if self.is_clustered:
            samples = np.r_[0, np.cumsum(np.diff(batch.sample_indices[rows]) > 0)]
        self.num_samples += int(samples[-1]) + 1 if self.is_clustered else len(correct)
        self._add_reliability(samples, confidence, correct)
        errors = _sum_errors(samples, zeros, 1, confidence, correct)
        self._add_table("errors", errors[:, :, 0], self.is_clustered)

        # A sample has one prediction for each label, so a label's predictions are independent.
        label_indices = batch.label_indices[rows] if self.is_multilabel else zeros
        samples = samples if batch.task.has_positions else zeros
        add_table = functools.partial(self._add_table, is_clustered=batch.task.has_positions)
        num_labels, first_class = batch.task.num_labels, int(self.is_multilabel)
        predicted = label_indices * batch.num_classes + batch.predicted[rows]
        num_predicted = num_labels * batch.num_classes
        add_table(
            "class_errors", _sum_errors(samples, predicted, num_predicted, confidence, correct)
        )
        sums = _sum_occurrences(
            samples * num_labels + label_indices,
            (samples[-1] + 1) * num_labels,
            batch.probabilities[rows, first_class:],
            batch.labels[rows] - first_class,
        ).reshape(4, samples[-1] + 1, -1, _NUM_BINS)
        add_table("class_bins", sums)
        add_table("base_rates", sums.sum(axis=3))
        add_table("pooled_bins", sums.sum(axis=2))

    def _add_table(self, name: str, sums: Array, is_clustered: bool) -> None:
        counts = EventCounts.from_sample_sums(sums, is_clustered)
        self.tables[name] = EventCounts(*np.add(counts, self.tables.get(name, 0)))

    def _add_reliability(self, samples: Array, confidence: Array, correct: Array) -> None:
        cells = samples * DEFAULT_NUM_BINS + assign_bins(confidence, DEFAULT_NUM_BINS)
        shape = (samples[-1] + 1, DEFAULT_NUM_BINS)
        sums = _sum_cells(cells, shape, [None, correct, confidence, confidence * (1 - confidence)])
        self._add_table("confidence_bins", sums, self.is_clustered)
        counts_and_gaps = np.hstack([sums[0], sums[2] - sums[1]])
        self._bin_moments += counts_and_gaps.T @ counts_and_gaps

    @property
    def reliability(self) -> Reliability:
        bins = self.tables["confidence_bins"]
        return Reliability.from_sums(bins.trials, -bins.gaps, bins.observed)

    def compute_gap_covariance(self) -> Array | None:
        """Return the cluster-robust covariance of `reliability.gaps`, or None if it is binomial."""
        if not self.is_clustered:
            return None
        bins = self.tables["confidence_bins"]
        # A sample's residual in a bin is its gap less the bin's mean gap for each prediction.
        residuals = np.hstack(
            [np.diag(bins.gaps / np.maximum(bins.trials, 1)), np.eye(DEFAULT_NUM_BINS)]
        )
        covariance = residuals @ self._bin_moments @ residuals.T
        covariance *= self.num_samples / max(1, self.num_samples - 1)
        return covariance + np.diag((bins.variance - covariance.diagonal()).clip(0))


def _sum_cells(cells: Array, shape: tuple[int, ...], columns: list[Array | None]) -> Array:
    """Return each column's sums by flat cell index, of shape `(len(columns), *shape)`."""
    return sum_segments(columns, cells, math.prod(shape)).astype(float).reshape(-1, *shape)


def _sum_errors(
    samples: Array, classes: Array, num_classes: int, confidence: Array, correct: Array
) -> Array:
    """Return event sums of errors, of shape `(4, samples, num_classes, MIN_CONFIDENCES)`."""
    levels = np.zeros(len(confidence), np.uint8)
    for min_confidence in MIN_CONFIDENCES[1:]:
        levels += confidence >= min_confidence - _FLOAT32_ROUNDING
    shape = (samples[-1] + 1, num_classes, len(MIN_CONFIDENCES))
    cells = (samples * num_classes + classes) * shape[2] + levels
    expected = np.maximum(1 - confidence, _MIN_ERROR_PROBABILITY, dtype=float)
    sums = _sum_cells(cells, shape, [None, ~correct, expected, expected * (1 - expected)])
    return sums[..., ::-1].cumsum(axis=-1)[..., ::-1]


def _sum_occurrences(units: Array, num_units: int, probabilities: Array, labels: Array) -> Array:
    """Return event sums of each column's class, of shape `(4, num_units, columns, bins)`."""
    num_rows, width = probabilities.shape
    # Most entries are in the lowest bin, which gets what the other bins leave of the totals.
    is_low = probabilities < BIN_EDGES[1]
    rows, columns = np.divmod(np.flatnonzero(~is_low), width)
    values = probabilities[rows, columns].astype(float).clip(0, 1)
    bins = np.maximum(_BIN_BY_PERCENT[(100 * values + _FLOAT32_ROUNDING * 10).astype(np.intp)], 1)
    cells = (units[rows] * width + columns) * _NUM_BINS + bins
    events = [None, labels[rows] == columns, values, values * (1 - values)]
    sums = _sum_cells(cells, (num_units, width, _NUM_BINS), events)

    has_class = labels >= 0
    occurrences = np.bincount((units * width + labels)[has_class], minlength=num_units * width)
    sums[0, ..., 0] = np.bincount(units, minlength=num_units)[:, None] - sums[0].sum(axis=-1)
    sums[1, ..., 0] = occurrences.reshape(num_units, width) - sums[1].sum(axis=-1)
    indicator = sparse.csc_array(
        (np.ones(num_rows, probabilities.dtype), units, np.arange(num_rows + 1)),
        shape=(num_units, num_rows),
    )
    # Below 1%, the variance `p * (1 - p)` is taken as `p`.
    sums[2:, ..., 0] = indicator @ (probabilities * is_low)
    return sums
