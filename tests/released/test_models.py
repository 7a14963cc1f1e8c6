"""Models that a release saved give the outputs that they gave then."""

from pathlib import Path

import hub_models
import keras
import numpy as np
import pandas as pd
import pytest

from keras_aradals.models.fingerprint import compute_fingerprint

DIRECTORY = Path(__file__).parent
# As c5f1879 computes them. Its monitors store such values.
FINGERPRINTS = {
    ("5089986", "ensemble_temperature"): "f2e3181fc554c65b",
    ("5089986", "isotonic"): "5ee1a433ee4875cd",
    ("5089986", "margin_temperature"): "f3df016c5d14264a",
    ("8491e29", "doubt"): "23ef31ce05b030f0",
    ("c5f1879", "biases"): "cd627fdd1ac53db7",
    ("c5f1879", "images"): "c32a5ed212ce8061",
    ("c5f1879", "predictions"): "7237b59239a80aec",
}


def load_model(release, name):
    return keras.saving.load_model(DIRECTORY / release / f"{name}.keras")


def load_arrays(release, name):
    with np.load(DIRECTORY / release / f"{name}.npz") as arrays:
        return dict(arrays)


@pytest.mark.core
@pytest.mark.parametrize(
    ("release", "name"),
    [
        *(("5089986", name) for name in load_arrays("5089986", "expected") if "/" not in name),
        ("8491e29", "doubt"),
        ("c5f1879", "biases"),
        ("c5f1879", "table"),
    ],
)
def test_released_model_gives_stored_outputs(release, name):
    if release == "c5f1879" and keras.__version__.startswith("3.10."):
        pytest.skip("Keras 3.10 cannot read the Dense layers that Keras 3.16 saved")
    model, data = load_model(release, name), load_arrays(release, "data")
    expected = load_arrays(release, "expected")
    np.testing.assert_allclose(model.predict_on_batch(data["x_test"]), expected[name], atol=1e-4)
    if f"{name}/evaluate" in expected:
        result = model.evaluate(data["x_test"], data["y_test"], verbose=0)
        np.testing.assert_allclose(result, expected[f"{name}/evaluate"], atol=1e-4)


def test_released_input_dependent_temperature_survives_saving_again(tmp_path):
    load_model("c5f1879", "images").save(tmp_path / "again.keras")
    model = keras.saving.load_model(tmp_path / "again.keras")
    result = model.predict_on_batch(load_arrays("c5f1879", "images")["x"])
    np.testing.assert_allclose(result, load_arrays("c5f1879", "expected")["images"], atol=1e-4)


def test_released_calibrator_of_predictions_reorders_columns():
    expected = load_arrays("c5f1879", "expected")
    frame = pd.DataFrame(expected["predictions/inputs"], columns=["cat", "dog", "fox"])
    result = load_model("c5f1879", "predictions").predict(frame[["fox", "cat", "dog"]], verbose=0)
    np.testing.assert_allclose(result, expected["predictions"], atol=1e-4)


@pytest.mark.hub
def test_released_hub_model_takes_raw_text():
    pytest.importorskip("keras_hub")
    result = load_model("c5f1879", "hub_text").predict(hub_models.make_texts(8, 1)[0], verbose=0)
    np.testing.assert_allclose(result, load_arrays("c5f1879", "expected")["hub_text"], atol=1e-4)


@pytest.mark.once
@pytest.mark.parametrize(("release", "name"), FINGERPRINTS)
def test_released_model_keeps_its_fingerprint(release, name):
    assert compute_fingerprint(load_model(release, name)) == FINGERPRINTS[release, name]
