import keras
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, build_linear_model, build_mlp, make_noisy_data, to_numpy
from keras import layers, ops
from scipy import special
from serving.loaders import run_in_openvino, run_in_python

import keras_aradals as ka

pytestmark = pytest.mark.once
X, Y = make_noisy_data(1500)
NEW_X, _ = make_noisy_data(200, seed=1)
IS_RARE = X[:, 0] + X[:, 1] / 3 > 1.2
GROUPS = X[:, 5] > 0


def build_sigmoid_model():
    return build_linear_model(2 * np.eye(6, 1), [-3.0], "sigmoid")


@pytest.mark.parametrize(
    ("threshold_options", "set_options"),
    [
        ({"per_class": True}, {"per_class": True}),
        ({"groups": GROUPS, "unknown_label": 9}, {"groups": GROUPS}),
        ({"class_prior": [0.5, 0.3, 0.2]}, {}),
    ],
    ids=["per_class", "groups", "class_prior"],
)
def test_export_loaded_rules_decide_as_predict(threshold_options, set_options, tmp_path):
    model = build_linear_model(2 * np.eye(6, 3))
    threshold = ka.choose_threshold(model, X, Y, 0.15, verbose=0, **threshold_options)
    sets = ka.prediction_sets(model, X, Y, 0.95, verbose=0, **set_options)
    threshold.save(tmp_path / "threshold.json")
    sets.save(tmp_path / "sets.json")
    directory = ka.export(
        model,
        tmp_path,
        threshold=ka.Threshold.load(tmp_path / "threshold.json"),
        sets=ka.PredictionSets.load(tmp_path / "sets.json"),
    )
    response = run_in_openvino(directory, NEW_X)
    assert 0.2 < response["accepted"].mean() < 0.95
    np.testing.assert_array_equal(response["accepted"], threshold.predict(NEW_X, verbose=0))
    np.testing.assert_array_equal(response["prediction_set"], sets.predict(NEW_X, verbose=0))


def test_export_min_recall_outputs_agree(tmp_path):
    model = build_sigmoid_model()
    threshold = ka.choose_threshold(to_numpy(model(X)), IS_RARE, min_recall=0.9)
    directory = ka.export(model, tmp_path, ["negative", "positive"], threshold=threshold)
    response, scores = run_in_python(directory, inputs=NEW_X), special.expit(2 * NEW_X[:, 0] - 3)
    is_positive = scores >= threshold.value
    assert (is_positive & (scores < 0.5)).any() and "accepted" not in response
    np.testing.assert_array_equal(response["is_positive"], is_positive)
    np.testing.assert_array_equal(response["class_id"], is_positive)
    np.testing.assert_array_equal(response["class_name"] == b"positive", is_positive)
    expected = np.where(is_positive, scores, 1 - scores)
    np.testing.assert_allclose(response["confidence"], expected, atol=1e-6)


def test_export_costs_give_decision_of_least_expected_cost(tmp_path):
    model, costs = build_sigmoid_model(), {"false_negative": 20, "false_positive": 4, "defer": 2}
    threshold = ka.choose_threshold(model, X, IS_RARE, costs=costs, verbose=0)
    response = run_in_openvino(ka.export(model, tmp_path, threshold=threshold), NEW_X)
    expected = threshold.predict(NEW_X, verbose=0)
    assert set(expected) == {-1, 0, 1}
    np.testing.assert_array_equal(response["decision"], expected)
    np.testing.assert_array_equal(response["accepted"], expected >= 0)


def test_export_rule_of_uncalibrated_classifier_reads_its_logits(tmp_path):
    release = ROOT / "tests" / "released" / "c5f1879"
    model, x = (
        keras.saving.load_model(release / "images.keras"),
        np.load(release / "images.npz")["x"],
    )
    classifier = ka.calibration.sample_record.find_uncalibrated_logits(model).model
    x = np.concatenate([x, x[:, ::-1]])
    sets = ka.prediction_sets(classifier, x, np.arange(len(x)) % 2, coverage=0.3, verbose=0)
    response = run_in_python(ka.export(model, tmp_path, sets=sets), inputs=x)
    np.testing.assert_allclose(response["probabilities"], to_numpy(model(x)), atol=1e-4)
    np.testing.assert_array_equal(response["prediction_set"], sets.predict(x, verbose=0))
    assert (response["prediction_set"] != (response["probabilities"] >= sets.thresholds)).any()


def test_export_tied_scores_are_covered_at_batch_size_one(tmp_path):
    random = np.random.default_rng(0)
    rows = np.float32(random.integers(0, 2, (8, 6)) * [900, 40, 7000, 3, 150, 20] + 1)
    model = build_linear_model(random.normal(size=(6, 2)) / rows.max(axis=0)[:, None])
    indices = random.integers(0, 8, 600)
    y = (random.random(600) < np.linspace(0.1, 0.9, 8)[indices]).astype(int)
    sets = ka.prediction_sets(model, rows[indices], y, per_class=True, verbose=0)
    directory = ka.export(model, tmp_path, sets=sets)
    served = np.vstack([run_in_openvino(directory, row[None])["prediction_set"] for row in rows])
    assert all(served[indices[y == label], label].mean() >= 0.9 for label in (0, 1))


@pytest.mark.parametrize("run", [run_in_openvino, lambda path, x: run_in_python(path, inputs=x)])
def test_export_nan_input_that_model_hides_gets_no_decision(run, tmp_path):
    # This is how a fused ReLU treats NaN on some devices.
    rectifier = layers.Lambda(lambda x: ops.where(x > 0, x, 0.0))
    model = keras.Sequential([keras.Input((6,)), rectifier, build_sigmoid_model()])
    threshold = ka.choose_threshold(model, X, IS_RARE, min_recall=0.9, verbose=0)
    sets = ka.prediction_sets(model, X, IS_RARE, verbose=0)
    x = NEW_X[:3].copy()
    x[0, 0], x[2, 4] = np.nan, -np.inf
    assert np.isfinite(to_numpy(model(x))).all()
    response = run(ka.export(model, tmp_path, ["no", "yes"], threshold=threshold, sets=sets), x)
    assert response["valid"].tolist() == [False, True, False]
    assert response["class_id"][::2].tolist() == [-1, -1]
    assert [bool(name) for name in response["class_name"]] == [False, True, False]
    assert response["prediction_set"].any(axis=1).tolist() == [False, True, False]
    assert np.isnan(response["probabilities"]).all(axis=1).tolist() == [True, False, True]


def test_export_imputing_model_accepts_nan_unless_output_is_nan(tmp_path):
    imputer = layers.Lambda(lambda x: ops.where(ops.isnan(x) & (np.arange(6) == 5), 0.0, x))
    model = keras.Sequential([keras.Input((6,)), imputer, build_linear_model(np.eye(6, 3))])
    x = X.copy()
    x[::2, 5] = np.nan
    sets = ka.prediction_sets(model, x, Y, verbose=0)
    x[1, 0] = np.nan
    for options in ({"sets": sets}, {"allow_nan": True}):
        response = run_in_python(ka.export(model, tmp_path, **options), inputs=x[:2])
        assert response["valid"].tolist() == [True, False]


def test_export_rule_of_other_or_retrained_model_is_refused(tmp_path):
    model, probabilities = build_linear_model(np.eye(6, 3)), special.softmax(X[:, :3], axis=1)
    threshold = ka.choose_threshold(model, X, Y, 0.2, verbose=0)
    sets = ka.prediction_sets(model, X, Y, verbose=0)
    frame = pd.DataFrame(probabilities, columns=list("bac"))
    model.weights[-1].assign([0.0, 0.0, 0.01])
    for other_model, options, message in [
        (model, {"threshold": threshold}, "trained since"),
        (model, {"sets": sets}, "trained since"),
        (build_mlp(features=4), {"sets": sets}, "another model"),
        (model, {"sets": ka.prediction_sets(probabilities[:, 0], Y == 0)}, "of 2 classes"),
        (model, {"sets": ka.prediction_sets(frame, Y)}, "order of the columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            ka.export(other_model, tmp_path, list("abc"), **options)
    with pytest.raises(TypeError, match="must be a `Threshold`"):
        ka.export(model, tmp_path, threshold=sets)
    assert not list(tmp_path.iterdir())
