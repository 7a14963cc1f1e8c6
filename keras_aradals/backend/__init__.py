"""Operations that `keras.ops` does not provide, as `native`.

Each backend module offers the same functions. `tensorflow.py` documents them.
"""

from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from keras_aradals.backend import tensorflow as native
elif keras.backend.backend() == "jax":
    from keras_aradals.backend import jax as native
elif keras.backend.backend() == "torch":
    from keras_aradals.backend import torch as native
else:
    raise ImportError(
        "keras_aradals needs a Keras backend that computes gradients. "
        f"Received: KERAS_BACKEND={keras.backend.backend()}. Use tensorflow, jax or torch."
    )

__all__ = ["native"]
