"""The audit of multi-label and segmentation models."""

import base64
import io
import json
import tracemalloc

import keras
import numpy as np
import pytest
from helpers import build_linear_model, compute_ece, to_numpy
from PIL import Image
from scipy import ndimage, special

import keras_aradals as ka
from benchmarks.verdict import SIMULATIONS

MASKS = SIMULATIONS["Masks, errors in patches"]


def sample_multilabel(num_samples=5000):
    generator = np.random.default_rng(0)
    logits = generator.normal([-1, -2, 0, -4], 2, (num_samples, 4)).astype("float32")
    return logits, (generator.random(logits.shape) < special.expit(logits)).astype(int)


def sample_masks(num_samples=30):
    logits = MASKS.sample_logits(num_samples)
    return logits, next(MASKS.sample_labels(logits))


def build_identity_segmenter(num_classes):
    layer = keras.layers.Activation("linear")
    return keras.Sequential([keras.Input((None, None, num_classes)), layer])


def test_audit_calibrated_sigmoids_passes_for_arrays_and_models():
    logits, y = sample_multilabel()
    p, model = special.expit(logits), build_linear_model(np.eye(4), activation="sigmoid")
    shifted = ka.shift.ShiftedData("same", ["fog"], [1], lambda *_: [(logits, y)])
    reports = [ka.audit(p, y), ka.audit(logits, y, from_logits=True)]
    reports.append(ka.audit(model, logits, y, shift=shifted, verbose=0))
    expected = compute_ece(np.c_[1 - p.ravel(), p.ravel()], y.ravel())
    for result in (report.models["model"] for report in reports):
        assert (result["task"], result["verdict"], result["samples"]) == (
            "multilabel",
            "calibrated",
            5000,
        )
        assert result["ece"] == pytest.approx(expected, abs=1e-5) and expected < 0.01
        assert result["brier"] == pytest.approx(np.square(p - y).mean(), abs=1e-5)
    assert result["shift"]["average"]["ece"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="Omit `attack`"):
        ka.audit(model, logits, y, attack=ka.attacks.FastCarliniWagnerL2())


@pytest.mark.once
def test_audit_multilabel_with_missing_labels_leads_with_worst_label():
    logits, y = sample_multilabel()
    y[::3, 0], names = -1, ["joy", "fear", "love", "grief"]
    p = special.expit(logits + np.array([0, 0.4, 0, 1.5]))
    report = ka.audit(p, y, class_names=names, ignore_class=-1)
    result = report.models["model"]
    assert (
        result["failed_classes"] == ["grief", "fear"] and 'label "grief"' in result["findings"][0]
    )
    verdicts = [label["verdict"] for label in result["labels"]]
    assert verdicts == ["miscalibrated"] * 2 + ["calibrated"] * 2
    assert result["labels"][0]["recall"] == pytest.approx(np.mean(p[y[:, 3] == 1, 3] > 0.5))
    joy = next(row for row in result["base_rates"] if row["name"] == "joy")
    assert joy["claimed"] == pytest.approx(p[y[:, 0] >= 0, 0].mean())
    assert "The worst of 4 labels: &#34;grief" in report._repr_html_()
    assert "ignore_class=-1" in result["remedy"]


def test_audit_masks_with_ignored_pixels_matches_numpy():
    logits, y = sample_masks()
    y[:, :3], y[7] = 255, 255
    p, is_counted = special.softmax(logits, axis=-1), y != 255
    predicted = p.argmax(axis=-1)
    cross = np.zeros((1, 5, 5), bool)
    cross[0, 2], cross[0, :, 2] = True, True
    extremes = [
        f(predicted, footprint=cross, mode="nearest")
        for f in (ndimage.minimum_filter, ndimage.maximum_filter)
    ]
    is_near = (extremes[0] != extremes[1]) & is_counted
    ious = [
        np.sum((predicted == k) & (y == k)) / np.sum(((predicted == k) | (y == k)) & is_counted)
        for k in range(5)
    ]
    batches = [(logits[:20], y[:20]), (logits[20:], y[20:])]
    for report in (
        ka.audit(p, y, ignore_class=255),
        ka.audit(build_identity_segmenter(5), batches, ignore_class=255, verbose=0),
    ):
        result = report.models["model"]
        assert (result["samples"], result["predictions"]) == (29, is_counted.sum())
        assert result["ece"] == pytest.approx(compute_ece(p[is_counted], y[is_counted]), abs=1e-5)
        assert result["regions"][0]["ece"] == pytest.approx(
            compute_ece(p[is_near], y[is_near]), abs=1e-5
        )
        assert result["mean_iou"] == pytest.approx(np.mean(ious)) and result["calibrated"]


@pytest.mark.once
def test_audit_upsampled_masks_keeps_intervals_and_verdict():
    logits, y = sample_masks()
    small, large = (
        ka.audit(
            *(v.repeat(zoom, 1).repeat(zoom, 2) for v in (logits, y)), from_logits=True
        ).models["model"]
        for zoom in (1, 4)
    )
    assert large["predictions"] == 16 * small["predictions"] and large["calibrated"]
    for key in ("ece_interval", "ece_noise_floor", "effective_samples"):
        assert large[key] == pytest.approx(small[key], rel=0.2), key


@pytest.mark.once
@pytest.mark.parametrize("num_samples", [1, 10])
def test_audit_few_images_with_many_pixels_is_undecided(num_samples):
    result = ka.audit(*sample_masks(num_samples), from_logits=True).models["model"]
    assert result["verdict"] == "undecided" and "images are too few" in result["findings"][0]


@pytest.mark.once
def test_page_binary_masks_shows_worst_image_and_boundaries():
    generator = np.random.default_rng(0)
    x = ndimage.gaussian_filter(generator.normal(0, 25, (40, 16, 24, 1)), (0, 2, 2, 0))
    y = generator.random(x.shape) < special.expit(x)
    y[13] = x[13] < 0
    y[13, :4] = x[13, :4] > 0
    model = keras.Sequential([keras.Input((16, 24, 1)), keras.layers.Activation("sigmoid")])
    report = ka.Report(json.loads(json.dumps(ka.audit(model, x, y, verbose=0).to_dict())))
    worst, page = report.models["model"]["worst_samples"][0], report._repr_html_()
    assert worst["index"] == 13 and list(worst["maps"]) == [
        "input",
        "prediction",
        "confidence",
        "errors",
    ]
    errors = np.asarray(Image.open(io.BytesIO(base64.b64decode(worst["maps"]["errors"]))))
    np.testing.assert_array_equal(errors[..., 1] < 100, y[13, ..., 0] != (x[13, ..., 0] > 0))
    assert "near a predicted boundary: " in str(report)
    assert worst["maps"]["confidence"] in page and "Near a predicted boundary" in page


@pytest.mark.core
def test_audit_padded_tokens_of_varying_length_are_excluded():
    generator = np.random.default_rng(0)
    batches = [tuple(generator.integers(0, 3, (2, 16, length))) for length in (6, 6, 9)]
    layers = [keras.layers.Embedding(3, 4, mask_zero=True), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    p = np.concatenate([to_numpy(model(x))[x > 0] for x, _ in batches])
    labels = np.concatenate([y[x > 0] for x, y in batches])
    result = ka.audit(model, batches, groups=np.arange(48) < 16, verbose=0).models["model"]
    assert result["ece"] == pytest.approx(compute_ece(p, labels), abs=1e-5)
    assert result["groups"][1]["predictions"] == np.count_nonzero(batches[0][0])


@pytest.mark.once
def test_audit_large_images_samples_pixels_in_constant_memory():
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 2, (1, 300, 300, 3)).astype("float32")
    y = (logits / 2 + generator.gumbel(size=logits.shape)).argmax(axis=-1)
    model, peaks = build_identity_segmenter(3), []
    for num_images in (4, 4, 20):
        tracemalloc.start()
        result = ka.audit(model, [(logits, y)] * num_images, verbose=0).models["model"]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    expected = compute_ece(special.softmax(logits, axis=-1).reshape(-1, 3), y.ravel())
    assert result["sampled_positions"] == 45_000 and result["ece"] == pytest.approx(
        expected, abs=5e-3
    )
    assert peaks[2] < 1.1 * peaks[1]
