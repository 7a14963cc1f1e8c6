"""Small PNG images that a report stores as base 64."""

import base64
import io

import keras
import numpy as np
from PIL import Image

from keras_aradals.utils.types import Array, Nest

THUMBNAIL_SIZE = 128
_MIN_IMAGE_SIZE = 8


def find_images(x: Nest) -> Array | None:
    """Return the first input if it is a batch of grey or RGB images, and otherwise None."""
    first = keras.tree.flatten(x)[0]
    has_image_shape = np.ndim(first) >= 3 and first.shape[3:] in ((), (1,), (3,))
    return first if has_image_shape and min(first.shape[1:3]) >= _MIN_IMAGE_SIZE else None


def encode_input_image(image: Array) -> str:
    """Encode an input image of any value range, by scaling it to its minimum and maximum."""
    values = np.nan_to_num(np.squeeze(image).astype(np.float32))
    return encode_png(np.rint((values - values.min()) / (np.ptp(values) or 1) * 255))


def encode_png(pixels: Array) -> str:
    """Encode values from 0 to 255, reduced to at most `THUMBNAIL_SIZE` pixels a side."""
    image, buffer = Image.fromarray(pixels.astype(np.uint8)), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
