import keras
import numpy as np
import pytest
from helpers import (
    SOFT_LABELS,
    build_mlp,
    compute_crossentropy,
    compute_soft_labels,
    make_noisy_data,
    to_numpy,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import keras_aradals as ka
from keras_aradals.losses import (
    AdaptiveSmoothingCrossentropy,
    FocalLoss,
    LabelSmoothingCrossentropy,
)

pytestmark = pytest.mark.core


def create_adaptive_loss(from_logits=True, **settings):
    return AdaptiveSmoothingCrossentropy(3, from_logits, soft_labels=SOFT_LABELS, **settings)


@given(st.integers(0, 10**6), st.sampled_from(["flat", "column", "one-hot"]), st.booleans())
def test_losses_any_label_format_match_numpy(seed, form, from_logits):
    random = np.random.default_rng(seed)
    logits, weights = random.normal(size=(8, 4)).astype("float32") * 2, random.random(8)
    y, bins = random.integers(0, 4, 8), random.integers(0, 3, 8)
    labels = {"flat": y, "column": y[:, None], "one-hot": np.eye(4)[y]}[form]
    outputs = logits if from_logits else special.softmax(logits, axis=1)
    soft, hard = (
        compute_crossentropy(compute_soft_labels(y, t, 4), logits) for t in (SOFT_LABELS[bins], 1.0)
    )
    uniform = compute_crossentropy(np.full((8, 4), 0.25), logits)
    loss = create_adaptive_loss(from_logits)
    pairs = [
        (loss(labels, outputs, sample_weight=bins), soft),
        (loss(ka.with_bins(labels, bins), outputs, weights), soft * weights),
        (loss(labels, outputs), hard),
        (LabelSmoothingCrossentropy(0.2, from_logits)(labels, outputs), 0.8 * hard + 0.2 * uniform),
        (FocalLoss(3, from_logits)(labels, outputs), (1 - np.exp(-hard)) ** 3 * hard),
    ]
    for actual, expected in pairs:
        assert float(actual) == pytest.approx(expected.mean(), rel=1e-4)


def test_adaptive_loss_sigmoid_and_tiny_probabilities_are_exact():
    assert float(create_adaptive_loss(False)([1], [[0.8]], [1])) == pytest.approx(
        -0.7 * np.log(0.8) - 0.3 * np.log(0.2)
    )
    probabilities = special.softmax(np.float32([[30, 0]]), axis=1)
    loss = AdaptiveSmoothingCrossentropy(1, soft_labels=[0.9])
    assert float(loss([0], probabilities, [0])) == pytest.approx(3.0, rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}], ids=["compiled", "eager"])
def test_adaptive_loss_assigned_soft_labels_change_only_training_loss(options):
    (x, y), bins = make_noisy_data(), np.arange(96) % 3
    model, loss = build_mlp(), AdaptiveSmoothingCrossentropy(3, from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), loss, **options)
    change = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: loss.soft_labels.assign(SOFT_LABELS)
    )
    history = model.fit(
        x,
        y,
        sample_weight=bins,
        validation_data=(x, y, bins),
        epochs=2,
        callbacks=[change],
        verbose=0,
    ).history
    hard, soft = (
        compute_crossentropy(compute_soft_labels(y, t, 3), to_numpy(model(x))).mean()
        for t in (1.0, SOFT_LABELS[bins])
    )
    np.testing.assert_allclose(history["loss"], [hard, soft], rtol=1e-5)
    np.testing.assert_allclose(history["val_loss"], hard, rtol=1e-5)
    assert model.evaluate(x, y, sample_weight=bins, verbose=0) == pytest.approx(hard, rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*imaginary")
def test_with_bins_without_callback_keeps_metrics():
    (x, y), model = make_noisy_data(), build_mlp()
    model.compile(
        "sgd",
        create_adaptive_loss(),
        metrics=["accuracy", ka.metrics.ExpectedCalibrationError(from_logits=True)],
    )
    tagged = model.evaluate(x, ka.with_bins(y, np.arange(96) % 3), verbose=0)
    np.testing.assert_allclose(tagged, model.evaluate(x, y, verbose=0))


@pytest.mark.parametrize(
    "loss", [create_adaptive_loss(reduction="sum"), FocalLoss(2.0), LabelSmoothingCrossentropy(0.2)]
)
def test_losses_serialised_keep_config(loss):
    assert keras.losses.get(keras.losses.serialize(loss)).get_config() == loss.get_config()


@pytest.mark.parametrize(
    ("y", "bins", "message"),
    [
        ([0], [3], "from 0 to 2"),
        ([0], [-1], "from 0 to 2"),
        ([0], [0.5], "with_bins"),
        ([2], [0], "the label 2"),
    ],
)
def test_adaptive_loss_invalid_bin_or_label_raises(y, bins, message):
    with pytest.raises(ValueError, match=message):
        create_adaptive_loss()(y, [[1.0, 2.0]], bins)
