"""The Carlini-Wagner L2 attack as published."""

import dataclasses
from typing import NamedTuple, override

import numpy as np
from keras import ops

from keras_aradals.attacks.search import Evaluation, IterativeAttack
from keras_aradals.utils.types import Tensor
from keras_aradals.utils.validation import validate_integer, validate_positive_float

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8
# Keeps the inverse of tanh finite for a value on the bounds.
_TANH_LIMIT = 0.999999
# `abort_early` checks the loss so many times a round, and needs it to fall below this fraction.
_NUM_CHECKS, _MAX_LOSS_RATIO = 10, 0.9999
# Before the last round, a flip already decides the binary search's next constant.
_MAX_LOSS_RATIO_AFTER_FLIP = 0.5


class _State(NamedTuple):
    point: Tensor
    offset: Tensor  # Of the unconstrained variable from its value at the origin.
    momentum: Tensor
    velocity: Tensor
    step: Tensor  # Within the round.
    round_index: Tensor
    constant: Tensor
    lower_bound: Tensor  # Of the smallest constant that flips the sample.
    upper_bound: Tensor
    has_flipped: Tensor  # Within the round.
    checked_loss: Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class CarliniWagnerL2(IterativeAttack):
    """The L2 attack of Carlini and Wagner (2017).

    Adam minimises `|perturbation|^2 + constant * max(margin, -confidence)` after a change of
    variables by tanh, and a binary search finds each sample's smallest constant that flips it.
    Perturbations are measured in widths of the box, so the settings suit inputs in any unit.

    Args:
        bounds: The lowest and highest value of an input, or None for no box.
        search_steps: Rounds of the binary search.
        steps: Adam steps in each round.
        learning_rate: Adam's step size.
        initial_constant: The first constant. It grows tenfold until a round succeeds.
        confidence: The amount by which another class's logit must lead.
        abort_early: End a sample's round when its loss has stalled for a tenth of `steps`.
        batch_size: Samples in one pass. By default it depends on the input size and the device.
    """

    search_steps: int = 9
    steps: int = 1000
    learning_rate: float = 0.01
    initial_constant: float = 0.01
    confidence: float = 0.0
    abort_early: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("search_steps", self.search_steps)
        validate_integer("steps", self.steps)
        validate_positive_float("learning_rate", self.learning_rate)
        validate_positive_float("initial_constant", self.initial_constant)
        validate_positive_float("confidence", self.confidence, allow_zero=True)

    @property
    @override
    def required_lead(self) -> float:
        return self.confidence

    @override
    def initialize_state(self, origin: Tensor, num_targets: int) -> _State:
        zero_points, zeros = ops.zeros_like(origin), ops.zeros(origin.shape[:1], "float32")
        return _State(
            point=origin,
            offset=zero_points,
            momentum=zero_points,
            velocity=zero_points,
            step=zeros,
            round_index=zeros,
            constant=zeros + self.initial_constant,
            lower_bound=zeros,
            upper_bound=zeros + np.inf,
            has_flipped=zeros > 0,
            checked_loss=zeros + np.inf,
        )

    @override
    def update_state(self, state: _State, evaluation: Evaluation) -> tuple[_State, Tensor]:
        width = 1.0 if self.bounds is None else self.bounds[1] - self.bounds[0]
        step = state.step + 1
        margin_weight = ops.where(evaluation.margin > 0, state.constant, 0.0)
        loss = ops.square(evaluation.distance / width) + margin_weight * evaluation.margin
        gradient = (state.point - evaluation.origin) * (2 / width**2)
        gradient = gradient + margin_weight[:, None] * evaluation.gradient
        gradient = gradient * self._compute_jacobian(state.point)

        momentum = _BETA_1 * state.momentum + (1 - _BETA_1) * gradient
        velocity = _BETA_2 * state.velocity + (1 - _BETA_2) * ops.square(gradient)
        step_size = self.learning_rate * ops.sqrt(1 - _BETA_2**step) / (1 - _BETA_1**step)
        offset = state.offset - step_size[:, None] * momentum / (ops.sqrt(velocity) + _EPSILON)

        is_check = ops.equal(ops.mod(step - 1, -(-self.steps // _NUM_CHECKS)), 0)
        is_decided = state.has_flipped & (state.round_index < self.search_steps - 1)
        max_ratio = ops.where(is_decided, _MAX_LOSS_RATIO_AFTER_FLIP, _MAX_LOSS_RATIO)
        ends_round = step >= self.steps
        if self.abort_early:
            ends_round = ends_round | (is_check & (loss > max_ratio * state.checked_loss))
        has_flipped = state.has_flipped | evaluation.is_flipped
        upper = ops.where(ends_round & has_flipped, state.constant, state.upper_bound)
        lower = ops.where(ends_round & ~has_flipped, state.constant, state.lower_bound)
        constant = ops.where(ops.isfinite(upper), (lower + upper) / 2, state.constant * 10)

        keep = ops.cast(~ends_round, "float32")
        offset, round_index = offset * keep[:, None], state.round_index + 1 - keep
        checked_loss = ops.where(is_check, loss, state.checked_loss)
        return _State(
            point=self._compute_point(evaluation.origin, offset),
            offset=offset,
            momentum=momentum * keep[:, None],
            velocity=velocity * keep[:, None],
            step=step * keep,
            round_index=round_index,
            constant=ops.where(ends_round, constant, state.constant),
            lower_bound=lower,
            upper_bound=upper,
            has_flipped=has_flipped & ~ends_round,
            checked_loss=ops.where(ends_round, np.inf, checked_loss),
        ), round_index >= self.search_steps

    def _normalize_point(self, point: Tensor) -> Tensor:
        """Map the box to (-1, 1), which gives the tanh of the unconstrained variable."""
        assert self.bounds is not None
        low, high = self.bounds
        return (point - (low + high) / 2) * (2 * _TANH_LIMIT / (high - low))

    def _compute_jacobian(self, point: Tensor) -> Tensor:
        """Return the elementwise derivative of `point` by the unconstrained variable."""
        if self.bounds is None:
            return 1.0
        low, high = self.bounds
        return (1 - ops.square(self._normalize_point(point))) * ((high - low) / 2)

    def _compute_point(self, origin: Tensor, offset: Tensor) -> Tensor:
        if self.bounds is None:
            return origin + offset
        # tanh(atanh(a) + offset) - a, by the addition formula, which is exactly 0 at offset 0.
        tanh = ops.tanh(offset)
        denominator = 1 + self._normalize_point(origin) * tanh
        return self.clip_points(origin + tanh * self._compute_jacobian(origin) / denominator)
