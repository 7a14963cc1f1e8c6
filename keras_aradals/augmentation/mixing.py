"""Mixing pairs of images by mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019)."""

from keras import ops

from keras_aradals.augmentation.images import create_coordinates, restore_layout, to_channels_last
from keras_aradals.augmentation.pairs import cast_like
from keras_aradals.augmentation.randomness import RowRandom
from keras_aradals.backend import native
from keras_aradals.utils.types import Tensor

# The paired image is translated by at most this fraction of each side.
MAX_TRANSLATION = 3 / 16


def mix_images(
    images: Tensor,
    fractions: Tensor,
    pair_indices: Tensor,
    random: RowRandom,
    cutmix_probability: float,
) -> tuple[Tensor, Tensor]:
    """Mix a translated copy of the image at `pair_indices` into each image.

    It replaces a rectangle with `cutmix_probability`, and is otherwise interpolated with the image.

    Args:
        fractions: The paired image's weight in each row, of shape `(rows,)`.

    Returns:
        The mixed images, and `fractions` after each rectangle is rounded to whole pixels.
    """
    x, uniforms = ops.cast(to_channels_last(images), "float32"), random.uniform(5)
    _, height, width, channels = ops.shape(x)
    length = ops.sqrt(fractions)[:, None]

    def sample_axis(size: Tensor, position: Tensor, translation: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pixel's source index, and 1 inside the rectangle, as `(rows, size)`."""
        indices, side = create_coordinates(size), ops.cast(size, "float32")
        offset = ops.round((2 * translation - 1) * MAX_TRANSLATION * side)
        distance = (indices + 0.5) / side - position * (1 - length)
        is_inside = ops.logical_and(distance >= 0, distance < length)
        sources = ops.minimum(ops.maximum(indices + offset, 0.0), side - 1)
        return ops.cast(sources, "int32"), ops.cast(is_inside, "float32")

    rows, row_mask = sample_axis(height, uniforms[:, 0:1], uniforms[:, 3:4])
    columns, column_mask = sample_axis(width, uniforms[:, 1:2], uniforms[:, 4:5])
    sources = (pair_indices[:, None] * height + rows)[:, :, None] * width + columns[:, None]
    paired = native.take_rows(ops.reshape(x, (-1, channels)), sources)
    uses_cutmix = uniforms[:, 2:3] < cutmix_probability
    row_mask = ops.where(uses_cutmix, row_mask, fractions[:, None])
    column_mask = ops.where(uses_cutmix, column_mask, 1.0)
    mixed = x + (row_mask[:, :, None] * column_mask[:, None])[..., None] * (paired - x)
    fractions = ops.mean(row_mask, axis=1) * ops.mean(column_mask, axis=1)
    return cast_like(restore_layout(mixed, images), images, clip=False), fractions
