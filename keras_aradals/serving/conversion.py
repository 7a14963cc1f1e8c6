"""Converting a network of any Keras backend to TensorFlow operations that run on a CPU."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.keras_internals.tracing import use_portable_operations
from keras_aradals.monitoring.profile import ReferenceProfile
from keras_aradals.serving.network import ServingNetwork

# The names within a temporary directory by which the two processes communicate.
_MODEL_FILE, _PROFILE_FILE, _MODULE_DIRECTORY = "network.keras", "monitor.npz", "network"


def convert_network(network: ServingNetwork, temporary_directory: Path) -> Any:
    """Return a module whose `run` is `network.compute_outputs`."""
    if keras.backend.backend() == "tensorflow":
        return _create_module(network)
    if (error_text := _write_in_subprocess(network, temporary_directory)) is not None:
        if keras.backend.backend() != "jax":
            raise ValueError(
                "The model could not be loaded on TensorFlow, which writes the SavedModel. If it "
                "has custom layers, save it, load it with KERAS_BACKEND=tensorflow and export it "
                f"there. The error was: {error_text.strip()[-300:]}"
            )
        _write_with_jax2tf(network, temporary_directory / _MODULE_DIRECTORY)
    return tf.saved_model.load(str(temporary_directory / _MODULE_DIRECTORY))


def trace_function(function: Any, specs: list[tf.TensorSpec]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def find_lookup_tables(layers: list[keras.Layer]) -> list[Any]:
    """Return the resources in the attributes of `layers`, which a SavedModel must track."""
    return _find_resources([vars(layer) for layer in layers])


def _find_resources(value: Any) -> list[Any]:
    # `keras.tree.flatten` would sort the keys, and a trained model has keys that cannot be sorted.
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [resource for item in items for resource in _find_resources(item)]
    types = tf.Module, tf.saved_model.experimental.TrackableResource
    # A loaded SavedModel has neither type, and may hold tables too.
    return [value] if isinstance(value, types) or hasattr(value, "signatures") else []


def _get_specs(network: ServingNetwork) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in keras.tree.flatten(network.inputs)]


def _create_module(network: ServingNetwork) -> tf.Module:
    """Keras's `ExportArchive` would trace each nested model again, and keep unused weights."""
    module = tf.Module()
    with use_portable_operations(network.logits_model):
        module.run = trace_function(network.compute_outputs, _get_specs(network))
    module.weights = list(module.run.variables)
    module.tables = find_lookup_tables(list_layers(network.logits_model))
    return module


def _write_with_jax2tf(network: ServingNetwork, directory: Path) -> None:
    """Convert to XLA in this process, which is the only one that knows custom layers."""
    archive, specs = keras.export.ExportArchive(), _get_specs(network)
    with use_portable_operations(network.logits_model):
        archive.track(network.logits_model)
        options = {"with_gradient": False}
        archive.add_endpoint("run", network.compute_outputs, specs, jax2tf_kwargs=options)
        archive.write_out(str(directory), verbose=False)


def _write_in_subprocess(network: ServingNetwork, directory: Path) -> str | None:
    """Run `_convert_files` on the TensorFlow backend. Return the text of any error."""
    model = keras.Model(network.inputs, network.logits_model(network.inputs))
    try:
        model.save(directory / _MODEL_FILE)
    except (NotImplementedError, TypeError) as error:
        return str(error)
    if network.profile is not None:
        network.profile.save(directory / _PROFILE_FILE)
    code = (
        f"import sys, {__name__} as m; m._convert_files(sys.argv[1], {network.with_uncalibrated})"
    )
    environment = os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"}
    command = [sys.executable, "-c", code, str(directory)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return result.stderr if result.returncode else None


def _convert_files(directory: str, with_uncalibrated: bool) -> None:
    model = keras.saving.load_model(Path(directory, _MODEL_FILE), compile=False)
    profile_path = Path(directory, _PROFILE_FILE)
    profile = ReferenceProfile.load(profile_path) if profile_path.exists() else None
    network = ServingNetwork(model.layers[-1], model.input, profile, with_uncalibrated)
    module_path = str(Path(directory, _MODULE_DIRECTORY))
    tf.saved_model.save(_create_module(network), module_path, signatures={})
