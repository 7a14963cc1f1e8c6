"""Weighted sums over the rows of a `PredictionBatch`, for NumPy arrays and for tensors."""

from typing import Any

import numpy as np
from keras import ops

from keras_aradals.backend import native
from keras_aradals.math.class_scores import cast, get_array_namespace
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Tensor


def divide_safely(xp: Any, numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with 1 in place of a denominator of 0."""
    return numerator / xp.where(xp.equal(denominator, 0), 1.0, denominator)


def assign_bins(values: Tensor, num_bins: int) -> Tensor:
    """Return each value's bin among equal-width bins of [0, 1]. The last bin includes 1."""
    return get_array_namespace(values).clip(cast(values * num_bins, "int32"), 0, num_bins - 1)


def get_weights(batch: PredictionBatch) -> Tensor:
    """Return each row's weight, which is 1 if `batch` has no weights."""
    if batch.weights is not None:
        return batch.weights
    return get_array_namespace(batch.scores).ones_like(batch.labels, "float32")


def apply_weights(batch: PredictionBatch, values: Tensor) -> Tensor:
    """Multiply `values` of shape `(predictions, ...)` by the weights. Weight 0 removes a NaN."""
    if batch.weights is None:
        return values
    weights = batch.weights if len(values.shape) == 1 else batch.weights[:, None]
    return get_array_namespace(values).where(weights > 0, values * weights, 0.0)


def sum_segments(columns: list[Tensor | None], segments: Tensor, num_segments: int) -> Tensor:
    """Return sums of shape `(len(columns), num_segments)`. For arrays, None counts the rows."""
    if isinstance(segments, np.ndarray):
        segments = segments.astype(np.intp, copy=False)
        return np.stack([np.bincount(segments, column, num_segments) for column in columns])
    return ops.transpose(native.segment_sum(ops.stack(columns, axis=1), segments, num_segments))


def sum_by_bin(
    batch: PredictionBatch, columns: list[Tensor], bins: Tensor = None, num_bins: int = 1
) -> Tensor:
    """Return each bin's weight and weighted sums, of shape `(1 + len(columns), num_bins)`."""
    xp = get_array_namespace(batch.scores)
    weights = None if batch.weights is None and xp is np else get_weights(batch)
    bins = xp.zeros_like(batch.labels) if bins is None else bins
    return sum_segments([weights, *(apply_weights(batch, c) for c in columns)], bins, num_bins)


def take_class_values(values: Tensor, class_indices: Tensor) -> Tensor:
    """Return one entry from each row of `values`. A negative index reads class 0."""
    xp = get_array_namespace(values)
    return xp.take_along_axis(values, xp.maximum(class_indices, 0)[:, None], axis=1)[:, 0]
