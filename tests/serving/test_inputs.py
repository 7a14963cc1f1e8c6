import hub_models
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import build_mlp, make_noisy_data, only_tensorflow, to_numpy
from keras import layers
from scipy import special
from serving.loaders import (
    read_meta_graph,
    read_warmup_requests,
    run_in_cpp,
    run_in_openvino,
    run_in_python,
)

import keras_aradals as ka
from keras_aradals.serving.inputs import RequestInputs

pytestmark = pytest.mark.once
X, _ = make_noisy_data(7)


def create_inputs(**widths):
    return {name: keras.Input((width,), name=name) for name, width in widths.items()}


def build_multi_input_model(inputs):
    rows = [layers.Flatten()(leaf) for leaf in keras.tree.flatten(inputs)]
    return keras.Model(inputs, build_mlp(3, "softmax")(keras.ops.concatenate(rows, axis=1)))


def test_warmup_dict_is_matched_by_name_and_reshaped(tmp_path):
    model = build_multi_input_model([keras.Input((3,), name="z"), keras.Input((3, 1), name="a")])
    directory = ka.export(model, tmp_path, warmup={"a": X[:, 3:], "z": X[:, :3]})
    request = read_warmup_requests(directory)["serving_default"]
    np.testing.assert_array_equal(request["z"], X[:, :3])
    assert request["a"].shape == (7, 3, 1)
    result = run_in_python(directory, **request)["probabilities"]
    np.testing.assert_allclose(result, to_numpy(model.layers[-1](X)), atol=1e-5)


@pytest.mark.parametrize(
    ("warmup", "message"),
    [
        ({"a": X[:, :2], "c": X[:, 2:]}, "one array for each"),
        ([X[:, :2], X[:, 2:]], "one array for each"),
        ({"a": X[:, :2], "b": X[:, :2]}, r"`b`, which takes float32 of shape \(None, 4\)"),
        ({"a": X[0, :2], "b": X[0, 2:]}, "must be a batch"),
        ({"a": X[:, :2].astype(str), "b": X[:, 2:]}, "must be a batch"),
        ({"a": X[:1, :2], "b": X[:, 2:]}, "one row for each sample"),
        ({"a": X[:0, :2], "b": X[:0, 2:]}, "at least one sample"),
        ({"a": X[:, :2] * np.nan, "b": X[:, 2:]}, "finite"),
    ],
)
def test_warmup_invalid_batch_is_refused(warmup, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        ka.export(
            build_multi_input_model(create_inputs(a=2, b=4)),
            tmp_path,
            warmup=warmup,
        )
    assert not list(tmp_path.iterdir())


def test_signature_float16_input_takes_float32(tmp_path):
    model = build_multi_input_model(keras.Input((6,), dtype="float16"))
    directory = ka.export(model, tmp_path, warmup=X.astype("float16"))
    assert (
        read_meta_graph(directory).signature_def["serving_default"].inputs["inputs"].dtype
        == tf.float32
    )
    result = run_in_python(directory, **read_warmup_requests(directory)["serving_default"])[
        "probabilities"
    ]
    np.testing.assert_allclose(result, to_numpy(model(X.astype("float16"))), atol=1e-5)


def test_signature_unnamed_inputs_have_stable_names(tmp_path):
    first, second = (
        build_multi_input_model([keras.Input((2,)), keras.Input((4,))]) for _ in range(2)
    )
    second.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for model in (second, loaded):
        assert list(RequestInputs(model, None).by_name) == ["input_0", "input_1"]
    result = run_in_python(ka.export(first, tmp_path), input_0=X[:, :2], input_1=X[:, 2:])
    np.testing.assert_allclose(result["probabilities"], to_numpy(first.layers[-1](X)), atol=1e-5)


def test_signature_invalid_input_names_are_sanitized(tmp_path):
    keys = ["Age", "age", "width (cm)"]
    model = build_multi_input_model(create_inputs(**dict.fromkeys(keys, 2)))
    x = dict(zip(keys, np.split(X, 3, axis=1), strict=True))
    directory = ka.export(model, tmp_path, warmup=x)
    request = read_warmup_requests(directory)["serving_default"]
    assert sorted(request) == ["Age_0", "age_1", "width_cm"]
    result = run_in_python(directory, **request)["probabilities"]
    np.testing.assert_allclose(result, to_numpy(model(x)), atol=1e-5)


@only_tensorflow
def test_export_text_vectorization_serves_strings(tmp_path):
    vectorizer = layers.TextVectorization(
        vocabulary=["good", "bad", "naïve"], output_mode="multi_hot"
    )
    inputs = keras.Input((), dtype="string")
    model = keras.Model(inputs, build_mlp(3, "softmax", features=4)(vectorizer(inputs)))
    texts = ["good", "naïve and bad"]
    directory = ka.export(model, tmp_path, warmup=texts)
    result = run_in_python(directory, **read_warmup_requests(directory)["serving_default"])[
        "probabilities"
    ]
    np.testing.assert_allclose(result, to_numpy(model(tf.constant(texts))), atol=1e-5)


@only_tensorflow
def test_export_tracks_tables_in_lists_and_loaded_saved_models(tmp_path):
    class RenumberingLayer(layers.Layer):
        def __init__(self):
            super().__init__()
            pairs = tf.lookup.KeyValueTensorInitializer([1, 2], [3.0, -2.0])
            self.tables = [tf.lookup.StaticHashTable(pairs, 0.0)]

        def call(self, x):
            return self.tables[0].lookup(x)

    inputs, x = keras.Input((3,), dtype="int32"), np.int32([[1, 2, 0], [2, 2, 1]])
    ka.export(keras.Model(inputs, RenumberingLayer()(inputs)), tmp_path / "inner")
    loaded = layers.TFSMLayer(str(tmp_path / "inner" / "1"), "serving_default")
    directory = ka.export(
        keras.Model(inputs, 2 * loaded(inputs)["probabilities"]), tmp_path / "outer"
    )
    inner = special.softmax([[3, -2, 0], [-2, -2, 3]], axis=1)
    result = run_in_python(directory, inputs=x)["probabilities"]
    np.testing.assert_allclose(result, special.softmax(2 * inner, axis=1), atol=1e-5)


def test_export_dynamic_size_that_rejects_dummy_inputs_needs_no_warmup(tmp_path):
    stack = [layers.Conv1D(3, 120), layers.GlobalMaxPooling1D(), layers.Softmax()]
    model = keras.Sequential([keras.Input((None, 1)), *stack])
    x = np.random.default_rng(0).normal(size=(2, 130, 1)).astype("float32")
    result = run_in_python(ka.export(model, tmp_path), inputs=x)["probabilities"]
    np.testing.assert_allclose(result, to_numpy(model(x)), atol=1e-5)


@pytest.mark.hub
@pytest.mark.parametrize(("task", "form"), [("text", "plain"), ("images", "calibrated_ensemble")])
def test_export_keras_hub_classifier_takes_raw_inputs(task, form, tmp_path):
    build, make_data = hub_models.TASKS[task]
    model, (x, y) = build(), make_data()
    if form == "plain":
        expected = special.softmax(model.predict(x, verbose=0), axis=1)
        directory = ka.export(model, tmp_path)
    else:
        model = ka.Ensemble([model, build()])
        # Labels that are mostly right keep the calibrated probabilities from being uniform.
        y = np.where(np.arange(len(y)) % 5, model.predict(x, verbose=0).argmax(axis=1), y)
        model = ka.calibrate(model, x, y, verbose=0)
        expected, directory = model.predict(x, verbose=0), ka.export(model, tmp_path, warmup=x[:2])
    assert np.ptp(expected[:, 0]) > 0.01
    if task == "text":
        result = run_in_cpp(directory, [text.encode() for text in x])
    else:
        result = run_in_openvino(directory, x.astype("float32"))
    np.testing.assert_allclose(np.ravel(result["probabilities"]), expected.ravel(), atol=1e-4)


@only_tensorflow
def test_export_integer_lookup_without_oov_needs_no_warmup(tmp_path):
    lookup = layers.IntegerLookup(vocabulary=[7, 9, 12], num_oov_indices=0, output_mode="one_hot")
    inputs, x = keras.Input((1,), dtype="int64"), np.int64([[9], [12], [7]])
    model = keras.Model(inputs, build_mlp(3, "softmax", features=3)(lookup(inputs)))
    response = run_in_python(ka.export(model, tmp_path), inputs=x)
    np.testing.assert_allclose(response["probabilities"], to_numpy(model(x)), atol=1e-5)


def test_warmup_data_frame_is_matched_by_column_name(tmp_path):
    model = build_multi_input_model(create_inputs(**dict.fromkeys("abcdef", 1)))
    frame = pd.DataFrame(X, columns=list("fedcba"))
    request = read_warmup_requests(ka.export(model, tmp_path, warmup=frame))["serving_default"]
    np.testing.assert_array_equal(request["f"], X[:, :1])
