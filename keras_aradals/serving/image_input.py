"""The size, channels and pixel range in which a model takes images."""

import io
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from PIL import Image

from keras_aradals.data.images import PixelRange
from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.models.preprocessing import list_preprocessor_layers
from keras_aradals.serving.inputs import RequestInputs
from keras_aradals.serving.pixel_range import resolve_pixel_range
from keras_aradals.utils.types import Array
from keras_aradals.utils.validation import validate_integer

_CHANNEL_COUNTS = (1, 3)


class ImageInput(NamedTuple):
    """How decoded images are passed to a model.

    Attributes:
        size: The height and the width.
        channel_axis: 0 or -1 within one image, or None if the input has no such axis.
    """

    size: tuple[int, int]
    channels: int
    channel_axis: int | None
    dtype: str
    pixel_range: PixelRange
    resize_mode: str

    @classmethod
    def from_model(
        cls,
        model: keras.Model,
        inputs: RequestInputs,
        image_size: Any,
        pixel_range: Any,
        resize_mode: str,
    ) -> Self:
        leaf, *other_leaves = inputs.by_name.values()
        warmup = None if inputs.warmup is None else keras.tree.flatten(inputs.warmup)[0]
        shape = list((leaf if warmup is None else warmup).shape[1:])
        axis = None if len(shape) < 3 else -1 if shape[-1] in _CHANNEL_COUNTS else 0
        channels = 1 if axis is None else shape[axis]
        is_image = len(shape) in (2, 3) and channels in _CHANNEL_COUNTS
        if other_leaves or not is_image or leaf.dtype in ("string", "bool"):
            shapes = {name: value.shape for name, value in inputs.by_name.items()}
            raise ValueError(
                "`image_bytes=True` needs a model with one input, for grey or RGB images. "
                f"Received: the inputs {shapes}. Leave `image_bytes` out."
            )
        sides = slice(1, 3) if axis == 0 else slice(2)
        if image_size is not None:
            shape[sides] = _validate_image_size(image_size, leaf.shape[1:][sides])
        elif None in shape:
            shape[sides] = _find_resizing_size(model, leaf.shape)
        template = keras.tree.pack_sequence_as(
            inputs.structure, [np.zeros((1, *shape), leaf.dtype)]
        )
        pixel_range = resolve_pixel_range(pixel_range, model, template, warmup)
        height, width = shape[sides]
        return cls((height, width), channels, axis, leaf.dtype, pixel_range, resize_mode)


def create_example_files() -> Array:
    """Return the bytes of a small JPEG and a small PNG file."""
    files = {"JPEG": io.BytesIO(), "PNG": io.BytesIO()}
    for file_format, file in files.items():
        Image.radial_gradient("L").save(file, file_format)
    return np.array([file.getvalue() for file in files.values()], object)


def _validate_image_size(image_size: Any, declared_size: tuple[int | None, ...]) -> list[int]:
    if np.shape(image_size) != (2,) or any(
        declared not in (None, side)
        for declared, side in zip(declared_size, image_size, strict=True)
    ):
        raise ValueError(
            f"`image_size` must be a height and a width that fit the model's {declared_size}. "
            f"Received: image_size={image_size!r:.100}."
        )
    return [validate_integer("image_size", side) for side in image_size]


def _find_resizing_size(model: keras.Model, input_shape: tuple[int | None, ...]) -> list[int]:
    """Return the output size of the first `Resizing` layer, in a preprocessor or in the model."""
    for layer in list_preprocessor_layers(model) + list_layers(model):
        if isinstance(layer, keras.layers.Resizing) and layer.height and layer.width:
            return [layer.height, layer.width]
    raise ValueError(
        "`image_bytes=True` needs the size of the training images. Received: an input of shape "
        f"{input_shape}. Pass `image_size=(height, width)`, or some of the images as `warmup`."
    )
