"""A `Monitor`'s detection rate, its false alarm rate, and the error of its accuracy estimate.

With --model, the shifts are the corruptions of the data's images at severity 3. Without it, the
data has domains, and a small model trains on some of them. The baseline estimate is the mean
confidence after temperature scaling. Each check has --images inputs.
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

import keras_aradals as ka
from benchmarks import common, shifted_tasks
from benchmarks.shifted_tasks import LabelledData, ShiftedTask
from keras_aradals.data.batches import take_rows
from keras_aradals.models.logits import Logits
from keras_aradals.monitoring.drift import compute_p_values
from keras_aradals.monitoring.reference import fit_statistics
from keras_aradals.monitoring.statistics import SampleStatistics, SampleSummary
from keras_aradals.ood.features import HiddenFeatures
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Array


def iterate_tasks(options: argparse.Namespace) -> Iterator[tuple[str, ShiftedTask]]:
    for name, create_task in shifted_tasks.list_tasks(options).items():
        task = create_task()
        if options.model:
            # Each corruption comes at severity 1 and then at severity 3.
            severe = itertools.islice(task.iterate_shifts(), 1, None, 2)
            task = task._replace(iterate_shifts=partial(iter, severe))
        yield name, task


def draw_samples(data: LabelledData, size: int, max_count: int) -> Iterator[LabelledData]:
    """Yield disjoint random samples."""
    order = np.random.default_rng(0).permutation(len(data[1]))
    for start in range(0, max(1, len(order) - size + 1), size)[:max_count]:
        yield take_rows(data, order[start : start + size])


def evaluate_monitor(
    model: keras.Model, monitor: ka.Monitor, baseline: keras.Model, samples: list[LabelledData]
) -> list[Any]:
    """Return the alarm count, the accuracy, and each estimate's mean absolute error in points."""
    results = []
    for x, y in samples:
        drift = monitor.check(x, verbose=0)
        accuracy = np.mean(model.predict_on_batch(x).argmax(axis=1) == y)
        probabilities = baseline.predict_on_batch(x)
        gap = probabilities.max(axis=1).mean() - np.mean(probabilities.argmax(axis=1) == y)
        results.append([drift.drifted, accuracy, abs(drift.accuracy - accuracy), abs(gap)])
    alarms, *columns = np.transpose(results)
    return [f"{alarms.sum():.0f} of {len(alarms)}", *(f"{100 * c.mean():.1f}" for c in columns)]


def count_false_alarms(model: keras.Model, x: Array, repeats: int) -> Iterator[list[Any]]:
    """Yield the alarm count over `repeats` draws of a reference and new inputs from `x`."""
    logits, features = HiddenFeatures.from_inputs(Logits(model), x).predict_batch(x)
    batch, random = PredictionBatch.from_class_scores(logits), np.random.default_rng(0)
    data = SampleSummary.from_batch(batch, temperature=1.0), features
    for reference_size, new_size in ((100, 300), (500, 300), (200, len(x) - 200)):
        alarm_count = 0
        for _ in range(repeats):
            indices = random.permutation(len(x))[: reference_size + new_size]
            gaussian, reference = fit_statistics(
                batch.task, *take_rows(data, indices[:reference_size])
            )
            summary, new_features = take_rows(data, indices[reference_size:])
            distances = gaussian.compute_distances(new_features)
            new = SampleStatistics.from_summary(batch.task, summary, distances)
            alarm_count += min(compute_p_values(reference, new).values()) <= 0.05
        yield [reference_size, new.num_samples, f"{alarm_count} of {repeats}"]


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    shifted_tasks.add_arguments(parser)
    parser.set_defaults(images=300)
    parser.add_argument("--checks", type=int, default=5, help="the most checks of each data set")
    parser.add_argument("--false_alarms", type=int, help="count false alarms in this many draws")
    options, rows = parser.parse_args(), []
    if options.false_alarms:
        for name, (model, _, (x, _), *_) in iterate_tasks(options):
            rows += [[name, *row] for row in count_false_alarms(model, x, options.false_alarms)]
        common.print_table(["Model", "Reference", "Inputs", "False alarms"], rows)
        return
    for name, (plain, reference, clean, shifted, _) in iterate_tasks(options):
        baseline = ka.calibrate(plain, *reference, "temperature", verbose=0)
        draw = partial(draw_samples, size=options.images, max_count=options.checks)
        samples = {
            "clean": list(draw(clean)),
            "shifted": [sample for data in shifted() for sample in draw(data)],
        }
        models = {"plain": plain, "calibrated": ka.calibrate(plain, *reference, verbose=0)}
        for form, model in models.items():
            monitor = ka.Monitor(model, *reference, verbose=0)
            for inputs, sample_list in samples.items():
                cells = evaluate_monitor(model, monitor, baseline, sample_list)
                rows.append([name, form, inputs, *cells])
    header = [
        "Model",
        "Form",
        "Inputs",
        "Alarms",
        "Accuracy",
        "Monitor's error",
        "Baseline's error",
    ]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
