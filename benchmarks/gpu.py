"""Runs everything that needs a GPU, on JAX and without TensorFlow, in calls of limited length.

Repeat the command until it reports that all stages are done. Each stage writes a log into --output.
A stage that exceeds the time limit runs again, and the study resumes from its finished runs.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
# The other core tests need TensorFlow's pipelines or its export.
_TEST_PATHS = ("attacks", "augmentation", "metrics", "callbacks/test_logit_scaling.py")


def list_stages(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Return the module and the flags of each stage."""
    data, output = arguments.data.resolve(), arguments.output.resolve()
    return {
        "training": ["benchmarks.training", f"--data={data}"],
        "transfers": ["benchmarks.transfers"],
        "tests": ["pytest", "-q", "-m", "core", *(f"tests/{path}" for path in _TEST_PATHS)],
        "study": [
            *("benchmarks.reproduce", "images", "--data", f"cifar10={data}"),
            *(f"--corrupted={arguments.corrupted.resolve()}", f"--change={arguments.change}"),
            *(f"--results={output / 'images.json'}", f"--models={output}"),
            f"--workers={arguments.workers}",
        ],
        "attacks": [
            *("benchmarks.attacks", f"--data={data}", "--samples=512", "--only=steps=20"),
            f"--model={arguments.model.resolve()}",
        ],
    }


def run_stage(command: list[str], log_path: Path, timeout: float) -> int | None:
    """Return the exit status, or None after the timeout, which also ends any worker processes."""
    # Several processes share the device, so none may reserve all of its memory.
    environment = os.environ | {"KERAS_BACKEND": "jax", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            return process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="CIFAR-10 as an .npz file")
    add("--corrupted", type=Path, required=True, help="the directory of CIFAR-10-C's .npy files")
    add("--model", type=Path, required=True, help="a CIFAR-10 .keras model for inputs in [0, 1]")
    add("--output", type=Path, default=Path("runs/gpu"))
    add("--stages", nargs="*", help="run these stages only")
    add("--minutes", type=float, default=9.5, help="the time limit of this call")
    add("--workers", type=int, default=8, help="the study's number of processes")
    add("--change", default="{}", help="as in benchmarks.reproduce")
    arguments = parser.parse_args(argv)
    stages = list_stages(arguments)
    if unknown := set(arguments.stages or ()) - set(stages):
        parser.error(f"--stages takes {list(stages)}. Received: {min(unknown)}.")
    deadline, failed_stages = time.monotonic() + 60 * arguments.minutes, []
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in arguments.stages or stages:
        log_path, marker_path = (arguments.output / f"{name}.{end}" for end in ("log", "done"))
        if marker_path.exists():
            continue
        print(f"Running {name}, into {log_path}", flush=True)
        status = run_stage(stages[name], log_path, deadline - time.monotonic())
        if status is None:
            sys.exit(f"The time limit ended the stage {name}. Run this command again.")
        if status:
            failed_stages.append(name)
        else:
            marker_path.touch()
    if failed_stages:
        sys.exit(f"These stages failed, and their logs say why: {', '.join(failed_stages)}.")
    print("All stages are done.")


if __name__ == "__main__":
    main()
