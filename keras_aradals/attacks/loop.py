"""A compiled loop whose step is fused by XLA where the model allows that."""

from collections.abc import Callable

from keras_aradals.backend import native
from keras_aradals.backend.loops import LoopBody, LoopCondition, LoopInitializer, build_python_loop
from keras_aradals.utils.types import Nest


class CompiledLoop:
    """Runs `state = merge(state, step(constants, state))` while `condition(constants, state)`.

    Only `step` is fused. `merge` is for in-place updates of a large tensor, which a fused function
    on TensorFlow would have to copy.
    """

    def __init__(
        self,
        initialize: LoopInitializer,
        condition: LoopCondition,
        step: LoopBody,
        merge: Callable[[Nest, Nest], Nest],
        *,
        use_xla: bool,
        run_eagerly: bool,
    ) -> None:
        def build_loop(step: LoopBody) -> Callable[..., Nest]:
            return (build_python_loop if run_eagerly else native.compile_loop)(
                initialize, condition, lambda constants, state: merge(state, step(constants, state))
            )

        self._loop = self._unfused_loop = build_loop(step)
        if use_xla and not run_eagerly:
            self._loop = build_loop(native.compile_function(step))

    def __call__(self, *args: Nest) -> Nest:
        try:
            return self._loop(*args)
        except native.XLA_ERRORS:
            # Custom layers claim to support XLA by default, so only a run shows that one does not.
            self._loop = self._unfused_loop
            return self._loop(*args)
