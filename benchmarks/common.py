"""Timing and printing for the benchmarks."""

import argparse
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_aradals import architectures, datasets
from keras_aradals.backend import native
from keras_aradals.cli.recipes import compile_model
from keras_aradals.utils.types import Array

BATCH_SIZE = 128


def create_parser(description: str | None, *, data: bool = True, model: bool = False) -> Any:
    result = argparse.ArgumentParser(description=description)
    if data:
        result.add_argument(
            "--data", required=True, help="an .npz file, a directory or a TFDS name"
        )
    if model:
        result.add_argument("--model", required=True, help="a .keras file for inputs in [0, 1]")
    return result


def describe_machine() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    device = "an accelerator" if native.has_accelerator() else f"CPU cores: {cores}"
    return f"Keras {keras.__version__} on {keras.backend.backend()}, {platform.machine()}, {device}"


def print_machine() -> None:
    print(describe_machine())


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = (
        " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row)
        for row in (header, ["---"] * len(header), *rows)
    )
    return "\n".join(f"| {line} |" for line in lines)


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    print(format_markdown_table(header, rows), end="\n\n", flush=True)


def load_in_unit_range(split: datasets.Split) -> tuple[Array, Array]:
    x, y = split.arrays()
    return (x / np.float32(255) if x.dtype == np.uint8 else x), y


def load_held_out(source: str, samples: int | None = None) -> tuple[Array, Array]:
    splits = datasets.load(source)
    split = splits.held_out or splits.train
    return load_in_unit_range(split if samples is None else split.sample(samples))


def build_small_cnn(
    x: Array, y: Array, epochs: int, seed: int = 0, name: str = "small_cnn", batch: int = BATCH_SIZE
) -> keras.Model:
    keras.utils.set_random_seed(seed)
    model = architectures.build(name, x[:512], int(y.max()) + 1, "flip")
    compile_model(model, epochs * -(-len(x) // batch))
    return model


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure_median_seconds(
    functions: Mapping[str, Callable[[], Any]], repeats: int
) -> dict[str, float]:
    """Interleave the functions, so that a drift in the machine's speed affects all equally."""
    rounds = [
        {name: time_call(function)[0] for name, function in functions.items()}
        for _ in range(repeats)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in functions}
