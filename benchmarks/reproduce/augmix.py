"""AugMix (Hendrycks et al., 2020) with its published defaults, without its consistency loss.

Keras's `AugMix` layer gives a whole batch the same chains and weights, and the paper each image
its own. So this baseline uses Pillow.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

from keras_aradals.utils.types import Array

_CHAIN_COUNT, _MAX_CHAIN_LENGTH, _SEVERITY = 3, 3, 0.3
type Operation = Callable[[Image.Image, float], Image.Image]


def _create_affine(index: int, get_range: Callable[[Image.Image], float]) -> Operation:
    def transform_image(image: Image.Image, level: float) -> Image.Image:
        matrix = [1.0, 0, 0, 0, 1, 0]
        matrix[index] = level * get_range(image)
        return image.transform(
            image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
        )

    return transform_image


# Each takes a level from -1 to 1.
_OPERATIONS: list[Operation] = [
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    lambda image, level: ImageOps.posterize(image, 4 - int(4 * abs(level))),
    lambda image, level: ImageOps.solarize(image, 256 - int(256 * abs(level))),
    lambda image, level: image.rotate(30 * level, Image.Resampling.BILINEAR),
    *(_create_affine(index, lambda _: 0.3) for index in (1, 3)),
    *(_create_affine(index, lambda image: image.width / 3) for index in (2, 5)),
]


def apply_augmix(images: Array, random: np.random.Generator) -> Array:
    """Mix each uint8 RGB image with its own random chains of operations."""

    def apply_chain(image: Image.Image) -> Array:
        for choice, level in random.random((random.integers(_MAX_CHAIN_LENGTH) + 1, 2)).tolist():
            image = _OPERATIONS[int(choice * len(_OPERATIONS))](image, (2 * level - 1) * _SEVERITY)
        return np.asarray(image)

    chains = np.float32(
        [
            [apply_chain(image) for _ in range(_CHAIN_COUNT)]
            for image in map(Image.fromarray, images)
        ]
    )
    mix = np.einsum("nk,nk...->n...", random.dirichlet([1] * _CHAIN_COUNT, len(images)), chains)
    fractions = random.random((len(images), 1, 1, 1))
    return np.rint(images + fractions * (mix - images)).astype(np.uint8)
