"""Synthetic image files."""

import io

import numpy as np
from PIL import Image


def create_photo(width=57, height=43, mode="RGB", seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 4), np.uint8)
    bands = [Image.fromarray(band).resize((width, height)) for band in coarse.T]
    image = Image.merge("RGBA", bands)
    return image if mode == "RGBA" else image.convert("RGB").convert(mode)


def encode_image(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()
