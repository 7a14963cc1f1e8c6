"""Testing the mean of a bounded loss by betting (Waudby-Smith and Ramdas, 2024)."""

import math
from collections.abc import Callable

import numpy as np

from keras_aradals.utils.types import Array

_CHUNK_SIZE = 128


def certify_mean_losses(
    compute_losses: Callable[[Array], Array],
    sample_indices: Array,
    max_loss: float,
    significance_level: float,
) -> Array:
    """Return, for each column of losses, whether its expectation is shown to be below `max_loss`.

    Each sample multiplies the wealth by `1 + bet * (max_loss - loss)`. Under the null hypothesis
    the wealth reaches `1 / significance_level` with at most that probability, by Ville's
    inequality. A bet depends on earlier samples only, and is sized to close the remaining gap with
    the remaining samples, as in STaR-Bets (Voracek and Orabona, 2025).

    Args:
        compute_losses: Maps sample indices to losses in [0, 1] of shape `(samples, columns)`.
        sample_indices: The independent samples, in any order.
    """
    # A data set may be sorted, and the test needs an order that does not depend on the losses.
    order = np.random.default_rng(0).permutation(sample_indices)
    log_gap, max_bet = np.array(-math.log(significance_level)), (1 - 1e-9) / (1 - max_loss)
    sum_of_squares = np.array(max_loss * (1 - max_loss))
    for start in range(0, len(order), _CHUNK_SIZE):
        gains = max_loss - np.minimum(compute_losses(order[start : start + _CHUNK_SIZE]), 1)
        for index, gain in enumerate(gains, start):
            scale = 2 * (index + 1) / (len(order) - index)
            bet = np.minimum(np.sqrt(scale * log_gap / sum_of_squares), max_bet)
            log_gap = np.maximum(log_gap - np.log1p(bet * gain), 0)
            sum_of_squares = sum_of_squares + gain**2
    return log_gap == 0
