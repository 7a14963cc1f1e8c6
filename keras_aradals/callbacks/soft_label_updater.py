"""From the records of a validation pass to the next soft labels and the final logit scale."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from keras_aradals.callbacks.validation_scores import (
    BinStatistics,
    TemperatureFit,
    choose_logit_scale,
)
from keras_aradals.math import update_rule
from keras_aradals.math.label_shift import compute_weightings
from keras_aradals.math.update_rule import Smoothing
from keras_aradals.utils.types import Array


class UpdaterState(NamedTuple):
    """All that the updater carries from one validation to the next, apart from the soft labels.

    Attributes:
        best_nll: The least validation NLL after a temperature. It is infinite until the model has
            predicted better than the class frequencies do.
        logit_scale: The inverse temperature that calibrates the latest validated weights.
    """

    best_nll: float
    logit_scale: float

    @classmethod
    def create(cls) -> Self:
        return cls(np.inf, 1.0)


@dataclasses.dataclass(frozen=True)
class SoftLabelUpdater:
    """Applies the published rule if `alpha` is given, and otherwise the default chain of steps.

    Attributes:
        smoothing: How the training step softens a label. None keeps the default's labels hard.
        can_scale_logits: Whether the final logit scaling will remove any under-confidence.
        progress: The fraction of the run's epochs that are complete.
    """

    alpha: float | None
    num_classes: int
    smoothing: Smoothing | None
    can_scale_logits: bool = True
    progress: float = 0.0

    def update(
        self,
        soft_labels: Array,
        state: UpdaterState,
        records: dict[str, Array],
        bins: Array,
        class_totals: Array,
    ) -> tuple[Array, UpdaterState, BinStatistics]:
        """Return the next soft labels and state, and the statistics of the validation bins.

        Args:
            records: The fields of each validation prediction with a positive weight.
            bins: Each row's bin, or a negative number if it is unranked.
            class_totals: Each class's training row count and total weight, as `(2, classes)`.
        """
        if not np.isfinite(records["confidence"]).all():
            # The run has diverged. `EarlyStopping` may still restore earlier weights.
            empty = BinStatistics.create_empty(len(soft_labels))
            return soft_labels, state._replace(logit_scale=1.0), empty
        statistics = BinStatistics.from_records(records, bins, len(soft_labels))
        if self.alpha is not None:
            soft_labels = update_rule.update_soft_labels(
                soft_labels, *statistics[:2], self.alpha, self.num_classes
            )
            return soft_labels, state, statistics

        weightings = compute_weightings(records["label"], records["weight"], class_totals)
        fits = [TemperatureFit.from_records(records, weights) for weights in weightings]
        if self.smoothing is not None:
            priors = class_totals / class_totals.sum(axis=1, keepdims=True).clip(1e-30)
            gaps = records["confidence"] - records["correct"]
            validation = update_rule.Validation(
                statistics.confidence,
                statistics.accuracy,
                weight_shift=np.abs(priors[0] - priors[1]).sum() / 2,
                nll=fits[0].nll,
                best_nll=state.best_nll,
                reweighted_gap=min(
                    (np.average(gaps, weights=w) for w in weightings[1:]), default=np.inf
                ),
            )
            rule = update_rule.create_default_rule(
                self.smoothing, self.num_classes, self.can_scale_logits, self.progress
            )
            soft_labels = rule.update(soft_labels, validation)
        is_informative = any(fit.nll < fit.prior_nll for fit in fits)
        best_nll = min(state.best_nll, fits[0].nll if is_informative else np.inf)
        return soft_labels, UpdaterState(best_nll, choose_logit_scale(fits)), statistics
