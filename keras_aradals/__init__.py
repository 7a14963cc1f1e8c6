"""Trustworthy probabilities for Keras classifiers: `model.fit(..., callbacks=[ARAdaLS()])`."""

from keras_aradals.utils.startup import is_command_line

__version__ = "0.3.0"

# These load Keras, which takes seconds, and `keras-aradals --help` should not wait for that.
# A program needs them at once, since they register the classes that its saved models hold.
if not is_command_line():
    from keras_aradals import attacks, baselines, losses, metrics, plots, shift
    from keras_aradals.attacks.robustness import adversarial_robustness
    from keras_aradals.calibration.calibrate import calibrate
    from keras_aradals.callbacks import AdaLS, ARAdaLS
    from keras_aradals.data.ids import with_ids
    from keras_aradals.data.tags import with_bins
    from keras_aradals.decisions import PredictionSets, Threshold, choose_threshold, prediction_sets
    from keras_aradals.ensemble import Ensemble
    from keras_aradals.evaluation.audit import audit
    from keras_aradals.evaluation.report import Report
    from keras_aradals.math.binning import robustness_bins
    from keras_aradals.math.stability import prediction_variance
    from keras_aradals.monitoring.monitor import Drift, Monitor
    from keras_aradals.serving.export import export

__all__ = [
    "ARAdaLS",
    "AdaLS",
    "Drift",
    "Ensemble",
    "Monitor",
    "PredictionSets",
    "Report",
    "Threshold",
    "__version__",
    "adversarial_robustness",
    "attacks",
    "audit",
    "baselines",
    "calibrate",
    "choose_threshold",
    "export",
    "losses",
    "metrics",
    "plots",
    "prediction_sets",
    "prediction_variance",
    "robustness_bins",
    "shift",
    "with_bins",
    "with_ids",
]
