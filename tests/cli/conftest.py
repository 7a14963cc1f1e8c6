import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from keras_aradals.cli import main


class Shell:
    """Runs command lines in an empty directory, and returns their output."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, line):
        status = main.main(line.split())
        output = self._capsys.readouterr()
        assert status == 0, output.err
        return output.out

    def get_error(self, line):
        assert main.main(line.split()) == 1
        (error,) = self._capsys.readouterr().err.splitlines()
        return error

    def read_metrics(self, path):
        return json.loads(Path(path).read_text())["models"][0]

    def serve(self, path, x):
        """Return the outputs of an exported model for the batch `x`."""
        import tensorflow as tf

        model = tf.saved_model.load(path)
        outputs = model.signatures["serving_default"](tf.constant(x, tf.float32))
        return {name: values.numpy() for name, values in outputs.items()}

    def write_images(self, root, x, names):
        for index, (image, name) in enumerate(zip(x, names, strict=True)):
            Path(root, str(name)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(Path(root, str(name), f"{index:03}.png"))


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)


@pytest.fixture
def colour_images(shell):
    """Noisy images with a red, green or blue bias, also saved as data.npz."""
    y = np.arange(240) % 3
    x = np.random.default_rng(0).integers(0, 130, (240, 8, 8, 3)) + 12 * np.eye(3)[y][:, None, None]
    x = x.astype("uint8")
    splits = {"x_train": x[:180], "y_train": y[:180], "x_test": x[180:], "y_test": y[180:]}
    np.savez("data.npz", **splits, class_names=["r", "g", "b"])
    return x, y


@pytest.fixture
def skip_report(monkeypatch):
    """Skip the final audit of `train`, which takes longer than training a tiny model."""
    monkeypatch.setattr("keras_aradals.cli.train._write_report", lambda *_: None)
