"""Streaming Keras metrics of calibration. Values are fractions, and lower is better."""

from keras_aradals.metrics.calibration import (
    ClasswiseCalibrationError,
    DebiasedCalibrationError,
    ExpectedCalibrationError,
    MaximumCalibrationError,
)
from keras_aradals.metrics.ordered import AURC, AdaptiveCalibrationError
from keras_aradals.metrics.scores import BrierScore, NegativeLogLikelihood

__all__ = [
    "AURC",
    "AdaptiveCalibrationError",
    "BrierScore",
    "ClasswiseCalibrationError",
    "DebiasedCalibrationError",
    "ExpectedCalibrationError",
    "MaximumCalibrationError",
    "NegativeLogLikelihood",
]
