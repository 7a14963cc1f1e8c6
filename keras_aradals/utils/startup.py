"""Detecting whether this process is the command line."""

import sys
from pathlib import Path


def is_command_line() -> bool:
    """Return whether the process is `keras-aradals` or `python -m keras_aradals`."""
    # While Python looks for the module of `-m`, its name is only in `orig_argv`.
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)] == "keras_aradals"
    return any(Path(name).name.removesuffix(".exe") == "keras-aradals" for name in sys.argv[:1])
