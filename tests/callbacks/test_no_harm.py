"""The default leaves a model no worse than plain training does, and better once it memorises."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import (
    build_cnn,
    build_mlp,
    compute_ece,
    create_logits_loss,
    get_data_path,
    make_noisy_data,
    to_numpy,
)
from keras import layers
from scipy import optimize, special

import keras_aradals as ka

pytestmark = pytest.mark.once


def compute_nll(logits, y):
    return -special.log_softmax(logits.astype(float), axis=1)[range(len(y)), y].mean()


def compare_with_temperature(x, y, width, epochs):
    """Train on 2,000 rows until they are memorised, with the next 1,000 for validation.

    Return the other rows' labels, and their logits after a temperature and with `ARAdaLS()`.
    """
    results = []
    for callbacks in ([], [ka.ARAdaLS()]):
        keras.utils.set_random_seed(0)
        hidden = [layers.Dense(width, "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input(x.shape[1:]), *hidden, layers.Dense(2)])
        schedule = keras.optimizers.schedules.CosineDecay(0.003, epochs * 20)
        model.compile(keras.optimizers.Adam(schedule), create_logits_loss(), steps_per_execution=20)
        settings = {"validation_data": (x[2000:3000], y[2000:3000]), "validation_batch_size": 1000}
        model.fit(x[:2000], y[:2000], 100, epochs, 0, callbacks, **settings)
        results.append(to_numpy(model(x[2000:])))
    plain, smoothed = results
    scale = optimize.minimize_scalar(lambda s: compute_nll(s * plain[:1000], y[2000:3000])).x
    return y[3000:], scale * plain[1000:], smoothed[1000:]


def load_census():
    frame = pd.read_csv(get_data_path("adult.csv.gz"), nrows=13_000)
    y = np.unique(frame.pop("income"), return_inverse=True)[1]
    x = pd.get_dummies(frame).to_numpy("float32")
    return (x - x.mean(axis=0)) / x.std(axis=0), y, 256, 50


def create_imbalanced_table():
    random = np.random.default_rng(0)
    y = (random.random(13_000) < 0.24).astype(int)
    x = random.normal(size=(len(y), 20)) + 0.4 * y[:, None]
    return x.astype("float32"), y, 64, 30


@pytest.mark.parametrize("load_task", [create_imbalanced_table, load_census])
def test_default_memorised_table_beats_temperature_and_keeps_recall(load_task):
    y, plain, smoothed = compare_with_temperature(*load_task())
    assert compute_nll(smoothed, y) < 0.97 * compute_nll(plain, y)
    errors = [compute_ece(special.softmax(logits, axis=1), y) for logits in (plain, smoothed)]
    assert errors[1] < errors[0] + 0.005
    for label in (0, 1):
        recalls = [(logits.argmax(1) == y)[y == label].mean() for logits in (plain, smoothed)]
        assert recalls[1] > recalls[0] - 0.01


def create_images(count, positive_fraction, seed):
    random = np.random.default_rng(seed)
    y = random.permutation(np.arange(count) < positive_fraction * count).astype(int)
    return np.float32(random.normal(size=(count, 4, 4, 1)) + 0.45 * y[:, None, None, None]), y


@pytest.mark.parametrize(
    ("validation_fraction", "class_weight"),
    [(0.05, {0: 0.5 / 0.95, 1: 0.5 / 0.05}), (0.5, None), (0.05, None)],
    ids=["balanced_class_weight", "balanced_validation", "rare_class"],
)
def test_default_label_shift_keeps_proper_scores(validation_fraction, class_weight):
    (x, y), scores = create_images(20_000, 0.05, seed=2), []
    validation = create_images(1000, validation_fraction, seed=1)
    settings = {"validation_data": validation, "validation_batch_size": 1000, "shuffle": False}
    for callbacks in ([], [ka.AdaLS()]):
        model = build_cnn(classes=2)
        model.compile(keras.optimizers.Adam(0.01), create_logits_loss())
        train = create_images(1500, 0.05, seed=0)
        model.fit(*train, 250, 15, 0, callbacks, class_weight=class_weight, **settings)
        probabilities = special.softmax(to_numpy(model(x)), axis=1)[range(len(y)), y]
        scores.append([np.mean((1 - probabilities) ** 2), -np.log(probabilities).mean()])
    # With 75 positives, plain runs differ by 3% in NLL between backends.
    assert (np.divide(scores[1], scores[0]) < 1.03).all()


def fit_mlp(x, y, callback, **settings):
    model = build_mlp(y.max() + 1)
    model.compile(keras.optimizers.Adam(0.02), create_logits_loss())
    model.fit(x, y, 100, 6, 0, [callback], **settings)


@pytest.mark.parametrize("class_count", [2, 6])
def test_default_rows_sorted_by_class_raise_in_first_epoch(class_count):
    (x, y), callback = make_noisy_data(600, classes=class_count), ka.AdaLS()
    with pytest.raises(ValueError, match="sorted by class"):
        fit_mlp(x[np.argsort(y)], np.sort(y), callback, validation_split=0.1)
    assert callback.history["epoch"] == []


def test_default_permuted_validation_labels_warn_and_keep_hard_labels():
    (x_val, y_val), callback = make_noisy_data(300, seed=1), ka.AdaLS()
    with pytest.warns(UserWarning, match="class order"):
        fit_mlp(*make_noisy_data(600), callback, validation_data=(x_val, (y_val + 1) % 3))
    assert np.min(callback.history["soft_labels"]) == 1
