"""Reading a metric's arguments where an invalid value cannot raise, as in compiled code."""

import dataclasses

import numpy as np

from keras_aradals.math.class_scores import are_probabilities, cast, get_array_namespace
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Tensor


def read_metric_batch(
    task: Task, from_logits: bool, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None
) -> tuple[PredictionBatch, Tensor]:
    """Flatten a metric's arguments, and clip the labels to the classes.

    Returns:
        The batch, and three float32 flags: whether a row with weight has an invalid label, has
        outputs that are not probabilities, and has NaN outputs, as a diverged model does.
    """
    xp = get_array_namespace(y_pred)
    if xp is np and y_true.dtype.itemsize > 4 and y_true.shape != y_pred.shape:
        # The conversion to int32 must not wrap a label into the valid range.
        y_true = y_true.clip(-(2**31), 2**31 - 1)
    y_pred = cast(y_pred, "float32")
    batch = PredictionBatch.from_outputs(task, y_pred, from_logits, y_true, sample_weight)
    labels = xp.clip(batch.labels, 0, batch.num_classes - 1)
    has_invalid_label = xp.not_equal(labels, batch.labels)
    if task.is_one_hot(y_true, y_pred.shape):
        one_hot_rows = xp.reshape(cast(y_true, "float32"), (-1, batch.num_classes))
        has_invalid_label = xp.logical_not(are_probabilities(one_hot_rows))
    batch = dataclasses.replace(batch, labels=labels)

    has_nan = xp.isnan(batch.confidence)
    has_invalid_output = xp.zeros_like(has_nan)
    if not from_logits:
        is_valid = batch.find_valid_rows() if xp is np else are_probabilities(batch.scores)
        has_invalid_output = xp.logical_not(xp.logical_or(is_valid, has_nan))
    flags = xp.stack([has_invalid_label, has_invalid_output, has_nan])
    if batch.weights is not None:
        flags = xp.logical_and(flags, batch.weights > 0)
    return batch, cast(xp.any(flags, axis=1), "float32")
