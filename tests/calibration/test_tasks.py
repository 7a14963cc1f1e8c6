"""Calibrating multi-label and segmentation models."""

import tracemalloc

import keras
import numpy as np
import pytest
from calibration.simulation import compute_divergence, predict_calibrated, sample_labels
from helpers import build_linear_model, to_numpy
from keras import layers
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import jaccard_score

import keras_aradals as ka
from keras_aradals.calibration.calibrate import METHODS
from keras_aradals.calibration.collection import DataCollector
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.tasks.segmentation import SegmentationTask

LABEL_BIASES = np.linspace(-7, -2, 20)


def sample_multilabel(sample_count, seed):
    random = np.random.default_rng(seed)
    logits = (1.5 * random.normal(size=(sample_count, 20)) + LABEL_BIASES).astype("float32")
    return logits, (random.random(logits.shape) < special.expit(logits)).astype(int)


def compute_binary_divergence(true_logits, probabilities):
    true_logits = np.stack([0 * true_logits, true_logits], axis=-1)
    return compute_divergence(true_logits, np.stack([1 - probabilities, probabilities], axis=-1))


def predict_platt(scores, labels, new_scores):
    if not labels.any():
        return np.full(new_scores.shape, 0.5 / len(labels))
    model = LogisticRegression(C=100).fit(scores.reshape(-1, 1), labels.ravel())
    return model.predict_proba(new_scores.reshape(-1, 1))[:, 1].reshape(new_scores.shape)


@pytest.mark.once
@pytest.mark.parametrize("sample_count", [300, 3000])
@pytest.mark.parametrize("biases", [1.0, -0.5 * LABEL_BIASES], ids=["shared", "per_label"])
def test_multilabel_matches_better_of_shared_and_per_label_platt(biases, sample_count):
    (logits, labels), (new, _) = sample_multilabel(sample_count, 0), sample_multilabel(2000, 1)
    scores, new_scores = 1.5 * (logits + biases), 1.5 * (new + biases)
    assert sample_count > 300 or not labels.any(axis=0).all()
    per_label = np.transpose(list(map(predict_platt, scores.T, labels.T, new_scores.T)))
    auto, *baselines = (
        compute_binary_divergence(new, probabilities)
        for probabilities in (
            predict_calibrated(scores, labels, new_scores),
            predict_platt(scores, labels, new_scores),
            per_label,
        )
    )
    assert auto < min(baselines) + 4 / labels.size


@pytest.mark.core
def test_multilabel_model_saves_and_ignores_missing_labels(tmp_path):
    logits, labels = sample_multilabel(1000, 0)
    labels[(np.arange(1000) % 2 == 0)[:, None] & (np.arange(20) % 2 == 0)] = -1
    model = build_linear_model(np.eye(20), np.full(20, 2.0), "sigmoid")
    ka.calibrate(model, logits, labels, ignore_class=-1, verbose=0).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert compute_binary_divergence(logits, loaded.predict_on_batch(logits)) < 0.001
    assert len(loaded.get_layer("calibrator").biases) == 20


@pytest.mark.once
@pytest.mark.parametrize("method", METHODS)
def test_multilabel_array_improves_with_every_method(method):
    logits, labels = sample_multilabel(500, 0)
    probabilities = special.expit(2 * logits)
    result = ka.calibrate(probabilities, labels, method=method).predict(probabilities, verbose=0)
    before, after = (compute_binary_divergence(logits, p) for p in (probabilities, result))
    assert result.shape == labels.shape and after < 0.3 * before


@pytest.mark.once
def test_multilabel_class_prior_raises():
    with pytest.raises(ValueError, match="multi-label"):
        ka.calibrate(*sample_multilabel(50, 0), from_logits=True, class_prior=0.1)


def sample_masks(image_count, seed, biases=(3, 0, -2), side=16):
    random = np.random.default_rng(seed)
    logits = 1.5 * random.normal(size=(image_count, side, side, len(biases))) + biases
    return logits.astype("float32"), sample_labels(logits, random)


def compute_mean_iou(masks, scores):
    return jaccard_score(masks.ravel(), scores.argmax(axis=-1).ravel(), average="macro")


@pytest.mark.once
@pytest.mark.parametrize(("rare_class_bias", "preserves_class"), [(1.0, True), (-3.0, False)])
def test_segmentation_corrects_biases_without_lowering_iou(rare_class_bias, preserves_class):
    (logits, masks), (new, new_masks) = sample_masks(100, 0), sample_masks(100, 1)
    biases = np.float32([0, 1, 1.5]) * rare_class_bias
    model = ka.calibrate(2 * (logits + biases), masks, from_logits=True)
    result = model.predict_on_batch(2 * (new + biases))
    baseline = predict_calibrated(2 * (logits + biases), masks, 2 * (new + biases), "temperature")
    assert model.get_layer("calibrator").preserves_class == preserves_class
    assert compute_mean_iou(new_masks, result) >= compute_mean_iou(new_masks, new + biases)
    assert compute_divergence(new, result) < 0.4 * compute_divergence(new, baseline)


@pytest.mark.core
def test_segmentation_model_ignores_class_and_takes_any_size(tmp_path):
    logits, masks = sample_masks(30, 0)
    masks[:, :8] = 255
    inputs = keras.Input((None, None, 3))
    model = keras.Model(inputs, layers.Softmax()(layers.Rescaling(3.0)(inputs)))
    ka.calibrate(model, logits, masks, ignore_class=255, verbose=0).save(tmp_path / "model.keras")
    new, _ = sample_masks(5, 1, side=24)
    result = keras.saving.load_model(tmp_path / "model.keras").predict_on_batch(new)
    assert compute_divergence(new, result) < 0.005


@pytest.mark.once
@pytest.mark.parametrize("method", METHODS)
def test_segmentation_binary_array_improves_with_every_method(method):
    logits, masks = sample_masks(20, 0, (1, 0))
    true_logits = np.diff(logits)[..., 0]
    probabilities = special.expit(3 * true_logits)
    result = ka.calibrate(probabilities, masks, method=method).predict(probabilities, verbose=0)
    assert result.shape == (20, 16, 16, 1)
    assert compute_binary_divergence(true_logits, result[..., 0]) < 0.01


def test_token_tagger_padding_has_no_effect():
    random = np.random.default_rng(0)
    table = 2 * random.normal(size=(50, 3)).astype("float32")
    table[0] = 9, 0, 0
    tokens = random.integers(1, 50, (200, 20)) * (np.arange(20) < 10)
    tags = np.where(tokens, sample_labels(table[tokens], random), 1)
    embedding = layers.Embedding(50, 3, mask_zero=True, weights=[2 * table])
    model = keras.Sequential([keras.Input((20,), dtype="int32"), embedding])
    calibrated = ka.calibrate(model, tokens, tags, from_logits=True, verbose=0)
    result = to_numpy(calibrated(tokens))
    assert compute_divergence(table[tokens][:, :10], result[:, :10]) < 0.01
    # The calibrated model keeps the mask, so that later calls skip the padding too.
    again = ka.calibrate(calibrated, tokens, tags, "temperature", verbose=0)
    assert again.get_layer("calibrator").temperature == pytest.approx(1, abs=0.1)


def collect_masks(batches):
    collector = DataCollector()
    for logits, masks in batches:
        task = SegmentationTask(logits.shape[-1])
        collector.add(PredictionBatch.from_class_scores(logits, True, task, masks))
    return collector.get_data()


@pytest.mark.once
def test_collector_duplicated_pixels_add_no_effective_samples():
    logits, masks = sample_masks(200, 0, side=4)
    enlarged = (array.repeat(4, axis=1).repeat(4, axis=2) for array in (logits, masks))
    original, duplicated = collect_masks([(logits, masks)]), collect_masks([tuple(enlarged)])
    assert original.size > 0.7 * masks.size
    assert duplicated.size == pytest.approx(original.size, rel=0.3)


@pytest.mark.once
def test_collector_long_stream_is_uniform_in_bounded_memory():
    batch = sample_masks(4, 0, side=128)
    tracemalloc.start()
    data = collect_masks([batch] * 100)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    counts = np.bincount(data.sample_indices // 40)
    assert peak_bytes < 0.3 * 100 * batch[0].nbytes and counts.min() > 0.9 * counts.max()
