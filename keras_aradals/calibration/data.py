"""The held-out logits, labels and weights that a calibrator is fitted to."""

import dataclasses
from functools import cached_property
from typing import Any, Self

import numpy as np

from keras_aradals.math.class_scores import compute_top_margin
from keras_aradals.math.reliability import find_top_class, split_row_blocks
from keras_aradals.utils.types import Array


def compute_odds(logits: Array, inverse_temperature: Any) -> Array:
    """Return `exp(inverse_temperature * logits)`, for logits that are at most 0."""
    scaled = logits * inverse_temperature
    # Below -60, `exp` takes a slow path to subnormal numbers.
    return np.exp(np.maximum(scaled, -60, out=scaled), out=scaled)


def normalize_weights(weights: Array) -> Array:
    """Scale `weights` to sum to Kish's effective sample size, so that their unit has no effect."""
    weights = weights / weights.max().astype(float)
    return weights * (weights.sum() / (weights @ weights))


@dataclasses.dataclass(frozen=True)
class CalibrationData:
    """One row for each prediction. In a multi-label task, each sample's rows are adjacent.

    Attributes:
        logits: Float32 of shape `(rows, classes)`, with the maximum 0 in each row.
        labels: Each row's class index.
        weights: Each row's weight. Their sum is the effective number of independent rows.
        num_labels: The number of labels of a multi-label task, and otherwise 1.
        sample_indices: Each row's image or sequence in a segmentation task, and otherwise None.
    """

    logits: Array
    labels: Array
    weights: Array
    num_labels: int = 1
    sample_indices: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        return self.logits.shape[1]

    def take_rows(self, rows: slice | Array) -> Self:
        """Return the given rows as data of one label."""
        indices = None if self.sample_indices is None else self.sample_indices[rows]
        return type(self)(self.logits[rows], self.labels[rows], self.weights[rows], 1, indices)

    def subsample_rows(self, max_scores: int) -> Self:
        """Return about `max_scores` logits in random rows, but no fewer than 500 rows."""
        count = max(500, max_scores // self.num_classes)
        rows = np.flatnonzero(self.weights)
        if len(rows) > count:
            rows = np.random.default_rng(0).choice(rows, count, replace=False)
        return self.take_rows(rows)

    def reweight_classes(self, prior: Array | None) -> Self:
        """Return the same rows, with weights under which the class distribution is any `prior`."""
        if prior is None:
            return self
        weights = self.weights * (prior / np.maximum(self.class_counts[0], 1e-30))[self.labels]
        ratio = normalize_weights(weights).sum() / normalize_weights(self.weights).sum()
        return dataclasses.replace(self, weights=weights / weights.sum() * self.size * ratio)

    @cached_property
    def size(self) -> float:
        """The effective number of independent rows."""
        return float(self.weights.sum())

    @cached_property
    def class_counts(self) -> Array:
        """The sum of the weights of each class, in shape `(num_labels, classes)`."""
        cells = np.arange(len(self)) % self.num_labels * self.num_classes + self.labels
        counts = np.bincount(cells, self.weights, self.num_labels * self.num_classes)
        return counts.reshape(self.num_labels, -1)

    @property
    def class_rates(self) -> Array:
        """`class_counts` as distributions, with Laplace smoothing."""
        return (self.class_counts + 1) / (self.class_counts + 1).sum(axis=1, keepdims=True)

    @cached_property
    def label_logits(self) -> Array:
        return self.logits[np.arange(len(self)), self.labels].astype(float)

    @cached_property
    def predicted(self) -> Array:
        return find_top_class(self.logits)[0]

    @cached_property
    def margins(self) -> Array:
        blocks = [compute_top_margin(self.logits[rows]) for rows in split_row_blocks(self.logits)]
        return np.concatenate(blocks).astype(float)

    @cached_property
    def median_margin(self) -> float:
        """The median of the positive gaps between the top two logits."""
        margins = self.margins[self.margins > 0]
        return max(float(np.median(margins)), 1e-3) if len(margins) else 1.0

    @cached_property
    def error_count(self) -> float:
        return float(self.weights @ (self.predicted != self.labels))

    def compute_likelihoods(self, inverse_temperature: float) -> Array:
        """Return each row's probability of its label under a temperature."""
        scale, ones = np.float32(inverse_temperature), np.ones(self.num_classes, np.float32)
        blocks = split_row_blocks(self.logits)
        totals = np.concatenate([compute_odds(self.logits[rows], scale) @ ones for rows in blocks])
        return np.exp(np.maximum(inverse_temperature * self.label_logits, -60)) / totals
