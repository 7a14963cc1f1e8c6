"""Timing `fit()` calls against each other, so that a drift in speed affects all equally."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import keras
import numpy as np

from keras_aradals.utils.types import Array


@contextmanager
def _disable_autotuner() -> Iterator[None]:
    """Freeing a tf.data iterator can wait for its autotuner, which stalls random epochs."""
    if keras.backend.backend() != "tensorflow":
        yield
        return
    import tensorflow as tf

    options, iterate = tf.data.Options(), tf.data.Dataset.__iter__
    options.autotune.enabled = False
    with mock.patch.object(tf.data.Dataset, "__iter__", lambda d: iterate(d.with_options(options))):
        yield


def format_ratios(ratios: Array) -> str:
    low, median, high = np.quantile(ratios, [0, 0.5, 1])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def measure_epoch_seconds(fits: Sequence[Callable[[keras.callbacks.Callback], Any]]) -> Array:
    """Run `fit()` calls of equal length in turns of one epoch, and time each one's epochs.

    Each gets a callback to put last. The first epoch includes the set-up and the compilation, and
    the last one the end of the call.
    """
    turns = [threading.Semaphore(index == 0) for index in range(len(fits))]
    seconds: list[list[float]] = [[] for _ in fits]

    def run(index: int) -> None:
        def yield_to_next(*_: Any) -> None:
            nonlocal start
            seconds[index].append(time.perf_counter() - start)
            turns[(index + 1) % len(fits)].release()
            turns[index].acquire()
            start = time.perf_counter()

        turns[index].acquire()
        start = time.perf_counter()
        try:
            fits[index](keras.callbacks.LambdaCallback(on_epoch_end=yield_to_next))
            seconds[index][-1] += time.perf_counter() - start
        finally:
            # After an error, the others must not wait for this thread's turns.
            turns[(index + 1) % len(fits)].release(2**20)

    with _disable_autotuner(), ThreadPoolExecutor(len(fits)) as threads:
        list(threads.map(run, range(len(fits))))
    return np.array(seconds)
