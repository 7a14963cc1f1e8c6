"""Intercepting the batches of `fit()`, which no public hook passes to a callback."""

import sys
from typing import Any

import keras

from keras_aradals.keras_internals.fit_call import FitCall
from keras_aradals.keras_internals.runners import Runner
from keras_aradals.keras_internals.runners.base import Step
from keras_aradals.utils.types import Nest


class StepInterceptor(Step):
    """Replaces `model.train_function` or `model.test_function` for one call at a time.

    Args:
        fit: The call to intercept. Any other caller gets the model's original function.
        name: "train" or "test".
    """

    def __init__(self, model: keras.Model, fit: FitCall, name: str) -> None:
        self.model, self.fit, self._attribute = model, fit, f"{name}_function"
        self.runner = Runner(model, name, self)
        self._original: Any = None
        self._is_installed = False

    @property
    def needs_batches(self) -> bool:
        """Whether the next call passes its batches to `inspect_batches`. The first call must."""
        raise NotImplementedError

    def inspect_batches(self, batches: list[Nest]) -> None:
        """Receive the batches of one call, on the device, before their steps run."""
        raise NotImplementedError

    def prepare_call(self) -> None:
        """Run on the host directly before the steps of each call."""

    def install_hook(self) -> None:
        """Intercept the next call."""
        self.check_hook_called()
        current = vars(self.model)[self._attribute]
        self._original = current._original if isinstance(current, StepInterceptor) else current
        vars(self.model)[self._attribute], self._is_installed = self, True

    def check_hook_called(self) -> None:
        if self._is_installed:
            vars(self.model)[self._attribute], self._is_installed = self._original, False
            raise ValueError(
                f"The batches of `fit()` must pass through `model.{self._attribute}`, and one did "
                f"not. Either the model overrides `fit()`, or Keras {keras.__version__} is not "
                "supported: upgrade keras_aradals, or install an earlier Keras."
            )

    def __call__(self, *args: Any) -> Nest:
        vars(self.model)[self._attribute] = self._original
        # An error in another callback can leave the hook installed for a later, unrelated call.
        if not self.fit.matches_frame(sys._getframe(1)):
            return self._original(*args)
        self._is_installed = False
        *state, iterator = args
        self.runner.begin_call(*state)
        try:
            if self.needs_batches:
                batches, iterator = self.runner.peek_batches(iterator)
                if not batches:
                    raise StopIteration
                with self.fit.restore_best_weights_on_error():
                    self._inspect_or_restore(batches)
            self.prepare_call()
            return self.runner.run_steps(iterator)
        except BaseException:
            self.runner.restore_variables()
            raise

    def _inspect_or_restore(self, batches: list[Nest]) -> None:
        try:
            self.inspect_batches(batches)
        except Exception:
            self.runner.restore_variables()
            raise
