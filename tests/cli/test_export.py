import io
import json
import types
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build_linear_model
from PIL import Image
from scipy import special

from keras_aradals import datasets
from keras_aradals.cli import export, rules

pytestmark = pytest.mark.once
TRAIN = "train --data=data.npz --output=run --model=user.keras --method=temperature --epochs=1"
TRAIN += " --pixel_range=-1,1 --verbose=0"
EXPORT = "export --model=run/model.keras --output=served"


@pytest.fixture
def unsplit_data(shell, colour_images, skip_report):
    """A good model for [-1, 1], and its data with no test split."""
    x, y = colour_images
    build_linear_model(np.tile(np.eye(3), (64, 1)) * 0.2, shape=(8, 8, 3)).save("user.keras")
    np.savez("data.npz", x=x, y=y, class_names=["r", "g", "b"])
    return x, y


def collect_rows(batches):
    return {row.tobytes() for index in range(len(batches)) for row in batches[index][0]}


def test_export_run_decides_on_image_files(shell, unsplit_data):
    shell.run(f"{TRAIN} --test_fraction=0.4")
    output = shell.run(f"{EXPORT} --max_error=0.2 --coverage=0.8 --image_bytes")
    assert "96 held-out samples" in output and "[-1, 1] for the model" in output
    x, y = unsplit_data
    files = [io.BytesIO() for _ in x]
    for image, file in zip(x, files, strict=True):
        Image.fromarray(image).save(file, "PNG")
    served = tf.saved_model.load("served/1")
    response = served.signatures["image_bytes"](image_bytes=[file.getvalue() for file in files])
    expected = keras.saving.load_model("run/model.keras").predict_on_batch(x / 127.5 - 1)
    np.testing.assert_allclose(response["probabilities"], expected, atol=1e-4)
    accepted = response["accepted"].numpy()
    assert accepted.any() and (expected.argmax(axis=1) != y)[accepted].mean() < 0.2
    assert 0.7 < response["prediction_set"].numpy()[np.arange(240), y].mean() < 0.92


def test_export_run_fits_rules_on_test_split_only(shell, unsplit_data, monkeypatch):
    fitted, used = set(), {}

    def fit(model, batches, validation_data, **_):
        model.optimizer.build(model.trainable_variables)
        fitted.update(collect_rows(batches), collect_rows(validation_data))

    def record_call(_, x, **arguments):
        used.update(arguments, rows=collect_rows(x))
        return types.SimpleNamespace()

    monkeypatch.setattr(keras.Model, "fit", fit)
    monkeypatch.setattr(rules, "choose_threshold", record_call)
    monkeypatch.setattr(rules, "prediction_sets", record_call)
    monkeypatch.setattr(export, "export", lambda *_, **__: None)
    shell.run(TRAIN)
    shell.run(f"{EXPORT} --min_recall=0.7 --coverage=0.8 --per_class")
    assert (used["min_recall"], used["coverage"], used["per_class"]) == (0.7, 0.8, True)
    assert (len(fitted), len(used["rows"]), len(fitted | used["rows"])) == (216, 24, 240)
    assert "24 test" in shell.run("audit --model=run/model.keras --data=data.npz --noattack")

    shell.run(f"{EXPORT} --coverage=0.8 --class_names=red,green,blue")
    assert used["class_names"] == ["red", "green", "blue"]
    assert "with 'r' as its class 0" in shell.get_error(f"{EXPORT} --class_names=b,g,r")

    x, y = unsplit_data
    np.savez("other.npz", x=x[::-1], y=y[::-1], class_names=["r", "g", "b"])
    assert "cannot be matched" in shell.get_error(f"{EXPORT} --max_error=0.2 --data=other.npz")
    shell.run(f"{TRAIN} --output=all --test_fraction=0")
    assert "has no test split" in shell.get_error(
        f"{EXPORT} --coverage=0.8 --model=all/model.keras"
    )


def test_export_external_model_needs_data_and_range(shell, unsplit_data, monkeypatch):
    (x, y), line, export_options = unsplit_data, "export --model=user.keras --output=served", {}
    assert "Pass them as --data" in shell.get_error(f"{line} --coverage=0.9")
    assert "--pixel_range=0,1" in shell.get_error(f"{line} --image_bytes")
    assert "needs --max_error or --coverage" in shell.get_error(f"{line} --per_class")
    assert "above 0 and below 1" in shell.get_error(f"{line} --max_error=2")
    np.savez("train.npz", x_train=x, y_train=y)
    assert "Received: x_train" in shell.get_error(f"{line} --coverage=0.9 --data=train.npz")
    assert not Path("served").exists()

    monkeypatch.setattr(export, "export", lambda *_, **options: export_options.update(options))
    shell.run(f"{line} --coverage=0.9 --data=data.npz --pixel_range=0,1 --image_bytes")
    scores = special.softmax(0.2 * x.sum(axis=(1, 2)) / 255, axis=1)[np.arange(240), y]
    assert export_options["sets"].thresholds[0] == pytest.approx(np.sort(scores)[23], abs=1e-4)
    assert export_options["pixel_range"] == (0, 1)
    shell.run(f"{line} --warmup=data.npz --pixel_range=0,1")
    assert 0 < export_options["warmup"].max() <= 1
    shell.run(f"{line} --image_bytes --pixel_divisor=127.5")
    assert export_options["pixel_range"] == (0, 2)
    assert export_options["resize_mode"] == "stretch"


def test_export_run_serves_the_pixels_of_training(shell, unsplit_data):
    random, (_, y) = np.random.default_rng(0), unsplit_data
    shell.write_images("photos", unsplit_data[0][:30], np.array([*"rgb"])[y[:30]])
    for index, (mode, suffix) in enumerate([("RGB", "jpg"), ("CMYK", "jpg"), ("RGBA", "png")]):
        pixels = random.integers(0, 256, (18, 32, len(mode)), np.uint8)
        image = Image.frombytes(mode, (32, 18), pixels.tobytes())
        image.getexif()[0x0112] = 6 + index
        image.save(f"photos/b/-{index}.{suffix}", exif=image.getexif())
    build_linear_model(random.normal(size=(192, 3)) / 10, shape=(8, 8, 3)).save("user.keras")
    shell.run(f"{TRAIN} --data=photos --method=vanilla")
    shell.run(f"{EXPORT} --image_bytes")
    mode = json.loads(Path("run/settings.json").read_text())["found"]["resize_mode"]
    x, _ = datasets.load("photos", (8, 8, 3), resize_mode=mode).train.arrays()
    logits = keras.saving.load_model("run/model.keras").predict_on_batch(x / 127.5 - 1)
    files = [path.read_bytes() for path in sorted(Path("photos").glob("*/*"))]
    response = tf.saved_model.load("served/1").signatures["image_bytes"](image_bytes=files)
    np.testing.assert_allclose(response["probabilities"], special.softmax(logits, 1), atol=1e-5)
