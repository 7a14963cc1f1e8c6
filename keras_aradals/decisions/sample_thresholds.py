"""Thresholds from independent samples: one for all, for each predicted class or for each label."""

import warnings
from typing import NamedTuple

import numpy as np

from keras_aradals.decisions import bounds
from keras_aradals.decisions.guarantee import Guarantee
from keras_aradals.decisions.held_out import HeldOutData, check_group_sizes, split_indices
from keras_aradals.decisions.threshold import Threshold
from keras_aradals.predictions.base import Predictions
from keras_aradals.utils.text import format_names
from keras_aradals.utils.types import Array


class _Problem(NamedTuple):
    """The predictions that share a threshold. For a recall, only the positives."""

    scores: Array
    is_error: Array
    weights: Array
    groups: dict[str, Array]


def fit_sample_threshold(
    data: HeldOutData, batch: Predictions, guarantee: Guarantee, per_class: bool, weights: Array
) -> Threshold:
    """Fit a `Threshold` on all of `data`'s predictions, which have importance `weights`."""
    is_recall, num_labels = guarantee.objective == "min_recall", batch.task.num_labels
    (scores, is_error), is_counted = guarantee.get_scores_and_errors(batch), batch.is_counted
    keys = batch.predicted if per_class else batch.label_indices
    is_tested = is_counted & ~is_error if is_recall else is_counted
    problems = [
        _Problem(
            scores[rows], is_error[rows], weights[rows], data.get_group_masks(rows // num_labels)
        )
        for rows in split_indices(keys, is_tested, batch.num_classes if per_class else num_labels)
    ]
    values, guarantee = _find_thresholds(problems, guarantee)
    is_uncertified = np.isnan(values)
    if is_uncertified.all():
        index = int(np.argmax([len(problem.scores) for problem in problems]))
        qualifier = f" of class {data.class_names[1]!r:.100}" if is_recall else ""
        if len(problems) > 1:
            name = data.class_names[index]
            qualifier = f" {'with' if is_recall else 'for'} the class {name!r:.100}"
        _raise_failure(problems[index], guarantee, qualifier)

    values[is_uncertified] = 0.0 if is_recall else np.inf
    is_accepted = is_counted & (scores >= values.astype(scores.dtype)[keys])
    is_accepted_error = is_accepted & is_error
    masks = (is_counted, is_accepted, is_accepted_error)
    sums = np.array([batch.unflatten(weights * mask).sum(axis=0) for mask in masks])
    threshold = guarantee.create_threshold(data, values if len(values) > 1 else values[0], sums)
    if is_uncertified.any():
        threshold.uncertified = [data.class_names[i] for i in np.flatnonzero(is_uncertified)]
        message = _describe_uncertified(threshold, guarantee)
        warnings.warn(message, stacklevel=3)
        threshold.summary += f" {message}"
    if guarantee.objective == "max_error" and num_labels == 1:
        arrays = batch.labels[is_counted], is_accepted_error[is_counted]
        if affected := bounds.find_most_affected_class(*arrays):
            threshold.summary += (
                f' But {affected[1]:.0%} of the samples of class "{data.class_names[affected[0]]}" '
                "are accepted with a wrong prediction."
            )
    return threshold


def _find_thresholds(problems: list[_Problem], guarantee: Guarantee) -> tuple[Array, Guarantee]:
    """Return each problem's threshold or NaN, and `guarantee` with its number of tests.

    The significance level is divided among the problems that have enough samples to pass at all,
    which is Tarone's form of the Bonferroni correction.
    """
    sizes = np.array([min(mask.sum() for mask in item.groups.values()) for item in problems])
    while np.sum(sizes >= guarantee.required_count) > guarantee.num_tests:
        guarantee = guarantee._replace(num_tests=guarantee.num_tests + 1)
    values = np.full(len(problems), np.nan)
    for index in np.flatnonzero(sizes >= guarantee.required_count):
        values[index] = _find_threshold(problems[index], guarantee)
    return values, guarantee


def _find_threshold(problem: _Problem, guarantee: Guarantee) -> float | None:
    scores, is_error, weights, groups = problem
    masks, test = list(groups.values()), (guarantee.max_loss, guarantee.significance_level)
    if guarantee.objective == "min_recall":
        # The lowest limit fails only if the hardest group's does, so groups need no correction.
        ranks = [bounds.compute_tolerance_rank(mask.sum(), *test) for mask in masks]
        return bounds.find_rank_threshold(scores, masks, ranks) if min(ranks) else None
    max_coverage = 1.0
    if guarantee.objective == "min_precision":
        max_coverage = min(np.average(~is_error, weights=weights) / guarantee.rate, 1.0)
    return bounds.find_selective_threshold(scores, is_error, *test, masks, weights, max_coverage)


def _raise_failure(problem: _Problem, guarantee: Guarantee, qualifier: str) -> None:
    """Name the group that prevents a threshold, and estimate how many samples might give one."""
    scores, is_error, weights, groups = problem
    check_group_sizes(groups, guarantee.required_count, qualifier, guarantee)
    counts = bounds.tabulate_thresholds(scores, is_error, list(groups.values()), weights)[2]
    p_values = bounds.compute_p_values(counts, guarantee.max_loss)
    best = p_values.max(axis=0).argmin()
    worst_group = p_values[:, best].argmax()
    counts, (group, mask) = counts[:, worst_group, best], list(groups.items())[worst_group]
    advice = "More data is unlikely to help. Ask for less, or improve the model."
    factors = np.geomspace(1.5, 100, 30)
    p_values = bounds.compute_p_values(np.outer(counts, factors), guarantee.max_loss)
    # One candidate has only a part of the significance level.
    if (passes := p_values <= guarantee.significance_level / 10).any():
        estimate = float(f"{mask.sum() * factors[passes.argmax()]:.2g}")
        advice = f"About {estimate:,.0f} such samples might be enough. Or ask for less."
    raise ValueError(
        f"No threshold can guarantee that {guarantee}. Received: {mask.sum():,} samples{qualifier}"
        f"{group}, of which the best threshold accepts {counts.sum() / (weights @ mask):.1%}, with "
        f"{counts[1] / (counts.sum() or 1):.1%} of those wrong. {advice}"
    )


def _describe_uncertified(threshold: Threshold, guarantee: Guarantee) -> str:
    outcome, requirement = {
        "max_error": ("always deferred", "correct confident predictions"),
        "min_precision": ("never flagged", "positives among its highest probabilities"),
        "min_recall": ("always flagged", "positive samples"),
    }[guarantee.objective]
    names = [f"{name!r:.100}" for name in threshold.uncertified]
    return (
        f"To keep the guarantee, {len(names)} of the {len(threshold.value)} classes are {outcome}: "
        f"{format_names(names)}. A class needs at least {guarantee.required_count:,} "
        f"{requirement}. `uncertified` lists them."
    )
