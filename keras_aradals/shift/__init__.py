"""Evaluating a model on corrupted images, by corruption type and severity."""

from keras_aradals.shift.corruptions import generated
from keras_aradals.shift.scoring import evaluate
from keras_aradals.shift.sources import EXTRA_TYPES as EXTRA_TYPES
from keras_aradals.shift.sources import MAIN_TYPES as MAIN_TYPES
from keras_aradals.shift.sources import SEVERITIES as SEVERITIES
from keras_aradals.shift.sources import ShiftedData, from_npy, from_tfds

__all__ = ["ShiftedData", "evaluate", "from_npy", "from_tfds", "generated"]
