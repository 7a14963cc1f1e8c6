import gzip
import json

import hub_models
import keras
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, build_linear_model, build_mlp, get_data_path, make_noisy_data
from scipy import special, stats
from serving.loaders import run_in_openvino, run_in_python

import keras_aradals as ka
from keras_aradals.calibration.layers import Temperature
from keras_aradals.models.fingerprint import compute_fingerprint

X, Y = make_noisy_data(600)
NEW_X, _ = make_noisy_data(300, seed=1)
once = pytest.mark.once


def build_accurate_model():
    """The first three features are the logits, by way of a hidden layer."""
    model = build_mlp(width=12)
    both_signs = np.hstack([np.eye(6), -np.eye(6)])
    model.set_weights([both_signs, np.zeros(12), 3 * both_signs.T[:, :3], np.zeros(3)])
    return model


@pytest.fixture(scope="module")
def model():
    return build_accurate_model()


@pytest.fixture(scope="module")
def monitor(model):
    return ka.Monitor(model, X, Y, verbose=0)


@pytest.fixture(scope="module")
def export_directory(model, monitor, tmp_path_factory):
    return ka.export(model, tmp_path_factory.mktemp("export"), monitor=monitor)


def assert_same_drift(drift, expected):
    assert (drift.changed, drift.samples) == (expected.changed, expected.samples)
    assert drift.invalid_rows == expected.invalid_rows
    assert drift.accuracy == pytest.approx(expected.accuracy, abs=2e-3)
    assert np.log(drift.p_value) == pytest.approx(np.log(expected.p_value), rel=0.05, abs=0.3)


def compute_auroc(negative_scores, positive_scores):
    statistic = stats.mannwhitneyu(positive_scores, negative_scores).statistic
    return statistic / len(negative_scores) / len(positive_scores)


@pytest.mark.core
def test_check_detects_noise_and_survives_saving(model, monitor, tmp_path):
    clean, noisy = monitor.check(NEW_X), monitor.check(NEW_X + make_noisy_data(300, seed=2)[0])
    assert not clean.drifted and clean.p_value > 0.05 and "No drift" in str(clean)
    assert clean.reference_accuracy == np.mean(X[:, :3].argmax(axis=1) == Y)
    assert clean.accuracy == pytest.approx(clean.reference_accuracy, abs=0.03)
    assert noisy.drifted and noisy.p_value < 1e-6 and "unfamiliarity" in noisy.changed
    assert monitor.check(NEW_X / 2).drifted
    monitor.save(tmp_path / "monitor.npz")
    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    loaded = ka.Monitor.load(tmp_path / "monitor.npz", loaded_model)
    assert_same_drift(loaded.check(iter([NEW_X[:44], NEW_X[44:]])), clean)


@once
def test_check_confident_errors_lower_the_estimate(model, monitor):
    x, y = make_noisy_data(600, seed=3)
    x[:, 0] += 4
    probabilities = special.softmax(model.predict_on_batch(x), axis=1)
    accuracy = np.mean(probabilities.argmax(axis=1) == y)
    assert accuracy < 0.4 and probabilities.max(axis=1).mean() > 0.95
    assert monitor.check(x).accuracy == pytest.approx(accuracy, abs=0.08)


@once
def test_check_label_shift_is_drift_without_loss_of_accuracy(monitor):
    x, y = make_noisy_data(900, seed=3)
    drift = monitor.check(x[y == 0])
    assert "class mix" in drift.changed
    assert drift.accuracy == pytest.approx(np.mean(x[y == 0, :3].argmax(axis=1) == 0), abs=0.06)


@once
def test_check_zeroed_feature_reports_collapse_of_rare_class():
    model = build_linear_model([[4], [3], [0], [0], [0], [0]], [-8.3], "sigmoid")
    x, new_x = make_noisy_data(2000)[0], make_noisy_data(1000, seed=1)[0]
    names = np.array(["healthy", "ill"])
    monitor = ka.Monitor(model, x, names[np.int32(x[:, :2] @ [4, 3] > 8.2)], class_names=names)
    assert monitor.check(new_x).changed_classes == {}
    new_x[:, 1] = 0
    drift, rate = monitor.check(new_x), np.mean(4 * new_x[:, 0] > 8.3)
    assert drift.changed_classes == {"ill": pytest.approx((0.05, rate), abs=0.015)}
    assert 'Predictions of class "ill" fell from' in str(drift) and f"to {rate:.1%}" in str(drift)
    assert json.loads(json.dumps(drift._asdict()))["changed_classes"]["ill"][1] == rate


@once
def test_monitor_unknown_label_counts_as_error(model):
    labels = np.where(np.arange(600) % 5, Y, -7)
    drift = ka.Monitor(model, X, labels, unknown_label=-7).check(NEW_X)
    assert drift.reference_accuracy == np.mean(X[:, :3].argmax(axis=1) == labels)
    assert drift.accuracy == pytest.approx(drift.reference_accuracy, abs=0.03)


@once
def test_monitor_small_wide_reference_raises_no_false_alarm():
    # With 64 features and 120 rows, a row that fitted the Gaussian is far closer than a new one.
    model, x = build_linear_model(np.eye(64, 3)), make_noisy_data(1000, 64, seed=9)[0]
    monitors = (ka.Monitor(model, *make_noisy_data(120, 64, seed=seed)) for seed in range(3))
    assert not any(monitor.check(x).drifted for monitor in monitors)


@once
def test_check_outputs_each_log_format_counts_and_names_invalid_rows(monitor, export_directory):
    x = 1.2 * NEW_X
    x[[5, 170], 2] = np.nan, np.inf
    outputs, expected = run_in_openvino(export_directory, x), monitor.check(x)
    assert expected.drifted and (expected.samples, expected.invalid_rows) == (298, (5, 170))
    assert "Invalid rows (2), counting from 0: 5, 170." in str(expected)
    columns = {key: values.tolist() for key, values in outputs.items()}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    # A JSON encoder may write NaN as null, for a number or for a whole output.
    rows[5] = dict.fromkeys(rows[5])
    rows[170]["probabilities"] = [None] * 3
    responses = [{"predictions": rows[:100]}, {"predictions": rows[100:]}]
    for log in (outputs, {"outputs": columns}, rows, responses, pd.DataFrame(rows)):
        assert_same_drift(monitor.check_outputs(log), expected)
    # A database may store NaN as 0, and a row may be corrupt.
    log = {key: np.nan_to_num(values) for key, values in outputs.items()}
    log["probabilities"][[5, 9]] = [1, 0, 0], [1, 1, 0]
    assert monitor.check_outputs(log).invalid_rows == (5, 9, 170)


@once
def test_check_outputs_invalid_log_is_refused(monitor, export_directory):
    outputs = run_in_openvino(export_directory, NEW_X)
    distances, probabilities = outputs["unfamiliarity"], outputs["probabilities"]
    for log, message in [
        ({"probabilities": probabilities}, "Export the model with its monitor"),
        (outputs | {"monitor_id": outputs["monitor_id"] + 1}, "another model or monitor"),
        (outputs | {"unfamiliarity": distances[:, :1]}, "another model or monitor"),
        (outputs | {"unfamiliarity": distances[1:]}, "one row for each input"),
        (outputs | {"unfamiliarity": distances * np.nan}, r"Invalid rows \(300\)"),
        (outputs | {"unfamiliarity": "none"}, "rows of 2 numbers"),
        (outputs | {"probabilities": 100 * probabilities}, r"Invalid rows \(300\)"),
        ([], "at least one response"),
        (probabilities, "dict by output name"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            monitor.check_outputs(log)


@once
def test_ood_score_rises_on_weak_and_on_distant_inputs(export_directory):
    clean, weak, distant = (
        run_in_openvino(export_directory, scale * NEW_X)["ood_score"] for scale in (1, 0.2, 4)
    )
    assert abs(clean.mean()) < 0.2
    assert compute_auroc(clean, weak) > 0.9 and compute_auroc(clean, distant) > 0.9


@once
def test_ood_score_rises_on_out_of_scope_queries(tmp_path):
    splits = json.loads(gzip.decompress(get_data_path("clinc150.json.gz").read_bytes()))
    vectorizer = keras.layers.TextVectorization(1000, output_mode="multi_hot")
    vectorizer.adapt([text for text, _ in splits["train"]])
    x = {name: np.float32(vectorizer([text for text, _ in rows])) for name, rows in splits.items()}
    y = {
        name: np.unique([label for _, label in splits[name]], return_inverse=True)[1]
        for name in ("train", "val")
    }
    model = build_mlp(150, "softmax", features=1000, width=64)
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    model.fit(x["train"], y["train"], batch_size=250, epochs=4, verbose=0)
    directory = ka.export(model, tmp_path, monitor=ka.Monitor(model, x["val"], y["val"]))
    scores = [run_in_openvino(directory, x[name])["ood_score"] for name in ("test", "oos_test")]
    assert compute_auroc(*scores) > 0.8


@once
def test_export_released_monitor_of_input_dependent_temperature_matches_check(tmp_path):
    release = ROOT / "tests" / "released" / "c5f1879"
    model, x = (
        keras.saving.load_model(release / "table.keras"),
        np.load(release / "data.npz")["x_test"],
    )
    monitor = ka.Monitor.load(release / "table_monitor.npz", model)
    outputs = run_in_python(ka.export(model, tmp_path, monitor=monitor), inputs=2 * x)
    assert_same_drift(monitor.check_outputs(outputs), monitor.check(2 * x))
    np.testing.assert_allclose(outputs["probabilities"], model.predict_on_batch(2 * x), atol=1e-4)
    x = np.concatenate([x, -x])
    new_monitor = ka.Monitor(model, x, np.zeros(len(x), int))
    assert new_monitor.profile.metadata.has_input_temperature


@once
def test_monitor_other_or_retrained_model_is_refused(model, monitor, tmp_path):
    path = tmp_path / "monitor.npz"
    monitor.save(path)
    for other in (build_mlp(width=12), ka.calibrate(model, X, Y, "temperature", verbose=0)):
        with pytest.raises(ValueError, match="Make a new monitor"):
            ka.Monitor.load(path, other)
        with pytest.raises(ValueError, match="Make a new monitor"):
            ka.export(other, tmp_path, monitor=monitor)
    with pytest.raises(TypeError, match="must be a `Monitor`"):
        ka.export(model, tmp_path, monitor=path)
    with pytest.raises(ValueError, match="needs the model"):
        ka.Monitor.load(path).check(NEW_X)
    retrained = build_accurate_model()
    loaded = ka.Monitor.load(path, retrained)
    retrained.weights[-1].assign([0.0, 0.0, 0.01])
    with pytest.raises(ValueError, match="weights or calibration differ"):
        loaded.check(NEW_X)


@once
def test_saved_monitor_and_export_disclose_no_reference_row(tmp_path):
    # The last columns are rare categories, and each class but the first is predicted only once.
    x = np.hstack([make_noisy_data(160, 30)[0], np.eye(160, 10, dtype="float32")])
    weights = np.vstack([np.zeros((30, 11)), 9 * np.eye(10, 11, 1)])
    model = build_linear_model(weights, np.eye(11)[0])
    monitor = ka.Monitor(model, x, np.zeros(160, int))
    monitor.save(tmp_path / "monitor.npz")
    arrays = dict(np.load(tmp_path / "monitor.npz"))
    whitening = arrays["whitening"][0].astype(float)
    covariance = np.linalg.inv(whitening @ whitening.T)
    candidates = np.vstack([covariance[30:40], arrays["centre"], arrays["scale"]])[:, :30]
    standardized = (x[:, :30] - arrays["centre"][0, :30]) / arrays["scale"][0, :30]
    norms = np.linalg.norm(candidates, axis=1)[:, None] * np.linalg.norm(standardized, axis=1)
    assert np.abs(candidates @ standardized.T / (norms + 1e-6)).max() < 0.8
    assert (np.diff(arrays["distances"], axis=0) >= 0).all()
    is_single = arrays["class_counts"] == 1
    assert is_single.sum() > 1 and not np.ptp(arrays["class_distance_sums"][is_single], 0).any()
    files = ka.export(model, tmp_path, monitor=monitor).rglob("*.*")
    contents = b"".join(path.read_bytes() for path in files if path.is_file())
    assert not any(row[:2].tobytes() in contents for row in x)


@once
def test_load_damaged_or_newer_file_is_refused(monitor, tmp_path):
    path = tmp_path / "monitor.npz"
    monitor.save(path)
    arrays = dict(np.load(path))
    assert path.stat().st_size < 20_000 and arrays["aradals_monitor_version"] == 2
    np.savez(path, **arrays | {"aradals_monitor_version": 3})
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        ka.Monitor.load(path)
    np.savez(path, x=X)
    with pytest.raises(ValueError, match="not a monitor's file"):
        ka.Monitor.load(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="not a complete"):
        ka.Monitor.load(path)


@once
def test_monitor_invalid_arguments_are_refused(model, monitor):
    for call, message in [
        (lambda: ka.Monitor(model, X[:99], Y[:99]), "at least 100 reference samples"),
        (lambda: ka.Monitor(model, X), "Labels are needed"),
        (lambda: ka.Monitor(model, X, Y + 1), "the label 3"),
        (lambda: ka.Monitor(special.softmax(X, axis=1), Y), "must be a Keras model"),
        (lambda: monitor.check(NEW_X[:19]), "at least 20 valid inputs"),
        (lambda: monitor.check(NEW_X[:, :5]), "shape"),
        (lambda: monitor.check(NEW_X * np.nan), r"Invalid rows \(300\)"),
        (lambda: monitor.check(NEW_X, false_alarms=5), "above 0 and below 1"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.hub
@once
def test_monitor_keras_hub_text_classifier_takes_raw_strings(tmp_path):
    build, make_data = hub_models.TASKS["text"]
    model, (x, _), (new_x, _) = build(), make_data(192), make_data(96, seed=1)
    drifted = [text[:9] for text in new_x]
    monitor = ka.Monitor(model, x, model.predict(x, verbose=0).argmax(axis=1), verbose=0)
    drift = monitor.check(drifted)
    assert drift.drifted and not monitor.check(new_x).drifted
    outputs = run_in_python(ka.export(model, tmp_path, monitor=monitor), inputs=drifted)
    assert_same_drift(monitor.check_outputs(outputs), drift)
    monitor.save(tmp_path / "monitor.npz")
    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    assert_same_drift(ka.Monitor.load(tmp_path / "monitor.npz", loaded_model).check(drifted), drift)


@pytest.mark.core
def test_fingerprint_is_stable_across_backends_and_versions():
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dropout(0.5), build_accurate_model()])
    inputs = keras.Input((6,))
    calibrated = keras.Model(inputs, Temperature(2.0)(model(inputs)))
    model(X[:4], training=True)
    assert compute_fingerprint(model) == "29e524c4552cabea"
    assert compute_fingerprint(calibrated) == "2dea7ba37d6d866e"
