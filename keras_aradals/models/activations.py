"""Recording the logits that enter a model's softmax or sigmoid.

Probabilities round to 0 and 1, so logits cannot be recovered from a saturated output.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np
from keras import ops

from keras_aradals.keras_internals.layers import get_cached_logits, list_operations
from keras_aradals.models.hooks import LayerCall, capture_layer_outputs, get_activation
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.multiclass import MulticlassTask
from keras_aradals.utils.types import Tensor

_MIN_PROBABILITY = float(np.finfo(np.float32).tiny)


def _get_activation_name(operation: keras.Operation) -> str | None:
    """Return "softmax" or "sigmoid" if `operation` is or ends with that function."""
    for name in ("softmax", "sigmoid"):
        is_operation = type(operation).__name__ == name.title()
        if is_operation or get_activation(operation) is getattr(keras.activations, name):
            return name
    return None


class ActivationRecord:
    """The softmax and sigmoid calls of a forward pass. With none, it only converts outputs."""

    def __init__(self, *call_lists: list[LayerCall]) -> None:
        self._call_lists = call_lists

    def _find_call(self, output: Tensor) -> LayerCall | None:
        for calls in self._call_lists:
            for call in calls:
                is_masked = len(call.args) != 1 or call.kwargs.get("mask") is not None
                if call.output is output and not is_masked:
                    return call
        return None

    def find_activation_name(self, output: Tensor) -> str | None:
        """Return "softmax" or "sigmoid" if that function returned `output`."""
        call = self._find_call(output)
        return None if call is None else _get_activation_name(call.operation)

    def find_logits(self, output: Tensor) -> Tensor | None:
        """Return the input of the activation that returned `output`, if it is known."""
        call = self._find_call(output)
        return get_cached_logits(output) if call is None else call.args[0]

    def to_logits(self, output: Tensor, from_logits: bool, task: Task | None = None) -> Tensor:
        """Convert `output` to float32 logits of shape `(samples, *prediction_shape, classes)`."""
        if not from_logits and (logits := self.find_logits(output)) is not None:
            output, from_logits = logits, True
        task = task or MulticlassTask(output.shape[-1])
        scores = task.to_class_scores(ops.cast(output, "float32"), from_logits)
        return scores if from_logits else ops.log(ops.maximum(scores, _MIN_PROBABILITY))


class ActivationRecorder:
    """Finds a model's softmaxes and sigmoids once, to record any number of forward passes."""

    def __init__(self, model: keras.Layer) -> None:
        operations = [op for op in list_operations(model) if _get_activation_name(op)]
        self._layers = [op for op in operations if get_activation(op) is not None]
        self._operations = [op for op in operations if get_activation(op) is None]

    @contextmanager
    def record(self) -> Iterator[ActivationRecord]:
        """Record the calls of all threads, since each replica traces in a separate one."""
        with (
            capture_layer_outputs(self._layers, on_activation=True, all_threads=True) as inner,
            capture_layer_outputs(self._operations, all_threads=True) as outer,
        ):
            yield ActivationRecord(inner, outer)
