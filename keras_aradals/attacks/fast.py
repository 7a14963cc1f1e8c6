"""Carlini and Wagner's problem, solved on the model's local linearisation in a few gradients."""

import dataclasses
import math
from typing import NamedTuple, override

import numpy as np
from keras import ops

from keras_aradals.attacks.search import (
    Evaluation,
    IterativeAttack,
    compute_row_dot,
    compute_row_norm,
)
from keras_aradals.utils.types import Tensor
from keras_aradals.utils.validation import validate_integer, validate_positive_float

# The gradients that a hard sample may take beyond `steps * rivals`.
_MAX_EXTRA_STEPS = 55
_NEWTON_ITERATIONS = 2
# A step this short, relative to the distance, means that the search has converged.
_CONVERGED_STEP = 0.002
# Probes out of a flat region start at this fraction of the box or the sample's norm, and grow.
_INITIAL_PROBE_LENGTH, _PROBE_GROWTH, _NUM_PROBE_DIRECTIONS = 0.02, 1.35, 3


class _State(NamedTuple):
    point: Tensor
    was_target: Tensor
    total_steps: Tensor
    num_searches: Tensor  # Finished searches, each from the origin towards another target.
    search_step: Tensor  # Steps of the current search.
    num_misses: Tensor  # Consecutive steps that were meant to flip the sample and did not.
    lower_bound: Tensor  # The distance of this search's latest point that was not flipped.
    is_tight: Tensor  # Whether the best point is known to lie within `tolerance` of the boundary.
    is_probe: Tensor  # Whether the perturbation's direction is only that of a probe.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FastCarliniWagnerL2(IterativeAttack):
    """The smallest perturbation that brings the logit margin to zero, found in a few gradients.

    Each step linearises the margin. There the best constant of Carlini and Wagner's loss has a
    closed form, so no binary search is needed. A sample stops once a forward pass has confirmed a
    flip close to the boundary. Flat and saturated regions take extra steps.

    Args:
        bounds: The lowest and highest value of an input, or None for no box.
        steps: The minimum number of gradients for each sample. More give tighter distances. A
            sample that converges sooner spends the rest on further target classes.
        rivals: The minimum number of target classes or labels, in order of their margins. One
            whose linearised boundary is farther than the best so far costs a single gradient.
        tolerance: How far beyond the boundary a result may lie, relative to its distance.
        batch_size: Samples in one pass. By default it depends on the input size and the device.
    """

    steps: int = 4
    rivals: int = 1
    tolerance: float = 0.03

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_integer("steps", self.steps, minimum=2)
        validate_integer("rivals", self.rivals)
        validate_positive_float("tolerance", self.tolerance)

    @override
    def initialize_state(self, origin: Tensor, num_targets: int) -> _State:
        zeros = ops.zeros(origin.shape[:1], "float32")
        was_target = ops.zeros((origin.shape[0], num_targets), "bool")
        return _State(origin, was_target, zeros, zeros, zeros, zeros, zeros, zeros > 0, zeros > 0)

    @override
    def get_excluded_targets(self, state: _State) -> Tensor:
        return state.was_target & ops.equal(state.search_step, 0)[:, None]

    @override
    def update_state(self, state: _State, evaluation: Evaluation) -> tuple[_State, Tensor]:
        origin, distance, is_flipped = evaluation.origin, evaluation.distance, evaluation.is_flipped
        best, has_flipped = evaluation.best_distance, ops.isfinite(evaluation.best_distance)
        total_steps, step = state.total_steps + 1, state.search_step + 1
        perturbation, slope = state.point - origin, compute_row_norm(evaluation.gradient)
        is_flat = ~((slope > 1e-15) & ops.isfinite(slope))
        slope = ops.where(is_flat, 1.0, slope)
        gradient = ops.where(is_flat[:, None], 0.0, evaluation.gradient)
        # The linearised boundary lies `gap` further down the gradient, `estimate` from the origin.
        gap, progress = evaluation.margin / slope, -compute_row_dot(gradient, perturbation) / slope
        estimate = progress + gap

        # Shrink the perturbation, by less each time, then descend to just past the boundary.
        is_final = step >= self.steps
        scale = ops.where(is_final, 1.0, ops.clip(0.3 * step - 0.1, 0.5, 0.9))
        # After a probe, or for a new target, the perturbation has no useful direction.
        restarts = state.is_probe | ops.any(evaluation.is_target & ~state.was_target, axis=1)
        scale = ops.where(restarts & ~is_final, 0.0, scale)
        descent = gap + (1 - scale) * progress + evaluation.rounding_error / slope
        num_misses = ops.where(is_final & ~is_flipped, ops.minimum(state.num_misses + 1, 8.0), 0.0)
        length = ops.where(restarts, ops.abs(estimate), ops.maximum(distance, gap))
        overshoot = self.tolerance / 8 * 2**num_misses * length
        # A ReLU network's margin falls by less than its gradient predicts.
        overshoot += ops.where((step >= self.steps - 1) & ~state.is_probe, 0.2 * ops.abs(gap), 0.0)

        # Where the linearisation contradicts earlier evaluations, bisect along the perturbation.
        lower_bound = ops.where(state.lower_bound < distance, state.lower_bound, 0.0)
        lower_bound = ops.where(is_flipped, lower_bound, distance)
        is_too_near = is_flipped & (estimate < ops.where(state.is_probe, 0.0, 0.5 * lower_bound))
        bisects = has_flipped & (distance > 0) & (is_flat | is_too_near | (estimate > 1.5 * best))
        midpoint = ops.sqrt(ops.clip(lower_bound, best / 16, best) * best)
        scale = ops.where(bisects, midpoint / ops.maximum(distance, 1e-30), scale)
        descent, overshoot = ops.where(bisects, 0.0, descent), ops.where(bisects, 0.0, overshoot)
        start = origin + scale[:, None] * perturbation
        point = self._project_point(start, gradient, slope, descent, overshoot)

        probes = is_flat & ~has_flipped
        point = ops.cond(
            ops.any(probes),
            lambda: ops.where(probes[:, None], self._create_probe(origin, total_steps), point),
            lambda: point,
        )

        step_length = compute_row_norm(point - state.point)
        is_near = is_flipped & ~is_flat & (-gap < self.tolerance * distance)
        is_tight = ops.where(is_flipped & (distance <= best), is_near, state.is_tight | is_near)
        is_tight = is_tight | (lower_bound > (1 - self.tolerance) * best)
        has_converged = is_flipped & (step_length < _CONVERGED_STEP * distance)
        is_infeasible = ~is_flipped & ~is_flat & ~bisects & (step_length < 0.01 * gap)
        is_farther = ops.equal(step, 1) & has_flipped & (is_flat | (estimate >= best))
        ends_search = (is_tight & (has_converged | is_final)) | is_infeasible | is_farther

        was_target = state.was_target | evaluation.is_target
        num_searches = state.num_searches + ops.cast(ends_search, "float32")
        has_target = ops.any(~was_target & ~evaluation.is_predicted, axis=1)
        needs_search = (num_searches < self.rivals) | (total_steps < self.steps) | ~has_flipped
        is_exhausted = total_steps >= self.steps * self.rivals + _MAX_EXTRA_STEPS
        step = ops.where(probes | bisects, ops.maximum(state.search_step, 1.0), step)
        return _State(
            point=ops.where(ends_search[:, None], origin, point),
            was_target=was_target,
            total_steps=total_steps,
            num_searches=num_searches,
            search_step=ops.where(ends_search, 0.0, step),
            num_misses=num_misses,
            lower_bound=ops.where(ends_search | probes | (restarts & ~bisects), 0.0, lower_bound),
            is_tight=is_tight & ~ends_search,
            is_probe=(probes | (state.is_probe & bisects)) & ~ends_search,
        ), (ends_search & ~(has_target & needs_search)) | is_exhausted

    def _project_point(
        self, start: Tensor, gradient: Tensor, slope: Tensor, descent: Tensor, overshoot: Tensor
    ) -> Tensor:
        """Return the point in the box nearest to `start` that lies `descent` down the gradient.

        It is `clip(start - constant * gradient)`, with the constant of Carlini and Wagner's loss.
        The result is then moved a further distance of `overshoot`.
        """
        constant, free_square_norm = descent / slope, ops.square(slope)
        if self.bounds is not None:
            start = self.clip_points(start)
            # Newton's method: the coordinates that are not clipped make up for those that are.
            for _ in range(_NEWTON_ITERATIONS):
                unclipped = start - constant[:, None] * gradient
                clipped = self.clip_points(unclipped)
                free_gradient = ops.where(ops.equal(clipped, unclipped), gradient, 0.0)
                free_square_norm = compute_row_dot(free_gradient, gradient)
                can_move = free_square_norm > 1e-12 * ops.square(slope)
                free_square_norm = ops.where(can_move, free_square_norm, np.inf)
                residual = descent * slope - compute_row_dot(start - clipped, gradient)
                constant += residual / free_square_norm
        constant += overshoot / ops.sqrt(free_square_norm)
        return self.clip_points(start - constant[:, None] * gradient)

    def _create_probe(self, origin: Tensor, step: Tensor) -> Tensor:
        """Return a point that is farther with each `step`, both ways along fixed directions."""
        size = origin.shape[1]
        signs = np.random.default_rng(0).choice([-1, 1], (_NUM_PROBE_DIRECTIONS, size))
        signs[0] = 1
        directions = ops.cast(np.concatenate([signs, -signs]).astype(np.int8), "float32")
        direction = ops.take(directions, ops.cast(step, "int32") % (2 * len(signs)), axis=0)
        if self.bounds is None:
            norm = compute_row_norm(origin)
            scale = ops.where(norm > 0, norm, 1.0) / math.sqrt(size)
        else:
            scale = self.bounds[1] - self.bounds[0]
        length = scale * _INITIAL_PROBE_LENGTH * _PROBE_GROWTH ** ops.minimum(step, 60.0)
        return self.clip_points(origin + length[:, None] * direction)
