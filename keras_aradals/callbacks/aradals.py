"""The public callback. Its hooks stand in the order in which `fit()` calls them."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_aradals.attacks.base import Attack
from keras_aradals.attacks.callable_attack import AttackFunction
from keras_aradals.attacks.fast import FastCarliniWagnerL2
from keras_aradals.attacks.ranking import RankingAttack
from keras_aradals.attacks.robustness import resolve_attack
from keras_aradals.augmentation.augmenter import validate_augmentation_types
from keras_aradals.callbacks import validation_checks
from keras_aradals.callbacks.backup import StateBackup
from keras_aradals.callbacks.logit_scaling import LogitScaling
from keras_aradals.callbacks.settings import Settings
from keras_aradals.callbacks.smoothed_output import OutputOptions
from keras_aradals.callbacks.state import CallbackState, read_ranks, read_state, write_state
from keras_aradals.callbacks.training_pass import TrainingPass
from keras_aradals.callbacks.validation_scores import BinStatistics
from keras_aradals.callbacks.validation_step import ValidationStep
from keras_aradals.keras_internals.fit_call import FitCall
from keras_aradals.losses import AdaptiveSmoothingCrossentropy, create_soft_label_variable
from keras_aradals.models.outputs import check_model
from keras_aradals.tasks.inference import get_task_class
from keras_aradals.utils.types import FilePath
from keras_aradals.utils.validation import validate_positive_float

# The published rule's ranks come from confirmed flips. Their order settles in two steps.
TWO_STEPS = FastCarliniWagnerL2(steps=2, tolerance=0.3)

type Logs = dict[str, Any] | None


class ARAdaLS(keras.callbacks.Callback):
    """Calibrates a classifier while it trains, by adversarial robustness based label smoothing.

    An attack ranks the training and validation samples into bins, and each validation updates
    every bin's soft label (AR-AdaLS, Qin et al., 2021). The model and the data need no change, but
    `fit()` must have validation data. Validation always uses hard labels.

    The callback adds `soft_label_min`, `soft_label_mean` and `val_confidence_gap` to the logs.
    Without `alpha`, it scales the logits of the last layer when `fit()` ends. Used again on the
    same model it continues, and on another model it starts afresh.

    Args:
        num_bins: The number of bins. With `AdaptiveSmoothingCrossentropy`, that of the loss.
        alpha: The step size of the published rule, `p -= alpha * (confidence - accuracy)`. Giving
            it turns off all that the default adds to that rule, except `distort`.
        attack: An attack object, or a function `(model_fn, x) -> x_adv`. The default is
            `FastCarliniWagnerL2` cut to its first gradient. In a run that is too short to afford
            that for a large model, the samples are ranked by their logit margins.
        reference_model: A trained model to attack once, instead of the model in training.
        blend: Whether to soften an image's label by adaptive mixup. It applies to single-label
            convolutional networks, unless `alpha` is given.
        distort: Whether to augment half of each batch at random, which trains the model for
            corrupted inputs. Do not use it where a defect such as blur or noise is the class.
        leave_out: Augmentation types not to use. Images have "tone", "warp", "filter", "blur",
            "noise", "stripes", "blend" and "patches", numbers "noise", "swap" and "gain", and
            tokens "drop".
        ranks_from: A file from `save_state` whose ranks to use, with no attack at all.
        output: The name or position of the output to smooth, if several have a cross-entropy.
        from_logits: Overrides what the compiled loss says about the model's outputs.
        task: "multiclass", "multilabel" or "segmentation", if it cannot be inferred.
        ignore_class: A label that a custom loss ignores. Keras's losses declare theirs.

    Attributes:
        soft_labels: A Keras variable of shape `(num_bins,)` with the weight of the true class in
            each bin, least robust first. Each epoch reads it at its first batch.
    """

    def __init__(
        self,
        num_bins: int = 10,
        alpha: float | None = None,
        attack: Attack | AttackFunction | None = None,
        reference_model: keras.Model | None = None,
        *,
        blend: bool = True,
        distort: bool = False,
        leave_out: Sequence[str] = (),
        ranks_from: FilePath | None = None,
        output: str | int | None = None,
        from_logits: bool | None = None,
        task: str | None = None,
        ignore_class: int | None = None,
    ) -> None:
        super().__init__()
        self.soft_labels = create_soft_label_variable(num_bins)
        if alpha is not None:
            alpha = validate_positive_float("alpha", alpha, allow_zero=True)
        if reference_model is not None:
            check_model(reference_model, "reference_model")
        if ranks_from is not None and (attack is not None or reference_model is not None):
            raise ValueError(
                "`ranks_from` replaces the attack. Leave out `attack` and `reference_model`."
            )
        leave_out = validate_augmentation_types("leave_out", leave_out)
        if leave_out and not distort:
            raise ValueError("`leave_out` names augmentation types. Add `distort=True`.")
        get_task_class(task)
        if attack is None:
            attack = RankingAttack() if alpha is None else TWO_STEPS
        attack = resolve_attack(attack) if ranks_from is None else None
        self.alpha, self._ranks_from = alpha, ranks_from
        output_options = OutputOptions(output, from_logits, task, ignore_class)
        uses_mixup = blend and alpha is None
        self._settings = Settings(
            num_bins, alpha, attack, reference_model, output_options, uses_mixup, distort, leave_out
        )
        self._state = self._create_state()
        self._trained_model: keras.Model | None = None
        self._scaling: LogitScaling | None = None
        # These exist during `fit()` only.
        self._fit: Any = None
        self._training: Any = None
        self._validation: Any = None

    def __getstate__(self) -> dict[str, Any]:
        # An error can leave the objects of a `fit()` behind, which cannot be pickled or copied.
        return vars(self) | dict.fromkeys(["_fit", "_training", "_validation", "_scaling"])

    @property
    def num_bins(self) -> int:
        return self.soft_labels.shape[0]

    @property
    def history(self) -> dict[str, list[Any]]:
        """One entry for each epoch under each key.

        `epoch` counts from 0, and `soft_labels` holds the values after that epoch's update.
        `confidence`, `accuracy` and `count` describe each validation bin: the first two are NaN
        in an epoch without validation, and those of all samples for a bin that has none yet.
        """
        return self._state.history

    def save_state(self, path: FilePath) -> None:
        """Write the soft labels, ranks, teacher and history to one `.npz` file, atomically."""
        write_state(path, self._state, self.soft_labels.numpy())

    def load_state(self, path: FilePath) -> None:
        """Continue from a file of `save_state`. `fit()` refuses it if the data is not the same."""
        self._state, soft_labels = read_state(path, self.num_bins)
        self.soft_labels.assign(soft_labels)
        self._trained_model = self._scaling = None

    def _create_state(self) -> CallbackState:
        if self._ranks_from is not None:
            return read_ranks(self._ranks_from, self.num_bins)
        return CallbackState(ranking_epoch=int(self._settings.reference_model is not None))

    def on_train_begin(self, logs: Logs = None) -> None:
        model, fit = self.model, FitCall(self)
        if len(fit.find_callbacks(ARAdaLS)) > 1:
            raise ValueError("`fit()` takes one ARAdaLS or AdaLS callback. Remove the others.")
        loss = _find_adaptive_loss(model)
        validation_checks.check_fit_arguments(fit, type(self).__name__)
        self._backup = StateBackup.from_fit(fit)
        if self._trained_model not in (None, model):
            self.soft_labels = create_soft_label_variable(self.num_bins)
            self._state, self._scaling = self._create_state(), None
        if loss is not None:
            self._adopt_soft_labels(loss)
        self._fit, self._trained_model, self._training, self._validation = fit, model, None, None
        # The other callbacks then see this one's logs and state.
        fit.callbacks = [self, *(callback for callback in fit.callbacks if callback is not self)]
        # Repeated calls of `fit(epochs=n)` count as one long run.
        self._epoch_offset = 0 if fit.initial_epoch else len(self.history["epoch"])

    def _adopt_soft_labels(self, loss: AdaptiveSmoothingCrossentropy) -> None:
        if self.history["epoch"] or self._state.path:
            if loss.num_bins != self.num_bins:
                raise ValueError(
                    f"The callback's state has {self.num_bins} bins, and the loss has "
                    f"{loss.num_bins}. Give both the same `num_bins`, or use a new callback."
                )
            loss.soft_labels.assign(self.soft_labels)
        self.soft_labels = loss.soft_labels

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._training is None:
            # Only now has `BackupAndRestore` chosen the first epoch.
            if not self._restore_backup(epoch) and epoch != self._fit.initial_epoch:
                warnings.warn(
                    f"Training resumes from a backup, but ARAdaLS's state after epoch {epoch} is "
                    "missing from `backup_dir`. ARAdaLS starts again from hard labels.",
                    stacklevel=2,
                )
            total_epochs = self._epoch_offset + self._fit.epochs
            settings = self._settings._replace(num_bins=self.num_bins, total_epochs=total_epochs)
            self._training = TrainingPass(
                self.model, self._fit, self._state, settings, self.soft_labels, self._scaling
            )
            self._validation = ValidationStep(self._training)
        self._completed_epochs = self._epoch_offset + epoch + 1

    def _restore_backup(self, epoch: int) -> bool:
        if self._backup is None or not self._backup.get_path(epoch).exists():
            return False
        self.load_state(self._backup.get_path(epoch))
        self._trained_model = self.model
        if not self._fit.initial_epoch:
            self._epoch_offset = len(self.history["epoch"]) - epoch
        return True

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._training.install_hook()

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._training is not None:
            with self._fit.restore_best_weights_on_error():
                self._training.finish_pass()
            self._training.schedule_ranking(self._completed_epochs)

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._validation is not None:
            self._validation.install_hook()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        assert logs is not None
        with self._fit.restore_best_weights_on_error():
            self._training.finish_pass()
            statistics = BinStatistics.create_empty(self.num_bins)
            if (result := self._validation.finish_pass()) is not None:
                predictions, _ = result
                gaps = predictions["confidence"] - predictions["correct"]
                logs["val_confidence_gap"] = float(np.average(gaps, weights=predictions["weight"]))
                statistics = self._training.update_soft_labels(*result, self._completed_epochs)
            soft_labels = self.soft_labels.numpy()
            entry = {"epoch": epoch, "soft_labels": soft_labels, **statistics._asdict()}
            for name, values in self.history.items():
                values.append(entry[name])
            logs["soft_label_min"] = float(soft_labels.min())
            logs["soft_label_mean"] = float(soft_labels.mean())
            if self._backup is not None:
                self.save_state(self._backup.get_path(epoch + 1))
                self._backup.remove_old_file(epoch + 1)

    def on_train_end(self, logs: Logs = None) -> None:
        if self._training is not None:
            self._scaling = self._training.scaling
            if cause := self._training.explain_hard_labels():
                warnings.warn(f"{type(self).__name__} smoothed no label: {cause}.", stacklevel=2)
        elif self._restore_backup(self._fit.epochs) and self._state.scaled_output:
            # A backup of the last epoch leaves only the final logit scaling to do.
            self._scaling = LogitScaling(self.model, None, *self._state.scaled_output)
            self._scaling.record_scale(self._state.updater.logit_scale)
            self._scaling.on_train_end()
        self._state.path = self._fit = self._training = self._validation = None


def _find_adaptive_loss(model: keras.Model) -> AdaptiveSmoothingCrossentropy | None:
    losses = keras.tree.flatten(model.loss)
    adaptive = {id(v): v for v in losses if isinstance(v, AdaptiveSmoothingCrossentropy)}
    if len(adaptive) > 1:
        raise ValueError(
            "Only one output can be compiled with `AdaptiveSmoothingCrossentropy`. "
            "Give the others one of Keras's losses."
        )
    return next(iter(adaptive.values()), None)
