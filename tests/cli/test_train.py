import csv
import errno
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import xxhash
from helpers import ROOT, build_linear_model
from PIL import Image, ImageOps

from keras_aradals import baselines, losses
from keras_aradals.callbacks import AdaLS, ARAdaLS
from keras_aradals.cli import checkpoints, main, recipes, train
from keras_aradals.ensemble import Ensemble

pytestmark = pytest.mark.once
TRAIN = "train --data=data.npz --output=run --model=dense --epochs=3"
TRAIN += " --validation_fraction=0.25 --batch_size=45 --verbose=0"
PLAIN = f"{TRAIN} --method=vanilla"
RELEASED = "train --data=data.npz --output=run --model=own.keras --epochs=8 --learning_rate=0.1"
RELEASED += " --validation_fraction=0.25 --method=aradals,temperature --verbose=0"


def read_history():
    with Path("run/history.csv").open() as file:
        return list(csv.DictReader(file))


def read_files(directory="run"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def kill_before_checkpoint(monkeypatch, line, last_epoch):
    save = checkpoints.AtomicBackup.on_epoch_end

    def interrupt(self, epoch, logs=None):
        if epoch == last_epoch:
            raise KeyboardInterrupt
        save(self, epoch, logs)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.AtomicBackup, "on_epoch_end", interrupt)
        assert main.main(line.split()) == 130


@pytest.fixture
def fit_calls(monkeypatch, skip_report):
    """The model and the arguments of each call of `fit()`, which does nothing."""
    calls = []

    def record_call(model, _, **arguments):
        model.optimizer.build(model.trainable_variables)
        calls.append((model, arguments))

    for model_class in (keras.Model, Ensemble):
        monkeypatch.setattr(model_class, "fit", record_call)
    monkeypatch.setattr(ARAdaLS, "save_state", lambda *_: None)
    return calls


@pytest.fixture
def released_arrays(shell, skip_report):
    shutil.copytree(ROOT / "tests/released/5089986", ".", dirs_exist_ok=True)
    return dict(np.load("data.npz"))


def test_train_interrupted_run_resumes_audits_and_exports(
    shell, colour_images, monkeypatch, capsys
):
    line = f"{TRAIN} --method=aradals,temperature"
    kill_before_checkpoint(monkeypatch, line, 2)
    killed, _ = read_history(), capsys.readouterr()
    assert "holds a run with --method=aradals,temperature" in shell.get_error(TRAIN)
    assert shell.run(line) == ""
    assert [row["epoch"] for row in read_history()] == ["0", "1", "2"] and read_history()[
        :2
    ] == killed[:2]
    assert np.load("run/aradals.npz")["history/epoch"].tolist() == [0, 1, 2]
    assert keras.saving.load_model("run/trained.keras").optimizer.iterations.numpy() == 9
    shell.run("audit --model=run/model.keras --data=data.npz --output=again.json")
    first, second = shell.read_metrics("run/report.json"), shell.read_metrics("again.json")
    assert first["accuracy"] == second["accuracy"] > 0.4
    assert first["ece"] == pytest.approx(second["ece"], abs=1e-5)
    shell.run("export --model=run/model.keras --output=served")
    assert Path("served/1/saved_model.pb").exists()


def test_train_full_disk_leaves_resumable_run(shell, colour_images, skip_report, monkeypatch):
    def fail_to_save(_, path):
        Path(path).write_bytes(b"\x89HDF")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(keras.Model, "save_weights", fail_to_save)
        assert "No space left" in shell.get_error(PLAIN)
    # The truncated files of a run of version 1.
    Path("run/backup/latest.weights.h5").write_bytes(b"\x89HDF")
    Path("run/backup/training_metadata.json").write_text('{"epoch": 1}')
    shell.run(PLAIN)
    assert [row["epoch"] for row in read_history()] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("method", "loss", "callbacks"),
    [
        ("vanilla", keras.losses.SparseCategoricalCrossentropy, []),
        ("label_smoothing", losses.LabelSmoothingCrossentropy, []),
        ("focal", losses.FocalLoss, []),
        ("adals", keras.losses.SparseCategoricalCrossentropy, [AdaLS]),
        ("aradals", keras.losses.SparseCategoricalCrossentropy, [ARAdaLS]),
        ("mixup", keras.losses.SparseCategoricalCrossentropy, [baselines.MixUp]),
        ("ccat,label_smoothing", losses.LabelSmoothingCrossentropy, [baselines.CCAT]),
    ],
)
def test_train_method_sets_loss_and_callbacks(
    shell, colour_images, fit_calls, method, loss, callbacks
):
    shell.run(f"{TRAIN} --method={method}")
    ((model, arguments),) = fit_calls
    assert type(model.loss) is loss and [*map(type, arguments["callbacks"][:-2])] == callbacks


def test_train_members_are_independent_or_joint(shell, colour_images, fit_calls):
    shell.run(f"{TRAIN} --members=2 --method=aradals_of_ensemble")
    joint, arguments = fit_calls.pop()
    assert not fit_calls and len(joint.members) == 2 and type(arguments["callbacks"][0]) is ARAdaLS
    shell.run(f"{PLAIN} --members=2 --output=apart")
    first, second = keras.saving.load_model("apart/model.keras").members
    assert len(fit_calls) == 2 and (first.get_weights()[-2] != second.get_weights()[-2]).any()


@pytest.mark.parametrize("method", ["auto", "isotonic"])
def test_train_post_hoc_method_uses_validation_split(
    shell, colour_images, fit_calls, monkeypatch, method
):
    result = build_linear_model(np.full((1, 3), 7))

    def calibrate(model, batches, **arguments):
        assert arguments["method"] == method
        # It may read its data more than once.
        assert [sum(len(batches[i][1]) for i in range(len(batches))) for _ in "12"] == [45, 45]
        return result

    monkeypatch.setattr(train, "calibrate", calibrate)
    shell.run(f"{TRAIN} --method={method}")
    assert (keras.saving.load_model("run/model.keras").get_weights()[0] == 7).all()


def test_train_combined_methods_learn(shell, colour_images, skip_report):
    shell.run(f"{TRAIN} --method=mixup,label_smoothing,auto --epochs=8")
    x, y = colour_images
    result = keras.saving.load_model("run/model.keras").predict_on_batch(x[180:])
    assert np.allclose(result.sum(axis=1), 1) and (result.argmax(axis=1) == y[180:]).mean() > 0.45


def test_train_changed_data_raises(shell, colour_images, fit_calls):
    x, y = colour_images
    shell.write_images("photos", x[:30], np.array(["ant", "bee", "cat"])[y[:30]])
    shell.run(f"{PLAIN} --data=photos")
    before = read_files()

    def get_error_after_move(old, new):
        shutil.rmtree("changed", ignore_errors=True)
        shutil.copytree("photos", "changed")
        Path("changed", old).replace(Path("changed", new))
        return shell.get_error(f"{PLAIN} --data=changed")

    assert "lost ant and gained wasp" in get_error_after_move("ant", "wasp")
    assert "the train labels have changed" in get_error_after_move("ant/027.png", "bee/000.png")
    assert "the train inputs have changed" in get_error_after_move("ant/000.png", "ant/999.png")
    assert read_files() == before
    Path("photos").rename("moved")
    shell.run(f"{PLAIN} --data=moved")
    assert len(fit_calls) == 1


def test_train_changed_model_raises(shell, colour_images, fit_calls):
    build_linear_model(np.zeros((192, 3)), shape=(8, 8, 3)).save("user.keras")
    shell.run(f"{PLAIN} --model=user.keras")
    build_linear_model(np.ones((192, 3)), shape=(8, 8, 3)).save("user.keras")
    assert "weights of --model have changed" in shell.get_error(f"{PLAIN} --model=user.keras")


def test_train_prints_data_summary(shell, colour_images, fit_calls):
    x, y = colour_images
    np.savez("data.npz", x=x.transpose(0, 3, 1, 2), y=y + 2001)
    assert shell.run(f"{PLAIN} --verbose=1").splitlines()[:3] == [
        "Samples: 156 train (from x), 60 validation (from x), 24 test (from x), of shape (8, 8, 3)",
        "Classes (3): 2001, 2002, 2003",
        "Pixels: [0, 255] in the data, [0, 255] for the model",
    ]
    np.savez("data.npz", x_val=x, y_val=y, x_test=x, y_test=y)
    assert "only x_val and x_test" in shell.get_error(f"{PLAIN} --output=other")


def test_train_escapes_control_characters(shell, colour_images, fit_calls, monkeypatch):
    monkeypatch.setattr("keras_aradals.utils.progress._DELAY_SECONDS", -1)
    x, y = colour_images
    shell.write_images("photos/train\x1b[2J", x[:30], np.array(["a", "b", "c\x1b[2J"])[y[:30]])
    output = shell.run(f"{PLAIN} --data=photos --output=run\x1b[2J --verbose=1")
    assert r"from train\x1b[2J" in output and "\x1b[2J" not in output


def test_train_version_1_run_verifies_data_by_loss(shell, released_arrays):
    before = read_files()
    np.savez("data.npz", **released_arrays | {"class_names": ["ant", "bee", "dog"]})
    assert "lost cat and gained dog" in shell.get_error(RELEASED)
    np.savez("data.npz", **released_arrays | {"y_train": (released_arrays["y_train"] + 1) % 3})
    assert "its validation loss was 1.102" in shell.get_error(RELEASED)
    assert read_files() == before
    np.savez("data.npz", **released_arrays)
    shell.run(RELEASED)
    assert json.loads(Path("run/settings.json").read_text())["format_version"] == 3
    np.savez("data.npz", **released_arrays | {"x_test": released_arrays["x_test"] + 1})
    assert "the test inputs have changed" in shell.get_error(RELEASED)


def test_train_version_1_backup_resumes(shell, released_arrays):
    backup, model = Path("run/backup"), keras.saving.load_model("run/trained.keras")
    backup.mkdir()
    model.save_weights(backup / "whole.weights.h5")
    (backup / "whole.weights.h5").rename(backup / "latest.weights.h5.bkp")
    (backup / "training_metadata.json.bkp").write_text('{"epoch": 8, "batch": 0}')
    (backup / "latest.weights.h5").write_bytes(b"\x89HDF")
    (backup / "training_metadata.json").write_text("")
    Path("run/aradals.npz").rename(backup / "aradals-epoch-8.npz")
    for name in ("trained.keras", "model.keras", "class_names.json"):
        Path("run", name).unlink()
    np.savez("data.npz", **released_arrays | {"y_train": (released_arrays["y_train"] + 1) % 3})
    assert "other data" in shell.get_error(RELEASED)
    np.savez("data.npz", **released_arrays)
    shell.run(RELEASED)
    again = keras.saving.load_model("run/trained.keras")
    np.testing.assert_array_equal(again.get_weights()[0], model.get_weights()[0])
    assert len(read_history()) == 8 and len(np.load("run/aradals.npz")["history/epoch"]) == 8


def test_train_distort_flags_reach_callback_and_record(
    shell, colour_images, fit_calls, monkeypatch
):
    options = {}
    monkeypatch.setattr(recipes, "ARAdaLS", lambda *_, **arguments: options.update(arguments))
    shell.run(f"{TRAIN} --distort --distort_without=noise,blur")
    assert options == {"distort": True, "leave_out": ["noise", "blur"]}
    assert "needs adals or aradals" in shell.get_error(f"{PLAIN} --distort")
    assert "combines only" in shell.get_error(f"{TRAIN} --method=focal,mixup")
    assert "--distort_without=noise,blur" in shell.get_error(f"{TRAIN} --distort")
    assert "needs --distort" in shell.get_error(f"{TRAIN} --distort_without=noise")
    assert "Did you mean blur" in shell.get_error(f"{TRAIN} --distort --distort_without=blurr")


def test_train_joint_ensemble_resumes(shell, colour_images, skip_report, monkeypatch):
    line = f"{TRAIN} --method=aradals_of_ensemble --members=2 --strength=0.1 --epochs=2"
    kill_before_checkpoint(monkeypatch, line, 1)
    with pytest.warns(UserWarning, match="smoothed no label"):
        shell.run(line)
    assert [row["epoch"] for row in read_history()] == ["0", "1"]
    assert np.load("run/aradals.npz")["history/epoch"].tolist() == [0, 1]
    assert len(keras.saving.load_model("run/model.keras").members) == 2


def test_train_version_2_image_run_keeps_its_decoder(shell, colour_images, fit_calls):
    x, y = colour_images
    shell.write_images("photos", x[:30], y[:30])
    line = f"{PLAIN} --data=photos --image_size=5"
    shell.run(line)
    record = json.loads(Path("run/settings.json").read_text())
    assert record["found"].pop("resize_mode") == "fit" and record.pop("resize_mode") is None
    # Version 2 hashed the pixels that Pillow gives.
    files = sorted(Path("photos").glob("*/*.png"))
    pixels = np.stack([ImageOps.fit(Image.open(path), (5, 5)) for path in files])
    digest = xxhash.xxh3_128_hexdigest(b"(5, 5, 3)" + pixels.tobytes())
    assert record["found"]["fingerprint"]["train inputs"] != digest
    record["found"]["fingerprint"]["train inputs"] = digest
    Path("run/settings.json").write_text(json.dumps(record | {"format_version": 2}))
    for _ in range(2):
        shell.run(line)
    assert len(fit_calls) == 1


def test_train_unsupported_data_raises(shell, colour_images):
    x, _ = colour_images
    for y in (x[:, 0, 0] > 60, x[..., 0] > 60):
        np.savez("data.npz", x=x, y=y)
        assert "train needs one class for each sample" in shell.get_error(TRAIN)
    np.savez("data.npz", x=np.where(x > 0, x, np.nan), y=np.arange(240) % 2)
    assert "must be finite" in shell.get_error(TRAIN)
