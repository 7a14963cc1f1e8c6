"""Running a step on JAX, where `fit()` moves the variables' values into a state tuple."""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any, override

import jax
import keras
import numpy as np

from keras_aradals.keras_internals.patching import patch_attributes
from keras_aradals.keras_internals.runners.base import StepEnvironment, StepRunner
from keras_aradals.utils.types import Array, Nest, Tensor


@jax.jit
def _select_last_logs(logs: Nest) -> Nest:
    return jax.tree.map(lambda values: values[-1], logs)


class JaxRunner(StepRunner):
    """Uses Keras's `_make_function`, since what an iterator yields differs between its releases."""

    # None while the variables hold the values.
    _state: Nest = None

    @cached_property
    def _variable_groups(self) -> list[list[keras.Variable]]:
        model = self._model
        groups = [model.trainable_variables, model.non_trainable_variables, model.metrics_variables]
        if self._name == "train":
            groups.insert(2, model.optimizer.variables)
        return groups

    @cached_property
    def _replicated_sharding(self) -> Any:
        distribution = keras.distribution.distribution()
        if distribution is None:
            return None
        return keras.distribution.TensorLayout((), distribution.device_mesh).backend_layout

    @override
    def set_constants(self, **arrays: Array) -> None:
        # Each step donates the constants, so they must not share memory with `arrays`.
        sharding = self._replicated_sharding
        for name, array in arrays.items():
            self._constants[name] = (
                jax.device_put(array.copy())
                if sharding is None
                else jax.make_array_from_callback(array.shape, sharding, array.copy().__getitem__)
            )

    @override
    def begin_call(self, *state: Nest) -> None:
        (self._state,) = state

    @override
    def restore_variables(self) -> None:
        state, self._state = self._state, None
        if state is not None:
            for variable, value in self._pair_variables(state):
                variable.assign(value)
            self._model._jax_state = None

    def _pair_variables(self, state: Nest) -> list[tuple[keras.Variable, Tensor]]:
        variables, values = (itertools.chain(*part) for part in (self._variable_groups, state))
        return list(zip(variables, values, strict=True))

    @override
    def peek_batches(self, iterator: Any) -> tuple[list[Nest], Any]:
        iterator, replay = itertools.tee(iterator)
        with patch_attributes(self._model, _run_eagerly=True):
            split = self._model._make_function(lambda batches, batch: (None, [*batches, batch]))
        return split([], iterator)[1], replay

    @override
    def run_steps(self, iterator: Any) -> Nest:
        if self._state is None:
            self._state = tuple([v.value for v in group] for group in self._variable_groups)
        (logs, records), (state, self._constants) = self._function(
            (self._state, self._constants), iterator
        )
        self._state = None
        self._records.append(records)
        return _select_last_logs(logs) if self._model.steps_per_execution > 1 else logs, state

    @cached_property
    def _function(self) -> Callable[..., Nest]:
        model, step = self._model, self._run_step
        if model.jit_compile and not model.run_eagerly:
            options = {}
            if (replicated := self._replicated_sharding) is not None:
                state = jax.tree.map(lambda value: value.sharding, self._state)
                options["out_shardings"] = replicated, (state, replicated)
            step = jax.jit(step, donate_argnums=0, **options)
        return model._make_function(step, concatenate_outputs=True)

    def _run_step(self, carry: Nest, batch: Nest) -> Nest:
        state, constants = carry

        def run_model_step(batch: Nest) -> Nest:
            nonlocal state
            logs, state = self._model_step(state, batch)
            return logs

        environment = StepEnvironment(
            run_model_step, constants, lambda: keras.StatelessScope(self._pair_variables(state))
        )
        with self._step.patch_model():
            logs, records = self._step.run_step(batch, environment)
        if self._model.steps_per_execution > 1:
            logs = jax.tree.map(lambda value: jax.numpy.asarray(value)[None], logs)
        return (logs, records), (state, constants)

    @override
    def _gather_records(self, records: list[Tensor]) -> Array:
        return np.concatenate(jax.device_get(records))
