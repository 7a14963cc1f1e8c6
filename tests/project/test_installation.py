"""run.py and the lock files. `.ci/run` tests the installations themselves."""

import configparser
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.once


def parse_requirements(text):
    lines = (line.strip() for line in text.splitlines())
    return [Requirement(line) for line in lines if line and not line.startswith("#")]


@pytest.fixture
def runner(monkeypatch):
    """run.py as a module, with a uv that downloads no interpreter."""
    spec = importlib.util.spec_from_file_location("run", ROOT / "run.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    uv = shutil.which("uv", path=Path(sys.executable).parent) or pytest.skip("needs uv")
    monkeypatch.setattr(module, "get_uv", lambda: uv)
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    return module


@pytest.mark.parametrize("name", ["lock.txt", "colab.txt"])
def test_lock_file_pins_versions_without_addresses(name):
    text = (ROOT / "requirements" / name).read_text(encoding="utf-8")
    assert "://" not in text
    assert all(str(pin.specifier).startswith("==") for pin in parse_requirements(text))


@pytest.mark.parametrize("version", ["3.13", "3.14"])
def test_lock_file_satisfies_setup_cfg(version):
    environment = {"python_version": version, "python_full_version": f"{version}.1"}

    def select_requirements(text):
        return {
            canonicalize_name(requirement.name): requirement.specifier
            for requirement in parse_requirements(text)
            if requirement.marker is None or requirement.marker.evaluate(environment)
        }

    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    declared = config["options"]["install_requires"] + config["options.extras_require"]["test"]
    pins = select_requirements((ROOT / "requirements" / "lock.txt").read_text(encoding="utf-8"))
    for name, specifier in select_requirements(declared).items():
        assert name in pins and str(pins[name])[2:] in specifier, f"{name}: run requirements/update"


def test_create_venv_without_usable_python_prints_one_line(runner, tmp_path, capfd):
    with pytest.raises(SystemExit, match=r"^Install Python 3\.99 .*\.$"):
        runner.create_venv(tmp_path / "venv", ["3.99"])
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_create_venv_finds_unselected_pyenv_version(runner, tmp_path, monkeypatch):
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    python = tmp_path / "pyenv" / "versions" / f"{version}.0" / "bin" / f"python{version}"
    python.parent.mkdir(parents=True)
    python.symlink_to(Path(sys.executable).resolve())
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "pyenv"))
    monkeypatch.setenv("PATH", "")
    runner.create_venv(tmp_path / "venv", ["3.99", version])
    assert (tmp_path / "venv" / "lib" / f"python{version}").is_dir()
