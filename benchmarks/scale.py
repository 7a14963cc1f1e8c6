"""The callback's time and memory as the data grows, on large images, and over a long run."""

import functools
import tracemalloc
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np

import keras_aradals as ka
from benchmarks import common
from benchmarks.fit_timing import measure_epoch_seconds
from keras_aradals.callbacks import training_pass
from keras_aradals.utils.types import Array

FEATURES = 64


def create_fit(sample_count: int, epochs: int, callbacks: list[Any]) -> Any:
    random = np.random.default_rng(0)
    x = random.standard_normal((sample_count + 2000, FEATURES), np.float32)
    y = (x[:, :10] + random.standard_normal((len(x), 10), np.float32)).argmax(axis=1)
    model = keras.Sequential(
        [keras.Input((FEATURES,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = {"x": x[2000:], "y": y[2000:], "validation_data": (x[:2000], y[:2000])}
    return lambda timer: model.fit(
        **data, batch_size=512, epochs=epochs, callbacks=[*callbacks, timer], verbose=0
    )


def measure_peak_bytes(sample_count: int, callbacks: list[Any]) -> int:
    """Return the peak memory of Python and NumPy, from a ranking of the training samples on."""
    # Six epochs rank once: after the third.
    start = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: epoch == 2 and tracemalloc.start()
    )
    create_fit(sample_count, 6, callbacks)(start)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def read_resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def time_large_images() -> list[Any]:
    """Return microseconds an image, for a model so small that hashing its inputs shows."""
    random = np.random.default_rng(0)
    x, y = random.random((256, 224, 224, 3), np.float32), np.arange(256) % 2
    x[..., 0] += y[:, None, None]

    def create_image_fit(labels: Array, callbacks: list[Any]) -> Any:
        stack = [keras.layers.Conv2D(4, 4, 4), keras.layers.GlobalAveragePooling2D()]
        model = keras.Sequential([keras.Input(x.shape[1:]), *stack, keras.layers.Dense(2)])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        settings = {"validation_data": (x[:64], y[:64]), "epochs": 6, "verbose": 0}
        return lambda timer: model.fit(x, labels, **settings, callbacks=[*callbacks, timer])

    fits = [
        create_image_fit(y, []),
        create_image_fit(y, [ka.AdaLS(blend=False)]),
        create_image_fit(ka.with_ids((x, y))[1], [ka.AdaLS(blend=False)]),
        create_image_fit(y, [ka.AdaLS()]),
    ]
    return list(np.median(measure_epoch_seconds(fits)[:, 2:-1], axis=1) * 1e6 / len(x))


def main() -> None:
    common.create_parser(__doc__, data=False).parse_args()
    common.print_machine()
    rows = []
    for sample_count in (20_000, 200_000):
        plain, smoothed = measure_epoch_seconds(
            [create_fit(sample_count, 6, []), create_fit(sample_count, 6, [ka.ARAdaLS()])]
        )
        extra = measure_peak_bytes(sample_count, [ka.ARAdaLS()]) - measure_peak_bytes(
            sample_count, []
        )
        to_microseconds = functools.partial(np.multiply, 1e6 / sample_count)
        rows.append(
            [
                sample_count,
                *to_microseconds([plain[4], smoothed[4], smoothed[3]]),
                extra / 1e6,
                extra / sample_count,
            ]
        )
    header = [
        "Samples",
        "Plain epoch, us a sample",
        "With ARAdaLS",
        "Ranking epoch",
        "Extra MB",
        "Extra bytes a sample",
    ]
    common.print_table(header, rows)
    common.print_table(
        ["Plain, us an image", "Hashed", "With ids", "With mixup too"], [time_large_images()]
    )

    resident: list[float] = []
    recorder = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: resident.append(read_resident_megabytes())
    )
    # The default schedule ranks three times in 100 epochs. Ranking in each would show a leak.
    with mock.patch.object(
        training_pass, "list_ranking_epochs", lambda epochs, _: range(1, epochs)
    ):
        create_fit(5000, 100, [ka.ARAdaLS()])(recorder)
    common.print_table(
        ["Epoch", "Resident MB, ranking in every epoch"],
        [[e, resident[e - 1]] for e in (10, 25, 50, 75, 100)],
    )


if __name__ == "__main__":
    main()
