"""Changing attributes of a user's model temporarily."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patch_attributes(owner: object, **attributes: Any) -> Iterator[None]:
    """Set attributes of `owner`, bypassing Keras's tracking, and restore them on exit."""
    state = vars(owner)
    originals = {name: state[name] for name in attributes if name in state}
    try:
        state.update(attributes)
        yield
    finally:
        for name in attributes:
            state.pop(name, None)
        state.update(originals)
