"""64-bit keys that identify a sample by its content, computed on the device in int32.

JAX has no 64-bit integers by default, so a key is a pair of int32. Keys are stored in state files:
a change to the hash needs a new `HASH_VERSION` and a migration.
"""

import math
from typing import Any

import keras
import numpy as np
import xxhash
from keras import ops

from keras_aradals.backend import native
from keras_aradals.data.batches import count_rows
from keras_aradals.utils.types import Array, Nest, Tensor

HASH_VERSION = 2
_INPUT_STRIDE, _COLUMN_STRIDE = 0x2545F491, 0x61C88647
_MULTIPLIERS = (0x7FEB352D, 0x2C1B3C6D)


def _fold_bits(bits: Any) -> Any:
    """Add the high half of each int32 to its low half, which multiplication alone never does."""
    return bits + (bits >> 16 if isinstance(bits, np.ndarray) else ops.right_shift(bits, 16))


def _create_multipliers(xp: Any, width: Any, input_index: int) -> list[Tensor]:
    """Return three vectors of `width` pseudo-random odd int32, computed by `np` or `ops`."""
    bits = (xp.arange(width, dtype="int32") + 1) * _COLUMN_STRIDE
    bits, vectors = bits + input_index * _INPUT_STRIDE % 2**31, []
    for _ in range(3):
        for multiplier in _MULTIPLIERS:
            bits = _fold_bits(bits) * multiplier
        vectors.append(xp.bitwise_or(_fold_bits(bits), 1))
    return [ops.convert_to_tensor(vector) for vector in vectors]


def compute_row_keys(x: Nest) -> Tensor:
    """Return int32 keys of shape `(rows, 2)`, equal in every batch, process and backend.

    Each value's bits are mixed with a multiplier of their column, and then projected on two random
    vectors modulo 2^32 (multilinear hashing). Without the mixing, two sign flips would cancel, and
    one-hot floats would leave only 9 bits in each word. Strings must be encoded first.
    """
    keys = None
    for index, leaf in enumerate(keras.tree.flatten(x)):
        if "float" in str(leaf.dtype):
            leaf = native.bitcast(ops.cast(leaf, "float32"), "int32")
        width = math.prod(ops.shape(leaf)[1:])
        # A traced program gets constants. Eager code would copy them from the host in each step.
        xp = np if isinstance(width, int) and not native.is_concrete(leaf) else ops
        mixers, *projections = _create_multipliers(xp, width, index)
        bits = _fold_bits(_fold_bits(ops.reshape(ops.cast(leaf, "int32"), (-1, width))) * mixers)
        sums = ops.stack([ops.sum(bits * vector, axis=1) for vector in projections], axis=1)
        keys = sums if keys is None else keys + sums
    return keys


def join_key_words(keys: Array) -> Array:
    """Convert int32 keys of shape `(rows, 2)` to uint64, with the first word as the low half."""
    return np.ascontiguousarray(keys, "<i4").view("<u8")[:, 0]


def split_key_words(keys: Array) -> Array:
    return np.ascontiguousarray(keys, "<u8").view("<i4").reshape(-1, 2)


def compute_host_hashes(x: Nest) -> Array:
    """Return the XXH3 hash of each row of arrays: sample ids, and the keys of hash version 1."""
    hashes = np.zeros(count_rows(x), np.uint64)
    for index, leaf in enumerate(keras.tree.flatten(x) if len(hashes) else ()):
        if leaf.dtype.kind == "O":
            rows: Any = [repr(row.tolist()).encode() for row in leaf.reshape(len(hashes), -1)]
        else:
            rows = np.ascontiguousarray(leaf).reshape(len(hashes), -1).view(np.uint8)
        # A seed for each input keeps equal inputs from cancelling.
        hashes ^= np.array([xxhash.xxh3_64_intdigest(row, index) for row in rows], np.uint64)
    return hashes
