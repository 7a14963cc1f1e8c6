"""The one decoder of JPEG and PNG files, in TensorFlow operations, for training and for serving.

The resize modes "stretch", "crop" and "pad" give the pixels of Keras's
`image_dataset_from_directory`: by default, with `crop_to_aspect_ratio` and with
`pad_to_aspect_ratio`. Like it, they ignore the EXIF orientation and drop transparency. "fit"
applies the orientation and composites on white, then does what "crop" does. "fit_bicubic" does the
same with the antialiased resize of `PIL.ImageOps.fit`.
"""

from functools import partial

import tensorflow as tf

from keras_aradals.utils.types import Tensor

type Size = tuple[int, int]

_JPEG_SIGNATURE, _PNG_SIGNATURE = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_MAX_JPEG_PIXELS, _MAX_PNG_PIXELS = 200_000_000, 50_000_000
_JPEG_RATIOS = (1, 2, 4, 8)
# ITU-R BT.601.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_ORIENTATION_TAG, _MAX_EXIF_BYTES = 274, 2**16


def decode_image(
    contents: Tensor,
    size: Size,
    channels: int,
    resize_mode: str,
    name: Tensor = "The image",
    dtype: str = "float32",
) -> Tensor:
    """Decode a file to pixels in [0, 255], of shape `(*size, channels)`.

    Args:
        contents: The file's bytes, as a scalar string.
        size: The height and the width.
        channels: 1 or 3.
        resize_mode: One of `RESIZE_MODES`.
        name: The start of the message of the `InvalidArgumentError` for an invalid file.
        dtype: "float32", or "uint8" for rounded pixels.
    """
    decode_jpeg, decode_png = (
        partial(decode, contents, size, channels, resize_mode, name)
        for decode in (_decode_jpeg, _decode_png)
    )
    image = tf.cond(tf.strings.substr(contents, 0, 3) == _JPEG_SIGNATURE, decode_jpeg, decode_png)
    image.set_shape((None, None, channels))
    image = resize_image(image, size, resize_mode)
    # The command line stores uint8, so its mode gives whole numbers.
    is_rounded = dtype == "uint8" or resize_mode == "fit"
    return tf.cast(tf.cast(image + 0.5, tf.uint8) if is_rounded else image, dtype)


def resize_image(image: Tensor, size: Size, resize_mode: str) -> Tensor:
    """Resize pixels in [0, 255] of shape `(height, width, channels)` to `size`, as float32."""
    channels = image.shape[-1]
    if resize_mode == "stretch":
        image = tf.image.resize(image, size)
    elif resize_mode == "pad":
        # Grappler would turn a division by a constant size into a multiplication, which rounds
        # differently from Keras's loader and can move the padding by a pixel.
        height, width = tf.unstack(tf.maximum(size, -tf.shape(image)[:2]))
        image = tf.image.resize_with_pad(image, height, width)
    elif resize_mode == "fit_bicubic":
        image = _fit_bicubic(image, size)
    else:
        image = tf.image.resize(_crop_center(image, size), size)
    image.set_shape((*size, channels))
    return image


def _crop_center(image: Tensor, size: Size) -> Tensor:
    """Crop to the aspect ratio of `size`, rounding down as Keras's `smart_resize` does."""
    shape = tf.shape(image)[:2]
    crop = tf.clip_by_value(shape[::-1] * size // size[::-1], 1, shape)
    return tf.slice(image, tf.pad((shape - crop) // 2, [[0, 1]]), tf.concat([crop, [-1]], 0))


def _fit_bicubic(image: Tensor, size: Size) -> Tensor:
    """Crop the centre at fractions of a pixel, and resize one axis at a time as Pillow does."""
    shape = tf.shape(image)[:2]
    before, after = tf.cast(shape, tf.float32), tf.constant(size, tf.float32)
    scale = tf.reduce_max(after / before)
    shift, images = (after - scale * before) / 2, image[None]
    for new_size, scales, shifts in (
        ([shape[0], size[1]], [1.0, scale], [0.0, shift[1]]),
        (size, [scale, 1.0], [shift[0], 0.0]),
    ):
        images = tf.raw_ops.ScaleAndTranslate(
            images=images, size=new_size, scale=scales, translation=shifts, kernel_type="keyscubic"
        )
        images = tf.clip_by_value(tf.floor(images + 0.5), 0, 255)
    return images[0]


def require_complete(contents: Tensor, name: Tensor) -> Tensor:
    """Return `contents`, unless it is a JPEG or PNG file without its end marker."""
    is_jpeg, is_png = (
        tf.strings.substr(contents, 0, len(start)) == start
        for start in (_JPEG_SIGNATURE, _PNG_SIGNATURE)
    )
    has_end = tf.size(_split_after(contents, tf.where(is_jpeg, b"\xff\xd9", b"IEND"))) > 0
    return _require(has_end | ~(is_jpeg | is_png), contents, name, "is truncated.")


def _require(condition: Tensor, value: Tensor, name: Tensor, message: str) -> Tensor:
    """Return `value` after asserting `condition`."""
    text = tf.strings.join([name, message], " ")
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[text])]):
        return tf.identity(value)


def _require_max_pixels(limit: int, shape: Tensor, contents: Tensor, name: Tensor) -> Tensor:
    is_small = tf.reduce_prod(tf.cast(shape, tf.float64)) <= limit
    return _require(is_small, contents, name, f"has over {limit:,} pixels. Use a smaller one.")


def _split_after(contents: Tensor, marker: Tensor) -> Tensor:
    """Return what follows the first `marker`, as a vector that is empty if there is none."""
    return tf.raw_ops.StringSplitV2(input=[contents], sep=marker, maxsplit=1).values[1:]


def _decode_jpeg(contents: Tensor, size: Size, channels: int, mode: str, name: Tensor) -> Tensor:
    shape = tf.io.extract_jpeg_shape(contents)[:2]
    contents = _require_max_pixels(_MAX_JPEG_PIXELS, shape, contents, name)
    if not mode.startswith("fit"):
        return tf.io.decode_jpeg(contents, channels)
    decode = partial(tf.io.decode_jpeg, contents, channels=3, dct_method="INTEGER_ACCURATE")
    # The decoder reduces by the largest ratio that leaves both sides long enough.
    is_allowed = tf.reduce_min(shape) // max(size) >= _JPEG_RATIOS[1:]
    index = tf.reduce_sum(tf.cast(is_allowed, tf.int32))
    image = tf.switch_case(index, [partial(decode, ratio=ratio) for ratio in _JPEG_RATIOS])
    header = tf.strings.substr(contents, 0, _MAX_EXIF_BYTES)
    return _apply_orientation(_convert_channels(image, channels), header, b"Exif\0\0")


def _decode_png(contents: Tensor, size: Size, channels: int, mode: str, name: Tensor) -> Tensor:
    is_png = tf.strings.substr(contents, 0, len(_PNG_SIGNATURE)) == _PNG_SIGNATURE
    contents = _require(is_png, contents, name, "is not a JPEG or PNG file.")
    header = tf.cast(tf.io.decode_raw(contents, tf.uint8, fixed_length=25), tf.int64)
    shape = tf.reduce_sum(tf.reshape(header[16:24], (2, 4)) * [2**24, 2**16, 2**8, 1], axis=1)
    contents, bit_depth = _require_max_pixels(_MAX_PNG_PIXELS, shape, contents, name), header[24]
    if not mode.startswith("fit"):
        return tf.io.decode_png(contents, channels)
    image = tf.cast(tf.io.decode_png(contents, channels=4), tf.float32)
    # TensorFlow fills in a wrong opacity where a file of under 8 bits has none.
    is_opaque = (bit_depth < 8) & (tf.size(_split_after(contents, b"tRNS")) == 0)
    color, opacity = image[..., :3], tf.where(is_opaque, 1.0, image[..., 3:] / 255)
    # Of 16 bits the upper 8 are kept, which would make a 12-bit sensor's values nearly black.
    is_dark = (bit_depth == 16) & (tf.reduce_max(color) < 64)
    message = "has 16 bits but uses at most 14. Scale it to 8 or 16 bits."
    color = _require(~is_dark, color, name, message)
    image = tf.cast(255.5 - (255 - color) * opacity, tf.uint8)
    return _apply_orientation(_convert_channels(image, channels), contents, b"eXIf")


def _convert_channels(image: Tensor, channels: int) -> Tensor:
    """Convert uint8 RGB pixels to `channels`."""
    if channels == 3:
        return image
    luma = tf.tensordot(tf.cast(image, tf.float32), _LUMA_WEIGHTS, 1)
    return tf.cast(luma + 0.5, tf.uint8)[..., None]


def _apply_orientation(image: Tensor, contents: Tensor, exif_marker: bytes) -> Tensor:
    exif = _split_after(contents, exif_marker)

    def rotate_image() -> Tensor:
        orientation = _read_orientation(exif[0])
        result = tf.cond(orientation >= 5, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
        flips = [tf.reduce_any(orientation == values) for values in ([3, 4, 7, 8], [2, 3, 6, 7])]
        return tf.reverse(result, tf.where(flips)[:, 0])

    return tf.cond(tf.size(exif) > 0, rotate_image, lambda: image)


def _read_orientation(exif: Tensor) -> Tensor:
    """Return the EXIF orientation, from 1 for upright to 8.

    EXIF is a TIFF header: a byte order, then the offset of a counted list of 12-byte tags.
    """
    data = tf.io.decode_raw(exif, tf.uint8, fixed_length=_MAX_EXIF_BYTES)
    is_little, is_big = (tf.strings.substr(exif, 0, 4) == start for start in (b"II*\0", b"MM\0*"))

    def read_uint16(offset: Tensor) -> Tensor:
        offset = tf.minimum(offset, _MAX_EXIF_BYTES - 2)
        first, second = (tf.cast(tf.gather(data, offset + step), tf.int32) for step in (0, 1))
        return tf.where(is_little, first + 256 * second, 256 * first + second)

    start = read_uint16(tf.where(is_little, 4, 6))
    tags = start + 2 + 12 * tf.range(read_uint16(start))
    is_orientation = (is_little | is_big) & (read_uint16(tags) == _ORIENTATION_TAG)
    # A big-endian LONG, whose type is 4, has its value in the last two of its four bytes.
    values = read_uint16(tags + tf.where(is_big & (read_uint16(tags + 2) == 4), 10, 8))
    orientation = tf.reduce_max(tf.concat([[1], tf.where(is_orientation, values, 1)], 0))
    return tf.where(orientation <= 8, orientation, 1)
