import numpy as np
import pytest
from helpers import to_numpy
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from keras_aradals.data.batches import to_tensors
from keras_aradals.math.class_scores import are_probabilities
from keras_aradals.math.solvers import match_confidence
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.tasks.inference import infer_task

pytestmark = pytest.mark.core
# The task's name, its output shape, and the shape of its class indices.
CASES = [
    ("multiclass", (6, 4), (6,)),
    ("multiclass", (6, 1), (6,)),
    ("multilabel", (6, 4), (6, 4)),
    ("segmentation", (6, 2, 3, 4), (6, 2, 3)),
    ("segmentation", (6, 5, 1), (6, 5)),
]


@pytest.mark.parametrize("convert", [np.asarray, to_tensors], ids=["array", "tensor"])
@pytest.mark.parametrize(("name", "output_shape", "label_shape"), CASES)
def test_prediction_batch_matches_numpy_reference(name, output_shape, label_shape, convert):
    random, task = np.random.default_rng(0), infer_task(output_shape, name, ignore_class=9)
    logits = random.normal(size=output_shape).astype("float32")
    labels = random.choice([0, 1, 9], label_shape).astype("int32")
    weights = random.random(6).astype("float32")
    batch = PredictionBatch.from_outputs(
        task, convert(logits), True, convert(labels), convert(weights)
    )

    if task.uses_sigmoid:
        expected = special.expit(np.stack([-logits.ravel(), logits.ravel()], axis=1))
    else:
        expected = special.softmax(logits, axis=-1).reshape(-1, 4)
    np.testing.assert_allclose(to_numpy(batch.probabilities), expected, atol=1e-6)
    np.testing.assert_allclose(to_numpy(batch.confidence), expected.max(axis=1), atol=1e-6)
    samples = np.repeat(np.arange(6), labels.size // 6)
    np.testing.assert_array_equal(to_numpy(batch.sample_indices), samples)
    is_counted = labels.ravel() != 9
    np.testing.assert_allclose(to_numpy(batch.weights), weights[samples] * is_counted)
    is_correct = expected.argmax(axis=1) == labels.ravel()
    np.testing.assert_array_equal(to_numpy(batch.correct)[is_counted], is_correct[is_counted])

    restored = task.to_outputs(batch.unflatten(batch.scores), from_logits=True)
    np.testing.assert_allclose(to_numpy(restored), logits, atol=1e-6)
    one_hot = to_numpy(task.to_class_probabilities(convert(labels), output_shape))
    np.testing.assert_array_equal(one_hot, labels[..., None] == np.arange(task.num_classes))


def test_multilabel_margin_is_distance_of_nearest_label():
    task, logits = infer_task((1, 3), "multilabel"), np.array([[4.0, -0.5, 2.0]])
    assert task.compute_margins(task.to_class_scores(logits, True)).tolist() == [0.5]
    batch = PredictionBatch.from_outputs(task, np.tile(logits, (2, 1)), True)
    assert batch.label_indices.tolist() == [0, 1, 2, 0, 1, 2]


@given(
    st.lists(
        st.sampled_from([-0.01, 0, 0.02, 0.25, 0.5, 0.98, 1, 1.02, np.nan]), min_size=2, max_size=4
    )
)
def test_are_probabilities_matches_definition(row):
    expected = all(0 <= value <= 1 for value in row) and abs(sum(row) - 1) <= 0.05
    assert are_probabilities(np.array([row]))[0] == expected


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("row", "is_valid"),
    [
        ([0.0, 0.2, 0.8], True),
        ([-0.0, 0.2, 0.8], True),
        ([-0.1, 0.3, 0.8], False),
        ([0.0, 0.0, 1.02], False),
        ([0.0, 0.2, 0.5], False),
        ([0.2, 0.8, np.nan], False),
    ],
)
def test_find_valid_rows_any_sign_keeps_the_top_class(row, is_valid, dtype, width):
    scores = np.pad(np.array([[0.5, 0.5, 0], row], dtype), [(0, 0), (0, width - 3)])
    batch = PredictionBatch.from_class_scores(scores, from_logits=False)
    assert batch.find_valid_rows().tolist() == [True, is_valid]
    np.testing.assert_array_equal(batch.confidence, scores.max(axis=1))
    assert np.isnan(row[2]) or batch.predicted.tolist() == [0, 2]


@pytest.mark.parametrize(("target", "expected"), [(0.8, np.log(3 / np.log(4))), (0.4, 5), (1, -1)])
def test_match_confidence_finds_root_or_nearest_bound(target, expected):
    result = match_confidence(lambda x: special.expit(3 / np.exp(x)), target, (-1, 5))
    assert result == pytest.approx(expected, abs=1e-3)
