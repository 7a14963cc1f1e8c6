"""Monitors that a release saved accept their models and logs, and give the same results."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_aradals as ka

RELEASE = Path(__file__).parent / "c5f1879"
EXPECTED = json.loads((RELEASE / "drifts.json").read_text())


def assert_same_drift(drift, expected):
    assert drift.drifted == expected["drifted"] and drift.samples == expected["samples"]
    assert list(drift.changed) == expected["changed"]
    assert drift.reference_accuracy == expected["reference_accuracy"]
    assert drift.accuracy == pytest.approx(expected["accuracy"], abs=1e-3)
    assert drift.p_value == pytest.approx(expected["p_value"], rel=0.01)


@pytest.mark.parametrize(
    ("name", "file", "key"), [("images", "images.npz", "x"), ("table", "data.npz", "x_test")]
)
def test_released_monitor_checks_inputs(name, file, key):
    model = keras.saving.load_model(RELEASE / f"{name}.keras")
    monitor, x = (
        ka.Monitor.load(RELEASE / f"{name}_monitor.npz", model),
        np.load(RELEASE / file)[key],
    )
    assert_same_drift(monitor.check(x, verbose=0), EXPECTED[name]["clean"])
    assert_same_drift(monitor.check(1 - x, verbose=0), EXPECTED[name]["inverted"])


@pytest.mark.once
def test_released_monitor_checks_released_log_after_saving_again(tmp_path):
    ka.Monitor.load(RELEASE / "images_monitor.npz").save(tmp_path / "again.npz")
    log = dict(np.load(RELEASE / "images_log.npz"))
    drift = ka.Monitor.load(tmp_path / "again.npz").check_outputs(log)
    assert_same_drift(drift, EXPECTED["images"]["log"])
