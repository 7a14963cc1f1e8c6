"""The commands continue from the directories and files that a release wrote."""

import csv
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_aradals.cli import main as cli

pytestmark = pytest.mark.once
TRAIN = "train --data=data.npz --model=own.keras --learning_rate=0.1 --validation_fraction=0.25"


@pytest.fixture
def enter_release(tmp_path, monkeypatch):
    def copy_release(name):
        release = Path(__file__).parent / name
        monkeypatch.chdir(shutil.copytree(release, tmp_path / name))
        return release

    return copy_release


def predict_test_split(path):
    return keras.saving.load_model(path).predict_on_batch(np.load("data.npz")["x_test"])


def read_history(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_train_finishes_version_1_run(enter_release):
    release = enter_release("5089986")
    Path("run/model.keras").unlink()
    line = f"{TRAIN} --output=run --epochs=8 --method=aradals,temperature --verbose=0"
    assert cli.main(line.split()) == 0
    expected = predict_test_split(release / "run/model.keras")
    np.testing.assert_allclose(predict_test_split("run/model.keras"), expected, atol=1e-3)


def test_train_resumes_interrupted_version_2_run(enter_release):
    release = enter_release("c5f1879")
    line = f"{TRAIN} --output=interrupted_run --epochs=6 --method=aradals,auto --verbose=0"
    assert cli.main(line.split()) == 0
    history = read_history(Path("interrupted_run/history.csv"))
    expected = read_history(release / "run/history.csv")
    assert [row["epoch"] for row in history] == list("012345")
    assert [row["val_loss"] for row in history[:4]] == [row["val_loss"] for row in expected[:4]]
    assert float(history[4]["accuracy"]) == pytest.approx(float(expected[4]["accuracy"]), abs=0.02)


def test_monitor_report_keeps_version_1_keys(enter_release):
    release = enter_release("c5f1879")
    line = "monitor --monitor=images_monitor.npz --outputs=images_log.npz --report=again.json"
    assert cli.main(line.split()) == 3
    result = json.loads(Path("again.json").read_text())
    expected = json.loads((release / "monitor_report.json").read_text())
    assert (expected.pop("format_version"), result["format_version"]) == (1, 2)
    for key, value in expected.items():
        assert result[key] == (pytest.approx(value, rel=1e-3) if type(value) is float else value)
