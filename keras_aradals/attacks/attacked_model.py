"""A Keras classifier as a differentiable function of one flat vector for each sample."""

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_aradals.attacks.pooling import can_pool_by_reshaping, is_slow_in_xla, pool_by_reshaping
from keras_aradals.backend import native
from keras_aradals.keras_internals.layers import (
    accept_float_inputs,
    is_innermost,
    list_layers,
    list_operations,
)
from keras_aradals.math.class_scores import get_array_namespace
from keras_aradals.models.activations import ActivationRecorder
from keras_aradals.models.hooks import add_forward_hook
from keras_aradals.models.outputs import get_single_output, infer_from_logits, infer_model_task
from keras_aradals.models.preprocessing import get_preprocessor, run_preprocessor
from keras_aradals.utils.types import Array, Nest, Tensor

# An unusual size, so that an axis of that length is the batch axis and not a sequence's.
_PROBE_ROWS = 11
# An operation's `id`, and the number of its call within one forward pass.
type _CallId = tuple[int, int]
# `hook(call_id, operation, arguments, call)` returns the output, which `call()` would compute.
type _CallHook = Callable[[_CallId, keras.Operation, Nest, Callable[[], Nest]], Nest]
# Each device traces in its own thread, and `accept_float_inputs` patches the model in place.
_call_lock = threading.RLock()


def is_float(tensor: Tensor) -> bool:
    return "float" in str(getattr(tensor, "dtype", ""))


def take_probe_rows(batch: Nest) -> Nest:
    """Return a fixed number of rows as arrays. JAX compiles each eager operation for each shape."""

    def repeat_rows(leaf: Tensor | None) -> Array | None:
        if leaf is None:
            return None
        rows = native.to_local_array(leaf[:_PROBE_ROWS])
        return rows[np.arange(_PROBE_ROWS) % len(rows)]

    return keras.tree.map_structure(repeat_rows, batch)


def convert_inputs(leaves: Sequence[Tensor]) -> list[Tensor]:
    """Convert inputs to tensors: floats and uint8 pixels to float32, the others unchanged."""
    tensors = [ops.convert_to_tensor(x, "float32" if is_float(x) else None) for x in leaves]
    return [ops.cast(x, "float32") if "uint8" in str(x.dtype) else x for x in tensors]


class AttackedModel:
    """Concatenates the tensors that an attack may perturb into `points` of `(samples, size)`.

    They are the real-valued inputs and, for tokens and categories, the first float tensors that
    the model computes from them, here called embeddings. The weights are arguments, so a compiled
    attack never goes stale and can run on a snapshot while the model trains.

    Args:
        model: The classifier. It is held weakly, so that a cache does not keep it alive.
        weights: Values for `model.variables`.
        sample: A batch of inputs.
        from_logits: Overrides what the compiled loss or the last activation implies.
        output: The index of the attacked output, if the model has several.
        preprocess: Whether the inputs have yet to pass through the model's preprocessor.
        task: The name of the task. By default it is inferred.

    Attributes:
        activation_size: The number of input values of one sample, after any preprocessor.
    """

    def __init__(
        self,
        model: keras.Model,
        weights: list[Tensor],
        sample: Nest,
        from_logits: bool | None = None,
        output: int | None = None,
        preprocess: bool = False,
        task: str | None = None,
    ) -> None:
        self._model = weakref.ref(model)
        self._structure = keras.tree.map_structure(lambda _: 0, sample)
        self._output_index, self._preprocess = output, preprocess
        leaves = convert_inputs(keras.tree.flatten(take_probe_rows(sample)))
        self._embeddings: dict[_CallId, keras.KerasTensor] = {}

        def find_embedding(call_id: _CallId, operation: Any, arguments: Nest, call: Any) -> Nest:
            result = call()
            is_discrete = not any(map(is_float, keras.tree.flatten(arguments)))
            is_lookup = is_discrete or isinstance(operation, keras.layers.Embedding)
            if is_lookup and is_float(result) and tuple(result.shape[:1]) == (_PROBE_ROWS,):
                self._embeddings[call_id] = keras.KerasTensor(tuple(result.shape), result.dtype)
            return result

        with ActivationRecorder(model).record() as record:
            outputs = self._call_model(weights, leaves, find_embedding)
        if not self._embeddings and not any(map(is_float, leaves)):
            # The model's `call` reads the integers itself, so its first activation is attacked.
            def find_first_activation(call_id: _CallId, operation: Any, _: Nest, call: Any) -> Nest:
                return call() if self._embeddings else find_embedding(call_id, operation, (), call)

            self._call_model(weights, leaves, find_first_activation)
        self.task = infer_model_task(outputs, record, model.loss, task)
        if self.task.has_positions:
            raise ValueError(
                "An attack needs outputs of shape (samples, classes) or (samples, labels). "
                f"Received: {self.task.name} outputs of shape (samples, "
                f"{', '.join(map(str, outputs.shape[1:]))}). Some position is always near a "
                "decision boundary, so every distance would be near 0: use logit margins instead."
            )
        self.from_logits = infer_from_logits(outputs, record, model.loss, from_logits, self.task)
        self._logits_shape = (*self.task.get_prediction_shape(outputs.shape), self.task.num_classes)
        self.compute_dtypes = {layer.compute_dtype for layer in list_layers(model)}
        self.run_eagerly, self.jit_compile = bool(model.run_eagerly), bool(model.jit_compile)
        self.supports_xla = all(
            layer.supports_jit and not is_slow_in_xla(layer) for layer in list_layers(model)
        )

        self._input_shapes = {
            index: tuple(leaf.shape[1:])
            for index, leaf in enumerate(leaves)
            if is_float(leaf) or not self._embeddings
        }
        if self._embeddings and self._input_shapes:
            self._drop_inputs_without_gradient(weights, leaves)
        # A preprocessor may enlarge images.
        inputs = keras.tree.flatten(self._pack_inputs(leaves)) if preprocess else []
        self.activation_size = max(self.size, sum(math.prod(leaf.shape[1:]) for leaf in inputs))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """One sample's shape in each of the attacked tensors."""
        return [*self._input_shapes.values(), *(x.shape[1:] for x in self._embeddings.values())]

    @property
    def size(self) -> int:
        """The length of a point."""
        return sum(map(math.prod, self.shapes))

    def compile_function(self, function: Callable[..., Nest], xla: bool) -> Callable[..., Nest]:
        """Compile a `function` that calls the model, unless the model runs eagerly."""
        return function if self.run_eagerly else native.compile_function(function, xla)

    def compute_points(self, weights: list[Tensor], leaves: list[Tensor]) -> Tensor:
        """Return the points of the unperturbed inputs `leaves`."""
        outputs: dict[_CallId, Tensor] = {}
        if self._embeddings:
            self._call_model(weights, leaves, lambda key, *a: outputs.setdefault(key, a[-1]()))
        inputs = [leaves[index] for index in self._input_shapes]
        points = self.flatten_inputs(inputs + [outputs[key] for key in self._embeddings])
        # Text layers lose the static batch size, which the search needs.
        return ops.reshape(points, (leaves[0].shape[0], self.size))

    def flatten_inputs(self, tensors: list[Tensor]) -> Tensor:
        """Concatenate the attacked `tensors` into points."""
        parts = [
            ops.reshape(ops.cast(tensor, "float32"), (-1, math.prod(shape)))
            for tensor, shape in zip(tensors, self.shapes, strict=True)
        ]
        return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)

    def unflatten_points(self, points: Tensor) -> Nest:
        """Return `points` in the shape and structure of the inputs, or of the embeddings."""
        parts = self._split_points(points)
        if not self._embeddings:
            return keras.tree.pack_sequence_as(self._structure, parts)
        return parts[0] if len(parts) == 1 else parts

    def get_fixed_inputs(self, leaves: list[Tensor]) -> list[Tensor]:
        """Return the inputs that are no part of a point."""
        return [leaf for index, leaf in enumerate(leaves) if index not in self._input_shapes]

    def compute_logits(
        self, weights: list[Tensor], fixed_inputs: list[Tensor], points: Tensor
    ) -> Tensor:
        """Return inference-mode logits of shape `(samples, *prediction_shape, num_classes)`."""
        parts, fixed = self._split_points(points), iter(fixed_inputs)
        inputs = dict(zip(self._input_shapes, parts, strict=False))
        embeddings = dict(zip(self._embeddings, parts[len(inputs) :], strict=True))
        num_leaves = len(inputs) + len(fixed_inputs)
        leaves = [inputs[index] if index in inputs else next(fixed) for index in range(num_leaves)]

        def replace_embedding(call_id: _CallId, operation: Any, arguments: Nest, call: Any) -> Nest:
            if call_id not in embeddings:
                return call()
            return ops.cast(embeddings[call_id], self._embeddings[call_id].dtype)

        with ActivationRecorder(self._model()).record() as record:
            output = self._call_model(weights, leaves, replace_embedding if embeddings else None)
        logits = record.to_logits(output, self.from_logits, self.task)
        return ops.reshape(logits, (points.shape[0] or -1, *self._logits_shape))

    def check_bounds(self, leaves: list[Tensor], bounds: tuple[float, float]) -> None:
        """Refuse inputs that violate the box constraint `bounds`."""
        if self._embeddings:
            raise ValueError(
                "Tokens and categories are attacked at their embedding, where no box applies. "
                f"Received: bounds={bounds}. Use an L2 attack with `bounds=None`."
            )
        low = np.float32(min(float(get_array_namespace(leaf).min(leaf)) for leaf in leaves))
        high = np.float32(max(float(get_array_namespace(leaf).max(leaf)) for leaf in leaves))
        if low < np.float32(bounds[0]) or high > np.float32(bounds[1]):
            raise ValueError(
                f"Inputs must lie within bounds={bounds}. Received: values from {low:g} to "
                f"{high:g}. Pass the inputs' real range as `bounds`, or None for no box."
            )

    def _split_points(self, points: Tensor) -> list[Tensor]:
        xp = get_array_namespace(points)
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        parts = xp.split(points, ends[:-1].tolist(), axis=1) if len(ends) > 1 else [points]
        return [xp.reshape(x, (-1, *shape)) for x, shape in zip(parts, self.shapes, strict=True)]

    def _drop_inputs_without_gradient(self, weights: list[Tensor], leaves: list[Tensor]) -> None:
        # Token ids may arrive as floats. Perturbing those would swap words for arbitrary others.
        fixed_inputs = self.get_fixed_inputs(leaves)
        gradient, _ = native.compute_input_gradient(
            lambda points: (ops.square(self.compute_logits(weights, fixed_inputs, points)), ()),
            self.compute_points(weights, leaves),
        )
        parts = self._split_points(native.to_local_array(gradient))
        for index, part in zip(list(self._input_shapes), parts, strict=False):
            if not part.any():
                del self._input_shapes[index]

    def _pack_inputs(self, leaves: list[Tensor]) -> Nest:
        preprocessor = get_preprocessor(self._model()) if self._preprocess else None
        return run_preprocessor(preprocessor, keras.tree.pack_sequence_as(self._structure, leaves))

    def _call_model(
        self, weights: list[Tensor], leaves: list[Tensor], hook: _CallHook | None
    ) -> Tensor:
        """Call the model with `weights`, and route each innermost operation through `hook`."""
        model: keras.Model = self._model()
        call_counts: Counter[int] = Counter()

        def identify_call(operation: keras.Operation, call: Any, *args: Any, **kwargs: Any) -> Nest:
            assert hook is not None
            call_counts[id(operation)] += 1
            call_id = id(operation), call_counts[id(operation)]
            return hook(call_id, operation, (args, kwargs), lambda: call(*args, **kwargs))

        scope = keras.StatelessScope(list(zip(model.variables, weights, strict=True)))
        with _call_lock, scope, ExitStack() as stack:
            for operation in list_operations(model):
                if isinstance(operation, keras.layers.InputLayer):
                    stack.enter_context(accept_float_inputs(operation))
                elif can_pool_by_reshaping(operation):
                    stack.enter_context(add_forward_hook([operation], pool_by_reshaping))
                elif hook is not None and is_innermost(operation):
                    stack.enter_context(add_forward_hook([operation], identify_call))
            outputs = model(self._pack_inputs(leaves), training=False)
        return get_single_output(outputs, self._output_index)
