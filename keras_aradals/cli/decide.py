"""`keras-aradals decide`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_aradals.cli import predictions
from keras_aradals.cli.commands import Flags
from keras_aradals.cli.rules import RuleFlags
from keras_aradals.cli.samples import check_source_flags
from keras_aradals.cli.saved_model import SavedModel
from keras_aradals.data.class_names import drop_default_names, get_class_names
from keras_aradals.datasets.prediction_files import PredictionFile
from keras_aradals.datasets.tables import write_table
from keras_aradals.predictions.arrays import read_array
from keras_aradals.tasks.inference import get_task_class
from keras_aradals.utils.npz import write_npz
from keras_aradals.utils.text import format_names, print_message
from keras_aradals.utils.types import Array


def run_command(flags: Flags) -> None:
    check_source_flags(flags)
    rule_flags = RuleFlags(flags)
    if not (rule_flags.targets or (rule_flags.paths and flags.output)):
        raise ValueError(
            "Pass a target to fit, such as --max_error or --coverage, or else a saved --threshold "
            "or --sets with --output."
        )
    if flags.predictions is None:
        if flags.output:
            raise ValueError("--output needs --predictions. To apply a rule to a model, export it.")
        saved = SavedModel(flags)
        data = saved.match_data(saved.load_held_out_data("data")).data
        rule_flags.save_rules(rule_flags.fit_rules(saved.get_samples(data)))
        return

    path = predictions.validate_output_path(flags, "output") if flags.output else None
    rules = rule_flags.load_rules(None)
    # Without labels, only a saved rule shows the task.
    flags.task = flags.task or next((rule.task.name for rule in rules.values()), None)
    file = predictions.load_predictions(flags, require_labels=bool(rule_flags.targets))
    if path and path.suffix.lower() != ".npz" and get_task_class(file.task).has_positions:
        raise ValueError(f"Masks must be written to an .npz file. Received: --output={path}.")
    if rule_flags.targets:
        rules |= rule_flags.fit_rules(predictions.get_labelled_samples(file, flags))
    for name, rule in rules.items():
        file.class_names = drop_default_names(file.class_names) or rule.columns
        if rule.columns not in (None, file.class_names):
            raise ValueError(
                f"--{name} was fitted on the classes {format_names(rule.columns)}, in that order. "
                f"Received: {format_names(file.class_names)}. Reorder them with --class_columns, "
                "or rename them with --class_names."
            )
    rule_flags.save_rules(rules)
    if path is not None:
        _write_decisions(path, file, _compute_decisions(file, rules))
        print_message(flags.verbose, f"Wrote {path}")


def _compute_decisions(file: PredictionFile, rules: dict[str, Any]) -> dict[str, Array]:
    outputs: dict[str, Array] = {}
    if (threshold := rules.get("threshold")) and threshold.task.is_single_label:
        probabilities = read_array(file.scores, file.logits).probabilities
        names = get_class_names(file.class_names, probabilities.shape[1])
        class_ids = threshold.compute_outputs(probabilities)["class_id"]
        outputs["class_name"] = np.array(names)[class_ids]
    for rule in rules.values():
        outputs[rule.output_name] = rule.predict(file.scores, from_logits=file.logits)
    return outputs


def _write_decisions(path: Path, file: PredictionFile, outputs: dict[str, Array]) -> None:
    """A table gets `outputs` after its columns, and a matrix among them as a column a class."""
    if path.suffix.lower() == ".npz":
        write_npz(path, **outputs)
        return
    columns = {key: values for key, values in outputs.items() if values.ndim == 1}
    for key in [key for key in outputs if key not in columns]:
        names = get_class_names(file.class_names, outputs[key].shape[1])
        columns |= zip([f"{key}_{name}" for name in names], outputs[key].T, strict=True)
    frame = file.table.read_frame(file.table.columns) if file.table else pd.DataFrame()
    frame = frame.drop(columns=list(columns), errors="ignore").reset_index(drop=True)
    write_table(path, pd.concat([frame, pd.DataFrame(columns)], axis=1), file.table)
