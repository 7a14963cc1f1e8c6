"""Placing thresholds so that rounding cannot move a group of tied scores across them.

A model's probabilities depend on the batch size and the runtime in their last digits. That is
harmless for continuous scores. On discrete inputs many samples have one score, and move together.
"""

import numpy as np

from keras_aradals.utils.types import Array

# Distances in log-odds: the least between any threshold and tied scores, and the range for a
# threshold that is only safer if it is lower.
_MIN_MARGIN, _TIE_MARGINS = 1e-3, (0.01, 0.1)
# The relative error of a float32 softmax, and the value below which a runtime may return 0.
_SOFTMAX_ERROR, _UNDERFLOW = 1e-6, 1e-30
# Smaller groups of ties arise by chance among many float32 scores.
_MIN_TIED_FRACTION = 1e-3


def subtract_margin(values: Array | float, margin: float = _MIN_MARGIN) -> Array:
    """Lower probabilities by about `margin` in log-odds."""
    values = np.clip(values, 0, 1, dtype=float)
    lowered = values * (1 - margin * (1 - values) - _SOFTMAX_ERROR)
    return np.where(lowered < _UNDERFLOW, 0.0, lowered)


def has_ties(scores: Array) -> bool:
    return bool(_is_tied(np.unique(scores, return_counts=True)[1]).any())


def _is_tied(counts: Array) -> Array:
    return counts >= max(2, _MIN_TIED_FRACTION * counts.sum())


def find_threshold_below(value: float, scores: Array, is_discrete: bool = False) -> float:
    """Return a threshold that `value`, which is one of `scores`, reaches despite rounding.

    If the data `is_discrete` or `scores` has ties, it lies halfway to the next lower score, within
    `_TIE_MARGINS`.
    """
    if not (is_discrete or has_ties(scores)):
        return float(subtract_margin(value, 0.0))
    highest, lowest = (subtract_margin(value, margin) for margin in _TIE_MARGINS)
    return float(np.clip((value + scores[scores < highest].max(initial=-1)) / 2, lowest, highest))


def list_candidate_thresholds(descending_scores: Array) -> tuple[Array, Array]:
    """Return the number of scores that each candidate threshold accepts, and the candidates.

    A candidate lies halfway between two scores, and not within the margin of a group of ties. The
    last one is 0, which accepts every score.
    """
    scores = descending_scores
    counts = np.append(np.flatnonzero(scores[:-1] > scores[1:]) + 1, len(scores))
    above, below = scores[counts[:-1] - 1], scores[counts[:-1]]
    midpoints = (above + below) / 2
    thresholds = np.append(np.where(midpoints > below, midpoints, above), 0.0)

    is_tied = _is_tied(np.diff(counts, prepend=0))
    tied_scores = np.concatenate([[-np.inf], scores[counts[is_tied] - 1][::-1], [np.inf]])
    upper = np.searchsorted(tied_scores, thresholds)
    distances = np.minimum(tied_scores[upper] - thresholds, thresholds - tied_scores[upper - 1])
    is_stable = distances >= thresholds - subtract_margin(thresholds)
    return counts[is_stable], thresholds[is_stable]
