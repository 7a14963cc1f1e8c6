"""Fine-tunes each model plainly and with `ARAdaLS()`. A second run continues from the first."""

import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import special

import keras_aradals as ka
from benchmarks import common, results
from benchmarks.calibration_suite import compute_aurc
from benchmarks.fine_tuning.tasks import SUBJECTS, Subject, create_batches
from benchmarks.fit_timing import measure_epoch_seconds
from benchmarks.ranks import compute_rank_agreement
from keras_aradals.utils.types import Array

_METHODS = {"plain": "Plain", "temperature": "Temperature scaling", "callback": "`ARAdaLS()`"}
_METRICS = {
    "accuracy": "Accuracy",
    "recall": "Lowest recall",
    "aurc": "AURC",
    "nll": "NLL",
    "ece": "ECE",
}
_PRETRAINED_RANK_SAMPLES = 100


def compute_metrics(probabilities: Array, y: Array) -> dict[str, float]:
    is_correct = probabilities.argmax(axis=1) == y
    return {
        "accuracy": float(is_correct.mean()),
        "recall": float(min(is_correct[y == label].mean() for label in np.unique(y))),
        "aurc": compute_aurc(probabilities.max(axis=1), is_correct),
        "nll": float(ka.metrics.NegativeLogLikelihood()(y, probabilities)),
        "ece": float(ka.metrics.ExpectedCalibrationError()(y, probabilities)),
    }


def run_trainings(subject: Subject, directory: Path, seed: int) -> dict[str, Any]:
    """Return each method's test metrics, and print the callback's time over plain `fit()`."""
    keras.backend.clear_session()
    train, validation, test = subject.load_splits(directory, seed)
    plain, smoothed = (subject.build_model(train, seed) for _ in range(2))
    smoothed.set_weights(plain.get_weights())

    def fit_model(model: keras.Model, timer: keras.callbacks.Callback) -> None:
        # Both pipelines then shuffle and augment alike.
        keras.utils.set_random_seed(seed)
        best = keras.callbacks.EarlyStopping(patience=subject.epochs, restore_best_weights=True)
        model.fit(
            subject.create_pipeline(train, seed, has_ids=model is smoothed),
            validation_data=create_batches(validation),
            epochs=subject.epochs,
            callbacks=[best, *[ka.ARAdaLS()] * (model is smoothed), timer],
            shuffle=False,
            verbose=0,
        )

    fits = [functools.partial(fit_model, model) for model in (plain, smoothed)]
    seconds = measure_epoch_seconds(fits).sum(axis=1)
    print(f"{subject.title}: {seconds[1] / seconds[0]:.2f} of {seconds[0]:.1f} s", flush=True)
    held_out, logits, smoothed_logits = (
        model.predict(create_batches(split), verbose=0)
        for model, split in ((plain, validation), (plain, test), (smoothed, test))
    )
    scaling = ka.calibrate(
        held_out, validation[1], method="temperature", from_logits=True, verbose=0
    )
    result: dict[str, Any] = {
        "plain": compute_metrics(special.softmax(logits, axis=1), test[1]),
        "temperature": compute_metrics(scaling.predict(logits, verbose=0), test[1]),
        "callback": compute_metrics(special.softmax(smoothed_logits, axis=1), test[1]),
    }
    result["soft_label_min"] = min(smoothed.history.history["soft_label_min"])
    if not seed:
        count = _PRETRAINED_RANK_SAMPLES if subject.is_pretrained else None
        result["ranks"] = compute_rank_agreement(plain, train[0][:count])
    return result


def format_tables(runs: dict[str, Any]) -> dict[str, str]:
    """Return the tables of the metrics and of the ranks."""

    def format_cell(values: list[float], metric: str) -> str:
        factor, digits = (1, 3) if metric == "nll" else (100, 2 if metric == "aurc" else 1)
        mean, spread = factor * np.mean(values), factor * np.std(values, ddof=len(values) > 1)
        return f"{mean:.{digits}f} ± {spread:.{digits}f}"

    metric_rows, rank_rows = [], []
    for name, subject in SUBJECTS.items():
        seeds = [run for key, run in runs.items() if key.startswith(f"{name}/")]
        for method, title in _METHODS.items() if seeds else ():
            cells = [format_cell([run[method][key] for run in seeds], key) for key in _METRICS]
            metric_rows.append([subject.title if method == "plain" else "", title, *cells])
        for ranks in (run["ranks"] for run in seeds if "ranks" in run):
            rank_rows.append([subject.title, f"{ranks['ours']:.0%}", f"{ranks['margins']:.0%}"])
    return {
        "fine_tuning": common.format_markdown_table(
            ["Model", "Method", *_METRICS.values()], metric_rows
        ),
        "ranks": common.format_markdown_table(["Model", "One gradient", "Logit margin"], rank_rows),
    }


def main(argv: list[str] | None = None) -> None:
    parser = common.create_parser(__doc__, data=False)
    files = ", ".join(sorted({subject.file for subject in SUBJECTS.values()}))
    parser.add_argument("directory", type=Path, help=f"the directory that holds {files}")
    parser.add_argument("--tasks", nargs="*", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results.json")
    parser.add_argument("--page", type=Path, help="Markdown to hold the tables")
    arguments = parser.parse_args(argv)
    for name in arguments.tasks:
        for seed in range(arguments.seeds):
            run = functools.partial(run_trainings, SUBJECTS[name], arguments.directory, seed)
            results.get_or_compute_result(arguments.results, f"{name}/seed-{seed}", run)
    common.print_machine()
    sections = format_tables(results.read_results(arguments.results))
    print(*sections.values(), sep="\n\n")
    if arguments.page:
        results.fill_page(arguments.page, sections)


if __name__ == "__main__":
    main()
