"""Selecting the inputs and hidden layers from which OOD features are computed."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from keras_aradals.backend import native
from keras_aradals.data.batches import count_rows, to_tensors
from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.models.hooks import capture_layer_outputs, get_activation
from keras_aradals.models.input_types import InputType, infer_input_type
from keras_aradals.models.logits import Logits
from keras_aradals.ood.distances import MahalanobisDistances
from keras_aradals.utils.types import Nest

type LayerKey = tuple[str, int]

INPUT_TYPE = "input"
_MAX_LAYERS, _MAX_INPUTS = 6, 2
_ACTIVATION_LAYERS = (layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU)
_HEAD_ACTIVATIONS = (keras.activations.linear, keras.activations.softmax, keras.activations.sigmoid)


class FeatureSource(NamedTuple):
    """A layer or an input. Loading a subclassed model changes its layers' names, but not this.

    Attributes:
        layer_type: The name of the layer's class, or "input".
        layer_index: Its index among those of its type.
        stride: The step between the positions that are read, or 0 for a vector.
    """

    layer_type: str
    layer_index: int
    stride: int


def index_layers(model: keras.Model) -> dict[LayerKey, keras.Layer]:
    """Return every layer of `model` under its `(layer_type, layer_index)`."""
    counts: Counter[str] = Counter()
    layers_by_key = {}
    for layer in list_layers(model):
        layer_type = type(layer).__name__
        layers_by_key[layer_type, counts[layer_type]] = layer
        counts[layer_type] += 1
    return layers_by_key


@contextmanager
def capture_first_outputs(
    layers_by_key: Mapping[LayerKey, keras.Layer],
) -> Iterator[dict[LayerKey, Nest]]:
    """Yield a dict that, after the block, has each layer's first output in execution order."""
    keys = {id(layer): key for key, layer in layers_by_key.items()}
    outputs: dict[LayerKey, Nest] = {}
    with capture_layer_outputs(layers_by_key.values()) as calls:
        yield outputs
    for call in calls:
        outputs.setdefault(keys[id(call.operation)], call.output)


def select_input_sources(model: keras.Model, x: Nest) -> list[FeatureSource]:
    """Return the largest numeric inputs of the batch `x`."""
    candidates = [
        (-leaf.size, FeatureSource(INPUT_TYPE, index, _compute_stride(leaf.shape)))
        for index, leaf in enumerate(keras.tree.flatten(x))
        if leaf.ndim > 1 and infer_input_type(model, leaf) in (InputType.IMAGES, InputType.NUMBERS)
    ]
    return [source for _, source in sorted(candidates)[:_MAX_INPUTS]]


def select_layer_sources(logits_model: Logits, x: Nest) -> list[FeatureSource]:
    """Return layers at even depths from the input to the head, after an activation if possible."""
    all_layers = index_layers(logits_model.model)
    loops = (v for v in all_layers.values() if isinstance(v, layers.RNN | layers.Wrapper))
    looped_ids = {id(layer) for loop in loops for layer in list_layers(loop)[1:]}
    candidates = {
        key: layer
        for key, layer in all_layers.items()
        if id(layer) not in looped_ids
        # A calibrated model's distances are lower on its calibration samples than on new ones.
        and not isinstance(layer, keras.Model | layers.Normalization | MahalanobisDistances)
        and (_has_hidden_activation(layer) or layer.weights)
    }
    with capture_first_outputs(candidates) as outputs:
        logits_model(to_tensors(x), training=False)
    head_shapes = [(1,), (logits_model.task.num_columns,)]

    def is_hidden(key: LayerKey, output: Nest) -> bool:
        if not ops.is_tensor(output) or not native.is_concrete(output) or len(output.shape) < 2:
            return False
        is_float = "float" in keras.backend.standardize_dtype(output.dtype)
        is_head = tuple(output.shape[1:]) in head_shapes
        is_inner = _has_hidden_activation(candidates[key]) or not is_head
        return is_float and is_inner and output.shape[0] == count_rows(x)

    hidden_keys = [key for key, output in outputs.items() if is_hidden(key, output)]
    activated_keys = [key for key in hidden_keys if _has_hidden_activation(candidates[key])]
    keys = activated_keys if len(activated_keys) > 1 else hidden_keys
    indices = np.linspace(0, len(keys) - 1, min(len(keys), _MAX_LAYERS)).round().astype(int)
    selected = [keys[index] for index in indices.tolist()]
    return [FeatureSource(name, i, _compute_stride(outputs[name, i].shape)) for name, i in selected]


def _has_hidden_activation(layer: keras.Layer) -> bool:
    activation = get_activation(layer)
    is_function = callable(activation) and not isinstance(activation, keras.Layer)
    is_hidden = is_function and activation not in _HEAD_ACTIVATIONS
    return is_hidden or isinstance(layer, _ACTIVATION_LAYERS)


def _compute_stride(shape: Sequence[int]) -> int:
    if len(shape) < 4:
        return len(shape) - 2
    # A grid of 8 to about 20 pixels a side estimates a channel's moments well enough.
    side = sorted(shape[1:])[-2]
    return max(1, min(side // 8, math.isqrt(side // 2)))
