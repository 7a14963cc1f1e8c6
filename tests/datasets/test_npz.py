import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_aradals import datasets

pytestmark = pytest.mark.once
X, Y = np.arange(480.0).reshape(240, 2), np.arange(240) % 3


@pytest.fixture
def load_arrays(tmp_path):
    def save_and_load(options=None, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return datasets.load(tmp_path / "data.npz", **options or {})

    return save_and_load


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (Y[:, None].astype(float), ["0", "1", "2"]),
        (np.eye(3)[Y], ["0", "1", "2"]),
        (np.array(["a", "b", "c"])[Y], ["a", "b", "c"]),
        (np.char.encode(["a", "café", "猫"], "utf-8")[Y], ["a", "café", "猫"]),
        (Y + 2001, ["2001", "2002", "2003"]),
        (np.array([1, 2, 10])[Y], ["1", "2", "10"]),
    ],
)
def test_load_labels_in_any_form_give_class_indices(load_arrays, labels, names):
    splits = load_arrays(X=X, y=labels)
    assert splits.train.labels.tolist() == Y.tolist() and splits.class_names == names


@pytest.mark.parametrize(
    ("x", "y"), [("x_test", "test_y"), ("Xtest", "ytest"), ("test_images", "testLabels")]
)
def test_load_split_keys_in_any_spelling_are_recognised(load_arrays, x, y):
    splits = load_arrays(x=X, y=Y, x_dev=X[:9], y_dev=Y[:9], **{x: X[:5], y: Y[:5]})
    assert [len(split) for split in splits.parts.values()] == [240, 9, 5]


def test_load_unused_arrays_warns(load_arrays):
    with pytest.warns(match="labels, x_extra"):
        assert len(load_arrays(x=X, y=Y, labels=["a", "b", "c"], x_extra=X).train) == 240


@pytest.mark.parametrize(
    ("extra_arrays", "message"),
    [
        ({"x_test": X}, "Received: x_test for the test split"),
        ({"x_train": X, "y_train": Y}, "Received: x, x_train, y, y_train"),
        ({"x_test": X[:, :1], "y_test": Y}, "one shape"),
        ({"x_test": X, "y_test": Y.astype(str)}, "all numbers or all names"),
        ({"y": Y + 1, "class_names": ["a", "b", "c"]}, "unknown label '3'"),
        ({"y": Y - 1}, "Received: -1"),
        ({"y": Y.astype(object)}, "Python objects"),
        ({"y": np.array([b"caf\xe9"] * 240)}, "must be UTF-8"),
    ],
)
def test_load_invalid_file_raises(load_arrays, extra_arrays, message):
    with pytest.raises(ValueError, match=message):
        load_arrays(**{"x": X, "y": Y} | extra_arrays)


def test_load_oversized_file_raises_before_reading(load_arrays, tmp_path, monkeypatch):
    header = {"descr": "|u1", "fortran_order": False, "shape": (180, 2**30)}
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match=r"180\. GiB|not a complete"):
        datasets.load(tmp_path / "huge.npz")
    monkeypatch.setattr("os.sysconf", lambda _: 64)
    with pytest.raises(ValueError, match="memory"):
        load_arrays(x=X, y=Y)


@given(st.integers(0, 99), st.floats(0.05, 0.4), st.floats(0.05, 0.4))
def test_divided_any_fractions_partition_rows_by_seed(seed, validation, test):
    data = datasets.Splits(datasets.Split.from_arrays(X, Y), None, None, ["a", "b", "c"])
    parts = data.divided(validation, test, seed)
    assert sorted(row for split in parts.parts.values() for row in split.rows) == list(range(240))
    assert (len(parts.validation), len(parts.test)) == (round(240 * validation), round(240 * test))
    same, other = (
        data.training_pair(validation, split_seed)[1].rows for split_seed in (seed, seed + 1)
    )
    assert parts.validation.rows.tolist() == same.tolist() != other.tolist()


@pytest.mark.parametrize(("labels", "unknown"), [(Y - 1, "-1"), (np.array([*"?ab"])[Y], "?")])
def test_load_unknown_label_is_not_a_class(load_arrays, labels, unknown):
    splits = load_arrays({"unknown_label": unknown}, x=X, y=labels)
    assert splits.train.labels.tolist() == (Y - 1).tolist() and len(splits.class_names) == 2


def test_load_groups_follow_their_rows(load_arrays):
    splits = load_arrays({"groups": ["zone"]}, x=X, y=Y, zone=X[:, 0]).divided(0.2, 0.2, 0)
    assert splits.test.groups.zone.tolist() == splits.test.arrays()[0][:, 0].tolist()
    arrays = {"x": X, "y": Y, "zone": Y, "x_test": X[:9], "y_test": Y[:9]}
    splits = load_arrays({"groups": ["zone"]}, **arrays, zone_test=X[:9, 1])
    assert splits.test.groups.zone.tolist() == X[:9, 1].tolist()
    splits = load_arrays({"groups": ["zone2"]}, x=X, y=Y, zone1=Y, zone2=X[:, 0])
    assert splits.train.groups.zone2.tolist() == X[:, 0].tolist()
    with pytest.raises(ValueError, match=r"shape \(9,\).*'zone'"):
        load_arrays({"groups": ["zone"]}, **arrays)
