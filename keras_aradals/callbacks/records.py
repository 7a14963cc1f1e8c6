"""What a step records about its batch: one int32 row for each sample, read after the pass."""

import math
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_aradals.backend import native
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Tensor

# 2^32 over the golden ratio squared.
_GOLDEN_MULTIPLIER = 0x61C88647


class SampledPredictions(NamedTuple):
    """A fixed number of predictions of each sample, as flat rows.

    Attributes:
        weights: 0 for padding and `ignore_class`. A sample's weights sum, in expectation, to the
            weight of all its predictions.
    """

    logits: Tensor
    labels: Tensor
    weights: Tensor
    label_indices: Tensor


def pack_fields(layout: np.dtype, **fields: Tensor) -> Tensor:
    """Pack `fields`, in the order of `layout`, into rows whose bytes have that structured dtype."""
    columns = []
    for name in layout.names or ():
        if name in fields:
            values = ops.cast(fields[name], layout[name].base.name)
            values = ops.reshape(values, (-1, math.prod(layout[name].shape)))
            is_float = layout[name].base.kind == "f"
            columns.append(native.bitcast(values, "int32") if is_float else values)
    return ops.concatenate(columns, axis=1)


def sample_predictions(
    task: Task,
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    mask: Tensor | None,
    seeds: Tensor,
    count: int,
) -> SampledPredictions:
    """Draw a stratified sample of `count` predictions from each sample, or all if it has fewer.

    Args:
        logits: Class scores of shape `(samples, *prediction_shape, classes)`.
        labels: Class indices of shape `(samples, *prediction_shape)`.
        weights: One for each sample or for each prediction.
        mask: Keras's padding mask, in the shape of `labels`.
        seeds: One int32 for each sample.
    """
    batch = PredictionBatch.from_class_scores(logits, True, task, labels, weights)
    weights = ops.ones_like(batch.labels, "float32") if batch.weights is None else batch.weights
    if mask is not None:
        weights = weights * ops.cast(ops.reshape(mask, (-1,)), "float32")
    total = math.prod(ops.shape(logits)[1:-1])
    if isinstance(total, int) and total == count:
        return SampledPredictions(batch.scores, batch.labels, weights, batch.label_indices)
    stride = ops.maximum(ops.cast(total, "float32") / count, 1.0)
    # Each stratum's position is the top 16 bits of the seed times an odd multiplier.
    indices = ops.arange(count, dtype="int32")
    bits = ops.right_shift(seeds[:, None] * ((2 * indices + 1) * _GOLDEN_MULTIPLIER), 16)
    strata = ops.cast(bits, "float32") / 2**16 + (ops.cast(indices, "float32") + 0.5)
    offsets = ops.cast(strata * stride, "int32")
    starts = ops.arange(ops.shape(seeds)[0], dtype="int32")[:, None] * total
    rows = ops.reshape(starts + ops.minimum(offsets, total - 1), (-1,))
    factors = ops.reshape(ops.cast(offsets < total, "float32") * stride, (-1,))
    logits, labels, weights = (
        native.take_rows(values, rows) for values in (batch.scores, batch.labels, weights)
    )
    return SampledPredictions(logits, labels, weights * factors, rows % task.num_labels)
