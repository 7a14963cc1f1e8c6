"""The default ranking: as good as a full attack's, for as few gradients as will do."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from callbacks.fitting import flip_signs, read_stored_bins
from helpers import build_linear_model, create_logits_loss, get_data_path
from hypothesis import given
from hypothesis import strategies as st

import keras_aradals as ka
from keras_aradals.attacks.queue import AttackQueue
from keras_aradals.attacks.ranking import RankingAttack
from keras_aradals.callbacks.ranking_schedule import list_ranking_epochs

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")


def create_linear_problem(features, samples=300):
    random = np.random.default_rng(0)
    weights = random.normal(size=(features, 3)) * [0.3, 1, 3] / np.sqrt(features)
    x = random.normal(size=(samples, features)).astype("float32")
    model = build_linear_model(weights)
    model.compile(keras.optimizers.SGD(0.0), create_logits_loss())
    return model, weights, x, (x @ weights + random.gumbel(size=(samples, 3))).argmax(axis=1)


@pytest.mark.core
def test_ranking_linear_model_uses_distance_to_runner_up(tmp_path):
    model, weights, x, y = create_linear_problem(600)
    second, first = np.argsort(x @ weights, axis=1)[:, -2:].T
    normals = (weights[:, first] - weights[:, second]).T
    expected = (x * normals).sum(axis=1) / np.linalg.norm(normals, axis=1)
    distances = ka.adversarial_robustness(model, x, RankingAttack())
    np.testing.assert_allclose(distances, expected, atol=1e-4)

    callback = ka.ARAdaLS()
    model.fit(x, y, 100, 2, 0, [callback], validation_data=(x, y))
    for split in ("training", "validation"):
        assert (
            read_stored_bins(callback, tmp_path, x, split) == ka.robustness_bins(expected).tolist()
        )


@pytest.mark.once
def test_ranking_sample_without_gradient_is_most_robust():
    model = keras.Sequential(
        [keras.Input((600,)), keras.layers.ReLU(), create_linear_problem(600)[0]]
    )
    x = np.float32([[1] * 600, [-1] * 600])
    model.compile("sgd", create_logits_loss())
    assert np.isinf(ka.adversarial_robustness(model, x, RankingAttack())).tolist() == [False, True]


@pytest.mark.once
def test_ranking_real_network_is_within_one_bin_of_full_attack():
    model = keras.saving.load_model(get_data_path("models/resnet8.keras"))
    x = np.random.default_rng(0).random((60, 4, 4, 3), np.float32).repeat(8, 1).repeat(8, 2)
    cheap, full = (
        ka.robustness_bins(ka.adversarial_robustness(model, x, attack, verbose=0))
        for attack in (RankingAttack(), None)
    )
    assert np.mean(np.abs(cheap - full) <= 1) >= 0.9


@pytest.mark.once
def test_ranking_changing_samples_attacks_nothing(monkeypatch):
    model, _, x, y = create_linear_problem(600)
    added = []
    monkeypatch.setattr(AttackQueue, "add", lambda _, rows: added.append(rows) or ())
    batches = ((x + np.float32(epoch), y) for epoch in range(9))
    with pytest.warns(UserWarning, match="differ from epoch to epoch"):
        model.fit(batches, None, None, 4, 0, [ka.ARAdaLS()], 0, (x, y), steps_per_epoch=1)
    assert not added


@pytest.mark.once
def test_ranking_many_input_shapes_falls_back_to_margins():
    _, _, x, y = create_linear_problem(12, 200)
    pooling = keras.layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((None, 1)), pooling, keras.layers.Dense(3)])
    model.compile("sgd", create_logits_loss())
    data = tf.data.Dataset.range(3, 13).map(lambda width: (tf.constant(x)[:, :width, None], y))
    callback = ka.ARAdaLS(2, 0, flip_signs)
    with pytest.warns(UserWarning) as caught:
        validation = x[..., None], y
        model.fit(data, epochs=3, callbacks=[callback], validation_data=validation, verbose=0)
    assert any("varying shapes" in str(warning.message) for warning in caught)
    assert callback.history["count"][-1].tolist() == [100, 100]


@pytest.mark.once
def test_ranking_rows_that_arrive_while_data_looks_new_stay_unranked(tmp_path):
    model, _, x, y = create_linear_problem(600, 400)
    parts = [slice(start, start + 50) for start in (50, 100, 150, 200, 250, 300, 350)]
    # The second epoch starts with a batch that the first lacked.
    batches = ((x[rows], y[rows]) for rows in [*parts, slice(50), *parts * 3])
    callback = ka.ARAdaLS(2)
    settings = {"epochs": 2, "steps_per_epoch": 7, "validation_data": (x, y), "verbose": 0}
    model.fit(batches, callbacks=[callback], **settings)
    bins = read_stored_bins(callback, tmp_path, x[:350])
    distances = ka.adversarial_robustness(model, x[100:350], RankingAttack())
    assert bins == [-1] * 100 + ka.robustness_bins(distances, 2).tolist()


@pytest.mark.once
@given(st.integers(1, 2000), st.floats(0.1, 3))
def test_ranking_schedule_any_cost_stays_within_budget(epochs, cost):
    schedule, without_budget = (
        list_ranking_epochs(epochs, cost),
        list_ranking_epochs(epochs),
    )
    assert schedule == without_budget[-len(schedule) :]
    assert len(schedule) == 1 or len(schedule) * cost <= epochs / 25 + 1e-9
    assert schedule == without_budget or (len(schedule) + 1) * cost > epochs / 25 - 1e-9


@pytest.mark.once
@pytest.mark.parametrize(
    ("is_frozen", "epochs", "is_attacked"), [(False, 6, False), (False, 7, True), (True, 7, False)]
)
def test_ranking_large_model_is_attacked_or_ranked_by_margin(
    is_frozen, epochs, is_attacked, tmp_path
):
    _, weights, x, y = create_linear_problem(600)
    backbone, head = keras.layers.Dense(600, trainable=not is_frozen), build_linear_model(weights)
    model = keras.Sequential([keras.Input((600,)), backbone, head])
    backbone.set_weights([np.eye(600), np.zeros(600)])
    model.compile(keras.optimizers.SGD(0.0), create_logits_loss())
    callback = ka.ARAdaLS()
    model.fit(x, y, 300, epochs, 0, [callback], validation_data=(x, y))
    second, first = np.argsort(x @ weights, axis=1)[:, -2:].T
    normals = (weights[:, first] - weights[:, second]).T
    scores = (x * normals).sum(axis=1) / np.linalg.norm(normals, axis=1) ** is_attacked
    for split in ("training", "validation"):
        assert read_stored_bins(callback, tmp_path, x, split) == ka.robustness_bins(scores).tolist()
