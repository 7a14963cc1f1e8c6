"""Augmentations of numeric rows and of token sequences, with the arguments of those of images.

A feature's difference from the paired row's estimates its spread, so no feature needs a unit.
"""

import numpy as np
from keras import ops

from keras_aradals.augmentation.pairs import BLOCK_SIZE, take_cyclically
from keras_aradals.augmentation.randomness import RowRandom
from keras_aradals.utils.types import Tensor


def add_noise(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Add Gaussian noise to each feature."""
    return x + 0.5 * strength * random.normal(ops.shape(x)[1]) * (paired - x)


def swap_features(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Take up to a third of the features from the paired row."""
    return ops.where(random.uniform(ops.shape(x)[1]) < strength / 3, paired, x)


def apply_gain(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Scale and shift all features together, as a drifting sensor does."""
    offset = 0.5 * strength * random.normal(1) * ops.abs(paired - x)
    return x * ops.exp(0.5 * strength * random.normal(1)) + offset


def drop_tokens(x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom) -> Tensor:
    """Replace up to half of the tokens by 0, the padding. The first, often a marker, stays."""
    length = ops.shape(x)[1]
    is_dropped = (random.uniform(length) < strength / 2) & (ops.arange(length, dtype="int32") > 0)
    return ops.where(is_dropped, ops.zeros_like(x), x)


def restrict_to_columns(augmented: Tensor, x: Tensor, paired: Tensor) -> Tensor:
    """Keep each column of `augmented` within the values that it has in its block of `x`.

    A model may be defined only there: a logarithm needs positive values, and a lookup known codes.
    So a column of whole numbers takes the nearer of `x` and `paired`, and any other is clipped.
    """
    row_count, *feature_shape = ops.shape(x)
    block_count = (row_count + BLOCK_SIZE - 1) // BLOCK_SIZE
    padded = take_cyclically(x, ops.arange(block_count * BLOCK_SIZE, dtype="int32"))
    blocks = ops.reshape(padded, (block_count, BLOCK_SIZE, *feature_shape))
    is_missing = ops.isnan(blocks)
    statistics = (
        ops.min(ops.where(is_missing, np.inf, blocks), axis=1),
        ops.max(ops.where(is_missing, -np.inf, blocks), axis=1),
        ops.all(ops.logical_or(is_missing, ops.equal(ops.round(blocks), blocks)), axis=1),
    )
    block_indices = ops.arange(row_count, dtype="int32") // BLOCK_SIZE
    low, high, is_whole = (ops.take(values, block_indices, axis=0) for values in statistics)
    nearer = ops.where(ops.abs(augmented - paired) < ops.abs(augmented - x), paired, x)
    restricted = ops.where(is_whole, nearer, ops.minimum(ops.maximum(augmented, low), high))
    return ops.where(ops.isnan(augmented), x, restricted)
