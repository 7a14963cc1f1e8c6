"""The guarantee that a threshold must keep."""

from typing import Any, NamedTuple

import numpy as np

from keras_aradals.decisions.bounds import count_required_samples
from keras_aradals.decisions.held_out import HeldOutData
from keras_aradals.decisions.threshold import Threshold
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.text import format_percent
from keras_aradals.utils.types import Array


class Guarantee(NamedTuple):
    """A bound on a rate, which holds with probability `confidence_level` over the held-out data.

    Attributes:
        objective: "max_error", "min_precision" or "min_recall".
        scope: Where it holds, as the end of a sentence, such as " in every group".
        num_tests: The number of thresholds among which the significance level is divided.
    """

    objective: str
    rate: float
    confidence_level: float
    scope: str = ""
    num_tests: int = 1

    @property
    def max_loss(self) -> float:
        """The highest rate of errors, of false discoveries or of misses."""
        return self.rate if self.objective == "max_error" else 1 - self.rate

    @property
    def significance_level(self) -> float:
        return (1 - self.confidence_level) / self.num_tests

    @property
    def required_count(self) -> int:
        return count_required_samples(self.max_loss, self.significance_level)

    def __str__(self) -> str:
        rate = format_percent(self.rate)
        if self.objective == "max_error":
            claim = f"at most {rate} of the accepted predictions are wrong"
        else:
            claim = f"the {self.objective.removeprefix('min_')} is at least {rate}"
        return f"{claim}{self.scope}, with {format_percent(self.confidence_level)} confidence"

    def get_scores_and_errors(self, batch: PredictionBatch) -> tuple[Array, Array]:
        """Return the score that a threshold reads of each row, and whether accepting it errs."""
        if self.objective == "max_error":
            return batch.confidence, ~batch.correct
        return batch.probabilities[:, 1], batch.labels != 1

    def create_threshold(self, data: HeldOutData, value: Any, sums: Array) -> Threshold:
        """Return the `Threshold` that keeps this guarantee, with its summary.

        Args:
            sums: The weight of all, of the accepted, and of the accepted wrong predictions, of
                shape `(3,)` or `(3, labels)`.
        """

        def compute_rates(sums: Array) -> Array:
            return sums[1:] / np.where(sums[:-1] > 0, sums[:-1], 1)

        coverage, error = compute_rates(sums.reshape(3, -1).sum(axis=1))
        action = "Accept a confidence" if self.objective == "max_error" else "Flag a probability"
        limit = "its class's threshold" if np.ndim(value) else f"{value:.6g}"
        return Threshold(
            **data.create_rule_fields(),
            **dict(zip(("coverage", "error"), compute_rates(sums), strict=True)),
            objective=self.objective,
            value=value,
            summary=(
                f"{action} of {limit} or more. That is {coverage:.1%} of the predictions on "
                f"{data.num_samples:,} held-out samples, and {error:.1%} of those are wrong. "
                f"On new inputs, {self}."
            ),
        )
