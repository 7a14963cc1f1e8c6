"""The values of black and white in a model's input, which a model's file does not record."""

from typing import Any

import keras
import numpy as np

from keras_aradals.data.batches import to_numpy, to_tensors
from keras_aradals.data.images import RAW_RANGE, UNIT_RANGE, PixelRange, infer_range_from_images
from keras_aradals.keras_internals.layers import is_innermost, list_layers
from keras_aradals.models.hooks import capture_layer_outputs
from keras_aradals.models.inputs import get_declared_inputs
from keras_aradals.models.preprocessing import get_preprocessor, preprocess_batch
from keras_aradals.utils.types import Array, Nest

_PROBE_LEVELS = np.array([0, 100, 200], np.float32)
# Resizing can overshoot the pixel range by this fraction.
_OVERSHOOT = 0.15


def resolve_pixel_range(
    pixel_range: Any, model: keras.Model, template: Nest, warmup: Array | None
) -> PixelRange:
    """Return `pixel_range`, or else the range on which the model and the `warmup` images agree.

    `template` is a batch with the shape and dtype of the model's input.
    """
    if pixel_range is not None:
        low, high = _validate_pixel_range(pixel_range, keras.tree.flatten(template)[0].dtype)
    else:
        model_range = infer_range_from_model(model, template)
        warmup_range = None if warmup is None else infer_range_from_images(warmup)
        ranges = {value for value in (model_range, warmup_range) if value is not None}
        if len(ranges) != 1:
            evidence = (
                f"a model that scales from {model_range}, but a `warmup` in {warmup_range}"
                if ranges
                else "neither a model nor a `warmup` of real images that shows them"
            )
            raise ValueError(
                "`image_bytes=True` needs the values that the model takes for black and white. "
                f"Received: {evidence}. Pass them, as in `pixel_range=(0, 255)` or "
                "`pixel_range=(0, 1)`. Any other scaling belongs inside the model."
            )
        low, high = ranges.pop()
    margin = _OVERSHOOT * (high - low)
    if warmup is not None and not low - margin <= warmup.min() <= warmup.max() <= high + margin:
        raise ValueError(
            f"`warmup` must lie in the pixel range ({low:g}, {high:g}). Received: values from "
            f"{warmup.min():g} to {warmup.max():g}. Pass the `pixel_range` that training had."
        )
    return low, high


def _validate_pixel_range(pixel_range: Any, dtype: np.dtype) -> PixelRange:
    bounds = np.asarray(pixel_range)
    is_pair = bounds.shape == (2,) and bounds.dtype.kind in "iuf"
    if not is_pair or not -np.inf < bounds[0] < bounds[1] < np.inf:
        raise ValueError(
            "`pixel_range` must be two finite numbers, the lower first. "
            f"Received: pixel_range={pixel_range!r:.100}."
        )
    if dtype == np.uint8 and not 0 <= bounds[0] < bounds[1] - 1 < 255:
        raise ValueError(
            "A uint8 input must have a `pixel_range` of whole numbers within (0, 255). "
            f"Received: pixel_range={pixel_range}. Leave it out."
        )
    return float(bounds[0]), float(bounds[1])


def infer_range_from_model(model: keras.Model, template: Nest) -> PixelRange | None:
    """Return the range that a uint8 input or an initial `(x - center) / scale` implies.

    The scaling is measured, since it may consist of layers, arithmetic or a preprocessor.
    `template` is a batch with the shape and dtype of the model's input.
    """
    declared_dtype = getattr(get_declared_inputs(model), "dtype", "")
    if "uint8" in (declared_dtype, keras.tree.flatten(template)[0].dtype):
        return RAW_RANGE
    constant_images = keras.tree.map_structure(
        lambda leaf: np.multiply.outer(_PROBE_LEVELS, np.ones(leaf.shape[1:])).astype(leaf.dtype),
        template,
    )
    scaled = _capture_first_weighted_input(model, constant_images)
    if scaled is None or len(scaled) != len(_PROBE_LEVELS):
        return None
    scaled = scaled.reshape(len(scaled), -1).astype(float)
    # Padding does not depend on the pixels.
    black, middle, bright = scaled[:, scaled[0] != scaled[-1]]
    if not black.size or (np.abs(black + bright - 2 * middle) > 0.02 * (bright - black)).any():
        return None
    scales = _PROBE_LEVELS[-1] / (bright - black)
    center, scale = np.median(-black * scales), np.median(scales)
    if np.isclose(scale, 255, rtol=0.02) and min(abs(center), abs(center - 127.5)) < 2:
        return RAW_RANGE
    for low, high in (UNIT_RANGE, RAW_RANGE):
        # A range bounds the variance (Bhatia-Davis), and images use much of their range.
        is_possible = scale**2 <= 1.05 * (center - low) * (high - center)
        if is_possible and center + 3 * scale >= high / 4:
            return low, high
    return None


def _capture_first_weighted_input(model: keras.Model, x: Nest) -> Array | None:
    """Return the input of the first layer with learnt weights."""
    layers = [
        layer
        for layer in list_layers(model)
        if is_innermost(layer)
        and layer.weights
        and not isinstance(layer, keras.layers.Normalization)
    ]
    with capture_layer_outputs(layers) as calls:
        model(to_tensors(preprocess_batch(get_preprocessor(model), x)), training=False)
    first_input = calls[0].args[0] if calls and calls[0].args else None
    return to_numpy(first_input) if keras.ops.is_tensor(first_input) else None
