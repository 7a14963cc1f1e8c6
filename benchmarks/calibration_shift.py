"""`calibrate` against a temperature, on clean data and under distribution shift.

With --model, the shifts are corruptions of the data's images. Without it, the data has domains,
and a small model is trained on some of them, once plainly and once with `ARAdaLS(distort=True)`.
An interrupted run resumes with the next task.
"""

from functools import partial
from typing import Any

import keras
import numpy as np

import keras_aradals as ka
from benchmarks import common, results, shifted_tasks
from benchmarks.shifted_tasks import LabelledData, ShiftedTask
from keras_aradals.utils.types import Array

_CALIBRATORS: dict[str, dict[str, Any]] = {
    "temperature": {"method": "temperature"},
    "auto": {},
    "auto without noise and blur": {"leave_out": ("noise", "blur")},
}


def score_model(model: keras.Model, data: LabelledData) -> list[float]:
    probabilities, y = model.predict(data[0], batch_size=250, verbose=0), data[1]
    metrics = ka.metrics.ExpectedCalibrationError(), ka.metrics.NegativeLogLikelihood()
    accuracy = float(np.mean(probabilities.argmax(axis=1) == y))
    return [accuracy, *(float(metric(y, probabilities)) for metric in metrics)]


def score_calibrators(task: ShiftedTask) -> dict[str, Any]:
    """Return each calibrator's accuracy, ECE and NLL: on the clean data, then on each shift."""
    names = list(_CALIBRATORS)[: 3 if task.clean[0].ndim == 4 else 2]
    models = {
        name: ka.calibrate(task.model, *task.held_out, **_CALIBRATORS[name], verbose=0)
        for name in names
    }
    if task.train_model is not None:
        models["ARAdaLS(distort=True)"] = task.train_model(ka.ARAdaLS(distort=True))
    scores = {name: [score_model(model, task.clean)] for name, model in models.items()}
    for data in task.iterate_shifts():
        for name, model in models.items():
            scores[name].append(score_model(model, data))
    return scores


def print_scores(scores_by_task: dict[str, Any]) -> None:
    rows = []
    for task_name, scores in scores_by_task.items():
        baseline_ece = np.mean(scores["temperature"][1:], axis=0)[1]
        for name, (clean, *shifts) in scores.items():
            accuracy, ece, nll = np.mean(shifts, axis=0)
            percentages = [f"{100 * value:.1f}" for value in (*clean[:2], accuracy, ece)]
            cells = [*percentages[:2], clean[2], *percentages[2:], nll, f"{ece / baseline_ece:.2f}"]
            rows.append([task_name, name, *cells])
    header = ["Accuracy", "ECE", "NLL", "Shifted accuracy", "ECE", "NLL", "ECE over temperature's"]
    common.print_table(["Model", "Calibrator", *header], rows)


def predict_batches(model: keras.Model, x: Array, batch_size: int) -> None:
    """Avoid `predict`, whose input pipeline takes long enough to hide small differences."""
    for start in range(0, len(x), batch_size):
        model.predict_on_batch(x[start : start + batch_size])


def print_costs(task: ShiftedTask) -> None:
    model, (x, y) = task.model, task.held_out
    predict_seconds, _ = common.time_call(lambda: model.predict(x, verbose=0))
    fit_seconds, calibrated = common.time_call(lambda: ka.calibrate(model, x, y, verbose=0))
    calls = {
        "`predict` on one image": lambda m: m.predict(x[:1], verbose=0),
        "100 batches of 1": lambda m: predict_batches(m, x[:100], 1),
        "4 batches of 128": lambda m: predict_batches(m, x[:512], 128),
    }
    rows = []
    for name, call in calls.items():
        functions = {"plain": partial(call, model), "calibrated": partial(call, calibrated)}
        first, later = (common.measure_median_seconds(functions, repeats) for repeats in (1, 9))
        ratios = [seconds["calibrated"] / seconds["plain"] for seconds in (first, later)]
        rows.append([name, later["plain"], *ratios])
    common.print_machine()
    print(
        f"Seconds on {len(x)} samples: calibrate {fit_seconds:.1f}, predict {predict_seconds:.1f}"
    )
    common.print_table(["Call", "Plain, seconds", "Calibrated over plain, first", "Later"], rows)


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    shifted_tasks.add_arguments(parser)
    parser.add_argument("--costs", action="store_true", help="time the fit and the predictions")
    options = parser.parse_args()
    path = options.output / "results.json"
    for name, create_task in shifted_tasks.list_tasks(options).items():
        if options.costs:
            print_costs(create_task())
        else:
            results.get_or_compute_result(
                path, name, lambda create=create_task: score_calibrators(create())
            )
    if not options.costs:
        print_scores(results.read_results(path))


if __name__ == "__main__":
    main()
