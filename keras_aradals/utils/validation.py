"""Validation of scalar arguments, with uniform error messages."""

import difflib
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def validate_integer(name: str, value: object, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
    """Return `value` if it is an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer. Received: {name}={value!r}.")
    if not minimum <= int(value) <= maximum:
        rule = f"at least {minimum}" if int(value) < minimum else f"at most {maximum:,}"
        raise ValueError(f"`{name}` must be {rule}. Received: {name}={value}.")
    return int(value)


def validate_positive_float(name: str, value: object, *, allow_zero: bool = False) -> float:
    """Return `value` if it is a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number. Received: {name}={value!r}.")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        rule = "zero or more" if allow_zero else "above zero"
        raise ValueError(f"`{name}` must be finite and {rule}. Received: {name}={value}.")
    return number


def validate_fraction(name: str, value: object) -> float:
    """Return `value` if it lies strictly between 0 and 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number. Received: {name}={value!r:.100}.")
    if not 0 < float(value) < 1:
        raise ValueError(
            f"`{name}` must be above 0 and below 1. Received: {name}={value}. "
            "Give a fraction, such as 0.05 for 5%."
        )
    return float(value)


def validate_bounds(bounds: Any) -> tuple[float, float] | None:
    """Return box constraints as `(low, high)`, or None for no constraint."""
    if bounds is None:
        return None
    box = np.asarray(bounds, dtype=float)
    if box.shape != (2,) or not -math.inf < box[0] < box[1] < math.inf:
        raise ValueError(
            "`bounds` must be two finite numbers, the lower first, or None for no box. "
            f"Received: bounds={bounds}."
        )
    return float(box[0]), float(box[1])


def validate_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(
            f"`{name}` must be one of {', '.join(choices)}. "
            f"Received: {name}={value!r}.{format_suggestion(str(value), choices)}"
        )


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that proposes the choice closest to `value`, or "" if none is close."""
    matches = difflib.get_close_matches(value, choices, 1)
    return f" Did you mean {matches[0]}?" if matches else ""
