"""The time of `fit()` with `ARAdaLS()` over the time without it: median and range of five runs."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

import keras_aradals as ka
from benchmarks import common
from benchmarks.fit_timing import format_ratios, measure_epoch_seconds
from keras_aradals import architectures, datasets
from keras_aradals.callbacks.ranking_schedule import list_ranking_epochs
from keras_aradals.utils.types import Array

# A run that measures one epoch takes the median of this many.
_EPOCHS_PER_RUN = 5


def load_images(source: str, sample_count: int) -> tuple[Array, Array]:
    return datasets.load(source).train.sample(sample_count).arrays()


def create_table(source: str, sample_count: int) -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    x = random.standard_normal((sample_count, 32), np.float32)
    return x, (x[:, :10] + random.normal(size=(sample_count, 10))).argmax(axis=1).astype(np.int32)


def build_cnn(x: Array) -> keras.Model:
    return architectures.build("small_cnn", x[:512], 10, "flip")


def build_dense_model(x: Array) -> keras.Model:
    stack = [layers.Dense(64, "relu"), layers.Dense(10, "softmax")]
    return keras.Sequential([keras.Input(x.shape[1:]), *stack])


class Case(NamedTuple):
    """With `epochs` a run is a whole fit, and otherwise an epoch with no compilation or ranking."""

    load: Callable[[str, int], tuple[Array, Array]]
    build: Callable[[Array], keras.Model]
    sample_count: int
    epochs: int | None = None
    batch_size: int = 32
    steps_per_execution: int = 1
    jit_compile: bool | str = "auto"


_SHORT_STEPS = Case(create_table, build_dense_model, 51_200, steps_per_execution=32)
CASES = {
    "epoch": Case(load_images, build_cnn, 1280),
    "short_steps": _SHORT_STEPS,
    # Keras uses XLA by default on JAX, and on TensorFlow if there is a GPU.
    "short_steps_xla": _SHORT_STEPS._replace(jit_compile=True),
    "cnn": Case(load_images, build_cnn, 10_240, 30, batch_size=128),
    "table": Case(create_table, build_dense_model, 4000, 30),
}


def fit_model(
    case: Case, data: tuple[Array, Array], callback: ka.ARAdaLS | None, timer: Any
) -> None:
    model = case.build(data[0])
    from_logits = getattr(model.layers[-1], "activation", None) is keras.activations.linear
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits)
    settings = {"steps_per_execution": case.steps_per_execution, "jit_compile": case.jit_compile}
    model.compile("adam", loss, metrics=["accuracy"], **settings)
    callbacks = [timer] if callback is None else [callback, timer]
    model.fit(*data, case.batch_size, case.epochs, 0, callbacks, validation_split=0.2)


def measure_seconds(case: Case, data: tuple[Array, Array], run_count: int) -> Array:
    """Return the plain and the callback's seconds of each run. The two fits alternate by epoch."""

    def measure_epochs(case: Case) -> Array:
        fits = [functools.partial(fit_model, case, data, c) for c in (None, ka.ARAdaLS())]
        return measure_epoch_seconds(fits)

    if case.epochs is not None:
        return np.sum([measure_epochs(case) for _ in range(run_count)], axis=2).T
    count = run_count * _EPOCHS_PER_RUN
    epochs = count + 1 + 2 * len(list_ranking_epochs(2 * count))
    # A ranking takes one validation and the next epoch.
    excluded = [0, *(epoch - lag for epoch in list_ranking_epochs(epochs) for lag in (0, 1))]
    seconds = np.delete(measure_epochs(case._replace(epochs=epochs)), excluded, axis=1)
    return np.median(seconds[:, -count:].reshape(2, run_count, -1), axis=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="images of 10 classes: an .npz file or a TFDS name")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--samples", type=int, help="overrides each case's number of samples")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    common.print_machine()
    for name in arguments.cases:
        case = CASES[name]
        data = case.load(arguments.data, arguments.samples or case.sample_count)
        plain, smoothed = measure_seconds(case, data, arguments.runs)
        print(f"{name}: {format_ratios(smoothed / plain)} of {np.median(plain):.2f} s", flush=True)


if __name__ == "__main__":
    main()
