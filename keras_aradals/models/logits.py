"""Any classifier as a model of logits, and the layer that turns those back into probabilities."""

from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_aradals.data.batches import check_finite, count_rows, take_rows, to_numpy, to_tensors
from keras_aradals.keras_internals.layers import get_mask
from keras_aradals.models.activations import ActivationRecorder
from keras_aradals.models.inputs import PROBE_ROWS, create_inputs, get_declared_inputs
from keras_aradals.models.outputs import (
    NonFiniteOutputError,
    check_finite_outputs,
    check_matches_predict,
    check_model,
    get_single_output,
    infer_from_logits,
    infer_model_task,
)
from keras_aradals.models.preprocessing import (
    PreprocessingFunctional,
    get_preprocessor,
    preprocess_batch,
    resize_masks,
)
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.inference import get_task_class, infer_task
from keras_aradals.utils.types import Array, Nest, Tensor

# A preprocessor may enlarge images, so it gets no more rows at once than `predict` gives it.
_PREPROCESSOR_BATCH_SIZE = 32


def deserialize_built_model(config: dict[str, Any]) -> keras.Model:
    """Deserialize and build a model. Keras 3.16 may defer that until after its wrapper's call."""
    model = keras.saving.deserialize_keras_object(config)
    if not model.built and config.get("build_config"):
        model.build_from_config(config["build_config"])
    return model


@keras.saving.register_keras_serializable("keras_aradals")
class Logits(keras.Model):
    """A classifier's float32 logits, of shape `(samples, *prediction_shape, num_classes)`.

    It shares the classifier's weights. A call takes what the classifier's call takes. `check` and
    `predict_batch` take what its `predict` takes, which differs if it has a preprocessor.

    Attributes:
        from_logits: Whether the classifier itself outputs logits. The first call infers it.
        task: None until the first call has inferred it.
        output_size: The number of logits of one sample in the latest `check`.
        has_mask: Whether Keras masks some of the outputs as padding, known after `check`.
    """

    def __init__(
        self,
        model: keras.Model,
        from_logits: bool | None = None,
        task: str | None = None,
        ignore_class: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_model(model)
        super().__init__(**{"dtype": "float32", "autocast": False} | kwargs)
        self.model, self.from_logits = model, from_logits
        self._task_name, self._ignore_class = task, ignore_class
        self.task: Any = None
        self.output_size, self.has_mask = 0, False

    def build(self, input_shape: Any) -> None:
        # The classifier builds itself when it is called.
        self.built = True

    def call(self, inputs: Nest, training: bool | None = None) -> Tensor:
        return self.compute_logits_and_mask(inputs, training)[0]

    def compute_logits_and_mask(self, inputs: Nest, training: bool | None) -> tuple[Tensor, Tensor]:
        """Return the logits, and the padding mask of a sequence of predictions or else None."""
        with ActivationRecorder(self.model).record() as record:
            output = get_single_output(self.model(inputs, training=training))
        if self.task is None:
            loss = self.model.loss
            task = infer_model_task(output, record, loss, self._task_name, self._ignore_class)
            # A KerasHub task may compile with `from_logits=True` even if it ends in an activation.
            loss = None if record.find_activation_name(output) else loss
            self.from_logits = infer_from_logits(output, record, loss, self.from_logits, task)
            self.task, self._task_name = task, task.name
        mask = get_mask(output) if len(output.shape) > 2 else None
        return record.to_logits(output, bool(self.from_logits), self.task), mask

    def compute_output_spec(self, inputs: Nest, **kwargs: Any) -> keras.KerasTensor:
        if not self.model.built:
            return super().compute_output_spec(inputs, **kwargs)
        # Running the call on unknown sizes would fail for a transformer on JAX and PyTorch.
        shape = get_single_output(self.model.compute_output_spec(inputs)).shape
        task = infer_task(shape, self._task_name)
        return keras.KerasTensor((shape[0], *task.get_prediction_shape(shape), task.num_classes))

    def preprocess_batch(self, x: Nest) -> Nest:
        return preprocess_batch(get_preprocessor(self.model), x)

    def preprocess_labels(self, x: Nest, y: Array) -> Array:
        """Return a batch's labels as the classifier's `evaluate` compares them with its outputs."""
        return to_numpy(resize_masks(self.model, x, y)) if self.task.has_positions else y

    def check(self, x: Nest) -> Tensor:
        """Infer the task and refuse invalid outputs on a few rows of `x`. Return their logits."""
        self.task, rows = None, take_rows(x, slice(PROBE_ROWS))
        inputs = to_tensors(self.preprocess_batch(rows))
        try:
            logits, mask = self.compute_logits_and_mask(inputs, training=False)
        except NonFiniteOutputError:
            check_finite(rows)
            raise
        self.built, self.run_eagerly = True, self.model.run_eagerly
        self.output_size, self.has_mask = int(np.prod(logits.shape[1:])), mask is not None
        check_matches_predict(self.model, rows)
        return logits

    def predict_batch(self, x: Nest) -> Array:
        """Return the finite logits of a batch of arrays."""
        if not self.output_size:
            self.check(x)
        count = count_rows(x)
        size = count if get_preprocessor(self.model) is None else _PREPROCESSOR_BATCH_SIZE
        parts = (take_rows(x, slice(start, start + size)) for start in range(0, count, size))
        results = [self.predict_on_batch(self.preprocess_batch(part)) for part in parts]
        logits = results[0] if len(results) == 1 else np.concatenate(results)
        check_finite_outputs(logits, x)
        return logits

    def build_functional_model(
        self, compute_outputs: Callable[[Nest], Tensor], x: Nest, name: str
    ) -> keras.Model:
        """Build a functional model that takes the classifier's data, of which `x` is a batch."""
        template = get_declared_inputs(self.model)
        if template is None:
            template = self.preprocess_batch(take_rows(x, slice(1)))
        inputs = create_inputs(template)
        has_preprocessor = get_preprocessor(self.model) is not None
        model_class = PreprocessingFunctional if has_preprocessor else keras.Model
        return model_class(inputs, compute_outputs(inputs), name=name)

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        # The classifier's optimizer is no part of what is built on it.
        model.pop("compile_config", None)
        settings = {"from_logits": self.from_logits, "task": self._task_name}
        return {"name": self.name, "model": model} | settings

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"model": deserialize_built_model(config["model"])})


class MaskedLogits(keras.Model):
    """The logits of a model with `has_mask`, and a float32 mask that is 0 for padding."""

    def __init__(self, logits_model: Logits) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.logits_model, self.built = logits_model, True
        self.run_eagerly = logits_model.run_eagerly

    def call(self, inputs: Nest) -> tuple[Tensor, Tensor]:
        logits, mask = self.logits_model.compute_logits_and_mask(inputs, training=False)
        return logits, ops.cast(mask, "float32")


@keras.saving.register_keras_serializable("keras_aradals")
class Probabilities(keras.layers.Layer):
    """Converts the output of `Logits` to probabilities in the shape of the classifier's outputs.

    Args:
        single_column: Whether the classifier has one sigmoid for two classes.
        task: The name of the classifier's task.
    """

    def __init__(
        self, single_column: bool = False, task: str = "multiclass", **kwargs: Any
    ) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.single_column, self.supports_masking = single_column, True
        self._task = get_task_class(task)(num_columns=1 if single_column else 2)
        self.activation = keras.activations.get("sigmoid" if self._task.uses_sigmoid else "softmax")

    @classmethod
    def from_task(cls, task: Task) -> Self:
        return cls(task.num_columns == 1, task.name)

    def call(self, logits: Tensor) -> Tensor:
        if self._task.uses_sigmoid:
            return self.activation(self._task.to_outputs(logits, from_logits=True))
        return self._task.to_outputs(self.activation(logits), from_logits=False)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"single_column": self.single_column, "task": self._task.name}
