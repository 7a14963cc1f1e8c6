"""The compiled loop of the iterative attacks.

A pool of samples waits on the device, and a batch of slots works through it. Each sample stops
independently and its slot takes the next one, so no gradient is wasted and no result depends on
another sample.

A *target* is a class of one of the sample's predictions. A multi-class sample has `num_classes`
targets, and a multi-label sample two for each label. The sample is flipped once the logit of any
target exceeds that of the class originally predicted.
"""

import dataclasses
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_aradals.attacks.attacked_model import AttackedModel
from keras_aradals.attacks.base import Attack
from keras_aradals.attacks.loop import CompiledLoop
from keras_aradals.attacks.queue import PoolFunction, PoolResult
from keras_aradals.backend import native
from keras_aradals.backend.buffers import create_buffer, write_rows
from keras_aradals.utils.types import Tensor

# The lead that a target needs, relative to the magnitude of the margin's terms, for a flip to
# survive the rounding of a forward pass at another batch size.
_ROUNDING_ERRORS, _FLOAT32_ROUNDING_ERROR = {"float16": 2e-3, "bfloat16": 1.6e-2}, 1e-5


class Evaluation(NamedTuple):
    """The result of one forward and backward pass, with one row for each slot."""

    origin: Tensor  # The unperturbed point.
    is_predicted: Tensor  # `(slots, targets)`: the classes originally predicted.
    is_target: Tensor  # `(slots, targets)`: the one against which `margin` is measured.
    margin: Tensor  # The predicted logit minus the target's, plus the lead that a flip needs.
    rounding_error: Tensor
    gradient: Tensor  # Of `margin`.
    distance: Tensor
    is_flipped: Tensor
    best_distance: Tensor  # The smallest distance that flipped the sample, this pass included.


@dataclasses.dataclass(frozen=True)
class IterativeAttack(Attack):
    """An attack that `Search` runs. A subclass implements `initialize_state` and `update_state`."""

    def build_pool_function(
        self, model: AttackedModel, batch_size: int, keep_points: bool
    ) -> PoolFunction:
        return Search(self, model, batch_size, keep_points)

    def initialize_state(self, origin: Tensor, num_targets: int) -> Any:
        """Return the state of new samples: a named tuple of tensors with `point = origin`."""
        raise NotImplementedError

    def update_state(self, state: Any, evaluation: Evaluation) -> tuple[Any, Tensor]:
        """Return the next state, and whether each sample is finished."""
        raise NotImplementedError

    def get_excluded_targets(self, state: Any) -> Tensor:
        """Return a mask of the targets that the next pass must not choose."""
        return False

    @property
    def required_lead(self) -> float:
        """The amount by which a target's logit must lead for the sample to count as flipped."""
        return 0.0

    def clip_points(self, points: Tensor) -> Tensor:
        return points if self.bounds is None else ops.clip(points, *self.bounds)


def compute_row_dot(a: Tensor, b: Tensor) -> Tensor:
    return ops.sum(a * b, axis=1)


def compute_row_norm(rows: Tensor) -> Tensor:
    return ops.sqrt(compute_row_dot(rows, rows))


class _Pool(NamedTuple):
    """The loop's constants."""

    weights: list[Tensor]
    fixed_inputs: list[Tensor]
    origins: Tensor
    count: Tensor


class _Slots(NamedTuple):
    row: Tensor
    num_gradients: Tensor
    predicted: Tensor  # `(slots, predictions)`
    best_distance: Tensor
    attack_state: Any


# The slots, the next row of the pool, the results, and the adversarial points.
type _LoopState = tuple[_Slots, Tensor, PoolResult, Any]


class Search:
    """The `PoolFunction` of an iterative attack. Idle slots write to an extra last row."""

    def __init__(
        self, attack: IterativeAttack, model: AttackedModel, num_slots: int, keep_points: bool
    ) -> None:
        self._attack, self._model = attack, model
        self._num_slots, self._keep_points = num_slots, keep_points
        self._num_targets = model.task.num_labels * model.task.num_classes
        self._loop = CompiledLoop(
            self._initialize_loop,
            lambda pool, state: ops.min(state[0].row) < pool.count,
            self._run_step,
            self._store_points,
            use_xla=model.supports_xla,
            run_eagerly=model.run_eagerly,
        )

    def __call__(self, weights: list[Tensor], leaves: list[Tensor], count: int) -> PoolResult:
        _, _, result, points = self._loop(weights, leaves, ops.convert_to_tensor(count, "int32"))
        fields = result._replace(point=points)
        return PoolResult(*(native.to_local_array(field)[:count].copy() for field in fields))

    def _initialize_loop(
        self, weights: list[Tensor], leaves: list[Tensor], count: Tensor
    ) -> tuple[_Pool, _LoopState]:
        origins = self._model.compute_points(weights, leaves)
        origins = ops.pad(origins, ((0, 1), (0, 0)))
        num_rows, num_slots = origins.shape[0], self._num_slots
        slots = _Slots(
            row=ops.arange(num_slots, dtype="int32"),
            num_gradients=ops.zeros((num_slots,), "int32"),
            predicted=ops.zeros((num_slots, self._model.task.num_labels), "int32"),
            best_distance=ops.zeros((num_slots,), "float32"),
            attack_state=self._attack.initialize_state(origins[:num_slots], self._num_targets),
        )
        result = PoolResult(
            distance=ops.zeros((num_rows,), "float32"),
            margin=ops.zeros((num_rows,), "float32"),
            gradients=ops.zeros((num_rows,), "int32"),
            point=ops.zeros((num_rows, 0), "float32"),
        )
        points = (
            create_buffer(origins) if self._keep_points else ops.zeros((num_rows, 0), "float32")
        )
        pool = _Pool(weights, self._model.get_fixed_inputs(leaves), origins, count)
        return pool, (slots, ops.convert_to_tensor(num_slots, "int32"), result, points)

    def _store_points(self, state: _LoopState, step_output: _LoopState) -> tuple[Any, ...]:
        *other_state, update = step_output
        return *other_state, write_rows(state[-1], *update) if update else state[-1]

    def _run_step(self, pool: _Pool, loop_state: _LoopState) -> _LoopState:
        """Advance each slot by one gradient. The last output is the update of the points."""
        slots, next_row, result, _ = loop_state
        is_new, is_active = ops.equal(slots.num_gradients, 0), slots.row < pool.count
        rows = ops.minimum(slots.row, pool.count - 1)
        origin = ops.take(pool.origins, rows, axis=0)
        state = keras.tree.map_structure(
            lambda new, old: ops.where(
                is_new if len(old.shape) == 1 else is_new[:, None], new, old
            ),
            self._attack.initialize_state(origin, self._num_targets),
            slots.attack_state,
        )
        evaluation, logits, predicted = self._evaluate_slots(
            pool, rows, origin, slots._replace(attack_state=state)
        )
        num_gradients, best_distance = slots.num_gradients + 1, evaluation.best_distance

        def select_rows(condition: Tensor) -> Tensor:
            return ops.where(is_active & condition, rows, pool.origins.shape[0] - 1)[:, None]

        margin = self._model.task.compute_margins(logits)
        result = result._replace(
            distance=ops.scatter_update(result.distance, select_rows(is_active), best_distance),
            margin=ops.scatter_update(result.margin, select_rows(is_new), margin),
            gradients=ops.scatter_update(result.gradients, select_rows(is_active), num_gradients),
        )
        is_best = evaluation.is_flipped & (evaluation.distance <= best_distance)
        update = (select_rows(is_best)[:, 0], state.point) if self._keep_points else ()
        state, is_done = self._attack.update_state(state, evaluation)
        done_counts = ops.cumsum(ops.cast(is_done, "int32"))
        row = ops.where(is_done, next_row + done_counts - 1, slots.row)
        slots = _Slots(row, ops.where(is_done, 0, num_gradients), predicted, best_distance, state)
        return slots, next_row + done_counts[-1], result, update

    def _evaluate_slots(
        self, pool: _Pool, rows: Tensor, origin: Tensor, slots: _Slots
    ) -> tuple[Evaluation, Tensor, Tensor]:
        """Return the evaluation of each slot's point, its logits, and the original prediction."""
        model, state, task = self._model, slots.attack_state, self._model.task
        is_new = ops.equal(slots.num_gradients, 0)
        fixed_inputs = [ops.take(leaf, rows, axis=0) for leaf in pool.fixed_inputs]
        classes = ops.arange(task.num_classes, dtype="int32")
        targets = ops.arange(self._num_targets, dtype="int32")

        def flatten_targets(values: Tensor) -> Tensor:
            return ops.reshape(values, (self._num_slots, self._num_targets))

        def compute_margin(points: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            logits = model.compute_logits(pool.weights, fixed_inputs, points)
            logits = ops.reshape(logits, (self._num_slots, task.num_labels, task.num_classes))
            predicted = ops.where(is_new[:, None], ops.argmax(logits, axis=2), slots.predicted)
            is_predicted = ops.equal(classes, predicted[:, :, None])
            top = ops.sum(ops.where(is_predicted, logits, 0.0), axis=2, keepdims=True)
            margins = flatten_targets(ops.where(is_predicted, np.inf, top - logits))
            allowed = ops.where(self._attack.get_excluded_targets(state), np.inf, margins)
            is_target = ops.equal(targets, ops.argmin(allowed, axis=1)[:, None])
            margin = ops.sum(ops.where(is_target, margins, 0.0), axis=1)
            magnitudes = flatten_targets(ops.maximum(ops.abs(top), ops.abs(logits)))
            return margin, (logits, predicted, is_predicted, is_target, margin, margins, magnitudes)

        gradient, outputs = native.compute_input_gradient(compute_margin, state.point)
        logits, predicted, is_predicted, is_target, margin, margins, magnitudes = outputs
        smallest_margin = ops.min(margins, axis=1)
        # Two logits near 0 understate the rounding of the terms that sum to them.
        logit_terms = ops.where(margins <= smallest_margin[:, None], magnitudes, 0.0)
        terms = ops.concatenate([logit_terms, compute_row_norm(gradient * state.point)[:, None]], 1)
        precision = max(
            _ROUNDING_ERRORS.get(x, _FLOAT32_ROUNDING_ERROR) for x in model.compute_dtypes
        )
        rounding_error = precision * ops.max(ops.where(ops.isfinite(terms), terms, 0.0), 1) + 1e-12
        lead = rounding_error + self._attack.required_lead
        is_flipped, distance = smallest_margin < -lead, compute_row_norm(state.point - origin)
        best_distance = ops.where(is_new, np.inf, slots.best_distance)
        evaluation = Evaluation(
            origin=origin,
            is_predicted=flatten_targets(is_predicted),
            is_target=is_target,
            margin=margin + lead,
            rounding_error=rounding_error,
            gradient=gradient,
            distance=distance,
            is_flipped=is_flipped,
            best_distance=ops.where(
                is_flipped & (distance < best_distance), distance, best_distance
            ),
        )
        return evaluation, logits, predicted
