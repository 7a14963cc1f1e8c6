"""`choose_threshold`: its arguments, and the search that fits each task."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_aradals.calibration.priors import validate_class_prior
from keras_aradals.data.class_names import format_label
from keras_aradals.decisions.costs import fit_cost_threshold, validate_costs
from keras_aradals.decisions.guarantee import Guarantee
from keras_aradals.decisions.held_out import HeldOutData
from keras_aradals.decisions.pixel_thresholds import fit_pixel_threshold
from keras_aradals.decisions.sample_thresholds import fit_sample_threshold
from keras_aradals.decisions.threshold import Threshold
from keras_aradals.predictions.base import Predictions
from keras_aradals.tasks.base import Task
from keras_aradals.utils.types import Array
from keras_aradals.utils.validation import validate_fraction

_DEFAULT_MAX_ERROR = 0.02


def choose_threshold(
    model: Any,
    x: Any = None,
    y: Any = None,
    max_error: float | None = None,
    *,
    min_precision: float | None = None,
    min_recall: float | None = None,
    costs: Mapping[str, float] | None = None,
    confidence_level: float = 0.95,
    groups: Any = None,
    per_class: bool = False,
    unknown_label: Any = None,
    class_prior: Any = None,
    class_names: Any = None,
    task: str | None = None,
    ignore_class: int | None = None,
    from_logits: bool | None = None,
    verbose: int = 1,
) -> Threshold:
    """Find the threshold that guarantees an error rate, a precision or a recall, or costs least.

    A guarantee holds for new inputs that are drawn like the held-out ones, whether or not the
    model is calibrated. The held-out samples must not have trained or calibrated `model`. A
    multi-label model gets one threshold for each label. For masks the image is the unit.

    Args:
        model: A classifier. Or its probabilities, as an array or data frame, followed by the
            labels: `choose_threshold(p, y)`.
        x: Held-out inputs as arrays, or a batched dataset of `(x, y)`.
        y: Their labels, for arrays.
        max_error: The highest fraction of wrong predictions among the accepted ones. It is 0.02
            unless a precision, a recall or costs are given.
        min_precision: For two classes or each label, the least fraction of flagged inputs that
            are positive.
        min_recall: For two classes or each label, the least fraction of positive inputs to flag.
            For binary masks, the least mean recall of an image.
        costs: For two classes, the cost of a "false_negative", of a "false_positive" and,
            optionally, to "defer".
        confidence_level: The probability, over the draw of the held-out samples, that the
            guarantee holds for all groups, classes and labels at once.
        groups: An array, Series or data frame of attributes, with one row for each sample. The
            guarantee then holds for each value of each attribute, with the same threshold.
        per_class: Whether `max_error` must hold among the accepted predictions of each class.
        unknown_label: The label of out-of-scope samples. Accepting one is an error.
        class_prior: The class distribution in deployment, if the held-out one differs: a list, a
            dict, or for two classes the fraction of class 1. `unknown_label` is its last class.
        class_names: One name for each class, for labels that are names.
        task: "multiclass", "multilabel" or "segmentation", if it cannot be inferred.
        ignore_class: A label whose pixels or samples do not count.
        from_logits: Whether the outputs are logits. A model's loss or last activation says so too.
        verbose: 0 hides the progress bar.

    Returns:
        A `Threshold`. If none can keep the guarantee, a `ValueError` says how much data might.
    """
    rates = {"max_error": max_error, "min_precision": min_precision, "min_recall": min_recall}
    objectives: dict[str, Any] = {
        name: validate_fraction(name, rate) for name, rate in rates.items() if rate is not None
    }
    objectives |= {} if costs is None else {"costs": validate_costs(costs)}
    if len(objectives) > 1:
        raise ValueError(
            "Pass only one of `max_error`, `min_precision`, `min_recall` and `costs`. "
            f"Received: {objectives}."
        )
    ((objective, target),) = (objectives or {"max_error": _DEFAULT_MAX_ERROR}).items()
    confidence_level = validate_fraction("confidence_level", confidence_level)
    data = HeldOutData(
        model,
        x,
        y,
        groups,
        class_names=class_names,
        task=task,
        ignore_class=ignore_class,
        unknown_label=unknown_label,
        from_logits=from_logits,
        verbose=verbose,
    )
    # Each label has a threshold anyway.
    per_class = bool(per_class) and not data.task.has_independent_labels
    has_groups, has_prior = groups is not None, class_prior is not None
    _check_combination(data.task, objective, has_groups, per_class, has_prior)
    scopes = {
        " on average over images": data.task.has_positions,
        " for every label": data.task.has_independent_labels,
        " for every predicted class": per_class,
        " in every group": has_groups,
        " under `class_prior`": has_prior,
    }
    guarantee = Guarantee(objective, target, confidence_level, "".join(filter(scopes.get, scopes)))
    if data.task.has_positions:
        return fit_pixel_threshold(data, guarantee)
    batch = data.read_all()
    class_weights = _compute_class_weights(data, batch, class_prior, unknown_label)
    if objective == "costs":
        return fit_cost_threshold(data, batch, target, class_weights)
    return fit_sample_threshold(data, batch, guarantee, per_class, class_weights[batch.labels])


def _check_combination(
    task: Task, objective: str, has_groups: bool, per_class: bool, has_prior: bool
) -> None:
    conflicts = {
        ("costs", task.name): objective == "costs" and not task.is_single_label,
        ("class_prior", task.name): has_prior and not task.is_single_label,
        ("min_precision", task.name): objective == "min_precision" and task.has_positions,
        ("per_class", task.name): per_class and task.has_positions,
        ("groups", objective): has_groups and objective == "costs",
        ("per_class", objective): per_class and objective != "max_error",
    }
    for name, context in filter(conflicts.get, conflicts):
        raise ValueError(
            f"`{name}` is not supported with {context!r}. Received: both. Leave `{name}` out."
        )
    if objective != "max_error" and task.num_classes != 2:
        raise ValueError(
            f"`{objective}` needs a model of two classes. Received: {task.num_classes} "
            "classes. Use `max_error`, or `prediction_sets(..., per_class=True)`."
        )


def _compute_class_weights(
    data: HeldOutData, batch: Predictions, class_prior: Any, unknown_label: Any
) -> Array:
    """Return the importance weight of each class and then of out-of-scope samples, at most 1."""
    weights = np.ones(batch.num_classes + 1)
    if class_prior is None:
        return weights
    names = data.class_names + ([] if unknown_label is None else [format_label(unknown_label)])
    prior = validate_class_prior(class_prior, len(names), names)
    counts = np.bincount(batch.labels[batch.is_counted] % len(weights), minlength=len(names))
    if not counts.all():
        raise ValueError(
            "`class_prior` needs held-out samples of every class. Received: none of the class "
            f"{names[counts.argmin()]!r:.100}. Add some."
        )
    weights[: len(names)] = prior / counts / np.max(prior / counts)
    return weights
