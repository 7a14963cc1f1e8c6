"""The public `audit` function."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from keras_aradals.attacks.base import Attack
from keras_aradals.attacks.callable_attack import AttackFunction
from keras_aradals.attacks.queue import AttackQueue
from keras_aradals.attacks.robustness import resolve_attack
from keras_aradals.data.batches import Batch, Batches, iterate_with_progress
from keras_aradals.data.class_names import validate_class_names
from keras_aradals.data.groups import read_groups
from keras_aradals.evaluation.accumulator import AuditAccumulator
from keras_aradals.evaluation.migrations import FORMAT_VERSION
from keras_aradals.evaluation.report import Report
from keras_aradals.evaluation.robustness import RobustnessEvaluator
from keras_aradals.evaluation.sections import Section
from keras_aradals.math.reliability import split_row_blocks
from keras_aradals.metrics.summary import BLOCK_SCORES, RunReader, check_same_outputs, list_runs
from keras_aradals.models.inputs import match_input_columns
from keras_aradals.predictions.base import ReadOptions
from keras_aradals.predictions.reader import is_predictions, iterate_predictions
from keras_aradals.shift.scoring import score_shifted_data
from keras_aradals.shift.sources import ShiftedData, check_shifted_data
from keras_aradals.utils.types import Array


def audit(
    model: Any,
    x: Any = None,
    y: Any = None,
    class_names: Sequence[str] | None = None,
    *,
    groups: Any = None,
    unknown_label: Any = None,
    task: str | None = None,
    ignore_class: int | None = None,
    attack: Attack | AttackFunction | Literal[False] | None = None,
    shift: ShiftedData | None = None,
    from_logits: bool | None = None,
    verbose: int = 1,
) -> Report:
    """Test a model's calibration: overall, by class, by group and by adversarial robustness.

    Args:
        model: A classifier. A list is several runs of one: the first is audited, and all give the
            variance. A dict of names to models or lists compares them side by side. An array or
            data frame of probabilities replaces a model and its inputs: `audit(p, y)`.
        x: Held-out inputs as arrays, or a batched data set of `(x, y)`. It is read once.
        y: Their labels, for arrays.
        class_names: One name for each class, or for each label of a multi-label task.
        groups: An array, Series or data frame of attributes, with one row for each sample in the
            order of `x`, which must not shuffle. The verdict covers each value of each attribute.
        unknown_label: The label of out-of-scope samples. Every prediction for them is an error.
        task: "multiclass", "multilabel" or "segmentation". By default it is inferred.
        ignore_class: A label whose predictions are excluded.
        attack: As in `adversarial_robustness`, for a multiclass model. False skips the attack and
            the results by robustness, and the audit then costs little more than `predict`.
        shift: Corrupted data from the `shift` module, for the ECE by severity.
        from_logits: Overrides what the compiled loss or the last activation says. For an array,
            True says that it holds logits.
        verbose: 0 hides the progress bar.

    Returns:
        A `Report`, which prints as a table and shows as a page in a notebook.
    """
    models = model if isinstance(model, Mapping) else {"model": model}
    if not models:
        raise ValueError("At least one model is required. Received: an empty dict.")
    names = validate_class_names(class_names)
    options = ReadOptions(task, from_logits, names, ignore_class, unknown_label)
    if all(map(is_predictions, models.values())):
        if attack or shift is not None:
            raise ValueError("`attack` and `shift` need a model. Received: predictions. Omit them.")
        masks = read_groups(groups)
        sections = [_audit_arrays(runs, x, y, masks, options) for runs in models.values()]
    else:
        if shift is not None:
            check_shifted_data(shift)
        all_runs = [list_runs(runs) for runs in models.values()]
        batches = Batches(match_input_columns(all_runs[0][0], x), y, labelled=True, weighted=True)
        masks = read_groups(groups, batches.size)
        audits = [_ModelAudit(runs, masks, options, attack) for runs in all_runs]
        for batch in iterate_with_progress(batches, verbose, "Auditing"):
            for model_audit in audits:
                model_audit.add(batch)
        sections = [model_audit.summarize(shift, verbose) for model_audit in audits]
    for section, name in zip(sections, models, strict=True):
        section |= {"name": str(name), "date": datetime.date.today().isoformat()}
    return Report({"format_version": FORMAT_VERSION, "models": sections})


def _audit_arrays(
    predictions: Any, x: Any, y: Any, groups: dict[str, Array], options: ReadOptions
) -> Section:
    first: Any = predictions[0] if isinstance(predictions, list | tuple) else None
    has_runs = np.ndim(first) >= 2
    streams = [
        iterate_predictions(run, x, y, **vars(options))
        for run in (predictions if has_runs else [predictions])
    ]
    accumulator = AuditAccumulator(groups, options)
    for runs in zip(*streams, strict=True):
        check_same_outputs(runs)
        for samples in split_row_blocks(runs[0].unflatten(runs[0].scores), BLOCK_SCORES):
            accumulator.add([run.take_samples(samples) for run in runs])
    return accumulator.summarize() | {"keras_name": None, "has_calibrator": False}


class _ModelAudit:
    """Feeds batches to one model's accumulator, and to its attack."""

    def __init__(
        self, runs: list[Any], groups: dict[str, Array], options: ReadOptions, attack: Any
    ) -> None:
        self._model, self._reader = runs[0], RunReader(runs, options)
        self._accumulator, self._requires_attack = AuditAccumulator(groups, options), bool(attack)
        self._robustness = None
        if attack is not False:
            queue = AttackQueue(
                resolve_attack(attack), runs[0], options.from_logits, task=options.task
            )
            self._robustness = RobustnessEvaluator(queue)

    def add(self, batch: Batch) -> None:
        for runs in self._reader.read_batch(batch):
            self._accumulator.add(runs)
        if not self._reader.task.is_single_label:
            if self._requires_attack:
                raise ValueError(
                    "The audit by robustness needs one prediction for each sample. Received: "
                    f"`attack` with a {self._reader.task.name} model. Omit `attack`."
                )
            self._robustness = None
        if self._robustness is not None:
            self._robustness.add(batch.x)

    def summarize(self, shift: ShiftedData | None, verbose: int) -> Section:
        for runs in self._reader.flush():
            self._accumulator.add(runs)
        section = self._accumulator.summarize(self._robustness) | {
            "keras_name": self._model.name,
            "has_calibrator": any(layer.name == "calibrator" for layer in self._model.layers),
        }
        if shift is not None:
            section["shift"] = score_shifted_data(self._reader, shift, verbose)
        return section
