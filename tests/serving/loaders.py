"""Three independent ways to run an export: TensorFlow in Python, its C++ loader, and OpenVINO."""

import json
import sys

import numpy as np
import pytest
import tensorflow as tf
from helpers import SCRIPTS, run_python
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel


def read_meta_graph(directory):
    (graph,) = SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs
    return graph


def read_warmup_requests(directory):
    """Parse the warm-up file with TF Serving's own protocol buffers."""
    log = pytest.importorskip("tensorflow_serving.apis.prediction_log_pb2").PredictionLog
    path = directory / "assets.extra" / "tf_serving_warmup_requests"
    records = tf.data.TFRecordDataset(str(path))
    requests = [log.FromString(record.numpy()).predict_log.request for record in records]
    return {
        request.model_spec.signature_name: {
            name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()
        }
        for request in requests
    }


def run_in_python(directory, signature="serving_default", **inputs):
    loaded = tf.saved_model.load(str(directory))
    tensors = {name: tf.constant(values) for name, values in inputs.items()}
    return {key: value.numpy() for key, value in loaded.signatures[signature](**tensors).items()}


def run_in_cpp(directory, x, signature="serving_default"):
    """Return the flat outputs for float32 `x` or a list of bytes, from a process without oneDNN."""
    definition = read_meta_graph(directory).signature_def[signature]
    path = directory.parent / "x.npy"
    np.save(path, [contents.hex() for contents in x] if isinstance(x, list) else x)
    (feed,) = definition.inputs.values()
    outputs = json.dumps({key: info.name for key, info in definition.outputs.items()})
    arguments = SCRIPTS / "serve.py", directory, path, feed.name, outputs
    return json.loads(run_python(*arguments, TF_ENABLE_ONEDNN_OPTS="0").stdout)


def run_in_openvino(directory, x):
    # Importing the conversion tools would send telemetry. The runtime does without them.
    sys.modules["openvino.tools"] = sys.modules["openvino_telemetry"] = None
    core = pytest.importorskip("openvino").Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    outputs = core.compile_model(core.read_model(str(directory)), "CPU", settings)(x)
    names = read_meta_graph(directory).signature_def["serving_default"].outputs
    return {name: outputs[name] for name in names}
