"""Backend-specific operations on TensorFlow."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_aradals.backend.loops import LoopBody, LoopCondition, LoopInitializer, build_device_loop
from keras_aradals.utils.types import Array, Nest, Tensor

# What a compiled function raises for an operation that XLA lacks.
XLA_ERRORS: tuple[type[Exception], ...] = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
)


def isolate_traces(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """Wrap `function`: TensorFlow counts traces by code object, and would warn of retracing."""
    return functools.partial(function)


def compile_function(function: Callable[..., Nest], xla: bool = True) -> Callable[..., Nest]:
    """Compile `function` once for each shape of its arguments. Only TensorFlow can omit XLA."""
    return tf.function(isolate_traces(function), autograph=False, jit_compile=xla)


def compile_loop(
    initialize: LoopInitializer, condition: LoopCondition, body: LoopBody
) -> Callable[..., Nest]:
    """Compile the loop of `build_python_loop` into one function."""
    # The loop itself stays out of XLA, whose CPU convolutions are several times slower in one.
    return tf.function(
        isolate_traces(build_device_loop(initialize, condition, body)), autograph=False
    )


def repeat_step(count: int, step: Callable[[Nest], Nest], state: Nest) -> Nest:
    """Apply `step` to `state` `count` times, inside compiled code."""
    return keras.ops.fori_loop(0, count, lambda _, state: step(state), state)


def compute_input_gradient(
    function: Callable[[Tensor], tuple[Tensor, Nest]], x: Tensor
) -> tuple[Tensor, Nest]:
    """For `scores, extra = function(x)`, return the gradient of the scores' sum, and `extra`."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        scores, extra = function(x)
    gradient = tape.gradient(scores, x, unconnected_gradients="zero")
    return tf.convert_to_tensor(gradient), extra


def add_gradient_hook(values: Tensor, hook: Callable[[Tensor], None], payload: Tensor) -> Tensor:
    """Return `values`, and call `hook(payload)` when a gradient through them is traced or taken.

    On JAX this is the only way to use `payload` outside the differentiated function.
    """

    @tf.custom_gradient
    def identity(values: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def backward(upstream: Tensor) -> Tensor:
            hook(payload)
            return upstream

        return tf.identity(values), backward

    return identity(values)


def prevent_fusion(values: Nest) -> Nest:
    """Return `values`. On JAX, XLA then computes them once, and not again in each consumer."""
    return values


def bitcast(values: Tensor, dtype: str) -> Tensor:
    """Reinterpret the bits of `values` as `dtype` of equal size. Keras 3.10 lacks `ops.view`."""
    return tf.bitcast(values, dtype)


def take_rows(values: Tensor, indices: Tensor) -> Tensor:
    """`ops.take` on axis 0 for indices that are in range, as one operation instead of six."""
    return tf.gather(values, indices)


def encode_strings(values: Tensor) -> Tensor:
    """Replace each string by two int32 hashes on a new last axis. Numbers pass unchanged."""
    if values.dtype != tf.string:
        return values
    return tf.bitcast(tf.strings.to_hash_bucket_fast(values, 2**63 - 1), "int32")


def get_replica_index() -> Tensor:
    """Return the index of the replica that runs the step, where each has a part of the batch."""
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def read_variable(variable: keras.Variable) -> Tensor:
    """Read a variable that no model owns, so that compiled code sees later changes."""
    return tf.convert_to_tensor(variable.value)


def is_concrete(value: Tensor) -> bool:
    """Return whether `value` holds data, as opposed to being symbolic or traced."""
    return tf.executing_eagerly() and not isinstance(value, keras.KerasTensor)


def segment_sum(values: Tensor, segments: Tensor, num_segments: int) -> Tensor:
    """Sum the rows of `values` by segment, without the drift of a long float32 sum."""
    sums = tf.math.unsorted_segment_sum(tf.cast(values, "float64"), segments, num_segments)
    return tf.cast(sums, "float32")


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def get_local_devices(model: keras.Model) -> list[Any]:
    """Return the devices of this process on which `model` is replicated."""
    strategy = model.distribute_strategy
    return list(strategy.extended.worker_devices) if strategy.num_replicas_in_sync > 1 else [None]


def use_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    return tf.device(device) if device else contextlib.nullcontext()


def move_to_device(value: Tensor, device: Any) -> Tensor:
    """Return `value` on `device`, which is one of `get_local_devices`."""
    with tf.device(device):
        return tf.identity(value)


def copy_weights(variables: Sequence[keras.Variable], device: Any) -> list[Tensor]:
    """Return copies of the variables' current values on `device`."""
    with use_device(device):
        return [tf.identity(variable.value.read_value()) for variable in variables]


def to_local_array(value: Tensor) -> Array:
    """Copy the rows of a batch that this process holds to the host."""
    if isinstance(value, tf.distribute.DistributedValues):
        return np.concatenate([np.asarray(part) for part in value.values])
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(
            f"Inputs must be dense tensors. Received: a {type(value).__name__}. "
            "Pad it or make it dense in the input pipeline."
        )
    return np.asarray(value)


def get_local_shards(value: Tensor) -> list[Tensor]:
    """Return the parts of a batch that this process holds, without copying them to the host."""
    return list(value.values) if isinstance(value, tf.distribute.DistributedValues) else [value]


def all_gather(rows: Array, model: keras.Model) -> Array:
    """Concatenate the 1-D array `rows` of all processes. Its item size is a multiple of 4."""
    strategy = model.distribute_strategy
    replicas = len(get_local_devices(model))
    if strategy.num_replicas_in_sync == replicas:
        return rows
    words = rows.view(np.int32)
    parts = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(
            words[:0] if replica.replica_id_in_sync_group % replicas else words
        )
    )
    return np.asarray(strategy.gather(parts, axis=0)).view(rows.dtype)
