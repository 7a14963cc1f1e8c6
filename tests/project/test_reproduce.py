"""The study's tables against NumPy references, its tuning, and its resumption."""

import json
import shutil

import keras
import numpy as np
import pytest
from helpers import compute_ece
from scipy import special

from benchmarks.reproduce.__main__ import main
from benchmarks.reproduce.methods import ABLATIONS
from benchmarks.reproduce.presets import PRESETS
from benchmarks.reproduce.study import Study

pytestmark = pytest.mark.once


def test_study_tiny_data_fills_tables_and_resumes(tmp_path):
    random = np.random.default_rng(0)
    x, y = random.integers(0, 256, (96, 4, 4, 3), np.uint8), np.arange(96) % 3
    np.savez(tmp_path / "data.npz", x_train=x[:64], y_train=y[:64], x_test=x[64:], y_test=y[64:])
    np.save(tmp_path / "fog.npy", np.concatenate([x[64:] // level for level in range(1, 6)]))
    np.save(tmp_path / "labels.npy", np.tile(y[64:], 5))
    page, models, results = tmp_path / "page.md", tmp_path / "models", tmp_path / "results.json"
    page.write_text("Before\n<!-- methods -->\nold\n<!-- end -->\nAfter\n")
    change = {"architecture": "dense", "augment": "none", "epochs": 1, "validation_samples": 32}
    change |= {"seeds": 2, "corrupted_types": ["fog"], "severities": [2]}
    command = ["images", "--methods=plain", f"--change={json.dumps(change)}", f"--pages={page}"]
    command += [f"--data=cifar10={tmp_path / 'data.npz'}", f"--corrupted={tmp_path}"]
    command += [f"--results={results}", f"--models={models}"]
    main(command)

    paths = sorted(models.rglob("*.keras"))
    runs = [special.softmax(keras.saving.load_model(p)(x[64:] // 2), axis=1) for p in paths]
    errors, text = [100 * compute_ece(run, y[64:]) for run in runs], page.read_text()
    rows = {line.split(" | ")[0]: line.split(" | ") for line in text.splitlines()}
    assert rows["| Plain"][-2] == f"{np.mean(errors):.1f} ± {np.std(errors, ddof=1):.1f}"
    assert rows["| Ensemble: Plain"][-2] == f"{100 * compute_ece(np.mean(runs, 0), y[64:]):.1f}"
    ensemble = json.loads(results.read_text())["cifar10/plain/scores/2"]["ensemble"]["raw"]
    variance = np.var(runs, axis=0, ddof=1).sum(axis=1).mean()
    assert ensemble["corrupted_variance"] == [pytest.approx(variance, abs=1e-4)]

    # Finished results need no models.
    shutil.rmtree(models)
    main(command)
    assert page.read_text() == text and not list(models.rglob("*.keras"))
    with pytest.raises(ValueError, match="other settings"):
        main([*command, "--change={}"])


def test_tuning_stored_scores_picks_least_validation_nll(tmp_path):
    path, nlls = tmp_path / "results.json", {1.0: 0.8, 2.0: 0.7, 4.0: 0.9}
    stored = {f"cifar10/mixup/validation/{a}": {"scaled": {"nll": v}} for a, v in nlls.items()}
    path.write_text(json.dumps(stored))
    study = Study(PRESETS["images"].studies[0], "", None, path, tmp_path)
    assert study.tune_setting("mixup") == 2
    study.grids = {"mixup": [1.0, 4.0]}
    assert study.tune_setting("mixup") == 1


@pytest.mark.parametrize("name", ABLATIONS)
def test_ablation_patch_target_exists(name, monkeypatch):
    for attribute, replacement in ABLATIONS[name].patches.items():
        monkeypatch.setattr(attribute, replacement, raising=True)
