"""What `choose_threshold` and `prediction_sets` would give on the audited multiclass samples."""

import numpy as np

from keras_aradals.decisions import bounds
from keras_aradals.decisions.histograms import NUM_BINS, compute_bins
from keras_aradals.evaluation.sections import Section
from keras_aradals.metrics.sums import take_class_values
from keras_aradals.tasks.batch import UNKNOWN_CLASS, PredictionBatch
from keras_aradals.utils.types import Array

_MAX_ERRORS, _COVERAGES, _SIGNIFICANCE_LEVEL = (0.01, 0.02, 0.05), (0.9, 0.95, 0.99), 0.05


class DecisionEvaluator:
    """Keeps a record of each counted sample, and a histogram of all classes' probabilities."""

    def __init__(self) -> None:
        self.parts: list[Array] = []
        self._histogram = np.zeros(NUM_BINS, np.int64)

    def add(self, batch: PredictionBatch, first_index: int, variances: Array | None) -> None:
        """Add samples. `variances` are over the runs, and None for a single run."""
        fields = {
            "index": first_index + np.arange(batch.num_samples),
            "label": batch.labels,
            "predicted": batch.predicted,
            "correct": batch.correct,
            "confidence": batch.confidence,
            "true_probability": take_class_values(batch.probabilities, batch.labels),
        } | ({} if variances is None else {"variance": variances})
        records = np.rec.fromarrays([*fields.values()], names=[*fields])
        self.parts.append(records.compress(batch.is_counted))
        has_class = batch.is_counted & (batch.labels != UNKNOWN_CLASS)
        bins = compute_bins(batch.probabilities[slice(None) if has_class.all() else has_class])
        self._histogram += np.bincount(bins.ravel(), minlength=NUM_BINS)

    def get_records(self) -> Array:
        """Return a structured array with the fields of `add`."""
        return np.concatenate(self.parts)

    def summarize(self, records: Array, names: list[str]) -> Section:
        """Return thresholds for several error rates, and mean set sizes for several coverages."""
        scores, sizes = records["true_probability"][records["label"] != UNKNOWN_CLASS], []
        for coverage in _COVERAGES:
            size = threshold = bounds.find_conformal_threshold(scores, coverage)
            if threshold is not None:
                size = self._histogram[compute_bins(np.array([threshold]))[0] :].sum() / len(scores)
            sizes.append({"coverage": coverage, "mean_size": size})
        thresholds = [_summarize_threshold(records, names, rate) for rate in _MAX_ERRORS]
        return {"thresholds": thresholds, "set_sizes": sizes}


def _summarize_threshold(records: Array, names: list[str], max_error: float) -> Section:
    confidence, labels = records["confidence"].copy(), records["label"].copy()
    is_error = ~records["correct"]
    threshold = bounds.find_selective_threshold(
        confidence, is_error, max_error, _SIGNIFICANCE_LEVEL
    )
    is_accepted = confidence >= (np.inf if threshold is None else threshold)
    affected = bounds.find_most_affected_class(labels, is_accepted & is_error)
    is_unknown = labels == UNKNOWN_CLASS
    return {
        "max_error": max_error,
        "threshold": threshold,
        "coverage": is_accepted.mean(),
        "fewest_samples": bounds.count_required_samples(max_error, _SIGNIFICANCE_LEVEL),
        "hardest_hit": affected and {"name": names[affected[0]], "share": affected[1]},
        "unknown_accepted": is_accepted[is_unknown].mean() if is_unknown.any() else None,
    }
