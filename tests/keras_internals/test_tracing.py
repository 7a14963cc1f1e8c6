"""What `use_portable_operations` assumes of Keras. A failure names what Keras has changed."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import only_tensorflow, to_numpy
from keras import layers, ops

from keras_aradals.keras_internals.tracing import use_portable_operations

pytestmark = [pytest.mark.core, only_tensorflow]


def trace_operations(function, x):
    return tf.function(function, autograph=False).get_concrete_function(x).graph.get_operations()


@pytest.mark.parametrize("layer_type", [layers.LSTM, layers.GRU])
def test_recurrent_layer_reads_use_cudnn_at_each_call(layer_type):
    model, x = (
        keras.Sequential([keras.Input((3, 2)), layer_type(2, activation="relu")]),
        tf.ones((1, 3, 2)),
    )
    # cuDNN has no such activation, so a layer that insists on it fails even beside a GPU.
    model.layers[0].use_cudnn = True
    with use_portable_operations(model):
        assert model(x).shape == (1, 2)
    with pytest.raises(ValueError, match="cuDNN"):
        model(x)


@pytest.mark.parametrize(
    ("layer_type", "sizes"),
    [(layers.Conv2D, (2, 2)), (layers.DepthwiseConv2D, (2,)), (layers.AveragePooling2D, (2,))],
)
def test_window_layer_reads_data_format_at_each_call(layer_type, sizes):
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 6)).astype("float32")
    first = keras.Sequential(
        [keras.Input(x.shape[1:]), layer_type(*sizes, data_format="channels_first")]
    )
    last = keras.Sequential([keras.Input((4, 6, 3)), layer_type(*sizes)])
    last.set_weights(first.get_weights())
    with use_portable_operations(first):
        assert not any(
            "NCHW" in str(operation.node_def)
            for operation in trace_operations(lambda x: first(x), x)
        )
        result = to_numpy(first(x))
    expected = np.moveaxis(to_numpy(last(np.moveaxis(x, 1, -1))), -1, 1)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_portable_argmax_needs_no_bitcast():
    x = tf.constant([[0.5, 2.0, 2.0], [-1.0, -3.0, -2.0]])
    with use_portable_operations(keras.Sequential()):
        assert "Bitcast" not in {
            operation.type for operation in trace_operations(lambda x: ops.argmax(x, 1), x)
        }
        assert to_numpy(ops.argmax(x, 1)).tolist() == [1, 0]
