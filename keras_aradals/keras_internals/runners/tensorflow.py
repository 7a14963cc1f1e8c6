"""Running a step on TensorFlow. Keras's own loop would drop all records but the last step's.

Constants and records are held as float32 bit patterns, since TensorFlow places int32 on the host.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, override

import keras
import numpy as np
import tensorflow as tf

from keras_aradals.backend.tensorflow import all_gather, compile_function, has_accelerator
from keras_aradals.keras_internals.runners.base import Step, StepEnvironment, StepRunner
from keras_aradals.utils.types import Array, Nest, Tensor


class TensorFlowRunner(StepRunner):
    def __init__(self, model: keras.Model, name: str, step: Step) -> None:
        super().__init__(model, name, step)
        self._strategy = model.distribute_strategy
        self._is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
        self._int32_names: list[str] = []
        self._traces: dict[tuple[Any, ...], Callable[..., Nest]] = {}
        self._logs: Nest = None
        self._batch_size: int | None = None
        self._record_shape: tuple[Any, ...] = ()
        # As in `compile_function`, `partial` gives each function a separate count of traces.
        options = {"autograph": False, "reduce_retracing": True}
        self._step_function = tf.function(
            partial(self._run_replicas), jit_compile=model.jit_compile, **options
        )
        self._loop_function = tf.function(partial(self._run_loop), **options)

    @override
    def set_constants(self, **arrays: Array) -> None:
        for name, array in arrays.items():
            bits = array.view(np.float32)
            if name in self._constants:
                self._constants[name].assign(bits)
                continue
            if array.dtype == np.int32:
                self._int32_names.append(name)
            shape = (None, *array.shape[1:])[: array.ndim]
            with self._strategy.scope():
                self._constants[name] = tf.Variable(bits, trainable=False, shape=shape)

    @override
    def fuse_operations(self, function: Callable[..., Nest]) -> Callable[..., Nest]:
        # Without XLA, TensorFlow runs int32 operations on the host, and would copy the batch there.
        if self._is_eager or self._model.jit_compile or not has_accelerator():
            return function
        return compile_function(function)

    @override
    def peek_batches(self, iterator: Any) -> tuple[list[Nest], Any]:
        specs = tf.nest.flatten(iterator.element_spec)
        if all(isinstance(spec, tf.TensorSpec) and spec.shape.rank for spec in specs):
            self._batch_size = specs[0].shape[0]
        batches = [
            tf.nest.map_structure(_drop_optional, batch)
            for batch in itertools.islice(iterator, self._model.steps_per_execution)
        ]
        return batches, batches

    @override
    def run_steps(self, iterator: Any) -> Nest:
        step_count = self._model.steps_per_execution
        if step_count > 1 and not (self._is_eager or isinstance(iterator, list)):
            completed, logs, records = self._loop_function(iterator)
            # Keras's function reads the same flag.
            if not completed:
                raise StopIteration
            self._records.append(records)
            return logs
        record_count = len(self._records)
        for batch in itertools.islice(iterator, step_count):
            self._logs, records = self._select_function(batch)(batch)
            self._record_shape = None, records.shape[1]
            self._records.append(records)
        if len(self._records) == record_count:
            raise StopIteration
        return self._logs

    def _select_function(self, batch: Nest) -> Callable[..., Nest]:
        if self._is_eager:
            return self._run_replicas
        leaves = tf.nest.flatten(batch)
        if not all(isinstance(leaf, tf.Tensor) for leaf in leaves):
            return self._step_function
        # One trace serves a short last batch too, and this look-up is faster than TensorFlow's.
        key = tuple(leaf.shape for leaf in leaves)
        if key not in self._traces:
            specs = [
                tf.TensorSpec((self._batch_size, *leaf.shape[1:]), leaf.dtype) for leaf in leaves
            ]
            specs = tf.nest.pack_sequence_as(batch, specs)
            self._traces[key] = self._step_function.get_concrete_function(specs)
        return self._traces[key]

    def _run_replicas(self, batch: Nest) -> tuple[Nest, Tensor]:
        with self._step.patch_model():
            logs, records = self._strategy.run(self._run_replica, args=(batch,))
        if self._strategy.num_replicas_in_sync > 1:
            logs = tf.nest.map_structure(lambda log: self._strategy.reduce("MEAN", log, None), logs)
        return logs, tf.concat(self._strategy.experimental_local_results(records), 0)

    def _run_replica(self, batch: Nest) -> tuple[Nest, Tensor]:
        constants = {name: tf.convert_to_tensor(v) for name, v in self._constants.items()}
        constants |= {name: tf.bitcast(constants[name], tf.int32) for name in self._int32_names}
        batch = tf.nest.map_structure(_drop_optional, batch)
        logs, records = self._step.run_step(batch, StepEnvironment(self._model_step, constants))
        return logs, tf.bitcast(records, tf.float32)

    def _run_loop(self, iterator: Any) -> tuple[Tensor, Nest, Tensor]:
        """Run up to `steps_per_execution` steps. An earlier single step gave the logs' shapes."""

        def run_next_step(count: Tensor, _: Tensor, logs: Nest, records: tf.TensorArray) -> Nest:
            batch = iterator.get_next_as_optional()

            def run_step() -> Nest:
                new_logs, rows = self._step_function(batch.get_value())
                return count + 1, True, new_logs, records.write(count, rows)

            return tf.cond(batch.has_value(), run_step, lambda: (count, False, logs, records))

        records = tf.TensorArray(
            tf.float32, 0, True, infer_shape=False, element_shape=self._record_shape
        )
        count, _, logs, records = tf.while_loop(
            lambda count, has_more, *_: has_more & (count < self._model.steps_per_execution),
            run_next_step,
            (0, True, tf.nest.map_structure(tf.zeros_like, self._logs), records),
        )
        return count > 0, logs, records.concat()

    @override
    def _gather_records(self, records: list[Tensor]) -> Array:
        rows = np.asarray(tf.concat(records, 0)).view(np.int32)
        return all_gather(rows.ravel(), self._model).reshape(-1, rows.shape[1])


def _drop_optional(leaf: Any) -> Any:
    """Keras's data adapters wrap an input that is None in an empty `Optional`."""
    return None if isinstance(leaf, tf.experimental.Optional) else leaf
