from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build_mlp, only_tensorflow, run_python, to_numpy
from keras import layers
from serving.loaders import run_in_cpp, run_in_python

import keras_aradals as ka
from keras_aradals.serving import operations

pytestmark = [pytest.mark.once, only_tensorflow]


def build_classifier(shape, *stack):
    head = [layers.Flatten(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input(shape), *stack, *head])


def test_export_recurrent_layers_beside_gpu_avoids_cudnn(tmp_path, monkeypatch):
    model = build_classifier(
        (4, 2), layers.Bidirectional(layers.LSTM(3, return_sequences=True)), layers.GRU(3)
    )
    x = np.random.default_rng(0).normal(size=(5, 4, 2)).astype("float32")
    expected = to_numpy(model(x))
    # Keras picks cuDNN if this lists a GPU. Eager calls must still run here, so only traces see it.
    list_devices, gpu = tf.config.list_logical_devices, SimpleNamespace(device_type="GPU")
    monkeypatch.setattr(
        tf.config,
        "list_logical_devices",
        lambda *a: [gpu] if tf.inside_function() else list_devices(*a),
    )
    traced = tf.function(lambda x: model(x), autograph=False).get_concrete_function(x)
    assert any(item.type.startswith("CudnnRNN") for item in traced.graph.get_operations())
    directory = ka.export(model, tmp_path)
    assert b"CudnnRNN" not in (directory / "saved_model.pb").read_bytes()
    np.testing.assert_allclose(
        run_in_python(directory, inputs=x)["probabilities"], expected, atol=1e-5
    )
    assert model.layers[1].use_cudnn == "auto"


def test_export_grouped_and_channels_first_convolutions_need_no_xla(tmp_path):
    channels_first = {"data_format": "channels_first"}
    model = build_classifier(
        (5, 6, 4),
        layers.Conv2D(4, 2, groups=2),
        layers.Conv2D(2, 2, **channels_first),
        layers.AveragePooling2D(2, 1, **channels_first),
        layers.Reshape((2, 6)),
        layers.Conv1D(3, 2, padding="causal", **channels_first),
    )
    x = np.random.default_rng(0).normal(size=(3, 5, 6, 4)).astype("float32")
    traced = tf.function(lambda x: model(x), autograph=False).get_concrete_function(x)
    assert "_XlaMustCompile" in str(traced.graph.as_graph_def())
    directory = ka.export(model, tmp_path)
    assert b"_XlaMustCompile" not in (directory / "saved_model.pb").read_bytes()
    result = run_in_cpp(directory, x)["probabilities"]
    np.testing.assert_allclose(result, to_numpy(model(x)).ravel(), atol=1e-5)


@pytest.mark.parametrize("call", [tf.numpy_function, tf.py_function])
def test_export_python_call_is_refused(call, tmp_path):
    layer = layers.Lambda(lambda x: tf.reshape(call(np.tanh, [x], x.dtype), (-1, 3)), (3,))
    with pytest.raises(ValueError, match=r"PyFunc.*calls Python"):
        ka.export(keras.Sequential([build_mlp(), layer]), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "layout", "reason"),
    [
        ("CudnnRNNV3", b"", "only on a GPU"),
        ("DepthwiseConv2dNative", b"NCHW", "channels first"),
        ("IO>DecodeWebP", b"", "does not link"),
    ],
)
def test_adapt_to_server_missing_operation_is_refused(name, layout, reason, tmp_path):
    saved = operations.SavedModel()
    node = saved.meta_graphs.add().graph_def.library.function.add().node_def.add(op=name)
    node.attr["data_format"].s = layout
    (tmp_path / "saved_model.pb").write_bytes(saved.SerializeToString())
    with pytest.raises(ValueError, match=f"{name}.*{reason}"):
        operations.adapt_to_server(tmp_path)


@pytest.mark.hub
def test_adapt_to_server_accepts_every_tensorflow_text_operation(tmp_path):
    code = """
from tensorflow.python.framework.kernels import get_all_registered_kernels as kernels
before = {item.op for item in kernels().kernel}
import tensorflow_text
print(*{item.op for item in kernels().kernel} - before)"""
    saved, names = operations.SavedModel(), run_python("-c", code).stdout.split()
    nodes = saved.meta_graphs.add().graph_def.node
    nodes.extend(tf.compat.v1.NodeDef(op=name) for name in names)
    (tmp_path / "saved_model.pb").write_bytes(saved.SerializeToString())
    assert "FastWordpieceTokenizeWithOffsets" in names
    operations.adapt_to_server(tmp_path)
