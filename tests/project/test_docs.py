"""The manual's examples run, its links resolve, and its reference is current."""

import re
import shlex

import keras
import numpy as np
import pytest
from helpers import ROOT

import keras_aradals as ka
from docs import make_reference
from keras_aradals import datasets
from keras_aradals.cli import main as cli

pytestmark = pytest.mark.once
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def create_example_namespace():
    x, y = datasets.load(datasets.DEMO).train.sample(900).arrays()
    x = np.pad(x, [(0, 0), (2, 2), (2, 2)])[..., None] / np.float32(255)

    def build_model():
        stack = [
            keras.layers.AveragePooling2D(4),
            keras.layers.Flatten(),
            keras.layers.Dense(10, "softmax"),
        ]
        model = keras.Sequential([keras.Input(x.shape[1:]), *stack])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    data = {
        "x": x[:600],
        "y": y[:600],
        "x_val": x[600:850],
        "y_val": y[600:850],
        "x_test": x[850:],
        "y_test": y[850:],
    }
    return data | {
        "keras": keras,
        "ka": ka,
        "build_model": build_model,
        "model": build_model(),
        "class_names": list("abcdefghij"),
    }


@pytest.mark.filterwarnings("ignore:.*smoothed no label")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_code_blocks(page, "python")], ids=lambda p: p.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = create_example_namespace()
    for block in list_code_blocks(page, "python"):
        exec(block.replace("epochs=30", "epochs=1"), names)
    assert np.isfinite(names["model"].predict(names["x_test"], verbose=0)).all()


def test_command_lines_parse():
    lines = [
        line
        for page in PAGES
        for block in list_code_blocks(page, "sh")
        for line in block.splitlines()
    ]
    commands = [
        shlex.split(line, comments=True) for line in lines if line.startswith("keras-aradals")
    ]
    assert commands and all(cli.parse_flags(command[1], command[2:]) for command in commands)


def test_links_point_to_existing_files_and_headings():
    for page in PAGES:
        for file, anchor in re.findall(
            r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name}: {file}#{anchor}"


def test_reference_is_current():
    stored = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert stored == make_reference.render_page(), "Run: python -m docs.make_reference"
