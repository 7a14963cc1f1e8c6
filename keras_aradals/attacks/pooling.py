"""Max pooling in a form whose gradient XLA compiles well for a CPU."""

from typing import Any

import keras
from keras import layers, ops

from keras_aradals.backend import native
from keras_aradals.utils.types import Tensor


def can_pool_by_reshaping(layer: keras.Operation) -> bool:
    """Return whether `layer` is a 2D max pooling of disjoint windows that XLA runs on a CPU."""
    return (
        type(layer) is layers.MaxPooling2D
        and tuple(layer.pool_size) == tuple(layer.strides)
        and (layer.padding, layer.data_format) == ("valid", "channels_last")
        and keras.backend.backend() != "torch"
        and not native.has_accelerator()
    )


def is_slow_in_xla(layer: keras.Layer) -> bool:
    """Return whether TensorFlow's own kernel for the gradient of `layer` is faster than XLA's."""
    is_max_pooling = isinstance(layer, layers.MaxPooling2D | layers.MaxPooling3D)
    return is_max_pooling and not native.has_accelerator() and not can_pool_by_reshaping(layer)


def pool_by_reshaping(layer: layers.MaxPooling2D, call: Any, inputs: Tensor) -> Tensor:
    """A forward hook that computes the same values as `layer`, as a maximum over new axes."""
    (pool_height, pool_width), (_, height, width, channels) = layer.pool_size, ops.shape(inputs)
    rows, columns = height // pool_height, width // pool_width
    inputs = inputs[:, : rows * pool_height, : columns * pool_width]
    windows = ops.reshape(inputs, (-1, rows, pool_height, columns, pool_width, channels))
    return ops.max(windows, axis=(2, 4))
