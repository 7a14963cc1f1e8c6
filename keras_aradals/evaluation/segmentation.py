"""The parts of the audit that use the positions of per-pixel or per-token predictions."""

import heapq
from typing import Any

import numpy as np
from matplotlib import colormaps

from keras_aradals.evaluation.thumbnails import (
    THUMBNAIL_SIZE,
    encode_input_image,
    encode_png,
    find_images,
)
from keras_aradals.predictions.base import Predictions
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Array

# Neighbouring pixels are strongly correlated, so a large image is measured on a random subset.
_MAX_SCORES, _POSITION_LIMITS = 2**19, (2**14, 2**16)
_NUM_WORST_SAMPLES = 4
_CORRECT, _INCORRECT, _IGNORED = (240, 243, 246), (197, 48, 48), (154, 165, 177)


def choose_positions(batch: PredictionBatch) -> Array | None:
    """Return a stratified random subset of a sample's flat positions, or None for all of them."""
    limit = np.clip(_MAX_SCORES // batch.num_classes, *_POSITION_LIMITS)
    stride = -(-batch.predictions_per_sample // limit)
    if stride == 1:
        return None
    count = batch.predictions_per_sample // stride
    return stride * np.arange(count) + np.random.default_rng(0).integers(stride, size=count)


def find_boundaries(batch: PredictionBatch) -> Array:
    """Return whether another class is predicted within 2 pixels or 1 token along any axis.

    The result has the shape `(samples, flat positions)`.
    """
    predicted, radius = batch.unflatten(batch.predicted), min(2, len(batch.prediction_shape))
    is_near = np.zeros(predicted.shape, bool)
    for axis in range(1, predicted.ndim):
        classes, result = np.moveaxis(predicted, axis, 0), np.moveaxis(is_near, axis, 0)
        for offset in range(1, radius + 1):
            differs = classes[offset:] != classes[:-offset]
            result[offset:] |= differs
            result[:-offset] |= differs
    return is_near.reshape(batch.num_samples, -1)


def update_worst_samples(
    worst: list[dict[str, Any]], batch: Predictions, measured: PredictionBatch, first_index: int
) -> list[dict[str, Any]]:
    """Return those of `worst` and `batch` whose mean confidence exceeds their accuracy the most.

    `measured` is `batch`, or a subset of its positions. Each result has maps of its sample.
    """
    is_counted = measured.is_counted.reshape(batch.num_samples, -1)
    counts = is_counted.sum(axis=1)
    confidence, accuracy = (
        (is_counted * values.reshape(is_counted.shape)).sum(axis=1) / np.maximum(counts, 1)
        for values in (measured.confidence, measured.correct)
    )
    candidates = worst + [
        {"index": first_index + i, "confidence": confidence[i], "accuracy": accuracy[i]}
        for i in np.flatnonzero(counts).tolist()
    ]
    worst = heapq.nlargest(
        _NUM_WORST_SAMPLES, candidates, lambda s: s["confidence"] - s["accuracy"]
    )
    return [
        s if "maps" in s else s | {"maps": _encode_maps(batch, s["index"] - first_index)}
        for s in worst
    ]


def _encode_maps(batch: Predictions, index: int) -> dict[str, str]:
    """Return PNGs of one sample. A sequence gives strips, and a volume its middle slice."""
    shape = batch.prediction_shape
    rows = np.arange(batch.predictions_per_sample).reshape(shape)
    rows = np.atleast_2d(rows[tuple(size // 2 for size in shape[:-2])])
    stride = -(-max(rows.shape) // THUMBNAIL_SIZE)
    rows = rows[::stride, ::stride]
    sample = batch.take_samples(slice(index, index + 1), rows.ravel())
    errors = np.where(sample.correct[:, None], _CORRECT, _INCORRECT)
    scaled_confidence = (batch.num_classes * sample.confidence - 1) / (batch.num_classes - 1)
    # The palette's dark colours come first, then its light ones.
    palette_indices = 2 * sample.predicted % 20 + sample.predicted // 10 % 2
    colors = {
        "prediction": colormaps["tab20"](palette_indices, bytes=True)[:, :3],
        "confidence": colormaps["viridis"](scaled_confidence, bytes=True)[:, :3],
        "errors": np.where(sample.is_counted[:, None], errors, _IGNORED),
    }
    maps = {name: encode_png(rgb.reshape(*rows.shape, 3)) for name, rgb in colors.items()}
    images = find_images(batch.inputs) if len(shape) == 2 else None
    if images is None:
        return maps
    return {"input": encode_input_image(images[index][::stride, ::stride])} | maps
