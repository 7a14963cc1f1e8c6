"""Several devices and several processes, against one device."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import run_python
from scripts import distributed_run

SCRIPT = Path(distributed_run.__file__)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("single") / "single.npz"
    distributed_run.train_model(path)
    return np.load(path)


def assert_same_results(path, expected):
    result = np.load(path)
    assert result["rows"] == 120 and np.bincount(result["bins"]).min() == 85
    for name in expected.files:
        np.testing.assert_allclose(result[name], expected[name], atol=1e-4, err_msg=name)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def test_callback_four_devices_equal_one_device(expected, tmp_path):
    run_python(SCRIPT, tmp_path / "out.npz", "devices")
    assert_same_results(tmp_path / "out.npz", expected)


def test_callback_two_processes_equal_one_device(expected, tmp_path):
    ports = find_free_port(), find_free_port()
    with ThreadPoolExecutor(2) as threads:
        list(
            threads.map(
                lambda worker: run_python(
                    SCRIPT, tmp_path / f"{worker}.npz", "workers", worker, *ports
                ),
                (0, 1),
            )
        )
    for worker in (0, 1):
        assert_same_results(tmp_path / f"{worker}.npz", expected)
    np.testing.assert_array_equal(
        *(np.load(tmp_path / f"{worker}.npz")["table"] for worker in (0, 1))
    )
