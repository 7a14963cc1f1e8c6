"""Summary statistics of a model's inputs and hidden activations."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_aradals.data.batches import count_rows, take_rows
from keras_aradals.models.inputs import PROBE_ROWS
from keras_aradals.models.logits import Logits
from keras_aradals.ood.sources import (
    INPUT_TYPE,
    FeatureSource,
    capture_first_outputs,
    index_layers,
    select_input_sources,
    select_layer_sources,
)
from keras_aradals.predictions.base import MAX_BATCH_SCORES
from keras_aradals.utils.types import Array, Nest, Tensor

_GROUP_WIDTH = 64
_BATCH_SIZE = 32


@keras.saving.register_keras_serializable("keras_aradals")
class HiddenFeatures(keras.Model):
    """A classifier's logits, and finite features of shape `(samples, groups, 64)`.

    A source that gives a vector is one group. An image or a sequence is two: the square roots of
    each channel's mean and standard deviation. As with `Logits`, a call takes what the classifier's
    call takes, and `predict_batch` takes what its `predict` takes.
    """

    def __init__(
        self, logits_model: Logits, sources: Sequence[Sequence[Any]], **kwargs: Any
    ) -> None:
        super().__init__(**{"dtype": "float32", "autocast": False} | kwargs)
        self.logits_model, self.run_eagerly = logits_model, logits_model.model.run_eagerly
        # Keras would replace a list of tuples by its tracked containers.
        self._encoded_sources = " ".join(":".join(map(str, source)) for source in sources)

    @property
    def sources(self) -> list[FeatureSource]:
        fields = (source.split(":") for source in self._encoded_sources.split())
        return [FeatureSource(name, int(index), int(stride)) for name, index, stride in fields]

    @property
    def has_hidden_sources(self) -> bool:
        return any(source.layer_type != INPUT_TYPE for source in self.sources)

    @classmethod
    def from_inputs(cls, logits_model: Logits, x: Nest) -> Self:
        """Select the sources by running a few rows of the batch `x`. There may be none."""
        rows = logits_model.preprocess_batch(take_rows(x, slice(PROBE_ROWS)))
        input_sources = select_input_sources(logits_model.model, rows)
        model = cls(logits_model, input_sources + select_layer_sources(logits_model, rows))
        try:
            model.predict_batch(take_rows(x, slice(1)))
        except Exception:
            # A tensor cannot leave a compiled loop or branch. Each backend raises another type.
            return cls(logits_model, input_sources)
        return model

    def build(self, input_shape: Any) -> None:
        self.built = True

    def call(self, inputs: Nest, training: bool | None = None) -> tuple[Tensor, ...]:
        return self.compute_outputs(inputs, training)[:2]

    def compute_outputs(self, inputs: Nest, training: bool | None = None) -> tuple[Tensor, ...]:
        """Return the logits, the features, and the logits' padding mask or else None."""
        all_layers = index_layers(self.logits_model.model)
        keys = [source[:2] for source in self.sources if source.layer_type != INPUT_TYPE]
        with capture_first_outputs({key: all_layers[key] for key in keys}) as outputs:
            logits, mask = self.logits_model.compute_logits_and_mask(inputs, training)
        outputs |= {(INPUT_TYPE, i): leaf for i, leaf in enumerate(keras.tree.flatten(inputs))}
        values = [(outputs[source[:2]], source.stride) for source in self.sources]
        # Without any source, one constant group keeps the shapes valid.
        values = values or [(ops.zeros((ops.shape(logits)[0], 1)), 0)]
        return logits, ops.stop_gradient(_compute_features(values)), mask

    def compute_output_spec(self, inputs: Nest, **kwargs: Any) -> tuple[Any, Any]:
        logits = self.logits_model.compute_output_spec(inputs)
        num_groups = max(1, sum(2 if source.stride else 1 for source in self.sources))
        return logits, keras.KerasTensor((logits.shape[0], num_groups, _GROUP_WIDTH))

    def predict_batch(self, x: Nest) -> tuple[Array, Array]:
        """Return the logits and the features of a batch of arrays."""
        count, results = count_rows(x), []
        size = min(_BATCH_SIZE, max(1, MAX_BATCH_SCORES // max(1, self.logits_model.output_size)))
        for start in range(0, count, size):
            # The last batch wraps around, so that only one batch size is compiled.
            rows = take_rows(x, np.arange(start, start + size) % count)
            results.append(self.predict_on_batch(self.logits_model.preprocess_batch(rows)))
        logits, features = (np.concatenate(arrays)[:count] for arrays in zip(*results, strict=True))
        return logits, features

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "view": keras.saving.serialize_keras_object(self.logits_model),
            "sites": [list(source) for source in self.sources],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        logits_model = keras.saving.deserialize_keras_object(config["view"])
        return cls(logits_model, config["sites"], name=config["name"])


def _compute_features(values: Sequence[tuple[Tensor, int]]) -> Tensor:
    """Return the features of `(tensor, stride)` pairs, in few operations on small tensors."""
    groups: list[Tensor] = []
    exponents: list[float] = []
    for tensor, stride in values:
        groups += _compute_moments(tensor, stride)
        # Roots make both moments about normal, and a nearly dead channel no outlier.
        exponents += [0.5, 0.25] if stride else [1.0]
    padded = [ops.pad(group, [(0, 0), (0, _GROUP_WIDTH - ops.shape(group)[1])]) for group in groups]
    moments = ops.stack(padded, axis=1)
    # A model may impute the NaN values of its inputs.
    moments = ops.where(ops.abs(moments) < np.inf, moments, 0.0)
    return ops.sign(moments) * ops.power(ops.abs(moments), np.array(exponents, "float32")[:, None])


def _compute_moments(values: Tensor, stride: int) -> list[Tensor]:
    """Return the channels' means and variances, or for `stride=0` the vector itself."""
    rank = len(values.shape)
    if rank > 3 and keras.config.image_data_format() == "channels_first":
        values = ops.moveaxis(values, 1, -1)
    axes = tuple(range(1, rank - 1))
    for axis in axes if stride > 1 else ():
        # On TensorFlow's CPU kernels this is several times faster than a slice with a step.
        indices = ops.arange(0, ops.shape(values)[axis], stride, dtype="int32")
        values = ops.take(values, indices, axis=axis)
    values = ops.cast(values[..., :_GROUP_WIDTH], "float32")
    return [ops.mean(values, axes), ops.var(values, axes)] if stride else [values]
