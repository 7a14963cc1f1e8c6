"""Reading an array or data frame of any framework's predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_aradals.data.batches import count_rows, to_numpy, validate_sample_weights
from keras_aradals.data.class_names import encode_labels, format_label, get_class_names
from keras_aradals.math.class_scores import are_probabilities
from keras_aradals.math.reliability import split_row_blocks
from keras_aradals.predictions.base import (
    MAX_BATCH_SCORES,
    Predictions,
    ReadOptions,
    find_unknown_labels,
    read_labels,
    unbox_labels,
)
from keras_aradals.predictions.columns import (
    get_column_names,
    names_negative_class,
    sort_numbered_columns,
)
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.inference import get_task_class, infer_task
from keras_aradals.tasks.multilabel import is_multi_hot
from keras_aradals.utils.types import Array


def iterate_array(
    predictions: Any,
    y: Any,
    sample_weight: Any,
    options: ReadOptions,
    expected_columns: list[str] | None = None,
) -> Iterator[Predictions]:
    """Validate and flatten `predictions`: a table at once, and masks a few samples at a time.

    A data frame is put into the order of `expected_columns`, which earlier predictions had.
    """
    outputs, columns = _to_float_array(predictions), get_column_names(predictions)
    labels = None if y is None else unbox_labels(np.asarray(to_numpy(y)))
    weights = None if sample_weight is None else validate_sample_weights(to_numpy(sample_weight))
    count_rows([part for part in (outputs, labels, weights) if part is not None])
    outputs = _add_sigmoid_axis(outputs, labels, options.task)
    is_multilabel = False
    if options.task is None and labels is not None and labels.shape == outputs.shape:
        is_multilabel = is_multi_hot(labels, options.ignore_class)
    task = infer_task(outputs.shape, options.task, options.ignore_class, is_multilabel)

    names = options.class_names
    if task.num_columns == 1:
        (column,) = columns or [format_label(getattr(predictions, "name", None) or "")]
        columns, names = None, names if labels is None else _get_binary_names(column, labels, names)
    elif columns is not None:
        outputs, columns = _order_columns(outputs, columns, expected_columns, names)
        names = names or columns
        if labels is not None and sorted(get_column_names(y) or []) == sorted(columns):
            labels = labels[:, encode_labels(columns, get_column_names(y) or [])]
    if names is not None:
        get_class_names(names, task.num_names)
    by_name = labels is not None and _are_names(labels, task, names, columns, options.unknown_label)

    from_logits = bool(options.from_logits)
    for rows in split_row_blocks(outputs, MAX_BATCH_SCORES if outputs.ndim > 2 else outputs.size):
        block, indices = outputs[rows], None
        block = block if block.dtype in (np.float32, np.float64) else block.astype(np.float64)
        if labels is not None:
            lookup = columns if by_name and _are_integers(columns) else names
            indices = read_labels(
                labels[rows], task, block.shape, lookup, options.unknown_label, by_name
            )
        scores = task.to_class_scores(block, from_logits)
        block_weights = None if weights is None else weights[rows]
        batch = Predictions.from_class_scores(
            scores, from_logits, task, indices, block_weights, class_names=names, columns=columns
        )
        _check_scores(batch, block, rows.start)
        yield batch


def read_array(
    predictions: Any,
    from_logits: bool | None = None,
    columns: list[str] | None = None,
    task: str | None = None,
) -> Predictions:
    """Read unlabelled predictions. `columns` are those of the predictions that were fitted on."""
    settings = ReadOptions(task, from_logits)
    return Predictions.concatenate(list(iterate_array(predictions, None, None, settings, columns)))


def _to_float_array(predictions: Any) -> Array:
    try:
        # A PyTorch tensor may still require gradients.
        values = np.asarray(getattr(predictions, "detach", lambda: to_numpy(predictions))())
        values = values if values.dtype.kind == "f" else values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Predictions must be a table of numbers. Received: {predictions!r:.200}. "
            "Keep only the columns that hold the classes' probabilities."
        ) from error
    if not values.ndim or not values.size:
        raise ValueError(
            "Predictions must have shape (samples, classes), or (samples,) for two classes, and "
            f"at least one sample. Received: shape {values.shape}."
        )
    return values


def _add_sigmoid_axis(outputs: Array, labels: Array | None, task: str | None) -> Array:
    """Add the last axis that a vector of binary scores, or of binary masks, may lack."""
    is_mask = False
    if labels is not None and labels.shape == outputs.shape and outputs.shape[-1] > 1:
        may_be_masks = outputs.ndim > 2 or not get_task_class(task).accepts_rank(2)
        # Labels in the outputs' shape are a binary mask, unless either holds distributions.
        is_mask = may_be_masks and not any(
            are_probabilities(values[:8].reshape(-1, values.shape[-1])).all()
            for values in (labels, outputs)
        )
    return outputs[..., None] if outputs.ndim == 1 or is_mask else outputs


def _order_columns(
    outputs: Array, columns: list[str], expected: list[str] | None, class_names: list[str] | None
) -> tuple[Array, list[str]]:
    if expected and sorted(columns) != sorted(expected):
        raise ValueError(
            f"The predictions must have the columns that the first ones had, {expected!r:.200}. "
            f"Received: {columns!r:.200}. Rename the columns."
        )
    if class_names and sorted(class_names) == sorted(columns):
        if class_names != columns:
            raise ValueError(
                f"`class_names` must be in the order of the columns, {columns!r:.200}. "
                f"Received: {class_names!r:.200}. Leave `class_names` out, or reorder the columns."
            )
        expected = expected or columns
    order = expected or sort_numbered_columns(columns)
    return outputs if order == columns else outputs[:, encode_labels(order, columns)], order


def _get_binary_names(column: str, labels: Array, names: list[str] | None) -> list[str] | None:
    """Return `names`, or else two text labels if the single `column` is named after one of them."""
    if names is None and labels.dtype.kind in "OSU":
        values = {format_label(label) for label in labels.ravel().tolist()}
        return [*values - {column}, column] if len(values) == 2 and column in values else None
    if names_negative_class(column, names):
        raise ValueError(
            "A single column must hold the probability of class 1. Received: the column "
            f"{column!r:.100}, whose name suggests class 0. Pass the other class's column, or "
            "both columns, or an array if this one is class 1."
        )
    return names


def _are_integers(names: list[str] | None) -> bool:
    return names is not None and all(name.lstrip("-").isdigit() for name in names)


def _are_names(
    labels: Array, task: Task, names: list[str] | None, columns: list[str] | None, unknown: Any
) -> bool:
    """Return whether numeric `labels` are class names, such as -1 and 1, and not indices."""
    if labels.size != len(labels) or labels.dtype.kind not in "biuf":
        return False
    labels = labels[~find_unknown_labels(labels, unknown)]
    if labels.dtype.kind == "f" and not (is_whole := labels == np.rint(labels)).all():
        raise ValueError(
            f"Each label must be one class. Received: the label {labels[~is_whole][0]}. Pass the "
            "predictions first and the labels second, and drop the rows that have no label."
        )
    if names is None or task.ignore_class is not None or not labels.size:
        return False
    # Columns such as 1, 2, 3 or -1, 1 are the classes themselves, as in scikit-learn.
    if _are_integers(columns):
        return True
    are_indices = labels.dtype != bool and labels.min() >= 0 and labels.max() < task.num_classes
    return not are_indices and set(map(format_label, np.unique(labels))) <= set(names)


def _check_scores(batch: Predictions, outputs: Array, first_row: int) -> None:
    with np.errstate(all="ignore"):
        is_valid = batch.unflatten(batch.find_valid_rows())
    if is_valid.all():
        return
    index = np.unravel_index(is_valid.argmin(), is_valid.shape)[: outputs.ndim - 1]
    values = np.array2string(outputs[index], precision=3, threshold=12)
    received = f"Received: {values} in row {first_row + index[0]}."
    if batch.from_logits:
        raise ValueError(f"Logits must be finite. {received} Drop or correct such rows.")
    raise ValueError(
        "Predictions must be probabilities: from 0 to 1, and with a sum of 1 over the classes. "
        f'{received} Pass `from_logits=True` for logits and `task="multilabel"` for independent '
        "sigmoids, divide percentages by 100, and keep only the classes' columns."
    )
