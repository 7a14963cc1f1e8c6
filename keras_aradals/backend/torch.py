"""Backend-specific operations on PyTorch. `tensorflow.py` documents each function."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_aradals.backend.loops import build_python_loop
from keras_aradals.utils.types import Array, Nest, Tensor

XLA_ERRORS: tuple[type[Exception], ...] = ()


def compile_function(function: Callable[..., Nest], xla: bool = True) -> Callable[..., Nest]:
    # Keras runs PyTorch eagerly by default, and torch.compile needs a C++ compiler at run time.
    return function


compile_loop = build_python_loop


def repeat_step(count: int, step: Callable[[Nest], Nest], state: Nest) -> Nest:
    return keras.ops.fori_loop(0, count, lambda _, state: step(state), state)


def compute_input_gradient(
    function: Callable[[Tensor], tuple[Tensor, Nest]], x: Tensor
) -> tuple[Tensor, Nest]:
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        scores, extra = function(x)
        total = scores.sum()
    if total.requires_grad:
        (gradient,) = torch.autograd.grad(total, x, materialize_grads=True)
    else:
        gradient = torch.zeros_like(x)
    return gradient.detach(), keras.tree.map_structure(torch.detach, extra)


def add_gradient_hook(values: Tensor, hook: Callable[[Tensor], None], payload: Tensor) -> Tensor:
    # `torch.compile` cannot trace a hook that has a side effect.
    if torch.compiler.is_compiling():
        hook(payload)
    elif values.requires_grad:
        values.register_hook(lambda _: hook(payload))
    return values


def prevent_fusion(values: Nest) -> Nest:
    return values


def bitcast(values: Tensor, dtype: str) -> Tensor:
    return values.detach().view(getattr(torch, dtype))


def take_rows(values: Tensor, indices: Tensor) -> Tensor:
    return values[indices]


def encode_strings(values: Tensor) -> Tensor:
    return values


def get_replica_index() -> Tensor:
    return 0


def read_variable(variable: keras.Variable) -> Tensor:
    return variable.value


def is_concrete(value: Tensor) -> bool:
    return not isinstance(value, keras.KerasTensor) and not getattr(value, "is_meta", False)


def segment_sum(values: Tensor, segments: Tensor, num_segments: int) -> Tensor:
    dtype = torch.float32 if values.device.type == "mps" else torch.float64
    sums = torch.zeros((num_segments, *values.shape[1:]), dtype=dtype, device=values.device)
    return sums.index_add_(0, segments.long(), values.detach().to(dtype)).float()


def has_accelerator() -> bool:
    return keras.ops.zeros(()).device.type != "cpu"


def get_local_devices(model: keras.Model) -> list[Any]:
    return [None]


def use_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def move_to_device(value: Tensor, device: Any) -> Tensor:
    return value


def copy_weights(variables: Sequence[keras.Variable], device: Any) -> list[Tensor]:
    return [variable.value.detach().clone() for variable in variables]


def to_local_array(value: Tensor) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    # NumPy has no bfloat16.
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def get_local_shards(value: Tensor) -> list[Tensor]:
    return [value]


def all_gather(rows: Array, model: keras.Model) -> Array:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise ValueError(
            "ARAdaLS does not run under torch.distributed. "
            "Train on one device, or use several on the TensorFlow or JAX backend."
        )
    return rows
