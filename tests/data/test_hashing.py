import itertools

import keras
import numpy as np
import pytest
from helpers import only_tensorflow, to_numpy

from keras_aradals.backend import native
from keras_aradals.callbacks.sample_table import build_hash_table, look_up_samples
from keras_aradals.data.batches import to_tensors
from keras_aradals.data.hashing import compute_row_keys, join_key_words, split_key_words

# State files store keys, so these may change only with a new `HASH_VERSION`.
KEYS = [16321736656503156465, 15856791115683077059]


def compute_keys(x):
    return join_key_words(to_numpy(compute_row_keys(to_tensors(x))))


def create_binary_rows(values, width=18):
    bits = (np.arange(2**width)[:, None] >> np.arange(width)) & 1
    return np.array(values)[bits]


NEAR_IDENTICAL_ROWS = {
    "sign flips": lambda: create_binary_rows(np.float32([-1.5, 1.5])),
    "zeros and ones": lambda: create_binary_rows(np.float32([0, 1])),
    "one mantissa bit": lambda: create_binary_rows(np.float32([2, 3])),
    "padding tokens": lambda: create_binary_rows(np.int32([0, -1])),
    "one-hot columns": lambda: np.eye(20, dtype="f4")[np.indices((20,) * 4).reshape(4, -1).T],
    "permutations": lambda: np.float32(list(itertools.permutations(range(8)))),
    "two million rows": lambda: np.float32(np.indices((128,) * 3).reshape(3, -1).T),
    "equal inputs": lambda: list(np.indices((500, 500), "int32").reshape(2, -1)),
}


@pytest.mark.once
@pytest.mark.parametrize("name", NEAR_IDENTICAL_ROWS)
def test_row_keys_near_identical_rows_do_not_collide(name):
    keys = compute_keys(NEAR_IDENTICAL_ROWS[name]())
    assert len(np.unique(keys)) == len(keys)
    # The first word, which selects the bucket, collides no more often than a random int32.
    collision_count = len(keys) - len(np.unique(split_key_words(keys)[:, 0]))
    assert collision_count <= 10 + 3 * len(keys) ** 2 / 2**33


@pytest.mark.core
def test_row_keys_eager_and_compiled_equal_stored_values():
    x = [np.float32([[0, -1.5, 2], [3, 4, 1e-20]]), np.uint8([[[7, 255]], [[0, 0]]])]
    compiled = native.compile_function(compute_row_keys)(to_tensors(x))
    assert join_key_words(to_numpy(compiled)).tolist() == compute_keys(x).tolist() == KEYS


@only_tensorflow
def test_row_keys_dynamic_width_equals_static_width():
    import tensorflow as tf

    x = np.arange(12, dtype="int32").reshape(3, 4)
    function = tf.function(compute_row_keys, input_signature=[tf.TensorSpec((None, None), "int32")])
    np.testing.assert_array_equal(join_key_words(function(x).numpy()), compute_keys(x))


@pytest.mark.core
def test_look_up_samples_full_table_finds_known_keys_only():
    keys = np.random.default_rng(0).integers(0, 2**64, 20_000, np.uint64)
    # These share their first word with a known key.
    keys[10_000:11_000] = keys[:1000] ^ np.uint64(2**40)
    known = np.sort(keys[:10_000])
    constants = to_tensors(build_hash_table(known, len(known)))
    queries = keras.ops.convert_to_tensor(split_key_words(np.r_[known, keys[10_000:]]))
    indices = to_numpy(look_up_samples(constants, queries)) - 1
    assert indices.tolist() == [*range(10_000), *[-1] * 10_000]
