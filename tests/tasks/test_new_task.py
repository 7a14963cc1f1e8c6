"""A task that only this module defines works in every public call."""

from typing import override

import keras
import numpy as np
import pytest
from helpers import build_linear_model, compute_ece, to_numpy
from scipy import special

import keras_aradals as ka
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.inference import TASKS

pytestmark = pytest.mark.once
NUM_DIGITS, NUM_CLASSES = 3, 4
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(0, 2, (600, NUM_DIGITS * NUM_CLASSES)).astype("float32")
TRUE_LOGITS = X.reshape(-1, NUM_DIGITS, NUM_CLASSES)
Y = (TRUE_LOGITS + RANDOM.gumbel(size=TRUE_LOGITS.shape)).argmax(axis=-1)
# The model doubles the true logits, so it is over-confident.
PROBABILITIES = special.softmax(2 * TRUE_LOGITS, axis=-1)


class DigitsTask(Task):
    """Three digits, whose softmaxes lie side by side in one row of `3 * num_classes` columns."""

    name = "digits"
    has_positions = True

    @property
    @override
    def num_classes(self):
        return self.num_columns // NUM_DIGITS

    @override
    def get_prediction_shape(self, output_shape):
        return (NUM_DIGITS,)

    @override
    def to_class_scores(self, outputs, from_logits):
        return reshape(outputs, (-1, NUM_DIGITS, outputs.shape[-1] // NUM_DIGITS))

    @override
    def to_outputs(self, scores, from_logits):
        return reshape(scores, (-1, NUM_DIGITS * scores.shape[-1]))


def reshape(values, shape):
    return (np if isinstance(values, np.ndarray) else keras.ops).reshape(values, shape)


@pytest.fixture(autouse=True)
def register_task(monkeypatch):
    monkeypatch.setitem(TASKS, DigitsTask.name, DigitsTask)


@pytest.fixture(scope="module")
def model():
    return build_linear_model(2 * np.eye(X.shape[1]))


def compute_digit_ece(probabilities):
    return compute_ece(probabilities.reshape(-1, NUM_CLASSES), Y.ravel())


@pytest.mark.parametrize("convert", [np.asarray, keras.ops.convert_to_tensor])
def test_metric_new_task_matches_numpy(convert):
    metric = ka.metrics.ExpectedCalibrationError(task="digits", from_logits=True)
    ece = float(metric(convert(Y), convert(2 * X)))
    assert ece == pytest.approx(compute_digit_ece(PROBABILITIES), abs=1e-5)


def test_audit_new_task_fails_until_calibrated(model, monkeypatch):
    calibrated = ka.calibrate(model, X, Y, task="digits", verbose=0)
    probabilities = to_numpy(calibrated(X))
    assert probabilities.shape == X.shape
    assert np.abs(probabilities.reshape(Y.size, -1).sum(axis=1) - 1).max() < 1e-5
    report = ka.audit(model, X, Y, task="digits", verbose=0)
    before = report.models["model"]
    after = ka.audit(probabilities, Y, task="digits").models["model"]
    assert (before["task"], before["samples"], before["predictions"]) == ("digits", 600, 1800)
    assert before["ece"] == pytest.approx(compute_digit_ece(PROBABILITIES), abs=1e-5)
    assert after["ece"] == pytest.approx(compute_digit_ece(probabilities), abs=1e-5)
    assert (before["verdict"], after["verdict"]) == ("miscalibrated", "calibrated")
    # A stored report opens where its task is unknown.
    monkeypatch.delitem(TASKS, "digits")
    assert str(ka.Report(report.to_dict())) == str(report)


@pytest.mark.parametrize("fit_rule", [ka.choose_threshold, ka.prediction_sets])
def test_rule_new_task_equals_that_of_token_tags(fit_rule, model, tmp_path):
    options = {"max_error": 0.2} if fit_rule is ka.choose_threshold else {}
    rule = fit_rule(model, X, Y, task="digits", verbose=0, **options)
    expected = fit_rule(PROBABILITIES, Y, **options).predict(PROBABILITIES)
    assert 0.2 < expected.mean() < 0.9
    np.testing.assert_array_equal(rule.predict(X, verbose=0), expected)
    rule.save(tmp_path / "rule.json")
    loaded = type(rule).load(tmp_path / "rule.json")
    np.testing.assert_array_equal(loaded.predict(PROBABILITIES.reshape(X.shape)), expected)


def test_monitor_new_task_detects_only_the_shift(model, tmp_path):
    ka.Monitor(model, X[:400], Y[:400], task="digits", verbose=0).save(tmp_path / "monitor.npz")
    monitor = ka.Monitor.load(tmp_path / "monitor.npz", model)
    clean = monitor.check(X[400:], verbose=0)
    accuracy = np.mean(TRUE_LOGITS[:400].argmax(axis=-1) == Y[:400])
    assert not clean.drifted and clean.reference_accuracy == pytest.approx(accuracy, abs=0.005)
    shifted = monitor.check(X[400:] + np.tile(np.float32([3, 0, 0, 0]), NUM_DIGITS), verbose=0)
    assert shifted.drifted and shifted.changed_classes["0"][1] > 0.5


def test_task_with_labels_and_positions_is_refused():
    with pytest.raises(TypeError, match="only one of"):
        type("FrameTags", (DigitsTask,), {"has_independent_labels": True})
