"""The callbacks that learn soft labels during `fit()`."""

from keras_aradals.callbacks.adals import AdaLS
from keras_aradals.callbacks.aradals import ARAdaLS

__all__ = ["ARAdaLS", "AdaLS"]
