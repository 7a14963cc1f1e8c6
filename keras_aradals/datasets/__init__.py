"""Loading labelled datasets and files of predictions."""

from keras_aradals.datasets.loading import DEMO, load
from keras_aradals.datasets.splits import Split, Splits

__all__ = ["DEMO", "Split", "Splits", "load"]
