"""The interface that reduces a classification task to single-label predictions.

A model's outputs have the shape `(samples, ..., num_columns)`. A task maps them to *class scores*
of shape `(samples, *prediction_shape, num_classes)`, whose last axis is always one softmax:

    task            outputs               class scores
    multiclass      (n, K) or (n, 1)      (n, K) or (n, 2)
    multilabel      (n, L)                (n, L, 2)
    segmentation    (n, H, W, K)          (n, H, W, K)
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from keras_aradals.math.class_scores import (
    cast,
    compute_top_margin,
    expand_binary_scores,
    get_array_namespace,
)
from keras_aradals.utils.types import Array, Tensor

type Shape = tuple[Any, ...]

# The rounding of bfloat16.
_LABEL_SUM_TOLERANCE = 0.02


@dataclass(frozen=True)
class Task:
    """One class for each row of the outputs' last axis. Methods take arrays or tensors.

    Code outside this package never compares `name` or the class. It reads the three flags, of which
    exactly one is true, and which say how the predictions of one sample relate.

    Attributes:
        name: The value of the public `task=` argument.
        has_independent_labels: Each output column is a separate two-class problem, which gets a
            separate calibrator, threshold and test.
        has_positions: A sample has many correlated predictions of the same classes, such as
            pixels. They are streamed and subsampled, and every guarantee counts samples.
        is_single_label: A sample has one prediction. This follows from the other two.
        num_columns: The size of the last axis of the model's outputs.
        ignore_class: A label whose predictions get the weight 0.
    """

    name: ClassVar[str]
    has_independent_labels: ClassVar[bool] = False
    has_positions: ClassVar[bool] = False
    is_single_label: ClassVar[bool] = True
    num_columns: int
    ignore_class: int | None = None

    def __init_subclass__(cls) -> None:
        if cls.has_independent_labels and cls.has_positions:
            raise TypeError(
                "A task may set only one of `has_independent_labels` and `has_positions`. "
                f"Received: both, in {cls.__name__}."
            )
        cls.is_single_label = not (cls.has_independent_labels or cls.has_positions)

    @property
    def num_classes(self) -> int:
        """The number of classes of one prediction. A sigmoid has two."""
        return max(2, self.num_columns)

    @property
    def num_labels(self) -> int:
        """The number of separate classification problems, each with a separate calibration."""
        return self.num_columns if self.has_independent_labels else 1

    @property
    def num_names(self) -> int:
        """The length that `class_names` must have."""
        return self.num_labels if self.has_independent_labels else self.num_classes

    @property
    def uses_sigmoid(self) -> bool:
        return self.has_independent_labels or self.num_columns == 1

    @classmethod
    def accepts_rank(cls, output_rank: int) -> bool:
        """Return whether the outputs may have `output_rank` axes, that of the samples included."""
        return output_rank == 2

    def get_prediction_shape(self, output_shape: Shape) -> Shape:
        """Return the shape in which one sample's predictions, and their labels, are arranged."""
        return tuple(output_shape[1:-1])

    def to_class_scores(self, outputs: Tensor, from_logits: bool) -> Tensor:
        """Convert outputs to the shape `(samples, *prediction_shape, num_classes)`."""
        return expand_binary_scores(outputs, from_logits)

    def to_outputs(self, scores: Tensor, from_logits: bool) -> Tensor:
        """Invert `to_class_scores`."""
        if not self.uses_sigmoid:
            return scores
        return scores[..., 1:] - scores[..., :1] if from_logits else scores[..., 1:]

    def select_named_scores(self, scores: Tensor) -> Tensor:
        """Reduce class scores to one column for each class name: a label keeps only class 1."""
        return scores[..., 1] if self.has_independent_labels else scores

    def to_class_indices(self, y_true: Tensor, output_shape: Shape) -> Tensor:
        """Convert labels to integers of shape `(samples, *prediction_shape)`."""
        xp = get_array_namespace(y_true)
        if self.is_one_hot(y_true, output_shape):
            return xp.argmax(y_true, axis=-1)
        if self._has_class_axis(y_true, output_shape):
            y_true = y_true[..., 0]
        return cast(xp.round(y_true) if "float" in str(y_true.dtype) else y_true, "int32")

    def to_class_probabilities(self, y_true: Tensor, output_shape: Shape) -> Tensor:
        """Convert labels to float32 in the shape of the class scores. An ignored label is all 0."""
        xp, y_true = get_array_namespace(y_true), cast(y_true, "float32")
        if self.is_one_hot(y_true, output_shape):
            return y_true
        if not self._has_class_axis(y_true, output_shape):
            y_true = y_true[..., None]
        if self.uses_sigmoid:
            probabilities = expand_binary_scores(y_true)
        else:
            classes = xp.arange(self.num_classes, dtype="float32")
            probabilities = cast(xp.equal(y_true, classes), "float32")
        if self.ignore_class is None:
            return probabilities
        return probabilities * cast(xp.not_equal(y_true, self.ignore_class), "float32")

    def compute_margins(self, logits: Tensor) -> Tensor:
        """Return the smallest top-two logit margin among each sample's predictions."""
        margins = compute_top_margin(logits)
        axes = tuple(range(1, len(margins.shape)))
        return get_array_namespace(margins).min(margins, axis=axes) if axes else margins

    def check_label_shape(self, label_shape: Shape, output_shape: Shape) -> None:
        leading = (output_shape[0], *self.get_prediction_shape(output_shape))
        allowed = (leading, (*leading, 1), (*leading, 1 if self.uses_sigmoid else self.num_classes))
        if not any(shapes_match(label_shape, shape) for shape in allowed):
            raise ValueError(
                "Labels must hold one class index or one one-hot row for each prediction. "
                f"Received: labels of shape {tuple(label_shape)} for outputs of shape "
                f"{tuple(output_shape)}. {self._advise_on_label_shape(label_shape)}"
            )

    def _has_class_axis(self, y_true: Tensor, output_shape: Shape) -> bool:
        return len(y_true.shape) == len(self.get_prediction_shape(output_shape)) + 2

    def is_one_hot(self, y_true: Tensor, output_shape: Shape) -> bool:
        """Return whether `y_true` has a row of class probabilities for each prediction."""
        return self._has_class_axis(y_true, output_shape) and y_true.shape[-1] != 1

    def _advise_on_label_shape(self, label_shape: Shape) -> str:
        return "Give each sample exactly one of the model's classes."

    def validate_labels(self, y_true: Array, output_shape: Shape) -> Array:
        """Return `to_class_indices` of an array, and refuse labels that the task cannot have."""
        if y_true.dtype.kind in "OSU":
            raise TypeError(
                f"Labels must be numbers. Received: dtype {y_true.dtype}. Encode them as class "
                "indices."
            )
        y_true = y_true.real
        self.check_label_shape(y_true.shape, output_shape)
        if self.is_one_hot(y_true, output_shape):
            self._check_one_hot_rows(y_true)
        else:
            self._check_class_indices(y_true)
        return self.to_class_indices(y_true, output_shape)

    def _check_one_hot_rows(self, y_true: Array) -> None:
        rows = y_true.reshape(-1, self.num_classes)
        sums = rows.sum(axis=1, dtype=np.float32)
        valid = (rows.min(axis=1, initial=0) >= 0) & (np.abs(sums - 1) < _LABEL_SUM_TOLERANCE)
        if not valid.all():
            raise ValueError(
                "One-hot or soft labels must be at least 0 and sum to 1 in each row. Received: "
                f"{np.array2string(rows[valid.argmin()], threshold=12)}. Give each prediction "
                'exactly one class, or for multi-label data pass `task="multilabel"`.'
            )

    def _check_class_indices(self, y_true: Array) -> None:
        valid = (y_true >= 0) & (y_true <= self.num_classes - 1)
        # With two classes a label may be the probability of class 1, as mixup makes it.
        if self.num_classes > 2 and y_true.dtype.kind == "f":
            valid &= y_true % 1 == 0
        if self.ignore_class is not None:
            valid |= y_true == self.ignore_class
        if valid.all():
            return
        advice = "Renumber the labels, widen the last layer, or pass that label as `ignore_class`."
        if self.num_classes == 2 and np.isin(y_true, (0, 255)).all():
            advice = "For masks of 0 and 255, pass `y > 0`, unless 255 is the `ignore_class`."
        raise ValueError(
            f"Labels must be whole numbers from 0 to {self.num_classes - 1}, because the model has "
            f"{self.num_classes} classes. Received: the label {y_true[~valid][0]}. {advice}"
        )


def shapes_match(first: Shape, second: Shape) -> bool:
    """Return whether two shapes are equal, where None matches any size."""
    return len(first) == len(second) and all(
        a is None or b is None or a == b for a, b in zip(first, second, strict=True)
    )
