"""The latency of a request to each type of export, and the time that an export takes."""

import argparse
import io
import itertools
import tempfile
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

import keras_aradals as ka
from benchmarks import common
from keras_aradals.utils.types import Array


def export_every_output(model: keras.Model, x: Array, y: Array, directory: Path) -> Path:
    return ka.export(
        model,
        directory,
        [str(index) for index in range(model.output_shape[-1])],
        # Any useful model can meet this error rate, and its value does not change the latency.
        threshold=ka.choose_threshold(model, x, y, max_error=0.3, verbose=0),
        sets=ka.prediction_sets(model, x, y, verbose=0),
        monitor=ka.Monitor(model, x, y, verbose=0),
        image_bytes=True,
        pixel_range=(0, 1),
        verbose=0,
    )


def encode_jpeg(image: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(np.rint(255 * image.squeeze()).astype(np.uint8)).save(file, "JPEG")
    return file.getvalue()


def measure_latency(arguments: argparse.Namespace, directory: Path) -> None:
    model, (x, y) = (
        keras.saving.load_model(arguments.model),
        common.load_held_out(arguments.data, 1000),
    )
    half = len(x) // 2
    calibrated = ka.calibrate(model, x[:half], y[:half], verbose=0)
    model.export(directory / "keras", verbose=False)
    paths = {
        "Plain": ka.export(model, directory, verbose=0),
        "Keras's model.export()": directory / "keras",
        "Every output": export_every_output(model, x[half:], y[half:], directory),
        "Calibrated, every output": export_every_output(calibrated, x[half:], y[half:], directory),
    }
    loaded = {name: tf.saved_model.load(str(path)) for name, path in paths.items()}
    rows = []
    for size in (1, 32):
        batch, files = tf.constant(x[:size]), tf.constant([encode_jpeg(row) for row in x[:size]])
        calls = {
            name: partial(module.signatures["serving_default"], batch)
            for name, module in loaded.items()
        }
        serve_files = loaded["Calibrated, every output"].signatures["image_bytes"]
        calls["The same from JPEG files"] = partial(serve_files, files)
        medians = common.measure_median_seconds(calls, arguments.repeats or 200)
        rows += [[size, name, 1000 * s, s / medians["Plain"]] for name, s in medians.items()]
    common.print_table(["Batch", "Export", "Milliseconds", "Over the plain export"], rows)


def measure_export_time(repeats: int, directory: Path) -> None:
    """Export a new ResNet-50 in each call, so that none reuses another's traces."""
    exporters = {
        "model.export()": lambda model, path: model.export(path, verbose=False),
        "export": lambda model, path: ka.export(model, path, verbose=0),
    }
    rows, counter = [], itertools.count()
    for repeat in range(repeats):
        seconds = []
        for export in exporters.values():
            model, path = keras.applications.ResNet50(weights=None), directory / str(next(counter))
            seconds.append(common.time_call(partial(export, model, path))[0])
        rows.append([repeat, *seconds, seconds[1] / seconds[0]])
    common.print_table(["Run", *(f"{name}, seconds" for name in exporters), "Ratio"], rows)


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    parser.add_argument("--data", help="images for --model: an .npz file, a directory or TFDS name")
    parser.add_argument("--model", help="a .keras file for inputs in [0, 1], to measure latency")
    parser.add_argument("--repeats", type=int, help="200 requests, or without --model 5 exports")
    arguments = parser.parse_args()
    common.print_machine()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.model:
            measure_latency(arguments, Path(directory))
        else:
            measure_export_time(arguments.repeats or 5, Path(directory))


if __name__ == "__main__":
    main()
