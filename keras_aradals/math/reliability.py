"""The bins of a reliability diagram, and the sampling distribution of their ECE."""

import math
from typing import NamedTuple, Self

import numpy as np

from keras_aradals.utils.types import Array

_NUM_DRAWS = 2000
# A block of this many values fits the processor's cache.
_CACHE_BLOCK_SIZE = 2**17
_MAX_NARROW_WIDTH = 32


def split_row_blocks(scores: Array, block_size: int = _CACHE_BLOCK_SIZE) -> list[slice]:
    """Return slices of consecutive rows that hold about `block_size` values each."""
    num_rows = max(1, block_size // math.prod(scores.shape[1:]))
    return [slice(start, start + num_rows) for start in range(0, max(1, len(scores)), num_rows)]


def find_top_class(scores: Array) -> tuple[Array, Array]:
    """Return each row's argmax, which is the first on a tie, and its maximum."""
    width = scores.shape[1]
    if width > _MAX_NARROW_WIDTH:
        predicted = scores.argmax(axis=1)
        return predicted, scores[np.arange(len(scores)), predicted]
    # NumPy's `argmax` has a cost for each row, so narrow arrays are several times faster by column.
    reversed_indices, offsets, maxima = np.arange(width, dtype=np.uint8)[::-1, None], [], []
    for rows in split_row_blocks(scores):
        columns = np.ascontiguousarray(scores[rows].T)
        maxima.append(columns.max(axis=0))
        offsets.append(((columns == maxima[-1]) * reversed_indices).max(axis=0))
    return (width - 1 - np.concatenate(offsets)).astype(np.intp), np.concatenate(maxima)


class Reliability(NamedTuple):
    """The count, mean confidence and accuracy of each bin. An empty bin's means are NaN."""

    counts: Array
    confidence: Array
    accuracy: Array

    @classmethod
    def from_sums(cls, counts: Array, gaps: Array, num_correct: Array) -> Self:
        """Build from each bin's count, sum of `confidence - correct` and correct count."""
        divisors = np.where(counts > 0, counts, np.nan)
        return cls(counts, (gaps + num_correct) / divisors, num_correct / divisors)

    @classmethod
    def from_predictions(cls, confidence: Array, correct: Array, num_bins: int = 15) -> Self:
        bins = np.minimum((confidence * num_bins).astype(int), num_bins - 1)
        columns = (None, confidence - correct, correct)
        return cls.from_sums(*(np.bincount(bins, column, num_bins) for column in columns))

    @classmethod
    def from_lists(cls, stored: dict[str, list[float | None]]) -> Self:
        return cls(**{name: np.array(values, float) for name, values in stored.items()})

    @property
    def num_correct(self) -> Array:
        return self.counts * np.nan_to_num(self.accuracy)

    @property
    def gaps(self) -> Array:
        """Each bin's sum of `confidence - correct`."""
        return self.counts * np.nan_to_num(self.confidence) - self.num_correct

    def _compute_ece(self, counts: Array, num_correct: Array) -> Array:
        expected = counts * np.nan_to_num(self.confidence)
        return np.abs(expected - num_correct).sum(axis=-1) / counts.sum(axis=-1)

    def compute_ece(self) -> float:
        return float(self._compute_ece(self.counts, self.num_correct))

    def compute_ece_interval(self, covariance: Array | None = None, df: int = 0) -> list[float]:
        """Return a 95% bootstrap interval of the ECE, less the upward bias of resampling.

        Args:
            covariance: That of `gaps`, if predictions are correlated within a sample. The gaps
                are then drawn from a multivariate t distribution with `df` degrees of freedom.
        """
        if covariance is None:
            cells = np.maximum(np.r_[self.num_correct, self.counts - self.num_correct], 0)
            generator, total = np.random.default_rng(0), round(self.counts.sum())
            draws = generator.multinomial(total, cells / cells.sum(), _NUM_DRAWS)
            correct, incorrect = np.split(draws, 2, axis=1)
            resampled = self._compute_ece(correct + incorrect, correct)
        else:
            resampled = np.abs(self.gaps + _sample_t(covariance, df)).sum(1) / self.counts.sum()
        bounds = np.quantile(resampled, [0.025, 0.975]) - resampled.mean() + self.compute_ece()
        return np.clip(bounds, 0, 1).tolist()

    def simulate_null_ece(self, covariance: Array | None = None, df: int = 0) -> Array:
        """Return draws of the ECE of a perfectly calibrated model with these confidences."""
        if covariance is not None:
            return np.abs(_sample_t(covariance, df)).sum(axis=1) / self.counts.sum()
        counts, rates = np.rint(self.counts).astype(int), np.nan_to_num(self.confidence).clip(0, 1)
        correct = np.random.default_rng(0).binomial(counts, rates, (_NUM_DRAWS, len(counts)))
        return self._compute_ece(counts, correct)


def _sample_t(covariance: Array, df: int) -> Array:
    """Draw from a centred multivariate t distribution whose scale matrix is `covariance`."""
    generator, (variances, axes) = np.random.default_rng(0), np.linalg.eigh(covariance)
    normal = generator.standard_normal((_NUM_DRAWS, len(axes))) * np.sqrt(variances.clip(0))
    return normal @ axes.T * np.sqrt(df / generator.chisquare(df, (_NUM_DRAWS, 1)))
