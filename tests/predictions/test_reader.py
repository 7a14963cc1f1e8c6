import keras
import numpy as np
import pandas as pd
import pytest
from scipy import special

from keras_aradals.predictions.arrays import read_array
from keras_aradals.predictions.base import Predictions
from keras_aradals.predictions.reader import iterate_predictions

pytestmark = pytest.mark.once

P = np.array([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8], [0.0, 1.0, 0.0]])
Y = np.array([0, 2, 1])
NAMES = ["owl", "cat", "dog"]
FRAME = pd.DataFrame(P, columns=NAMES)
WORDS = ["owl", "dog", "cat"]


def read_predictions(*arguments, **options):
    return Predictions.concatenate(list(iterate_predictions(*arguments, **options)))


@pytest.mark.parametrize(
    ("p", "y", "names"),
    [
        (P, Y, None),
        (P.tolist(), Y.tolist(), None),
        (P, np.eye(3)[Y], None),
        (P, pd.Series(Y, dtype="Int64"), None),
        (P, WORDS, NAMES),
        (P, np.array(WORDS, "S"), NAMES),
        (P, Y + 2001, [2001, 2002, 2003]),
        (FRAME, Y, None),
        (FRAME, pd.Series(WORDS, dtype="category"), None),
        (FRAME, pd.get_dummies(WORDS), None),
        (pd.DataFrame(P, columns=[2, 0, 1]), [2.0, 1.0, 0.0], None),
    ],
)
def test_read_predictions_gives_same_labels_for_every_form(p, y, names):
    result = read_predictions(p, y, class_names=names)
    np.testing.assert_array_equal(result.labels, Y)
    np.testing.assert_array_equal(result.probabilities, P)
    assert np.isfinite(result.logits).all()
    np.testing.assert_allclose(special.softmax(result.logits, axis=1), P, atol=1e-12)


@pytest.mark.parametrize(
    ("p", "y"),
    [
        (np.array([0.25, 1.0]), [False, True]),
        (np.array([[0.25], [1.0]]), [[0], [1]]),
        (pd.Series([0.25, 1.0], name="ham"), ["spam", "ham"]),
    ],
)
def test_read_predictions_takes_single_column_as_class_1(p, y):
    result = read_predictions(p, y=y)
    assert result.task.uses_sigmoid
    assert result.labels.tolist() == [0, 1]
    assert result.probabilities.tolist() == [[0.75, 0.25], [0, 1]]


def test_read_predictions_single_column_of_second_class_name_is_accepted():
    p = pd.Series([0.25, 1.0], name="p_negative")
    result = read_predictions(p, ["positive", "negative"], class_names=["positive", "negative"])
    assert result.correct.all()


def test_read_predictions_given_task_does_not_scan_labels(monkeypatch):
    monkeypatch.setattr("keras_aradals.predictions.arrays.is_multi_hot", pytest.fail)
    assert read_predictions(P, np.eye(3)[Y], task="multiclass").labels.tolist() == Y.tolist()


def test_read_array_restores_expected_column_order():
    np.testing.assert_array_equal(read_array(FRAME[sorted(NAMES)], columns=NAMES).scores, P)
    with pytest.raises(ValueError, match="must have the columns"):
        read_array(FRAME.rename(columns={"owl": "bat"}), columns=NAMES)


def test_read_predictions_of_model_keeps_logits_and_weights():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Softmax()])
    weights = np.array([1, 0, 2])
    for result in (
        read_predictions(model, P, WORDS, class_names=NAMES, weighted=True, sample_weight=weights),
        read_predictions(model, [(P, Y, weights)], weighted=True),
    ):
        np.testing.assert_allclose(result.logits, P - P.max(axis=1, keepdims=True), atol=1e-6)
        assert (result.labels.tolist(), result.weights.tolist()) == ([0, 2, 1], [1, 0, 2])
    with pytest.raises(ValueError, match="would be ignored"):
        read_predictions(model, [(P, Y, weights)])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((P * 100, Y), {}, "percentages"),
        ((np.array([[1.5, -0.5]]), [0]), {}, "must be probabilities"),
        ((np.array([[0.5, 0.5], [np.nan, 1]]), [0, 0]), {}, "in row 1"),
        ((np.array([[1.04, 0]]), [0]), {}, "must be probabilities"),
        ((np.array([0.5, 1.2]), [0, 0]), {}, "in row 1"),
        ((np.array([[np.nan, 1]]), [0]), {"from_logits": True}, "finite"),
        ((FRAME.assign(label=WORDS), Y), {}, "table of numbers"),
        ((P[:0], Y[:0]), {}, "at least one sample"),
        ((P, Y[:2]), {}, "one row for each sample"),
        ((P, Y + 1), {}, "the label 3"),
        ((P, WORDS), {}, "Pass `class_names`"),
        ((FRAME, ["owl", "bat", "cat"]), {}, "unknown label 'bat'"),
        ((FRAME, WORDS), {"class_names": sorted(NAMES)}, "order of the columns"),
        ((np.array([0, 1]), [0.2, 0.9]), {}, "predictions first"),
        ((P,), {}, "no labels"),
        ((pd.Series([0.2, 0.9], name="p_negative"), [1, 0]), {}, "suggests class 0"),
        ((pd.DataFrame({".pred_0": [0.2, 0.9]}), [1, 0]), {}, "suggests class 0"),
        ((pd.DataFrame({"pred_proba_0": [0.2, 0.9]}), [1, 0]), {}, "suggests class 0"),
        ((pd.Series(P[0], name="p_owl"), Y > 0), {"class_names": NAMES[:2]}, "suggests class 0"),
        ((pd.Series(P[0], name="not_a"), Y > 0), {"class_names": ["not_a", "a"]}, "class 0"),
        ((P[None], np.diag([1, 0, 1])[None]), {}, "sum to 1 in each row"),
        ((P / 2, np.eye(3)[Y]), {}, 'task="multilabel"'),
        ((P, Y), {"task": "segmentation"}, "must have shape"),
        ((P, Y), {"task": "multi-label"}, "Did you mean multilabel"),
        ((P, np.eye(3)[Y]), {"unknown_label": 3}, "one class index or name"),
        ((np.full((2, 4, 4, 2), 0.5), np.zeros((2, 8, 8))), {}, "Resize the masks"),
        ((np.full((1, 3, 3), 0.5), 255 * np.eye(3)[None]), {}, "pass `y > 0`"),
        ((P, Y, 0.02), {}, "by its name"),
        ((P, Y), {"weighted": True, "sample_weight": [1, -1, 1]}, "at least 0"),
        ((P, Y), {"unknown_label": 3, "ignore_class": -1}, "cannot be combined"),
        (("model.keras", P, Y), {}, "Keras model, or an array"),
    ],
)
def test_read_predictions_refuses_invalid_input(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_predictions(*arguments, **options)


def test_read_predictions_sorts_numbered_columns():
    p = np.random.default_rng(0).dirichlet(np.ones(12), 50)
    frame = pd.DataFrame(p).add_prefix("prediction_")
    result = read_predictions(frame[sorted(frame.columns)], p.argmax(axis=1))
    assert result.correct.all() and result.columns == list(frame.columns)


@pytest.mark.parametrize(
    ("p", "y", "unknown_label"), [(P, [0, 9, 1], 9), (FRAME, ["owl", "other", "cat"], "other")]
)
def test_unknown_label_counts_as_error(p, y, unknown_label):
    result = read_predictions(p, y, unknown_label=unknown_label)
    assert result.labels.tolist() == [0, -1, 1] and result.correct.tolist() == [True, False, True]


@pytest.mark.parametrize("container", [dict, list])
def test_data_frame_columns_match_named_inputs(container):
    inputs = {
        "age": keras.Input((1,), name="age"),
        "code": keras.Input((), dtype="int32", name="code"),
    }
    codes = keras.ops.cast(inputs["code"], "float32")[:, None]
    logits = keras.layers.Concatenate()([inputs["age"], codes])
    model = keras.Model(inputs if container is dict else list(inputs.values()), logits)
    frame = pd.DataFrame({"code": [1, 5], "comment": ["a", "b"], "age": [3.0, 2.0]})
    assert read_predictions(model, frame, [0, 1]).scores.tolist() == [[3, 1], [2, 5]]
    with pytest.raises(ValueError, match=r"no column for \['age'"):
        read_predictions(model, frame.drop(columns="age"), [0, 1])


def test_nan_inputs_are_refused_only_if_the_outputs_are_nan():
    x, inputs = np.array([[np.nan, 1.0], [2.0, 0.0]], "float32"), keras.Input((2,))
    imputing = keras.Model(inputs, keras.ops.nan_to_num(inputs))
    assert read_predictions(imputing, x, [1, 0]).correct.all()
    with pytest.raises(ValueError, match="Inputs must be finite"):
        read_predictions(keras.Model(inputs, inputs * 2), x, [1, 0])


@pytest.mark.parametrize("evidence", ["activation", "loss", "labels", "argument"])
def test_multilabel_task_is_inferred_from_any_evidence(evidence):
    x = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")
    y = (x > 0).astype(int) if evidence == "labels" else np.eye(3)[[0, 1, 2, 0, 1]]
    activation = keras.layers.Activation("sigmoid" if evidence == "activation" else None)
    model = keras.Sequential([keras.Input((3,)), activation])
    if evidence == "loss":
        model.compile(loss=keras.losses.BinaryFocalCrossentropy(from_logits=True))
    result = read_predictions(model, x, y, task="multilabel" if evidence == "argument" else None)
    np.testing.assert_allclose(result.probabilities[:, 1], special.expit(x).ravel(), atol=1e-6)
    np.testing.assert_array_equal(result.unflatten(result.labels), y)


def test_multi_hot_labels_for_softmax_are_refused():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Softmax()])
    with pytest.raises(ValueError, match="exactly one class"):
        read_predictions(model, P, np.ones((3, 3)))
    with pytest.raises(ValueError, match="must end with a sigmoid"):
        read_predictions(model, P, np.ones((3, 3)), task="multilabel")


def test_padding_and_compiled_ignore_class_get_weight_zero():
    stack = [keras.layers.Embedding(5, 4, mask_zero=True), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=255))
    tokens, tags = np.array([[1, 2, 0, 0], [3, 4, 1, 0]]), np.array([[1, 2, 0, 0], [255, 0, 1, 0]])
    result = read_predictions(model, tokens, tags)
    assert result.unflatten(result.weights).tolist() == [[1, 1, 0, 0], [0, 1, 1, 0]]
    expected = model.predict_on_batch(tokens)
    np.testing.assert_allclose(result.unflatten(result.probabilities), expected, atol=1e-6)


@pytest.mark.parametrize("source", ["model", "array", "array without last axis"])
def test_masks_stream_in_bounded_batches(source, monkeypatch):
    for module in ("model", "arrays"):
        monkeypatch.setattr(f"keras_aradals.predictions.{module}.MAX_BATCH_SCORES", 64)
    logits = np.random.default_rng(0).normal(size=(10, 4, 4, 1)).astype("float32")
    masks, model = logits[..., 0] > 0, keras.Sequential([keras.layers.Identity()])
    arguments = {"model": (model, logits), "array": (logits,)}.get(source, (logits[..., 0],))
    batches = list(iterate_predictions(*arguments, masks, from_logits=True))
    assert sum(batch.num_samples for batch in batches) == 10 and len(batches) > 2
    assert all(batch.correct.all() and batch.prediction_shape == (4, 4) for batch in batches)


def test_final_softmax_overrides_compiled_from_logits():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Softmax()])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    result = read_predictions(model, P, Y)
    np.testing.assert_allclose(result.probabilities, special.softmax(P, axis=1), atol=1e-6)
