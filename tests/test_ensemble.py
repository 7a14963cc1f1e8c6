import keras
import numpy as np
import pytest
from helpers import (
    SOFT_LABELS,
    build_linear_model,
    build_mlp,
    compute_soft_labels,
    create_logits_loss,
    make_noisy_data,
    run_python,
    to_numpy,
)
from keras import layers
from scipy import special

import keras_aradals as ka

(X, Y), (X_VAL, Y_VAL) = make_noisy_data(), make_noisy_data(90, seed=1)
FIT_OPTIONS = {"epochs": 2, "shuffle": False, "verbose": 0}
once = pytest.mark.once


def build_members():
    members = [build_mlp(seed=1), build_mlp(3, "softmax", seed=2)]
    for member in members:
        member.layers[0].kernel.regularizer = keras.regularizers.L2(0.05)
    return members


def compute_mean_probabilities(members, x):
    return (special.softmax(to_numpy(members[0](x)), axis=1) + to_numpy(members[1](x))) / 2


def assert_same_weights(first, second):
    for actual, expected in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


# Keras casts tagged labels to float when it builds an accuracy metric.
@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("is_smoothed", [pytest.param(False, marks=once), True])
def test_ensemble_fit_trains_members_as_separate_fits_do(is_smoothed):
    ensemble, references, bins = ka.Ensemble(build_members()), build_members(), np.arange(96) % 3
    ensemble.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy")
    y, options = Y, FIT_OPTIONS
    if is_smoothed:
        callback = ka.ARAdaLS(3, alpha=0)
        callback.soft_labels.assign(SOFT_LABELS)
        y, validation_data = ka.with_bins(Y, bins), (X_VAL, ka.with_bins(Y_VAL, bins[:90]))
        options = options | {"validation_data": validation_data, "callbacks": [callback]}
    history, losses = ensemble.fit(X, y, **options).history, []
    labels = compute_soft_labels(Y, SOFT_LABELS[bins] if is_smoothed else 1.0, 3)
    for model, member, from_logits in zip(references, ensemble.members, (True, False), strict=True):
        model.compile(keras.optimizers.SGD(0.05), keras.losses.CategoricalCrossentropy(from_logits))
        losses.append(model.fit(X, labels, **FIT_OPTIONS).history["loss"])
        assert_same_weights(member, model)
    np.testing.assert_allclose(history["loss"], np.mean(losses, axis=0), rtol=1e-4)
    expected = compute_mean_probabilities(references, X_VAL)
    np.testing.assert_allclose(ensemble.predict(X_VAL, verbose=0), expected, atol=1e-4)


def build_tagger(seed):
    keras.utils.set_random_seed(seed)
    embedding = layers.Embedding(5, 4, "normal", mask_zero=True)
    return keras.Sequential(
        [keras.Input((6,), dtype="int32"), embedding, layers.Dense(3, "softmax")]
    )


def build_segmenter(seed):
    keras.utils.set_random_seed(seed)
    return keras.Sequential([keras.Input((2, 3, 1)), layers.Conv2D(1, 1, activation="sigmoid")])


TOKENS = np.random.default_rng(0).integers(1, 5, (96, 6)) * (np.arange(6) < 3 + Y[:, None])
MASKS = (X > 0).astype("float32").reshape(-1, 2, 3, 1)


@pytest.mark.parametrize(
    ("build_member", "loss", "x", "y"),
    [
        (lambda seed: build_mlp(6, "sigmoid", seed=seed), "bce", X, MASKS.reshape(-1, 6)),
        pytest.param(build_segmenter, "bce", X.reshape(MASKS.shape), MASKS, marks=once),
        (build_tagger, "sparse_categorical_crossentropy", TOKENS, TOKENS % 3),
    ],
    ids=["multilabel", "binary_masks", "padded_tokens"],
)
def test_ensemble_other_tasks_train_average_and_reload(build_member, loss, x, y, tmp_path):
    ensemble, reference = ka.Ensemble([build_member(1), build_member(2)]), build_member(2)
    for model in (ensemble, reference):
        model.compile(keras.optimizers.SGD(0.5), loss)
        model.fit(x, y, **FIT_OPTIONS)
    assert_same_weights(ensemble.members[1], reference)
    ensemble.save(tmp_path / "ensemble.keras")
    expected = np.mean([to_numpy(member(x)) for member in ensemble.members], axis=0)
    loaded = keras.saving.load_model(tmp_path / "ensemble.keras", compile=False)
    np.testing.assert_allclose(to_numpy(loaded(x)), expected, atol=1e-5)


@once
def test_ensemble_multilabel_logits_need_task(tmp_path):
    members = [build_mlp(6, seed=1), build_mlp(6, seed=2)]
    ambiguous = ka.Ensemble(members)
    ambiguous.compile("sgd", "binary_crossentropy")
    with pytest.raises(ValueError, match='Pass `task="multilabel"`'):
        ambiguous.fit(X, X > 0, **FIT_OPTIONS)
    ka.Ensemble(members, task="multilabel").save(tmp_path / "ensemble.keras")
    expected = np.mean([special.expit(to_numpy(member(X))) for member in members], axis=0)
    loaded = keras.saving.load_model(tmp_path / "ensemble.keras")
    np.testing.assert_allclose(to_numpy(loaded(X)), expected, atol=1e-5)


@once
def test_ensemble_callback_validates_mean_prediction():
    ensemble, attack = ka.Ensemble(build_members()), ka.attacks.FastCarliniWagnerL2()
    callback = ka.ARAdaLS(3, alpha=0.1, attack=attack)
    ensemble.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    ensemble.fit(X, Y, validation_data=(X_VAL, Y_VAL), callbacks=[callback], **FIT_OPTIONS)
    confidence = compute_mean_probabilities(ensemble.members, X_VAL).max(axis=1)
    bins = ka.robustness_bins(ka.adversarial_robustness(ensemble, X_VAL), 3)
    expected = np.bincount(bins, confidence) / 30
    np.testing.assert_allclose(callback.history["confidence"][0], expected, atol=1e-5)


def test_ensemble_mixed_precision_members_get_loss_scaling():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        members = build_members()
    finally:
        keras.config.set_dtype_policy("float32")
    ensemble = ka.Ensemble(members)
    ensemble.compile("sgd", "sparse_categorical_crossentropy")
    assert isinstance(ensemble.optimizer, keras.optimizers.LossScaleOptimizer)
    outputs = to_numpy(ensemble(X))
    np.testing.assert_allclose(outputs, compute_mean_probabilities(members, X), atol=5e-3)
    assert outputs.dtype == np.float32


@once
def test_ensemble_sigmoid_members_are_attacked_at_boundary_of_mean():
    ensemble = ka.Ensemble([build_linear_model([[1]], [bias], "sigmoid") for bias in (-1, -3)])
    assert ensemble(np.zeros((1, 1))).shape == (1, 1)
    np.testing.assert_allclose(ka.adversarial_robustness(ensemble, np.float32([[0.5]])), 1.5, 0.03)


@once
def test_ensemble_saved_with_loss_and_metrics_loads_in_new_process(tmp_path):
    ensemble = ka.Ensemble([build_mlp(seed=1), build_mlp(3, "softmax", seed=2)])
    loss = ka.losses.AdaptiveSmoothingCrossentropy(3)
    metrics = [getattr(ka.metrics, name)() for name in ka.metrics.__all__]
    ensemble.compile("adam", loss, metrics=metrics)
    loss.soft_labels.assign(SOFT_LABELS)
    x, y = X[:9], Y[:9]
    expected_logs = ensemble.evaluate(x, y, verbose=0)
    ensemble.save(tmp_path / "ensemble.keras")
    calibrated = ka.calibrate(ensemble, X_VAL, Y_VAL)
    calibrated.save(tmp_path / "calibrated.keras")
    code = f"""
import keras, numpy as np, keras_aradals
x, y = np.array({x.tolist()}), np.array({y.tolist()})
ensemble = keras.saving.load_model(r"{tmp_path}/ensemble.keras")
calibrated = keras.saving.load_model(r"{tmp_path}/calibrated.keras")
soft_labels = ensemble.loss.soft_labels.numpy()
np.savez(r"{tmp_path}/outputs.npz", ensemble.evaluate(x, y), soft_labels, calibrated.predict(x))
"""
    run_python("-c", code, KERAS_BACKEND="jax")
    outputs = np.load(tmp_path / "outputs.npz").values()
    for actual, expected in zip(outputs, (expected_logs, SOFT_LABELS, calibrated(x)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@once
@pytest.mark.parametrize(
    ("create_members", "message"),
    [
        (list, "at least one"),
        (lambda: [build_mlp(3), build_mlp(4)], "same classes"),
        (lambda: [build_mlp(3, "softmax"), build_mlp(3, "sigmoid")], "multilabel with 3"),
        (lambda: [build_mlp(), build_mlp(features=7)], "same inputs"),
        (lambda: [build_mlp()] * 2, "occurs twice"),
        (lambda: [build_mlp(), "model.keras"], "Keras model"),
    ],
)
def test_ensemble_invalid_members_raise(create_members, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ka.Ensemble(create_members())


def test_ensemble_member_built_by_call_loads_inside_two_wrappers(tmp_path):
    member = keras.Sequential([layers.Dense(4), layers.Dense(3)])
    member(X)
    model = ka.calibrate(ka.calibrate(ka.Ensemble([member]), X, Y, "isotonic"), X, Y, "isotonic")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(to_numpy(loaded(X_VAL)), to_numpy(model(X_VAL)), atol=1e-5)


@once
def test_ensemble_loss_on_logits_raises():
    ensemble = ka.Ensemble(build_members())
    ensemble.compile("sgd", create_logits_loss())
    with pytest.raises(ValueError, match="from_logits=False"):
        ensemble.fit(X, Y, **FIT_OPTIONS)
