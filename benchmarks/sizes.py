"""The time and memory of the library's calls and of the commands, on small and large inputs.

Each call gets a new copy of the model, so its time includes compilation. Memory is the growth of
the process during the call, as Linux reports it. "calls" needs the data and the model. "commands"
generates its data, and excludes the start of the process, which "startup" measures.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from scipy import special

import keras_aradals as ka
from benchmarks import common
from keras_aradals import datasets
from keras_aradals.cli.main import main as run_command
from keras_aradals.utils.types import Array

type ModelCall = Callable[[keras.Model], Any]

_SMALL_SIZE = 300
_MODEL = "--model=model.keras --data=data.npz"
_COMMANDS = (
    "audit --predictions=p.csv",
    "audit --predictions=p.csv --calibrated=out.csv",
    "decide --predictions=p.csv --max_error=0.2 --coverage=0.9 --groups=zone --output=out.csv",
    f"audit {_MODEL} --noattack",
    f"export {_MODEL} --max_error=0.2 --coverage=0.9 --monitor=monitor.npz --output=served",
    f"monitor {_MODEL} --monitor=monitor.npz",
    "train --data=data.npz --model=dense --epochs=3 --noattack --output=run",
)


def get_resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure_call(function: Callable[[], Any]) -> tuple[float, int]:
    """Return the seconds and the peak growth in megabytes of one call."""
    sizes, start = [get_resident_megabytes()], time.perf_counter()
    with futures.ThreadPoolExecutor(1) as thread:
        future = thread.submit(function)
        while futures.wait([future], 0.01).not_done:
            sizes.append(get_resident_megabytes())
    future.result()
    return time.perf_counter() - start, round(max(sizes) - sizes[0])


def compare_calls(
    description: str, create_model: Callable[[], keras.Model], calls: dict[str, ModelCall]
) -> Iterator[list[Any]]:
    """Yield a table row for each call, with its time relative to the first."""
    results = [measure_call(partial(call, create_model())) for call in calls.values()]
    for name, (seconds, megabytes) in zip(calls, results, strict=True):
        yield [description, name, seconds, seconds / results[0][0], megabytes]


def list_inference_calls(x: Array, y: Array) -> dict[str, ModelCall]:
    return {
        "predict": lambda model: model.predict(x, batch_size=256, verbose=0),
        "calibrate": lambda model: ka.calibrate(model, x, y, verbose=0),
        "audit, attack=False": lambda model: ka.audit(model, x, y, attack=False, verbose=0),
        "Monitor and check": lambda model: ka.Monitor(model, x, y, verbose=0).check(x, verbose=0),
    }


def list_attack_calls(x: Array, y: Array) -> dict[str, ModelCall]:
    return {
        "adversarial_robustness": lambda model: ka.adversarial_robustness(model, x, verbose=0),
        "audit": lambda model: ka.audit(model, x, y, verbose=0),
    }


def build_dense_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])


def create_table(row_count: int) -> tuple[Array, Array, Array]:
    """Return inputs, the dense model's logits, and labels for which those are underconfident."""
    random = np.random.default_rng(0)
    x = random.standard_normal((row_count, 64), np.float32)
    # This first `predict` also starts the input pipeline, which later calls reuse.
    logits = build_dense_model().predict(x, batch_size=4096, verbose=0)
    return x, logits, (10 * logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def benchmark_calls(options: Any) -> None:
    load_model = partial(keras.saving.load_model, options.model)
    split = datasets.load(options.data).evaluation_split
    images, image_labels = split.part(np.arange(options.images) % len(split)).arrays()
    images = images / np.float32(255) if images.dtype == np.uint8 else images
    table, _, table_labels = create_table(options.rows)
    rows: list[list[Any]] = []
    for unit, create_model, x, y in (
        ("rows", build_dense_model, table, table_labels),
        ("images", load_model, images, image_labels),
    ):
        for size in (_SMALL_SIZE, len(y)):
            calls = list_inference_calls(x[:size], y[:size])
            rows += compare_calls(f"{size:,} {unit}", create_model, calls)
    calls = list_attack_calls(images[:_SMALL_SIZE], image_labels[:_SMALL_SIZE])
    rows += compare_calls(f"{_SMALL_SIZE} images", load_model, calls)
    common.print_table(["Input", "Call", "Seconds", "Over the first call", "MB"], rows)


def run_checked(line: str) -> None:
    if run_command([*line.split(), "--verbose=0"]) == 1:
        raise RuntimeError(f"The command failed: {line}")


def benchmark_commands(_: Any) -> None:
    sizes, rows = (2_000, 100_000), [[f"`{line}`"] for line in _COMMANDS]
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        build_dense_model().save("model.keras")
        for size in sizes:
            x, logits, y = create_table(size)
            np.savez("data.npz", x=x, y=y)
            frame = pd.DataFrame(special.softmax(logits, axis=1)).add_prefix("p_")
            frame.assign(label=y, zone=np.arange(size) % 2).to_csv("p.csv")
            shutil.rmtree("run", ignore_errors=True)
            for row, line in zip(rows, _COMMANDS, strict=True):
                row.append("{:.1f} s, {} MB".format(*measure_call(partial(run_checked, line))))
    common.print_table(["Command", *(f"{size:,} rows" for size in sizes)], rows)


def benchmark_startup(_: Any) -> None:
    # Each command fails at its first check, which follows its imports.
    lines = ["-c __import__('keras')"] + [
        f"-m keras_aradals {arguments}"
        for arguments in ("--help", "audit", "decide", "export --model=none --output=none")
    ]
    run_python = partial(subprocess.run, capture_output=True)
    calls = {line: partial(run_python, [sys.executable, *line.split()]) for line in lines}
    rows = [[f"`python {line}`", measure_call(call)[0]] for line, call in calls.items()]
    common.print_table(["Process", "Seconds"], rows)


def main() -> None:
    cases = {"calls": benchmark_calls, "commands": benchmark_commands, "startup": benchmark_startup}
    parser = common.create_parser(__doc__, data=False)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--data", default="cifar10", help="an .npz file, a directory or a name")
    parser.add_argument("--model", help="a .keras file for that data, with inputs in [0, 1]")
    parser.add_argument("--images", type=int, default=30_000, help="repeats the held-out images")
    parser.add_argument("--rows", type=int, default=300_000, help="of a synthetic table")
    options = parser.parse_args()
    if "calls" in options.cases and options.model is None:
        parser.error('The case "calls" needs --model.')
    common.print_machine()
    for name in options.cases:
        cases[name](options)


if __name__ == "__main__":
    main()
