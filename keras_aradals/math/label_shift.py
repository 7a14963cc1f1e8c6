"""Label shift: class distributions that differ between the training and the validation data."""

import numpy as np
from scipy import stats

from keras_aradals.utils.types import Array

# Classes with this many expected rows are not missing by chance.
_MIN_EXPECTED_ROWS = 10
# The largest fraction of one split's rows whose classes the other split may lack.
_MAX_MISSING_FRACTION = 0.2
_SIGNIFICANCE_LEVEL = 1e-3


def compute_class_totals(classes: Array, weights: Array | None, num_classes: int) -> Array:
    """Return each class's row count and total weight, as `(2, num_classes)`."""
    weights = np.ones(len(classes)) if weights is None else weights
    classes, weights = classes[weights > 0], weights[weights > 0]
    return np.array([np.bincount(classes, w, num_classes) for w in (None, weights)], float)


def find_missing_classes(counts: Array, other_counts: Array) -> Array:
    """Return the classes of `other_counts` that `counts` lacks, if they exceed a chance loss."""
    is_missing = (counts == 0) & (other_counts > 0)
    frequencies = other_counts / other_counts.sum()
    # With many rare classes, a random sample lacks classes with about this total frequency.
    expected_fraction = frequencies @ (1 - frequencies) ** counts.sum()
    excess_fraction = frequencies[is_missing].sum() - expected_fraction
    is_large = excess_fraction > _MAX_MISSING_FRACTION or np.count_nonzero(counts) == 1
    is_significant = excess_fraction * counts.sum() >= _MIN_EXPECTED_ROWS
    return np.flatnonzero(is_missing & is_large & is_significant)


def compute_weightings(labels: Array, weights: Array, training_totals: Array) -> list[Array]:
    """Return the validation rows' `weights`, then importance weights for each training prior.

    `training_totals` has two class distributions, by row count and by weight. One is left out if
    a chi-squared test cannot tell it from the validation rows' distribution.
    """
    totals = np.bincount(labels, weights, training_totals.shape[1])
    effective_counts = totals * weights.sum() / (weights**2).sum()
    weightings = [weights]
    for prior in training_totals:
        counts = np.stack([effective_counts, prior * training_totals[0].sum() / prior.sum()])
        counts = counts[:, counts.sum(axis=0) > 0]
        if counts.shape[1] > 1 and stats.chi2_contingency(counts).pvalue < _SIGNIFICANCE_LEVEL:
            weightings.append(weights * prior[labels] / totals[labels])
    return [weighting for weighting in weightings if weighting.any()]
