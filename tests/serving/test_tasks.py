"""Exports and monitors of multi-label, segmentation and per-token models."""

import hub_models
import keras
import numpy as np
import pytest
from helpers import build_linear_model, make_noisy_data, to_numpy
from keras import layers
from scipy import special
from serving.images import create_photo, encode_image
from serving.loaders import run_in_cpp, run_in_openvino, run_in_python

import keras_aradals as ka

pytestmark = pytest.mark.once


def make_multilabel_data(samples, seed=0):
    x, _ = make_noisy_data(samples, seed=seed)
    return x, np.int32(np.random.default_rng(seed + 9).logistic(size=(samples, 3)) < 3 * x[:, :3])


def make_masks(samples, seed=0, shape=(12, 16)):
    """Return images whose pixels share an offset, and their masks with a border of 255."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(samples, *shape, 3)) + random.normal(size=(samples, 1, 1, 3))
    masks = (2 * x + random.gumbel(size=x.shape)).argmax(axis=-1)
    masks[:, 0] = 255
    return np.float32(x), masks


def build_segmenter(num_columns=3, activation=None, shape=(None, None)):
    head = layers.Conv2D(num_columns, 1, activation=activation, use_bias=False)
    model = keras.Sequential([keras.Input((*shape, 3)), head])
    head.set_weights([4 * np.eye(3, num_columns)[None, None]])
    return model


def assert_same_drift(drift, expected):
    assert (drift.changed, drift.samples) == (expected.changed, expected.samples)
    assert drift.accuracy == pytest.approx(expected.accuracy, abs=1e-3)
    assert list(drift.changed_classes) == list(expected.changed_classes)


def test_multilabel_calibrated_export_serves_thresholds_and_monitor(tmp_path):
    names, (x, y) = ["a", "b", "c"], make_multilabel_data(600)
    classifier = build_linear_model(6 * np.eye(6, 3), activation="sigmoid")
    model = ka.calibrate(classifier, *make_multilabel_data(400, seed=2), verbose=0)
    threshold = ka.choose_threshold(model, x, y, min_recall=0.9, verbose=0)
    monitor = ka.Monitor(model, x, y, class_names=names, verbose=0)
    directory = ka.export(model, tmp_path, names, threshold=threshold, monitor=monitor)

    new_x, new_y = make_multilabel_data(400, seed=1)
    response = run_in_openvino(directory, new_x)
    expected, is_positive = to_numpy(model(new_x)), threshold.predict(new_x, verbose=0)
    np.testing.assert_allclose(response["probabilities"], expected, atol=1e-4)
    np.testing.assert_array_equal(response["is_positive"], is_positive)
    np.testing.assert_array_equal(response["label_names"], np.where(is_positive, names, ""))
    drift = monitor.check_outputs(response)
    assert not drift.drifted
    assert drift.accuracy == pytest.approx(np.mean((expected > 0.5) == new_y), abs=0.03)
    new_x[:, 1] -= 1
    drift = monitor.check(new_x, verbose=0)
    assert next(iter(drift.changed_classes)) == "b"
    assert_same_drift(monitor.check_outputs(run_in_openvino(directory, new_x)), drift)


def test_multilabel_logits_without_loss_take_task_argument(tmp_path):
    model, (x, _) = build_linear_model(np.eye(6, 3)), make_multilabel_data(9)
    response = run_in_python(ka.export(model, tmp_path, task="multilabel"), inputs=x)
    np.testing.assert_allclose(response["probabilities"], special.expit(x[:, :3]), atol=1e-6)
    np.testing.assert_array_equal(response["is_positive"], x[:, :3] > 0)


def test_segmentation_calibrated_export_serves_sets_and_monitor(tmp_path):
    x, masks = make_masks(200)
    options = {"ignore_class": 255, "verbose": 0}
    model = ka.calibrate(build_segmenter(), *make_masks(60, seed=2), **options)
    sets, monitor = (
        ka.prediction_sets(model, x, masks, **options),
        ka.Monitor(model, x, masks, **options),
    )
    directory = ka.export(model, tmp_path, list("abc"), sets=sets, monitor=monitor)

    new_x = make_masks(60, seed=1)[0] + np.float32([1.5, 0, 0])
    new_x[7, 3, 3, 0] = np.nan
    response, is_valid = run_in_openvino(directory, new_x), np.arange(60) != 7
    expected = to_numpy(model(new_x[is_valid]))
    assert "class_name" not in response and (response["class_id"][7] == -1).all()
    np.testing.assert_array_equal(response["valid"], is_valid)
    np.testing.assert_allclose(response["probabilities"][is_valid], expected, atol=1e-4)
    assert np.mean(response["class_id"][is_valid] != expected.argmax(axis=-1)) < 1e-3
    expected_sets = sets.predict(new_x[is_valid], verbose=0)
    assert np.mean(response["prediction_set"][is_valid] != expected_sets) < 1e-3
    drift = monitor.check(new_x, verbose=0)
    assert drift.invalid_rows == (7,) and drift.changed_classes["0"][1] > 0.5
    log = {key: values for key, values in response.items() if values.ndim < 3}
    assert_same_drift(monitor.check_outputs(log), drift)
    class_ids = run_in_cpp(directory, new_x[:2])["class_id"]
    assert np.mean(class_ids != response["class_id"][:2].ravel()) < 0.01


def test_segmentation_monitor_counts_images_and_ignores_labels():
    model, (x, masks) = build_segmenter(), make_masks(240)
    batches = [(x[:200], masks[:200]), make_masks(40, seed=9, shape=(12, 20))]
    monitor = ka.Monitor(model, batches, ignore_class=255, verbose=0)
    accuracy = np.mean((x.argmax(axis=-1) == masks)[:, 1:])
    # A test that counted pixels would raise an alarm on nearly each of these.
    drifts = [monitor.check(make_masks(40, seed)[0], verbose=0) for seed in range(10, 20)]
    assert not any(drift.drifted for drift in drifts)
    assert drifts[0].reference_accuracy == pytest.approx(accuracy, abs=0.01)
    assert np.mean([drift.accuracy for drift in drifts]) == pytest.approx(accuracy, abs=0.01)


def test_segmentation_large_binary_mask_omits_probabilities(tmp_path):
    model = build_segmenter(1, "sigmoid", (256, 256))
    x, _ = make_masks(60)
    scores, masks = special.expit(4 * x[..., :1]), np.int32(x[..., 0] + x[..., 1] / 3 > 0)
    threshold = ka.choose_threshold(scores, masks, min_recall=0.7, task="segmentation")
    options = {"threshold": threshold, "image_bytes": True, "pixel_range": (-1, 1)}
    photo = create_photo(256, 256)
    directory = ka.export(model, tmp_path, **options)
    response = run_in_python(directory, "image_bytes", image_bytes=[encode_image(photo)])
    assert sorted(response) == ["class_id", "confidence", "is_positive", "valid"]
    expected = special.expit(4 * (np.asarray(photo)[None, ..., 0] / 127.5 - 1)) >= threshold.value
    np.testing.assert_array_equal(response["is_positive"], expected)
    directory = ka.export(model, tmp_path, probabilities=True)
    response = run_in_python(directory, inputs=np.zeros((1, 256, 256, 3), "float32"))
    assert response["probabilities"].shape == (1, 256, 256, 2)


def test_token_padding_gets_no_class_and_is_not_monitored(tmp_path):
    stack = [layers.Embedding(20, 8, mask_zero=True), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    random = np.random.default_rng(0)
    x = np.int32(
        random.integers(1, 20, (300, 9)) * (np.arange(9) < random.integers(3, 9, (300, 1)))
    )
    predicted = to_numpy(model(x)).argmax(axis=-1)
    monitor = ka.Monitor(model, x, np.where(x > 0, predicted, (predicted + 1) % 3), verbose=0)
    response = run_in_python(ka.export(model, tmp_path, list("BIO"), monitor=monitor), inputs=x)
    np.testing.assert_array_equal(response["class_id"], np.where(x > 0, predicted, -1))
    np.testing.assert_array_equal(response["class_name"] == b"", x == 0)
    counts = np.eye(3)[predicted] * (x > 0)[..., None]
    expected = counts.sum(axis=1) / (x > 0).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(response["class_fractions"], expected, atol=0.01)
    drift = monitor.check_outputs(response)
    assert drift.reference_accuracy == 1
    assert_same_drift(drift, monitor.check(x, verbose=0))


@pytest.mark.hub
def test_keras_hub_segmenter_is_served_from_files_and_monitored(tmp_path):
    model = hub_models.build_segmenter()
    photos = [create_photo(16, 16, seed=seed) for seed in range(132)]
    x = np.float32(photos)
    expected = special.softmax(model.predict(x, verbose=0), axis=-1)
    monitor = ka.Monitor(model, x[32:], expected[32:].argmax(axis=-1), verbose=0)
    directory = ka.export(model, tmp_path, monitor=monitor, image_bytes=True)
    files = [encode_image(photo) for photo in photos[:32]]
    response = run_in_python(directory, "image_bytes", image_bytes=files)
    np.testing.assert_allclose(response["probabilities"], expected[:32], atol=1e-4)
    assert_same_drift(monitor.check_outputs(response), monitor.check(x[:32], verbose=0))
    assert monitor.check(x[:32] / 4, verbose=0).drifted
