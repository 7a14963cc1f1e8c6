"""Untargeted minimal-L2 attacks. Call one as `attack(model, x)`."""

from keras_aradals.attacks.base import AttackResult
from keras_aradals.attacks.carlini_wagner import CarliniWagnerL2
from keras_aradals.attacks.fast import FastCarliniWagnerL2

__all__ = ["AttackResult", "CarliniWagnerL2", "FastCarliniWagnerL2"]
