"""One resumable `fit()` of the command `train`."""

import math
import shutil
from pathlib import Path

import keras

from keras_aradals import architectures
from keras_aradals.callbacks import ARAdaLS
from keras_aradals.callbacks.validation_checks import MIN_VALIDATION_SAMPLES_PER_BIN
from keras_aradals.cli import recipes
from keras_aradals.cli.checkpoints import AtomicBackup, HistoryLogger, read_history
from keras_aradals.cli.matching import MatchedData
from keras_aradals.cli.run_directory import create_data_error
from keras_aradals.cli.saved_model import load_model
from keras_aradals.cli.train_settings import JOINT_METHOD, TrainSettings
from keras_aradals.data.images import UNIT_RANGE
from keras_aradals.datasets import Splits
from keras_aradals.ensemble import Ensemble
from keras_aradals.models.inputs import create_input, get_declared_inputs
from keras_aradals.models.logits import Logits
from keras_aradals.models.preprocessing import get_preprocessor
from keras_aradals.utils.files import write_atomically

_SAMPLE_SIZE = 512


def save_model(model: keras.Model, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        model.save(temporary_path)


class Trainer:
    """Trains models in a run's directory, and resumes from the files that are already there.

    Args:
        matched: The data, with a validation split.
        verify_loss: The run has no fingerprint, so its weights must reproduce their logged loss.
    """

    def __init__(
        self,
        settings: TrainSettings,
        matched: MatchedData,
        directory: Path,
        verify_loss: bool,
        verbose: int,
    ) -> None:
        self._settings, self._data, self._directory = settings, matched.data, directory
        self._verify_loss, self._verbose = verify_loss, verbose
        self._sample, _ = self._data.train.sample(_SAMPLE_SIZE).arrays()
        self._bounds = matched.model_range
        if self._sample.dtype.kind != "U" and 0 <= self._sample.min() <= self._sample.max() <= 1:
            self._bounds = self._bounds or UNIT_RANGE

    def train_model(self, suffix: str, seed: int) -> keras.Model:
        """Return a fully trained model. `suffix` ends the names of its files."""
        settings, directory, data = self._settings, self._directory, self._data
        model_path = directory / f"trained{suffix}.keras"
        history_path = directory / f"history{suffix}.csv"
        if model_path.exists():
            model = load_model(model_path)
            self._check_loss(model, data, history_path, settings.epochs)
            return model
        keras.utils.set_random_seed(seed)
        model = fitted_model = self._create_model()
        logits_model, bounds = Logits(model), self._bounds
        logits_model.check(self._sample)
        if get_preprocessor(model) is not None:
            # KerasHub's `fit()` takes no `PyDataset`. This model shares the weights.
            inputs = keras.tree.map_structure(create_input, get_declared_inputs(model))
            fitted_model, bounds = keras.Model(inputs, model(inputs)), None
            data = data.map_inputs(logits_model.preprocess_batch)
        validation = data.parts["validation"]
        batches = data.train.to_batches(settings.batch_size, seed)
        from_logits, is_binary = bool(logits_model.from_logits), logits_model.task.uses_sigmoid
        loss = recipes.create_loss(settings, from_logits, is_binary)
        step_count = settings.epochs * len(batches)
        recipes.compile_model(fitted_model, step_count, loss, settings.learning_rate)
        default_bins = min(10, max(1, len(validation) // MIN_VALIDATION_SAMPLES_PER_BIN))
        callbacks = recipes.create_callbacks(settings, settings.num_bins or default_bins, bounds)

        backup = AtomicBackup(directory / f"backup{suffix}")
        initial_epoch = backup.restore_weights(fitted_model)
        self._check_loss(fitted_model, data, history_path, initial_epoch)
        # Even with no epoch left, `fit()` lets the callbacks finish their work.
        fitted_model.fit(
            batches,
            validation_data=validation.to_batches(settings.batch_size),
            initial_epoch=initial_epoch,
            epochs=settings.epochs,
            shuffle=False,
            verbose=self._verbose,
            callbacks=[*callbacks, HistoryLogger(history_path), backup],
        )
        for callback in callbacks:
            if isinstance(callback, ARAdaLS):
                callback.save_state(directory / f"aradals{suffix}.npz")
        save_model(model, model_path)
        shutil.rmtree(backup.backup_dir, ignore_errors=True)
        return model

    def _check_loss(self, model: keras.Model, data: Splits, path: Path, epoch_count: int) -> None:
        rows = read_history(path, epoch_count + 1) if self._verify_loss and epoch_count else []
        # A crash may have left the weights of an epoch with the number of the previous one.
        logged = [float(row["val_loss"]) for row in rows if int(row["epoch"]) >= epoch_count - 1]
        if not logged:
            return
        batches = data.parts["validation"].to_batches(self._settings.batch_size)
        loss = model.evaluate(batches, verbose=0, return_dict=True)["loss"]
        if not any(math.isclose(loss, value, rel_tol=0.01, abs_tol=1e-3) for value in logged):
            difference = f"its validation loss was {logged[0]:.3f}, and is now {loss:.3f}"
            raise create_data_error(self._directory, difference)

    def _create_model(self) -> keras.Model:
        settings, num_classes = self._settings, len(self._data.class_names)
        if not settings.is_built_in:
            return load_model(settings.model)
        if self._sample.dtype.kind == "U":
            raise ValueError("The built-in models take numbers. For text, pass a .keras --model.")
        is_joint = JOINT_METHOD in settings.method
        members = [
            architectures.build(settings.model, self._sample, num_classes, settings.augment)
            for _ in range(settings.members if is_joint else 1)
        ]
        return Ensemble(members) if is_joint else members[0]
