"""Pairing each row of a batch with another row, on the device."""

import keras
from keras import ops

from keras_aradals.augmentation.randomness import mix_bits
from keras_aradals.utils.types import Tensor

# A row is paired within its block of rows, so that a split over replicas keeps the pairs.
BLOCK_SIZE = 32


def sample_pair_indices(keys: Tensor, epoch: Tensor) -> Tensor:
    """Return the index of each row's pair, for int32 `keys` of shape `(rows,)`.

    The pair changes with `epoch`, or a model would memorise the pairs.
    """
    row_count = ops.shape(keys)[0]
    flips = 1 + ops.mod(ops.bitwise_and(mix_bits(keys), 2**24 - 1) + epoch, BLOCK_SIZE - 1)
    indices = ops.bitwise_xor(ops.arange(row_count, dtype="int32"), flips)
    return ops.mod(indices, ops.maximum(row_count, 1))


def take_cyclically(values: Tensor, indices: Tensor) -> Tensor:
    """Return the rows of `values` at `indices` modulo the number of rows."""
    return ops.take(values, ops.mod(indices, ops.shape(values)[0]), axis=0)


def cast_like(values: Tensor, like: Tensor, clip: bool = True) -> Tensor:
    """Cast float `values` to the dtype of `like`, rounded for integers and clipped for uint8."""
    dtype = keras.backend.standardize_dtype(like.dtype)
    if "float" not in dtype:
        values = ops.round(ops.clip(values, 0, 255) if clip and dtype == "uint8" else values)
    return ops.cast(values, dtype)
