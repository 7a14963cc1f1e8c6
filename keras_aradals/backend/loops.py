"""A while loop in two forms: run by Python, and traced for the device."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_aradals.utils.types import Nest, Tensor

# `constants, state = initialize(*args)`
type LoopInitializer = Callable[..., tuple[Nest, Nest]]
# `while condition(constants, state): state = body(constants, state)`
type LoopCondition = Callable[[Any, Any], Tensor]
type LoopBody = Callable[[Any, Any], Nest]


def build_python_loop(
    initialize: LoopInitializer, condition: LoopCondition, body: LoopBody
) -> Callable[..., Nest]:
    """Return a function of `*args` that reads `condition` on the host, and gives the last state."""

    def run_loop(*args: Nest) -> Nest:
        constants, state = initialize(*args)
        while condition(constants, state):
            state = body(constants, state)
        return state

    return run_loop


def build_device_loop(
    initialize: LoopInitializer, condition: LoopCondition, body: LoopBody
) -> Callable[..., Nest]:
    """Return the traceable equivalent of `build_python_loop`."""

    def run_loop(*args: Nest) -> Nest:
        constants, state = initialize(*args)
        return ops.while_loop(
            lambda *state: condition(constants, state),
            lambda *state: body(constants, state),
            state,
        )

    return run_loop
