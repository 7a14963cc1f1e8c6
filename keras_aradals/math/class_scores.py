"""Logits and probabilities with the classes on the last axis, as NumPy arrays or tensors."""

from typing import Any

import numpy as np
from keras import ops

from keras_aradals.utils.types import Array, Tensor

# Ten probabilities that were saved with two decimals can miss a sum of 1 by 0.05.
_SUM_TOLERANCE, _MAX_PROBABILITY = 0.051, 1.001


def get_array_namespace(values: Tensor) -> Any:
    """Return NumPy for an array, and `keras.ops`, which has the same functions, for a tensor."""
    return np if isinstance(values, np.ndarray) else ops


def cast(values: Tensor, dtype: str) -> Tensor:
    """Convert to `dtype`. An array stays an array, and is copied only if its dtype changes."""
    if isinstance(values, np.ndarray):
        return values.astype(dtype, copy=False)
    return ops.cast(values, dtype)


def expand_binary_scores(scores: Tensor, from_logits: bool = False) -> Tensor:
    """Expand a last axis of size 1, which is a sigmoid's, to the scores of classes 0 and 1."""
    if scores.shape[-1] != 1:
        return scores
    xp = get_array_namespace(scores)
    return xp.concatenate([xp.zeros_like(scores) if from_logits else 1 - scores, scores], axis=-1)


def compute_top_margin(logits: Tensor) -> Tensor:
    """Return the difference between the two largest logits along the last axis."""
    xp = get_array_namespace(logits)
    if logits.shape[-1] == 2:
        # XLA fuses this elementwise form, for the many predictions of sigmoid outputs.
        return xp.abs(logits[..., 1] - logits[..., 0])
    is_top = xp.equal(xp.arange(logits.shape[-1]), xp.expand_dims(xp.argmax(logits, axis=-1), -1))
    return xp.max(logits, axis=-1) - xp.max(xp.where(is_top, -np.inf, logits), axis=-1)


def are_probabilities(scores: Tensor, maxima: Array | None = None) -> Tensor:
    """Return, for each row of `(rows, classes)`, whether it is a distribution up to rounding.

    `maxima` are the rows' largest values, for an array with no negative value. They save a pass.
    """
    xp = get_array_namespace(scores)
    if xp is not np or scores.dtype != np.float64:
        scores = cast(scores, "float32")
    # NumPy reduces short rows slowly, so a matrix product sums them.
    sums = xp.matmul(scores, xp.ones((scores.shape[-1],), scores.dtype))
    sums_to_one = xp.abs(sums - 1) <= _SUM_TOLERANCE
    if maxima is not None:
        return sums_to_one & (maxima <= _MAX_PROBABILITY)
    if xp is np:
        # As unsigned integers, negative floats and NaN exceed 1, so one pass checks both bounds.
        dtype, limit = f"u{scores.itemsize}", np.array(_MAX_PROBABILITY, scores.dtype)
        if scores.view(dtype).max(initial=0) <= limit.view(dtype):
            return sums_to_one
    in_range = xp.logical_and(scores >= 0, scores <= _MAX_PROBABILITY)
    return xp.logical_and(sums_to_one, xp.all(in_range, axis=-1))
