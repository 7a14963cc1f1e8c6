"""Hypothesis tests of whether the labels could have been drawn from the predicted probabilities.

A test fails if a gap is significant and also exceeds a tolerance. With enough samples,
significance alone would reject every real model.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from keras_aradals.evaluation.events import EventCounts
from keras_aradals.evaluation.statistics import BIN_EDGES, MIN_CONFIDENCES, CalibrationStatistics
from keras_aradals.utils.types import Array

# A stored record with `kind`, the name of the test, and `p_value`. Most also have `claimed` and
# `observed` rates.
type Failure = dict[str, Any]

# The probability of rejecting a calibrated model, and the part that any subsets get together.
SIGNIFICANCE_LEVEL, SUBSET_LEVEL = 0.05, 0.02
# A count's tolerance is the smaller of these fractions of all predictions and of the count.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 0.01, 0.25
_POOLED_BIN_TOLERANCE = 0.05
# A calibrator that was fitted on a few thousand samples leaves small gaps, so a gap must be
# significantly above this fraction of its tolerance, and not only above zero.
_MARGIN_FRACTION = 1 / 3
# Observed over expected errors among confident predictions: the ratio that fails, and the ratio
# that must be rejected. Too few errors do less harm than too many.
_EXCESS_RATIOS, _DEFICIT_RATIOS = (1.5, 1.25), (1 / 3, 1 / 2)
# One or two mislabelled samples must not decide the verdict.
_MIN_ERROR_GAP = 2


def run_tests(
    statistics: CalibrationStatistics, names: list[str], null_ece: Array, significance_level: float
) -> tuple[list[Failure], list[str]]:
    """Return the worst failure of each test, and the failed classes. Both start with the worst."""
    tables, has_many_classes = statistics.tables, len(names) > 2 and not statistics.is_multilabel
    # The Bonferroni correction for the tests below. A pair of tests at `level / 2` counts as one.
    level = significance_level / (8 if has_many_classes else 6)
    num_predictions, num_per_label = tables["errors"].trials[0], tables["base_rates"].trials.mean()
    ece, errors = statistics.reliability.compute_ece(), tables["errors"].select(slice(1))
    clustered_bins = tables["confidence_bins"] if statistics.is_clustered else None
    confidence = find_confidence_failures(errors, ece, null_ece, level, clustered_bins)

    def describe_prediction(index: int) -> dict[str, Any]:
        if statistics.is_multilabel:
            return {"name": names[index // 2], "is_absent": index % 2 == 0}
        return {"name": names[index]}

    accuracy = tables["class_errors"].select(np.s_[:, 0]).complement()
    predicted = find_predicted_class_failures(accuracy, num_per_label, level, describe_prediction)
    confident = _find_confident_error_failures(tables["errors"], level / 2, lambda: {"name": None})
    confident += _find_confident_error_failures(
        tables["class_errors"], level / 2, describe_prediction
    )

    # With two classes, the counts of class 0 mirror those of class 1.
    first = int(len(names) == 2 and not statistics.is_multilabel)
    totals, bins = (
        tables[name].select(slice(first, None)) for name in ("base_rates", "class_bins")
    )
    tolerance = _compute_tolerance(totals.minority_counts, num_per_label)

    def describe_bin(index: int | None, bin_index: int) -> dict[str, Any]:
        name = None if index is None else names[first + index]
        return {"name": name, "band": BIN_EDGES[bin_index : bin_index + 2].tolist()}

    base_rates = _find_cell_failures(
        "base_rate", totals, tolerance, level, lambda i: {"name": names[first + i]}
    )
    by_bin = _find_cell_failures("band", bins, tolerance[:, None], level, describe_bin)
    joint = []
    if has_many_classes:
        pooled = tables["pooled_bins"], _POOLED_BIN_TOLERANCE * num_predictions, level / 2
        by_bin = by_bin or _find_cell_failures("band", *pooled, lambda i: describe_bin(None, i))
    if has_many_classes and not statistics.is_clustered:
        joint = [] if base_rates else _find_joint_failures("base_rates", totals, tolerance, level)
        by_bin = by_bin or _find_joint_failures("bands", bins, tolerance, level / 2)

    by_class = [
        failure for failure in base_rates + predicted + confident + by_bin if failure.get("name")
    ]
    by_class.sort(key=lambda failure: -failure["z_score"])
    failed_names = list(dict.fromkeys(failure["name"] for failure in by_class))
    # Wrong base rates bend the reliability diagram too, and are then the cause to report first.
    excess = np.abs(totals.gaps) - np.sqrt(2 / np.pi * totals.variance)
    excess_ece = ece - null_ece.mean()
    is_cause = excess.sum() / num_predictions / min(2, len(excess)) >= 0.75 * excess_ece
    by_test = [base_rates, confidence] if is_cause else [confidence, base_rates]
    by_test += [confident, joint, predicted, by_bin]
    if statistics.is_multilabel and failed_names:
        worst_label = [
            [failure for failure in failures if failure.get("name") == failed_names[0]]
            for failures in by_test
        ]
        worst_label.sort(key=lambda failures: -failures[0]["z_score"] if failures else 0)
        by_test = [*worst_label, confidence]
    return [failures[0] for failures in by_test if failures], failed_names


def find_confidence_failures(
    errors: EventCounts,
    ece: float,
    null_ece: Array,
    level: float,
    clustered_bins: EventCounts | None = None,
) -> list[Failure]:
    """Test the total of `errors`, a table of one cell, and the ECE.

    The ECE of correlated predictions has a long tail that `null_ece` misses, so its significance
    comes from the counts in its bins, `clustered_bins`.
    """
    tolerance = _compute_tolerance(errors.minority_counts, errors.trials[0])
    failures = _find_cell_failures("confidence", errors, tolerance, level)
    ece_tolerance = tolerance[0] / errors.trials[0]
    p_value, margin = 1.0, _MARGIN_FRACTION * ece_tolerance
    if ece - null_ece.mean() > ece_tolerance and clustered_bins is not None:
        margins = margin * clustered_bins.trials
        failures += _find_cell_failures("confidence", clustered_bins, 0, level, margin=margins)
    elif ece - null_ece.mean() > ece_tolerance:
        # A gamma distribution extends the simulated tail to levels that the draws cannot resolve.
        mean, variance = null_ece.mean() + 1e-12, null_ece.var() + 1e-24
        tail = special.gammaincc(mean**2 / variance, (ece - margin) * mean / variance)
        num_larger = np.count_nonzero(null_ece >= ece - margin)
        p_value = min((1 + num_larger) / (1 + len(null_ece)), 1 if num_larger else tail)
    p_value = min([p_value, *(failure["p_value"] for failure in failures)])
    return [{"kind": "confidence", "p_value": p_value}] if p_value <= level else []


def find_predicted_class_failures(
    correct: EventCounts, num_predictions: float, level: float, describe: Callable[[int], Any]
) -> list[Failure]:
    """Test the accuracy of each predicted class against its mean confidence."""
    tolerance = _compute_tolerance(correct.trials, num_predictions)
    return _find_cell_failures("predicted_class", correct, tolerance, level, describe)


def _find_confident_error_failures(
    errors: EventCounts, level: float, describe: Any
) -> list[Failure]:
    """Test the ratio of observed to expected errors above each of `MIN_CONFIDENCES`."""
    errors = errors.select(np.s_[..., 1:])
    tolerance, margin = (
        errors.expected * np.where(errors.gaps > 0, excess - 1, 1 - deficit)
        for excess, deficit in zip(_EXCESS_RATIOS, _DEFICIT_RATIOS, strict=True)
    )
    tolerance = np.maximum(tolerance, _MIN_ERROR_GAP)

    def describe_cell(*index: int) -> dict[str, Any]:
        return describe(*index[:-1]) | {"min_confidence": MIN_CONFIDENCES[1 + index[-1]]}

    return _find_cell_failures("confident_errors", errors, tolerance, level, describe_cell, margin)


def _compute_tolerance(counts: Array, num_predictions: float) -> Array:
    return np.minimum(_RELATIVE_TOLERANCE * counts, _ABSOLUTE_TOLERANCE * num_predictions)


def _find_cell_failures(
    test_name: str,
    counts: EventCounts,
    tolerance: Any,
    level: float,
    describe: Callable[..., dict[str, Any]] = lambda *_: {},
    margin: Any = None,
) -> list[Failure]:
    """Test each cell with a Bonferroni correction. Return the failures by decreasing z-score."""
    margin = _MARGIN_FRACTION * tolerance if margin is None else margin
    num_cells = max(1, int(np.count_nonzero(counts.trials)))
    exceeds = np.abs(counts.gaps) > tolerance
    if not exceeds.any():
        return []
    counts, margin = counts.select(exceeds), np.broadcast_to(margin, exceeds.shape)[exceeds]
    p_values = num_cells * counts.compute_p_values(margin, level / num_cells)
    standard_errors = counts.compute_standard_error()
    z_scores = np.abs(counts.gaps) / np.maximum(standard_errors, 1)
    failed, indices = np.flatnonzero(p_values <= level), np.argwhere(exceeds).tolist()
    return [
        {
            "kind": test_name,
            "p_value": p_values[cell],
            "z_score": z_scores[cell],
            "trials": round(counts.trials[cell]),
            "claimed": counts.expected[cell] / counts.trials[cell],
            "observed": counts.observed[cell] / counts.trials[cell],
            "standard_error": standard_errors[cell] / counts.trials[cell],
            **describe(*indices[cell]),
        }
        for cell in failed[np.argsort(-z_scores[failed], kind="stable")]
    ]


def _find_joint_failures(
    test_name: str, counts: EventCounts, tolerance: Array, level: float
) -> list[Failure]:
    """Run a chi-squared test over many classes that are each too small to fail alone."""
    squared_gaps, variance = counts.gaps**2, counts.variance
    # Cells with a tiny expected count get a tiny weight, because their tails are long.
    weights = 1 / (variance + 2)
    statistic, null_mean = np.sum(squared_gaps * weights), np.sum(variance * weights)
    # One class's surplus is another's deficit, which at most doubles the statistic's variance.
    null_variance = 2 * np.sum((2 * variance**2 + variance) * weights**2)
    if null_mean < 1 or np.sum(squared_gaps - variance) <= np.sum((tolerance / 2) ** 2):
        return []
    p_value = special.gammaincc(null_mean**2 / null_variance, statistic * null_mean / null_variance)
    failure = {
        "kind": test_name,
        "p_value": p_value,
        "times_chance": np.sqrt(statistic / null_mean),
    }
    return [failure] if p_value <= level else []
