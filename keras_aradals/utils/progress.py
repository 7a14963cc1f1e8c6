"""A progress bar that appears only for long work."""

import sys
import time

import keras

from keras_aradals.utils.text import print_message

_DELAY_SECONDS = 1.0


class Progress:
    """Counts finished work, and shows Keras's bar once the work has taken a second."""

    def __init__(self, title: str, total: int | None, verbose: int, unit: str = "sample") -> None:
        self._title = title
        # A bar redraws itself with backspaces, which would corrupt a log file.
        redraws = verbose != 2 and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        self._bar = keras.utils.Progbar(total, verbose=1 if redraws else 2, unit_name=unit)
        self._show_after = time.monotonic() + (_DELAY_SECONDS if verbose else float("inf"))
        self._is_shown = False
        self._count = 0

    def add(self, count: int) -> None:
        self._count += count
        if (
            not self._is_shown
            and self._count != self._bar.target
            and time.monotonic() > self._show_after
        ):
            self._is_shown = True
            print_message(1, self._title)
        if self._is_shown:
            self._bar.update(self._count, finalize=False)

    def close(self) -> None:
        if self._is_shown:
            self._bar.target = self._count
            self._bar.update(self._count, finalize=True)
