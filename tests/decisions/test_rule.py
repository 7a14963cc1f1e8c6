"""A rule with its model: fingerprints, files, rounding, invalid inputs and reused samples."""

import itertools
import json

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import build_linear_model, make_noisy_data, to_numpy
from scipy import special

import keras_aradals as ka
from keras_aradals.calibration.sample_record import SampleRecorder
from keras_aradals.predictions.reader import iterate_predictions

X, Y = make_noisy_data(600)
COSTS = {"false_negative": 5, "false_positive": 1, "defer": 0.3}


def build_model():
    return build_linear_model(3 * np.eye(6, 3), activation="softmax")


def fit_every_rule():
    """Return pairs of a rule and predictions, for each objective and each task."""
    p = special.softmax(3 * X[:, :3], axis=1)
    labels = (X[:, :3] + 0.2 * X[:, 3:] > 0) * 1
    sigmoids = special.expit(3 * X[:, :3])
    masks = sigmoids[:, None, :, None], labels[:, None]
    with pytest.warns(UserWarning, match="always deferred"):
        per_class = ka.choose_threshold(p, np.where(Y == 2, 0, Y), max_error=0.2, per_class=True)
    return [
        (ka.choose_threshold(p, Y, max_error=0.2), p),
        (per_class, p),
        (ka.choose_threshold(p[:, 0], Y == 0, costs=COSTS), p[:, :1]),
        (ka.choose_threshold(sigmoids, labels, min_precision=0.9), sigmoids),
        (ka.choose_threshold(sigmoids, labels, max_error=0.05), sigmoids),
        (ka.choose_threshold(*masks, min_recall=0.9), masks[0]),
        (ka.prediction_sets(p, Y, per_class=True), p),
        (ka.prediction_sets(sigmoids, labels), sigmoids),
        (ka.prediction_sets(*masks), masks[0]),
    ]


@pytest.mark.core
def test_rule_saved_and_applied_to_tensors_gives_the_same_outputs(tmp_path):
    for rule, p in fit_every_rule():
        rule.save(tmp_path / "rule.json")
        json.loads((tmp_path / "rule.json").read_text(), parse_constant=pytest.fail)
        loaded = type(rule).load(tmp_path / "rule.json")
        np.testing.assert_equal(vars(loaded), vars(rule))
        probabilities = rule.task.to_class_scores(p, from_logits=False)
        expected = rule.compute_outputs(probabilities)
        np.testing.assert_array_equal(loaded.predict(p), expected[rule.output_name])
        outputs = loaded.compute_outputs(keras.ops.convert_to_tensor(probabilities))
        np.testing.assert_equal(keras.tree.map_structure(to_numpy, outputs), expected)


@pytest.mark.once
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"format": "PredictionSets"}, "PredictionSets"),
        ({"value": "NaN"}, "at least 0"),
        ({"value": [0.5]}, "shape"),
        ({"objective": "other"}, "other"),
        ({"task": None}, "rule.json"),
    ],
)
def test_load_foreign_or_damaged_file_is_refused(change, message, tmp_path):
    path = tmp_path / "rule.json"
    ka.choose_threshold(np.ones(200), np.ones(200)).save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        ka.Threshold.load(path)


@pytest.mark.parametrize("fit_rule", [ka.choose_threshold, ka.prediction_sets])
def test_rule_model_reloaded_is_accepted_and_trained_further_is_refused(fit_rule, tmp_path):
    model, path = build_model(), tmp_path / "rule.json"
    rule, p = fit_rule(model, X, Y, 0.2), special.softmax(3 * X[:, :3], axis=1)
    rule.save(path)
    model.save(tmp_path / "model.keras")
    loaded = type(rule).load(path, keras.saving.load_model(tmp_path / "model.keras"))
    expected = fit_rule(p, Y, coverage=0.2) if fit_rule is ka.prediction_sets else None
    expected = (expected or fit_rule(p, Y, max_error=0.2)).predict(p)
    for decisions in (rule.predict(X), loaded.predict(X), type(rule).load(path).predict(p)):
        np.testing.assert_array_equal(decisions, expected)

    model.weights[0].assign_add(np.full((6, 3), 1e-3, "float32"))
    with pytest.raises(ValueError, match="has been trained since"):
        rule.predict(X)
    with pytest.raises(ValueError, match=r"rule\.json' belongs to another model"):
        type(rule).load(path, model)


@pytest.mark.once
def test_predict_other_predictions_are_reordered_or_refused():
    frame = pd.DataFrame(special.softmax(X[:, :3], axis=1), columns=list("cba"))
    sets = ka.prediction_sets(frame, Y, per_class=True)
    np.testing.assert_array_equal(sets.predict(frame[list("abc")]), frame >= sets.thresholds)
    np.testing.assert_array_equal(sets.predict(X[:, :3], from_logits=True), sets.predict(frame))
    with pytest.raises(ValueError, match="of 3 classes"):
        sets.predict(np.eye(2))
    with pytest.raises(ValueError, match="in row 1"):
        sets.predict([[1, 0, 0], [np.nan, 0, 0]])
    with pytest.raises(ValueError, match="order of the columns"):
        sets.check_model(build_model(), class_names=list("abc"))


def test_rules_unscaled_discrete_rows_served_one_at_a_time_keep_their_guarantee():
    random = np.random.default_rng(0)
    rows = np.array(list(itertools.product([3000, 3001], repeat=3)), "float32").repeat(20, axis=1)
    weights = random.normal(size=(60, 3)) / 4
    model = build_linear_model(weights, -rows.mean(axis=0) @ weights, "softmax")
    indices = random.integers(8, size=600)
    x = rows[indices]
    y = (np.log(to_numpy(model(x))) + random.gumbel(size=(600, 3))).argmax(axis=1)
    rules = ka.prediction_sets(model, x, y, per_class=True), ka.choose_threshold(model, x, y, 0.3)
    members, accepted = (
        np.concatenate([rule.predict(row[None]) for row in rows])[indices] for rule in rules
    )
    assert all(members[y == index, index].mean() >= 0.9 for index in range(3))
    assert accepted.mean() == rules[1].coverage


@pytest.mark.once
def test_predict_nan_that_the_model_hides_is_refused_unless_held_out_inputs_had_it():
    inputs = keras.Input((6,))
    model = keras.Model(inputs, build_model()(keras.ops.nan_to_num(inputs)))
    x = np.where(np.arange(600)[:, None] == 5, np.nan, X)
    with pytest.raises(ValueError, match="must be finite"):
        ka.prediction_sets(model, X, Y).predict(x)
    assert ka.prediction_sets(model, x, Y).predict(x).shape == (600, 3)
    with pytest.raises(ValueError, match="must be finite"):
        ka.prediction_sets(build_model(), x, Y)


def test_rules_padded_sequences_in_batches_match_the_array_with_ignored_labels():
    random = np.random.default_rng(0)
    tokens = random.integers(1, 30, (200, 6)) * (np.arange(6) < random.integers(1, 7, (200, 1)))
    embedding = keras.layers.Embedding(30, 1, keras.initializers.RandomNormal(0, 2), mask_zero=True)
    model = keras.Sequential(
        [keras.Input((6,), dtype="int32"), embedding, keras.layers.Activation("sigmoid")]
    )
    p = to_numpy(model(tokens))
    y = (random.random(tokens.shape) < p[..., 0]) * 1
    batches, ignored = [(tokens[:70], y[:70]), (tokens[70:], y[70:])], np.where(tokens, y, -1)
    for fit_rule, options in [(ka.prediction_sets, {}), (ka.choose_threshold, {"min_recall": 0.8})]:
        options["groups"] = np.arange(200) % 2
        rule, expected = (
            fit_rule(model, batches, **options),
            fit_rule(p, ignored, ignore_class=-1, **options),
        )
        assert repr(rule) == repr(expected)
        np.testing.assert_array_equal(rule.predict(tokens), expected.predict(p[..., 0]))


@pytest.mark.once
@pytest.mark.parametrize("distinct_rows", [8, 500, 3000, 10**7])
def test_sketch_fresh_rows_of_discrete_data_pass_and_reused_rows_do_not(distinct_rows):
    def record(p):
        recorder = SampleRecorder()
        recorder.add(next(iterate_predictions(p, p > 0.5)))
        return recorder

    for p in np.random.default_rng(0).integers(distinct_rows, size=(30, 1500)) / distinct_rows:
        sketch = record(p[:300]).create_sketch()
        assert record(p[:300][::-1]).overlaps_sketch(sketch)
        assert record(p[150:450]).overlaps_sketch(sketch) or distinct_rows < 10**7
        assert not any(record(p[300:end]).overlaps_sketch(sketch) for end in (350, 600, 1500))


@pytest.mark.once
def test_rules_samples_of_the_calibrator_are_refused_for_it_and_valid_for_its_model(tmp_path):
    model, x, y = build_model(), X[:300], Y[:300]
    calibrated = ka.calibrate(model, x, y, verbose=0)
    calibrated.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    p = to_numpy(model(x))
    for arguments in [
        (loaded, x[::-1].astype(float), y[::-1]),
        (calibrated, X, Y),
        (to_numpy(calibrated(x)), y),
        (ka.calibrate(p, y, verbose=0), p, y),
    ]:
        with pytest.raises(ValueError, match="fitted its calibrator"):
            ka.prediction_sets(*arguments)
    assert ka.prediction_sets(p, y).samples == 300
    assert ka.prediction_sets(model, x, y).check_model(calibrated) is model
    sets = ka.prediction_sets(calibrated, X[300:], Y[300:])
    assert sets.check_model(loaded) is loaded
    with pytest.raises(ValueError, match="other weights"):
        sets.check_model(model)
