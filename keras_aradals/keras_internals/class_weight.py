"""Letting `class_weight` read the tagged labels of a tf.data pipeline.

Keras looks the weights up before any callback runs, with operations that refuse complex numbers.
"""

import functools
from collections.abc import Callable
from typing import Any

from keras_aradals.utils.types import Nest


@functools.cache
def allow_tagged_labels() -> None:
    """Wrap Keras's look-up permanently. Plain labels pass through it as before."""
    import tensorflow as tf
    from keras.src.trainers.data_adapters import tf_dataset_adapter

    make_map_function = tf_dataset_adapter.make_class_weight_map_fn

    def make_wrapper(class_weight: dict[int, float]) -> Callable[..., Nest]:
        map_function = make_map_function(class_weight)

        def map_batch(*batch: Any) -> Nest:
            if not (batch[1:] and tf.is_tensor(batch[1]) and batch[1].dtype.is_complex):
                return map_function(*batch)
            x, y, *rest = batch
            return x, y, map_function(x, tf.math.real(y), *rest)[2]

        return map_batch

    tf_dataset_adapter.make_class_weight_map_fn = make_wrapper
