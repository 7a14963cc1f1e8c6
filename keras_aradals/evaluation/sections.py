"""Converting `CalibrationStatistics` to the stored sections of a report."""

from typing import Any

import numpy as np

from keras_aradals.evaluation.events import EventCounts
from keras_aradals.evaluation.significance import Failure, run_tests
from keras_aradals.evaluation.statistics import BIN_EDGES, MIN_CONFIDENCES, CalibrationStatistics
from keras_aradals.math.reliability import Reliability
from keras_aradals.utils.types import Array

type Section = dict[str, Any]

# A class with fewer observed and expected samples can hide a threefold error in its rate.
MIN_CLASS_SAMPLES = 8
LOW_RECALL = 0.5
_NUM_LISTED_CLASSES = 10
# A t distribution with fewer degrees of freedom has no variance.
_MIN_DEGREES_OF_FREEDOM = 3


def summarize_reliability(
    reliability: Reliability, covariance: Array | None = None, df: int = 0
) -> tuple[Section, Array]:
    """Return the top-label metrics with their sampling error, and draws of the null ECE."""
    count, is_estimable = reliability.counts.sum(), df >= _MIN_DEGREES_OF_FREEDOM
    sampling = covariance, max(df, _MIN_DEGREES_OF_FREEDOM)
    null_ece = reliability.simulate_null_ece(*sampling)
    has_interval = covariance is None or is_estimable
    return {
        "predictions": round(count),
        "accuracy": reliability.num_correct.sum() / count,
        "confidence": (reliability.num_correct + reliability.gaps).sum() / count,
        "ece": reliability.compute_ece(),
        "ece_interval": reliability.compute_ece_interval(*sampling) if has_interval else [0, 1],
        "ece_noise_floor": null_ece.mean(),
        "ece_noise_ceiling": np.quantile(null_ece, 0.95),
    }, null_ece


def summarize_tests(statistics: CalibrationStatistics, names: list[str], level: float) -> Section:
    """Return the top-label metrics, and the failures at the significance `level`."""
    reliability, errors = statistics.reliability, statistics.tables["errors"]
    section, null_ece = summarize_reliability(
        reliability, statistics.compute_gap_covariance(), statistics.num_samples - 1
    )
    failures, failed_names = run_tests(statistics, names, null_ece, level)
    return section | {
        "samples": statistics.num_samples,
        "effective_samples": errors.trials[0] / errors.compute_design_effect()[0],
        "accuracy_standard_error": errors.compute_standard_error()[0] / errors.trials[0],
        "reliability": reliability._asdict(),
        "faults": failures,
        "failed_classes": failed_names,
    }


def summarize_subset(statistics: CalibrationStatistics, names: list[str], level: float) -> Section:
    """Return `summarize_tests`, with the count that failed or else the default one to chart."""
    section = summarize_tests(statistics, names, level)
    is_binary = len(names) == 2 and not statistics.is_multilabel
    counts = statistics.tables["base_rates" if is_binary else "errors"].select(int(is_binary))
    default = {
        "kind": "base_rate" if is_binary else "errors",
        "name": names[1] if is_binary else None,
        "trials": int(counts.trials),
        "standard_error": counts.compute_standard_error() / counts.trials,
        **_get_rates(counts),
    }
    failures: list[Failure] = [failure for failure in section["faults"] if "trials" in failure]
    return section | {"comparison": [*failures, default][0]}


def summarize_classes(
    statistics: CalibrationStatistics, names: list[str], failures: list[Failure]
) -> Section:
    """Return the sections on single classes, and the errors by minimum confidence."""
    tables, is_multilabel = statistics.tables, statistics.is_multilabel
    totals = tables["base_rates"]
    predicted_rows = slice(1, None, 2) if is_multilabel else slice(None)
    correct = tables["class_errors"].select((predicted_rows, 0)).complement()
    design_effect, trials = totals.compute_design_effect(), np.maximum(totals.trials, 1)
    standard_errors = np.sqrt(design_effect * totals.variance)
    z_scores = np.abs(totals.gaps) / np.sqrt(standard_errors**2 + design_effect)
    order = np.argsort(-z_scores, kind="stable")
    failed = [names.index(failure["name"]) for failure in failures if failure.get("name")]
    curve_index = 1 if len(names) == 2 and not is_multilabel else [*failed, *order][0]
    sizes = np.maximum(totals.observed, totals.expected)
    section = {
        "confident_errors": [
            {"min_confidence": min_confidence, "trials": int(counts.trials), **_get_rates(counts)}
            for index, min_confidence in enumerate(MIN_CONFIDENCES)
            if index and (counts := tables["errors"].select(index)).trials
        ],
        "worst_classes": _list_worst_predicted_classes(correct, names),
        "base_rates": [
            {
                "name": names[index],
                "samples": round(totals.observed[index]),
                "standard_error": standard_errors[index] / trials[index],
                **_get_rates(totals.select(index)),
            }
            for index in order[:_NUM_LISTED_CLASSES]
        ],
        "rare_classes": np.count_nonzero(sizes / design_effect < MIN_CLASS_SAMPLES),
        "lowest_recall": _find_lowest_recall(correct, totals, names),
        "class_curve": {
            "name": names[curve_index],
            "bands": _list_bins(tables["class_bins"].select(curve_index)),
        },
    }
    # The union of a class's predicted and true predictions.
    union = correct.trials + totals.observed - correct.observed
    overlap = correct.observed[union > 0] / union[union > 0]
    if is_multilabel:
        return section | {"macro_f1": np.mean(2 * overlap / (1 + overlap)) if union.any() else None}
    majority = totals.observed.argmax()
    rates = _get_rates(totals.select(majority))
    return section | {
        "mean_iou": overlap.mean() if statistics.is_clustered else None,
        "pooled_curve": {"name": None, "bands": _list_bins(tables["pooled_bins"])},
        "commonest_class": {
            "name": names[majority],
            "share": rates["observed"],
            "claimed": rates["claimed"],
        },
    }


def list_labels(
    statistics: CalibrationStatistics, names: list[str], failed: list[str]
) -> list[Section]:
    """Return each label's verdict and metrics in a multi-label task, the worst first."""
    totals, bins = statistics.tables["base_rates"], statistics.tables["class_bins"]
    true_positives = statistics.tables["class_errors"].complement().observed[1::2, 0]
    ece = np.abs(bins.gaps).sum(axis=1) / np.maximum(totals.trials, 1)
    ranks = {name: rank for rank, name in enumerate(failed)}
    passes = np.where(totals.minority_counts < MIN_CLASS_SAMPLES, "undecided", "calibrated")
    # The NaN of a label without positives is stored as None.
    recall = true_positives / np.where(totals.observed > 0, totals.observed, np.nan)
    labels = [
        {
            "name": name,
            "verdict": "miscalibrated" if name in ranks else passes[index],
            "positives": round(totals.observed[index]),
            "expected_positives": totals.expected[index],
            "recall": recall[index],
            "ece": ece[index],
        }
        for index, name in enumerate(names)
    ]
    return sorted(labels, key=lambda label: (ranks.get(label["name"], len(ranks)), -label["ece"]))


def _get_rates(cell: EventCounts) -> Section:
    trials = np.maximum(cell.trials, 1)
    return {"claimed": cell.expected / trials, "observed": cell.observed / trials}


def _list_bins(counts: EventCounts) -> list[Section]:
    """Return the mean probability and the observed rate in each probability bin with trials."""
    effective_samples = counts.trials / counts.compute_design_effect()
    return [
        {
            "band": BIN_EDGES[index : index + 2],
            "samples": round(counts.trials[index]),
            "effective_samples": effective_samples[index],
            **_get_rates(counts.select(index)),
        }
        for index in np.flatnonzero(counts.trials)
    ]


def _list_worst_predicted_classes(correct: EventCounts, names: list[str]) -> list[Section]:
    """Return the predicted classes with the largest gaps, less two standard errors."""
    trials, design_effect = np.maximum(correct.trials, 1), correct.compute_design_effect()
    excess = (np.abs(correct.gaps) - 2 * np.sqrt(design_effect * correct.variance)) / trials
    order = np.argsort(-excess, kind="stable")
    return [
        {
            "name": names[index],
            "samples": round(trials[index]),
            "effective_samples": trials[index] / design_effect[index],
            "confidence": correct.expected[index] / trials[index],
            "accuracy": correct.observed[index] / trials[index],
        }
        for index in order[correct.trials[order] > 0][:_NUM_LISTED_CLASSES]
    ]


def _find_lowest_recall(correct: EventCounts, totals: EventCounts, names: list[str]) -> Any:
    """Return the class with the lowest recall among those with enough samples, or None."""
    is_large = totals.observed >= MIN_CLASS_SAMPLES
    if not is_large.any():
        return None
    recall = np.where(is_large, correct.observed / np.maximum(totals.observed, 1), np.inf)
    index = np.lexsort((-totals.observed, recall))[0]
    return {
        "name": names[index],
        "samples": round(totals.observed[index]),
        "recall": recall[index],
        "low_recall_classes": np.count_nonzero(recall < LOW_RECALL),
    }
