"""Storing the callback's state beside the weights of `BackupAndRestore`."""

from pathlib import Path
from typing import Self

import keras

from keras_aradals.keras_internals.fit_call import FitCall


class StateBackup:
    """A state file for each recent epoch, since the weights may be an epoch or two behind."""

    def __init__(self, callback: keras.callbacks.BackupAndRestore, steps: int | None) -> None:
        if "://" in str(callback.backup_dir):
            raise ValueError(
                "ARAdaLS stores its state in `backup_dir`, which must be on a file system. "
                f"Received: backup_dir={callback.backup_dir}. Use a local or mounted directory."
            )
        self._directory, frequency = Path(callback.backup_dir), callback.save_freq
        epoch_interval = 1 if frequency == "epoch" else 1 + frequency // (steps or 1)
        # With `double_checkpoint`, Keras may restore the backup before the last.
        self._file_count = 2 * epoch_interval + 1

    @classmethod
    def from_fit(cls, fit: FitCall) -> Self | None:
        callbacks = fit.find_callbacks(keras.callbacks.BackupAndRestore)
        return cls(callbacks[0], fit.steps) if callbacks else None

    def get_path(self, completed_epochs: int) -> Path:
        return self._directory / f"aradals-epoch-{completed_epochs}.npz"

    def remove_old_file(self, completed_epochs: int) -> None:
        self.get_path(completed_epochs - self._file_count).unlink(missing_ok=True)
