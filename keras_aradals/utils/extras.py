"""Importing an optional dependency."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs the `{extra}` extra, and {error.name} is not installed. "
            f'In a checkout of keras_aradals, run: pip install ".[{extra}]"'
        ) from error
