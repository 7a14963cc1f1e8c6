import json
from pathlib import Path

import numpy as np
import pytest
from helpers import build_linear_model

from keras_aradals.cli import main

pytestmark = pytest.mark.once
CHECK = "monitor --monitor=monitor.npz"
FIT = f"{CHECK} --model=user.keras --reference=data.npz --pixel_range=-1,1"


@pytest.fixture
def new_images(shell, colour_images):
    """Images like the reference's, for a model that takes [-1, 1]."""
    x, y = colour_images
    build_linear_model(np.tile(np.eye(3), (64, 1)) * 0.2, shape=(8, 8, 3)).save("user.keras")
    np.savez("data.npz", x=x[:180], y=y[:180])
    return x[180:]


def get_status(line):
    return main.main(line.split())


def test_monitor_exit_status_separates_drift_from_errors(shell, new_images):
    shell.run(FIT)
    shell.write_images("in_distribution", new_images, ["monday"] * 30 + [""] * 30)
    np.savez("dark.npz", new_images // 2)
    np.savez("unscaled.npz", x=new_images.astype("float32"))
    check = f"{CHECK} --model=user.keras"
    output = shell.run(f"{check} --data=in_distribution")
    assert "No drift shows (60 inputs" in output and "[-1, 1] for the model" in output
    assert get_status(f"{check} --data=dark.npz --report=report.json") == 3
    report = json.loads(Path("report.json").read_text())
    assert report["drifted"] and report["samples"] == 60 and report["p_value"] < 1e-6
    assert get_status(f"{check} --data=unscaled.npz") == 3
    assert get_status(f"{check} --data=dark.npz --false_alarms=1e-300") == 0

    build_linear_model(np.ones((192, 3)), shape=(8, 8, 3)).save("other.keras")
    Path("empty").mkdir()
    for line, message in [
        (f"{CHECK} --model=other.keras --data=in_distribution", "monitor"),
        (f"{check} --data=empty", "holds no images"),
        (f"{CHECK} --data=in_distribution", "with --model and --data"),
        (f"{check} --data=in_distribution --outputs=log.json", "To test for drift"),
        (check, "To fit a monitor"),
        (f"{FIT} --monitor=data.npz", "not a monitor's file"),
    ]:
        assert message in shell.get_error(line)


def test_monitor_server_log_needs_no_model(shell, new_images):
    export = "export --model=user.keras --output=served --data=data.npz --pixel_range=-1,1"
    shell.run(f"{export} --monitor=monitor.npz")
    Path("user.keras").unlink()
    in_distribution, dark = (
        shell.serve("served/1", x / 127.5 - 1) for x in (new_images, new_images // 2)
    )
    del in_distribution["class_name"]
    rows = [
        {key: values[row].tolist() for key, values in in_distribution.items()} for row in range(60)
    ]
    responses = [{"predictions": rows[:25]}, {"predictions": rows[25:]}]
    log = (
        "".join(json.dumps(response, indent=2) for response in responses)
        + '\n{"error": "No image"}\n'
    )
    Path("log.json").write_text(log)
    with pytest.warns(UserWarning, match="1 responses that are errors"):
        assert "No drift shows (60 inputs" in shell.run(f"{CHECK} --outputs=log.json")
    Path("log.json").write_text(log[:900])
    assert "JSON responses" in shell.get_error(f"{CHECK} --outputs=log.json")
    np.savez("log.npz", **{key: dark[key] for key in in_distribution})
    assert get_status(f"{CHECK} --outputs=log.npz") == 3
