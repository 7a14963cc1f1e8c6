import json
import zlib

import numpy as np
import pytest
from helpers import build_linear_model, compute_ece, write_tfds
from scipy import special

import keras_aradals as ka
from keras_aradals import shift

GENERATOR = np.random.default_rng(0)
IMAGES, LABELS = (
    GENERATOR.integers(0, 256, (5, 20, 32, 32, 3), np.uint8),
    GENERATOR.integers(0, 3, 20),
)
WEIGHTS = GENERATOR.normal(size=(2, 3072, 3)) / 10


def build_model(run=0):
    return build_linear_model(WEIGHTS[run], shape=(32, 32, 3))


def predict_probabilities(images, run=0):
    return special.softmax(images.reshape(-1, 3072) / 255 @ WEIGHTS[run], axis=1)


def test_evaluate_npy_layout_scores_each_cell(tmp_path):
    files = {"fog": IMAGES, "snow": IMAGES[::-1] // 2}
    np.save(tmp_path / "labels.npy", np.tile(LABELS, 5).astype("uint8"))
    for name, images in files.items():
        np.save(tmp_path / f"{name}.npy", images.reshape(100, 32, 32, 3))
    source = shift.from_npy(tmp_path, lambda x: x / 255, list(files), [2, 5])
    result = json.loads(json.dumps(shift.evaluate([build_model(0), build_model(1)], source)))
    expected = np.array(
        [
            [compute_ece(predict_probabilities(images[s]), LABELS) for s in (1, 4)]
            for images in files.values()
        ]
    )
    for key, values in {
        "cells": expected.ravel(),
        "by_type": expected.mean(1),
        "by_severity": expected.mean(0),
    }.items():
        np.testing.assert_allclose([row["ece"] for row in result[key]], values, atol=1e-4)
    assert result["average"]["ece"] == pytest.approx(expected.mean(), abs=1e-4)
    variance = ka.prediction_variance([predict_probabilities(IMAGES[1], run) for run in (0, 1)])
    assert result["cells"][0]["variance"] == pytest.approx(variance, abs=1e-4)
    with pytest.raises(ValueError, match=r"lacks gaussian_noise\.npy"):
        shift.from_npy(tmp_path, lambda x: x)


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "config", "split"),
    [
        ("cifar10_corrupted", "frosted_glass_blur_2", "test"),
        ("imagenet2012_corrupted", "glass_blur_2", "validation"),
    ],
)
def test_from_tfds_stored_data_matches_reference(tfds, tmp_path, name, config, split):
    zoom = 1 if name.startswith("cifar") else 7
    write_tfds(
        tfds, tmp_path, name, {split: (IMAGES[0].repeat(zoom, 1).repeat(zoom, 2), LABELS)}, config
    )
    result = shift.evaluate(
        build_model(),
        shift.from_tfds(name, lambda x: x[:, ::zoom, ::zoom] / 255, ["glass_blur"], [2], tmp_path),
    )
    assert result["average"]["ece"] == pytest.approx(
        compute_ece(predict_probabilities(IMAGES[0]), LABELS), abs=1e-4
    )


@pytest.mark.once
def test_from_tfds_missing_imagemagick_lists_requirements(tfds, tmp_path, monkeypatch):
    def raise_missing_program(*_, **__):
        raise FileNotFoundError(2, "No such file or directory", "imagemagick")

    monkeypatch.setattr(tfds, "load", raise_missing_program)
    source = shift.from_tfds("imagenet2012_corrupted", abs, ["snow"], [1], tmp_path)
    with pytest.raises(ValueError, match=r"img_val\.tar.*OpenCV, scikit-image.*snow_1"):
        shift.evaluate(build_model(), source)


@pytest.mark.once
def test_generated_each_type_is_seeded_and_keeps_range():
    pytest.importorskip("imagecorruptions")
    grey, state = IMAGES[0, :2, ..., 0], np.random.get_state()[1].copy()
    sources = [
        shift.generated(x, LABELS[:2], shift.MAIN_TYPES + shift.EXTRA_TYPES)
        for x in (grey, grey / 255)
    ]
    for corruption in sources[0].types:
        pixels, scaled = (next(iter(source.batches(corruption, 3)))[0] for source in sources)
        assert pixels.shape == grey.shape and pixels.dtype == np.uint8
        np.testing.assert_allclose(scaled * 255, pixels, atol=1e-3)
        assert corruption == "saturate" or (pixels != grey).any()
    assert "CIFAR" not in sources[0].name and (np.random.get_state()[1] == state).all()


@pytest.mark.once
@pytest.mark.parametrize(
    ("shape", "severity"), [((32, 40, 3), 2), ((330, 32, 3), 5), ((32, 32), 1)]
)
def test_generated_frost_matches_library(shape, severity):
    corrupt = pytest.importorskip("imagecorruptions").corrupt
    x = np.random.default_rng(0).integers(0, 256, (12, *shape), np.uint8)
    result, _ = next(iter(shift.generated(x, LABELS[:12], seed=7).batches("frost", severity)))
    np.random.seed([7, zlib.crc32(b"frost"), severity, 0])
    expected = np.stack([corrupt(image, severity, "frost") for image in x])
    np.testing.assert_array_equal(result, expected if x.ndim == 4 else expected.mean(3).round())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: shift.generated(IMAGES[0, :, :28], LABELS), "Pad or resize"),
        (lambda: shift.generated(IMAGES[0] - 1.0, LABELS), "preprocess"),
        (lambda: shift.from_npy(".", abs, severities=[6]), "from 1 to 5"),
        (lambda: shift.from_npy(".", abs, types=["fgo"]), "must be a list from"),
        (lambda: shift.from_tfds("cifar10", abs), "cifar10_corrupted"),
    ],
)
def test_sources_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.once
def test_generated_spatter_without_drops_keeps_image():
    pytest.importorskip("imagecorruptions")
    grey = np.full((50, 32, 32, 3), 128, np.uint8)
    spattered, _ = next(iter(shift.generated(grey, np.zeros(50)).batches("spatter", 1)))
    assert spattered.min() >= 127 and 0 < (spattered == 128).all(axis=(1, 2, 3)).sum() < 50
