"""Reading the file that `--predictions` names."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from keras_aradals.cli import class_order
from keras_aradals.cli.commands import Flags
from keras_aradals.cli.samples import Samples, validate_suffix
from keras_aradals.datasets import Split
from keras_aradals.datasets.prediction_files import PredictionFile
from keras_aradals.utils.text import format_names, print_message

_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".npy", ".json", ".pkl")


def read_prediction_file(path: Path, require_labels: bool = True, **options: Any) -> PredictionFile:
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"Predictions must be CSV or .npz. Received: {path}. Save it as CSV.")
    file = PredictionFile(path, **options)
    if require_labels and not file.is_labelled.any():
        raise ValueError(
            f"{path} needs labels, under a name such as label, y_true or target. Received: none. "
            "Pass their name as --label_column."
        )
    if file.is_order_assumed and file.class_names:
        is_class = file.labels >= 0
        class_order.check_column_order(
            file.class_names, file.labels[is_class], file.scores[is_class]
        )
    return file


def load_predictions(flags: Flags, require_labels: bool = True) -> PredictionFile:
    """Read `--predictions`, and print a summary."""
    _, *names = (field.name for field in dataclasses.fields(PredictionFile))
    options = {name: getattr(flags, name) for name in names}
    file = read_prediction_file(Path(flags.predictions).expanduser(), require_labels, **options)
    count = file.is_labelled.sum() if require_labels else len(file.scores)
    sources = map(format_names, filter(None, (file.class_columns, file.label_names)))
    lines = [f"Samples: {count:,}, from {', with the labels in '.join(sources)}"]
    if file.class_names:
        lines.append(f"Classes ({len(file.class_names):,}): {format_names(file.class_names, 20)}")
    print_message(flags.verbose, "\n".join(lines))
    return file


def get_labelled_samples(file: PredictionFile, flags: Flags) -> Samples:
    def read_scores(rows: np.ndarray) -> np.ndarray:
        # The rows are in order, and the scores of masks are too large to copy without need.
        return file.scores if len(rows) == len(file.scores) else file.scores[rows]

    split = Split(read_scores, np.arange(len(file.scores)), file.labels, groups=file.group_frame)
    if unlabelled_count := np.sum(~file.is_labelled):
        message = f"{unlabelled_count:,} rows have no label, so they are not evaluated."
        warnings.warn(message, stacklevel=1)
        split = split.part(file.is_labelled)
    return Samples(None, split, flags, file.class_names, task=file.task, from_logits=file.logits)


def validate_output_path(flags: Flags, name: str) -> Path:
    """Return the flag `name` as the path of a new file of predictions."""
    path = validate_suffix(flags, name, ".csv", ".tsv", ".npz")
    if path.resolve() == Path(flags.predictions).expanduser().resolve():
        raise ValueError(f"--{name} must be another file than --predictions. Received: {path}.")
    return path
