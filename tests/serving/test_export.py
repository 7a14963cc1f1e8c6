import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import BACKEND, build_mlp, make_noisy_data, only_tensorflow, run_python, to_numpy
from scipy import special
from serving.loaders import (
    read_meta_graph,
    read_warmup_requests,
    run_in_cpp,
    run_in_openvino,
    run_in_python,
)

import keras_aradals as ka
from keras_aradals.calibration.calibrate import METHODS
from keras_aradals.serving import smoke_test

X, Y = make_noisy_data(7)
CLASS_NAMES = ["cat", "naïve <b>", "猫"]
once = pytest.mark.once


@pytest.mark.core
def test_export_calibrated_ensemble_with_every_output_runs_in_cpp_loader(tmp_path):
    ensemble = ka.Ensemble([build_mlp(seed=1), build_mlp(3, "softmax", seed=2)])
    x, y = make_noisy_data(200)
    model = ka.calibrate(ensemble, x, y, verbose=0)
    sets = ka.prediction_sets(ensemble, x, y, coverage=0.5, verbose=0)
    monitor = ka.Monitor(model, x, y, verbose=0)
    directory = ka.export(model, tmp_path / "model", CLASS_NAMES, sets=sets, monitor=monitor)

    graph = read_meta_graph(directory)
    signature = graph.signature_def["serving_default"]
    assert graph.meta_info_def.tags == ["serve"]
    assert signature.method_name == "tensorflow/serving/predict"
    tensors = {**signature.inputs, **signature.outputs}
    assert all(info.tensor_shape.dim[0].size == -1 for info in tensors.values())
    response, expected = run_in_cpp(directory, x), to_numpy(model(x))
    np.testing.assert_allclose(response["probabilities"], expected.ravel(), atol=1e-4)
    np.testing.assert_allclose(response["confidence"], expected.max(axis=1), atol=1e-4)
    assert response["class_id"] == expected.argmax(axis=1).tolist()
    assert response["class_name"] == [CLASS_NAMES[index] for index in response["class_id"]]
    assert response["prediction_set"] == sets.predict(x, verbose=0).ravel().tolist()
    log = {key: np.reshape(response[key], (200, -1)) for key in ("probabilities", "unfamiliarity")}
    expected_accuracy = monitor.check(x, verbose=0).accuracy
    assert monitor.check_outputs(log).accuracy == pytest.approx(expected_accuracy, abs=1e-3)


@once
@pytest.mark.parametrize("method", METHODS)
def test_export_each_calibrator_runs_in_openvino(method, tmp_path):
    model = ka.calibrate(build_mlp(), *make_noisy_data(400), method, verbose=0)
    response, expected = run_in_openvino(ka.export(model, tmp_path), X), to_numpy(model(X))
    assert np.abs(expected - special.softmax(to_numpy(build_mlp()(X)), axis=1)).max() > 0.05
    np.testing.assert_allclose(response["probabilities"], expected, atol=1e-4)
    assert response["class_id"].tolist() == expected.argmax(axis=1).tolist()


@once
def test_export_calibrator_of_prediction_array_matches_predict(tmp_path):
    x, y = make_noisy_data(400)
    probabilities = special.softmax(4 * x[:, :3], axis=1)
    model = ka.calibrate(probabilities, y, verbose=0)
    response = run_in_openvino(ka.export(model, tmp_path), probabilities)
    expected = model.predict(probabilities, verbose=0)
    np.testing.assert_allclose(response["probabilities"], expected, atol=1e-4)


@once
@pytest.mark.core
def test_export_writes_next_version_with_few_warmup_rows_and_no_optimizer(tmp_path, capsys):
    model, (x, _) = build_mlp(), make_noisy_data(2000)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_variables)
    (tmp_path / "0007").mkdir()
    (tmp_path / "notes").mkdir()
    directory = ka.export(model, tmp_path, warmup=x.astype(float))
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["0007", "8", "notes"]

    request = read_warmup_requests(directory)["serving_default"]
    np.testing.assert_array_equal(request["inputs"], x[:8])
    response = run_in_python(directory, **request)
    assert sorted(response) == ["class_id", "confidence", "probabilities", "valid"]
    expected = special.softmax(to_numpy(model(x[:8])), axis=1)
    np.testing.assert_allclose(response["probabilities"], expected, atol=1e-5)
    variables = tf.train.list_variables(str(directory / "variables" / "variables"))
    # Adam would add two numbers for each weight, and an older Keras a copy.
    assert sum(np.prod(shape) for _, shape in variables if shape) == model.count_params()

    metadata = json.loads((directory / "assets.extra" / "aradals.json").read_text())
    assert tf.__version__.startswith(metadata["min_server_version"] + ".")
    assert f"Serving {metadata['min_server_version']} or newer" in capsys.readouterr().out


@once
def test_export_single_sigmoid_with_named_inputs_gives_two_columns(tmp_path):
    inputs = {"b": keras.Input((2,), name="b"), "a": keras.Input((4,), name="a")}
    features = keras.ops.concatenate([inputs["b"], inputs["a"]], axis=1)
    model, x = (
        keras.Model(inputs, build_mlp(1, "sigmoid")(features)),
        {"b": X[:, :2], "a": X[:, 2:]},
    )
    response, expected = run_in_python(ka.export(model, tmp_path), **x), to_numpy(model(x))
    np.testing.assert_allclose(
        response["probabilities"], np.hstack([1 - expected, expected]), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:The export holds XLA")
def test_export_subclassed_model_matches_call(tmp_path):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = build_mlp(3, "softmax")

        def call(self, x):
            return self.inner(x)

    model = Subclassed()
    expected = to_numpy(model(X))
    response = run_in_python(ka.export(model, tmp_path), inputs=X)
    np.testing.assert_allclose(response["probabilities"], expected, atol=1e-5)


@once
def test_export_failure_leaves_no_directory(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="3 classes"):
        ka.export(build_mlp(), tmp_path, CLASS_NAMES[:2])
    monkeypatch.setattr(smoke_test, "run_requests", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ka.export(build_mlp(), tmp_path)
    assert not list(tmp_path.iterdir())


@once
@pytest.mark.parametrize("path_type", [str, Path])
def test_export_remote_path_is_refused(path_type, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # No file system has this scheme, so nothing is reached even if the check fails.
    with pytest.raises(ValueError, match="local directory"):
        ka.export(build_mlp(), path_type("nowhere://bucket/model"))
    assert not list(tmp_path.iterdir())


@once
def test_export_into_saved_model_is_refused(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(ValueError, match="numbered versions"):
        ka.export(build_mlp(), tmp_path)


@once
@pytest.mark.parametrize("shape", [(6,), (None, 6)])
def test_export_predict_that_differs_from_call_is_refused(shape, tmp_path):
    class ScalingModel(keras.Model):
        def predict_step(self, data):
            return self(data * 255)

    inputs = keras.Input(shape)
    rows = inputs if len(shape) == 1 else keras.layers.GlobalAveragePooling1D()(inputs)
    with pytest.raises(ValueError, match="must give what calling the model gives"):
        ka.export(ScalingModel(inputs, build_mlp()(rows)), tmp_path)


@only_tensorflow
@pytest.mark.parametrize("factor", [-1, np.nan])
def test_export_layer_that_changes_when_traced_is_refused(factor, tmp_path):
    layer = keras.layers.Lambda(lambda x: x if tf.executing_eagerly() else factor * x)
    with pytest.raises(ValueError, match="acts differently when it is traced"):
        ka.export(keras.Sequential([build_mlp(), layer]), tmp_path)
    assert not list(tmp_path.iterdir())


@only_tensorflow
def test_export_inside_strategy_scope_matches_call(tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = build_mlp(3, "softmax")
        directory = ka.export(model, tmp_path)
    response = run_in_python(directory, inputs=X)
    np.testing.assert_allclose(response["probabilities"], to_numpy(model(X)), atol=1e-5)


@only_tensorflow
def test_export_stochastic_model_is_accepted(tmp_path):
    noise = keras.layers.Lambda(lambda x: x + 9 * tf.random.normal(tf.shape(x)))
    directory = ka.export(keras.Sequential([build_mlp(), noise]), tmp_path)
    assert run_in_python(directory, inputs=X)["probabilities"].shape == (7, 3)


@pytest.mark.skipif(BACKEND == "tensorflow", reason="concerns the other backends")
@pytest.mark.core
def test_import_on_other_backends_needs_no_tensorflow():
    code = "import sys; sys.modules['tensorflow'] = None\n"
    code += "import keras_aradals as ka; print(ka.ARAdaLS().num_bins, ka.export.__name__)"
    assert run_python("-c", code).stdout.strip() == "10 export"
