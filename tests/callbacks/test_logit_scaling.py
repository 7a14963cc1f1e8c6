"""The final logit scaling changes the confidence of one output, and nothing else."""

import keras
import numpy as np
import pytest
from helpers import to_numpy
from keras import layers, ops
from scipy import special

from keras_aradals.callbacks.logit_scaling import LogitScaling

ROWS = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")
IMAGES = np.random.default_rng(0).normal(size=(8, 4, 4, 2)).astype("float32")
SCALE = 0.3


def build_model(head, x=ROWS):
    """Return `head` on top of one hidden layer, with random weights and biases."""
    inputs = keras.Input(x.shape[1:])
    model = keras.Model(inputs, head(layers.Dense(5, "tanh")(inputs)))
    random = np.random.default_rng(1)
    model.set_weights([random.uniform(0.1, 1, w.shape) for w in model.get_weights()])
    return model


def apply_scaling(model, x=ROWS, from_logits=True):
    scaling = LogitScaling(model, x, 0, from_logits)
    scaling.record_scale(SCALE)
    scaling.on_train_end()
    return scaling


def create_mixed_precision_head(hidden):
    logits = layers.Dense(3, dtype="mixed_bfloat16")(hidden)
    return layers.Activation("softmax", dtype="float32")(logits)


def create_upsampling_head(hidden):
    return layers.UpSampling2D(interpolation="bilinear")(layers.Conv2D(3, 1)(hidden))


@pytest.mark.parametrize(
    ("head", "x"),
    [
        pytest.param(lambda h: layers.Dense(3)(h), ROWS, marks=pytest.mark.core, id="dense"),
        pytest.param(lambda h: layers.Dense(3, lora_rank=2)(h), ROWS, id="lora"),
        pytest.param(lambda h: layers.BatchNormalization()(h), ROWS, id="batch_normalization"),
        pytest.param(lambda h: layers.SeparableConv2D(3, 3)(h), IMAGES, id="separable"),
        pytest.param(create_upsampling_head, IMAGES, id="upsampled_convolution"),
    ],
)
def test_scaling_linear_head_multiplies_logits(head, x):
    model = build_model(head, x)
    logits = to_numpy(model(x))
    apply_scaling(model, x)
    np.testing.assert_allclose(to_numpy(model(x)), SCALE * logits, atol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize(
    ("head", "invert", "activate"),
    [
        (create_mixed_precision_head, np.log, lambda z: special.softmax(z, axis=1)),
        (lambda h: layers.Dense(4, "sigmoid")(h), special.logit, special.expit),
    ],
    ids=["mixed_precision", "multilabel"],
)
def test_scaling_probability_output_applies_temperature(head, invert, activate):
    model = build_model(head)
    expected = activate(SCALE * invert(to_numpy(model(ROWS))))
    apply_scaling(model, from_logits=False)
    np.testing.assert_allclose(to_numpy(model(ROWS)), expected, atol=3e-3)


def test_scaling_independent_sibling_output_stays_unchanged():
    model = build_model(lambda h: [layers.Dense(3)(h), layers.Dense(3)(h)])
    logits, sibling = map(to_numpy, model(ROWS))
    apply_scaling(model, x=None)
    np.testing.assert_allclose(to_numpy(model(ROWS)[0]), SCALE * logits, atol=1e-5)
    np.testing.assert_array_equal(to_numpy(model(ROWS)[1]), sibling)


class TiedClassifier(keras.Model):
    """Embeds its input with the transposed kernel of its head."""

    def __init__(self):
        super().__init__()
        self.head = layers.Dense(6)
        self.head.build((None, 5))

    def call(self, x):
        return self.head(ops.tanh(ops.matmul(x, ops.transpose(self.head.kernel))))


def create_dependent_outputs(hidden):
    logits = layers.Dense(3)(hidden)
    return [logits, layers.Dense(1)(logits)]


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: build_model(create_dependent_outputs),
        TiedClassifier,
        lambda: build_model(lambda h: layers.Dense(3, "tanh")(h)),
        lambda: build_model(lambda h: layers.Dense(3, trainable=False)(h)),
    ],
    ids=["dependent_output", "tied_kernel", "nonlinear_head", "frozen_head"],
)
def test_scaling_unverified_head_warns_and_keeps_weights(create_model):
    model = create_model()
    model(ROWS)
    weights = model.get_weights()
    with pytest.warns(UserWarning, match="skipped the final logit scaling by 0.30: no trainable"):
        apply_scaling(model)
    np.testing.assert_equal(model.get_weights(), weights)


@pytest.mark.once
def test_scaling_failed_verification_warns_instead_of_raising():
    with pytest.warns(UserWarning, match="verification raised ValueError"):
        apply_scaling(build_model(layers.Dense(3)), x=IMAGES)


def test_restore_weights_after_enable_lora_restores_weights():
    model = build_model(layers.Dense(3))
    logits = to_numpy(model(ROWS))
    scaling = apply_scaling(model)
    model.layers[-1].enable_lora(2)
    scaling.restore_weights()
    np.testing.assert_array_equal(to_numpy(model(ROWS)), logits)


@pytest.mark.once
def test_restore_weights_after_weights_changed_keeps_them():
    model = build_model(layers.Dense(3))
    scaling = apply_scaling(model)
    model.layers[-1].bias.assign([1.0, 2, 3])
    weights = model.get_weights()
    scaling.restore_weights()
    np.testing.assert_equal(model.get_weights(), weights)


@pytest.mark.once
@pytest.mark.parametrize(("unvalidated_epochs", "expected_scale"), [(1, SCALE), (3, 1)])
def test_scaling_unvalidated_weights_uses_only_recent_scale(unvalidated_epochs, expected_scale):
    model = build_model(layers.Dense(3))
    scaling = LogitScaling(model, ROWS, 0, True)
    for epoch in range(4 + unvalidated_epochs):
        model.layers[-1].bias.assign([epoch, 0.0, 0])
        if epoch < 4:
            scaling.record_scale(SCALE)
        scaling.on_epoch_end(epoch)
    logits = to_numpy(model(ROWS))
    scaling.on_train_end()
    np.testing.assert_allclose(to_numpy(model(ROWS)), expected_scale * logits, atol=1e-5)
