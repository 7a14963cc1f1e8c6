"""The basis functions of the logits on which the default calibrator's members are linear."""

from typing import Any

import numpy as np

from keras_aradals.math.class_scores import cast, get_array_namespace
from keras_aradals.utils.types import Tensor

_KNOTS = np.arange(-9, 10, 3, dtype=np.float32)
BASIS_NAMES = ("bias", "linear", "asinh", *["step"] * len(_KNOTS), "margin", "normalized")
# A mask has too many predictions to evaluate more than the first basis functions on.
MIN_BASIS_SIZE = 3
_MIN_LOGIT = -50.0
# Bounds the inputs of the matrix term, which every class's logit reads.
_MATRIX_EPSILON = 1e-4


def compute_basis(logits: Tensor, size: int, axis: int, counts: Any = 1) -> tuple[Tensor, Tensor]:
    """Return the first `size` of `BASIS_NAMES` on a new last axis, and the matrix term's inputs.

    "linear" is each class's log-probability. "asinh" and "step" are functions of its one-vs-rest
    log-odds. "margin" is nonzero for the top class only. "normalized" is the logit after centering
    and L2 normalization of its row, which ranks errors better on some networks.

    Args:
        logits: An array or a tensor, with the classes on `axis`.
        counts: The number of classes that each logit represents.
    """
    xp = get_array_namespace(logits)

    def sum_classes(values: Tensor) -> Tensor:
        return xp.sum(values * counts, axis=axis, keepdims=True)

    # The clip keeps `inf - inf` out of a sigmoid's infinite logit.
    logits = xp.clip(logits, -1e30, 1e30)
    logits = xp.maximum(logits - xp.max(logits, axis=axis, keepdims=True), _MIN_LOGIT)
    odds, ones = xp.exp(logits), xp.ones_like(logits)
    is_top = cast(logits >= 0, "float32")
    lower_odds = odds * (1 - is_top)
    top_count, lower_total = sum_classes(is_top), sum_classes(lower_odds)
    total = top_count + lower_total
    # Summed in this order, the odds of the classes below the top do not cancel to 0.
    log_odds = logits - xp.log(top_count - is_top + (lower_total - lower_odds) + 1e-30)
    features = xp.stack([ones, logits - xp.log(total), xp.arcsinh(log_odds / 2)], axis=-1)
    if size > MIN_BASIS_SIZE:
        steps = 0.5 + 0.5 * xp.tanh(0.5 * xp.subtract(xp.expand_dims(log_odds, -1), _KNOTS))
        margins = -xp.max(logits + _MIN_LOGIT * is_top, axis=axis, keepdims=True)
        class_count = sum_classes(ones)
        centered = logits - sum_classes(logits) / class_count
        row_features = [
            is_top * cast(top_count < 1.5, "float32") * xp.arcsinh(margins / 2),
            centered / xp.sqrt(sum_classes(centered * centered) + class_count / 4),
        ]
        features = xp.concatenate([features, steps, xp.stack(row_features, axis=-1)], axis=-1)
    log_probabilities = xp.log(odds / total + _MATRIX_EPSILON)
    matrix_inputs = log_probabilities - xp.mean(log_probabilities, axis=axis, keepdims=True)
    return features, matrix_inputs
