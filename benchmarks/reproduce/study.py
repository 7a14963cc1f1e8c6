"""Tuning, training and scoring. Finished work is read from disk, so a study can be resumed."""

import dataclasses
import fcntl
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_aradals as ka
from benchmarks import common
from benchmarks.reproduce import scores, training
from benchmarks.reproduce.data import StudyData, load_data
from benchmarks.reproduce.methods import METHODS
from benchmarks.reproduce.presets import StudyConfig
from benchmarks.results import get_or_compute_result, read_results
from keras_aradals.utils.files import write_atomically
from keras_aradals.utils.types import Array


def _create_once(path: Path, write: Callable[[Path], object]) -> Path:
    """Create the file at `path` unless it exists. Other processes that need it wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with write_atomically(path) as temporary_path:
                write(temporary_path)
    return path


@dataclasses.dataclass
class Study:
    """One data set. A missing model is trained only if a missing result needs it."""

    config: StudyConfig
    source: str
    corrupted_source: str | None
    results_path: Path
    model_directory: Path
    max_seeds: int | None = None
    grids: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def check_settings(self) -> None:
        """Refuse results or models that other settings produced."""
        settings = json.loads(json.dumps(dataclasses.asdict(self.config)))
        for path in (self.results_path, self.model_directory / "settings.json"):
            stored = get_or_compute_result(path, f"{self.config.name}/settings", lambda: settings)
            if stored != settings:
                raise ValueError(f"{path} is from other settings. Delete it, or choose another.")

    @functools.cached_property
    def _data(self) -> StudyData:
        return load_data(self.config, self.source, self.corrupted_source)

    def _get_scores_key(self, name: str) -> str:
        return f"{self.config.name}/{name}/scores/{len(self.list_seeds(name))}"

    def is_scored(self, name: str) -> bool:
        return self._get_scores_key(name) in read_results(self.results_path)

    def list_seeds(self, name: str) -> range:
        return range(1 if METHODS[name].is_costly else self.config.seeds)[: self.max_seeds]

    def score_setting(self, name: str, setting: Any) -> float:
        """Return the first seed's validation NLL after a temperature, or its ECE without."""
        result = get_or_compute_result(
            self.results_path,
            f"{self.config.name}/{name}/validation/{setting}",
            lambda: scores.score_validation(self._load_model(name, setting, 0), self._data),
        )
        return result["scaled"]["nll"] if METHODS[name].uses_temperature else result["raw"]["ece"]

    def get_grid(self, name: str) -> Sequence[Any]:
        return self.grids.get(name, METHODS[name].grid)

    def tune_setting(self, name: str) -> Any:
        name = METHODS[name].tuned_as or name
        return min(self.get_grid(name), key=lambda s: self.score_setting(name, s), default=None)

    def train_run(self, name: str, seed: int) -> None:
        if not (METHODS[name].post_hoc or METHODS[name].stops_early):
            self._get_model_path(name, self.tune_setting(name), seed)

    def score_method(self, name: str) -> None:
        def compute_scores() -> scores.Scores:
            setting = self.tune_setting(name)
            models = [self._load_model(name, setting, seed) for seed in self.list_seeds(name)]
            result = scores.score_runs(models, self._data, self._get_levels())
            return result | {"setting": setting, "machine": common.describe_machine()}

        get_or_compute_result(self.results_path, self._get_scores_key(name), compute_scores)

    def _get_levels(self) -> Array:
        """Return each test row's robustness level under the first plain model."""

        def write_levels(path: Path) -> None:
            model, batches = self._load_model("plain", None, 0), self._data.test.to_batches()
            attack = ka.attacks.FastCarliniWagnerL2(steps=2, tolerance=0.3)
            distances = ka.adversarial_robustness(model, batches, attack, verbose=0)
            np.save(path, ka.robustness_bins(distances, scores.LEVEL_COUNT))

        return np.load(_create_once(self.model_directory / "levels.npy", write_levels))

    def _get_model_path(self, name: str, setting: Any, seed: int) -> Path:
        directory = self.model_directory / f"{name}-{setting}-{seed}"

        def write_model(path: Path) -> None:
            print(f"Training {directory.name} on {self.config.name}", flush=True)
            method = METHODS[name]
            model = training.train_model(self.config, self._data, method, setting, seed, directory)
            model.save(path)

        return _create_once(directory / "model.keras", write_model)

    def _load_model(self, name: str, setting: Any, seed: int) -> keras.Model:
        method = METHODS[name]
        is_derived = method.post_hoc or method.stops_early
        path = self._get_model_path(*(("plain", None) if is_derived else (name, setting)), seed)
        model = keras.saving.load_model(path, compile=method.stops_early)
        if method.stops_early:
            model.load_weights(training.get_best_weights_path(path.parent, setting))
        if method.post_hoc:
            batches = self._data.validation.to_batches(scores.BATCH_SIZE)
            return ka.calibrate(model, batches, method=method.post_hoc, verbose=0)
        return model
