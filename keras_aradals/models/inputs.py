"""The inputs that a model's call takes, after any preprocessor."""

from typing import Any

import keras
import numpy as np

from keras_aradals.utils.types import Array, Nest

# The number of rows on which a model is run eagerly to inspect it.
PROBE_ROWS = 8
# The size of a dynamic axis in dummy inputs. Every model of `keras.applications` accepts it.
_DUMMY_AXIS_SIZE = 96
_NUM_DUMMY_ROWS = 4


def get_declared_inputs(model: keras.Model) -> Nest | None:
    """Return the symbolic inputs of a functional, sequential or wrapping model, if it has any."""
    if isinstance(model, keras.Sequential):
        return model.inputs[0] if getattr(model, "inputs", None) else None
    if isinstance(model, keras.Function):
        return model.input
    return model.get_declared_inputs() if hasattr(model, "get_declared_inputs") else None


def create_input(template: Any, name: str | None = None) -> keras.KerasTensor:
    """Create an `Input` with the sample shape and dtype of a symbolic input or an array."""
    if isinstance(template, keras.KerasTensor):
        return keras.Input(template.shape[1:], dtype=template.dtype, name=name or template.name)
    dtype = {"f": "float32", "O": "string", "U": "string"}.get(template.dtype.kind)
    return keras.Input(template.shape[1:], dtype=dtype or template.dtype.name, name=name)


def create_inputs(templates: Nest) -> Nest:
    """Apply `create_input` to a structure. Keras expects a flat dict's keys as the names."""
    if isinstance(templates, dict) and not any(map(keras.tree.is_nested, templates.values())):
        return {key: create_input(template, key) for key, template in templates.items()}
    return keras.tree.map_structure(create_input, templates)


def create_dummy_array(template: keras.KerasTensor) -> Array:
    shape = (_NUM_DUMMY_ROWS, *(size or _DUMMY_AXIS_SIZE for size in template.shape[1:]))
    if template.dtype == "string":
        return np.full(shape, "A good example, and a short one.", object)
    if "float" in template.dtype:
        return np.random.default_rng(0).random(shape).astype(template.dtype)
    # 1 is an index into any embedding, and a mask that hides nothing.
    return np.ones(shape, template.dtype)


def create_dummy_inputs(inputs: Nest | None) -> Nest | None:
    """Create rows for symbolic `inputs`, if all are numeric and have a static shape."""
    leaves = keras.tree.flatten(inputs)
    if inputs is None or any(None in leaf.shape[1:] or leaf.dtype == "string" for leaf in leaves):
        return None
    return keras.tree.map_structure(create_dummy_array, inputs)


def match_input_columns(model: keras.Model, x: Any) -> Any:
    """Split a data frame into a model's named inputs. Any other `x` is returned as it is."""
    inputs = get_declared_inputs(model) if hasattr(x, "columns") else None
    if isinstance(inputs, dict):
        names = {key: key for key in inputs}
    elif isinstance(inputs, list | tuple) and len(inputs) > 1:
        names = type(inputs)(leaf.name for leaf in inputs)  # type: ignore[assignment]
    else:
        return x
    if missing := [name for name in keras.tree.flatten(names) if name not in x.columns]:
        raise ValueError(
            "The data frame must have a column for each of the model's inputs. Received: no "
            f"column for {missing!r:.200} among {list(x.columns)!r:.200}. Rename the columns, or "
            "pass a dict of arrays."
        )

    def read_column(leaf: keras.KerasTensor, name: str) -> Any:
        values = x[name].to_numpy(object if leaf.dtype == "string" else leaf.dtype)
        return values.reshape(-1, *[1] * (len(leaf.shape) - 1))

    return keras.tree.map_structure(read_column, inputs, names)
