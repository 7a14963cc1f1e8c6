"""The statistics that a monitor computes for each sample, and their aggregate over many samples."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from keras_aradals.math.class_scores import cast, get_array_namespace
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Array, Tensor

NUM_POSITIONS = 1024
# One random point in each of `NUM_POSITIONS` strata. Evenly spaced points would alias with an
# image's width. Saved monitors rely on these values, so the generator is the frozen legacy one.
_POSITIONS = np.float32(
    (np.arange(NUM_POSITIONS) + np.random.RandomState(0).uniform(0, 0.99, NUM_POSITIONS))
    / NUM_POSITIONS
)
# The mean distances of a class with fewer samples are not stored.
_MIN_CLASS_COUNT = 5


def sample_positions(values: Tensor) -> Tensor:
    """Reduce `(samples, ..., columns)` to `(samples, NUM_POSITIONS, columns)`."""
    xp = get_array_namespace(values)
    rows = xp.reshape(values, (xp.shape(values)[0], -1, values.shape[-1]))
    count = np.float32(rows.shape[1]) if xp is np else xp.cast(xp.shape(rows)[1], "float32")
    return xp.take(rows, cast(xp.multiply(_POSITIONS, count), "int32"), axis=1)


def create_batch(
    task: Task, logits: Tensor, mask: Tensor = None, labels: Tensor = None
) -> PredictionBatch:
    """Flatten logits, their padding mask and class indices, at a bounded number of positions."""
    if task.has_positions:
        logits = sample_positions(logits)
        mask, labels = (
            None if values is None else sample_positions(values[..., None])[..., 0]
            for values in (mask, labels)
        )
    return PredictionBatch.from_class_scores(logits, True, task, labels, mask)


def compute_tempered_confidence(batch: PredictionBatch, temperature: float) -> Tensor:
    xp = get_array_namespace(batch.scores)
    return 1 / xp.sum(xp.exp(batch.logits / temperature), axis=1)


class SampleSummary(NamedTuple):
    """The predictions of each sample, averaged over its labels or positions.

    Attributes:
        mean_confidence: The probability of the predicted class, of shape `(samples,)`.
        estimated_accuracy: The same at the monitor's temperature.
        class_fractions: The fraction of predictions in each class, of shape `(samples, classes)`.
            For a multi-label task, whether each label is predicted.
    """

    mean_confidence: Tensor
    estimated_accuracy: Tensor
    class_fractions: Tensor

    @classmethod
    def from_batch(cls, batch: PredictionBatch, temperature: float) -> Self:
        """Summarize arrays or tensors. Predictions with the weight 0 are left out."""
        xp, shape = get_array_namespace(batch.scores), (-1, batch.predictions_per_sample)
        weights = xp.ones_like(batch.confidence) if batch.weights is None else batch.weights
        weights = xp.reshape(weights, shape)
        weights = weights / xp.maximum(xp.sum(weights, axis=1, keepdims=True), 1)
        confidence, accuracy = (
            xp.sum(xp.reshape(values, shape) * weights, axis=1)
            for values in (batch.confidence, compute_tempered_confidence(batch, temperature))
        )
        predicted = cast(xp.reshape(batch.predicted, shape), "int32")
        if batch.task.has_independent_labels:
            return cls(confidence, accuracy, cast(predicted, "float32"))
        one_hot = xp.equal(predicted[..., None], np.arange(batch.num_classes, dtype=np.int32))
        fractions = xp.matmul(weights[:, None], cast(one_hot, "float32"))[:, 0]
        return cls(confidence, accuracy, fractions)


class SampleStatistics(NamedTuple):
    """What the drift tests read of a set of samples. The order within a column has no meaning.

    Attributes:
        distances: Each feature group's distance and then their mean: `(samples, groups + 1)`.
        deviations: The mean absolute distance, of shape `(samples,)`, as `confidence`.
        class_fractions: Those of `SampleSummary` if the task has positions, or else no columns.
        class_counts: The sum of the class fractions, of shape `(classes,)`.
        class_distance_sums: The distances summed by predicted class: `(classes, groups)`.
        accuracy_sum: The sum of the estimated accuracies.
    """

    distances: Array
    deviations: Array
    confidence: Array
    class_fractions: Array
    class_counts: Array
    class_distance_sums: Array
    accuracy_sum: Array

    @classmethod
    def from_summary(cls, task: Task, summary: SampleSummary, distances: Array) -> Self:
        fractions = summary.class_fractions
        return cls(
            np.column_stack([distances, distances.mean(axis=1)]),
            np.abs(distances).mean(axis=1),
            summary.mean_confidence,
            fractions if task.has_positions else np.empty((len(fractions), 0)),
            fractions.sum(axis=0, dtype=float),
            (fractions.T @ distances).astype(float),
            summary.estimated_accuracy.sum(dtype=float),
        )

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        fields = list(zip(*parts, strict=True))
        return cls(*map(np.concatenate, fields[:4]), *map(sum, fields[4:]))

    @property
    def num_samples(self) -> int:
        return len(self.confidence)

    @property
    def mean_distances(self) -> Array:
        return self.distances[:, :-1].mean(axis=0, dtype=float)

    def anonymize(self) -> Self:
        """Sort each column separately and pool small classes, so that no sample's row remains."""
        counts = self.class_counts[:, None]
        pooled_sums = counts * self.mean_distances
        sums = np.where(counts < _MIN_CLASS_COUNT, pooled_sums, self.class_distance_sums)
        columns = {name: np.sort(getattr(self, name), axis=0) for name in self._fields[:4]}
        return self._replace(class_distance_sums=sums, **columns)
