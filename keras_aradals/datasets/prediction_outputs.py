"""Writing the rows of a file of predictions with calibrated probabilities."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from keras_aradals.datasets.prediction_files import PredictionFile
from keras_aradals.datasets.tables import parse_numbers, sample_rows, write_table
from keras_aradals.predictions.arrays import read_array
from keras_aradals.utils.npz import write_npz
from keras_aradals.utils.types import Array

_OUTPUT_NAME = (
    r"(?i)(.*[\W_])?(pred(ict[a-z]*)?|prob[as]?|probabilit[a-z]+|logits?|conf|confidence|entropy"
    r"|uncertainty)([\W_\d].*)?(?<!_id)(?<!_time)(?<!_date)"
    r"|(y_|model_)?score|y_?hat|p|margin|(log_)?loss|nll|(is_)?correct|decision|accepted"
)


def write_probabilities(path: Path, file: PredictionFile, probabilities: Array) -> list[str]:
    """Write the rows of `file` with other probabilities. Return the columns that are now stale."""
    labels, names = file.labels, file.class_names or []
    if labels.ndim == 1:
        # The last two entries are those of `UNLABELLED` and `UNKNOWN_CLASS`.
        labels = np.array([*names, "", file.unknown_label or ""])[labels]
    headers, stale = [f"p_{name}" for name in names[-probabilities.shape[-1] :]], []
    if path.suffix.lower() == ".npz":
        write_npz(path, probabilities=probabilities, labels=labels, class_names=file.class_names)
    elif file.table:
        frame = file.table.read_frame(file.table.columns)
        others = frame.drop(columns=[*file.class_columns, *file.label_names])
        stale = [name for name, cells in others.items() if _is_model_output(cells, file)]
        new_names = {name: f"uncalibrated_{name}" for name in stale}
        new_names |= zip(file.class_columns, headers, strict=True) if file.logits else {}
        frame[file.class_columns] = probabilities
        write_table(path, frame.rename(columns=new_names), file.table)
    elif labels.ndim == 1:
        write_table(path, pd.DataFrame(probabilities, columns=headers).assign(label=labels))
    else:
        raise ValueError(f"Multi-label arrays and masks need an .npz file. Received: {path}.")
    return stale


def _is_model_output(cells: pd.Series, file: PredictionFile) -> bool:
    """Return whether a column has an output's name, or holds the top class or its probability."""
    if str(cells.name).startswith("uncalibrated_"):
        return False
    if re.fullmatch(_OUTPUT_NAME, str(cells.name)):
        return True
    if file.labels.ndim > 1 or (cells := sample_rows(cells)).nunique() == 1:
        return False
    batch = read_array(sample_rows(file.scores), file.logits)
    numbers = parse_numbers(cells.to_frame())[:, 0]
    matches = (
        cells.to_numpy() == np.array(file.class_names)[batch.predicted],
        numbers == batch.predicted,
        np.abs(numbers - batch.confidence) < 0.0051,
    )
    # Ties may have been broken in another way.
    return any(match.mean() >= 0.95 for match in matches)
