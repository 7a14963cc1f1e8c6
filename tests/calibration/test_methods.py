"""What every method does, and the methods that preserve the predicted class."""

import keras
import numpy as np
import pytest
from calibration.simulation import (
    compute_brier_score,
    compute_nll,
    predict_calibrated,
    sample_labels,
    sample_logits,
)
from helpers import build_linear_model, build_mlp, get_data_path, make_noisy_data, to_numpy
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special
from sklearn.ensemble import RandomForestClassifier
from sklearn.isotonic import IsotonicRegression
from sklearn.neighbors import KNeighborsClassifier

import keras_aradals as ka
from keras_aradals.calibration.calibrate import METHODS
from keras_aradals.calibration.data import CalibrationData
from keras_aradals.calibration.temperature import fit_temperature

every_method = pytest.mark.parametrize("method", METHODS)


def get_temperature(logits, labels, method="temperature", **options):
    model = ka.calibrate(logits, labels, method=method, from_logits=True, **options)
    return model.get_layer("calibrator").temperature


def apply_temperature(logits, temperature):
    return special.softmax(logits / temperature, axis=1)


@pytest.mark.once
def test_temperature_identical_rows_matches_closed_form():
    expected = pytest.approx(2 / np.log(3), rel=1e-3)
    assert get_temperature([[2.0, 0]] * 4, [0, 0, 0, 1]) == expected
    assert get_temperature([[2.0, 0]] * 2, [0, 1], class_prior=0.25) == expected
    batches = [(np.float32([[2, 0]]), np.array([k]), np.array([w])) for k, w in ((0, 3), (1, 1))]
    model = ka.calibrate(build_linear_model(np.eye(2)), batches, method="temperature")
    assert model.get_layer("calibrator").temperature == expected


@pytest.mark.once
def test_temperature_only_errors_warns_at_limit():
    with pytest.warns(UserWarning, match="stopped at its limit") as records:
        assert get_temperature([[2.0, 0]], [1]) == pytest.approx(1000)
    assert records[0].filename == __file__


@pytest.mark.once
@every_method
def test_calibrate_no_errors_keeps_probabilities(method):
    with pytest.warns(UserWarning, match="keeps the temperature 1"):
        result = predict_calibrated([[2.0, 0]], [0], [[1.0, 0]], method)
    np.testing.assert_allclose(result, special.softmax([[1, 0]]), atol=1e-5)


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "expected"),
    [("cifar10_resnet20", 1.6701), ("cifar10_vgg19_bn", 1.8713), ("cifar100_resnet20", 1.4403)],
)
def test_temperature_published_outputs_matches_reference(name, expected):
    data = np.load(get_data_path(f"outputs/{name}.npz"))
    assert get_temperature(data["logits"], data["labels"]) == pytest.approx(expected, abs=2e-4)
    assert get_temperature(data["logits"], data["labels"], "auto") == pytest.approx(expected, 0.05)


@pytest.mark.once
@given(st.integers(0, 10**6), st.floats(0.2, 2))
def test_temperature_overconfident_logits_matches_scalar_search(seed, exponent):
    logits, labels = sample_logits(300, 4, seed=seed)
    logits = (logits - logits.max(axis=1, keepdims=True)) * np.float32(10**exponent)

    def compute_loss(log_temperature):
        return compute_nll(apply_temperature(logits.astype(float), np.exp(log_temperature)), labels)

    bounds = exponent * np.log(10) + np.array([-1, 1])
    expected = np.exp(optimize.minimize_scalar(compute_loss, bounds=bounds).x)
    result = fit_temperature(CalibrationData(logits, labels, np.ones(300)))
    assert result == pytest.approx(expected, rel=2e-3)


@pytest.mark.once
def test_temperature_tiny_logits_are_sharpened():
    logits, labels = sample_logits(2000, 4)
    assert get_temperature(logits / 30, labels) == pytest.approx(1 / 30, rel=0.08)


@pytest.mark.once
def test_ensemble_temperature_matches_grid_search():
    logits, _ = sample_logits(3000, 4, scale=4)
    truth = np.log(0.8 * apply_temperature(logits, 1.2) + 0.05)
    labels = sample_labels(truth, np.random.default_rng(1))

    def compute_score(temperature, first=1.0, second=0.0):
        mixture = first * apply_temperature(logits, temperature)
        mixture += second * apply_temperature(logits, 1) + (1 - first - second) / 4
        return compute_brier_score(mixture, labels)

    temperature = min(np.arange(1, 4, 0.02), key=compute_score)
    grid = [(a, b) for a in np.linspace(0, 1, 21) for b in np.linspace(0, 1 - a, 11)]
    expected = min(compute_score(temperature, *weights) for weights in grid)
    result = predict_calibrated(logits, labels, logits, "ensemble_temperature")
    assert expected - 1e-3 < compute_brier_score(result, labels) <= expected + 1e-4


def test_isotonic_many_errors_matches_scikit_learn():
    (logits, labels), (new, _) = sample_logits(4000, 4, scale=2), sample_logits(500, 4, seed=1)
    probabilities = apply_temperature(logits.astype(float), 0.5)
    reference = IsotonicRegression(out_of_bounds="clip").fit(
        # Half a positive at the bottom and half a negative at the top.
        np.append(probabilities, [probabilities.min(), probabilities.max()]),
        np.append(np.eye(4)[labels], [1, 0]),
        np.append(np.ones(probabilities.size), [0.5, 0.5]),
    )
    expected = reference.predict(apply_temperature(new.astype(float), 1).ravel()).reshape(-1, 4)
    result = predict_calibrated(2 * logits, labels, new, "isotonic")
    np.testing.assert_allclose(result, expected / expected.sum(axis=1, keepdims=True), atol=2e-3)


@pytest.mark.once
def test_margin_temperature_varying_temperature_is_recovered():
    logits, _ = sample_logits(20_000, 4, scale=4)
    true_logits = logits / (1 + np.diff(np.sort(logits, axis=1)[:, -2:], axis=1) / 2)
    labels, truth = (
        sample_labels(true_logits, np.random.default_rng(1)),
        apply_temperature(true_logits, 1),
    )
    varying, constant = (
        np.abs(predict_calibrated(logits, labels, logits, method) - truth).mean()
        for method in ("margin_temperature", "temperature")
    )
    assert varying < 0.008 < 0.02 < constant


@pytest.mark.once
@every_method
def test_sample_weight_counts_as_repeated_rows(method):
    logits, labels = sample_logits(900, 4, scale=2)
    repeats = np.where(logits.argmax(axis=1) == labels, np.arange(900) % 2, 2)
    weighted = predict_calibrated(logits, labels, logits, method, sample_weight=repeats / 1000)
    repeated = predict_calibrated(logits.repeat(repeats, 0), labels.repeat(repeats), logits, method)
    unweighted = predict_calibrated(logits, labels, logits, method)
    assert np.abs(weighted - repeated).mean() < 0.02 < 0.05 < np.abs(weighted - unweighted).mean()


@pytest.fixture(scope="module", params=["neighbors", "forest", "rounded"])
def probabilities_with_zeros(request):
    random = np.random.default_rng(0)
    if request.param == "rounded":
        logits, labels = sample_logits(4000, 100, scale=6)
        probabilities = apply_temperature(logits, 0.7).round(3)
        return probabilities / probabilities.sum(axis=1, keepdims=True), labels
    labels = random.integers(0, 5, 5000)
    x = 2.6 * np.eye(5, 8)[labels] + random.normal(size=(5000, 8))
    forest = RandomForestClassifier(10, random_state=0)
    classifier = forest if request.param == "forest" else KNeighborsClassifier(5)
    return classifier.fit(x[4000:], labels[4000:]).predict_proba(x[:4000]), labels[:4000]


@pytest.mark.once
@every_method
def test_calibrate_exact_zeros_keeps_brier_score(method, probabilities_with_zeros):
    probabilities, labels = probabilities_with_zeros
    new, new_labels = probabilities[1000:], labels[1000:]
    assert (new[np.arange(len(new)), new_labels] == 0).any()
    result = predict_calibrated(probabilities[:1000], labels[:1000], new, method, from_logits=False)
    assert compute_brier_score(result, new_labels) < 1.03 * compute_brier_score(new, new_labels)
    assert np.mean(result.argmax(1) == new_labels) > np.mean(new.argmax(1) == new_labels) - 0.01
    assert result.min() > 0


def test_calibrate_model_that_outputs_zeros_matches_its_array():
    logits, labels = sample_logits(500, 3)
    probabilities = (
        np.random.default_rng(1).multinomial(5, special.softmax(logits.astype(float), 1)) / 5
    )
    model = ka.calibrate(
        build_linear_model(np.eye(3)), probabilities, labels, "temperature", from_logits=False
    )
    expected = predict_calibrated(probabilities, labels, probabilities, "temperature", False)
    np.testing.assert_allclose(to_numpy(model(np.float32(probabilities))), expected, atol=1e-3)
    assert model.get_layer("calibrator").temperature < 3


@pytest.mark.once
@every_method
def test_calibrate_one_error_in_200_rows_keeps_nll(method):
    logits, labels = sample_logits(10_000, 2, scale=12)
    logits /= 5
    errors = np.flatnonzero(logits.argmax(axis=1) != labels)
    closest_error = errors[np.abs(np.diff(logits[errors])).argmin()]
    rows = np.append(np.setdiff1d(np.arange(300), errors)[:199], closest_error)
    result = predict_calibrated(logits[rows], labels[rows], logits, method)
    assert compute_nll(result, labels) <= compute_nll(apply_temperature(logits, 1), labels)
    assert result.min() > 0


@pytest.mark.parametrize(
    "method", [pytest.param(m, marks=pytest.mark.core) if m == "auto" else m for m in METHODS]
)
def test_calibrated_model_saves_and_leaves_original_unchanged(method, tmp_path):
    x, labels = make_noisy_data(300)
    model = build_linear_model(8 * np.eye(6, 3), activation="softmax")
    before, config = to_numpy(model(x)), model.to_json()
    batches = ((x[i : i + 100], np.eye(3)[labels[i : i + 100]]) for i in (0, 100, 200))
    calibrated = ka.calibrate(model, batches, method=method, verbose=0)
    calibrated.save(tmp_path / "model.keras")
    after = keras.saving.load_model(tmp_path / "model.keras").predict_on_batch(x)
    np.testing.assert_allclose(after, to_numpy(calibrated(x)), atol=1e-5)
    np.testing.assert_allclose(after.sum(axis=1), 1, atol=1e-5)
    agreement = np.mean(after.argmax(axis=1) == before.argmax(axis=1))
    assert agreement >= (0.95 if method == "auto" else 1)
    assert compute_nll(after, labels) < compute_nll(before, labels)
    np.testing.assert_array_equal(to_numpy(model(x)), before)
    assert model.to_json() == config


@pytest.mark.once
@pytest.mark.parametrize(
    ("x", "labels", "options", "message"),
    [
        (np.zeros((2, 6)), [0, 1], {"method": "temprature"}, "Did you mean temperature"),
        (np.zeros((0, 6)), [], {}, "no samples"),
        (np.full((2, 6), np.nan), [0, 1], {}, "finite"),
        (np.zeros((2, 6)), [0, np.nan], {}, "the label nan"),
        (np.zeros((2, 6)), [0], {}, "one row for each sample"),
        (np.zeros((2, 6)), None, {}, "Labels are"),
        (np.zeros((2, 6)), [0, 1], {"sample_weight": [0, 0]}, "above zero"),
        (np.zeros((2, 6)), [9, 9], {"ignore_class": 9}, "above zero"),
        (np.zeros((2, 6)), [0, 1], {"leave_out": ["blurr"]}, "Did you mean blur"),
    ],
)
def test_calibrate_invalid_input_raises(x, labels, options, message):
    with pytest.raises(ValueError, match=message):
        ka.calibrate(build_mlp(), x, labels, **options)


@every_method
def test_calibrated_model_nan_logits_stay_nan(method):
    logits, labels = sample_logits(300, 3)
    model = ka.calibrate(2 * logits, labels, method=method, from_logits=True)
    result = model.predict_on_batch(np.float32([[np.nan] * 3, [0, 1, np.nan], [0, 1, 2]]))
    assert np.isnan(result).any(axis=1).tolist() == [True, True, False]
