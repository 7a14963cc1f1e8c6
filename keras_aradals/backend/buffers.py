"""A large tensor whose rows a compiled loop overwrites.

TensorFlow's `scatter_update` copies the whole tensor in each iteration of a loop. That makes an
attack on a small CNN about a sixth slower, so there the rows are written in place.
"""

import keras
from keras import ops

from keras_aradals.utils.types import Tensor

_IS_TENSORFLOW = keras.backend.backend() == "tensorflow"
if _IS_TENSORFLOW:
    import tensorflow as tf


def create_buffer(initial_value: Tensor) -> Tensor:
    """Return a copy of `initial_value` that shares its memory with no other tensor."""
    return tf.raw_ops.DeepCopy(x=initial_value) if _IS_TENSORFLOW else ops.copy(initial_value)


def write_rows(buffer: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Return `buffer` with `buffer[rows] = values`. The argument must not be read afterwards."""
    if _IS_TENSORFLOW:
        return tf.raw_ops.InplaceUpdate(x=buffer, i=rows, v=values)
    return ops.scatter_update(buffer, rows[:, None], values)
