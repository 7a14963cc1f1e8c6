"""Inferring a saved model's input shape, pixel range and class order."""

import tracemalloc

import hub_models
import keras
import numpy as np
import pytest
from helpers import build_linear_model

from keras_aradals import datasets
from keras_aradals.cli.matching import match_data
from keras_aradals.models.logits import Logits

pytestmark = pytest.mark.once
AUDIT = "audit --model=user.keras --output=report.json"
Y = np.arange(120) % 12
# Class k is the grey level 20 k + 10, so a model for another range gets most classes wrong.
X = np.broadcast_to(20 * Y[:, None, None, None] + 10, (120, 4, 4, 3)).astype("uint8")
NUMBERS = [str(number) for number in range(12)]


def build_grey_level_model(low=0, high=255, order=range(12), shape=(4, 4, 3)):
    levels = low + (20 * np.array(order) + 10) / 255 * (high - low)
    sharpness = 4 * (255 / 20 / (high - low)) ** 2
    weights = np.tile(2 * levels / 48, (48, 1))
    return build_linear_model(sharpness * weights, -sharpness * levels**2, shape=shape)


def make_data(x=X, y=Y, names=NUMBERS):
    return datasets.Splits(datasets.Split.from_arrays(x, y), None, None, names)


def match_model(model, *args, **kwargs):
    return match_data(Logits(model), *args, **kwargs)


def compute_accuracy(model, matched):
    x, y = matched.data.train.arrays()
    return (model.predict_on_batch(x).argmax(axis=1) == y).mean()


@pytest.mark.parametrize(
    ("x", "expected"),
    [(X, (0, 255)), (X, (0, 1)), (X.astype("int64"), (0, 1)), (X / np.float32(255), (-1, 1))],
)
def test_match_unknown_range_is_inferred(x, expected):
    model = build_grey_level_model(*expected)
    matched = match_model(model, make_data(x))
    assert matched.model_range == expected and compute_accuracy(model, matched) == 1


def test_audit_prints_inferred_settings(shell):
    build_grey_level_model(-1, 1).save("user.keras")
    shell.write_images("photos", X, Y)
    output = shell.run(f"{AUDIT} --data=photos")
    assert shell.read_metrics("report.json")["accuracy"] == 1
    assert "120 train, of shape (4, 4, 3)" in output and f"(12): {', '.join(NUMBERS)}" in output
    assert "[0, 255] in the data, [-1, 1] for the model" in output


def test_match_ambiguous_range_needs_flag(colour_images):
    # Without biases it is as accurate on every range, and only its confidence differs.
    model = build_linear_model(np.tile(np.eye(3), (64, 1)) * 0.1, shape=(8, 8, 3))
    x, y = colour_images
    with pytest.raises(ValueError, match="pixel range is ambiguous"):
        match_model(model, make_data(x, y, NUMBERS[:3]))
    matched = match_model(model, make_data(x, y, NUMBERS[:3]), given_range=(0, 2))
    np.testing.assert_allclose(matched.data.train.arrays()[0], x / 127.5, rtol=1e-6)
    scaling = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Rescaling(1 / 255), model])
    assert match_model(scaling, make_data(x, y, NUMBERS[:3])).model_range == (0, 255)


def test_match_standardised_model_raises():
    standardised = (np.array([0, 255]) - X.mean()) / X.std()
    with pytest.raises(ValueError, match="100% on standardised pixels"):
        match_model(build_grey_level_model(*standardised), make_data())


def test_match_converts_one_batch_at_a_time():
    y = np.arange(512) % 12
    x = X[y].repeat(16, axis=1).repeat(16, axis=2)
    shrink = keras.layers.AveragePooling2D(16)
    model = keras.Sequential([keras.Input(x.shape[1:]), shrink, build_grey_level_model(0, 1)])
    tracemalloc.start()
    result = match_model(model, make_data(x, y)).model_range
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result == (0, 1) and peak < 4 * x.size


@pytest.mark.parametrize("prefix", ["", "class_"])
@pytest.mark.parametrize("as_text", [False, True])
def test_match_numbered_classes_get_model_order(prefix, as_text):
    names = [prefix + number for number in NUMBERS]
    directories = sorted(names)
    model = build_grey_level_model(
        order=[names.index(name) for name in (directories if as_text else names)]
    )
    matched = match_model(
        model, make_data(y=np.array([directories.index(names[y]) for y in Y]), names=directories)
    )
    assert matched.data.class_names == (directories if as_text else names)
    assert compute_accuracy(model, matched) == 1


def test_match_permuted_classes_need_class_names():
    names = list("abcdefghijkl")
    model = build_grey_level_model(order=range(11, -1, -1))
    with pytest.raises(ValueError, match="100% with the order l, k, j"):
        match_model(model, make_data(names=names))
    assert compute_accuracy(model, match_model(model, make_data(names=names), names[::-1])) == 1


def test_match_missing_classes_keep_indices():
    model, is_kept = build_grey_level_model(), Y >= 9
    matched = match_model(model, make_data(X[is_kept], Y[is_kept] - 9, NUMBERS[9:]))
    assert compute_accuracy(model, matched) == 1
    with pytest.raises(ValueError, match="12 classes, and the data has 3: a, b, c"):
        match_model(model, make_data(X[is_kept], Y[is_kept] - 9, list("abc")))


@pytest.mark.parametrize(
    ("source", "expected"), [((0, 3, 1, 2), (0, 1, 2, 3)), ((0, 1, 2, 3), (0, 3, 1, 2))]
)
def test_match_moves_channel_axis(colour_images, source, expected):
    x, y = colour_images
    model = build_linear_model(np.ones((192, 3)), shape=x.transpose(expected).shape[1:])
    matched = match_model(
        model, make_data(x.transpose(source), y, NUMBERS[:3]), known_range=(0, 255)
    )
    np.testing.assert_array_equal(matched.data.train.arrays()[0], x.transpose(expected))


@pytest.mark.hub
def test_audit_keras_hub_model_gets_raw_pixels(shell):
    model, (x, _) = hub_models.build_image_classifier(), hub_models.make_images()
    model.save("user.keras")
    outputs = model.predict(x, verbose=0)
    shell.write_images("photos", x, outputs.argmax(axis=1))
    assert "[0, 255] for the model" in shell.run(f"{AUDIT} --data=photos")
    metrics = shell.read_metrics("report.json")
    assert metrics["accuracy"] == 1
    confidence = np.max(keras.ops.softmax(outputs), axis=1).mean()
    assert metrics["confidence"] == pytest.approx(confidence, abs=1e-4)
    shell.run("export --model=user.keras --output=served --warmup=photos")


@pytest.mark.hub
def test_train_keras_hub_model_updates_weights(shell, skip_report):
    model, (x, y) = hub_models.build_image_classifier(), hub_models.make_images()
    model.save("user.keras")
    np.savez("data.npz", x=x, y=y)
    shell.run("train --model=user.keras --data=data.npz --output=run --method=vanilla --epochs=2")
    trained = keras.saving.load_model("run/model.keras", compile=False)
    assert trained.predict(x, verbose=0).shape == (60, 3)
    assert (trained.output_dense.get_weights()[0] != model.output_dense.get_weights()[0]).any()


def test_match_nearly_black_floats_raise():
    with pytest.raises(ValueError, match="in no known range"):
        match_model(
            build_grey_level_model(), make_data(0.3 + X / np.float32(400)), known_range=(0, 255)
        )
