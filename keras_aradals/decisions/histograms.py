"""Histograms of each sample's scores, whose size does not grow with its number of pixels."""

import numpy as np
from scipy import sparse, special

from keras_aradals.decisions.rounding import subtract_margin
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Array

_MIN_LOG_ODDS, _MAX_LOG_ODDS, _BINS_PER_UNIT = -69, 14, 128
NUM_BINS = (_MAX_LOG_ODDS - _MIN_LOG_ODDS) * _BINS_PER_UNIT
# Every score in a bin, or in a higher one, reaches the bin's threshold despite rounding.
BIN_THRESHOLDS = subtract_margin(
    special.expit(np.append(-np.inf, _MIN_LOG_ODDS + np.arange(1, NUM_BINS) / _BINS_PER_UNIT))
)


def compute_bins(scores: Array) -> Array:
    """Return the bin index of each probability. Bins have equal widths in log-odds."""
    scores = np.clip(scores, 1e-35, 1 - 1e-7, dtype=np.float32)
    positions = np.log(scores / (1 - scores))
    positions -= _MIN_LOG_ODDS
    positions *= _BINS_PER_UNIT
    return np.clip(positions, 0, NUM_BINS - 1, out=positions).astype(np.int32)


def count_sample_bins(
    batch: PredictionBatch, scores: Array, is_counted: Array, categories: Array, num_categories: int
) -> sparse.csr_array:
    """Return a histogram of `scores` for each sample and category, such as a class.

    The arrays have one entry for each row of `batch`. The result has the shape
    `(samples * num_categories, NUM_BINS)`, with each sample's rows adjacent.
    """
    rows = batch.sample_indices.astype(np.int64) * num_categories + categories
    keys, counts = np.unique(
        (rows * NUM_BINS + compute_bins(scores))[is_counted], return_counts=True
    )
    shape = (batch.num_samples * num_categories, NUM_BINS)
    return sparse.csr_array((counts.astype(np.float32), np.divmod(keys, NUM_BINS)), shape=shape)


def divide_rows(counts: sparse.csr_array, totals: Array) -> sparse.csr_array:
    """Divide each row by its total. A row whose total is 0 stays empty."""
    return sparse.diags_array(1 / np.maximum(totals, 1)) @ counts
