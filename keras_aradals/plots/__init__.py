"""Plots of an audit and of the callback. Each draws on `ax`, or on a new figure, and returns it."""

from keras_aradals.plots.breakdowns import base_rates, by_group, worst_classes
from keras_aradals.plots.curves import by_robustness, by_severity, risk_coverage
from keras_aradals.plots.reliability import class_curve, reliability_diagram
from keras_aradals.plots.samples import distortions, least_robust
from keras_aradals.plots.training import soft_labels

__all__ = [
    "base_rates",
    "by_group",
    "by_robustness",
    "by_severity",
    "class_curve",
    "distortions",
    "least_robust",
    "reliability_diagram",
    "risk_coverage",
    "soft_labels",
    "worst_classes",
]
