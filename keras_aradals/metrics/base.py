"""The base class of metrics that are functions of a fixed number of running sums."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_aradals.backend import native
from keras_aradals.data.tags import remove_tags
from keras_aradals.keras_internals.layers import declare_lower_is_better, get_mask
from keras_aradals.math.class_scores import cast, get_array_namespace
from keras_aradals.math.reliability import split_row_blocks
from keras_aradals.metrics.validation import read_metric_batch
from keras_aradals.tasks.base import Shape, Task, shapes_match
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.tasks.inference import get_task_class, infer_task
from keras_aradals.tasks.multilabel import is_multi_hot
from keras_aradals.utils.types import Array, Tensor

register = keras.saving.register_keras_serializable("keras_aradals")
# Arrays are read in blocks, which bounds the memory.
_BLOCK_SCORES = 2**20
# An array with this many rows of labels determines whether they are one-hot or multi-hot.
_MIN_ROWS_TO_INFER_TASK = 1000


class _RunningSums:
    """Variables for a metric's sums, and for its counts of invalid labels and outputs."""

    def __init__(self, metric: keras.metrics.Metric, shape: Shape, prefix: str = "") -> None:
        self._variables = [
            metric.add_variable(variable_shape, "zeros", name=prefix + name)
            for name, variable_shape in (("faults", (2,)), ("sums", shape), ("rounded_off", shape))
        ]

    def _read_variables(self, as_arrays: bool) -> list[Tensor]:
        tensors = [ops.convert_to_tensor(variable) for variable in self._variables]
        return [native.to_local_array(tensor) for tensor in tensors] if as_arrays else tensors

    def add(self, sums: Tensor, invalid_counts: Tensor) -> None:
        """Add by Kahan summation, because float32 alone stops counting at 2^24."""
        counts, previous, compensation = self._read_variables(isinstance(sums, np.ndarray))
        increment = cast(sums, "float32") + compensation
        total = previous + increment
        values = counts + invalid_counts, total, increment - (total - previous)
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)

    def read(self) -> tuple[Tensor, Tensor]:
        """Return the sums and the invalid counts, as float64 arrays outside compiled code."""
        is_concrete = native.is_concrete(ops.convert_to_tensor(self._variables[0]))
        counts, sums, compensation = self._read_variables(is_concrete)
        return cast(sums, "float64" if is_concrete else "float32") + compensation, counts


class StreamingMetric(keras.metrics.Metric):
    """A metric that is a function of a fixed number of sums. Lower is better.

    Labels in the shape of the outputs may be one-hot or multi-hot, and one batch need not show
    which. Without `task`, such data is summed both as multiclass and as multi-label. The result
    is the multiclass one unless some batch was not valid for it.
    """

    default_name: str

    def __init__(
        self,
        from_logits: bool = False,
        *,
        task: str | None = None,
        ignore_class: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name or self.default_name, dtype="float32")
        get_task_class(task)
        self.from_logits, self.task, self.ignore_class = from_logits, task, ignore_class
        declare_lower_is_better(self)
        shape = self._get_sums_shape()
        # The sums of the given or multiclass task, and then any multi-label ones.
        self._running_sums = [] if shape is None else [_RunningSums(self, shape)]

    def _get_sums_shape(self) -> Shape | None:
        """Return the shape of the sums, or None if it depends on the number of classes."""
        raise NotImplementedError

    def _compute_sums(self, batch: PredictionBatch) -> Tensor:
        raise NotImplementedError

    def _compute_value(self, sums: Tensor) -> Tensor:
        raise NotImplementedError

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        # On a CPU, NumPy is faster than a backend's uncompiled operations.
        is_on_host = native.is_concrete(y_pred) and not (
            ops.is_tensor(y_pred) and native.has_accelerator()
        )
        convert = native.to_local_array if is_on_host else ops.convert_to_tensor
        mask = get_mask(y_pred) if ops.is_tensor(y_pred) and len(y_pred.shape) > 2 else None
        y_true, y_pred = convert(y_true), convert(y_pred)
        y_true = y_true.real if is_on_host else remove_tags(y_true)
        y_pred = y_pred[:, None] if len(y_pred.shape) == 1 else y_pred
        weights = None if sample_weight is None else cast(convert(sample_weight), "float32")
        if mask is not None:
            weights = _apply_mask(weights, cast(convert(mask), "float32"))

        tasks = [infer_task(y_pred.shape, self.task, self.ignore_class)]
        may_be_multilabel = len(y_pred.shape) == 2 and shapes_match(y_true.shape, y_pred.shape)
        if self.task is None and may_be_multilabel and not tasks[0].uses_sigmoid:
            tasks.append(infer_task(y_pred.shape, "multilabel", self.ignore_class))
        arguments = [y_true, y_pred] if weights is None else [y_true, y_pred, weights]
        if is_on_host:
            updates = self._sum_arrays(tasks, arguments)
        else:
            updates = [self._sum_batch(task, arguments) for task in tasks]

        for index, (sums, invalid_counts) in enumerate(updates):
            if index == len(self._running_sums):
                prefix = "multilabel_" if index else ""
                self._running_sums.append(_RunningSums(self, tuple(sums.shape), prefix))
            self._running_sums[index].add(sums, invalid_counts)

    def _sum_batch(self, task: Task, arguments: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the sums, which are NaN for NaN outputs, and the two invalid counts."""
        # NumPy's error state belongs to each thread. A row of weight 0 may hold any value.
        with np.errstate(all="ignore"):
            batch, flags = read_metric_batch(task, self.from_logits, *arguments)
            xp = get_array_namespace(flags)
            return xp.where(flags[2] > 0, math.nan, self._compute_sums(batch)), flags[:2]

    def _sum_arrays(self, tasks: list[Task], arrays: list[Array]) -> list[tuple[Array, Array]]:
        """Return `_sum_batch` for each of `tasks`, and refuse arrays that are valid for none."""
        # Arrays of unequal length are not split: a weight is broadcast, and labels are refused.
        has_equal_lengths = len({array.shape[:1] for array in arrays}) == 1
        slices = split_row_blocks(arrays[1], _BLOCK_SCORES) if has_equal_lengths else [...]

        def sum_blocks(task: Task) -> tuple[Any, Any]:
            results = [self._sum_batch(task, [array[rows] for array in arrays]) for rows in slices]
            return sum(sums for sums, _ in results), sum(counts for _, counts in results)

        if len(tasks) > 1 and len(arrays[0]) >= _MIN_ROWS_TO_INFER_TASK:
            task = tasks[is_multi_hot(arrays[0], self.ignore_class)]
            sums, invalid_counts = sum_blocks(task)
            self._check_valid(invalid_counts)
            skipped = np.zeros_like(sums), np.array([1, 0], np.float32)
            return [(sums, invalid_counts) if other is task else skipped for other in tasks]
        updates = [sum_blocks(task) for task in tasks]
        if updates[0][1].any():
            self._check_valid(updates[-1][1])
        return updates

    def _read_sums(self) -> tuple[Tensor, Tensor]:
        """Return the sums and the invalid counts. Outside compiled code, validate them."""
        sums, invalid_counts = self._running_sums[0].read()
        xp = get_array_namespace(sums)
        if len(self._running_sums) > 1:
            is_multilabel, alternative = xp.sum(invalid_counts) > 0, self._running_sums[1].read()
            sums = xp.where(is_multilabel, alternative[0], sums)
            invalid_counts = xp.where(is_multilabel, alternative[1], invalid_counts)
        if xp is np:
            self._check_valid(invalid_counts)
        return sums, invalid_counts

    def result(self) -> Tensor:
        if not self._running_sums:
            return ops.zeros(())
        sums, invalid_counts = self._read_sums()
        xp = get_array_namespace(sums)
        # Compiled code cannot raise, so it logs NaN until Keras calls this again after the epoch.
        value = xp.where(xp.sum(invalid_counts) > 0, math.nan, self._compute_value(sums))
        return ops.convert_to_tensor(value, "float32")

    def _check_valid(self, invalid_counts: Array) -> None:
        if invalid_counts[0]:
            raise ValueError(
                f"The metric {self.name!r} received a label that is not a class of the model. "
                "Pass class indices from 0, one-hot rows or, for a multi-label task, rows of 0 "
                "and 1. Pass any label to exclude as `ignore_class`. A binary mask needs outputs "
                "with a last axis of size 1."
            )
        if invalid_counts[1]:
            raise ValueError(
                f"The metric {self.name!r} received outputs that are not probabilities. "
                f"For logits, use `{type(self).__name__}(from_logits=True)`, and for independent "
                'sigmoids `task="multilabel"` with labels in the shape of the outputs.'
            )

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "from_logits": self.from_logits,
            "task": self.task,
            "ignore_class": self.ignore_class,
        }


def _apply_mask(weights: Tensor | None, mask: Tensor) -> Tensor:
    """Combine sample weights with Keras's padding mask of shape `(samples, positions)`."""
    if weights is None:
        return mask
    while len(weights.shape) <= len(mask.shape):
        weights = weights[..., None]
    return weights[..., 0] * mask
