"""Reshaping data to a model's input shape, where that preserves its meaning."""

import math

import keras

from keras_aradals.data.images import MAX_IMAGE_SIDE
from keras_aradals.datasets import Split, Splits
from keras_aradals.models.inputs import get_declared_inputs
from keras_aradals.models.preprocessing import get_preprocessor
from keras_aradals.tasks.base import Shape, shapes_match
from keras_aradals.utils.types import Array

_MAX_CHANNELS = 4


def _get_sample_shape(model: keras.Model) -> Shape | None:
    shape = getattr(get_declared_inputs(model), "shape", None)
    return None if shape is None else tuple(shape[1:])


def is_channels_first(shape: Shape) -> bool:
    if len(shape) != 3:
        return False
    first, middle, last = (size or math.inf for size in shape)
    return last > _MAX_CHANNELS and (first <= _MAX_CHANNELS or first < middle == last)


def to_image_shape(shape: Shape) -> Shape:
    """Return the height, width and channels of images with two or three axes in any order."""
    return (*shape[1:], shape[0]) if is_channels_first(shape) else (*shape, 1)[:3]


def get_image_shape(model: keras.Model, default_side: int | None = None) -> Shape:
    """Return the height, width and channels to decode images to. None leaves one to the data."""
    shape = _get_sample_shape(model) or ()
    if len(shape) not in (2, 3):
        return default_side, default_side, None
    height, width, channels = to_image_shape(shape)
    if (preprocessor := get_preprocessor(model)) is not None:
        # The preprocessor resizes, so the images need only be large enough.
        size = getattr(preprocessor, "image_size", None) or (0, 0)
        height, width = size if max(size) > MAX_IMAGE_SIDE else (None, None)
    return height or default_side, width or default_side, channels


def move_channels_last(x: Array) -> Array:
    return x.transpose(0, 2, 3, 1)


def reshape_inputs[Data: (Split, Splits)](model: keras.Model, data: Data) -> Data:
    """Move the channel axis, add or drop axes of size 1, or flatten, as `model` requires."""
    expected = _get_sample_shape(model)
    shape: Shape = data.sample_shape
    if get_preprocessor(model) is not None:
        expected = (None, None, expected[-1]) if expected and len(expected) == 3 else None
    if expected is None or shapes_match(shape, expected):
        return data
    if is_channels_first(shape) and shapes_match(to_image_shape(shape), expected):
        return data.map_inputs(move_channels_last)
    if is_channels_first(moved := (*shape[-1:], *shape[:-1])) and shapes_match(moved, expected):
        return data.map_inputs(lambda x: x.transpose(0, 3, 1, 2))
    squeezed: Shape = tuple(size for size in shape if size != 1)
    shapes = (squeezed, (*squeezed, 1), (1, *squeezed), (math.prod(shape),))
    if new_shape := next((s for s in shapes if shapes_match(s, expected)), None):
        return data.map_inputs(lambda x: x.reshape(-1, *new_shape))
    raise ValueError(f"The model takes inputs of shape {expected}. Received: the shape {shape}.")
