"""Predictions of any task as flat rows."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from keras_aradals.math.class_scores import are_probabilities, cast, get_array_namespace
from keras_aradals.math.reliability import find_top_class
from keras_aradals.tasks.base import Shape, Task
from keras_aradals.tasks.multiclass import MulticlassTask
from keras_aradals.utils.types import Array, Tensor

# The label of an out-of-scope sample. It equals no predicted class.
UNKNOWN_CLASS = -1
# Finite substitutes for a logit that is masked with -inf, and for a probability of exactly 0.
_MIN_LOGIT, _MIN_PROBABILITY = -1e6, float(np.finfo(np.float32).tiny)


@dataclasses.dataclass(frozen=True)
class PredictionBatch:
    """One row for each prediction, with each sample's rows adjacent, as arrays or tensors.

    Attributes:
        scores: Logits or probabilities of shape `(predictions, num_classes)`.
        labels: Each row's class index, or None for unlabelled data. An ignored row has class 0.
        weights: Each row's weight, 0 for padding and `ignore_class`. None means all 1.
        prediction_shape: How one sample's rows are arranged: `()`, `(labels,)`, `(height, width)`.
    """

    task: Task
    scores: Tensor
    from_logits: bool
    labels: Tensor = None
    weights: Tensor = None
    prediction_shape: Shape = ()

    @classmethod
    def from_class_scores(
        cls,
        scores: Tensor,
        from_logits: bool = True,
        task: Task | None = None,
        labels: Tensor = None,
        weights: Tensor = None,
        **fields: Any,
    ) -> Self:
        """Flatten class scores of shape `(samples, *prediction_shape, num_classes)`.

        Args:
            task: By default, multiclass.
            labels: Class indices of shape `(samples, *prediction_shape)`.
            weights: One for each sample, or for each prediction.
        """
        xp, task = get_array_namespace(scores), task or MulticlassTask(scores.shape[-1])
        if weights is not None:
            while len(weights.shape) < len(scores.shape):
                weights = weights[..., None]
            weights = weights[..., 0] * xp.ones_like(scores[..., 0], "float32")
        if labels is not None and task.ignore_class is not None:
            is_counted = xp.not_equal(labels, task.ignore_class)
            labels = xp.where(is_counted, labels, 0)
            weights = cast(is_counted, "float32") * (1 if weights is None else weights)
        labels, weights = (None if v is None else xp.reshape(v, (-1,)) for v in (labels, weights))
        rows = xp.reshape(scores, (-1, scores.shape[-1]))
        return cls(task, rows, from_logits, labels, weights, tuple(scores.shape[1:-1]), **fields)

    @classmethod
    def from_outputs(
        cls,
        task: Task,
        y_pred: Tensor,
        from_logits: bool,
        y_true: Tensor = None,
        sample_weight: Tensor = None,
    ) -> Self:
        """Flatten outputs, labels and weights in the shapes that a Keras loss or metric gets."""
        if y_true is not None:
            task.check_label_shape(y_true.shape, y_pred.shape)
            y_true = task.to_class_indices(y_true, y_pred.shape)
        weights = None if sample_weight is None else cast(sample_weight, "float32")
        scores = task.to_class_scores(y_pred, from_logits)
        return cls.from_class_scores(scores, from_logits, task, y_true, weights)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Join batches of arrays. Fields other than the rows are those of the last batch."""
        if len(batches) == 1:
            return batches[0]
        if len(shapes := {batch.prediction_shape for batch in batches}) > 1:
            raise ValueError(
                f"All batches must have predictions of one shape. Received: {sorted(shapes)}. "
                "Pad or resize the inputs."
            )
        rows: dict[str, Any] = {
            name: np.concatenate([getattr(batch, name) for batch in batches])
            for name in batches[0]._row_fields
        }
        return dataclasses.replace(batches[-1], **rows)

    def take_samples(self, indices: slice | Array, positions: Array | None = None) -> Self:
        """Return the samples at `indices`, with all their rows or those at flat `positions`."""
        fields: dict[str, Any] = {} if positions is None else {"prediction_shape": positions.shape}
        for name, values in self._row_fields.items():
            rows = values.reshape(self.num_samples, -1, *values.shape[1:])[indices]
            rows = rows if positions is None else rows.take(positions, axis=1)
            fields[name] = rows.reshape(-1, *values.shape[1:])
        return dataclasses.replace(self, **fields)

    @property
    def _row_fields(self) -> dict[str, Tensor]:
        fields = {"scores": self.scores, "labels": self.labels, "weights": self.weights}
        return {name: values for name, values in fields.items() if values is not None}

    def unflatten(self, values: Tensor) -> Tensor:
        """Reshape `(predictions, ...)` to `(samples, *prediction_shape, ...)`."""
        shape = (-1, *self.prediction_shape, *values.shape[1:])
        return get_array_namespace(values).reshape(values, shape)

    @property
    def num_classes(self) -> int:
        return self.scores.shape[1]

    @property
    def predictions_per_sample(self) -> int:
        return math.prod(self.prediction_shape)

    @property
    def num_samples(self) -> int:
        return self.scores.shape[0] // self.predictions_per_sample

    @property
    def is_counted(self) -> Array:
        """Whether each row of an array is neither padding nor of `ignore_class`."""
        return np.ones(len(self.scores), bool) if self.weights is None else self.weights > 0

    @property
    def sample_indices(self) -> Tensor:
        """Each row's sample, which is the independent unit of every test and guarantee."""
        return self._row_indices // self.predictions_per_sample

    @property
    def label_indices(self) -> Tensor:
        """Each row's label in a multi-label task, and otherwise 0."""
        return self._row_indices % self.task.num_labels

    @property
    def _row_indices(self) -> Tensor:
        xp = get_array_namespace(self.scores)
        return xp.arange(xp.shape(self.scores)[0], dtype="int32")

    def find_valid_rows(self) -> Array:
        """Return whether each row of an array is a distribution, or logits with a finite top."""
        if self.from_logits:
            return np.isfinite(self._top[1])
        return are_probabilities(self.scores, self._unsigned_top and self._unsigned_top[1])

    @cached_property
    def logits(self) -> Tensor:
        """Finite logits with the maximum 0 in each row."""
        xp, logits = get_array_namespace(self.scores), self.scores
        if not self.from_logits:
            logits = xp.log(xp.maximum(logits, _MIN_PROBABILITY))
        return xp.maximum(logits - xp.max(logits, axis=1, keepdims=True), _MIN_LOGIT)

    @cached_property
    def probabilities(self) -> Tensor:
        if not self.from_logits:
            return self.scores
        xp = get_array_namespace(self.scores)
        odds = xp.exp(self.scores - self._top[1][:, None])
        return odds / xp.matmul(odds, xp.ones((self.num_classes, 1), odds.dtype))

    @cached_property
    def _top(self) -> tuple[Tensor, Tensor]:
        xp = get_array_namespace(self.scores)
        if xp is np:
            return self._unsigned_top or find_top_class(self.scores)
        return xp.argmax(self.scores, axis=1), xp.max(self.scores, axis=1)

    @cached_property
    def _unsigned_top(self) -> tuple[Array, Array] | None:
        """`_top` of an array of probabilities, or None if one of them is negative.

        As unsigned integers, floats keep their order, except that NaN and negative values come
        last. So the pass that finds the top class also checks the range of every score.
        """
        if self.from_logits:
            return None
        predicted, bits = find_top_class(self.scores.view(f"u{self.scores.itemsize}"))
        maxima = bits.view(self.scores.dtype)
        return None if np.signbit(maxima).any() else (predicted, maxima)

    @property
    def predicted(self) -> Tensor:
        """The class with the highest score, which is the first on a tie."""
        return self._top[0]

    @cached_property
    def confidence(self) -> Tensor:
        """The probability of the predicted class."""
        if not self.from_logits:
            return self._top[1]
        xp = get_array_namespace(self.scores)
        return xp.take_along_axis(self.probabilities, self.predicted[:, None], axis=1)[:, 0]

    @cached_property
    def correct(self) -> Tensor:
        return get_array_namespace(self.scores).equal(self.predicted, self.labels)
