"""Forward hooks: the one way in which this package observes or replaces a layer's call."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras

from keras_aradals.keras_internals.patching import patch_attributes
from keras_aradals.utils.types import Nest

# `hook(operation, function, *args, **kwargs)` returns what `function(*args, **kwargs)` should.
type Hook = Callable[..., Nest]

# Replicas add and remove hooks from separate threads.
_lock = threading.Lock()


class LayerCall(NamedTuple):
    operation: keras.Operation
    args: tuple[Nest, ...]
    kwargs: dict[str, Any]
    output: Nest


class _Dispatcher:
    """Replaces one function of an operation for as long as that function has hooks."""

    def __init__(self, operation: keras.Operation, attribute: str) -> None:
        self.operation, self.function = operation, getattr(operation, attribute)
        # Each hook, and the one thread whose calls it receives, or None for all threads.
        self.hooks: list[tuple[Hook, int | None]] = []
        self.patch = ExitStack()
        self.patch.enter_context(patch_attributes(operation, **{attribute: self}))

    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        function = self.function
        for hook, thread in list(self.hooks):
            if thread is None or thread == threading.get_ident():
                function = partial(hook, self.operation, function)
        return function(*args, **kwargs)

    def remove_hook(self, entry: tuple[Hook, int | None]) -> None:
        with _lock:
            self.hooks.remove(entry)
            if not self.hooks:
                self.patch.close()


def get_activation(operation: keras.Operation) -> Any:
    """Return the `activation` attribute of `operation` without its hooks, or None."""
    activation = vars(operation).get("activation")
    return activation.function if isinstance(activation, _Dispatcher) else activation


@contextmanager
def add_forward_hook(
    operations: Iterable[keras.Operation],
    hook: Hook,
    *,
    on_activation: bool = False,
    all_threads: bool = False,
) -> Iterator[None]:
    """Route the calls of `operations` through `hook` within the block. Blocks may overlap.

    Args:
        operations: Layers, or calls of `keras.ops` in a functional model.
        hook: Called as `hook(operation, function, *args, **kwargs)`.
        on_activation: Whether to hook each operation's `activation` instead of its `call`.
        all_threads: Whether calls from other threads, such as replicas, reach the hook too.
    """
    entry = hook, None if all_threads else threading.get_ident()
    with ExitStack() as stack:
        for operation in operations:
            is_quantized = getattr(operation, "quantization_mode", None) is not None
            name = "activation" if on_activation else "quantized_call" if is_quantized else "call"
            with _lock:
                dispatcher = vars(operation).get(name)
                if not isinstance(dispatcher, _Dispatcher):
                    dispatcher = _Dispatcher(operation, name)
                dispatcher.hooks.append(entry)
            stack.callback(dispatcher.remove_hook, entry)
        yield


@contextmanager
def capture_layer_outputs(
    operations: Iterable[keras.Operation], *, on_activation: bool = False, all_threads: bool = False
) -> Iterator[list[LayerCall]]:
    """Yield a list that collects the calls of `operations`, in the order in which they return."""
    calls: list[LayerCall] = []

    def record_call(operation: keras.Operation, function: Any, *args: Any, **kwargs: Any) -> Nest:
        output = function(*args, **kwargs)
        calls.append(LayerCall(operation, args, kwargs, output))
        return output

    with add_forward_hook(
        operations, record_call, on_activation=on_activation, all_threads=all_threads
    ):
        yield calls
