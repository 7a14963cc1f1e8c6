"""Conventions for images that need no TensorFlow: resize modes and pixel ranges."""

import numpy as np

from keras_aradals.utils.types import Array

# The first three are those of `keras.utils.image_dataset_from_directory`.
RESIZE_MODES = ("stretch", "crop", "pad", "fit", "fit_bicubic")
# The side to which the command line reduces images by default.
MAX_IMAGE_SIDE = 224

# The values of black and white.
type PixelRange = tuple[float, float]
RAW_RANGE, UNIT_RANGE, SIGNED_RANGE = (0.0, 255.0), (0.0, 1.0), (-1.0, 1.0)
# The fraction of each range that a batch must span, so that it cannot be part of another range.
_MIN_SPANS = {RAW_RANGE: 0.25, SIGNED_RANGE: 0.9, UNIT_RANGE: 0.6}


def infer_range_from_images(images: Array) -> PixelRange | None:
    """Return the pixel range of a batch, or None if it is ambiguous or the batch is not images."""
    if images.dtype == np.uint8:
        return RAW_RANGE
    if images.dtype.kind not in "iuf" or images.ndim not in (3, 4):
        return None
    values = np.unique(images).astype(float)
    for (low, high), min_span in _MIN_SPANS.items():
        levels = (values - low) / (high - low) * 255
        if levels[0] < -0.01 or levels[-1] > 255.01:
            continue
        # Pixels that were only scaled still have the 256 levels of their file, in steps of one.
        if np.allclose(levels, levels.round(), atol=0.01) and 1 in np.diff(levels).round():
            min_span = _MIN_SPANS[RAW_RANGE]
        elif (low, high) == UNIT_RANGE and np.mean(images < 0.1) < 0.02:
            # Without dark pixels, these may be bright images in (-1, 1).
            continue
        if np.ptp(levels) >= 255 * min_span:
            return low, high
    return None
