"""Times of the ECE against torchmetrics and netcal, of each metric in `fit()`, and of the audit.

All data is synthetic.
"""

import importlib.util
import resource
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from scipy import special

import keras_aradals as ka
from benchmarks import common
from keras_aradals.utils.types import Array

_NUM_STEPS = 100
_IMAGE_SIZE, _NUM_MASK_CLASSES, _IMAGES_PER_BATCH = 512, 21, 4


def sample_outputs(num_samples: int, num_classes: int, scale: float = 4) -> tuple[Array, Array]:
    """Return labels, and the logits of a model that is over-confident by the temperature 1.5."""
    generator = np.random.default_rng(0)
    logits = scale * generator.standard_normal((num_samples, num_classes), np.float32)
    return (logits / 1.5 + generator.gumbel(size=logits.shape)).argmax(axis=1), logits


def list_ece_functions(y: Array, probabilities: Array) -> dict[str, Callable[[], float]]:
    """Return each library's ECE, on the array type that is native to it."""
    metric, tensors = (
        ka.metrics.ExpectedCalibrationError,
        [*map(ops.convert_to_tensor, (y, probabilities))],
    )
    functions = {
        "Ours, from tensors": lambda: float(metric()(*tensors)),
        "Ours, from NumPy": lambda: float(metric()(y, probabilities)),
    }
    if importlib.util.find_spec("torchmetrics"):
        import torch
        from torchmetrics.functional.classification import multiclass_calibration_error

        arguments = torch.from_numpy(probabilities), torch.from_numpy(y), probabilities.shape[1]
        functions["torchmetrics"] = lambda: float(
            multiclass_calibration_error(*arguments, validate_args=False)
        )
    if importlib.util.find_spec("netcal"):
        from netcal.metrics import ECE

        functions["netcal"] = lambda: float(ECE(bins=15).measure(probabilities, y))
    return functions


def benchmark_arrays() -> None:
    for shape in ((300, 10), (10_000, 10), (1_000_000, 10), (50_000, 1000)):
        y, logits = sample_outputs(*shape)
        probabilities = special.softmax(logits, axis=1)
        functions = list_ece_functions(y, probabilities)
        functions["audit"] = lambda p=probabilities, y=y: ka.audit(p, y).models["model"]["ece"]
        values = {name: function() for name, function in functions.items()}
        seconds = common.measure_median_seconds(functions, 7)
        rows = [[name, 1000 * seconds[name], values[name]] for name in functions]
        common.print_table([f"{shape[0]:,} x {shape[1]:,}", "Milliseconds", "ECE"], rows)


def benchmark_training_step() -> None:
    generator = np.random.default_rng(0)
    images = generator.random((common.BATCH_SIZE, 32, 32, 3), np.float32)
    y = generator.integers(0, 10, common.BATCH_SIZE)

    def prepare_fit(model: keras.Model, x: Array, metric: str | None = None) -> Callable[[], Any]:
        metrics = [getattr(ka.metrics, metric)(from_logits=True)] if metric else []
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=metrics)
        data = np.concatenate([x] * _NUM_STEPS), np.tile(y, _NUM_STEPS)
        return lambda: model.fit(*data, common.BATCH_SIZE, verbose=0, shuffle=False)

    # A metric's cost is lost in the noise of a CNN's step, so it is measured on one dense layer.
    fits = {
        str(name): prepare_fit(
            keras.Sequential([keras.Input((3,)), layers.Dense(10)]), images[:, 0, 0], name
        )
        for name in (*ka.metrics.__all__, None)
    }
    fits["cnn"] = prepare_fit(common.build_small_cnn(images, y, 1), images)
    seconds = common.measure_median_seconds(fits, 5)
    costs = {name: seconds[name] - seconds["None"] for name in ka.metrics.__all__}
    rows = [
        [name, 1000 * cost / _NUM_STEPS, f"{cost / seconds['cnn']:.1%}"]
        for name, cost in costs.items()
    ]
    common.print_table(["Metric", "Milliseconds a step", "Of a small CNN's step"], rows)


def benchmark_segmentation(num_images: int) -> None:
    """Audit a model of two layers, whose cheap `predict` makes the audit's cost most visible."""
    keras.utils.set_random_seed(0)
    shape = (_IMAGE_SIZE, _IMAGE_SIZE, 3)
    convolutions = [
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.Conv2D(_NUM_MASK_CLASSES, 1, activation="softmax"),
    ]
    model = keras.Sequential([keras.Input(shape), *convolutions])
    x = np.random.default_rng(0).normal(0, 10, (_IMAGES_PER_BATCH, 16, 16, 3)).astype("float32")
    x = x.repeat(_IMAGE_SIZE // 16, axis=1).repeat(_IMAGE_SIZE // 16, axis=2)
    y = model.predict_on_batch(x).argmax(axis=-1).astype("uint8")

    def get_peak_megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    baseline, added_peaks, num_batches = get_peak_megabytes(), [], num_images // _IMAGES_PER_BATCH

    def iterate_batches() -> Iterator[tuple[Array, Array]]:
        for _ in range(num_batches):
            yield x, y
            added_peaks.append(get_peak_megabytes() - baseline)

    audit_seconds, _ = common.time_call(lambda: ka.audit(model, iterate_batches(), verbose=0))
    predict_seconds = sum(
        common.time_call(lambda: model.predict_on_batch(x))[0] for _ in added_peaks
    )
    rows = [
        ["predict", predict_seconds, 1],
        ["audit", audit_seconds, audit_seconds / predict_seconds],
    ]
    common.print_table([f"{num_images} images", "Seconds", "Over predict"], rows)
    rows = [
        [(index + 1) * _IMAGES_PER_BATCH, added_peaks[index]]
        for index in (num_batches // 10, num_batches // 2, num_batches - 1)
    ]
    common.print_table(["Images audited", "Peak memory above predict's, MB"], rows)


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    parser.add_argument("part", choices=["arrays", "step", "segmentation"])
    parser.add_argument("--images", type=int, default=500)
    arguments = parser.parse_args()
    common.print_machine()
    if arguments.part == "segmentation":
        benchmark_segmentation(arguments.images)
    else:
        {"arrays": benchmark_arrays, "step": benchmark_training_step}[arguments.part]()


if __name__ == "__main__":
    main()
