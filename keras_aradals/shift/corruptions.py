"""Generating corrupted images with the imagecorruptions library."""

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import numpy as np

from keras_aradals.data.batches import Batches, to_numpy
from keras_aradals.shift.sources import MAIN_TYPES, SEVERITIES, Preprocess, ShiftedData
from keras_aradals.utils.extras import import_extra
from keras_aradals.utils.types import Array

_TYPES_WITH_SEED = ("impulse_noise", "glass_blur")
# For each severity, the weights of the image and of the frost texture.
_FROST_WEIGHTS = ((1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75))


def generated(
    x: Any,
    y: Any,
    types: Sequence[str] = MAIN_TYPES,
    severities: Sequence[int] = SEVERITIES,
    *,
    preprocess: Preprocess | None = None,
    seed: int = 0,
) -> ShiftedData:
    """Corrupt your images with imagecorruptions, which needs the `corruptions` extra.

    The corruptions have ImageNet-C's severities, which on small images exceed CIFAR-10-C's.

    Args:
        x: Grey or RGB images, at least 32 pixels a side, in [0, 1] or [0, 255]. The corrupted
            images have the same shape and range.
        y: Their labels.
        types: As in `from_tfds`.
        severities: From 1 to 5.
        preprocess: Any further step that the model's input needs, such as standardising.
        seed: Equal seeds give equal images.
    """
    images, labels = to_numpy(x), to_numpy(y)
    if images.shape[3:] not in ((), (1,), (3,)) or images.ndim < 3 or min(images.shape[1:3]) < 32:
        raise ValueError(
            "`x` must hold grey or RGB images of at least 32 pixels a side, channels last. "
            f"Received: shape {images.shape}. Pad or resize smaller ones."
        )
    if not (images.min() >= 0 and images.max() <= 255):
        raise ValueError(
            f"`x` must lie in [0, 1] or [0, 255]. Received: values from {images.min():g} to "
            f"{images.max():g}. Pass raw images, and standardise them in `preprocess`."
        )
    # With an integer scale, NumPy would round uint8 values in float16, which is slow.
    scale = 255.0 if images.dtype.kind == "f" and images.max() <= 1 else 1.0
    levels = (np.arange(256) / scale).astype(images.dtype)
    library = import_extra("imagecorruptions", "corruptions")

    def corrupt_image(image: Array, corruption: str, severity: int) -> Array:
        pixels = np.rint(image * scale).astype(np.uint8)
        seed_argument = {"seed": np.random.randint(2**31)} if corruption in _TYPES_WITH_SEED else {}
        try:
            with np.errstate(invalid="raise" if corruption == "spatter" else None):
                corrupted = (
                    _add_frost(pixels, severity)
                    if corruption == "frost"
                    else library.corrupt(pixels, severity, corruption, **seed_argument)
                )
        except FloatingPointError:
            # On a small image `spatter` may draw no drop, and then divides 0 by 0.
            return levels[pixels]
        if image.shape[2:] != (3,):
            corrupted = corrupted.mean(axis=2).round().astype(np.uint8).reshape(image.shape)
        return levels[corrupted]

    def iterate_batches(corruption: str, severity: int) -> Iterator[tuple[Any, Any]]:
        for batch_index, batch in enumerate(Batches(images, labels, labelled=True)):
            # The library draws from NumPy's global generator, whose state must be restored.
            state = np.random.get_state()
            np.random.seed([seed, zlib.crc32(corruption.encode()), severity, batch_index])
            try:
                corrupted = np.stack(
                    [corrupt_image(image, corruption, severity) for image in batch.x]
                )
            finally:
                np.random.set_state(state)
            yield corrupted if preprocess is None else preprocess(corrupted), batch.y

    return ShiftedData("generated corruptions", types, severities, iterate_batches)


def _add_frost(pixels: Array, severity: int) -> Array:
    """Compute the library's frost from the same random numbers, with its texture cached."""
    height, width = pixels.shape[:2]
    texture = _load_frost_texture(np.random.randint(6), height, width)
    top, left = (
        np.random.randint(len(texture) - height),
        np.random.randint(texture.shape[1] - width),
    )
    image_weight, texture_weight = _FROST_WEIGHTS[severity - 1]
    frosted = (
        image_weight * np.atleast_3d(pixels)
        + texture_weight * texture[top : top + height, left : left + width]
    )
    return np.minimum(frosted, 255).astype(np.uint8)


@functools.lru_cache(6)
def _load_frost_texture(index: int, height: int, width: int) -> Array:
    """Load one of the library's photos, scaled to 1.1 times its size or the images' if larger."""
    cv2 = import_extra("cv2", "corruptions")
    name = f"frost{index + 1}.{'png' if index < 3 else 'jpg'}"
    photo = cv2.imread(str(resources.files("imagecorruptions") / "frost" / name))
    zoom = 1.1 * max(1, height / len(photo), width / photo.shape[1])
    size = [math.ceil(side * zoom) for side in photo.shape[1::-1]]
    return cv2.resize(photo, size, interpolation=cv2.INTER_CUBIC)[..., ::-1]
