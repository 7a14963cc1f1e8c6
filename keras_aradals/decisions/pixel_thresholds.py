"""Thresholds for the pixels or tokens of a sample, with the sample as the independent unit."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from keras_aradals.decisions.betting import certify_mean_losses
from keras_aradals.decisions.guarantee import Guarantee
from keras_aradals.decisions.held_out import HeldOutData, check_group_sizes
from keras_aradals.decisions.histograms import BIN_THRESHOLDS, count_sample_bins, divide_rows
from keras_aradals.decisions.threshold import Threshold
from keras_aradals.utils.types import Array

# The coverages that the search for an error rate tests, and those from which it starts.
_COVERAGE_GRID, _START_COVERAGES = np.linspace(0.25, 1, 301), (0.25, 0.5, 0.75)


def fit_pixel_threshold(data: HeldOutData, guarantee: Guarantee) -> Threshold:
    """Fit a `Threshold` for a recall or an error rate, in one pass over `data`."""
    is_recall, histograms = guarantee.objective == "min_recall", []
    for batch in data:
        scores, is_error = guarantee.get_scores_and_errors(batch)
        histograms.append(count_sample_bins(batch, scores, batch.is_counted, is_error, 2))
    counts = sparse.vstack(histograms, format="csr", dtype=float)
    correct, errors = counts[0::2], counts[1::2]
    sizes = (correct + errors).sum(axis=1)
    samples = np.flatnonzero(correct.sum(axis=1) if is_recall else sizes)
    masks, qualifier = data.get_group_masks(samples), " with a positive pixel" if is_recall else ""
    check_group_sizes(masks, guarantee.required_count, qualifier, guarantee)
    groups = [samples[mask] for mask in masks.values()]

    fractions = divide_rows(correct, sizes), divide_rows(errors, sizes)
    if is_recall:
        positives = divide_rows(correct, correct.sum(axis=1))
        index = min(find_recall_bin(positives, group, guarantee) for group in groups)
    else:
        index = find_selective_bin(*fractions, groups, guarantee)
    correct_sum, error_sum = (part[:, index:].sum() for part in fractions)
    sums = np.array([np.count_nonzero(sizes), correct_sum + error_sum, error_sum])
    return guarantee.create_threshold(data, BIN_THRESHOLDS[index], sums)


def find_recall_bin(positives: sparse.csr_array, samples: Array, guarantee: Guarantee) -> int:
    """Return the highest bin up to which every threshold is shown to keep the mean recall.

    This is the fixed-sequence test of risk-controlling prediction sets (Bates and others, 2021).

    Args:
        positives: The fraction of each sample's positive pixels in each bin.
    """
    mean_fractions = positives[samples].sum(axis=0) / len(samples)
    mean_misses = np.cumsum(mean_fractions) - mean_fractions
    bins = np.flatnonzero((mean_fractions > 0) & (mean_misses < guarantee.max_loss))
    columns = positives[:, bins]

    def compute_misses(indices: Array) -> Array:
        fractions = columns[indices].toarray()
        return np.cumsum(fractions, axis=1) - fractions

    passes = certify_mean_losses(
        compute_misses, samples, guarantee.max_loss, guarantee.significance_level
    )
    return int(bins[np.logical_and.accumulate(passes)].max(initial=0))


def find_selective_bin(
    correct: sparse.csr_array,
    errors: sparse.csr_array,
    groups: Sequence[Array],
    guarantee: Guarantee,
) -> int:
    """Return the lowest bin above which the error rate is shown to be at most the guaranteed one.

    The rate is at most `a` if `a + accepted errors - a * accepted`, in fractions of a sample's
    pixels, has a mean of at most `a`. Fixed-sequence tests run downwards from a few coverages.

    Args:
        correct: The fraction of each sample's pixels that is in each bin and correct.
        errors: The same for wrong pixels.
    """
    max_error = guarantee.max_loss
    coverages = np.cumsum((correct + errors).sum(axis=0)[::-1])
    ranks = np.searchsorted(coverages / coverages[-1], _COVERAGE_GRID)
    bins = np.append(len(coverages) - 1 - ranks, 0)
    excess = (1 - max_error) * errors - max_error * correct
    # A column holds the bins that its threshold accepts and the next higher threshold does not.
    columns = np.searchsorted(-bins, -excess.indices)
    excess = sparse.csr_array((excess.data, columns, excess.indptr), (excess.shape[0], len(bins)))

    def compute_losses(indices: Array) -> Array:
        return max_error + np.cumsum(excess[indices].toarray(), axis=1)

    level = guarantee.significance_level / len(_START_COVERAGES)
    passes = np.all([certify_mean_losses(compute_losses, g, max_error, level) for g in groups], 0)
    for start in np.searchsorted(_COVERAGE_GRID, _START_COVERAGES)[::-1]:
        if passes[start]:
            return int(bins[start:][np.logical_and.accumulate(passes[start:])][-1])
    rate = errors[:, bins[0] :].sum() / (correct + errors)[:, bins[0] :].sum()
    raise ValueError(
        f"No threshold can guarantee that {guarantee}. Received: {min(map(len, groups)):,} "
        f"samples{' in the smallest group' * (len(groups) > 1)}, and {rate:.1%} errors among the "
        "most confident quarter of all pixels. A guarantee counts samples, not pixels. Use more "
        "samples, or ask for less."
    )
