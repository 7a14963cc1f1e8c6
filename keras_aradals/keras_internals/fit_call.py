"""The arguments of a running `fit()` or `evaluate()`, which Keras does not pass to callbacks."""

import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import keras


def is_evaluating() -> bool:
    """Return whether the caller runs inside `evaluate()`."""
    return any(frame.f_code.co_name == "test_step" for frame, _ in traceback.walk_stack(None))


def validates_for_fit(evaluate_arguments: dict[str, Any]) -> bool:
    """Return whether `fit()` made a call of `evaluate()`, with data that is already prepared."""
    return "_use_cached_eval_dataset" in evaluate_arguments


class FitCall:
    """The `fit()` that runs `callback`, read from its stack frame.

    Attributes:
        validation_size: The number of validation samples, if they are given as arrays.
        whole_epochs: Whether each epoch is a full pass over the data.
    """

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        model = callback.model
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
                arguments = frame.f_locals
                break
        else:
            raise ValueError(
                f"{type(callback).__name__} works only inside `model.fit()`. In a custom training "
                "loop, use `losses.AdaptiveSmoothingCrossentropy` and assign its `soft_labels`."
            )
        validation = arguments["validation_data"]
        self.has_validation = validation is not None
        self.validation_size: int | None = None
        if isinstance(validation, tuple | list):
            self.validation_size = getattr(keras.tree.flatten(validation)[0], "shape", [None])[0]
        self.validation_freq: int | list[int] = arguments["validation_freq"]
        self.initial_epoch: int = arguments["initial_epoch"]
        self.whole_epochs = arguments["steps_per_epoch"] is None
        self.has_class_weight = arguments["class_weight"] is not None
        self.epochs: int = callback.params["epochs"]
        self.steps: int | None = callback.params["steps"]
        self.verbose: int = {"auto": 1}.get(callback.params["verbose"], callback.params["verbose"])
        self._callback_list: Any = weakref.ref(arguments["callbacks"])

    @property
    def callbacks(self) -> list[keras.callbacks.Callback]:
        return self._callback_list().callbacks

    @callbacks.setter
    def callbacks(self, callbacks: list[keras.callbacks.Callback]) -> None:
        # A hook that is being dispatched still runs over the old list.
        self._callback_list().callbacks = callbacks

    def find_callbacks[T](self, callback_type: type[T]) -> list[T]:
        return [callback for callback in self.callbacks if isinstance(callback, callback_type)]

    def matches_frame(self, frame: FrameType) -> bool:
        """Return whether `frame` is that of this `fit()`, or of its call of `evaluate()`."""
        callbacks = frame.f_locals.get("callbacks")
        return callbacks is not None and callbacks is self._callback_list()

    @contextmanager
    def restore_best_weights_on_error(self) -> Iterator[None]:
        """Let `EarlyStopping` restore its weights on an error, which skips `on_train_end`."""
        try:
            yield
        except Exception:
            for callback in self.find_callbacks(keras.callbacks.EarlyStopping):
                callback.on_train_end()
            raise
