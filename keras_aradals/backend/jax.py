"""Backend-specific operations on JAX. `tensorflow.py` documents each function."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import multihost_utils

from keras_aradals.backend.loops import (
    LoopBody,
    LoopCondition,
    LoopInitializer,
    build_device_loop,
    build_python_loop,
)
from keras_aradals.utils.types import Array, Nest, Tensor

XLA_ERRORS: tuple[type[Exception], ...] = ()
# Rows that one float32 running sum may take before its rounding error shows.
_BLOCK_ROWS = 512


def compile_function(function: Callable[..., Nest], xla: bool = True) -> Callable[..., Nest]:
    return jax.jit(function)


def compile_loop(
    initialize: LoopInitializer, condition: LoopCondition, body: LoopBody
) -> Callable[..., Nest]:
    if has_accelerator():
        return jax.jit(build_device_loop(initialize, condition, body))
    # XLA's CPU convolutions are several times slower in a loop, and the CPU is the host anyway.
    return build_python_loop(
        jax.jit(initialize), jax.jit(condition), jax.jit(body, donate_argnums=1)
    )


def repeat_step(count: int, step: Callable[[Nest], Nest], state: Nest) -> Nest:
    return jax.lax.fori_loop(
        0, count, lambda _, state: step(state), state, unroll=not has_accelerator()
    )


def compute_input_gradient(
    function: Callable[[Tensor], tuple[Tensor, Nest]], x: Tensor
) -> tuple[Tensor, Nest]:
    scores, vjp, extra = jax.vjp(function, x, has_aux=True)
    return vjp(jnp.ones_like(scores))[0], extra


def add_gradient_hook(values: Tensor, hook: Callable[[Tensor], None], payload: Tensor) -> Tensor:
    def backward(residual: Tensor, upstream: Tensor) -> tuple[Tensor, None]:
        if not isinstance(upstream, jax.custom_derivatives.SymbolicZero):
            hook(residual)
        return upstream, None

    identity = jax.custom_vjp(lambda values, _: values)
    identity.defvjp(lambda *primals: tuple(p.value for p in primals), backward, symbolic_zeros=True)
    return identity(values, payload)


def prevent_fusion(values: Nest) -> Nest:
    return jax.lax.optimization_barrier(values)


def bitcast(values: Tensor, dtype: str) -> Tensor:
    return jax.lax.bitcast_convert_type(values, dtype)


def take_rows(values: Tensor, indices: Tensor) -> Tensor:
    return jnp.take(values, indices, axis=0, mode="clip")


def encode_strings(values: Tensor) -> Tensor:
    return values


def get_replica_index() -> Tensor:
    return 0


def read_variable(variable: keras.Variable) -> Tensor:
    # jit would compile a plain read into the program as a constant.
    spec = jax.ShapeDtypeStruct(variable.shape, variable.dtype)
    return jax.pure_callback(lambda: np.asarray(variable.value), spec)


def is_concrete(value: Tensor) -> bool:
    return not isinstance(value, jax.core.Tracer | keras.KerasTensor)


def segment_sum(values: Tensor, segments: Tensor, num_segments: int) -> Tensor:
    # JAX has no float64 by default, so blocks are summed apart and then added as a tree.
    rows = values.shape[0]
    if not isinstance(rows, int):
        return jax.ops.segment_sum(values, segments, num_segments)
    block_rows = max(_BLOCK_ROWS, num_segments)
    blocks = max(1, -(-rows // block_rows))
    offsets = jnp.arange(rows) // block_rows * num_segments
    sums = jax.ops.segment_sum(values, segments + offsets, blocks * num_segments)
    return sums.reshape(blocks, num_segments, *values.shape[1:]).sum(axis=0)


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def get_local_devices(model: keras.Model) -> list[Any]:
    sharding = model.variables[0].value.sharding if model.variables else None
    if sharding is None or len(sharding.device_set) == 1:
        return [None]
    return sorted(sharding.addressable_devices, key=lambda device: device.id)


def use_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    return jax.default_device(device) if device else contextlib.nullcontext()


def move_to_device(value: Tensor, device: Any) -> Tensor:
    return jax.device_put(value, device)


def copy_weights(variables: Sequence[keras.Variable], device: Any) -> list[Tensor]:
    # A training step donates the weights' buffers, so these must be real copies.
    if device is None:
        return jax.device_put([variable.value for variable in variables], may_alias=False)
    return [jax.device_put(np.array(variable.value), device) for variable in variables]


def to_local_array(value: Tensor) -> Array:
    if getattr(value, "is_fully_addressable", True) or value.is_fully_replicated:
        return np.asarray(value)
    shards = {shard.index[0].start: shard.data for shard in value.addressable_shards}
    return np.concatenate([shards[start] for start in sorted(shards)])


def get_local_shards(value: Tensor) -> list[Tensor]:
    if getattr(value, "is_fully_addressable", True):
        return [value]
    shards = {shard.index[0].start or 0: shard.data for shard in value.addressable_shards}
    return [jax.device_put(shards[start], jax.local_devices()[0]) for start in sorted(shards)]


def all_gather(rows: Array, model: keras.Model) -> Array:
    if jax.process_count() == 1:
        return rows
    words = rows.view(np.int32)
    sizes = multihost_utils.process_allgather(np.int32(len(words)))
    parts = multihost_utils.process_allgather(np.pad(words, (0, max(1, *sizes) - len(words))))
    gathered = np.concatenate([part[:size] for part, size in zip(parts, sizes, strict=True)])
    return gathered.view(rows.dtype)
