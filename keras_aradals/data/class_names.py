"""Class names, and the encoding of labels that are names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_aradals.utils.types import Array


def format_label(label: Any) -> str:
    """Return the text by which a label matches a class name: 2.0, 2 and b"2" all give "2"."""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def validate_class_names(class_names: Iterable[Any] | None) -> list[str] | None:
    if class_names is None:
        return None
    if isinstance(class_names, str | bytes | Mapping | set):
        raise TypeError(
            f"`class_names` must be a list, in the classes' order. Received: {class_names!r:.100}."
        )
    return [format_label(name) for name in class_names]


def get_class_names(class_names: list[str] | None, num_classes: int) -> list[str]:
    """Return `class_names`, which must have `num_classes` entries, or else the class indices."""
    if class_names is not None and len(class_names) != num_classes:
        raise ValueError(
            f"`class_names` must name each of the model's {num_classes} classes. "
            f"Received: {len(class_names)} names."
        )
    return class_names or [str(index) for index in range(num_classes)]


def drop_default_names(class_names: list[str] | None) -> list[str] | None:
    """Return `class_names`, or None if they are only the class indices."""
    return None if class_names == get_class_names(None, len(class_names or ())) else class_names


def encode_labels(
    labels: Any,
    class_names: Sequence[str],
    other_labels: Mapping[Any, int] | None = None,
    locate_label: Callable[[int], str] | None = None,
) -> Array:
    """Return the index in `class_names` of each of `labels`, as int64 of the same shape.

    Args:
        other_labels: The result for labels that are not classes, such as an out-of-scope one.
        locate_label: Maps a flat index in `labels` to a location for the error message.
    """
    index_by_name = {name: index for index, name in enumerate(class_names)}
    if len(index_by_name) < len(class_names):
        raise ValueError(f"Class names must be unique. Received: {class_names!r:.200}.")
    index_by_name |= other_labels or {}
    labels = np.asarray(labels)
    if labels.dtype == object:
        labels = np.vectorize(format_label, [str])(labels)
    unique_labels, inverse = np.unique(labels, return_inverse=True)
    names = [format_label(label) for label in unique_labels.tolist()]
    if not (is_valid := np.array([name in index_by_name for name in names], bool)).all():
        index = int(is_valid[inverse].argmin())
        location = f" in {locate_label(index)}" if locate_label else ""
        raise ValueError(
            f"Each label must be one of the classes, {class_names!r:.200}. Received: the unknown "
            f"label {names[inverse.flat[index]]!r:.100}{location}. Correct or drop its rows, or "
            "pass the right `class_names` or an `unknown_label`."
        )
    indices = np.array([index_by_name[name] for name in names], np.int64)
    return indices[inverse].reshape(labels.shape)
