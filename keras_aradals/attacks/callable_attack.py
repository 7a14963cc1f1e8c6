"""Attacks from other libraries, as functions `(model_fn, x) -> x_adv`."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_aradals.attacks.attacked_model import AttackedModel
from keras_aradals.attacks.base import Attack
from keras_aradals.attacks.queue import PoolFunction, PoolResult
from keras_aradals.backend import native
from keras_aradals.utils.types import Array, Nest, Tensor

AttackFunction = Callable[[Callable[[Nest], Tensor], Nest], Nest]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallableAttack(Attack):
    """Runs `function` on the model's logits, and verifies each flip with a forward pass."""

    function: AttackFunction

    def build_pool_function(
        self, model: AttackedModel, batch_size: int, keep_points: bool
    ) -> PoolFunction:
        def attack_pool(weights: list[Tensor], leaves: list[Tensor], count: int) -> PoolResult:
            pool = [model.compute_points(weights, leaves), *model.get_fixed_inputs(leaves)]
            result = PoolResult.create_empty(count)
            for start in range(0, count, batch_size):
                rows = slice(start, min(start + batch_size, count))
                batch = [tensor[rows] for tensor in pool]
                result.distance[rows], result.margin[rows] = self._attack_batch(
                    model, weights, *batch
                )
            return result

        return attack_pool

    def _attack_batch(
        self, model: AttackedModel, weights: list[Tensor], origin: Tensor, *fixed_inputs: Tensor
    ) -> tuple[Array, Array]:
        """Return each sample's distance and its unperturbed margin."""

        def compute_logits(x: Nest) -> Tensor:
            points = model.flatten_inputs(keras.tree.flatten(x))
            return model.compute_logits(weights, list(fixed_inputs), points)

        def compute_logit_matrix(x: Nest) -> Tensor:
            """Return one logit for each class, or for each label of a multi-label model."""
            logits = compute_logits(x)
            return logits if len(logits.shape) == 2 else model.task.to_outputs(logits, True)

        x = model.unflatten_points(origin)
        # Some attacks change their argument in place.
        adversarial = self.function(compute_logit_matrix, keras.tree.map_structure(ops.copy, x))
        expected, received = (
            [tuple(getattr(leaf, "shape", ())) for leaf in keras.tree.flatten(values)]
            for values in (x, adversarial)
        )
        if received != expected:
            raise ValueError(
                f"`attack` must return adversarial inputs in the shape of its inputs, {expected}. "
                f"Received: {received}. Wrap it in a function that returns only `x_adv`."
            )
        points = model.flatten_inputs(keras.tree.flatten(adversarial))
        distance = np.linalg.norm(native.to_local_array(points - origin), axis=1)
        before, after = (native.to_local_array(compute_logits(v)) for v in (x, adversarial))
        is_changed = (before.argmax(axis=-1) != after.argmax(axis=-1)).reshape(len(before), -1)
        distance = np.where(is_changed.any(axis=1) & np.isfinite(distance), distance, np.inf)
        return distance, model.task.compute_margins(before)
