import keras
import numpy as np
import pytest
from helpers import (
    SOFT_LABELS,
    build_linear_model,
    build_mlp,
    compute_crossentropy,
    compute_soft_labels,
    create_logits_loss,
    make_noisy_data,
    to_numpy,
)
from scipy import stats

import keras_aradals as ka
from keras_aradals.baselines import CCAT, MixUp
from keras_aradals.callbacks.transforms import TrainingBatch
from keras_aradals.data.batches import to_tensors
from keras_aradals.data.hashing import compute_row_keys
from keras_aradals.keras_internals.runners.base import StepEnvironment

X, Y = make_noisy_data()


def compute_first_loss(model, callbacks, x=X, y=Y, **settings):
    model.compile(keras.optimizers.SGD(0.0), create_logits_loss())
    return model.fit(
        x, y, len(x), shuffle=False, callbacks=callbacks, verbose=0, **settings
    ).history["loss"][0]


@pytest.mark.filterwarnings("ignore:.*imaginary")
@pytest.mark.parametrize("with_aradals", [False, True])
def test_mixup_inputs_labels_and_weights_are_mixed_alike(with_aradals):
    weights, model, mixup = np.linspace(0, 2, 96), build_mlp(), MixUp(1.0, seed=7)
    # Mixing the identity matrix shows each row's pair and fraction.
    keys, identity = compute_row_keys(to_tensors(X))[:, 0], keras.ops.eye(96)
    environment = StepEnvironment(None, {"epoch": 0})
    batch = TrainingBatch(identity, identity, None, None, keys)
    matrix = to_numpy(mixup.transform(batch, environment).x)
    assert stats.kstest(np.diag(matrix), stats.uniform(0.5, 0.5).cdf).pvalue > 0.01

    callbacks, bins, y, targets = [mixup], np.arange(96) % 3, Y, np.ones(96)
    if with_aradals:
        callbacks.append(ka.ARAdaLS(3, alpha=0))
        callbacks[1].soft_labels.assign(SOFT_LABELS)
        y, targets = ka.with_bins(Y, bins), matrix @ SOFT_LABELS[bins]
    labels = matrix @ (weights[:, None] * np.eye(3)[Y])
    labels += 1.5 * (1 - targets[:, None]) * (labels.mean(axis=1, keepdims=True) - labels)
    loss = compute_first_loss(model, callbacks, y=y, sample_weight=weights, validation_data=(X, y))
    expected = compute_crossentropy(labels, to_numpy(model(matrix @ X))).mean()
    assert loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.once
@pytest.mark.parametrize("bins", [None, np.arange(96) % 3])
def test_mixup_with_adaptive_loss_trains_on_soft_labels(bins):
    model, loss = (
        build_mlp(),
        ka.losses.AdaptiveSmoothingCrossentropy(3, True, soft_labels=SOFT_LABELS),
    )
    model.compile(keras.optimizers.SGD(0.0), loss)
    # So small an alpha leaves every sample as it is.
    history = model.fit(X, Y, sample_weight=bins, callbacks=[MixUp(1e-6)], verbose=0).history
    dense = compute_soft_labels(Y, 1.0 if bins is None else SOFT_LABELS[bins], 3)
    assert history["loss"][0] == pytest.approx(
        compute_crossentropy(dense, to_numpy(model(X))).mean(), 1e-4
    )


def test_ccat_linear_model_matches_closed_form():
    random = np.random.default_rng(0)
    weights, x, y = (
        random.normal(size=(3, 2)) * 5,
        random.random((40, 3)).astype("float32"),
        Y[:40] % 2,
    )
    # The box stops these rows short of the radius, so their labels stay partly hard.
    direction = np.sign(weights[:, 1 - y] - weights[:, y]).T
    x[:5] = np.where(direction[:5] > 0, 0.99, 0.01)
    adversarial = np.where(np.arange(40)[:, None] < 20, np.clip(x + 0.1 * direction, 0, 1), x)
    lam = (1 - np.minimum(1, np.abs(adversarial - x).max(axis=1, keepdims=True) / 0.1)) ** 10
    expected = compute_crossentropy(
        lam * np.eye(2)[y] + (1 - lam) / 2, adversarial @ weights
    ).mean()
    assert compute_first_loss(
        build_linear_model(weights), [CCAT(0.1, steps=10)], x, y
    ) == pytest.approx(expected, rel=1e-4)


@pytest.mark.once
def test_baselines_beside_callback_keep_ranking():
    model, callback = build_mlp(), ka.ARAdaLS(3, alpha=0.1)
    model.compile("sgd", ka.losses.LabelSmoothingCrossentropy(0.05, from_logits=True))
    callbacks = [CCAT(steps=2, bounds=None), callback, MixUp()]
    model.fit(X, Y, validation_data=(X, Y), epochs=3, callbacks=callbacks, verbose=0)
    assert (
        callback.history["count"][-1].tolist() == [32, 32, 32]
        and callback.soft_labels.numpy().max() < 1
    )


@pytest.mark.once
def test_baselines_invalid_inputs_raise():
    with pytest.raises(ValueError, match="real range"):
        compute_first_loss(build_mlp(), [CCAT()])
    with pytest.raises(TypeError, match="tokens"):
        compute_first_loss(build_mlp(), [MixUp()], X.astype("int32"))
