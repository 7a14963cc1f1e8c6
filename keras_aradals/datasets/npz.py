"""Datasets in an `.npz` file."""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_aradals.data.class_names import encode_labels, format_label, get_class_names
from keras_aradals.datasets.split_names import SPLIT_NAMES, parse_split_name, split_words
from keras_aradals.datasets.splits import Split, Splits
from keras_aradals.tasks.batch import UNKNOWN_CLASS
from keras_aradals.tasks.inference import get_task_class
from keras_aradals.utils.npz import read_npz
from keras_aradals.utils.text import format_names
from keras_aradals.utils.types import Array

# In order of precedence: beside `y`, `labels` may hold class names.
_INPUT_NAMES, _LABEL_NAMES = ("x", "images", "inputs", "features"), ("y", "labels", "targets")
_MAX_CLASSES = 100_000


def load_npz(
    path: Path,
    task: str | None = None,
    unknown_label: str | None = None,
    groups: Sequence[str] = (),
) -> Splits:
    """Read `x` and `y`, or pairs such as `x_train` and `y_train` for each split.

    Args:
        task: "multilabel" or "segmentation" keeps labels that look one-hot as they are.
        unknown_label: A label that becomes `UNKNOWN_CLASS`, and no class.
        groups: The arrays of group attributes: `sex` beside `x`, or `sex_test` beside `x_test`.
    """
    arrays = read_npz(path)
    class_names, pairs = pop_class_names(arrays), _find_pairs(list(arrays), path)
    first_shape = arrays[next(iter(pairs.values()))[0]].shape[1:]
    for x, y in pairs.values():
        row_count = len(arrays[y]) if arrays[y].ndim else 0
        if not row_count or arrays[x].shape != (row_count, *first_shape):
            raise ValueError(
                f"The inputs in {path} must have one shape, {first_shape}, and one label each. "
                f"Received: {x} of shape {arrays[x].shape} and {y} of shape {arrays[y].shape}."
            )
    labels = [arrays[y] for _, y in pairs.values()]
    single_labels = [y for y in map(to_single_labels, labels) if y is not None]
    if get_task_class(task).is_single_label and len(single_labels) == len(labels):
        labels, class_names = _encode_classes(single_labels, class_names, unknown_label, path)

    splits = {
        name: Split.from_arrays(_validate_inputs(arrays[x], f"{x} in {path}"), targets, x)
        for (name, (x, _)), targets in zip(pairs.items(), labels, strict=True)
    }
    # Only the last split is evaluated, so only it needs the groups.
    *_, name = splits
    suffixed = {
        key.rpartition("_")[0]: arrays[key] for key in arrays if parse_split_name(key) == name
    }
    frame = read_group_arrays(arrays | suffixed, groups, len(splits[name]), path)
    splits[name] = dataclasses.replace(splits[name], groups=frame)
    used = {key for pair in pairs.values() for key in pair}
    if not groups and (skipped := [key for key in arrays if key not in used]):
        warnings.warn(f"Skipped these arrays of {path}: {format_names(skipped)}.", stacklevel=2)
    return Splits.from_dict(splits, class_names or [])


def load_unlabelled_npz(path: Path) -> Split:
    """Read `x`, `x_test` or the only array."""
    arrays = read_npz(path)
    keys = [k for k in arrays if k.lower().removesuffix("_test") in _INPUT_NAMES] or list(arrays)
    if len(keys) != 1 or not (x := arrays[keys[0]]).ndim or not len(x):
        raise ValueError(
            f"{path} must hold the new inputs as x. Received: {format_names(list(arrays))}."
        )
    return Split.from_arrays(_validate_inputs(x, f"{keys[0]} in {path}"), np.zeros(len(x), int))


def pop_class_names(arrays: dict[str, Array]) -> list[str] | None:
    key = next((key for key in arrays if key.lower() == "class_names"), None)
    return arrays.pop(key).astype(str).ravel().tolist() if key else None


def read_group_arrays(
    arrays: dict[str, Array], names: Sequence[str], count: int, path: Path
) -> Any:
    """Return the arrays `names` as a data frame of `count` rows, or None if there are no names."""
    if not names:
        return None
    # pandas takes a third of a second to import, and most commands do not need it.
    import pandas as pd

    if invalid := [name for name in names if np.shape(arrays.get(name, ())) != (count,)]:
        raise ValueError(
            f"--groups must name arrays of shape ({count},) in {path}, among "
            f"{format_names(list(arrays))}. Received: {invalid[0]!r}."
        )
    return pd.DataFrame({name: arrays[name] for name in names})


def to_single_labels(y: Array) -> Array | None:
    """Return one index or name for each sample, or None for multi-hot rows and masks."""
    if y.size == len(y):
        return y.reshape(-1)
    is_one_hot = y.ndim == 2 and y.dtype.kind != "U" and np.allclose(y.sum(axis=1), 1)
    return y.argmax(axis=1) if is_one_hot else None


def _parse_key(key: str) -> tuple[str | None, str]:
    """Return the split and the role in a key such as `x_test`, `Xtest` or `test_images`."""
    words = split_words(re.sub("(?i)^([xy])(?=tr|val|dev|test)", r"\1_", key))
    role = [word for word in words if not parse_split_name(word)]
    return "train" if role == words else parse_split_name(" ".join(words)), " ".join(role)


def _find_pairs(keys: list[str], path: Path) -> dict[str, tuple[str, str]]:
    """Return the keys of each split's inputs and labels."""

    def find_keys(split_name: str, roles: Sequence[str]) -> list[str]:
        matches = ([key for key in keys if _parse_key(key) == (split_name, role)] for role in roles)
        return next(filter(None, matches), [])

    pairs = {}
    for name in SPLIT_NAMES:
        x, y = find_keys(name, _INPUT_NAMES), find_keys(name, _LABEL_NAMES)
        if len(x) == len(y) == 1:
            pairs[name] = x[0], y[0]
        elif x or y:
            raise ValueError(
                f"Each split in {path} needs one array of inputs and one of labels, as in x_test "
                f"and y_test. Received: {format_names(x + y)} for the {name} split."
            )
    if not pairs:
        raise ValueError(
            f"{path} must hold x and y, or x_train and y_train. Received: {format_names(keys)}."
        )
    return pairs


def _validate_inputs(x: Array, name: str) -> Array:
    if x.dtype.kind not in "biufU":
        raise ValueError(f"{name} must hold real numbers or text. Received: dtype {x.dtype}.")
    return x if x.dtype.kind in "iuU" else x.astype(np.float32, copy=False)


def _encode_classes(
    labels: list[Array], class_names: list[str] | None, unknown_label: str | None, path: Path
) -> tuple[list[Array], list[str]]:
    """Return each split's class indices, and the names. By default each label is a class."""
    is_text, *others = {y.dtype.kind == "U" for y in labels}
    if others:
        raise ValueError(f"The labels in {path} must be all numbers or all names. Received: both.")
    # Booleans become integers.
    labels = labels if is_text else [y + 0 for y in labels]
    if len(values := np.unique(np.concatenate(labels))) > _MAX_CLASSES:
        raise ValueError(
            f"{path} may have at most {_MAX_CLASSES:,} classes. Received: {len(values):,}."
        )
    names = [name for name in map(format_label, values.tolist()) if name != unknown_label]
    if invalid := [name for name in names if not (is_text or name.isdecimal())]:
        raise ValueError(
            f"The labels in {path} must be names or integers from 0 up. Received: {invalid[0]}. "
            "If that marks an out-of-scope sample, pass it as --unknown_label."
        )
    lookup = class_names if is_text else class_names and get_class_names(None, len(class_names))
    indices = [encode_labels(y, lookup or names, {unknown_label: UNKNOWN_CLASS}) for y in labels]
    return indices, class_names or names
