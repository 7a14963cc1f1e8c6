"""Data, a small `fit()` and references that the callback's tests share."""

import keras
import numpy as np
import pytest
from helpers import SOFT_LABELS, build_mlp, create_logits_loss, make_noisy_data, to_numpy

import keras_aradals as ka
from keras_aradals.data.batches import to_tensors
from keras_aradals.data.hashing import compute_row_keys, join_key_words

(X, Y), (X_VAL, Y_VAL) = make_noisy_data(), make_noisy_data(90, seed=1)
# With a learning rate of 0 each sample's soft label shows in the loss, but nothing is learnt.
allow_untrained_model = pytest.mark.filterwarnings("ignore:.*never predicted the validation labels")


def compile_model(model=None, loss=None, rate=0.1, **options):
    model = model or build_mlp()
    model.compile(keras.optimizers.SGD(rate), loss or create_logits_loss(), **options)
    return model


def fit_model(model, callbacks, x=X, y=Y, **settings):
    defaults = {"validation_data": (X_VAL, Y_VAL), "epochs": 3, "verbose": 0, "shuffle": False}
    return model.fit(x, y, callbacks=callbacks, **defaults | settings).history


def create_fixed_callback(soft_labels=SOFT_LABELS, **settings):
    """Return the published rule with a step size of 0, which keeps `soft_labels`."""
    callback = ka.ARAdaLS(len(soft_labels), alpha=0, **settings)
    callback.soft_labels.assign(soft_labels)
    return callback


def flip_signs(_, x):
    """An attack that needs no compilation. Its distance is twice the input's norm."""
    return -x


def assert_same_weights(model, other):
    for actual, expected in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def read_stored_bins(callback, directory, x, split="training"):
    """Return the bins that the callback's state file holds for the rows of `x`."""
    callback.save_state(directory / "bins.npz")
    keys = join_key_words(to_numpy(compute_row_keys(to_tensors(x))))
    with np.load(directory / "bins.npz") as state:
        bins = dict(zip(state[f"{split}/keys"], state[f"{split}/bins"].tolist(), strict=True))
    return [bins[key] for key in keys]
