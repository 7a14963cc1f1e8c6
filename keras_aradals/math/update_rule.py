"""The published AR-AdaLS update rule, and the default rule as a chain of small steps."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_aradals.utils.types import Array

# An epoch that lowers the best validation NLL by at least this fraction counts as progress.
_MIN_IMPROVEMENT = 0.03
_MAX_WEIGHT_SHIFT, _ROBUSTNESS_WEIGHT_RATIO = 0.1, 2.0
# Mixup grows only while the gap exceeds this fraction of the error rate.
_MIN_RELATIVE_GAP = 0.1
# The step size where low soft labels do no harm, and where they leave the model under-confident.
_LARGE_STEP_SIZE, _SMALL_STEP_SIZE = 8.0, 0.5
# The rows that are mixed then keep two thirds of their label, about as with Beta(2, 2).
_MIN_MIXUP_LABEL = 0.78
# After this fraction of the run, mixup weakens until the model is calibrated on unmixed images.
_STRONG_MIXUP_PROGRESS = 0.7


def update_soft_labels(
    soft_labels: Array, confidence: Array, accuracy: Array, alpha: float, num_classes: int
) -> Array:
    """The published rule: `p - alpha * (confidence - accuracy)`, kept within (1 / K, 1]."""
    return np.clip(soft_labels - alpha * (confidence - accuracy), 1 / num_classes + 1e-6, 1.0)


class Smoothing(enum.Enum):
    """What receives the weight that a soft label takes from the true class."""

    TEACHER = enum.auto()
    MIXUP = enum.auto()
    UNIFORM = enum.auto()


class Validation(NamedTuple):
    """The input of each step.

    Attributes:
        confidence: The mean confidence of each bin.
        accuracy: The accuracy of each bin.
        weight_shift: The total variation distance between the training classes' weighted and
            unweighted distributions.
        nll: The NLL after a temperature.
        best_nll: The least such NLL of the earlier epochs.
        reweighted_gap: Under label shift, the least mean gap with the training priors.
    """

    confidence: Array
    accuracy: Array
    weight_shift: float
    nll: float
    best_nll: float
    reweighted_gap: float = np.inf


# Maps each bin's gap (confidence minus accuracy) to the gap that the update uses.
type Step = Callable[[Array, Validation], Array]


def pool_bins(gaps: Array, validation: Validation) -> Array:
    """Give each bin the mean gap. The sampling noise of a bin's own gap adds up over the epochs.

    A gap that only label shift causes is no sign of memorisation, so the smaller mean counts.
    """
    return np.full_like(gaps, min(gaps.mean(), validation.reweighted_gap))


def weight_by_robustness(gaps: Array, validation: Validation) -> Array:
    """Move the least robust bin twice as fast as the most robust one."""
    weights = np.linspace(_ROBUSTNESS_WEIGHT_RATIO, 1, len(gaps))
    return gaps * weights / weights.mean()


def hold_under_class_weights(gaps: Array, validation: Validation) -> Array:
    """Do not soften labels if weights shift the class distribution.

    A model that cannot memorise its data keeps all of that shift as a bias in its probabilities.
    """
    return np.minimum(gaps, 0) if validation.weight_shift > _MAX_WEIGHT_SHIFT else gaps


def hold_while_improving(gaps: Array, validation: Validation) -> Array:
    """Do not soften labels while the validation NLL after a temperature is still falling."""
    is_improving = validation.nll < (1 - _MIN_IMPROVEMENT) * validation.best_nll
    return np.minimum(gaps, 0) if is_improving else gaps


def ignore_underconfidence(gaps: Array, validation: Validation) -> Array:
    """Never harden labels. Mixup causes under-confidence that the final logit scaling removes.

    Small gaps count as 0 too, since their noise would add up in one direction.
    """
    is_clear = gaps.mean() > _MIN_RELATIVE_GAP * (1 - validation.accuracy.mean())
    return is_clear * np.maximum(gaps, 0)


class UpdateRule(NamedTuple):
    """`p - step_size * gap`, where the gaps pass through `steps` in order."""

    steps: tuple[Step, ...]
    step_size: float
    min_soft_label: float

    def update(self, soft_labels: Array, validation: Validation) -> Array:
        """Return the next soft labels, least robust bin first."""
        gaps = validation.confidence - validation.accuracy
        for step in self.steps:
            gaps = step(gaps, validation)
        return np.clip(soft_labels - self.step_size * gaps, self.min_soft_label, 1.0)


def create_default_rule(
    smoothing: Smoothing, num_classes: int, can_scale_logits: bool, progress: float = 0.0
) -> UpdateRule:
    """Return the rule for an update after the fraction `progress` of the run's epochs."""
    steps = (pool_bins, weight_by_robustness, hold_under_class_weights, hold_while_improving)
    if smoothing is Smoothing.TEACHER:
        return UpdateRule(steps, _LARGE_STEP_SIZE, 0.0)
    if smoothing is Smoothing.UNIFORM:
        return UpdateRule(steps, _SMALL_STEP_SIZE, (1 + 1 / num_classes) / 2)
    if can_scale_logits and progress < _STRONG_MIXUP_PROGRESS:
        return UpdateRule((*steps, ignore_underconfidence), _LARGE_STEP_SIZE, _MIN_MIXUP_LABEL)
    return UpdateRule(steps, _SMALL_STEP_SIZE, _MIN_MIXUP_LABEL)
