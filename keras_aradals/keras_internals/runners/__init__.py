"""Equivalents of Keras's `train_function` and `test_function` for a step that records its rows."""

from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from keras_aradals.keras_internals.runners.tensorflow import TensorFlowRunner as Runner
elif keras.backend.backend() == "jax":
    from keras_aradals.keras_internals.runners.jax import JaxRunner as Runner
else:
    from keras_aradals.keras_internals.runners.torch import TorchRunner as Runner

__all__ = ["Runner"]
