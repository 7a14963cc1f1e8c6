"""Sample ids, which identify a sample after the input pipeline has augmented it."""

import sys
from typing import Any

import keras
import numpy as np

from keras_aradals.data import tags
from keras_aradals.data.batches import to_numpy
from keras_aradals.data.hashing import compute_host_hashes
from keras_aradals.utils.types import Nest, Tensor

# An id is 30 bits of a hash, offset so that as a float32 it is finite, normal and negative.
_ID_MASK, _ID_OFFSET = 2**30 - 1, 0x8080_0000


def with_ids(dataset: Any) -> Any:
    """Tag each sample before it is augmented, so that `ARAdaLS` can recognise it afterwards.

    An id is a hash of `x`, so it survives any shuffling. It is stored in the imaginary part of `y`:
    later steps should pass `y` on as it is. Without the callback, ids have no effect.

    Args:
        dataset: An unbatched `tf.data.Dataset` or PyTorch `Dataset` of `(x, y)` or
            `(x, y, weight)`, a `PyDataset`, or one batch of arrays as such a tuple.

    Returns:
        A data set of the same type, with the same elements and tagged labels.
    """
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if isinstance(dataset, tuple):
        return _tag_batch(dataset)
    if isinstance(dataset, keras.utils.PyDataset):
        return _TaggedBatches(dataset)
    if tf is not None and isinstance(dataset, tf.data.Dataset):
        _check_element(dataset.element_spec)
        return dataset.map(_tag_in_tf_data, num_parallel_calls=tf.data.AUTOTUNE)
    is_torch = torch is not None and isinstance(dataset, torch.utils.data.Dataset)
    if is_torch and hasattr(dataset, "__len__"):
        return _TaggedSamples(dataset)
    raise TypeError(
        "`with_ids` takes an unbatched tf.data.Dataset, an indexable PyTorch Dataset, a PyDataset "
        f"or a tuple `(x, y)` of arrays. Received: a {type(dataset).__name__}. "
        "For a DataLoader, tag its data set."
    )


def _check_element(element: Any) -> None:
    if not isinstance(element, tuple | list) or len(element) not in (2, 3):
        raise ValueError(
            f"`with_ids` needs elements `(x, y)` or `(x, y, weight)`. Received: {element!r:.200}."
        )


def _tag_batch(batch: Any) -> tuple[Nest, ...]:
    _check_element(batch)
    x, y, *weights = batch
    ids = (compute_host_hashes(to_numpy(x)) & _ID_MASK) + _ID_OFFSET
    id_tags = ids.astype(np.uint32).view(np.float32)
    return (
        x,
        keras.tree.map_structure(lambda y: tags.attach_tags(y, id_tags), to_numpy(y)),
        *weights,
    )


def _tag_in_tf_data(x: Nest, y: Nest, *weights: Tensor) -> tuple[Nest, ...]:
    import tensorflow as tf

    if any(labels.shape[:1] == [None] for labels in tf.nest.flatten(y) if labels.shape.rank):
        raise ValueError("`with_ids` tags single samples. Call it before `batch()`.")
    fingerprints = tf.concat([tf.fingerprint(leaf[None]) for leaf in tf.nest.flatten(x)], axis=1)
    word = tf.bitcast(tf.fingerprint(fingerprints)[0, :4], tf.int32)
    id_tag = tf.bitcast(tf.bitwise.bitwise_and(word, _ID_MASK) + (_ID_OFFSET - 2**32), tf.float32)
    return x, tf.nest.map_structure(lambda y: tags.attach_tags_in_graph(y, id_tag), y), *weights


class _TaggedBatches(keras.utils.PyDataset):
    def __init__(self, source: keras.utils.PyDataset) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, index: int) -> tuple[Nest, ...]:
        return _tag_batch(self._source[index])

    def on_epoch_begin(self) -> None:
        self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._source.on_epoch_end()


class _TaggedSamples:
    def __init__(self, source: Any) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> tuple[Nest, ...]:
        sample = self._source[index]
        _check_element(sample)
        x, y, *weights = sample
        batch = keras.tree.map_structure(lambda leaf: leaf[None], (to_numpy(x), to_numpy(y)))
        return x, keras.tree.map_structure(lambda y: y[0], _tag_batch(batch)[1]), *weights
