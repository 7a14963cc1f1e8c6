"""How closely the callback's cheap ranking agrees with that of a full attack."""

from typing import Any

import keras
import numpy as np

import keras_aradals as ka
from keras_aradals.attacks.base import attack_dataset
from keras_aradals.attacks.queue import AttackQueue
from keras_aradals.attacks.ranking import RankingAttack


def compute_rank_agreement(model: keras.Model, x: Any) -> dict[str, float]:
    """Return the fraction of `x` whose bin is within one of that by `FastCarliniWagnerL2()`."""
    expected = ka.robustness_bins(ka.adversarial_robustness(model, x, verbose=0))
    result = attack_dataset(AttackQueue(RankingAttack(), model), x, verbose=0)
    return {
        name: float(np.mean(np.abs(ka.robustness_bins(values) - expected) <= 1))
        for name, values in (("ours", result.distance), ("margins", result.margin))
    }
