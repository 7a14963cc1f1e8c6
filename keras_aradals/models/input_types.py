"""Inferring whether an input holds images, tokens or numbers."""

import enum

import keras
import numpy as np
from keras import layers

from keras_aradals.data.batches import is_text
from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.utils.types import Array

_IMAGE_LAYERS = (layers.Conv2D, layers.SeparableConv2D, layers.DepthwiseConv2D)
_SEQUENCE_LAYERS = (layers.Conv1D, layers.SeparableConv1D, layers.RNN, layers.MultiHeadAttention)
_SEQUENCE_POOLING_LAYERS = (layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D)
_MIN_IMAGE_SIDE = 8


class InputType(enum.Enum):
    IMAGES = enum.auto()
    # Table columns, category codes included, and time series.
    NUMBERS = enum.auto()
    TOKENS = enum.auto()
    TEXT = enum.auto()


def _has_layer(model: keras.Layer, layer_classes: tuple[type, ...]) -> bool:
    return any(isinstance(layer, layer_classes) for layer in list_layers(model))


def is_convolutional(model: keras.Layer) -> bool:
    return _has_layer(model, _IMAGE_LAYERS)


def _embeds_sequences(model: keras.Layer) -> bool:
    embeddings = [layer for layer in list_layers(model) if isinstance(layer, layers.Embedding)]
    has_padding = any(embedding.mask_zero for embedding in embeddings)
    reads_sequences = _has_layer(model, _SEQUENCE_LAYERS + _SEQUENCE_POOLING_LAYERS)
    return has_padding or (bool(embeddings) and reads_sequences)


def infer_input_type(model: keras.Layer, values: Array) -> InputType:
    """Return what `values`, a batch of one of the model's inputs, holds."""
    if is_text(values):
        return InputType.TEXT
    # Token ids may arrive as floats, and pixels as integers.
    is_pixels = values.ndim == 4 and is_convolutional(model)
    if _embeds_sequences(model) and not is_pixels and not np.modf(values.astype(float))[0].any():
        return InputType.TOKENS
    if values.ndim not in (3, 4):
        return InputType.NUMBERS
    is_large = np.sort(values.shape[1:])[-2] >= _MIN_IMAGE_SIDE
    is_image = is_large and (values.ndim == 4 or not _has_layer(model, _SEQUENCE_LAYERS))
    return InputType.IMAGES if is_image or is_convolutional(model) else InputType.NUMBERS
