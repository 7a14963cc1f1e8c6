"""Keeping Keras from choosing operations that only some devices or loaders have.

Keras has no option for this when it exports: each layer decides as it is traced.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.keras_internals.patching import patch_attributes
from keras_aradals.utils.types import Tensor

# A CPU without XLA runs convolutions and pooling only with the channels last.
_WINDOW_LAYERS = tuple(
    layer_type
    for name, layer_type in vars(keras.layers).items()
    if re.fullmatch(r"(\w*Conv|MaxPooling|AveragePooling)\dD(Transpose)?", name)
)


@contextmanager
def use_portable_operations(model: keras.Model) -> Iterator[None]:
    """Trace `model` without cuDNN, channels-first kernels or a `Bitcast` within the block.

    `use_cudnn` and `data_format` are documented as arguments only, but each call reads them.
    """
    with ExitStack() as stack:
        stack.enter_context(
            patch_attributes(ops, argmax=partial(_compute_integer_argmax, ops.argmax))
        )
        for layer in list_layers(model):
            if hasattr(layer, "use_cudnn"):
                stack.enter_context(patch_attributes(layer, use_cudnn=False))
            if isinstance(layer, _WINDOW_LAYERS) and layer.data_format == "channels_first":
                call = partial(_call_with_channels_last, layer, layer.call)
                stack.enter_context(patch_attributes(layer, call=call))
        yield


def _compute_integer_argmax(
    argmax: Any, x: Tensor, axis: int | None = None, keepdims: bool = False
) -> Tensor:
    """On floats Keras tells -0 from 0 by a `Bitcast`, which OpenVINO cannot read."""
    is_largest = ops.equal(x, ops.max(x, axis, keepdims=True))
    return argmax(ops.cast(is_largest, "int32"), axis, keepdims)


def _call_with_channels_last(layer: keras.Layer, call: Any, x: Tensor) -> Tensor:
    with patch_attributes(layer, data_format="channels_last"):
        return ops.moveaxis(call(ops.moveaxis(x, 1, -1)), -1, 1)
