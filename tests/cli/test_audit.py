from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import build_linear_model, compute_ece
from scipy import special

from keras_aradals import audit
from keras_aradals.cli import audit as command

pytestmark = pytest.mark.once
NAMES = ["ant", "bee", "cat"]


def test_audit_table_writes_calibrated_probabilities(shell):
    random = np.random.default_rng(0)
    logits = random.normal(size=(3000, 3))
    truth, p = special.softmax(logits, axis=1), special.softmax(3 * logits, axis=1)
    y = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    frame = pd.DataFrame(p, columns=NAMES).assign(label=np.array(NAMES)[y])
    frame.loc[2500:, "label"] = None
    frame.to_csv("p.csv", sep=";", decimal=",")
    with pytest.warns(match="500 rows have no label"):
        output = shell.run("audit --predictions=p.csv --output=r.json --calibrated=new.csv")
    assert "2,500, from ant, bee, cat, with the labels in label" in output
    assert shell.read_metrics("r.json")["ece"] == pytest.approx(
        compute_ece(p[:2500], y[:2500]), abs=1e-5
    )
    written = pd.read_csv("new.csv", sep=";", decimal=",", index_col=0)
    assert written.label.equals(frame.label)
    assert np.abs(written[NAMES].to_numpy() - truth).max() < 0.04


def test_audit_sigmoid_logits_writes_calibrated_probabilities(shell):
    random = np.random.default_rng(0)
    logits = random.normal(size=3000)
    y = random.random(3000) < special.expit(logits)
    np.savez("p.npz", logits=3 * logits, labels=y)
    shell.run("audit --predictions=p.npz --output=r.json --calibrated=new.npz --method=temperature")
    assert shell.read_metrics("r.json")["accuracy"] == pytest.approx(((logits > 0) == y).mean())
    assert np.abs(np.load("new.npz")["probabilities"][:, 0] - special.expit(logits)).max() < 0.04


def test_audit_noattack_skips_robustness(shell, colour_images, monkeypatch):
    calls = []
    monkeypatch.setattr(command, "audit", lambda *a, **kw: calls.append(kw) or audit(*a, **kw))
    build_linear_model(np.tile(np.eye(3), (64, 1)), shape=(8, 8, 3)).save("user.keras")
    shell.run("audit --model=user.keras --data=data.npz --pixel_range=0,1 --noattack")
    assert Path("report.html").exists() and calls[0]["attack"] is False


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data=data.npz", "Pass --model and --data, or else --predictions"),
        ("--predictions=p.csv --model=m.keras", "--model cannot be combined with --predictions"),
        ("--model=m.keras --data=d.npz --calibrated=c.csv", "cannot be combined with --calibrated"),
        ("--predictions=p.csv --calibrated=./p.csv", "must be another file"),
        ("--predictions=p.csv --calibrated=c.xlsx", "must end in .csv"),
        ("--predictions=p.csv --class_prior=0.1", "need --calibrated"),
        ("--predictions=p.csv --calibrated=c.csv --class_prior=a=1,2", "name=number pairs"),
        ("--predictions=p.xlsx", "Save it as CSV"),
    ],
)
def test_audit_invalid_flags_raise(shell, flags, message):
    assert message in shell.get_error(f"audit {flags}")


def make_binary_outputs(shape):
    """Return logits, and labels for which they are calibrated."""
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=shape).astype("float32")
    return logits, (random.random(shape) < special.expit(logits)).astype(int)


def test_audit_groups_and_unknown_label_match_python(shell):
    logits, y = make_binary_outputs(2000)
    frame = pd.DataFrame(
        {"p": special.expit(logits), "label": y.astype(str), "zone": [*"ab"] * 1000}
    )
    frame.loc[:99, "label"], y[:100] = "other", -1
    frame.to_csv("p.csv")
    np.savez("data.npz", x=logits[:, None], y=y, zone=frame.zone.to_numpy(str))
    build_linear_model([[1]], activation="sigmoid").save("user.keras")
    report = audit(frame.p.to_numpy(), y, groups=frame[["zone"]], unknown_label=-1, verbose=0)
    (expected,) = report.models.values()
    for source in (
        "--predictions=p.csv --unknown_label=other",
        "--model=user.keras --data=data.npz --unknown_label=-1 --noattack",
    ):
        shell.run(f"audit {source} --groups=zone --output=r.json")
        metrics = shell.read_metrics("r.json")
        assert metrics["accuracy"] == pytest.approx(expected["accuracy"])
        assert metrics["ece"] == pytest.approx(expected["ece"], abs=1e-4)
        assert "zone=b" in Path("r.json").read_text()


def test_audit_class_prior_shifts_calibrated_probabilities(shell):
    logits, y = make_binary_outputs(4000)
    np.savez("p.npz", logits=logits, labels=y)
    shell.run("audit --predictions=p.npz --output=r.json --calibrated=new.npz --class_prior=0.1")
    expected = special.expit(logits + special.logit(0.1))
    assert np.abs(np.load("new.npz")["probabilities"][:, 0] - expected).mean() < 0.02


def test_audit_multilabel_table_writes_calibrated_probabilities(shell):
    logits, y = make_binary_outputs((3000, 3))
    scores = pd.DataFrame(special.expit(3 * logits), columns=NAMES).add_prefix("p_")
    scores.join(pd.DataFrame(y, columns=NAMES).add_prefix("y_")).to_csv("p.csv")
    columns = "--task=multilabel --class_columns=p_* --label_column=y_*"
    shell.run(f"audit --predictions=p.csv {columns} --output=r.json --calibrated=new.csv")
    assert (
        np.abs(pd.read_csv("new.csv")[scores.columns] - special.expit(logits)).mean().max() < 0.02
    )


def test_audit_masks_with_ignored_pixels_writes_calibrated_probabilities(shell):
    logits, y = make_binary_outputs((200, 6, 6))
    y[:, 0] = 255
    np.savez("p.npz", logits=3 * logits[..., None], labels=y)
    shell.run("audit --predictions=p.npz --ignore_class=255 --output=r.json --calibrated=new.npz")
    assert np.abs(np.load("new.npz")["probabilities"][..., 0] - special.expit(logits)).mean() < 0.02


@pytest.mark.parametrize("shape", [(600, 3), (100, 5, 5, 1)])
def test_commands_accept_multilabel_and_segmentation_models(shell, shape):
    logits, y = make_binary_outputs(shape)
    np.savez("data.npz", x=logits, y=y)
    keras.Sequential([keras.Input(shape[1:]), keras.layers.Activation("sigmoid")]).save(
        "user.keras"
    )
    shell.run("audit --model=user.keras --data=data.npz --output=r.json")
    assert shell.read_metrics("r.json")["accuracy"] == pytest.approx(((logits > 0) == y).mean())
    flags = "--model=user.keras --data=data.npz --monitor=monitor.npz"
    shell.run("decide --model=user.keras --data=data.npz --min_recall=0.8 --threshold=t.json")
    shell.run(f"export {flags} --output=served --threshold=t.json")
    is_positive = shell.serve("served/1", logits)["is_positive"].reshape(shape)
    assert 0.8 < is_positive[y == 1].mean() < 0.95
    assert "No drift" in shell.run(f"monitor {flags}")
