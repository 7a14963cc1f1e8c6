"""What `method="auto"` does with the logits of a multiclass task."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from calibration.simulation import (
    compute_brier_score,
    compute_divergence,
    compute_nll,
    predict_calibrated,
    sample_labels,
    sample_logits,
)
from helpers import get_data_path
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn.linear_model import LogisticRegression

import keras_aradals as ka
from benchmarks.calibration_suite import compute_aurc, iterate_cases
from keras_aradals.calibration import regression
from keras_aradals.math.solvers import minimize_loss

pytestmark = pytest.mark.once
# A bias in the logits of balanced classes is also what a balanced held-out set looks like.
ignore_label_shift = pytest.mark.filterwarnings("ignore:Class .* of the held-out data")


def test_auto_part_of_suite_keeps_its_scores():
    references = json.loads(get_data_path("outputs/calibration_suite.json").read_text())
    references = {(case["name"], case["calibration_count"]): case for case in references}
    nll_ratios, cases = [], iterate_cases(get_data_path("outputs/calibration_suite.npz"))
    for case in [case for index, case in enumerate(cases) if index % 3 == 0]:
        reference = references[case.name, len(case.labels)]
        result = predict_calibrated(
            case.probabilities, case.labels, case.test_probabilities, from_logits=False
        )
        peer_nlls = np.array([reference[name][0] for name in ("probmetrics", "prototype")])
        nll_ratios.append(compute_nll(result, case.test_labels) / peer_nlls)
        assert compute_brier_score(result, case.test_labels) < 1.05 * reference["uncalibrated"][1]
    np.testing.assert_array_less(np.exp(np.log(nll_ratios).mean(axis=0)), [0.91, 1.01])


def test_auto_cifar100_ranks_errors_as_well_as_margin():
    data = np.load(get_data_path("outputs/cifar100_resnet20.npz"))
    logits, labels = data["logits"].astype(float), data["labels"]
    result = predict_calibrated(logits[:5000], labels[:5000], logits[5000:])
    logits, labels = logits[5000:], labels[5000:]
    scores = np.diff(np.sort(logits)[:, -2:])[:, 0], special.softmax(logits, axis=1).max(axis=1)
    best = min(compute_aurc(score, logits.argmax(axis=1) == labels) for score in scores)
    assert compute_aurc(result.max(axis=1), result.argmax(axis=1) == labels) <= best


@pytest.mark.parametrize("num_classes", [2, 10, 1000])
@pytest.mark.parametrize("sample_count", [200, 2000])
def test_auto_overconfident_logits_is_close_to_temperature(sample_count, num_classes):
    new, _ = sample_logits(300, num_classes, seed=99)
    divergences = [
        compute_divergence(new, predict_calibrated(2 * logits, labels, 2 * new))
        for logits, labels in (sample_logits(sample_count, num_classes, seed=i) for i in range(2))
    ]
    # Maximum likelihood loses half a nat for each parameter.
    assert np.mean(divergences) < 5 / sample_count


@pytest.mark.parametrize("num_classes", [5, 300])
def test_auto_nonlinear_distortion_is_corrected(num_classes):
    def get_true_logits(logits):
        return np.maximum(logits, 0) + 0.1 * logits

    (logits, _), (new, _) = (sample_logits(3000, num_classes, seed=i, scale=4) for i in (0, 1))
    if num_classes > 5:
        logits, new = logits - 8, new - 8
    labels = sample_labels(get_true_logits(logits), np.random.default_rng(2))
    auto, temperature = (
        compute_divergence(get_true_logits(new), predict_calibrated(logits, labels, new, method))
        for method in ("auto", "temperature")
    )
    assert auto < 0.7 * temperature


@pytest.mark.parametrize("bias", [5.0, 20.0])
def test_auto_biased_sigmoid_matches_platt_scaling(bias):
    (logits, labels), (new, _) = (sample_logits(3000, 2, [0, -6], seed) for seed in (0, 1))
    scores, new_scores = (1.5 * np.diff(values) + bias for values in (logits, new))
    expected = LogisticRegression(C=1e6).fit(scores, labels).predict_proba(new_scores)[:, 1:]
    assert np.abs(predict_calibrated(scores, labels, new_scores) - expected).mean() < 0.01


def test_auto_class_weighted_model_recovers_base_rate():
    table = pd.read_csv(get_data_path("mammography.csv.gz")).sample(frac=1, random_state=0)
    x, labels = table.to_numpy()[:, :-1], table.to_numpy()[:, -1].astype(int)
    trained = LogisticRegression(class_weight="balanced").fit(x[:6000], labels[:6000])
    scores, new = np.split(trained.decision_function(x[6000:])[:, None], [2000])
    expected = LogisticRegression(C=1e6).fit(scores, labels[6000:8000]).predict_proba(new)
    result = predict_calibrated(scores, labels[6000:8000], new)
    assert special.expit(new).mean() > 0.14 and result.mean() == pytest.approx(0.023, abs=0.008)
    nll = compute_nll(np.hstack([1 - result, result]), labels[8000:])
    assert nll < 1.02 * compute_nll(expected, labels[8000:])


@ignore_label_shift
@pytest.mark.parametrize(
    "biases", [3.0 * (np.arange(30) == 7), np.linspace(-1.5, 1.5, 30), np.linspace(-1.5, 1.5, 8)]
)
def test_auto_class_biases_are_corrected(biases):
    (logits, labels), (new, _) = (sample_logits(4000, len(biases), seed=i) for i in (0, 1))
    model = ka.calibrate(logits + biases, labels, from_logits=True)
    result = model.predict_on_batch(np.float32(new + biases))
    baseline = predict_calibrated(logits + biases, labels, new + biases, "temperature")
    assert compute_divergence(new, result) < 0.025 < 0.08 < compute_divergence(new, baseline)
    assert np.corrcoef(model.get_layer("calibrator").biases, biases)[0, 1] < -0.8


def test_auto_mixed_logits_are_corrected_by_matrix():
    (logits, labels), (new, _) = (sample_logits(4000, 4, seed=i, scale=2) for i in (0, 1))
    mixing = np.eye(4) + 0.5 * np.eye(4, k=1)
    auto, temperature = (
        compute_divergence(new, predict_calibrated(logits @ mixing, labels, new @ mixing, method))
        for method in ("auto", "temperature")
    )
    assert auto < 0.03 < 0.08 < temperature


@settings(max_examples=6)
@given(st.floats(2, 7), st.integers(1, 5), st.sampled_from([2, 6]))
def test_auto_outliers_cost_about_their_fraction(exponent, outlier_count, num_classes):
    (logits, labels), (new, _) = (sample_logits(1200, num_classes, seed=i) for i in (0, 1))
    logits[range(outlier_count), (labels[:outlier_count] + 1) % num_classes] = 10**exponent
    divergence = compute_divergence(new, predict_calibrated(logits, labels, new))
    assert divergence < (2 + 1.5 * outlier_count) / 1200


@pytest.mark.parametrize("num_classes", [2, 3, 40])
def test_auto_extreme_logits_keep_class_and_positive_probabilities(num_classes):
    logits, labels = sample_logits(300, num_classes)
    new = np.concatenate([scale * np.eye(num_classes) for scale in (20, 1e3, 1e20, 0)])
    new[-1, 1:] = -np.inf
    result = predict_calibrated(3 * logits, labels, new)
    assert ((result > 0) & (result < 1)).all()
    assert (result.argmax(axis=1) == new.argmax(axis=1))[: 3 * num_classes].all()


@ignore_label_shift
def test_auto_tiny_biased_logits_are_sharpened():
    (logits, labels), (new, _) = sample_logits(400, 3), sample_logits(1000, 3, seed=1)
    biases = np.float32([3, 0, 0])
    result = predict_calibrated((logits + biases) / 50, labels, (new + biases) / 50)
    assert compute_divergence(new, result) < 0.02


@ignore_label_shift
def test_auto_absent_class_is_still_predicted():
    (logits, labels), (new, new_labels) = sample_logits(4000, 5), sample_logits(2000, 5, seed=1)
    biases, rows = np.float32([2, -2, 0, 0, 0]), labels != 4
    with pytest.warns(UserWarning, match=r"no sample of the classes \[4\]"):
        result = predict_calibrated(logits[rows] + biases, labels[rows], new + biases)
    recall, true_recall = ((v.argmax(axis=1) == 4)[new_labels == 4].mean() for v in (result, new))
    assert recall > 0.8 * true_recall and compute_divergence(new, result) < 0.04


def test_auto_uninformative_model_warns():
    logits, labels = sample_logits(500, 3)
    with pytest.warns(UserWarning, match="no better than chance"):
        result = predict_calibrated(logits, np.roll(labels, 1), logits)
    assert np.abs(result - 1 / 3).mean() < 0.05


def sample_balanced_rows(seed=0):
    """Return a balanced held-out set of a model whose data has about 3% positives."""
    logits, labels = sample_logits(20_000, 2, [0, -8], seed)
    rows = np.concatenate([np.flatnonzero(labels == k)[:300] for k in (0, 1)])
    return logits[rows], labels[rows], labels.mean()


def test_auto_balanced_held_out_set_warns_with_cause_and_remedy():
    logits, labels, _ = sample_balanced_rows()
    with pytest.warns(UserWarning, match=r"Class 1 is 50\.0%.*balanced held-out.*`class_prior`"):
        ka.calibrate(logits, labels, from_logits=True)


@pytest.mark.parametrize("method", ["auto", "temperature"])
def test_calibrate_missing_class_directory_warns_and_keeps_classes(method):
    logits, labels = sample_logits(1000, 6, scale=8)
    logits, labels = logits[labels != 3], labels[labels != 3]
    with pytest.warns(UserWarning, match="label 3 as 4, 4 as 5.*directory.*class_prior") as records:
        result = predict_calibrated(logits, labels - (labels > 3), logits, method)
    assert len(records) == 1 and (result.argmax(axis=1) == logits.argmax(axis=1)).all()


@pytest.mark.parametrize("is_trained_balanced", [False, True])
def test_class_prior_balanced_held_out_set_recovers_deployment(is_trained_balanced):
    (logits, labels, rate), (new, _) = sample_balanced_rows(), sample_logits(3000, 2, [0, -8], 1)
    biases = is_trained_balanced * np.float32([0, -special.logit(rate)])
    result = predict_calibrated(logits + biases, labels, new + biases, class_prior=rate)
    assert result[:, 1].mean() == pytest.approx(rate, rel=0.15)
    assert compute_divergence(new, result) < 0.005


def test_class_prior_many_classes_with_few_samples_recovers_deployment():
    biases = np.linspace(2, -2, 60)
    (logits, labels), (new, _) = (
        sample_logits(30_000, 60, biases),
        sample_logits(500, 60, biases, 1),
    )
    rows = np.concatenate([np.flatnonzero(labels == k)[:10] for k in range(60)])
    result = predict_calibrated(logits[rows], labels[rows], new, class_prior=np.bincount(labels))
    assert compute_divergence(new, result) < 0.03


@pytest.mark.parametrize(
    "prior", [[9, 1], 0.1, {1: 0.1, 0: 0.9}, pd.Series({"yes": 10, "no": 90})], ids=str
)
def test_class_prior_no_errors_applies_bayes_rule(prior):
    options = {"class_prior": prior, "class_names": ["no", "yes"]}
    with pytest.warns(UserWarning, match="keeps the temperature 1"):
        result = predict_calibrated(np.eye(2), ["no", "yes"], [[0, 0]], **options)
    np.testing.assert_allclose(result, [[0.9, 0.1]], rtol=1e-5)


@pytest.mark.parametrize("prior", [[1, 1, 1], [0, 1], 1.5, [np.nan, 1], {0: 1, 2: 1}, "balanced"])
def test_class_prior_invalid_raises(prior):
    with pytest.raises((ValueError, TypeError), match="`class_prior` must"):
        ka.calibrate([0.2, 0.7], [1, 0], class_prior=prior)


def test_calibrated_predictions_saved_model_orders_and_validates_columns(tmp_path):
    logits, labels = sample_logits(1000, 3)
    expected = predict_calibrated(2 * logits, labels, 2 * logits)
    frame = pd.DataFrame(special.softmax(2 * logits, axis=1), columns=["cat", "dog", "eel"])
    ka.calibrate(frame, frame.columns[labels]).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    result = loaded.predict(frame[["eel", "cat", "dog"]], verbose=0)
    np.testing.assert_allclose(result, expected, atol=0.01)
    with pytest.raises(ValueError, match="from_logits"):
        loaded.predict(logits)
    with pytest.raises(ValueError, match="3 classes that were calibrated"):
        loaded.predict(np.eye(4))


def test_calibrated_predictions_one_rounded_column_stays_one_column():
    logits, labels = sample_logits(2000, 2)
    rounded = special.expit(2 * np.diff(logits)[:, 0]).round(2)
    result = ka.calibrate(rounded, labels).predict(rounded, verbose=0)
    nll = compute_nll(np.hstack([1 - result, result]), labels)
    assert result.shape == (2000, 1) and nll < 1.1 * compute_nll(special.softmax(logits, 1), labels)


@pytest.mark.parametrize("case", ["dense", "sampled", "multilabel"])
def test_regression_gradient_matches_finite_differences(case, monkeypatch):
    errors = []

    def check_gradient(compute_loss, start, **options):
        point, direction = 0.3 * np.random.default_rng(0).normal(size=(2, len(start)))
        gradient = compute_loss(point)[1]
        direction = gradient + direction * gradient.std()
        direction *= 0.05 / np.linalg.norm(direction)
        change = compute_loss(point + direction)[0] - compute_loss(point - direction)[0]
        errors.append(abs(change / (2 * gradient @ direction) - 1))
        return minimize_loss(compute_loss, start, **options)

    monkeypatch.setattr(regression, "minimize_loss", check_gradient)
    logits, labels = sample_logits(300, 40 if case == "sampled" else 4)
    if case == "multilabel":
        ka.calibrate(logits, np.eye(4)[labels], from_logits=True, task="multilabel")
    else:
        ka.calibrate(logits, labels, from_logits=True, class_prior=np.arange(logits.shape[1]) + 20)
    assert len(errors) == 1 and errors[0] < 0.01


def test_minimize_loss_limits_blas_threads_only_while_it_runs():
    pools, thread_counts = threadpoolctl.ThreadpoolController().select(user_api="blas"), []

    def compute_loss(x):
        thread_counts.extend(pool["num_threads"] for pool in pools.info())
        return (x - 3) @ (x - 3), 2 * (x - 3)

    with pools.limit(limits=2):
        before = pools.info()
        np.testing.assert_allclose(minimize_loss(compute_loss, np.zeros(2)), 3, atol=1e-5)
        assert set(thread_counts) <= {1} and pools.info() == before
