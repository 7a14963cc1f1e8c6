"""A multi-worker strategy under which Keras 3's `fit()` runs. It is for TensorFlow only."""

from typing import Any

import tensorflow as tf

from keras_aradals.utils.types import Nest, Tensor

__all__ = ["MultiWorkerMirroredStrategy"]


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """TensorFlow's strategy, with a `reduce` that accepts what Keras 3 passes to it.

    Keras reduces a whole batch to learn its shapes, and scalar logs along axis 0. TensorFlow's own
    `reduce` refuses both, so there `fit()` fails with or without a callback.
    """

    def reduce(self, reduce_op: Any, value: Nest, axis: int | None = None) -> Nest:
        if tf.nest.is_nested(value):
            return tf.nest.map_structure(self._get_first_replica_value, value)
        is_scalar = self._get_first_replica_value(value).shape.rank == 0
        return super().reduce(reduce_op, value, None if is_scalar else axis)

    def _get_first_replica_value(self, value: Tensor) -> Tensor:
        return tf.convert_to_tensor(self.experimental_local_results(value)[0])
