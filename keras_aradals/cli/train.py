"""`keras-aradals train`."""

import warnings
from pathlib import Path
from typing import Any

import keras

from keras_aradals.calibration.calibrate import calibrate
from keras_aradals.cli import run_directory
from keras_aradals.cli.commands import Flags
from keras_aradals.cli.saved_model import SavedModel
from keras_aradals.cli.train_settings import JOINT_METHOD, POST_HOC_METHODS, TrainSettings
from keras_aradals.cli.training import Trainer, save_model
from keras_aradals.cli.training_data import DEFAULT_RESIZE_MODE, prepare_data
from keras_aradals.datasets import Splits
from keras_aradals.ensemble import Ensemble
from keras_aradals.evaluation.audit import audit
from keras_aradals.utils.text import print_message


def run_command(flags: Flags) -> None:
    settings, directory = TrainSettings(flags), Path(flags.output).expanduser()
    run = run_directory.find_resumable_run(directory, vars(settings))
    if run is not None:
        settings.test_fraction = run.flags["test_fraction"]
    saved = None if settings.is_built_in else SavedModel(flags, DEFAULT_RESIZE_MODE)
    matched, record = prepare_data(settings, saved, directory, run, flags.verbose)
    print_message(flags.verbose, matched)
    # A run of version 1 gets its fingerprint only after its weights have confirmed the data.
    data, verify_loss = matched.data, run is not None and run.data is None
    if not verify_loss:
        run_directory.write_record(directory, vars(settings), record, data.class_names)
    trainer = Trainer(settings, matched, directory, verify_loss, flags.verbose)
    model = _train_members(trainer, settings)
    if verify_loss:
        run_directory.write_record(directory, vars(settings), record, data.class_names)

    for method in (name for name in settings.method if name in POST_HOC_METHODS):
        batches = data.parts["validation"].to_batches(settings.batch_size)
        model = calibrate(model, batches, method=method, verbose=flags.verbose)
    save_model(model, directory / "model.keras")
    _write_report(model, data, directory, flags)
    print_message(flags.verbose, f"\nWrote model.keras, the history and report.html to {directory}")


def _train_members(trainer: Trainer, settings: TrainSettings) -> keras.Model:
    if settings.members == 1 or JOINT_METHOD in settings.method:
        return trainer.train_model("", settings.seed)
    indices = range(settings.members)
    return Ensemble([trainer.train_model(f"-{i + 1}", settings.seed + i) for i in indices])


def _write_report(model: keras.Model, data: Splits, directory: Path, flags: Flags) -> None:
    if data.test is None:
        warnings.warn(
            "The run has no test split, so the report uses the validation samples, which fitted "
            "the calibration. Audit new data for unbiased metrics.",
            stacklevel=1,
        )
    # The attack's gradients fit in memory at the batch size of training.
    batches = data.evaluation_split.to_batches(flags.batch_size)
    attack: Any = None if flags.attack else False
    report = audit(
        model, batches, class_names=data.class_names, attack=attack, verbose=flags.verbose
    )
    report.to_html(directory / "report.html")
    report.to_json(directory / "report.json")
    print_message(flags.verbose, report)
