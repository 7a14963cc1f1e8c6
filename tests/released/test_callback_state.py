"""Callback state that a release saved opens whole, and still identifies its samples."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from callbacks.fitting import read_stored_bins
from helpers import (
    SOFT_LABELS,
    build_mlp,
    compute_crossentropy,
    compute_soft_labels,
    create_logits_loss,
    to_numpy,
)

import keras_aradals as ka
from keras_aradals.data.hashing import compute_host_hashes

ROWS = np.arange(6, dtype="float32").reshape(2, 3)


def decode_ids(y):
    return np.float32(y.imag).view(np.uint32).astype(np.uint64)


@pytest.mark.filterwarnings("ignore:.*imaginary")
@pytest.mark.parametrize("release", ["5089986", "c5f1879"])
@pytest.mark.parametrize("name", ["state", "state_with_ids"])
def test_released_state_keeps_every_array_and_resumes(release, name, tmp_path):
    directory = Path(__file__).parent / release
    stored, data = (dict(np.load(directory / f"{stem}.npz")) for stem in (name, "data"))
    callback, model = ka.ARAdaLS(3, alpha=0), build_mlp()
    callback.load_state(directory / f"{name}.npz")
    callback.save_state(tmp_path / "again.npz")
    again = np.load(tmp_path / "again.npz")
    for key in stored.keys() - {"aradals_state_version"}:
        np.testing.assert_array_equal(again[key], stored[key], err_msg=key)

    x, y = data["x_train"], data["y_train"]
    samples, keys = tf.data.Dataset.from_tensor_slices((x, y)), compute_host_hashes(x)
    if "ids" in name:
        samples = ka.with_ids(samples)
        keys = decode_ids(next(iter(samples.batch(len(x))))[1].numpy())
    callback.load_state(tmp_path / "again.npz")
    callback.soft_labels.assign(SOFT_LABELS)
    model.compile(keras.optimizers.SGD(0.0), create_logits_loss())
    logs = model.fit(
        samples.batch(80),
        validation_data=(data["x_test"], data["y_test"]),
        callbacks=[callback],
        initial_epoch=3,
        epochs=5,
        shuffle=False,
        verbose=0,
    ).history
    assert callback.history["epoch"] == [0, 1, 2, 3, 3, 4]
    # The samples have their stored bins while their keys are migrated, and afterwards.
    bins = stored["training/bins"][stored["training/keys"].searchsorted(keys)]
    loss = compute_crossentropy(
        compute_soft_labels(y, SOFT_LABELS[bins], 3), to_numpy(model(x))
    ).mean()
    assert logs["loss"] == pytest.approx([loss, loss], rel=1e-5)
    keys = compute_host_hashes(data["x_test"])
    bins = stored["validation/bins"][stored["validation/keys"].searchsorted(keys)]
    assert read_stored_bins(callback, tmp_path, data["x_test"], "validation") == bins.tolist()


@pytest.mark.core
@pytest.mark.parametrize(
    ("x", "keys"),
    [
        (ROWS, [7541795801147682588, 17314802132487049001]),
        (ROWS.astype("uint8"), [6864218090047839419, 10297754564276764405]),
        ([np.ones((1, 2), "int32")] * 2, [12451460504029327721]),
        (np.array([b"ab", "é"], object), [15875174030472892233, 11303568779321116920]),
    ],
)
def test_row_hash_matches_released_keys(x, keys):
    assert compute_host_hashes(x).tolist() == keys


@pytest.mark.once
def test_with_ids_matches_released_keys():
    _, y = ka.with_ids((ROWS, np.zeros(2)))
    assert decode_ids(y).tolist() == [2960174876, 3213954857]
    ((_, y),) = ka.with_ids(tf.data.Dataset.from_tensor_slices((ROWS, np.zeros(2)))).batch(2)
    assert decode_ids(y.numpy()).tolist() == [2389562242, 2714347691]
