"""The served functions: from a request, through the network, to the response."""

from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_aradals.data.image_decoding import decode_image, require_complete
from keras_aradals.models.preprocessing import (
    get_preprocessor,
    list_preprocessor_layers,
    run_preprocessor,
)
from keras_aradals.serving.conversion import convert_network, find_lookup_tables, trace_function
from keras_aradals.serving.image_input import ImageInput
from keras_aradals.serving.inputs import RequestInputs
from keras_aradals.serving.network import ServingNetwork
from keras_aradals.serving.response import ResponseBuilder
from keras_aradals.utils.types import Nest, Tensor

DEFAULT_SIGNATURE, IMAGE_SIGNATURE = "serving_default", "image_bytes"


def write_saved_model(
    network: ServingNetwork,
    inputs: RequestInputs,
    image_input: ImageInput | None,
    response_builder: ResponseBuilder,
    temporary_directory: Path,
) -> Path:
    """Write a SavedModel that runs any preprocessor and `network`, and return its directory."""
    module, model = tf.Module(), network.logits_model.model
    module.network = convert_network(network, temporary_directory)

    def serve_arrays(*leaves: Tensor) -> dict[str, Tensor]:
        x = keras.tree.pack_sequence_as(inputs.structure, leaves)
        x = run_preprocessor(get_preprocessor(model), x)
        outputs = module.network.run(*_flatten_like(network.inputs, x))
        return response_builder.build_response(network.logits_model.task, list(leaves), outputs)

    specs = [tf.TensorSpec(leaf.shape, leaf.dtype, name) for name, leaf in inputs.by_name.items()]
    signatures = {DEFAULT_SIGNATURE: trace_function(serve_arrays, specs)}
    if image_input is not None:
        serve_files = partial(_serve_files, signatures[DEFAULT_SIGNATURE], image_input)
        spec = tf.TensorSpec([None], tf.string, IMAGE_SIGNATURE)
        signatures[IMAGE_SIGNATURE] = trace_function(serve_files, [spec])
    # A tokenizer may create its tables only when it is traced.
    module.tables = find_lookup_tables(list_preprocessor_layers(model))
    directory = temporary_directory / "model"
    tf.saved_model.save(module, str(directory), signatures)
    return directory


def _serve_files(serve_arrays: Any, image_input: ImageInput, files: Tensor) -> dict[str, Tensor]:
    def decode_file(index: Tensor) -> Tensor:
        name = tf.strings.join(["Image", tf.as_string(index), "(counting from 0)"], " ")
        contents = require_complete(files[index], name)
        size, channels = image_input.size, image_input.channels
        return decode_image(contents, size, channels, image_input.resize_mode, name)

    images = tf.map_fn(decode_file, tf.range(tf.size(files)), fn_output_signature=tf.float32)
    (low, high), dtype = image_input.pixel_range, image_input.dtype
    images = images / (255 / (high - low)) + low
    images = tf.cast(images if "float" in dtype else tf.round(images), dtype)
    if image_input.channel_axis is None:
        images = images[..., 0]
    elif image_input.channel_axis == 0:
        images = tf.transpose(images, [0, 3, 1, 2])
    return serve_arrays(images)


def _flatten_like(inputs: Nest, x: Nest) -> list[Tensor]:
    """Return the tensors of `x` in the order and dtypes of `inputs`, which may have fewer."""
    by_path = dict(keras.tree.flatten_with_path(x))
    return [tf.cast(by_path[path], v.dtype) for path, v in keras.tree.flatten_with_path(inputs)]
