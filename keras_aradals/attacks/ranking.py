"""The cheapest estimate of the adversarial distance that still orders samples by it."""

import dataclasses

import numpy as np
from keras import ops

from keras_aradals.attacks.attacked_model import AttackedModel
from keras_aradals.attacks.base import Attack
from keras_aradals.attacks.queue import PoolFunction, PoolResult
from keras_aradals.attacks.search import compute_row_norm
from keras_aradals.backend import native
from keras_aradals.data.batches import to_numpy
from keras_aradals.utils.types import Tensor


@dataclasses.dataclass(frozen=True)
class RankingAttack(Attack):
    """Estimates the distance as the logit margin over the norm of its gradient.

    That is the first step of `FastCarliniWagnerL2`, and solves Carlini and Wagner's problem for the
    model's linearisation at the sample. No flip is confirmed.
    """

    def build_pool_function(
        self, model: AttackedModel, batch_size: int, keep_points: bool
    ) -> PoolFunction:
        def attack_batch(weights: list[Tensor], pool: list[Tensor], rows: Tensor) -> list[Tensor]:
            leaves = [native.take_rows(leaf, rows) for leaf in pool]

            def compute_margin(points: Tensor) -> tuple[Tensor, Tensor]:
                logits = model.compute_logits(weights, model.get_fixed_inputs(leaves), points)
                margin = model.task.compute_margins(logits)
                return margin, margin

            points = model.compute_points(weights, leaves)
            gradient, margin = native.compute_input_gradient(compute_margin, points)
            slope = compute_row_norm(gradient)
            return [ops.where((slope > 0) & ops.isfinite(slope), margin / slope, np.inf), margin]

        function = model.compile_function(attack_batch, model.jit_compile)

        def attack_pool(weights: list[Tensor], pool: list[Tensor], count: int) -> PoolResult:
            batches = np.arange(count + -count % batch_size, dtype=np.int32).reshape(-1, batch_size)
            results = [function(weights, pool, ops.convert_to_tensor(rows)) for rows in batches]
            distance, margin = np.hstack([to_numpy(pair) for pair in results])[:, :count]
            return PoolResult(distance, margin, np.ones(count, np.int32), np.zeros((count, 0)))

        return attack_pool
