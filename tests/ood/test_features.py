import keras
import numpy as np
import pytest
from helpers import build_linear_model, to_numpy
from keras import layers, ops

from keras_aradals.models.logits import Logits
from keras_aradals.ood.features import HiddenFeatures


def create_hidden_features(model, shape):
    x = np.random.default_rng(0).random((5, *shape), np.float32)
    return HiddenFeatures.from_inputs(Logits(model), x), x


@pytest.mark.core
def test_features_nested_backbone_are_channel_moments():
    convolution = layers.Conv2D(70, 3, activation="relu")
    backbone = keras.Sequential([convolution, layers.GlobalMaxPooling2D(), layers.Dense(5, "tanh")])
    model = keras.Sequential([keras.Input((19, 19, 3)), backbone, layers.Dense(3, "softmax")])
    hidden, x = create_hidden_features(model, (19, 19, 3))
    logits, features = hidden.predict_batch(x)
    maps = to_numpy(convolution(x))[:, ::2, ::2, :64]
    # Saved models hold these indices, so they must not change with Keras's order of layers.
    assert hidden.sources == [("input", 0, 2), ("Conv2D", 0, 2), ("Dense", 0, 0)]
    np.testing.assert_allclose(to_numpy(ops.softmax(logits)), to_numpy(model(x)), atol=1e-5)
    np.testing.assert_allclose(features[:, 2] ** 2, maps.mean(axis=(1, 2)), atol=1e-5)
    np.testing.assert_allclose(features[:, 3] ** 2, maps.std(axis=(1, 2)), atol=1e-5)
    np.testing.assert_allclose(features[:, 4, :5], to_numpy(backbone(x)), atol=1e-5)
    assert not features[:, 4, 5:].any() and "call" not in vars(convolution)


def create_layers():
    return [*(layers.Dense(4, "tanh") for _ in range(3)), layers.Dense(2)]


def build_branched_model():
    inputs, (left, right, merge, head) = keras.Input((4,)), create_layers()
    return keras.Model(inputs, head(merge(right(inputs) + left(inputs))))


def build_model_with_replaced_head():
    model = keras.Sequential()
    for layer in [keras.Input((4,)), *create_layers()]:
        model.add(layer)
    model.pop()
    model.add(layers.Dense(3))
    return model


def build_nested_model():
    inner = keras.Sequential(create_layers()[:2])
    return keras.Sequential([keras.Input((4,)), inner, *create_layers()])


@pytest.mark.once
@pytest.mark.parametrize(
    "build_model",
    [
        build_branched_model,
        build_model_with_replaced_head,
        build_nested_model,
        lambda: keras.Sequential(create_layers()),
    ],
)
def test_sources_after_loading_are_the_same_layers(build_model, tmp_path):
    hidden, x = create_hidden_features(build_model(), (4,))
    inputs = keras.Input((4,))
    keras.Model(inputs, hidden(inputs)[1]).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(to_numpy(loaded(x)), hidden.predict_batch(x)[1], atol=1e-5)


def test_sources_recurrent_model_exclude_looped_layers():
    stack = [layers.TimeDistributed(layers.Dense(4, "relu")), layers.GRU(5), layers.Dense(2)]
    hidden, _ = create_hidden_features(keras.Sequential([keras.Input((3, 2)), *stack]), (3, 2))
    assert [source.layer_type for source in hidden.sources] == ["input", "TimeDistributed", "GRU"]


def test_predict_batch_layer_in_compiled_branch_gives_logits():
    class BranchingModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner, self.head = layers.Dense(4, "relu"), layers.Dense(2)

        def call(self, x):
            return self.head(ops.cond(ops.max(x) > 0, lambda: self.inner(x), lambda: x))

    model = BranchingModel()
    model.inner.build((None, 4))
    hidden, x = create_hidden_features(model, (4,))
    np.testing.assert_allclose(hidden.predict_batch(x)[0], to_numpy(model(x)), atol=1e-5)


@pytest.mark.once
def test_features_input_of_dynamic_length_are_padded():
    stack = [layers.Reshape((-1, 1)), layers.GlobalMaxPooling1D(), layers.Dense(2)]
    hidden, x = create_hidden_features(keras.Sequential([keras.Input((None,)), *stack]), (70,))
    # After two lengths, TensorFlow traces a function for any length.
    for length in (70, 3, 5):
        features = hidden.predict_batch(x[:, :length])[1][:, 0]
        np.testing.assert_allclose(features[:, :length], x[:, : min(length, 64)], atol=1e-6)
        assert not features[:, length:].any()


@pytest.mark.once
def test_features_linear_model_with_nan_input_are_finite():
    hidden, x = create_hidden_features(build_linear_model(np.eye(3)), (3,))
    x[0, 0] = np.nan
    assert not hidden.has_hidden_sources and np.isfinite(hidden.predict_batch(x)[1]).all()
