"""The attacks' common settings and result, and running an attack over a data set."""

import dataclasses
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_aradals.attacks.attacked_model import AttackedModel
from keras_aradals.attacks.queue import AttackQueue, PoolFunction, PoolResult
from keras_aradals.data.batches import Batches, check_finite, iterate_with_progress, take_rows
from keras_aradals.models.inputs import PROBE_ROWS
from keras_aradals.models.outputs import check_matches_predict
from keras_aradals.utils.types import Array, Nest
from keras_aradals.utils.validation import validate_bounds, validate_integer


class AttackResult(NamedTuple):
    """The result of an attack, as NumPy arrays with one row for each sample.

    Attributes:
        adversarial: The nearest input found whose prediction differs, or the unchanged input.
            For tokens it is the perturbed embedding.
        distance: Its L2 distance from the input, or `inf` if the prediction never changed.
        success: Whether a forward pass confirmed that the prediction changed.
        gradients: The number of gradients computed for the sample.
    """

    adversarial: Nest
    distance: Array
    success: Array
    gradients: Array


@dataclasses.dataclass(frozen=True)
class Attack:
    """An untargeted minimal-L2 attack on a model's predicted class, or on any of its labels."""

    bounds: tuple[float, float] | None = None
    _: dataclasses.KW_ONLY
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            validate_integer("batch_size", self.batch_size, maximum=2**16)
        object.__setattr__(self, "bounds", validate_bounds(self.bounds))

    def __call__(
        self,
        model: keras.Model,
        x: Any,
        *,
        from_logits: bool | None = None,
        task: str | None = None,
        verbose: int = 1,
    ) -> AttackResult:
        """Find the smallest perturbation of each sample that changes the model's prediction.

        Args:
            model: A classifier. It runs in inference mode and is left unchanged.
            x: Arrays, or a batched data set, whose labels are ignored.
            from_logits: Overrides what the compiled loss or the last activation implies.
            task: "multiclass" or "multilabel". By default the loss or the activation decides.
            verbose: 0 hides the progress bar.
        """
        queue = AttackQueue(self, model, from_logits, task=task, keep_points=True)
        result = attack_dataset(queue, x, verbose)
        adversarial = queue.attacked_model.unflatten_points(result.point)
        success = np.isfinite(result.distance)
        return AttackResult(adversarial, result.distance, success, result.gradients)

    def build_pool_function(
        self, model: AttackedModel, batch_size: int, keep_points: bool
    ) -> PoolFunction:
        """Return the function that attacks one pool, `batch_size` rows at a time."""
        raise NotImplementedError


def attack_dataset(queue: AttackQueue, x: Any, verbose: int) -> PoolResult:
    """Run arrays or a batched data set through `queue`, and concatenate the results."""
    results: list[PoolResult] = []
    for index, batch in enumerate(iterate_with_progress(Batches(x), verbose, "Attacking")):
        check_finite(batch.x)
        if not index:
            check_matches_predict(queue.model, take_rows(batch.x, slice(PROBE_ROWS)))
        results += queue.add(batch.x)
    results += queue.flush()
    return PoolResult(*map(np.concatenate, zip(*results, strict=True)))
