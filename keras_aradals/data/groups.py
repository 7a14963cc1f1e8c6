"""Reading the `groups=` argument."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_aradals.data.class_names import format_label
from keras_aradals.utils.types import Array

MAX_GROUPS = 200


def read_groups(groups: Any, num_samples: int | None = None) -> dict[str, Array]:
    """Return a boolean mask of shape `(samples,)` for each value of each attribute in `groups`.

    Args:
        groups: An array, list or Series of one attribute, or a data frame, dict or matrix of
            several. Rows are matched by position. Missing values form a group. None gives `{}`.
        num_samples: The number of rows that `groups` must have, if that is known.

    >>> list(read_groups({"sex": ["M", "F", "M"], "zone": [2.0, 1.0, None]}))
    ['sex=F', 'sex=M', 'zone=1', 'zone=2', 'zone=(missing)']
    """
    if groups is None:
        return {}
    import pandas as pd

    masks: dict[str, Array] = {}
    for attribute, column in _list_attributes(groups):
        if np.ndim(column) != 1 or not len(column):
            raise ValueError(
                "`groups` must have one row for each sample. Received: an attribute of shape "
                f"{np.shape(column)}. Pass an array, a Series or a data frame."
            )
        codes, values = pd.factorize(pd.Series(column), sort=True)
        names = dict(enumerate(map(format_label, values[: MAX_GROUPS + 1])))
        names |= {-1: "(missing)"} if codes.min() < 0 else {}
        if len(masks) + len(names) > MAX_GROUPS:
            raise ValueError(
                f"`groups` may define at most {MAX_GROUPS} groups. Received: {len(values):,} "
                f"distinct values in {attribute or 'groups'!r:.100}. Bin numeric attributes, for "
                "example with `pandas.cut`, and merge rare values."
            )
        for code, name in names.items():
            key = f"{attribute}={name}" if attribute else name
            masks[key] = (codes == code) | masks.get(key, False)
        num_samples = len(codes) if num_samples is None else num_samples
        check_group_length(len(codes), num_samples)
    return masks


def check_group_length(row_count: int, num_samples: int) -> None:
    if row_count != num_samples:
        raise ValueError(
            f"`groups` must have one row for each of the {num_samples:,} samples. "
            f"Received: {row_count:,} rows."
        )


def _list_attributes(groups: Any) -> list[tuple[str, Any]]:
    if isinstance(groups, Mapping) or hasattr(groups, "columns"):
        return [(format_label(name), groups[name]) for name in getattr(groups, "columns", groups)]
    if np.ndim(groups) == 2:
        return [(f"column {index}", column) for index, column in enumerate(np.asarray(groups).T)]
    name = getattr(groups, "name", None)
    is_tensor = hasattr(groups, "numpy")
    return [("" if name is None else format_label(name), groups.numpy() if is_tensor else groups)]
