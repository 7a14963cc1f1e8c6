"""The inputs of a request: those of the model's `predict`, under names that are stable."""

import re
from typing import Any

import keras

from keras_aradals.calibration.prediction_model import CalibratedPredictions
from keras_aradals.data.batches import count_rows, is_dataset, is_text, to_numpy
from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.models.inputs import (
    create_dummy_array,
    create_input,
    get_declared_inputs,
    match_input_columns,
)
from keras_aradals.models.preprocessing import get_preprocessor
from keras_aradals.tasks.base import shapes_match
from keras_aradals.utils.types import Array, Nest

# TF Serving's REST API cannot parse these dtypes.
_REQUEST_DTYPES = {"float16": "float32", "bfloat16": "float32", "uint16": "int32"}
# Keras numbers these names through the whole process, so they change from run to run.
_AUTOMATIC_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?")


class RequestInputs:
    """The inputs of a request.

    Attributes:
        structure: Symbolic tensors, nested as `predict` takes them.
        by_name: The same tensors by their names in the signature, in the order of `flatten`.
        warmup: The user's batch, nested as `structure`, or None.
    """

    def __init__(self, model: keras.Model, warmup: Any) -> None:
        if is_dataset(warmup):
            raise TypeError(
                f"`warmup` must be one batch of inputs. Received: a {type(warmup).__name__}. "
                "Take the inputs of its first batch."
            )
        self._model, batch = model, to_numpy(match_input_columns(model, warmup))
        self.structure = keras.tree.map_structure(_to_request_input, _get_raw_inputs(model, batch))
        leaves = keras.tree.flatten(self.structure)
        self.by_name = dict(zip(_create_names(self.structure), leaves, strict=True))
        self.warmup = None if batch is None else self._validate_warmup(batch)

    def create_request(self, x: Nest) -> dict[str, Array]:
        return dict(zip(self.by_name, keras.tree.flatten(x), strict=True))

    def create_dummy_inputs(self) -> Nest:
        """Create a few rows, which the model may reject: it may need other sizes or values."""
        rows = keras.tree.map_structure(create_dummy_array, self.structure)
        if isinstance(self._model, CalibratedPredictions) and rows.shape[-1] > 1:
            return rows / rows.sum(axis=-1, keepdims=True)
        return rows

    def _validate_warmup(self, batch: Nest) -> Nest:
        inputs = keras.tree.flatten_with_path(self.structure)
        keys = [path if isinstance(self.structure, dict) else (leaf.name,) for path, leaf in inputs]
        leaves = keras.tree.flatten(batch)
        # As in `predict`, a dict is matched by the inputs' keys or names, and a list by order.
        if isinstance(batch, dict) or (len(keys) > 1 and isinstance(self.structure, dict)):
            arrays = dict(keras.tree.flatten_with_path(batch))
            leaves = [arrays[key] for key in keys if key in arrays]
        if len(leaves) != len(keys):
            received = f"the keys {list(batch)}" if isinstance(batch, dict) else "no such keys"
            names = list(map(_format_path, keys))
            raise ValueError(
                f"`warmup` must hold one array for each of the inputs {names}. "
                f"Received: {received}. Pass a dict with these names."
            )
        pairs = zip(self.by_name.items(), leaves, strict=True)
        leaves = [_conform_array(values, name, leaf) for (name, leaf), values in pairs]
        if not count_rows(leaves):
            raise ValueError("`warmup` must hold at least one sample. Received: an empty batch.")
        return keras.tree.pack_sequence_as(self.structure, leaves)


def _get_raw_inputs(model: keras.Model, batch: Nest | None) -> Nest:
    """Return symbolic tensors for what `model.predict` takes."""
    if (declared := _get_declared_raw_inputs(model, batch is not None)) is not None:
        return declared
    if batch is not None:
        return keras.tree.map_structure(
            lambda array: create_input(array.astype(object) if is_text(array) else array), batch
        )
    shape: Any = (model.get_build_config() or {}).get("input_shape")
    is_single = isinstance(shape, list | tuple) and shape and not keras.tree.is_nested(shape[0])
    if not is_single or get_preprocessor(model) is not None:
        raise ValueError(
            "The model does not declare its inputs. Pass a batch of them as `warmup`, or wrap the "
            "model, as in `inputs = keras.Input(shape)` and `keras.Model(inputs, model(inputs))`."
        )
    return keras.Input(shape[1:])


def _get_declared_raw_inputs(model: keras.Model, has_warmup: bool) -> Nest | None:
    preprocessor: Any = get_preprocessor(model)
    declared = get_declared_inputs(model)
    if preprocessor is None:
        return declared
    if not isinstance(preprocessor, keras.Layer):
        # Every member of an ensemble gets the same raw inputs, so the most static shape applies.
        members = next(layer.members for layer in list_layers(model) if hasattr(layer, "members"))
        candidates = [_get_declared_raw_inputs(member, has_warmup) for member in members]
        return min(
            (inputs for inputs in candidates if inputs is not None),
            key=lambda inputs: keras.tree.flatten(inputs)[0].shape.count(None),
            default=None,
        )
    if getattr(preprocessor, "tokenizer", None) is not None:
        # The warm-up batch may show that the model takes pairs of texts.
        return None if has_warmup else keras.Input((), dtype="string")
    if not hasattr(preprocessor, "image_converter") or not isinstance(declared, keras.KerasTensor):
        return None
    converter = preprocessor.image_converter
    if converter is None or converter.image_size is None:
        return declared
    if converter.data_format == "channels_first":
        return keras.Input((declared.shape[1], None, None))
    return keras.Input((None, None, declared.shape[-1]))


def _to_request_input(leaf: keras.KerasTensor) -> keras.KerasTensor:
    dtype = _REQUEST_DTYPES.get(leaf.dtype, leaf.dtype)
    return keras.KerasTensor((None, *leaf.shape[1:]), dtype, name=leaf.name)


def _format_path(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _create_names(structure: Nest) -> list[str]:
    entries = keras.tree.flatten_with_path(structure)
    if isinstance(structure, dict):
        names = [_format_path(path) for path, _ in entries]
    elif len(entries) == 1:
        return ["inputs"]
    else:
        names = ["" if _AUTOMATIC_NAME.fullmatch(leaf.name) else leaf.name for _, leaf in entries]
    # TensorFlow takes only these characters in a name, and ignores case when it compares two.
    names = [re.sub(r"^[^A-Za-z0-9]+|[^A-Za-z0-9]+$", "", name) for name in names]
    names = [re.sub(r"[^A-Za-z0-9_.-]+", "_", name) for name in names]
    lowercase = [name.lower() for name in names]
    return [
        name if name and lowercase.count(name.lower()) == 1 else f"{name or 'input'}_{index}"
        for index, name in enumerate(names)
    ]


def _conform_array(values: Array, name: str, leaf: keras.KerasTensor) -> Array:
    """Cast `values` to the input's dtype. As in Keras, a last axis of size 1 is optional."""
    original_shape = values.shape
    if values.ndim == leaf.ndim - 1 and leaf.shape[-1] == 1:
        values = values[..., None]
    elif values.ndim == leaf.ndim + 1 and original_shape[-1] == 1:
        values = values[..., 0]
    is_string = leaf.dtype == "string"
    has_wrong_dtype = values.dtype.kind != "O" and is_text(values) != is_string
    if has_wrong_dtype or not shapes_match(leaf.shape, values.shape):
        raise ValueError(
            f"`warmup` must be a batch for the input `{name}`, which takes {leaf.dtype} of shape "
            f"{leaf.shape}. Received: {values.dtype} of shape {original_shape}. "
            "Pass what `predict` takes, such as `x[:1]`."
        )
    return values.astype(object if is_string else leaf.dtype, copy=False)
