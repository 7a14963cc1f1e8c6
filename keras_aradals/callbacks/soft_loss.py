"""Computing the user's loss on soft labels."""

import math

from keras import ops

from keras_aradals.augmentation.randomness import RowRandom
from keras_aradals.callbacks.smoothed_output import SmoothedOutput
from keras_aradals.losses import compute_crossentropy, reduce_losses
from keras_aradals.utils.types import Tensor

_MAX_PRIOR_WEIGHT = 0.45


def compute_soft_crossentropy(
    output: SmoothedOutput,
    y_true: Tensor,
    soft_labels: Tensor,
    logits: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    """Return the compiled cross-entropy on `soft_labels`, with its smoothing, masks and reduction.

    `soft_labels` and `logits` are class scores, and `mask` is Keras's padding mask.
    """
    task, loss = output.task, output.compiled.loss
    if output.label_smoothing:
        uniform = ops.mean(soft_labels, axis=-1, keepdims=True)
        soft_labels = soft_labels + output.label_smoothing * (uniform - soft_labels)
    if task.uses_sigmoid:
        # The same as below, without reductions over two classes, which XLA does not fuse.
        odds = ops.clip(logits[..., 1] - logits[..., 0], -1e30, 1e30)
        losses = soft_labels[..., 0] * ops.softplus(odds) + soft_labels[..., 1] * ops.softplus(
            -odds
        )
    else:
        losses = compute_crossentropy(soft_labels, logits)
    if task.has_independent_labels:
        return reduce_losses(ops.mean(losses, axis=-1), weights, like=loss)
    if task.ignore_class is not None:
        labels = task.to_class_indices(y_true, (*logits.shape[:-1], task.num_columns))
        is_counted = ops.not_equal(labels, task.ignore_class)
        mask = is_counted if mask is None else ops.logical_and(mask, is_counted)
    if weights is not None:
        weights = _match_rank(ops.cast(weights, "float32"), len(losses.shape))
    if mask is not None:
        mask = ops.cast(mask, "float32")
        # As in Keras, a mean counts only the predictions that are not masked.
        if loss.reduction in ("mean", "sum_over_batch_size"):
            mask = ops.divide_no_nan(mask, ops.mean(mask))
        weights = mask if weights is None else mask * weights
    return reduce_losses(losses, weights, like=loss)


def smooth_towards_priors(labels: Tensor, targets: Tensor, priors: Tensor) -> Tensor:
    """Mix multi-label `labels` with each label's frequency, which keeps its expected total.

    The mixing weight is that at which the true classes lose `1 - targets` on average, as they do
    in `smooth_uniformly`. Its limit keeps every positive label above 0.5.

    Args:
        labels: Shape `(samples, labels, 2)`.
        priors: The class frequencies of each label, of shape `(labels, 2)`.
    """
    impurity = ops.mean(ops.sum(priors * (1 - priors), axis=-1))
    weights = ops.minimum(ops.divide_no_nan(1 - targets, impurity), _MAX_PRIOR_WEIGHT)[..., None]
    return labels + weights * ((labels[..., :1] + labels[..., 1:]) * priors - labels)


def sample_hard_labels(
    y_true: Tensor, labels: Tensor, soft_labels: Tensor, seeds: Tensor
) -> Tensor:
    """Replace some of `y_true` at random, so that the expected label is `soft_labels`.

    A focal, Dice or custom loss may be defined only for hard labels. On sampled labels, as in
    DisturbLabel (Xie et al., 2016), it is an unbiased estimate of its mean under the soft label.

    Args:
        y_true: Labels in the format that the loss takes. Ignored labels are never replaced.
        labels: `y_true` as class probabilities, of shape `(samples, *prediction_shape, classes)`.
        seeds: One int32 for each sample.
    """
    # The largest part of the soft label that is proportional to the label keeps the label.
    ratios = ops.where(labels > 0, soft_labels / ops.maximum(labels, 1e-12), 1.0)
    remainder = soft_labels - ops.minimum(ops.min(ratios, axis=-1, keepdims=True), 1.0) * labels
    shape = ops.shape(labels)[1:-1]
    uniforms = ops.reshape(RowRandom(seeds).uniform(math.prod(shape)), (-1, *shape, 1))
    classes = ops.sum(ops.cast(ops.cumsum(remainder, axis=-1) < uniforms, "int32"), axis=-1)
    is_replaced, replacement = classes < labels.shape[-1], classes
    if len(y_true.shape) == len(labels.shape):
        is_replaced, is_one_hot = is_replaced[..., None], y_true.shape[-1] != 1
        replacement = ops.one_hot(classes, labels.shape[-1]) if is_one_hot else classes[..., None]
    return ops.where(is_replaced, ops.cast(replacement, y_true.dtype), y_true)


def _match_rank(weights: Tensor, rank: int) -> Tensor:
    while len(weights.shape) < rank:
        weights = weights[..., None]
    return weights if len(weights.shape) == rank else weights[..., 0]
