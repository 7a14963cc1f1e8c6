"""Decisions with guarantees: selective prediction, costs and conformal prediction sets."""

from keras_aradals.decisions.choose import choose_threshold
from keras_aradals.decisions.sets import PredictionSets, prediction_sets
from keras_aradals.decisions.threshold import Threshold

__all__ = ["PredictionSets", "Threshold", "choose_threshold", "prediction_sets"]
