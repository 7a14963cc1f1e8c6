import sys
import types
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import run_python
from PIL import Image

from keras_aradals import architectures
from keras_aradals.augmentation.augmenter import AUGMENTATION_TYPES
from keras_aradals.cli import commands, main, recipes, train_settings
from keras_aradals.data.images import RESIZE_MODES

pytestmark = pytest.mark.once
TRAIN = "train --data=data.npz --output=run"


def test_demo_augmented_model_beats_plain_model(shell):
    lines = shell.run("demo --epochs=10 --output=demo.png --verbose=0").splitlines()
    rows = {line[:22].strip(): line[22:].replace("%", "").split() for line in lines if "%" in line}
    plain, distorted = (list(map(float, rows[name])) for name in ("Plain", "ARAdaLS(distort=True)"))
    assert len(rows) == 5 and min(plain[0], distorted[0]) > 75
    assert distorted[2] < plain[2] and distorted[3] > plain[3] and distorted[4] < plain[4]
    assert Image.open("demo.png").width > 500


@pytest.mark.parametrize(
    ("name", "millions"), [("small_cnn", 0.62), ("resnet29v2", 0.31), ("wrn28_10", 36.5)]
)
def test_build_architecture_has_expected_size(name, millions):
    with keras.StatelessScope(initialize_variables=False):
        model = architectures.build(name, np.random.random((4, 32, 32, 3)), 10, "flip_shift")
    assert model.output_shape == (None, 10)
    assert model.count_params() / 1e6 == pytest.approx(millions, rel=0.03)


@pytest.mark.parametrize("shape", [(9, 3), (9, 4, 4, 3)])
def test_build_any_input_standardises_each_channel(shape):
    x = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    x[..., 2] = 7
    result = np.reshape(
        architectures.build("dense", x, 2).layers[1](x + np.float32([0, 0, 1])), (-1, 3)
    )
    np.testing.assert_allclose([result.mean(0), result.std(0)], [[0, 0, 1], [1, 1, 0]], atol=1e-5)


def test_help_lists_every_choice():
    for text, expected in (
        (commands.TRAINING_METHODS, (*recipes.TRAINING_METHODS, train_settings.JOINT_METHOD)),
        (commands.POST_HOC_METHODS, train_settings.POST_HOC_METHODS),
        (commands.ARCHITECTURES, architectures.ARCHITECTURES),
        (commands.AUGMENTATION_TYPES, AUGMENTATION_TYPES),
        (commands.RESIZE_MODES, RESIZE_MODES),
    ):
        assert set(text.split(", ")) == set(expected)


def test_help_does_not_import_keras():
    result = run_python("-X", "importtime", "-m", "keras_aradals", "train", "--help")
    assert "--learning_rate" in result.stdout and " keras.src" not in result.stderr


def test_flag_file_with_bom_and_comments_parses(shell):
    text = (
        "\ufeff# Mine\r\n--data=my - data.npz\r\n\r\n  # Few\r\n --epochs=3 \r\n--flagfile=more\r\n"
    )
    Path("flags").write_bytes(text.encode())
    Path("more").write_text("--output=runs/lr=0.1\n--seed=1")
    result = main.parse_flags("train", ["--flagfile", "flags", "--seed=2"])
    expected = {"data": "my - data.npz", "epochs": 3, "output": "runs/lr=0.1", "seed": 2}
    assert expected.items() <= result.items()


@pytest.mark.parametrize(
    "line",
    [
        "--output runs/lr=0.1",
        "--output=run --epochs=3",
        "--output = run",
        "--output= run",
        '--output="my run"',
        "--output=run # the first",
        "--output=run \\",
        "--output=$HOME/run",
        "output=run",
    ],
)
def test_flag_file_with_shell_syntax_raises(shell, line):
    Path("flags").write_text(f"--data=data.npz\n{line}\n")
    assert f"`{line}`" in shell.get_error("train --flagfile=flags")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Unknown command"),
        ("train --output=run", "needs --data"),
        ("train --data=data.npz --output --epochs=3", "--output has no value"),
        (f"{TRAIN} --epoch=2", "Did you mean: epochs"),
        (f"{TRAIN} --method=aradls", "Did you mean aradals"),
        (f"{TRAIN} --model=smallcnn", "Did you mean small_cnn"),
        (f"{TRAIN} --data=dta.npz", "Did you mean data.npz"),
        (f"{TRAIN} --data=\x1b[2J.npz", r"\x1b[2J.npz"),
        (f"{TRAIN} --output=.", "holds other files"),
        (f"{TRAIN} --flagfile=none.txt", "none.txt"),
        ("demo --output=picture.txt", "must end in .png"),
        ("audit --model=none.keras --data=data.npz", "does not exist"),
        ("audit --model=data.npz --data=data.npz", "not a complete .keras file"),
        ("audit --model=m.keras --data=data.npz --output=report.pdf", ".html or .json"),
    ],
)
def test_main_invalid_arguments_print_one_line(shell, colour_images, line, message):
    assert message in shell.get_error(line)


def test_main_returns_status_of_command(monkeypatch):
    monkeypatch.setitem(commands.COMMANDS, "new", commands.Command("A new one.", {}))
    module = types.SimpleNamespace(run_command=lambda flags: 3, __spec__=None)
    monkeypatch.setitem(sys.modules, "keras_aradals.cli.new", module)
    assert main.main(["new"]) == 3
