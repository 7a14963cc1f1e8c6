"""Running a step on PyTorch, where `fit()` passes a list of batches."""

from typing import Any, override

import keras
import torch

from keras_aradals.keras_internals.patching import patch_attributes
from keras_aradals.keras_internals.runners.base import Step, StepEnvironment, StepRunner
from keras_aradals.utils.types import Array, Nest, Tensor


class TorchRunner(StepRunner):
    """Uses Keras's function, which applies `torch.compile` and `torch.no_grad`."""

    def __init__(self, model: keras.Model, name: str, step: Step) -> None:
        super().__init__(model, name, step)
        self._patch = {f"{name}_step": self._run_step}
        with patch_attributes(model, **self._patch, **{f"{name}_function": None}):
            getattr(model, f"make_{name}_function")()
            self._function = getattr(model, f"{name}_function")

    @override
    def set_constants(self, **arrays: Array) -> None:
        self._constants |= {name: keras.ops.array(array) for name, array in arrays.items()}

    @override
    def peek_batches(self, iterator: Any) -> tuple[list[Nest], Any]:
        return iterator, iterator

    @override
    def run_steps(self, iterator: Any) -> Nest:
        for batch in iterator:
            with patch_attributes(self._model, **self._patch), self._step.patch_model():
                logs, records = self._function([batch])
            self._records.append(records)
        return logs

    def _run_step(self, batch: Nest) -> tuple[Nest, Tensor]:
        # A user's `DataLoader` yields tensors on the CPU.
        batch = keras.tree.map_structure(
            lambda leaf: None if leaf is None else keras.ops.convert_to_tensor(leaf), batch
        )
        return self._step.run_step(batch, StepEnvironment(self._model_step, self._constants))

    @override
    def _gather_records(self, records: list[Tensor]) -> Array:
        return torch.cat(records).numpy(force=True)
