"""Atomic backups of a `fit()`, so that a crash or a full disk loses at most one epoch."""

import csv
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_aradals.utils.files import write_atomically


class AtomicBackup(keras.callbacks.BackupAndRestore):
    """Saves the weights and the optimiser after each epoch. It must be the last callback.

    The base class writes in place, and stores the epoch in a second file. Here the weights appear
    atomically, with the epoch in their name. `ARAdaLS` keeps its state in the same directory, as
    it does for the base class.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(str(directory), delete_checkpoint=False)
        self._directory = directory

    def on_train_begin(self, logs: Any = None) -> None:
        """Do nothing: `restore_weights` runs before `fit()`."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with write_atomically(self._directory / f"epoch-{epoch + 1}.weights.h5") as temporary_path:
            self.model.save_weights(temporary_path)
        (self._directory / f"epoch-{epoch}.weights.h5").unlink(missing_ok=True)

    def restore_weights(self, model: keras.Model) -> int:
        """Load the latest complete checkpoint, and return its number of finished epochs."""
        for epoch_count, path in sorted(self._find_checkpoints(), reverse=True):
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            try:
                model.load_weights(path)
            except OSError:
                continue
            return epoch_count
        return 0

    def _find_checkpoints(self) -> Iterator[tuple[int, Path]]:
        directory = self._directory
        for path in directory.glob("epoch-*.weights.h5"):
            yield int(path.name.split(".")[0].removeprefix("epoch-")), path
        # Runs of version 1 hold the files of the base class, which may be truncated.
        for suffix, name in (("", "latest.weights.h5"), (".bkp", "previous.weights.h5")):
            try:
                metadata = json.loads((directory / f"training_metadata.json{suffix}").read_text())
                if suffix:
                    shutil.copy(directory / f"latest.weights.h5{suffix}", directory / name)
            except (FileNotFoundError, ValueError):
                continue
            yield metadata["epoch"], directory / name


def read_history(path: Path, epoch_count: int) -> list[dict[str, str]]:
    """Return the rows of the first epochs. A crash may have left later or partial rows."""
    lines = path.read_text().splitlines() if path.exists() else []
    rows = {row["epoch"]: row for row in csv.DictReader(lines) if None not in row.values()}
    return [rows[str(epoch)] for epoch in range(epoch_count) if str(epoch) in rows]


class HistoryLogger(keras.callbacks.Callback):
    """Rewrites a CSV file of all epochs' logs atomically.

    Unlike `CSVLogger`, it replaces the rows of repeated epochs, and allows the keys to change.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        rows: list[dict[str, Any]] = read_history(self._path, epoch)
        rows.append({"epoch": epoch} | dict(sorted(logs.items())))
        with write_atomically(self._path) as path, path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            writer.writeheader()
            writer.writerows(rows)
