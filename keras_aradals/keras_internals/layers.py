"""Access to a model's nested layers and to the attributes that Keras attaches to tensors."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from keras_aradals.keras_internals.patching import patch_attributes
from keras_aradals.utils.types import Tensor


def list_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return `model` and all nested layers. The public `layers` only descends into models."""
    return model._flatten_layers()


def list_operations(model: keras.Layer) -> list[keras.Operation]:
    """Return all layers, and the `keras.ops` calls of functional models, which are not layers."""
    layers = list_layers(model)
    inner = [operation for layer in layers for operation in getattr(layer, "operations", ())]
    return list({id(operation): operation for operation in layers + inner}.values())


def is_innermost(operation: keras.Operation) -> bool:
    return not isinstance(operation, keras.Layer) or len(list_layers(operation)) == 1


@contextmanager
def accept_float_inputs(layer: keras.layers.InputLayer) -> Iterator[None]:
    """Keep a uint8 `Input` from rounding what it is given, which would leave no gradient."""
    floats = {"_dtype": "float32"} if layer.dtype == "uint8" else {}
    # A functional model reads the tensor's dtype, and a sequential one the layer's too.
    with patch_attributes(layer, **floats), patch_attributes(layer.output, **floats):
        yield


def get_cached_logits(output: Tensor) -> Tensor | None:
    """Return the logits that Keras caches on a softmax's or sigmoid's output, on TensorFlow.

    A loss never sees the model, and cannot recover them from a saturated output.
    """
    return getattr(output, "_keras_logits", None)


def get_mask(output: Tensor) -> Tensor | None:
    """Return the padding mask that Keras attached to a layer's output. It has no public getter."""
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(output)


def set_mask(output: Tensor, mask: Tensor | None) -> None:
    """Attach a padding mask to `output`, where losses and metrics read it."""
    from keras.src.backend.common.masking import set_keras_mask

    set_keras_mask(output, mask)


def declare_lower_is_better(metric: keras.metrics.Metric) -> None:
    """Without this, `EarlyStopping` refuses to monitor the metric in its default mode."""
    metric._direction = "down"
