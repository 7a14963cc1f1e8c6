"""The input-dependent temperature of `method="auto"`."""

import hub_models
import keras
import numpy as np
import pytest
from calibration.simulation import compute_nll, sample_labels
from helpers import (
    build_linear_model,
    compute_ece,
    make_noisy_data,
    make_noisy_images,
    run_python,
    to_numpy,
)
from keras import layers, ops
from scipy import optimize, special
from serving.loaders import run_in_openvino
from sklearn.linear_model import LogisticRegression

import keras_aradals as ka
from keras_aradals import datasets
from keras_aradals.calibration import input_temperature_fit
from keras_aradals.calibration.input_temperature_fit import fit_temperature_layer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def has_input_temperature(model):
    return "doubt" in [layer.name for layer in model.layers]


def add_fitted_head(body, x, labels):
    """Return a random `body` under a head that logistic regression has fitted."""
    regression = LogisticRegression(max_iter=50).fit(to_numpy(body(x)), labels)
    head = layers.Dense(len(regression.coef_))
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), body, head])
    head.set_weights([regression.coef_.T, regression.intercept_])
    return model


def build_small_cnn(x, labels, *preprocessing):
    body = [*preprocessing, layers.Conv2D(8, 2, activation="relu"), layers.Flatten()]
    return add_fitted_head(keras.Sequential(body), x, labels)


@pytest.fixture
def skip_checks(monkeypatch):
    """Accept every fit, for models that have nothing to gain."""
    for name in ("_preserves_nll", "_preserves_confidence", "_preserves_base_rates", "_has_gain"):
        monkeypatch.setattr(input_temperature_fit, name, lambda *_: True)


@pytest.mark.core
def test_input_temperature_unseen_shift_lowers_ece(tmp_path):
    x, labels = datasets.load(datasets.DEMO).train.sample(3000).arrays()
    x = x.reshape(-1, 28, 28, 1)[:, 6:22, 6:22]
    convolutions = [layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32)]
    scaling = [keras.Input((16, 16, 1), dtype="uint8"), layers.Rescaling(1 / 32)]
    body = keras.Sequential([*scaling, *convolutions, layers.Flatten()])
    model = add_fitted_head(body, x[:1000], labels[:1000])
    config = model.to_json()
    auto, baseline = (
        ka.calibrate(model, x[1000:2000], labels[1000:2000], method, verbose=0)
        for method in ("auto", "temperature")
    )
    clean, labels, shifted = x[2000:], labels[2000:], x[2000:].copy()
    shifted[:, ::2] = 255 - shifted[:, ::2]
    result = to_numpy(auto(shifted))
    assert compute_ece(result, labels) < 0.8 * compute_ece(to_numpy(baseline(shifted)), labels)
    auto_nll, baseline_nll = (compute_nll(to_numpy(m(clean)), labels) for m in (auto, baseline))
    assert auto_nll < 1.02 * baseline_nll and model.to_json() == config

    auto.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict_on_batch(shifted), result, atol=1e-4)
    if keras.backend.backend() == "tensorflow":
        served = run_in_openvino(ka.export(auto, tmp_path / "served"), shifted[:20])
        np.testing.assert_allclose(served["probabilities"], result[:20], atol=2e-3)


SUBCLASS_SOURCE = """
import keras, keras_aradals

@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [keras.layers.Dense(width, "relu") for width in (9, 7)]
        self.head = keras.layers.Dense(3)

    def call(self, x):
        return self.head(self.stack[1](self.stack[0](keras.ops.reshape(x, (-1, 16)))))
"""


@pytest.mark.once
def test_input_temperature_subclassed_member_loads_on_another_backend(skip_checks, tmp_path):
    namespace, (x, labels) = {"__name__": "subclass_source"}, make_noisy_images(300)
    exec(SUBCLASS_SOURCE, namespace)
    ensemble = ka.Ensemble([build_small_cnn(x, labels), namespace["Subclassed"]()])
    # A generator can be read only once.
    batches = ((x[i : i + 100], labels[i : i + 100]) for i in (0, 100, 200))
    calibrated = ka.calibrate(ensemble, batches, verbose=0)
    assert has_input_temperature(calibrated)
    calibrated.save(tmp_path / "model.keras")
    code = f"""{SUBCLASS_SOURCE}
import numpy as np
model = keras.saving.load_model(r"{tmp_path}/model.keras")
np.save(r"{tmp_path}/outputs.npy", model.predict(np.array({(3 * x[:9]).tolist()})))
"""
    run_python("-c", code, KERAS_BACKEND="jax")
    expected = to_numpy(calibrated(3 * x[:9]))
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npy"), expected, atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize("task", hub_models.TASKS)
def test_calibrate_keras_hub_model_takes_raw_inputs(task, skip_checks, tmp_path):
    build_model, create_data = hub_models.TASKS[task]
    model, (x, _) = build_model(), create_data(210)
    logits = model.predict(x, verbose=0)
    labels = sample_labels(2 * logits / logits.std(axis=0).mean(), np.random.default_rng(0))
    calibrated = ka.calibrate(model, x, labels, verbose=0)
    assert has_input_temperature(calibrated) == (task == "images")
    result = calibrated.predict(x, verbose=0)
    expected = to_numpy(calibrated.get_layer("calibrator")(logits))
    assert (result.argmax(axis=1) == expected.argmax(axis=1)).mean() > 0.99
    # tests/models/test_preprocessing.py saves a model that has no input-dependent temperature.
    if task == "images":
        calibrated.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        np.testing.assert_allclose(loaded.predict(x, verbose=0), result, atol=1e-4)


@pytest.mark.once
def test_calibrate_table_depends_only_on_logits(skip_checks):
    """So a new month, a rare category or a column that the model never reads changes nothing."""
    x, labels = make_noisy_data(600)
    x[:, 4:] = 6, 0
    body = build_linear_model(
        np.random.default_rng(0).normal(size=(6, 16)) * np.c_[[1, 1, 1, 1, 0, 0]], activation="relu"
    )
    model = add_fitted_head(body, x, labels)
    calibrated = ka.calibrate(model, x, labels, verbose=0)
    assert not has_input_temperature(calibrated)
    np.testing.assert_array_equal(calibrated(x), calibrated(x + np.float32([0, 0, 0, 0, 1, 1])))
    baseline = ka.calibrate(model, x, labels, distort=False, verbose=0)
    np.testing.assert_array_equal(calibrated(5 * x), baseline(5 * x))


@pytest.mark.once
def test_input_temperature_image_beside_table_is_left_out(skip_checks):
    (images, labels), (table, _) = make_noisy_images(300), make_noisy_data(300, seed=1)
    inputs = keras.Input((4, 4, 1)), keras.Input((6,))
    logits = build_small_cnn(images, labels)(inputs[0]) + 0.1 * layers.Dense(3)(inputs[1])
    model = keras.Model(list(inputs), logits)
    assert not has_input_temperature(ka.calibrate(model, [images, table], labels, verbose=0))


@pytest.mark.once
@pytest.mark.parametrize(
    ("sample_count", "options"),
    [(199, {}), (300, {"distort": False}), (300, {"sample_weight": np.arange(300) % 3 == 0})],
)
def test_input_temperature_few_samples_or_disabled_is_left_out(sample_count, options, skip_checks):
    x, labels = make_noisy_images(sample_count)
    calibrated = ka.calibrate(build_small_cnn(x, labels), x, labels, verbose=0, **options)
    assert not has_input_temperature(calibrated)


@pytest.mark.once
@pytest.mark.parametrize("is_image", [False, True])
def test_calibrate_model_that_imputes_nan_stays_finite(is_image, skip_checks):
    x, labels = make_noisy_images(300)
    imputer = layers.Lambda(lambda values: ops.where(ops.isnan(values), 0.0, values))
    if is_image:
        model = build_small_cnn(x, labels, imputer)
    else:
        x = x.reshape(300, 16)
        model = add_fitted_head(keras.Sequential([imputer, layers.Dense(16, "relu")]), x, labels)
    x[::10, -1] = np.nan
    calibrated = ka.calibrate(model, x, labels, verbose=0)
    assert has_input_temperature(calibrated) == is_image
    assert np.isfinite(to_numpy(calibrated(np.concatenate([x, x[:1] * np.nan])))).all()


def simulate_copies(num_classes, noise_rate, count=1500, seed=0, column=0):
    """Return the arguments of `fit_temperature_layer`, for one augmented copy.

    With probability `noise_rate`, a copy's logits are unrelated to its label. All copies differ
    from the clean rows in one `column` of the OOD features, of which 0 is the distance.
    """
    random = np.random.default_rng(seed)
    logits = 4 * random.normal(size=(2, count, num_classes)).astype("float32")
    labels = sample_labels(logits[0], random)
    logits[1] = np.where(random.random((count, 1)) < noise_rate, logits[1], logits[0])
    ood_features = random.normal(size=(2, count, 3, 3)).astype("float32")
    ood_features[1, :, :, column] += 4
    return logits, ood_features, labels, np.ones(count)


def apply_layer(layer, logits, ood_features):
    return special.softmax(to_numpy(layer(logits, ood_features)).astype(float), axis=1)


@pytest.mark.once
@pytest.mark.parametrize(("num_classes", "column"), [(2, 0), (300, 0), (5, 1)])
def test_fit_distant_rows_get_their_best_temperature(num_classes, column):
    logits, ood_features, labels, weights = simulate_copies(num_classes, 0.4, column=column)
    layer = fit_temperature_layer(logits, ood_features, labels, weights)

    def compute_loss(temperature, copy):
        return compute_nll(special.softmax(logits[copy] / temperature, axis=1), labels)

    best = optimize.minimize_scalar(compute_loss, args=(1,), bounds=(0.5, 20)).fun
    clean, shifted = (apply_layer(layer, logits[i], ood_features[i]) for i in (0, 1))
    assert compute_nll(shifted, labels) < 1.03 * best
    assert compute_nll(clean, labels) < 1.02 * compute_loss(1, 0)


@pytest.mark.once
def test_fit_unseen_direction_lowers_only_distant_confidence():
    layer = fit_temperature_layer(*simulate_copies(5, 0.4, column=1))
    (logits, _), ood_features, *_ = simulate_copies(5, 0, 5000, seed=1)
    before = special.softmax(logits, axis=1).max(axis=1).mean()
    clean, distant = (apply_layer(layer, logits, f).max(axis=1).mean() for f in ood_features)
    assert clean == pytest.approx(before, abs=0.004) and distant < before - 0.1


@pytest.mark.once
def test_fit_harmless_or_undetectable_augmentation_gives_no_layer():
    assert fit_temperature_layer(*simulate_copies(5, 0.0)) is None
    logits, ood_features, *others = simulate_copies(5, 0.4)
    assert fit_temperature_layer(logits, ood_features[[0, 0]], *others) is None


@pytest.mark.once
def test_fit_network_gradient_matches_finite_differences(monkeypatch):
    points = []

    def check_gradient(compute_loss, start, **_):
        points.append(point := start + 0.2 * np.random.default_rng(0).normal(size=len(start)))
        expected = optimize.approx_fprime(point, lambda values: compute_loss(values)[0])
        np.testing.assert_allclose(compute_loss(point)[1], expected, rtol=1e-3, atol=1e-4)
        return optimize.OptimizeResult(x=point)

    monkeypatch.setattr(optimize, "minimize", check_gradient)
    logits, ood_features, *others = simulate_copies(4, 0.4, count=100)
    fit_temperature_layer(logits.astype(float), ood_features.astype(float), *others)
    assert points
