"""The validated arguments of `ARAdaLS`."""

from typing import NamedTuple

import keras

from keras_aradals.attacks.base import Attack
from keras_aradals.attacks.ranking import RankingAttack
from keras_aradals.callbacks.smoothed_output import OutputOptions


class Settings(NamedTuple):
    """Without an attack the state's ranks are kept, as `ranks_from` requires.

    Attributes:
        total_epochs: The length of the run, with the epochs of earlier `fit()` calls.
    """

    num_bins: int
    alpha: float | None
    attack: Attack | None
    reference_model: keras.Model | None
    output: OutputOptions
    uses_mixup: bool
    distort: bool
    leave_out: tuple[str, ...]
    total_epochs: int = 0

    @property
    def has_budget(self) -> bool:
        """Whether the rankings are limited to a fraction of the training time."""
        return isinstance(self.attack, RankingAttack) and self.reference_model is None
