"""Any number of labels for each sample."""

from typing import override

import numpy as np

from keras_aradals.math.class_scores import expand_binary_scores
from keras_aradals.tasks.base import Shape, Task, shapes_match
from keras_aradals.utils.types import Array, Tensor


class MultilabelTask(Task):
    """Independent sigmoids of shape `(samples, labels)`. Each is a prediction of two classes."""

    name = "multilabel"
    has_independent_labels = True

    @property
    @override
    def num_classes(self) -> int:
        return 2

    @override
    def get_prediction_shape(self, output_shape: Shape) -> Shape:
        return (self.num_columns,)

    @override
    def to_class_scores(self, outputs: Tensor, from_logits: bool) -> Tensor:
        return expand_binary_scores(outputs[..., None], from_logits)

    @override
    def to_outputs(self, scores: Tensor, from_logits: bool) -> Tensor:
        return super().to_outputs(scores, from_logits)[..., 0]

    @override
    def check_label_shape(self, label_shape: Shape, output_shape: Shape) -> None:
        if not shapes_match(label_shape, output_shape):
            raise ValueError(
                "Multi-label data needs a 0 or 1 for each sample and label. Received: labels of "
                f"shape {tuple(label_shape)} for outputs of shape {tuple(output_shape)}. Multi-hot "
                "encode the labels, or for one class a sample end the model with a softmax."
            )

    @override
    def _check_class_indices(self, y_true: Array) -> None:
        valid = (y_true >= 0) & (y_true <= 1) | (y_true == self.ignore_class)
        if not valid.all():
            raise ValueError(
                f"Multi-label data must hold 0 or 1. Received: the label {y_true[~valid][0]}. "
                "If that marks a missing label, pass it as `ignore_class`."
            )


def is_multi_hot(y_true: Array, ignore_class: int | None = None) -> bool:
    """Return whether `y_true` is a matrix of 0 and 1 in which some row is not one-hot."""
    if y_true.ndim != 2 or y_true.shape[1] < 2 or y_true.dtype.kind not in "biufc":
        return False
    y_true = y_true.real
    is_binary = (y_true == 0) | (y_true == 1) | (y_true == ignore_class)
    return bool(is_binary.all() and (np.count_nonzero(y_true, axis=1) != 1).any())
