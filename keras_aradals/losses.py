"""Losses that take integer or one-hot labels, and logits, a softmax or a single sigmoid."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_aradals.backend import native
from keras_aradals.data import tags
from keras_aradals.keras_internals.fit_call import is_evaluating
from keras_aradals.math.binning import MAX_BINS
from keras_aradals.models.activations import ActivationRecord
from keras_aradals.tasks.inference import infer_task
from keras_aradals.utils.types import Tensor
from keras_aradals.utils.validation import validate_integer, validate_positive_float

__all__ = ["AdaptiveSmoothingCrossentropy", "FocalLoss", "LabelSmoothingCrossentropy"]


def smooth_uniformly(labels: Tensor, targets: Tensor) -> Tensor:
    """Give the true class the probability `targets`, and the other classes equal parts of the rest.

    The result is linear in `labels`, of shape `(..., classes)`, so a mix of labels gives the same
    mix of soft labels. `targets` has the shape of the other axes, or is a scalar.
    """
    num_classes = labels.shape[-1]
    weights = (1 - ops.expand_dims(targets, -1)) * (num_classes / (num_classes - 1))
    return labels + weights * (ops.mean(labels, axis=-1, keepdims=True) - labels)


def compute_crossentropy(labels: Tensor, logits: Tensor) -> Tensor:
    """Return the cross-entropy along the last axis, in nats."""
    # The floor keeps a class that is masked with -inf from giving 0 * inf.
    return -ops.sum(labels * ops.maximum(ops.log_softmax(logits), -1e30), axis=-1)


def _convert_inputs(y_true: Tensor, y_pred: Tensor, from_logits: bool) -> tuple[Tensor, Tensor]:
    """Return labels and logits with one column for each class."""
    if native.is_concrete(y_true) and len(y_pred.shape) == 2:
        infer_task(y_pred.shape).validate_labels(native.to_local_array(y_true), y_pred.shape)
    dense = infer_task(y_pred.shape).to_class_probabilities(y_true, y_pred.shape)
    # Compiled code cannot raise on every backend, so a label out of range shows as NaN.
    dense = ops.where(ops.sum(dense, axis=-1, keepdims=True) > 0, dense, np.nan)
    return dense, ActivationRecord().to_logits(y_pred, from_logits)


class _Reduction(keras.losses.Loss):
    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


def reduce_losses(losses: Tensor, sample_weight: Tensor | None, like: keras.losses.Loss) -> Tensor:
    """Weight and reduce one loss for each sample, exactly as the loss `like` would."""
    return _Reduction(like.name, like.reduction, "float32")(losses, losses, sample_weight)


def create_soft_label_variable(num_bins: int) -> keras.Variable:
    """Create the variable of the true class's target in each bin, with hard labels."""
    validate_integer("num_bins", num_bins, maximum=MAX_BINS)
    return keras.Variable(
        np.ones(num_bins, np.float32),
        trainable=False,
        autocast=False,
        aggregation="only_first_replica",
        name="soft_labels",
    )


@keras.saving.register_keras_serializable("keras_aradals")
class AdaptiveSmoothingCrossentropy(keras.losses.Loss):
    """Cross-entropy against a soft label for each robustness bin.

    A sample in bin `r` has the target `soft_labels[r]` for its true class, and the other classes
    share the rest equally. Pass the bins as `sample_weight`, or as `with_bins(y, bins)`, which
    leaves `sample_weight` to real weights. Without bins, and in `evaluate()`, labels stay hard.
    The `ARAdaLS` callback updates `soft_labels`.

    Args:
        num_bins: The number of bins.
        from_logits: Whether `y_pred` holds logits, unlike probabilities.
        soft_labels: The initial targets. By default every target is 1.
        reduction: As in `keras.losses.Loss`.
        name: As in `keras.losses.Loss`.

    Attributes:
        soft_labels: A Keras variable of shape `(num_bins,)`, least robust bin first.

    >>> loss = AdaptiveSmoothingCrossentropy(num_bins=2, soft_labels=[0.5, 1.0])
    >>> round(float(loss([0], [[0.8, 0.2]], sample_weight=[0])), 4)  # -ln(0.8 * 0.2) / 2
    0.9163
    """

    def __init__(
        self,
        num_bins: int = 10,
        from_logits: bool = False,
        *,
        soft_labels: Sequence[float] | None = None,
        reduction: str | None = "sum_over_batch_size",
        name: str = "adaptive_smoothing_crossentropy",
    ) -> None:
        super().__init__(name=name, reduction=reduction)
        self.soft_labels = create_soft_label_variable(num_bins)
        self.num_bins = int(num_bins)
        self.from_logits = from_logits
        if soft_labels is not None:
            targets = np.asarray(soft_labels, np.float32)
            if targets.shape != (num_bins,) or not ((targets > 0) & (targets <= 1)).all():
                raise ValueError(
                    f"`soft_labels` must hold {num_bins} targets in (0, 1], one for each bin. "
                    f"Received: soft_labels={soft_labels}."
                )
            self.soft_labels.assign(targets)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        y_true, y_pred = ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred)
        if tags.is_tagged(y_true):
            bins = tags.get_tags(y_true) - 1
        else:
            bins, sample_weight = sample_weight, None
        target = 1.0 if bins is None or is_evaluating() else self._look_up_targets(bins)
        return self._compute_loss(tags.remove_tags(y_true), y_pred, sample_weight, target)

    def compute_hard_label_loss(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any) -> Tensor:
        """Return the plain cross-entropy, with `sample_weight` as real weights."""
        return self._compute_loss(y_true, y_pred, sample_weight, 1.0)

    def _compute_loss(self, y_true: Tensor, y_pred: Tensor, weights: Any, target: Tensor) -> Tensor:
        labels, logits = _convert_inputs(y_true, y_pred, self.from_logits)
        losses = compute_crossentropy(smooth_uniformly(labels, target), logits)
        return reduce_losses(losses, weights, like=self)

    def _look_up_targets(self, bins: Any) -> Tensor:
        bins = ops.reshape(ops.convert_to_tensor(bins, "float32"), (-1,))
        if native.is_concrete(bins):
            tags.validate_bins(native.to_local_array(bins), self.num_bins)
        index = ops.cast(ops.clip(bins, 0, self.num_bins - 1), "int32")
        target = ops.take(native.read_variable(self.soft_labels), index)
        return ops.where(ops.equal(ops.cast(index, "float32"), bins), target, np.nan)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "reduction": self.reduction,
            "num_bins": self.num_bins,
            "from_logits": self.from_logits,
            "soft_labels": self.soft_labels.numpy().tolist(),
        }


@keras.saving.register_keras_serializable("keras_aradals")
class LabelSmoothingCrossentropy(keras.losses.Loss):
    """Keras's categorical cross-entropy with fixed label smoothing, for integer labels too.

    Args:
        label_smoothing: The probability that all classes share equally, the true one included.
        from_logits: Whether `y_pred` holds logits, unlike probabilities.
        reduction: As in `keras.losses.Loss`.
        name: As in `keras.losses.Loss`.
    """

    def __init__(
        self,
        label_smoothing: float = 0.1,
        from_logits: bool = False,
        *,
        reduction: str | None = "sum_over_batch_size",
        name: str = "label_smoothing_crossentropy",
    ) -> None:
        super().__init__(name=name, reduction=reduction)
        self.label_smoothing = validate_positive_float(
            "label_smoothing", label_smoothing, allow_zero=True
        )
        if label_smoothing >= 1:
            raise ValueError(f"`label_smoothing` must be below 1. Received: {label_smoothing}.")
        self.from_logits = from_logits

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        dense, logits = _convert_inputs(y_true, y_pred, self.from_logits)
        return keras.losses.categorical_crossentropy(dense, logits, True, self.label_smoothing)

    def get_config(self) -> dict[str, Any]:
        settings = {"label_smoothing": self.label_smoothing, "from_logits": self.from_logits}
        return super().get_config() | settings


@keras.saving.register_keras_serializable("keras_aradals")
class FocalLoss(keras.losses.Loss):
    """`-(1 - p)^gamma * log(p)` for the true class's probability `p`, with no class weighting.

    Args:
        gamma: How strongly confident samples are down-weighted. 0 gives the cross-entropy.
        from_logits: Whether `y_pred` holds logits, unlike probabilities.
        reduction: As in `keras.losses.Loss`.
        name: As in `keras.losses.Loss`.
    """

    def __init__(
        self,
        gamma: float = 3.0,
        from_logits: bool = False,
        *,
        reduction: str | None = "sum_over_batch_size",
        name: str = "focal_loss",
    ) -> None:
        super().__init__(name=name, reduction=reduction)
        self.gamma = validate_positive_float("gamma", gamma, allow_zero=True)
        self.from_logits = from_logits

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        dense, logits = _convert_inputs(y_true, y_pred, self.from_logits)
        return keras.losses.categorical_focal_crossentropy(dense, logits, 1.0, self.gamma, True)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"gamma": self.gamma, "from_logits": self.from_logits}
