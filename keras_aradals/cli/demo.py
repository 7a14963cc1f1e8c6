"""`keras-aradals demo`."""

from pathlib import Path

import keras
import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from keras_aradals import architectures, datasets, plots
from keras_aradals.calibration.calibrate import calibrate
from keras_aradals.callbacks import ARAdaLS
from keras_aradals.cli.commands import Flags
from keras_aradals.evaluation.audit import audit
from keras_aradals.evaluation.report import Report
from keras_aradals.utils.files import write_atomically
from keras_aradals.utils.text import print_message
from keras_aradals.utils.types import Array
from keras_aradals.utils.validation import validate_integer

_VALIDATION_FRACTION, _BATCH_SIZE = 0.2, 64
_PLOTTED_MODELS = ("Plain", "calibrate()", "ARAdaLS(distort=True)")


def run_command(flags: Flags) -> None:
    epochs, output = validate_integer("epochs", flags.epochs), flags.output
    if Path(output).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--output must end in .png, .pdf, .svg or similar. Received: {output}.")
    data = datasets.load(datasets.DEMO)
    train, validation = (split.arrays() for split in data.training_pair(_VALIDATION_FRACTION, 0))
    x_test, y_test = data.evaluation_split.arrays()

    def train_model(name: str, *callbacks: keras.callbacks.Callback) -> keras.Model:
        print_message(flags.verbose, f"Training for {epochs} epochs: {name}")
        keras.utils.set_random_seed(0)
        model = architectures.build("dense", train[0], len(data.class_names))
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(*train, _BATCH_SIZE, epochs, 0, list(callbacks), validation_data=validation)
        return model

    plain = train_model("a plain model")
    models = {
        "Plain": plain,
        "Temperature scaling": calibrate(plain, *validation, "temperature", verbose=0),
        "calibrate()": calibrate(plain, *validation, verbose=0),
        "ARAdaLS()": train_model("ARAdaLS()", ARAdaLS()),
        "ARAdaLS(distort=True)": train_model("ARAdaLS(distort=True)", ARAdaLS(distort=True)),
    }
    images = {"clean": x_test, "corrupted": _corrupt_images(x_test)}
    reports = {
        (name, condition): audit({name: model}, x, y_test, attack=False, verbose=0)
        for name, model in models.items()
        for condition, x in images.items()
    }
    print(f"\n{'':22}{'Clean images':>26}{'Corrupted images':>26}")
    print(" " * 22 + f"{'Accuracy':>12}{'ECE':>7}{'NLL':>7}" * 2)
    for name in models:
        metrics = [reports[name, condition].models[name] for condition in images]
        cells = (f"{m['accuracy']:>12.1%}{m['ece']:>7.1%}{m['nll']:>7.2f}" for m in metrics)
        print(f"{name:22}{''.join(cells)}")
    _plot_diagrams(reports, list(images), output)
    print(
        "\nECE is the mean gap between confidence and accuracy, and NLL is the log loss: lower is "
        f"better.\nMeasured on {len(y_test):,} test images of Fashion-MNIST. Diagrams: {output}"
    )


def _corrupt_images(images: Array) -> Array:
    """Apply salt-and-pepper noise, dark scan lines and pixelation to a third of the images each."""
    result = images.copy()
    noisy, striped, pixelated = result[0::3], result[1::3], result[2::3]
    uniform = np.random.default_rng(0).random(noisy.shape)
    noisy[uniform < 0.1], noisy[uniform > 0.9] = 0, 255
    striped[:, ::3] = 0
    pixelated[:] = pixelated[:, 2::4, 2::4].repeat(4, axis=1).repeat(4, axis=2)
    return result


def _plot_diagrams(
    reports: dict[tuple[str, str], Report], conditions: list[str], path: str
) -> None:
    figure = Figure(figsize=(12, 7), layout="constrained")
    axes = figure.subplots(len(conditions), len(_PLOTTED_MODELS))
    for (row, column), ax in np.ndenumerate(axes):
        name, condition = _PLOTTED_MODELS[column], conditions[row]
        report = reports[name, condition]
        title = f"{name}, {condition}: accuracy {report.models[name]['accuracy']:.0%}"
        plots.reliability_diagram(report, ax).set_title(title, fontsize=10)
    figure.supxlabel(
        "Bars that end on the diagonal are calibrated. "
        "The numbers count a bar's images, and pale bars have few.",
        fontsize=10,
    )
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=90)
