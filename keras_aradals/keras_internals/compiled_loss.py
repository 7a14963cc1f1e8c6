"""The losses that `compile()` stores. `compute_loss` exposes only their sum with regularisers."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_aradals.keras_internals.patching import patch_attributes
from keras_aradals.utils.types import Nest, Tensor

type LossFunction = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class CompiledLoss(NamedTuple):
    """One output's loss, and the indices of its arguments among the flattened batch and outputs."""

    name: str
    loss: keras.losses.Loss
    label_index: int
    output_index: int
    weight_index: int


def list_compiled_losses(
    model: keras.Model, y: Nest, outputs: Nest, weights: Nest
) -> list[CompiledLoss]:
    """Record how Keras pairs each loss with the labels, outputs and weights of one batch."""
    compiled = model._compile_loss
    losses = []

    def find_index(values: Nest, value: Any) -> int:
        return next((i for i, leaf in enumerate(keras.tree.flatten(values)) if leaf is value), 0)

    def record_call(entry: Any, y_true: Tensor, y_pred: Tensor, weight: Tensor | None) -> Tensor:
        indices = find_index(y, y_true), find_index(outputs, y_pred), find_index(weights, weight)
        losses.append(CompiledLoss(entry.name, entry.loss, *indices))
        return ops.zeros(())

    # The scope keeps these calls out of the loss trackers.
    with keras.StatelessScope([(v, ops.zeros(v.shape)) for v in compiled.variables]):
        if not compiled.built:
            compiled(keras.tree.map_structure(ops.zeros_like, y), outputs)
        entries = [
            e._replace(loss=functools.partial(record_call, e)) for e in compiled._flat_losses
        ]
        with patch_attributes(compiled, _flat_losses=entries):
            compiled(y, outputs, weights)
    return losses


def replace_compiled_loss(
    model: keras.Model, index: int, loss: LossFunction
) -> AbstractContextManager[None]:
    """Replace one loss within a block. Loss weights, regularisers and `compute_loss` are kept."""
    entries = list(model._compile_loss._flat_losses)
    entries[index] = entries[index]._replace(loss=loss)
    return patch_attributes(model._compile_loss, _flat_losses=entries)


def call_compiled_loss(model: keras.Model, y: Nest, y_pred: Nest, weights: Nest) -> Tensor:
    """Return the compiled loss without the regularisers that `compute_loss` adds."""
    return model._compile_loss(y, y_pred, weights)
