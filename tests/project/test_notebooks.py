"""The notebooks run at a small size, on local data.

`python run.py notebooks` runs this on Colab's library versions, with ARADALS_WHEEL naming the wheel
that each notebook installs. Without that variable they import the checkout and install nothing.
"""

import os
import re
from importlib import metadata

import hub_models
import numpy as np
import pytest
from helpers import ROOT, write_tfds

from keras_aradals import datasets

pytestmark = [pytest.mark.once, pytest.mark.notebook]
WHEEL = os.environ.get("ARADALS_WHEEL")
FORM_VALUES = {"EPOCHS": 2, "RUNS": 2, "IMAGES": 600, "SHIFTED_IMAGES": 20}
FORM_VALUES |= {"PRESET": "preset", "SOURCE": WHEEL}
# Upgrading one of these in a Colab runtime breaks others, or needs a restart.
PREINSTALLED_PACKAGES = ("keras", "numpy", "protobuf", "tensorflow")


def write_cifar10(tfds, directory):
    x, y = datasets.load(datasets.DEMO).train.sample(2150).arrays()
    x = np.pad(x, [(0, 0), (2, 2), (2, 2)])[..., None].repeat(3, axis=3)
    splits = {"train": (x[:2050], y[:2050]), "test": (x[2050:], y[2050:])}
    write_tfds(tfds, directory, "cifar10", splits)


def write_preset(directory):
    classifier = hub_models.build_image_classifier()
    for part in (classifier.backbone, classifier.preprocessor):
        part.save_to_preset(str(directory))


def fill_form_fields(source):
    pattern = re.compile(r"^(\w+) = .*@param.*", re.MULTILINE)
    return pattern.sub(lambda match: f"{match[1]} = {FORM_VALUES[match[1]]!r}", source)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, request, tmp_path, monkeypatch):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        cell.source = fill_form_fields(cell.source)
    install_cell = notebook.cells[1]
    if WHEEL:
        # It runs first on its own, since `write_cifar10` needs what it installs.
        versions = list(map(metadata.version, PREINSTALLED_PACKAGES))
        exec(install_cell.source, {})
        assert list(map(metadata.version, PREINSTALLED_PACKAGES)) == versions
    else:
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    install_cell.source = re.sub(
        r"^(?!import |from ).*", "", install_cell.source, flags=re.MULTILINE
    )
    if path.stem == "cifar10_story":
        write_cifar10(request.getfixturevalue("tfds"), tmp_path / "tfds")
    if path.stem == "fine_tuning":
        write_preset(tmp_path / "preset")

    monkeypatch.delenv("MPLBACKEND")
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    num_plots = sum("image/png" in output.get("data", {}) for output in outputs)
    assert num_plots >= (1 if path.stem == "fine_tuning" else 2)
