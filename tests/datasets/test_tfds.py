import sys

import numpy as np
import pytest
from helpers import write_tfds

from keras_aradals import datasets

pytestmark = pytest.mark.once
X, Y = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), "uint8"), np.arange(6) % 3


@pytest.fixture(autouse=True)
def set_data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))


def test_load_dataset_name_gives_its_images(tfds, tmp_path):
    write_tfds(tfds, tmp_path, "cifar10", {"train": (X[:3], Y[:3]), "test": (X[3:], Y[3:])})
    x, y = datasets.load("cifar10").test.arrays()
    np.testing.assert_array_equal(x[np.argsort(y)], X[3:])


def test_load_several_training_splits_raises(tfds, tmp_path):
    write_tfds(tfds, tmp_path, "cifar10", dict.fromkeys(["train_00", "train_05"], (X, Y)))
    with pytest.raises(ValueError, match="the splits train_00, train_05"):
        datasets.load("cifar10")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fashon_mnist", "Did you mean fashion_mnist"),
        ("mnist", "could not be downloaded"),
        ("titanic", "not a dataset of 8-bit images"),
    ],
)
def test_load_unusable_name_raises_with_cause(tfds, name, message):
    with pytest.raises((ValueError, OSError), match=message):
        datasets.load(name)


def test_load_without_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ImportError, match=r"\.\[datasets\]"):
        datasets.load("mnist")
