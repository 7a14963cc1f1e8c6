"""The tests and order statistics behind the guarantees, for one score for each sample."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from keras_aradals.decisions.rounding import find_threshold_below, list_candidate_thresholds
from keras_aradals.utils.types import Array

_GRID_STEPS = np.linspace(0, 1, 1000)
# The fraction of the significance level that the grid gets. A few start points get the rest.
_GRID_FRACTION = 0.1


def count_required_samples(max_error: float, significance_level: float) -> int:
    """Return how many samples with no error show that an error rate is below `max_error`."""
    return math.ceil(math.log(significance_level) / math.log1p(-max_error))


def compute_p_values(counts: Array, max_error: float) -> Array:
    """Return the binomial p-values of an error rate above `max_error`.

    `counts` stacks those of correct and of wrong predictions, which may be fractional.
    """
    correct_counts, error_counts = counts
    p_values = special.betainc(correct_counts, error_counts + 1.0, 1 - max_error)
    return np.where(correct_counts > 0, p_values, 1.0)


def find_selective_threshold(
    scores: Array,
    is_error: Array,
    max_error: float,
    significance_level: float,
    groups: Sequence[Array] = (),
    weights: Array | None = None,
    max_coverage: float = 1.0,
) -> float | None:
    """Return the lowest threshold above which the error rate is shown to be at most `max_error`.

    Candidates are tested from the top down with Wiens's fallback procedure: each has a part of the
    significance level, and one that passes adds its level to the next. An error near the top
    therefore does not end the search. A candidate passes if it does in every group, which is an
    intersection-union test and needs no correction. `tabulate_thresholds` describes the arguments.
    """
    required_count = count_required_samples(max_error, significance_level)
    thresholds, fractions, counts = tabulate_thresholds(
        scores, is_error, groups, weights, required_count, max_coverage
    )
    # No threshold can pass below the last one whose observed error rate is low enough.
    end = np.flatnonzero((counts[1] <= max_error * counts.sum(axis=0)).all(axis=0)).max(initial=0)
    p_values = compute_p_values(counts[..., : end + 1], max_error).max(axis=0)
    level, last_passed, levels = 0.0, None, (fractions * significance_level).tolist()
    for index, p_value in enumerate(p_values.tolist()):
        level += levels[index]
        if p_value <= level:
            last_passed = index
        else:
            level = 0.0
    return None if last_passed is None else float(thresholds[last_passed])


def tabulate_thresholds(
    scores: Array,
    is_error: Array,
    groups: Sequence[Array] = (),
    weights: Array | None = None,
    required_count: int = 1,
    max_coverage: float = 1.0,
) -> tuple[Array, Array, Array]:
    """Return descending thresholds, their fractions of the significance level, and their counts.

    The counts are those of accepted correct and wrong samples, in shape `(2, groups, thresholds)`.

    Args:
        groups: Boolean masks of the samples.
        weights: Importance weights of at most 1. Their sums serve as counts, which have less
            variance than the binomial counts of a rejection sample would.
        required_count: The count that the first threshold must accept in every group.
        max_coverage: The largest weighted fraction of the samples that a threshold could accept.
    """
    order = np.argsort(-scores)
    weights = np.ones(len(scores)) if weights is None else weights[order]
    masks, is_error = [mask[order] for mask in groups] or [np.array(True)], is_error[order]
    smallest_counts = functools.reduce(np.minimum, (np.cumsum(weights * mask) for mask in masks))
    grid_ranks, fractions = _allocate_significance(smallest_counts, required_count, max_coverage)
    ranks, thresholds = list_candidate_thresholds(scores[order])
    fractions = np.bincount(np.searchsorted(ranks, grid_ranks), fractions)
    tested = np.flatnonzero(fractions)
    ends = ranks[tested] - 1
    counts = [
        [np.cumsum(weights * (mask & is_counted))[ends] for mask in masks]
        for is_counted in (~is_error, is_error)
    ]
    return thresholds[tested], fractions[tested], np.array(counts)


def _allocate_significance(
    smallest_counts: Array, required_count: int, max_coverage: float
) -> tuple[Array, Array]:
    """Return the ranks of the thresholds to test, and their fractions of the significance level.

    `smallest_counts` has the size of the smallest accepted group at each rank.
    """
    num_samples, total = len(smallest_counts), smallest_counts[-1]

    def find_ranks(counts: Array | float) -> Array:
        return np.minimum(np.searchsorted(smallest_counts, counts) + 1, num_samples)

    first_rank = find_ranks(required_count)
    linear = first_rank + (num_samples - first_rank) * _GRID_STEPS
    grid = np.append(linear, first_rank * (num_samples / first_rank) ** _GRID_STEPS)
    # Each start point accepts about twice as many samples as the one before.
    first = 1.5 * required_count
    ratio = max(1, max_coverage * total / 2 / first)
    num_doublings = round(math.log2(ratio))
    steps = np.arange(num_doublings + 1) / max(1, num_doublings)
    starts = find_ranks(np.rint(first * ratio**steps))
    sizes = np.array([len(grid), len(starts)])
    fractions = np.repeat([_GRID_FRACTION, 1 - _GRID_FRACTION] / sizes, sizes)
    return np.rint(np.append(grid, starts)).astype(int), fractions


def compute_tolerance_rank(num_samples: int, max_missed: float, significance_level: float) -> int:
    """Return the highest rank, from 1, below whose score at most `max_missed` of new scores fall.

    This is Wilks's one-sided tolerance limit. It is 0 if there are too few samples.
    """
    misses = np.arange(math.ceil(num_samples * max_missed))
    return int(np.sum(special.bdtr(misses, num_samples, max_missed) <= significance_level))


def compute_conformal_rank(num_samples: int, coverage: float) -> int:
    """Return the highest rank, from 1, that a new score reaches with probability `coverage`."""
    return math.floor(round((num_samples + 1) * (1 - coverage), 9))


def count_conformal_samples(coverage: float) -> int:
    """Return the smallest number of samples whose conformal rank is above 0."""
    return math.ceil(round(coverage / (1 - coverage), 9))


def find_rank_threshold(
    scores: Array, groups: Sequence[Any], ranks: Sequence[int], is_discrete: bool = False
) -> float:
    """Return a threshold that each group's score of its rank reaches. `groups` index `scores`."""
    pairs = zip(groups, ranks, strict=True)
    limit = min(np.partition(scores[group], rank - 1)[rank - 1] for group, rank in pairs)
    return find_threshold_below(float(limit), scores, is_discrete)


def find_conformal_threshold(scores: Array, coverage: float) -> float | None:
    """Return the split conformal threshold of the true classes' probabilities, if there is one."""
    rank = compute_conformal_rank(len(scores), coverage)
    return find_rank_threshold(scores, [slice(None)], [rank]) if rank else None


def find_most_affected_class(labels: Array, is_accepted_error: Array) -> tuple[int, float] | None:
    """Return a class that is wrongly accepted at over five times the mean rate, and its rate."""
    errors = np.bincount(labels[is_accepted_error & (labels >= 0)], minlength=1)
    # Among many small classes, one would stand out by chance.
    if errors.max() < 5:
        return None
    sizes = np.bincount(labels[labels >= 0])[: len(errors)]
    rates = np.where(errors >= 5, errors / np.maximum(sizes, 1), 0)
    index = int(rates.argmax())
    return (index, float(rates[index])) if rates[index] > 5 * is_accepted_error.mean() else None
