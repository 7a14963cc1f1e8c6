"""Counts the reads from device to host in an epoch without a ranking, on synthetic data."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np

import keras_aradals as ka

BATCH_SIZE, IMAGE_SHAPE = 32, (16, 16, 3)


class ReadCounts(NamedTuple):
    """The reads inside the training and validation steps, and the bytes of the whole epoch."""

    step_reads: int
    epoch_bytes: int


def list_read_functions() -> list[tuple[Any, str]]:
    """Return the functions through which Python gets a tensor's data, as `(owner, name)`."""
    tensor_type, backend = type(keras.ops.zeros(())), keras.backend.backend()
    names = ["__array__", "__bool__", "__float__", "__int__"]
    names += {"tensorflow": ["numpy"], "jax": ["item"], "torch": ["numpy", "item"]}[backend]
    # On a CPU, NumPy reads a tensor through the buffer protocol, which calls no method.
    functions = [(np, "asarray"), (np, "array")]
    return functions + [(tensor_type, name) for name in names]


@contextmanager
def record_reads() -> Iterator[list[int]]:
    """Yield a list that receives the number of bytes of each tensor that is read."""
    sizes: list[int] = []
    is_reading = False

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def read(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_reading
            if is_reading or not (args and keras.ops.is_tensor(args[0])):
                return function(*args, **kwargs)
            is_reading, dtype = True, keras.backend.standardize_dtype(args[0].dtype)
            sizes.append(math.prod(args[0].shape) * np.dtype(dtype).itemsize)
            try:
                return function(*args, **kwargs)
            finally:
                is_reading = False

        return read

    with ExitStack() as stack:
        for owner, name in list_read_functions():
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield sizes


def count_reads(callbacks: list[Any], step_count: int, steps_per_execution: int = 1) -> ReadCounts:
    """Count the reads in the last epoch of a CNN, which validates on its training data."""
    random = np.random.default_rng(0)
    y = random.integers(0, 2, step_count * BATCH_SIZE, np.int32)
    x = random.random((len(y), *IMAGE_SHAPE), np.float32) + y[:, None, None, None].astype("f4")
    layers = [keras.layers.Conv2D(4, 4, 4), keras.layers.Flatten(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input(IMAGE_SHAPE), *layers])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, steps_per_execution=steps_per_execution)
    starts, step_reads = [], []

    class Counter(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            sizes.clear()
            step_reads.clear()

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            self.counts = ReadCounts(sum(step_reads[1:]), sum(sizes))

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            starts.append(len(sizes))

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            step_reads.append(len(sizes) - starts.pop())

        on_test_batch_begin, on_test_batch_end = on_train_batch_begin, on_train_batch_end

    # The first step of an epoch, which reads the `soft_labels` variable, is not counted.
    with record_reads() as sizes:
        counter = Counter()
        model.fit(x, y, BATCH_SIZE, 3, 0, [*callbacks, counter], validation_data=(x, y))
    return counter.counts


def main() -> None:
    step_count = 8
    print(f"{keras.backend.backend()}: {step_count} training and {step_count} validation steps")
    for name, callbacks in (("Plain", []), ("ARAdaLS()", [ka.ARAdaLS()])):
        print(name, count_reads(callbacks, step_count))


if __name__ == "__main__":
    main()
