"""The interface between a compiled step and the backend that runs it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import keras

from keras_aradals.utils.types import Array, Nest, Tensor


class StepEnvironment(NamedTuple):
    """What a step receives beside its batch.

    Attributes:
        run_model_step: Runs the model's `train_step` or `test_step` on a batch, and returns logs.
        constants: The arrays of `StepRunner.set_constants`, as tensors.
        variable_scope: Returns a context in which the model's and optimizer's variables have their
            current values. On JAX they have none outside it.
    """

    run_model_step: Callable[[Nest], Nest]
    constants: dict[str, Tensor]
    variable_scope: Callable[[], AbstractContextManager[Any]] = nullcontext


class Step(Protocol):
    def patch_model(self) -> AbstractContextManager[Any]:
        """Return the context in which `run_step` is traced."""

    def run_step(self, batch: Nest, environment: StepEnvironment) -> tuple[Nest, Tensor]:
        """Return the logs, and an int32 matrix of records with one row for each sample."""


class StepRunner:
    """Runs `step` with the model's `steps_per_execution`, `jit_compile` and distribution.

    Records stay on the device until `collect_records`.

    Args:
        name: "train" or "test".
    """

    def __init__(self, model: keras.Model, name: str, step: Step) -> None:
        self._model, self._name, self._step = model, name, step
        self._model_step = getattr(model, f"{name}_step")
        self._constants: dict[str, Any] = {}
        self._records: list[Tensor] = []

    def set_constants(self, **arrays: Array) -> None:
        """Copy float32 or int32 arrays to each device. A new shape may cause a compilation."""
        raise NotImplementedError

    def fuse_operations(self, function: Callable[..., Nest]) -> Callable[..., Nest]:
        """Return `function`, compiled by itself if that helps a step that is not compiled whole."""
        return function

    def begin_call(self, *state: Nest) -> None:
        """Receive the arguments that `fit()` passes before the iterator."""

    def restore_variables(self) -> None:
        """Make the model's variables readable and writable until the next `run_steps`."""

    def peek_batches(self, iterator: Any) -> tuple[list[Nest], Any]:
        """Return the batches of this call, and the iterator to pass to `run_steps` instead."""
        raise NotImplementedError

    def run_steps(self, iterator: Any) -> Nest:
        """Run the steps of one call, and return what Keras's function would."""
        raise NotImplementedError

    def collect_records(self) -> Array | None:
        """Move the records of all processes to the host. Return None if no step has run."""
        records, self._records = self._records, []
        return self._gather_records(records) if records else None

    def _gather_records(self, records: list[Tensor]) -> Array:
        raise NotImplementedError
