"""The host code of the training epochs, around their compiled step."""

import dataclasses
from typing import override

import keras
import numpy as np

from keras_aradals.attacks.attacked_model import take_probe_rows
from keras_aradals.backend import native
from keras_aradals.callbacks import validation_checks
from keras_aradals.callbacks.batch_format import BatchFormat
from keras_aradals.callbacks.logit_scaling import LogitScaling
from keras_aradals.callbacks.mixup import AdaptiveMixup
from keras_aradals.callbacks.ranker import Ranker
from keras_aradals.callbacks.ranking_schedule import estimate_ranking_cost, list_ranking_epochs
from keras_aradals.callbacks.settings import Settings
from keras_aradals.callbacks.smoothed_output import SmoothedOutput, find_smoothed_output
from keras_aradals.callbacks.soft_label_updater import SoftLabelUpdater
from keras_aradals.callbacks.soft_labels import TEACHER_WIDTH, update_teacher
from keras_aradals.callbacks.state import CallbackState
from keras_aradals.callbacks.training_step import TrainingOptions, TrainingStep
from keras_aradals.callbacks.transforms import BatchTransform, DataAugmentation
from keras_aradals.callbacks.validation_scores import BinStatistics
from keras_aradals.data.batches import Batch, count_rows
from keras_aradals.data.tags import validate_bins
from keras_aradals.keras_internals.fit_call import FitCall
from keras_aradals.math.binning import compute_bin_means
from keras_aradals.math.label_shift import compute_class_totals
from keras_aradals.math.update_rule import Smoothing
from keras_aradals.utils.types import Array

# The initial capacity of the device's sample table if the data's length is unknown.
_DEFAULT_CAPACITY = 2**16


def _choose_smoothing(
    output: SmoothedOutput, transforms: list[BatchTransform], alpha: float | None
) -> Smoothing | None:
    if any(isinstance(transform, AdaptiveMixup) for transform in transforms):
        return Smoothing.MIXUP
    if alpha is not None or transforms or output.loss_soft_labels is not None:
        return Smoothing.UNIFORM
    if output.task.is_single_label:
        return Smoothing.TEACHER
    # No teacher fits in memory. A weighted or focal loss has a bias that smoothing does not remove.
    return Smoothing.UNIFORM if output.is_crossentropy else None


class TrainingPass(TrainingStep):
    """Keeps the soft labels, the device's constants and the training samples' table up to date.

    Args:
        scaling: That of an earlier `fit()`. It is undone once the first batch has been validated.

    Attributes:
        scaling: The latest final logit scaling, if any.
    """

    ranker: Ranker

    def __init__(
        self,
        model: keras.Model,
        fit: FitCall,
        state: CallbackState,
        settings: Settings,
        soft_labels: keras.Variable,
        scaling: LogitScaling | None,
    ) -> None:
        super().__init__(model, fit)
        self.state, self.settings, self.scaling = state, settings, scaling
        self._soft_labels, self._has_smoothed = soft_labels, False

    @override
    def prepare_step(self, batch: Batch) -> None:
        model, fit, state, settings = self.model, self.fit, self.state, self.settings
        output, num_bins = find_smoothed_output(model, batch, settings.output), settings.num_bins
        if state.path and state.num_classes not in (0, output.task.num_classes):
            raise state.create_other_data_error()
        batch_format = BatchFormat.from_batch(batch, output, num_bins, fit.has_class_weight)
        if fit.validation_size is not None:
            prediction_count = fit.validation_size * output.predictions_per_sample
            validation_checks.check_validation_size(prediction_count, num_bins)
        # A baseline such as `MixUp` replaces adaptive mixup.
        transforms = fit.find_callbacks(BatchTransform) or [AdaptiveMixup()] * settings.uses_mixup
        transforms = [t for t in transforms if t.prepare(model, batch_format, batch)]
        augmentation = None
        if settings.distort:
            augmentation = DataAugmentation(model, batch_format, batch, settings.leave_out)
        smoothing = _choose_smoothing(output, transforms, settings.alpha)
        # Uniform smoothing would give a rare label as much probability as a frequent one.
        is_default = settings.alpha is None
        uses_priors = is_default and smoothing is not None and output.task.has_independent_labels
        self.ranker = Ranker(model, fit, state, "training", batch_format, settings)
        options = num_bins, smoothing, transforms, augmentation, uses_priors
        self.configure_step(batch_format, TrainingOptions(*options, self.ranker.skips_attack))
        row_count = native.all_gather(np.array([count_rows(batch.x)], np.int32), model).sum()
        # A migration copies a table to the device in each call, so it starts with a small one.
        if not self.ranker.is_migrating:
            self._capacity = int(row_count) * fit.steps if fit.steps else _DEFAULT_CAPACITY
        state.num_classes = output.task.num_classes
        if self.scaling is not None:
            self.scaling.restore_weights()
        self.scaling = None
        # With the adaptive loss, the user has asked for the soft labels alone.
        if is_default and output.loss_soft_labels is None:
            state.scaled_output = output.compiled.output_index, output.from_logits
            probe_x = take_probe_rows(batch.x)
            self.scaling = LogitScaling(model, probe_x, *state.scaled_output)
            self.scaling.attach_to_fit(fit)

    @property
    def smoothing(self) -> Smoothing | None:
        """How labels are softened now. A teacher needs samples that can be recognised."""
        has_samples = self.state.tables["training"].is_trackable and not self.loses_samples
        return None if self.options.uses_teacher and not has_samples else self.options.smoothing

    @property
    def _uses_margins(self) -> bool:
        return self.can_use_margins and (self.ranker.uses_margins or self.loses_samples)

    @override
    def prepare_pass(self) -> None:
        state, soft_labels = self.state, self._soft_labels.numpy()
        self._has_smoothed |= bool((soft_labels < 1).any())
        edges = state.margin_edges if self._uses_margins else None
        self.set_constants(
            len(state.history["epoch"]), soft_labels, self.ranker.lookup_table, edges
        )
        if self.options.uses_label_priors:
            frequencies = np.resize(state.label_frequencies, self.format.output.task.num_labels)
            priors = np.stack([1 - frequencies, frequencies], axis=1, dtype=np.float32)
            self.runner.set_constants(label_priors=priors)

    def finish_pass(self) -> None:
        """Update the state from the records of the epoch, if they have not been read yet."""
        records, state, num_bins = self.collect_records(), self.state, self.settings.num_bins
        if records is None:
            return
        if self.format.has_bins:
            validate_bins(records["bin"], num_bins)
        indices = self.ranker.finish_pass(records)
        labels, weights = records["label"].ravel(), records["weight"].ravel()
        state.class_totals = compute_class_totals(labels, weights, state.num_classes)
        if self._uses_margins:
            margins = records["margin"][(records["weight"] > 0) & np.isfinite(records["margin"])]
            levels = np.arange(1, num_bins) / num_bins
            edges = np.quantile(margins, levels) if len(margins) else margins
            state.margin_edges = edges.astype(np.float32)
        if self.options.uses_label_priors:
            num_labels = self.format.output.task.num_labels
            means = compute_bin_means(labels, records["label_index"].ravel(), num_labels, weights)
            state.label_frequencies = np.nan_to_num(means)
        if self.smoothing is Smoothing.TEACHER:
            table = state.tables["training"]
            # The last row takes the samples that are `MISSING`.
            summaries = np.zeros((len(table.keys) + 1, TEACHER_WIDTH), np.float32)
            summaries[indices] = records["summary"]
            teacher = np.zeros_like(summaries[:-1]) if table.teacher is None else table.teacher
            teacher = update_teacher(teacher, summaries[:-1])
            state.tables["training"] = dataclasses.replace(table, teacher=teacher)

    def schedule_ranking(self, completed_epochs: int) -> None:
        """Make a ranking due if the schedule has one. It starts with the next validation."""
        settings = self.settings
        if settings.reference_model is None and self.ranker.uses_ranking:
            cost = estimate_ranking_cost(self.model) if settings.has_budget else 0.0
            schedule = list_ranking_epochs(settings.total_epochs, cost)
            if any(self.state.ranking_epoch < epoch <= completed_epochs for epoch in schedule):
                self.state.ranking_epoch = completed_epochs

    def update_soft_labels(
        self, predictions: dict[str, Array], bins: Array, completed_epochs: int
    ) -> BinStatistics:
        """Update the soft labels and the final logit scale from a validation's `predictions`."""
        state, smoothing = self.state, self.smoothing
        can_scale = (
            smoothing is Smoothing.MIXUP
            and self.scaling is not None
            and self.scaling.covers_checkpoints
            and self.scaling.is_applicable
        )
        alpha, progress = self.settings.alpha, completed_epochs / self.settings.total_epochs
        updater = SoftLabelUpdater(alpha, state.num_classes, smoothing, can_scale, progress)
        soft_labels, state.updater, statistics = updater.update(
            self._soft_labels.numpy(), state.updater, predictions, bins, state.class_totals
        )
        self._soft_labels.assign(soft_labels)
        if self.scaling is not None:
            self.scaling.record_scale(state.updater.logit_scale)
        return statistics

    def explain_hard_labels(self) -> str | None:
        """Return why this `fit()` had no effect, if it had none and that is unexpected."""
        if self.settings.alpha is None:
            was_validated = np.isfinite(self.state.history["confidence"]).any()
            if not was_validated or np.isfinite(self.state.updater.best_nll):
                return None
            return (
                "the model never predicted the validation labels better than their class "
                "frequencies do. Check that the validation data is prepared and labelled as the "
                "training data is (input scale, class order), and check the learning rate"
            )
        if self.settings.alpha == 0 or self._has_smoothed:
            return None
        if (self._soft_labels.numpy() < 1).any():
            return "the soft labels first changed after the last epoch. Train for more epochs"
        return "no validation showed over-confidence"
