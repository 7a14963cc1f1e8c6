"""Augmentations of images.

Each takes `x` in [0, 1] of shape `(rows, height, width, channels)`, each row's `paired` image, each
row's `strength` from 0 to about 1, and its random numbers. At strength 0 it returns `x`.
"""

import math

import keras
from keras import ops

from keras_aradals.augmentation.randomness import RowRandom
from keras_aradals.utils.types import Tensor

_GRID_SIZE = 8
# The blur radius grows with the image size above this many pixels a side.
_BASE_SIDE = 32


def to_channels_last(images: Tensor) -> Tensor:
    """Return images, with or without a channel axis, as `(rows, height, width, channels)`."""
    if len(images.shape) == 3:
        return images[..., None]
    is_last = keras.config.image_data_format() == "channels_last"
    return images if is_last else ops.moveaxis(images, 1, 3)


def restore_layout(x: Tensor, images: Tensor) -> Tensor:
    """Invert `to_channels_last(images)` on `x`."""
    if len(images.shape) == 3:
        return x[..., 0]
    return x if keras.config.image_data_format() == "channels_last" else ops.moveaxis(x, 3, 1)


def shift_tone(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Apply a random tone curve, a sum of sines, which differs slightly between channels."""
    change = 0.0
    for frequency in (1, 2, 3, 5):
        amplitude = 0.8 * random.normal(1, 1, 1) + 0.6 * random.normal(1, 1, x.shape[3])
        change += 0.25 / math.sqrt(frequency) * amplitude * ops.sin(frequency * math.pi * x)
    return x + strength * change


def warp_affine(
    x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom, nearest: bool = False
) -> Tensor:
    """Rotate, shear, zoom and translate, with bilinear or `nearest`-neighbour interpolation."""
    _, height, width, channels = ops.shape(x)
    rows, columns = create_coordinates(height)[:, None, None], create_coordinates(width)[:, None]
    last_row, last_column = (ops.cast(side - 1, "float32") for side in (height, width))

    def displace_axis(coordinates: Tensor, last: Tensor) -> Tensor:
        terms = (rows - last_row / 2, columns - last_column / 2, last / 2)
        shift = 0.2 * strength * sum(random.normal(1, 1, 1) * term for term in terms)
        return ops.clip(coordinates + shift, 0.0, last)

    rows, columns = displace_axis(rows, last_row), displace_axis(columns, last_column)
    pixels = ops.reshape(x, (-1, channels))
    first_row = ops.arange(ops.shape(x)[0], dtype="int32")[:, None, None] * height

    def take_pixels(row: Tensor, column: Tensor) -> Tensor:
        row, column = (ops.cast(index[..., 0], "int32") for index in (row, column))
        return ops.take(pixels, (first_row + row) * width + column, axis=0)

    if nearest:
        return take_pixels(ops.round(rows), ops.round(columns))
    top, left, right = ops.floor(rows), ops.floor(columns), ops.ceil(columns)
    row_weight, column_weight = rows - top, columns - left
    above, below = (
        (1 - column_weight) * take_pixels(row, left) + column_weight * take_pixels(row, right)
        for row in (top, ops.ceil(rows))
    )
    return (1 - row_weight) * above + row_weight * below


def apply_random_filter(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Convolve with a random 3 x 3 kernel, and restore the mean and the standard deviation."""
    mean = ops.mean(x, axis=(1, 2), keepdims=True)
    filtered = centred = x - mean
    for rows in _list_shifts(centred, 1):
        for shifted in _list_shifts(rows, 2):
            filtered = filtered + 0.6 * strength * random.normal(1, 1, 1) * shifted
    return mean + filtered * ops.divide_no_nan(_compute_rms(centred), _compute_rms(filtered))


def scale_spectrum(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Attenuate, or rarely amplify, the high frequencies, and change the contrast."""
    side = ops.cast(ops.minimum(*ops.shape(x)[1:3]), "float32")
    frequencies = _compute_frequencies(x) * ops.sqrt(ops.maximum(side / _BASE_SIDE, 1.0))
    gain = 0.6 * random.normal(1, 1, 1) + (1 - 9 * random.uniform(1, 1, 1)) * frequencies
    mean = ops.mean(x, axis=(1, 2), keepdims=True)
    return mean + _apply_dct(_apply_dct(x - mean) * ops.exp(strength * gain), True)


def add_noise(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Add Gaussian noise whose amplitude falls as a random power of the frequency."""
    _, height, width, channels = ops.shape(x)
    # Half of the rows get white noise.
    exponent = ops.maximum(4 * random.uniform(1, 1, 1) - 2, 0.0)
    min_frequency = 1 / ops.cast(ops.maximum(height, width), "float32")
    amplitude = ops.maximum(_compute_frequencies(x), min_frequency) ** -exponent
    field = _apply_dct(random.normal(height, width, channels) * amplitude, True)
    return x + 0.25 * strength * field / _compute_rms(field)


def add_stripes(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Add a plane wave of random direction and frequency, as flicker and moiré do."""
    _, height, width, channels = ops.shape(x)
    angle, frequency = (math.pi * random.uniform(1, 1, 1) for _ in range(2))
    distance = (
        ops.cos(angle) * create_coordinates(height)[:, None, None]
        + ops.sin(angle) * create_coordinates(width)[:, None]
    )
    phase = 2 * math.pi * random.uniform(1, 1, channels)
    return x + 0.2 * strength * ops.sin(frequency * distance + phase)


def blend_images(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Interpolate towards the paired image, by a weight of at most one half."""
    return x + 0.5 * ops.minimum(strength, 1.0) * (paired - x)


def swap_patches(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Take up to half of the cells of a grid from the paired image."""
    cell_values = random.uniform(_GRID_SIZE, _GRID_SIZE, 1)
    for axis in (1, 2):
        side = ops.shape(x)[axis]
        cell_values = ops.take(
            cell_values, ops.arange(side, dtype="int32") * _GRID_SIZE // side, axis=axis
        )
    return ops.where(cell_values < 0.5 * strength, paired, x)


def create_coordinates(size: Tensor) -> Tensor:
    return ops.cast(ops.arange(size, dtype="int32"), "float32")


def _compute_rms(x: Tensor) -> Tensor:
    return ops.sqrt(ops.mean(ops.square(x), axis=(1, 2, 3), keepdims=True))


def _list_shifts(x: Tensor, axis: int) -> list[Tensor]:
    side = ops.shape(x)[axis]
    indices = ops.arange(side, dtype="int32")
    return [x, *(ops.take(x, ops.clip(indices + step, 0, side - 1), axis=axis) for step in (-1, 1))]


def _compute_frequencies(x: Tensor) -> Tensor:
    """Return the frequency of each DCT coefficient, where 1 is the Nyquist frequency."""
    vertical, horizontal = (
        create_coordinates(side) / ops.cast(side, "float32") for side in ops.shape(x)[1:3]
    )
    return ops.sqrt(ops.square(vertical[:, None]) + ops.square(horizontal))[..., None]


def _apply_dct(x: Tensor, inverse: bool = False) -> Tensor:
    """Apply the orthonormal 2D cosine transform. Unlike an FFT, it does not wrap around."""
    for side, product in zip(ops.shape(x)[1:3], ("fh,nhwc->nfwc", "fw,nhwc->nhfc"), strict=True):
        indices, size = create_coordinates(side), ops.cast(side, "float32")
        basis = ops.cos(math.pi / size * indices[:, None] * (indices + 0.5))
        basis = basis * ops.sqrt(ops.minimum(indices + 1, 2.0) / size)[:, None]
        x = ops.einsum(product, ops.transpose(basis) if inverse else basis, x)
    return x
