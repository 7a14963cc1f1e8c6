"""A calibrated model whose inputs are another model's predictions."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_aradals.calibration.layers import register_layer
from keras_aradals.data.batches import is_dataset
from keras_aradals.models.activations import ActivationRecord
from keras_aradals.ood.serialization import register_as
from keras_aradals.predictions.arrays import read_array
from keras_aradals.tasks.inference import get_task_class
from keras_aradals.utils.types import Array, Tensor

INPUT_LAYER_NAME = "given"


@register_as("GivenLogits")
class PredictionLogits(keras.layers.Layer):
    """Converts predictions to logits, and stores the column order of a data frame."""

    def __init__(
        self, from_logits: bool, columns: list[str] | None, task: str = "multiclass", **kwargs: Any
    ) -> None:
        super().__init__(**{"dtype": "float32", "name": INPUT_LAYER_NAME} | kwargs)
        self.from_logits, self.columns, self.task_name = from_logits, tuple(columns or ()), task

    def call(self, predictions: Tensor) -> Tensor:
        task = get_task_class(self.task_name)(predictions.shape[-1])
        # The copy drops the logits that Keras caches on a softmax's output. The fit never saw them.
        return ActivationRecord().to_logits(ops.multiply(predictions, 1), self.from_logits, task)

    def get_config(self) -> dict[str, Any]:
        settings = {"from_logits": self.from_logits, "columns": list(self.columns)}
        return super().get_config() | settings | {"task": self.task_name}


@register_layer
class CalibratedPredictions(keras.Model):
    """A functional model whose `predict` validates its rows and orders a data frame's columns."""

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(x if is_dataset(x) else self._read_inputs(x), *args, **kwargs)

    def _read_inputs(self, x: Any) -> Array:
        layer, num_columns = self.get_layer(INPUT_LAYER_NAME), self.input_shape[-1]
        if num_columns == 1 and np.ndim(x) == len(self.input_shape) - 1 > 1:
            x = np.asarray(x)[..., None]
        batch = read_array(x, layer.from_logits, list(layer.columns), task=layer.task_name)
        task = get_task_class(layer.task_name)(num_columns)
        if batch.task.num_names != task.num_names:
            raise ValueError(
                f"The predictions must have the {task.num_names} classes that were calibrated. "
                f"Received: {batch.task.num_names} classes."
            )
        outputs = task.to_outputs(batch.unflatten(batch.scores), layer.from_logits)
        return outputs.astype(np.float32, copy=False)
