"""Observed and expected event counts, and p-values for their difference.

A sample is the independent unit. Where it holds many predictions, such as pixels, the counts are
divided by their design effect before a binomial test, as in Korn and Graubard (1998).
"""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from keras_aradals.utils.types import Array


class EventCounts(NamedTuple):
    """Sums over the trials in each cell of a table. All fields have the table's shape.

    Attributes:
        expected: The sum of the predicted probabilities `p`.
        variance: The sum of `p * (1 - p)`.
        squared_gaps: The sum over samples of `(observed - expected)^2`.
        gap_trials: The sum over samples of `(observed - expected) * trials`.
        squared_trials: The sum over samples of `trials^2`.
        num_samples: The number of samples that have a trial.
    """

    trials: Array
    observed: Array
    expected: Array
    variance: Array
    squared_gaps: Array
    gap_trials: Array
    squared_trials: Array
    num_samples: Array

    @classmethod
    def from_independent_trials(
        cls, trials: Array, observed: Array, expected: Array, variance: Array
    ) -> Self:
        zeros = np.zeros_like(expected)
        return cls(trials, observed, expected, variance, zeros, zeros, trials, trials)

    @classmethod
    def from_sample_sums(cls, sums: Array, is_clustered: bool) -> Self:
        """Reduce each sample's first four fields, of shape `(4, samples, *table_shape)`."""
        if not is_clustered:
            return cls.from_independent_trials(*sums.sum(axis=1))
        trials, gaps = sums[0], sums[1] - sums[2]
        terms = (*sums, gaps**2, gaps * trials, trials**2, trials > 0)
        return cls(*(term.sum(axis=0, dtype=float) for term in terms))

    def select(self, index: Any) -> "EventCounts":
        return EventCounts(*(field[index] for field in self))

    def complement(self) -> "EventCounts":
        """Return the counts of the opposite event."""
        return self._replace(
            observed=self.trials - self.observed,
            expected=self.trials - self.expected,
            gap_trials=-self.gap_trials,
        )

    @property
    def gaps(self) -> Array:
        return self.observed - self.expected

    @property
    def minority_counts(self) -> Array:
        """The smaller of the events and the non-events, as observed or as expected if larger."""
        events = np.array([self.observed, self.expected])
        return np.minimum(events, self.trials - events).max(axis=0)

    @property
    def observed_variance(self) -> Array:
        """`variance`, rescaled from the expected event rate to the observed one."""
        observed, expected = (
            count * (1 - count / np.maximum(self.trials, 1))
            for count in (self.observed, self.expected)
        )
        is_positive = expected > 0
        scale = np.where(is_positive, self.variance / np.where(is_positive, expected, 1), 1)
        return observed * np.minimum(scale, 1)

    def compute_design_effect(self, significance_level: float = 0.05) -> Array:
        """Return how many trials are worth one independent trial, from 1 to a whole sample's."""
        trials, df = np.maximum(self.trials, 1), np.maximum(self.num_samples - 1, 0)
        maximum = np.maximum(self.squared_trials / trials, 1)
        if (maximum == 1).all():
            return maximum
        rate = self.gaps / trials
        residual = self.squared_gaps - 2 * rate * self.gap_trials + rate**2 * self.squared_trials
        quantile = significance_level / 2
        with np.errstate(all="ignore"):
            effect = np.maximum(residual, 0) * (df + 1) / df / self.observed_variance
            # Events that concentrate in a few samples estimate the effect only as well as those.
            num_clusters = np.minimum(self.observed, trials - self.observed) / effect
            df = np.clip(num_clusters, 1, np.maximum(df, 1))
            effect *= (special.stdtrit(df, quantile) / special.ndtri(quantile)) ** 2
        # One sample, or no event, says nothing about the correlation, so it counts as perfect.
        return np.where(np.isfinite(effect), np.clip(effect, 1, maximum), maximum)

    def compute_standard_error(self) -> Array:
        """Return the standard error of `observed`."""
        variance = np.maximum(self.variance, self.observed_variance)
        return np.sqrt(self.compute_design_effect() * variance)

    def compute_p_values(self, margin: Array, significance_level: float) -> Array:
        """Return two-sided p-values for the hypothesis that `abs(gaps)` is at most `margin`.

        `observed` has a Poisson binomial distribution. The binomial with its mean and the Poisson
        with its variance both have heavier tails, so the smaller of their p-values is valid.
        """
        effect = self.compute_design_effect(significance_level)
        trials, observed = self.trials / effect, self.observed / effect
        expected = (self.expected + np.clip(self.gaps, -margin, margin)) / effect
        gap, variance = observed - expected, self.variance / effect
        rate = np.clip(expected / np.maximum(trials, 1), 0, 1)
        # The lower tail of the events is the upper tail of the non-events.
        count = np.where(gap > 0, observed, trials - observed)
        binomial = special.betainc(count, trials - count + 1, np.where(gap > 0, rate, 1 - rate))
        poisson = special.gammainc(variance + np.abs(gap), variance)
        return np.where(np.abs(gap) < 0.5, 1, np.minimum(2 * np.fmin(binomial, poisson), 1))
