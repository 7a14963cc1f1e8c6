"""`ARAdaLS()` in `fit()`: adaptive mixup, the teacher and the final logit scaling."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    BACKEND,
    Interrupt,
    build_cnn,
    build_linear_model,
    build_mlp,
    compute_ece,
    create_logits_loss,
    make_noisy_data,
    make_noisy_images,
    to_numpy,
)
from keras import layers
from scipy import special

import keras_aradals as ka

(X, Y), VALIDATION = make_noisy_images(128), make_noisy_images(400, seed=1)
TRUE_KERNEL = 2 * np.eye(3)


def compile_model(model, optimizer=None, loss=None, **settings):
    optimizer = optimizer or keras.optimizers.SGD(0.0)
    model.compile(optimizer, loss or create_logits_loss(), **settings)
    return model


def predict_probabilities(model, x):
    return special.softmax(to_numpy(model(x)), axis=1)


# Keras casts tagged labels to float when it builds an accuracy metric.
@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.core
def test_default_cnn_with_augmentation_ids_and_xla_is_calibrated():
    def add_noise(x, y):
        return x + 0.01 * tf.random.normal(tf.shape(x)), y

    pipeline = ka.with_ids(tf.data.Dataset.from_tensor_slices((X, Y))).map(add_noise).batch(32)
    (x, y), callback, results = make_noisy_images(4000, seed=2), ka.ARAdaLS(), []
    for callbacks in ([], [callback]):
        model = build_cnn()
        compile_model(model, keras.optimizers.Adam(0.02), jit_compile=BACKEND != "torch")
        settings = {"validation_data": VALIDATION, "validation_batch_size": 400, "verbose": 0}
        model.fit(pipeline, epochs=16, callbacks=callbacks, shuffle=False, **settings)
        results.append(predict_probabilities(model, x))
    plain_nll, nll = (-np.log(result[range(4000), y]).mean() for result in results)
    assert compute_ece(results[0], y) > 0.1 and compute_ece(results[1], y) < 0.06
    assert nll < 0.95 * plain_nll
    assert callback.history["count"][-1].tolist() == [40] * 10
    assert callback.history["soft_labels"][-1].mean() < 0.85


@pytest.mark.parametrize(
    "options",
    [{"blend": False}, pytest.param({"distort": True}, marks=pytest.mark.once)],
    ids=["teacher", "mixup_and_distort"],
)
def test_default_resumed_run_ends_with_identical_weights(options, tmp_path):
    def fit_model(model, name, *other_callbacks):
        callback, backup = ka.AdaLS(**options), keras.callbacks.BackupAndRestore(tmp_path / name)
        softening = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: callback.soft_labels.assign([0.8])
        )
        settings = {"validation_data": VALIDATION, "validation_batch_size": 400, "shuffle": False}
        model.fit(X, Y, 64, 4, 0, [callback, backup, softening, *other_callbacks], **settings)
        return callback.history["soft_labels"]

    whole, resumed = (compile_model(build_cnn(), keras.optimizers.Adam(0.1)) for _ in range(2))
    expected = fit_model(whole, "whole")
    with pytest.raises(KeyboardInterrupt):
        fit_model(resumed, "resumed", Interrupt(after=2))
    np.testing.assert_array_equal(fit_model(resumed, "resumed"), expected)
    np.testing.assert_equal(resumed.get_weights(), whole.get_weights())


@pytest.mark.once
def test_distort_each_epoch_changes_another_half_of_rows():
    batches = []

    class InputRecorder(layers.Layer):
        def call(self, x, training=False):
            if training:
                batches.append(to_numpy(x))
            return x

    model = keras.Sequential([keras.Input(X.shape[1:]), InputRecorder(), build_cnn()])
    compile_model(model, run_eagerly=True)
    callback = ka.AdaLS(alpha=0, distort=True, leave_out=["stripes", "patches"])
    model.fit(X, Y, 128, 3, 0, [callback], validation_data=(X[:40], Y[:40]), shuffle=False)
    is_changed = np.abs(np.array(batches[-3:]) - X).max(axis=(2, 3, 4)) > 1e-4
    np.testing.assert_allclose(is_changed.sum(axis=1), 64, atol=4)
    assert (is_changed[0] != is_changed[1:]).any()


def create_softmax_data():
    """Return rows whose true logits are `x @ TRUE_KERNEL`, and their labels."""
    random = np.random.default_rng(0)
    x = random.normal(size=(6000, 3)).astype("float32")
    return x, (x @ TRUE_KERNEL + random.gumbel(size=x.shape)).argmax(axis=1)


def fit_softmax_data(model, callbacks, epochs=2):
    x, y = create_softmax_data()
    return model.fit(x, y, 3000, epochs, 0, callbacks, validation_data=(x, y))


def create_kernel_multiplier(model, factors):
    """Return a callback that multiplies the kernel by `factors[epoch]` before each epoch."""
    kernel = model.layers[-1].kernel
    return keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: kernel.assign(kernel * factors[epoch])
    )


@pytest.mark.parametrize("factor", [0.2, pytest.param(5, marks=pytest.mark.core)])
def test_scaling_early_stopping_calibrates_restored_epoch(factor):
    model = compile_model(build_linear_model(factor * TRUE_KERNEL))
    stopping = keras.callbacks.EarlyStopping(restore_best_weights=True)
    fit_softmax_data(model, [ka.AdaLS(), stopping, create_kernel_multiplier(model, [1, factor])])
    np.testing.assert_allclose(model.get_weights()[0], TRUE_KERNEL, atol=0.1)


def test_scaling_diverged_run_returns_calibrated_best_weights():
    model = compile_model(build_linear_model(3 * TRUE_KERNEL))
    stopping = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
    divergence = create_kernel_multiplier(model, [1, np.nan, 1])
    callbacks = [ka.ARAdaLS(), keras.callbacks.TerminateOnNaN(), stopping, divergence]
    assert np.isnan(fit_softmax_data(model, callbacks, epochs=3).history["loss"][-1])
    np.testing.assert_allclose(model.get_weights()[0], TRUE_KERNEL, atol=0.1)


@pytest.mark.parametrize("swap_on_epoch", [False, pytest.param(True, marks=pytest.mark.once)])
def test_scaling_swapped_ema_weights_calibrates_average(swap_on_epoch):
    optimizer = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.9)
    model = compile_model(build_linear_model(2 * TRUE_KERNEL), optimizer)
    fit_softmax_data(model, [ka.AdaLS(), keras.callbacks.SwapEMAWeights(swap_on_epoch)], epochs=4)
    assert np.trace(model.get_weights()[0]) == pytest.approx(np.trace(TRUE_KERNEL), 0.04)


@pytest.mark.once
def test_scaling_resume_from_last_backup_is_applied(tmp_path):
    def create_callbacks():
        return [ka.AdaLS(), keras.callbacks.BackupAndRestore(tmp_path / "backup")]

    model = compile_model(build_linear_model(3 * TRUE_KERNEL))
    with pytest.raises(KeyboardInterrupt):
        fit_softmax_data(model, [*create_callbacks(), Interrupt(after=2)])
    assert fit_softmax_data(model, create_callbacks()).epoch == []
    np.testing.assert_allclose(model.get_weights()[0], TRUE_KERNEL, atol=0.1)


def test_scaling_second_fit_refused_or_with_lora_stays_calibrated():
    model, callback = compile_model(build_linear_model(3 * TRUE_KERNEL)), ka.AdaLS()
    first_loss = fit_softmax_data(model, [callback], epochs=1).history["val_loss"][0]
    weights = model.get_weights()
    with pytest.raises(ValueError, match="validation data"):
        model.fit(*create_softmax_data(), callbacks=[callback], verbose=0)
    np.testing.assert_equal(model.get_weights(), weights)

    model.layers[-1].enable_lora(2)
    history = fit_softmax_data(compile_model(model), [callback], epochs=1).history
    assert history["val_loss"][0] == pytest.approx(first_loss)
    np.testing.assert_allclose(to_numpy(model.layers[-1].kernel), TRUE_KERNEL, atol=0.1)


@pytest.mark.once
@pytest.mark.parametrize(("logit", "expected_confidence"), [(1, 0.995), (30, 1)])
def test_scaling_no_validation_error_allows_for_one(logit, expected_confidence):
    y = np.arange(200) % 2
    x, model = np.eye(2, dtype="float32")[y], compile_model(build_linear_model(logit * np.eye(2)))
    model.fit(x, y, 200, 1, 0, [ka.AdaLS()], validation_data=(x, y))
    assert predict_probabilities(model, x).max() == pytest.approx(expected_confidence, abs=0.002)


@pytest.mark.once
def test_scaling_published_rule_keeps_weights():
    model = compile_model(build_linear_model(3 * TRUE_KERNEL))
    fit_softmax_data(model, [ka.AdaLS(0.1)])
    np.testing.assert_array_equal(model.get_weights()[0], 3 * TRUE_KERNEL)


@pytest.mark.once
@pytest.mark.parametrize("create_callback", [ka.ARAdaLS, ka.baselines.MixUp])
def test_scikit_learn_wrapper_after_fit_pickles(create_callback):
    x, y = make_noisy_data(500)
    model = build_mlp(3, "softmax")
    compile_model(model, keras.optimizers.Adam(0.02), "categorical_crossentropy")
    settings = {"validation_split": 0.4, "epochs": 2, "verbose": 0}
    settings["callbacks"] = [create_callback()]
    fitted = keras.wrappers.SKLearnClassifier(model, warm_start=True, fit_kwargs=settings).fit(x, y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(x), fitted.predict(x))
