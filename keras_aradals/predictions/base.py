"""Predictions with their origin, and the encoding of their labels."""

import dataclasses
from typing import Any

import numpy as np

from keras_aradals.data.class_names import encode_labels, format_label, get_class_names
from keras_aradals.models.logits import Logits
from keras_aradals.tasks.base import Shape, Task
from keras_aradals.tasks.batch import UNKNOWN_CLASS, PredictionBatch
from keras_aradals.utils.types import Array, Nest

# A batch of predictions that is read from a stream holds about this many scores at most.
MAX_BATCH_SCORES = 2**23


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predictions(PredictionBatch):
    """A `PredictionBatch` of NumPy arrays that a user's model or array gave.

    Attributes:
        class_names: As given, or else the data frame's columns, or else None.
        columns: The column names of a data frame with more than one column.
        logits_model: The model that gave the scores, or None if they were given as an array.
        inputs: The model's inputs for these samples, or for the last batch after a concatenation.
    """

    class_names: list[str] | None = None
    columns: list[str] | None = None
    logits_model: Logits | None = None
    inputs: Nest = None


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The arguments that public functions share. Their docstrings describe them."""

    task: str | None = None
    from_logits: bool | None = None
    class_names: list[str] | None = None
    ignore_class: int | None = None
    unknown_label: Any = None


def unbox_labels(labels: Array) -> Array:
    """Convert an object array of numbers, as pandas's nullable dtypes give, to a numeric one."""
    is_boxed = labels.dtype == object and all(isinstance(v, int | float) for v in labels.flat)
    return np.array(labels.tolist()) if is_boxed else labels


def find_unknown_labels(labels: Array, unknown_label: Any) -> Array:
    """Return a mask of the entries of `labels` that equal `unknown_label`."""
    if unknown_label is None:
        return np.zeros(labels.shape, bool)
    if labels.dtype.kind in "OSU" or isinstance(unknown_label, str):
        return np.vectorize(format_label, [str])(labels) == format_label(unknown_label)
    return labels == unknown_label


def read_labels(
    labels: Array,
    task: Task,
    output_shape: Shape,
    class_names: list[str] | None = None,
    unknown_label: Any = None,
    by_name: bool = False,
) -> Array:
    """Return class indices of shape `(samples, *prediction_shape)` for labels in any form.

    Text is looked up in `class_names`, and with `by_name` numbers are too. `unknown_label` gives
    `UNKNOWN_CLASS`.
    """
    if class_names is not None:
        get_class_names(class_names, task.num_names)
    labels = unbox_labels(labels)
    if unknown_label is not None:
        if labels.size != len(labels) or not task.is_single_label:
            raise ValueError(
                "`unknown_label` needs one class index or name for each sample. Received: "
                f"{task.name} labels of shape {labels.shape}."
            )
        if task.ignore_class == UNKNOWN_CLASS:
            raise ValueError(
                f"`unknown_label` cannot be combined with ignore_class={UNKNOWN_CLASS}. "
                "Drop the ignored samples, or give them another label."
            )
        indices = np.full(len(labels), UNKNOWN_CLASS)
        if (is_known := ~find_unknown_labels(labels, unknown_label).ravel()).any():
            shape = (None, *output_shape[1:])
            indices[is_known] = read_labels(
                labels[is_known], task, shape, class_names, None, by_name
            )
        return indices
    if by_name or labels.dtype.kind in "OSU":
        if class_names is None:
            raise TypeError(
                f"Labels that are names need the classes' order. Received: {labels.flat[0]!s:.100}"
                ". Pass `class_names`, or encode the labels as class indices."
            )
        labels = encode_labels(labels, class_names)
    return task.validate_labels(labels, output_shape)
