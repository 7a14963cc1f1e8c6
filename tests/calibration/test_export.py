"""The default calibrator in an export and under an attack."""

import keras
import numpy as np
import pytest
from calibration.simulation import sample_labels, sample_logits
from helpers import build_linear_model, to_numpy
from scipy import special
from serving.loaders import run_in_openvino

import keras_aradals as ka


@pytest.mark.once
@pytest.mark.parametrize("num_classes", [3, 30])
def test_export_stacked_calibrator_matches_run_in_openvino(num_classes, tmp_path):
    logits, labels = sample_logits(600, num_classes)
    x = special.softmax(2 * logits, axis=1).round(3)
    model = build_linear_model(np.eye(num_classes))
    calibrated = ka.calibrate(model, x, labels, from_logits=False, verbose=0)
    served = run_in_openvino(ka.export(calibrated, tmp_path, warmup=x[:2]), x[:40])
    np.testing.assert_allclose(served["probabilities"], to_numpy(calibrated(x[:40])), atol=1e-4)


@pytest.mark.once
@pytest.mark.parametrize(("shape", "activation"), [((5,), "sigmoid"), ((8, 8, 3), "softmax")])
def test_export_multilabel_and_masks_match_on_openvino(shape, activation, tmp_path):
    random = np.random.default_rng(0)
    x = 2 * random.normal(size=(60, *shape)).astype("float32")
    is_mask = activation == "softmax"
    labels = sample_labels(x, random) if is_mask else (x > random.logistic(size=x.shape)) * 1
    stack = [keras.layers.Rescaling(2.0), keras.layers.Activation(activation)]
    calibrated = ka.calibrate(keras.Sequential([keras.Input(shape), *stack]), x, labels, verbose=0)
    served = run_in_openvino(ka.export(calibrated, tmp_path), x[:4])
    np.testing.assert_allclose(served["probabilities"], to_numpy(calibrated(x[:4])), atol=1e-4)


def test_attack_on_calibrated_model_finds_distance_of_original():
    x, labels = sample_logits(2000, 3)
    calibrated = ka.calibrate(build_linear_model(2 * np.eye(3)), x, labels, verbose=0)
    expected = np.diff(np.sort(x[:40])[:, -2:])[:, 0] / np.sqrt(2)
    ratios = ka.adversarial_robustness(calibrated, x[:40], verbose=0) / expected
    assert np.median(ratios) == pytest.approx(1, abs=0.05) and ratios[expected > 0.5].max() < 2
