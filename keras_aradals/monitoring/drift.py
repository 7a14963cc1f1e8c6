"""Two-sample drift tests: Fisher's exact tests on counts, with Bonferroni's correction."""

import numpy as np
from scipy import stats

from keras_aradals.monitoring.statistics import SampleStatistics
from keras_aradals.utils.types import Array

# Central quantiles detect a small change in all inputs, and outer ones a large change in a few.
_QUANTILES = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)
# Values closer than this are tied, so that another machine's rounding cannot separate them.
_DISTANCE_TOLERANCE, _PROBABILITY_TOLERANCE = 0.01, 0.003
# Each test's fraction of the significance level, under the name that `Drift.changed` reports.
_LEVEL_FRACTIONS = {"unfamiliarity": 0.6, "confidence": 0.2, "class mix": 0.2}


def compute_p_values(
    reference: SampleStatistics, new: SampleStatistics, use_confidence: bool = True
) -> dict[str, float]:
    """Return each test's p-value, corrected so that the smallest is a p-value too."""
    tests = {
        "unfamiliarity": _compare_columns(reference.distances, new.distances, _DISTANCE_TOLERANCE),
        "class mix": compute_class_p_values(reference, new),
    }
    if use_confidence:
        columns = reference.confidence, new.confidence
        tests["confidence"] = _compare_columns(*columns, _PROBABILITY_TOLERANCE)
    return {
        name: min(1.0, float(p_values.min() * p_values.size / _LEVEL_FRACTIONS[name]))
        for name, p_values in tests.items()
    }


def compute_class_p_values(reference: SampleStatistics, new: SampleStatistics) -> Array:
    """Return a two-sided p-value for each class's rate of predictions. It may exceed 1."""
    if reference.class_fractions.size:
        # A sample's pixels or tokens are dependent, so the test counts samples.
        columns = reference.class_fractions, new.class_fractions
        return _compare_columns(*columns, _PROBABILITY_TOLERANCE)
    sizes = reference.num_samples, new.num_samples
    before, after = (np.rint(sample.class_counts).astype(int) for sample in (reference, new))
    increases = _test_increase(before, after, sizes)
    return 2 * np.minimum(increases, _test_increase(sizes[0] - before, sizes[1] - after, sizes))


def _compare_columns(reference: Array, new: Array, tolerance: float) -> Array:
    """Return a p-value for each column: are too many new values above a quantile, or below?"""
    quantiles = np.quantile(np.concatenate([reference, new]), _QUANTILES, axis=0)
    sizes, low, high = (len(reference), len(new)), quantiles - tolerance, quantiles + tolerance

    def count_above(values: Array, limits: Array) -> Array:
        return np.array([(values > limit).sum(axis=0) for limit in limits])

    increases = _test_increase(count_above(reference, low), count_above(new, high), sizes)
    decreases = _test_increase(count_above(-reference, -high), count_above(-new, -low), sizes)
    return 2 * len(_QUANTILES) * np.minimum(increases, decreases).min(axis=0)


def _test_increase(reference_counts: Array, new_counts: Array, sizes: tuple[int, int]) -> Array:
    """Return Fisher's one-sided p-value that an event is more frequent among the new samples."""
    return stats.hypergeom.sf(new_counts - 1, sum(sizes), reference_counts + new_counts, sizes[1])
