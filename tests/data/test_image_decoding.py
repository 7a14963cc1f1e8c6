import io
import struct
from functools import cache

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from serving.images import create_photo, encode_image

from keras_aradals.data.image_decoding import decode_image, require_complete

pytestmark = pytest.mark.once
SIZE = (10, 14)
FILES = {
    "jpeg": encode_image(create_photo(), "JPEG"),
    "large_progressive_jpeg": encode_image(create_photo(301, 205), "JPEG", progressive=True),
    "tall_jpeg": encode_image(create_photo(9, 40), "JPEG"),
    "grey_jpeg": encode_image(create_photo(mode="L"), "JPEG"),
    "transparent": encode_image(create_photo(mode="RGBA")),
    "transparent_grey": encode_image(create_photo(mode="RGBA").convert("LA")),
    "transparent_palette": encode_image(create_photo(mode="RGBA").quantize(16)),
    "transparent_color": encode_image(Image.new("RGB", (9, 9), (1, 2, 3)), transparency=(1, 2, 3)),
    "palette": encode_image(create_photo(mode="P")),
    "four_colors": encode_image(create_photo().quantize(4)),
    "one_bit": encode_image(create_photo(mode="1")),
}


@cache
def get_decoder(resize_mode, channels=3):
    def decode(contents):
        contents = require_complete(contents, "Image 4")
        return decode_image(contents, SIZE, channels, resize_mode, "Image 4")

    return tf.function(decode, [tf.TensorSpec([], tf.string)], autograph=False)


def decode_with_pillow(contents, channels=3):
    image = Image.open(io.BytesIO(contents))
    image.draft(None, (max(SIZE), max(SIZE)))
    image = ImageOps.exif_transpose(image).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), SIZE[::-1])
    return np.asarray(image).reshape(*SIZE, channels)


@pytest.mark.parametrize(("channels", "color_mode"), [(1, "grayscale"), (3, "rgb")])
@pytest.mark.parametrize("resize_mode", ["stretch", "crop", "pad"])
def test_decode_image_keras_modes_equal_keras_loader(resize_mode, channels, color_mode, tmp_path):
    for index, contents in enumerate(FILES.values()):
        (tmp_path / f"{index:02}.png").write_bytes(contents)
    options = {} if resize_mode == "stretch" else {f"{resize_mode}_to_aspect_ratio": True}
    (expected,) = keras.utils.image_dataset_from_directory(
        tmp_path, None, color_mode=color_mode, image_size=SIZE, shuffle=False, **options
    )
    images = [get_decoder(resize_mode, channels)(contents) for contents in FILES.values()]
    np.testing.assert_allclose(images, expected, atol=1e-3)


@pytest.mark.parametrize("channels", [1, 3])
def test_decode_image_fit_bicubic_equals_pillow_for_each_format(channels):
    for contents in (*FILES.values(), encode_image(create_photo(mode="CMYK"), "JPEG")):
        image = get_decoder("fit_bicubic", channels)(contents)
        np.testing.assert_allclose(image, decode_with_pillow(contents, channels), atol=1)


@given(st.integers(1, 130), st.integers(1, 130), st.sampled_from(["JPEG", "PNG"]))
def test_decode_image_fit_bicubic_equals_pillow_for_any_size(width, height, file_format):
    contents = encode_image(create_photo(width, height), file_format)
    image = get_decoder("fit_bicubic")(contents)
    np.testing.assert_allclose(image, decode_with_pillow(contents), atol=1)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("tag_format", ["H2x", "I"], ids=["short", "long"])
def test_decode_image_fit_applies_orientation_then_crops(byte_order, tag_format):
    for orientation in range(10):
        tag = 274, 4 if tag_format == "I" else 3, 1, orientation
        header = b"Exif\0\0" + (b"II" if byte_order == "<" else b"MM")
        exif = header + struct.pack(f"{byte_order}HIHHHI{tag_format}I", 42, 8, 1, *tag, 0)
        contents = encode_image(create_photo(), exif=exif)
        upright = encode_image(ImageOps.exif_transpose(Image.open(io.BytesIO(contents))))
        expected = get_decoder("crop")(upright)
        np.testing.assert_allclose(get_decoder("fit")(contents), expected, atol=0.501)
        contents = encode_image(create_photo(), "JPEG", exif=exif)
        image = get_decoder("fit_bicubic")(contents)
        np.testing.assert_allclose(image, decode_with_pillow(contents), atol=1)


def test_decode_image_sixteen_bits_are_scaled_to_eight():
    grey = np.asarray(create_photo(mode="L"))
    image = get_decoder("fit")(encode_image(Image.fromarray(grey.astype(np.uint16) * 257)))
    np.testing.assert_array_equal(image, get_decoder("fit")(encode_image(Image.fromarray(grey))))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is not a JPEG or PNG"),
        (encode_image(create_photo(), "GIF"), "is not a JPEG or PNG"),
        (FILES["jpeg"][:-200], "is truncated"),
        (FILES["palette"][:20], "is truncated"),
        (
            FILES["palette"][:16] + struct.pack(">II", 9000, 9000) + FILES["palette"][24:],
            "has over 50,000,000 pixels",
        ),
        (encode_image(Image.fromarray(np.full((9, 9), 4095, np.uint16))), "has 16 bits but uses"),
    ],
    ids=["empty", "gif", "truncated_jpeg", "truncated_png", "huge", "twelve_bits"],
)
def test_decode_image_invalid_file_is_named(contents, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"Image 4 {message}"):
        get_decoder("fit")(contents)
