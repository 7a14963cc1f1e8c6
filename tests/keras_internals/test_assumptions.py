"""One test for each thing that Keras does not document. A failure names what Keras has changed."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    BACKEND,
    build_mlp,
    create_logits_loss,
    make_noisy_data,
    only_tensorflow,
    to_numpy,
)
from keras import layers, ops

from keras_aradals.keras_internals import compiled_loss, fit_call
from keras_aradals.keras_internals import layers as layer_internals
from keras_aradals.keras_internals.class_weight import allow_tagged_labels
from keras_aradals.keras_internals.interceptor import StepInterceptor
from keras_aradals.keras_internals.patching import patch_attributes

pytestmark = pytest.mark.core
X, Y = make_noisy_data(8)


def build_model(loss=None, **settings):
    model = build_mlp()
    model.compile("sgd", loss or create_logits_loss(), **settings)
    return model


def fit_model(model, *callbacks, **settings):
    return model.fit(X, Y, 2, verbose=0, shuffle=False, callbacks=list(callbacks), **settings)


def call_at_train_begin(action):
    callback = keras.callbacks.LambdaCallback(on_train_begin=lambda _: action(callback))
    return callback


def test_fit_frame_holds_its_arguments():
    results = []
    settings = {"validation_split": 0.25, "validation_freq": 2, "class_weight": {0: 2}}
    callback = call_at_train_begin(lambda callback: results.append(fit_call.FitCall(callback)))
    fit_model(build_model(), callback, epochs=4, initial_epoch=4, steps_per_epoch=1, **settings)
    (call,) = results
    assert (call.validation_size, call.validation_freq, call.initial_epoch) == (2, 2, 4)
    assert call.has_validation and call.has_class_weight and not call.whole_epochs


def test_callback_list_changes_during_fit():
    order = []
    early, late, added = (
        keras.callbacks.LambdaCallback(on_train_end=lambda _, name=name: order.append(name))
        for name in ("early", "late", "added")
    )

    def reorder(callback):
        fit_call.FitCall(callback).callbacks = [late, early, added]

    fit_model(build_model(), early, late, call_at_train_begin(reorder), epochs=0)
    assert order == ["late", "early", "added"]


def test_evaluation_runs_in_test_step_and_fit_marks_its_call():
    in_loss, from_fit = set(), []

    def loss(y_true, y_pred):
        in_loss.add(fit_call.is_evaluating())
        return ops.mean(y_pred, axis=1)

    model = build_model(loss)
    fit_model(model)
    assert in_loss == {False}

    def evaluate(**settings):
        from_fit.append(fit_call.validates_for_fit(settings))
        return type(model).evaluate(model, **settings)

    with patch_attributes(model, evaluate=evaluate):
        fit_model(model, validation_data=(X, Y))
        model.evaluate(x=X, y=Y, verbose=0)
    assert True in in_loss and from_fit == [True, False]


@pytest.mark.parametrize("steps_per_execution", [1] if BACKEND == "torch" else [1, 3])
def test_interceptor_sees_and_records_each_batch(steps_per_execution):
    inspected, steps = [], []

    class Recorder(StepInterceptor):
        patch_model = contextlib.nullcontext

        @property
        def needs_batches(self):
            return not inspected

        def inspect_batches(self, batches):
            inspected.extend(to_numpy(batch[0]) for batch in batches)

        def run_step(self, batch, environment):
            return environment.run_model_step(batch), ops.cast(batch[1], "int32")[:, None]

    model, plain = build_model(steps_per_execution=steps_per_execution), build_model()
    begin = call_at_train_begin(
        lambda callback: steps.append(Recorder(model, fit_call.FitCall(callback), "train"))
    )
    install = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: steps[0].install_hook()
    )
    logs = fit_model(model, begin, install, epochs=2).history
    assert logs["loss"] == pytest.approx(fit_model(plain, epochs=2).history["loss"])
    np.testing.assert_array_equal(np.concatenate(inspected), X[: 2 * steps_per_execution])
    assert steps[0].runner.collect_records().ravel().tolist() == [*Y, *Y]
    np.testing.assert_allclose(model.get_weights()[0], plain.get_weights()[0], atol=1e-6)


def test_compiled_loss_entry_can_be_replaced():
    inputs = keras.Input((6,))
    model = keras.Model(inputs, [layers.Dense(2, name=name)(inputs) for name in "ba"])
    model.compile("sgd", {"a": "mse", "b": "mae"}, loss_weights={"a": 3.0, "b": 0.0})
    y, outputs = {name: ops.zeros((8, 2)) for name in "ab"}, model(X)
    results = compiled_loss.list_compiled_losses(model, y, outputs, None)
    assert {(loss.label_index, loss.output_index) for loss in results} == {(0, 1), (1, 0)}
    index = [loss.output_index for loss in results].index(1)
    with compiled_loss.replace_compiled_loss(model, index, lambda *_: ops.ones(())):
        assert to_numpy(compiled_loss.call_compiled_loss(model, y, outputs, None)) == 3


def test_flatten_layers_and_operations_reach_everything():
    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.inner = layers.Dense(2)

        def call(self, x):
            return self.inner(x)

    inputs, block = keras.Input((6,)), Block()
    model = keras.Model(inputs, ops.softmax(block(inputs)))
    assert layer_internals.list_layers(model)[
        0
    ] is model and block.inner in layer_internals.list_layers(model)
    assert "Softmax" in [type(op).__name__ for op in layer_internals.list_operations(model)]
    assert layer_internals.is_innermost(block.inner) and not layer_internals.is_innermost(block)


def test_input_layer_dtype_can_be_patched():
    inputs = keras.Input((1,), dtype="uint8")
    model, x = keras.Model(inputs, layers.Rescaling(2.0)(inputs)), ops.full((1, 1), 1.5)
    with layer_internals.accept_float_inputs(model.layers[0]):
        assert to_numpy(model(x)) == 3
    assert to_numpy(model(x)) == 2


@only_tensorflow
def test_softmax_output_caches_logits():
    logits = ops.ones((1, 2))
    assert layer_internals.get_cached_logits(keras.activations.softmax(logits)) is logits


def test_keras_mask_accessors_share_mask_with_layers_and_losses():
    embedded = layers.Embedding(3, 2, mask_zero=True)(ops.convert_to_tensor([[1, 0]]))
    assert to_numpy(layer_internals.get_mask(embedded)).tolist() == [[True, False]]
    y_pred = ops.convert_to_tensor([[[1.0], [5.0]]])
    assert layer_internals.get_mask(y_pred) is None
    layer_internals.set_mask(y_pred, layer_internals.get_mask(embedded))
    loss = keras.losses.MeanAbsoluteError()(ops.zeros((1, 2, 1)), y_pred)
    assert to_numpy(loss) == pytest.approx(1)


def test_early_stopping_reads_metric_direction():
    metric, stopper = (
        keras.metrics.MeanMetricWrapper(lambda y, _: y, "odd"),
        keras.callbacks.EarlyStopping("odd"),
    )
    metric._direction = "up"
    layer_internals.declare_lower_is_better(metric)
    fit_model(build_model(metrics=[metric]), stopper)
    assert to_numpy(stopper.monitor_op(0.0, 1.0))


@pytest.mark.filterwarnings("ignore:.*imaginary", "ignore:`shuffle=True` was passed")
def test_class_weight_map_function_can_be_wrapped():
    allow_tagged_labels()
    losses = [
        build_model()
        .fit(tf.data.Dataset.from_tensors((X, y)), class_weight={2: 3}, verbose=0)
        .history
        for y in (Y, np.complex64(Y + 1j))
    ]
    assert losses[0] == losses[1]
