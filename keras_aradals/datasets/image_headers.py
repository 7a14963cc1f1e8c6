"""Identifying image files, and inferring one shape and one scale for a dataset."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from keras_aradals.data.images import MAX_IMAGE_SIDE

type Shape = tuple[int, int, int]

FULL_16_BIT = 65535
# Pillow passes some other formats to external programs. TGA has no signature, so it comes last.
_FORMATS = "JPEG PNG AVIF BMP GIF JPEG2000 PCX PPM QOI TIFF WEBP TGA".split()  # noqa: SIM905
# White in floats, and in 8, 10, 12, 14 and 16 bits.
_MAX_PIXEL_VALUES = (1, 255, 1023, 4095, 16383, FULL_16_BIT)


class ImageHeader(NamedTuple):
    """An image file. The header of a file that is named like a JPEG is read only on demand.

    Attributes:
        value_range: The minimum and maximum of an image with more than 8 bits, else None.
    """

    path: str
    format: str | None
    size: tuple[int, int] = (0, 0)
    mode: str = ""
    value_range: tuple[float, float] | None = None


@contextmanager
def open_image(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{path} cannot be read as an image ({error}). Replace or remove it."
        ) from error


def read_header(path: str) -> ImageHeader:
    with open_image(path) as image:
        return ImageHeader(path, image.format, image.size, image.mode, _compute_value_range(image))


def identify_image(entry: os.DirEntry[str]) -> ImageHeader | None:
    """Return None for an entry that neither is an image nor is named like one."""
    suffix = f".{entry.name.rpartition('.')[2].lower()}"
    if entry.is_dir():
        return None
    # Pillow takes longer for the header of a small JPEG than TensorFlow for its pixels.
    if suffix in (".jpg", ".jpeg"):
        return ImageHeader(entry.path, "JPEG")
    has_image_suffix = Image.registered_extensions().get(suffix) in _FORMATS
    try:
        return read_header(entry.path) if has_image_suffix or entry.is_file() else None
    except ValueError as error:
        if has_image_suffix or not isinstance(error.__cause__, UnidentifiedImageError):
            raise
        return None


def is_high_bit_depth(mode: str) -> bool:
    return mode.startswith(("I", "F"))


def _compute_value_range(image: Image.Image) -> tuple[float, float] | None:
    if is_high_bit_depth(image.mode):
        values = np.asarray(image)
        return float(values.min()), float(values.max())
    # Pillow keeps the upper 8 bits of a 16-bit colour image.
    if re.search(";16[BLN]", str(getattr(image, "tile", ""))):
        return 0, 257.0 * np.asarray(image.convert("RGB")).max()
    return None


def infer_shape(
    headers: Sequence[ImageHeader], shape: tuple[int | None, ...], sample_size: int
) -> Shape:
    """Fill the None entries of `shape`: the size from a sample, the channels from all images."""
    height, width, channels = shape
    if channels not in (None, 1, 3):
        raise ValueError(f"Image files give 1 or 3 channels. Received: a model for {channels}.")

    def complete_headers(step: int) -> Iterator[ImageHeader]:
        return (header if header.mode else read_header(header.path) for header in headers[::step])

    if channels is None:
        is_grey = all(Image.getmodebase(header.mode) == "L" for header in complete_headers(1))
        channels = 1 if is_grey else 3
    if height and width:
        return height, width, channels
    sizes = np.array([header.size for header in complete_headers(-(-len(headers) // sample_size))])
    size = sizes[0].tolist()
    if (sizes != size).any() or sizes.max() > MAX_IMAGE_SIDE:
        size = [min(MAX_IMAGE_SIDE, int(np.median(sizes.min(axis=1))))] * 2
    return height or size[1], width or size[0], channels


def infer_max_pixel_value(headers: Sequence[ImageHeader], known: float | None) -> float | None:
    """Return the value of white in all images of more than 8 bits, or None if there are none.

    The files do not state it: a 12-bit sensor's values are stored in 16 or 32 bits.
    """
    ranges = [(header, *header.value_range) for header in headers if header.value_range]
    if not ranges:
        return None
    remedy = "Convert the images to 8 bits, or save them as floats in an .npz file."
    limit = known or FULL_16_BIT
    for header, low, high in ranges:
        if not 0 <= low <= high <= limit:
            raise ValueError(
                f"Pixels must lie in [0, {limit:g}]. Received: {header.path}, with values from "
                f"{low:g} to {high:g}. {remedy}"
            )
    brightest, _, peak = max(ranges, key=lambda entry: entry[2])
    max_value = known or next(value for value in _MAX_PIXEL_VALUES if peak <= value)
    colour = [header for header, *_ in ranges if not is_high_bit_depth(header.mode)]
    if colour and max_value < FULL_16_BIT:
        raise ValueError(
            f"Colour images of 16 bits must use their full range. Received: {colour[0].path}, in "
            f"a dataset with the maximum {peak:g}. {remedy}"
        )
    dark = [header for header, _, high in ranges if 0 < high <= max_value / 16]
    if known is None and 2 * len(dark) >= len(ranges):
        raise ValueError(
            f"The images must have one scale. Received: {brightest.path}, whose maximum {peak:g} "
            f"leaves {len(dark):,} images such as {dark[0].path} nearly black. {remedy}"
        )
    return max_value
