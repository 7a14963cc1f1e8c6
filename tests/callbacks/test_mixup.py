"""By default, an image's label is softened by adaptive mixup."""

import keras
import numpy as np
import pytest
from callbacks.fitting import allow_untrained_model
from helpers import Interrupt, compute_crossentropy, create_logits_loss, make_noisy_data, to_numpy
from keras import layers
from scipy import ndimage

import keras_aradals as ka
from keras_aradals.augmentation.mixing import mix_images
from keras_aradals.augmentation.pairs import sample_pair_indices
from keras_aradals.augmentation.randomness import RowRandom, derive_seeds, sample_low_discrepancy
from keras_aradals.callbacks.mixup import compute_mixing_fractions
from keras_aradals.data.batches import to_tensors
from keras_aradals.data.hashing import compute_row_keys

pytestmark = allow_untrained_model
X, Y = make_noisy_data(21, 12)
X = np.clip(X * 40 + 128, 0, 255).astype("uint8").reshape(-1, 2, 2, 3)
WEIGHTS = np.linspace(0, 2, 21)


def build_model(model_class=keras.Model, is_convolutional=True, rate=0.0, num_classes=3):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((2, 2, 3))
    hidden = layers.Conv2D(4, 1) if is_convolutional else layers.Dense(4)
    outputs = layers.Dense(num_classes)(
        layers.Flatten()(hidden(layers.Rescaling(0.05, -6)(inputs)))
    )
    model = model_class(inputs, outputs)
    model.compile(keras.optimizers.SGD(rate), create_logits_loss())
    return model


def compute_first_loss(model, callback, x=X, y=Y, **settings):
    callback.soft_labels.assign([5 / 6])
    settings |= {"validation_data": (x, y), "shuffle": False, "verbose": 0}
    return model.fit(x, y, callbacks=[callback], **settings).history["loss"][0]


def mix_with_numpy(x, fractions, pairs, uniforms, cutmix_probability=0.5):
    """Return the mixed images and the pairs' weights, one image at a time."""
    images, weights = x.astype(float), np.zeros(len(x))
    for row, (fraction, (top, left, choice, *shifts)) in enumerate(
        zip(fractions, uniforms, strict=True)
    ):
        sides = np.array(x.shape[1:3])
        offsets = np.rint((2 * np.array(shifts) - 1) * 3 / 16 * sides)
        paired = ndimage.shift(x[pairs[row]], [*-offsets, 0], order=0, mode="nearest")
        mask = np.full(sides, fraction, float)
        if choice < cutmix_probability:
            start = np.array([top, left]) * (1 - fraction**0.5) * sides
            start, end = np.rint([start, start + fraction**0.5 * sides]).astype(int)
            mask[:] = 0
            mask[start[0] : end[0], start[1] : end[1]] = 1
        images[row] += mask[..., None] * (paired - images[row])
        weights[row] = mask.mean()
    return images, weights


@pytest.mark.once
@pytest.mark.parametrize("layout", ["channels_last", "channels_first", "grey"])
def test_mix_images_any_layout_matches_numpy(layout, monkeypatch):
    random = np.random.default_rng(0)
    x = random.random((16, 9, 14, 1 if layout == "grey" else 3), "float32")
    fractions, pairs = random.random(16, "float32") / 2, random.permutation(16).astype("int32")
    seeds = to_tensors(np.arange(16, dtype="int32"))
    expected, weights = mix_with_numpy(x, fractions, pairs, to_numpy(RowRandom(seeds).uniform(5)))
    if layout == "grey":
        x, expected = x[..., 0], expected[..., 0]
    elif layout == "channels_first":
        monkeypatch.setattr(keras.config, "image_data_format", lambda: layout)
        x, expected = np.moveaxis(x, 3, 1), np.moveaxis(expected, 3, 1)
    result = mix_images(*to_tensors((x, fractions, pairs)), RowRandom(seeds), 0.5)
    np.testing.assert_allclose(to_numpy(result[0]), expected, atol=1e-6)
    np.testing.assert_allclose(to_numpy(result[1]), weights, atol=1e-6)


@pytest.mark.core
@pytest.mark.parametrize(
    ("dtype", "weights", "num_classes"), [("uint8", None, 2), ("float32", WEIGHTS, 3)]
)
def test_mixup_images_labels_and_weights_are_mixed_alike(dtype, weights, num_classes):
    model, x, y = build_model(num_classes=num_classes), X.astype(dtype), Y % num_classes
    keys = compute_row_keys(to_tensors(x))[:, 0]
    # At the soft label 5 / 6, a third of the fractions are 0 and the others are uniform.
    fractions = 0.75 * np.maximum(to_numpy(sample_low_discrepancy(keys, 0)) - 1 / 3, 0)
    pairs, labels = to_numpy(sample_pair_indices(keys, 0)), np.eye(num_classes)[y]
    if weights is not None:
        # The row with the weight 0 is mixed with no other.
        labels, fractions = labels * weights[:, None], fractions * (weights * weights[pairs] > 0)
    uniforms = to_numpy(RowRandom(derive_seeds(keys, 0)).uniform(5))
    images, fractions = mix_with_numpy(x, fractions, pairs, uniforms, 0.5 * (num_classes > 2))
    logits = to_numpy(model(np.rint(images) if dtype == "uint8" else images))
    expected = compute_crossentropy(labels + fractions[:, None] * (labels[pairs] - labels), logits)
    loss = compute_first_loss(model, ka.AdaLS(), x, y, sample_weight=weights)
    assert loss == pytest.approx(expected.mean(), rel=1e-4)


class CustomStepModel(keras.Model):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


@pytest.mark.once
@pytest.mark.parametrize(
    ("model_settings", "blend"),
    [({}, False), ({"is_convolutional": False}, True), ({"model_class": CustomStepModel}, True)],
)
def test_mixup_not_applicable_leaves_images_unchanged(model_settings, blend):
    model = build_model(**model_settings)
    # No teacher exists in the first epoch, so the labels are hard.
    expected = compute_crossentropy(np.eye(3)[Y], to_numpy(model(X))).mean()
    assert compute_first_loss(model, ka.AdaLS(blend=blend)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.once
@pytest.mark.parametrize("target", [1.0, 0.97, 0.85, 0.78])
def test_mixing_fractions_mean_equals_complement_of_target(target):
    uniforms = (np.arange(1000, dtype="f4") + 0.5) / 1000
    fractions = compute_mixing_fractions(*to_tensors((np.full(1000, target, "f4"), uniforms)))
    assert to_numpy(fractions).mean() == pytest.approx(1 - target, abs=1e-3)
    assert to_numpy(fractions).max() <= 0.5


def test_mixup_resumed_from_saved_state_equals_uninterrupted_run(tmp_path):
    def fit_model(model, callbacks, **epochs):
        model.fit(X, Y, None, 3, 0, callbacks, validation_data=(X, Y), shuffle=False, **epochs)

    uninterrupted, resumed = build_model(rate=0.1), build_model(rate=0.1)
    callbacks = [ka.AdaLS() for _ in range(3)]
    for callback in callbacks[:2]:
        callback.soft_labels.assign([0.8])
    fit_model(uninterrupted, callbacks[:1])
    with pytest.raises(KeyboardInterrupt):
        fit_model(resumed, [callbacks[1], Interrupt(after=2)])
    callbacks[1].save_state(tmp_path / "state.npz")
    callbacks[2].load_state(tmp_path / "state.npz")
    assert callbacks[2].soft_labels.numpy() < 0.95
    fit_model(resumed, callbacks[2:], initial_epoch=2)
    np.testing.assert_equal(resumed.get_weights(), uninterrupted.get_weights())
