"""Decoding image files once, into a uint8 array on disk."""

import contextlib
import dataclasses
import functools
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from keras_aradals.data.images import RESIZE_MODES
from keras_aradals.datasets.image_headers import (
    FULL_16_BIT,
    ImageHeader,
    Shape,
    is_high_bit_depth,
    open_image,
)
from keras_aradals.datasets.splits import Split
from keras_aradals.utils.progress import Progress
from keras_aradals.utils.types import Array
from keras_aradals.utils.validation import validate_choice

# "fit_bicubic" with Pillow as the only decoder. Runs of version 2 hold a hash of such pixels.
PILLOW_FIT = "pillow_fit"
# These bound the memory of the images that are being decoded or wait to be stored.
_MAX_THREADS, _DECODE_BATCH_SIZE, _MAX_PENDING_BATCHES = 8, 16, 32


@dataclasses.dataclass(frozen=True)
class ImageOptions:
    """The arguments of `load` that apply to images."""

    shape: tuple[int | None, ...]
    resize_mode: str
    max_pixel_value: float | None = None

    def __post_init__(self) -> None:
        if self.resize_mode != PILLOW_FIT:
            validate_choice("resize_mode", self.resize_mode, RESIZE_MODES)


def convert_image(
    image: Image.Image, shape: Shape, resize_mode: str, max_pixel_value: float | None = None
) -> Array:
    """Return a Pillow image as uint8 of `shape`, prepared as `decode_image` prepares a file."""
    height, width, channels = shape
    is_bicubic = resize_mode in ("fit_bicubic", PILLOW_FIT)
    is_fit = is_bicubic or resize_mode == "fit"
    if is_fit:
        image.draft(None, (max(shape), max(shape)))
        ImageOps.exif_transpose(image, in_place=True)
    if max_pixel_value is not None and is_high_bit_depth(image.mode):
        # Pillow would clip the values to 8 bits instead of scaling them.
        levels = np.asarray(image) * (256 / (1 if max_pixel_value == 1 else max_pixel_value + 1))
        image = Image.fromarray(np.minimum(levels, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if is_fit:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size == (width, height):
        return np.asarray(image).reshape(shape)
    if is_bicubic:
        return np.asarray(ImageOps.fit(image, (width, height))).reshape(shape)
    from keras_aradals.data.image_decoding import resize_image

    pixels = resize_image(np.atleast_3d(np.asarray(image, np.float32)), shape[:2], resize_mode)
    return np.asarray(pixels + 0.5).astype(np.uint8)


def decode_files(
    headers: Sequence[ImageHeader], shape: Shape, resize_mode: str, max_pixel_value: float | None
) -> Iterator[Array]:
    """Yield the images in batches, in order.

    The decoder of `export` reads every file that a server could read, so that training and serving
    get the same pixels. Pillow reads the others, and names a corrupt file.
    """
    import tensorflow as tf

    decoder = None if resize_mode == PILLOW_FIT else _create_decoder(shape, resize_mode)

    def is_servable(header: ImageHeader) -> bool:
        has_full_range = header.value_range is None or max_pixel_value == FULL_16_BIT
        return header.format in ("JPEG", "PNG") and has_full_range

    def decode_batch(batch: Sequence[ImageHeader]) -> Array:
        if decoder is not None and all(map(is_servable, batch)):
            with contextlib.suppress(tf.errors.OpError):
                return decoder(tf.constant([os.fsencode(header.path) for header in batch])).numpy()
        if len(batch) > 1:
            return np.concatenate([decode_batch([header]) for header in batch])
        with open_image(batch[0].path) as image:
            return convert_image(image, shape, resize_mode, max_pixel_value)[None]

    batches = itertools.batched(headers, _DECODE_BATCH_SIZE)  # noqa: B911
    with ThreadPoolExecutor(_MAX_THREADS) as threads:
        for pending in itertools.batched(batches, _MAX_PENDING_BATCHES):  # noqa: B911
            yield from threads.map(decode_batch, pending)


@functools.cache
def _create_decoder(shape: Shape, resize_mode: str) -> Any:
    """Return a compiled function of paths. Unlike a `tf.data` pipeline, all splits can share it."""
    import tensorflow as tf

    from keras_aradals.data.image_decoding import decode_image

    def decode_file(path: tf.Tensor) -> tf.Tensor:
        return decode_image(tf.io.read_file(path), shape[:2], shape[2], resize_mode, dtype="uint8")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def decode_paths(paths: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU"):
            return tf.map_fn(
                decode_file, paths, parallel_iterations=1, fn_output_signature=tf.uint8
            )

    # Otherwise each thread's first call would compile it.
    decode_paths(tf.zeros([0], tf.string))
    return decode_paths.get_concrete_function()


def store_images(batches: Iterable[Array], labels: Array, source_name: str, verbose: int) -> Split:
    """Collect batches of images in a temporary file, which may exceed the memory."""
    progress = Progress(f"Reading {source_name or 'the images'}", len(labels), verbose, "image")
    with tempfile.TemporaryFile() as file:
        for images in batches:
            file.write(np.ascontiguousarray(images).data)
            progress.add(len(images))
        progress.close()
        file.flush()
        x = np.memmap(file, np.uint8, "r", shape=(len(labels), *images.shape[1:]))
    return Split.from_arrays(np.asarray(x), labels, source_name)
