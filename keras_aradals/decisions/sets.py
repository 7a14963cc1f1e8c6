"""Prediction sets: split conformal prediction, and conformal risk control for masks and labels."""

import dataclasses
import math
from typing import Any, override

import numpy as np
from scipy import sparse

from keras_aradals.decisions import bounds
from keras_aradals.decisions.held_out import HeldOutData, check_group_sizes, split_indices
from keras_aradals.decisions.histograms import (
    BIN_THRESHOLDS,
    NUM_BINS,
    compute_bins,
    count_sample_bins,
    divide_rows,
)
from keras_aradals.decisions.rounding import has_ties
from keras_aradals.decisions.rule import Rule, to_constant, validate_thresholds
from keras_aradals.math.class_scores import get_array_namespace
from keras_aradals.metrics.sums import take_class_values
from keras_aradals.utils.text import format_percent
from keras_aradals.utils.types import Array, Tensor
from keras_aradals.utils.validation import validate_fraction

# The mean set size of a mask is estimated from about this many of each image's probabilities.
_MAX_SIZE_SCORES = 2**16


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class PredictionSets(Rule):
    """The result of `prediction_sets`.

    `predict(x)` gives booleans of shape `(samples, classes)`, or `(samples, ..., classes)` for
    masks. The labels of a multi-label model replace the classes.

    Attributes:
        thresholds: For each class, the least probability at which it is in a set.
        coverage: The guaranteed fraction of sets that hold the true class.
        per_class: Whether the guarantee holds for each class separately.
        mean_size: The mean number of classes in the held-out samples' sets.
        num_classes: The model's number of classes, 2 for a sigmoid.
        samples: The number of held-out samples.
    """

    function_name, output_name = "prediction_sets", "prediction_set"
    thresholds: Array
    coverage: float
    per_class: bool
    mean_size: float

    def __post_init__(self) -> None:
        self.thresholds = validate_thresholds(self.thresholds, (self.task.num_names,))

    @override
    def compute_outputs(self, probabilities: Tensor, xp: Any = None) -> dict[str, Tensor]:
        xp = xp or get_array_namespace(probabilities)
        scores = self.task.select_named_scores(probabilities)
        return {self.output_name: xp.greater_equal(scores, to_constant(self.thresholds, scores))}


def prediction_sets(
    model: Any,
    x: Any = None,
    y: Any = None,
    coverage: float = 0.9,
    *,
    per_class: bool = False,
    groups: Any = None,
    class_names: Any = None,
    task: str | None = None,
    ignore_class: int | None = None,
    from_logits: bool | None = None,
    verbose: int = 1,
) -> PredictionSets:
    """Fit sets of classes that hold the true class for a guaranteed fraction of the inputs.

    A set holds every class whose probability reaches a threshold, and is empty if none does. The
    guarantee holds on average over the draw of the held-out samples, for new inputs drawn like
    them. They must not have trained or calibrated `model`.

    Args:
        model: A classifier. Or its probabilities, as an array or data frame, followed by the
            labels: `prediction_sets(p, y)`.
        x: Held-out inputs as arrays, or a batched dataset of `(x, y)`.
        y: Their labels, for arrays.
        coverage: The fraction of sets that must hold the true class. For masks it is the expected
            fraction of an image's pixels, and for multi-label data that of a sample's labels.
        per_class: Whether to guarantee that for each class separately, as rare classes need.
        groups: An array, Series or data frame of attributes, with one row for each sample. The
            guarantee then holds for each value of each attribute, with the same thresholds.
        class_names: One name for each class, for labels that are names.
        task: "multiclass", "multilabel" or "segmentation", if it cannot be inferred.
        ignore_class: A label whose pixels or samples do not count.
        from_logits: Whether the outputs are logits. A model's loss or last activation says so too.
        verbose: 0 hides the progress bar.

    Returns:
        A `PredictionSets`.
    """
    coverage, per_class = validate_fraction("coverage", coverage), bool(per_class)
    data = HeldOutData(
        model,
        x,
        y,
        groups,
        class_names=class_names,
        task=task,
        ignore_class=ignore_class,
        from_logits=from_logits,
        verbose=verbose,
    )
    fit = _fit_split_conformal if data.task.is_single_label else _fit_risk_control
    thresholds, mean_size = fit(data, coverage, per_class)
    unit = "true labels" if data.task.has_independent_labels else "inputs"
    unit = "pixels" if data.task.has_positions else unit
    scope = " of every class" * per_class + " in every group" * bool(data.groups)
    return PredictionSets(
        **data.create_rule_fields(),
        thresholds=np.resize(thresholds, data.task.num_names),
        coverage=coverage,
        per_class=per_class,
        mean_size=float(mean_size),
        summary=(
            f"Sets that cover {format_percent(coverage)} of the {unit}{scope}. On "
            f"the {data.num_samples:,} held-out samples they hold {mean_size:.2f} of the "
            f"{data.task.num_names:,} classes on average."
        ),
    )


def _select_groups(
    data: HeldOutData, samples: Array, coverage: float, class_index: int | None
) -> list[Array]:
    """Return a mask of `samples` for each group, and refuse a group that has too few of them."""
    qualifier = "" if class_index is None else f" of class {data.class_names[class_index]!r:.100}"
    masks, guarantee = data.get_group_masks(samples), f"the coverage is {format_percent(coverage)}"
    check_group_sizes(masks, bounds.count_conformal_samples(coverage), qualifier, guarantee)
    return list(masks.values())


def _fit_split_conformal(
    data: HeldOutData, coverage: float, per_class: bool
) -> tuple[Array, float]:
    """Return the lowest of the groups' conformal thresholds for each class, and the mean size."""
    batch = data.read_all()
    scores, is_counted = take_class_values(batch.probabilities, batch.labels), batch.is_counted
    thresholds = np.zeros(batch.num_classes if per_class else 1)
    is_discrete = per_class and has_ties(scores)
    for index, rows in enumerate(
        split_indices(batch.labels * per_class, is_counted, len(thresholds))
    ):
        masks = _select_groups(data, rows, coverage, index if per_class else None)
        ranks = [bounds.compute_conformal_rank(mask.sum(), coverage) for mask in masks]
        thresholds[index] = bounds.find_rank_threshold(scores[rows], masks, ranks, is_discrete)
    members = (batch.probabilities >= to_constant(thresholds, scores))[is_counted]
    return thresholds, np.count_nonzero(members) / len(members)


def _fit_risk_control(data: HeldOutData, coverage: float, per_class: bool) -> tuple[Array, float]:
    """Return the thresholds of conformal risk control (Angelopoulos and others, 2024).

    A threshold is the highest at which the missed fractions of n samples sum to at most
    `(n + 1) * (1 - coverage) - 1`. The mean set size is returned too.
    """
    num_thresholds = data.task.num_names if per_class else 1
    histograms, member_counts, set_count = [], np.zeros((num_thresholds, NUM_BINS)), 0
    for batch in data:
        scores, is_counted = take_class_values(batch.probabilities, batch.labels), batch.is_counted
        if batch.task.has_independent_labels:
            classes, is_counted = batch.label_indices, is_counted & (batch.labels == 1)
            candidates = batch.unflatten(batch.probabilities[:, 1])
        else:
            # An odd stride does not stay in the same columns of an image of width 2^k.
            stride = math.ceil(batch.scores.size / batch.num_samples / _MAX_SIZE_SCORES) | 1
            classes, candidates = batch.labels, batch.probabilities[::stride][is_counted[::stride]]
        histograms.append(
            count_sample_bins(batch, scores, is_counted, classes * per_class, num_thresholds)
        )
        keys = compute_bins(candidates) + np.arange(num_thresholds) * NUM_BINS
        member_counts += np.bincount(keys.ravel(), None, member_counts.size).reshape(-1, NUM_BINS)
        set_count += len(candidates)

    counts, bins = sparse.vstack(histograms, format="csr", dtype=float), []
    totals = counts.sum(axis=1)
    fractions = divide_rows(counts, totals)
    for index in range(num_thresholds):
        samples, limits = np.flatnonzero(totals[index::num_thresholds]), []
        for mask in _select_groups(data, samples, coverage, index if per_class else None):
            misses = np.cumsum(fractions[samples[mask] * num_thresholds + index].sum(axis=0))
            budget = (mask.sum() + 1) * (1 - coverage) - 1
            limits.append(np.searchsorted(misses, budget + 1e-9, "right"))
        bins.append(min(limits))
    member_count = sum(row[index:].sum() for row, index in zip(member_counts, bins, strict=True))
    return BIN_THRESHOLDS[bins], member_count / set_count
