"""What the column names of a table of predictions say about their classes."""

import re
from collections.abc import Sequence
from typing import Any

from keras_aradals.data.class_names import format_label

_NUMBERED_COLUMN = re.compile(r"(\D*?\D)(\d+)(\D*)")
_NEGATIVE_COLUMN = re.compile(r"(.*[\W_])?(neg|negative|false|no)|.*\D0(\.0)?", re.IGNORECASE)


def get_column_names(frame: Any) -> list[str] | None:
    """Return a data frame's column names, or None for an array or for the default 0, 1, 2."""
    names = [format_label(name) for name in getattr(frame, "columns", ())]
    return None if names == [str(index) for index in range(len(names))] else names


def sort_numbered_columns(names: Sequence[str]) -> list[str]:
    """Sort names that differ only in a class number by that number. Others keep their order.

    >>> sort_numbered_columns(["p_0", "p_1", "p_10", "p_2"])
    ['p_0', 'p_1', 'p_2', 'p_10']
    """
    matches = [match for name in names if (match := _NUMBERED_COLUMN.fullmatch(name))]
    if len(matches) < len(names) or len({match.group(1, 3) for match in matches}) > 1:
        return list(names)
    return [match[0] for match in sorted(matches, key=lambda match: int(match[2]))]


def names_negative_class(name: str, class_names: Sequence[str] | None = None) -> bool:
    """Return whether a column's name says that it holds class 0, as `p_negative` or `pred_0` do.

    If `name` ends with one of `class_names`, the longest such class name decides.
    """
    matches = [c for c in class_names or () if re.search(rf"(^|[\W_]){re.escape(c)}$", name)]
    if class_names and matches:
        return max(matches, key=len) == class_names[0]
    return _NEGATIVE_COLUMN.fullmatch(name) is not None
