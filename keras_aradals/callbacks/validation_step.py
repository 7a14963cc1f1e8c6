"""The validation step: the model's step on hard labels, which records its predictions."""

from typing import override

import numpy as np
from keras import ops

from keras_aradals.callbacks import validation_checks
from keras_aradals.callbacks.batch_format import BatchFormat
from keras_aradals.callbacks.ranker import Ranker
from keras_aradals.callbacks.recording_step import RecordingStep
from keras_aradals.callbacks.records import pack_fields, sample_predictions
from keras_aradals.callbacks.sample_table import UNRANKED
from keras_aradals.callbacks.smoothed_output import create_bypass_error, find_smoothed_output
from keras_aradals.callbacks.training_pass import TrainingPass
from keras_aradals.callbacks.validation_scores import SCALES, compute_scaled_scores
from keras_aradals.data.batches import Batch
from keras_aradals.data.tags import validate_bins
from keras_aradals.keras_internals.runners.base import StepEnvironment
from keras_aradals.math.binning import assign_bins_by_margin
from keras_aradals.math.class_scores import compute_top_margin
from keras_aradals.utils.types import Array, Nest, Tensor

# At most this many pixels, tokens or labels of a sample are recorded.
MAX_RECORDED_PREDICTIONS = 256
_PREDICTION_FIELDS = {
    "label": ("i4", ()),
    "correct": ("f4", ()),
    "weight": ("f4", ()),
    "margin": ("f4", ()),
    "confidence": ("f4", ()),
    "scaled_nll": ("f4", SCALES.shape),
}


class ValidationStep(RecordingStep):
    """Records the predictions of each validation pass, and assigns them to bins."""

    ranker: Ranker

    def __init__(self, training: TrainingPass) -> None:
        super().__init__(training.model, training.fit, "test")
        self._training, self._state, self._settings = training, training.state, training.settings

    @override
    def prepare_step(self, batch: Batch) -> None:
        # The labels of several outputs may be a dict for training and a list for validation, and
        # the number of pixels or tokens may differ.
        output, settings = self._training.format.output, self._settings
        if output.has_siblings or output.task.has_positions:
            output_options = settings.output._replace(task=output.task.name)
            output = find_smoothed_output(self.model, batch, output_options)
        self.format = batch_format = BatchFormat.from_batch(batch, output, settings.num_bins)
        if batch_format.has_bins != self._training.format.has_bins:
            raise ValueError(
                "Bins must come with both the training and the validation data, or with neither. "
                f"Received: validation data {'with' if batch_format.has_bins else 'without'} bins. "
                "Pass `sample_weight=bins, validation_data=(x, y, val_bins)`, or `with_bins` for "
                "both."
            )
        self.ranker = Ranker(
            self.model, self.fit, self._state, "validation", batch_format, settings
        )
        self._count = min(batch_format.output.predictions_per_sample, MAX_RECORDED_PREDICTIONS)
        fields = [("key", "i4", (2,)), *[("bin", "f4", ())] * batch_format.has_bins]
        fields += [(n, t, (self._count, *shape)) for n, (t, shape) in _PREDICTION_FIELDS.items()]
        self.layout = np.dtype(fields)
        self._compute_records = self.runner.fuse_operations(self._record_predictions)

    @override
    def run_step(self, batch: Nest, environment: StepEnvironment) -> tuple[Nest, Tensor]:
        data, bins = self.format.remove_tags(batch)
        self._replica.loss_inputs = None
        logs = environment.run_model_step(data)
        if self._replica.loss_inputs is None:
            raise create_bypass_error("test_step", "the validation confidence is unknown")
        key_source = self.format.get_key_source(batch)
        return logs, self._compute_records(key_source, bins, *self._replica.loss_inputs)

    @override
    def compute_loss(self, y_true: Tensor, y_pred: Tensor, weights: Tensor | None) -> Tensor:
        self._replica.loss_inputs = y_true, weights, *self._read_output(y_pred)
        # Called without tags, the adaptive loss would take real weights for bins.
        loss = self.format.output.compiled.loss
        return getattr(loss, "compute_hard_label_loss", loss)(y_true, y_pred, weights)

    def _record_predictions(
        self,
        key_source: Nest,
        bins: Tensor | None,
        y_true: Tensor,
        weights: Tensor | None,
        logits: Tensor,
        mask: Tensor | None,
    ) -> Tensor:
        output, keys = self.format.output, self.format.compute_keys(key_source)
        labels = output.task.to_class_indices(y_true, output.shape)
        logits, labels, weights, _ = sample_predictions(
            output.task, logits, labels, weights, mask, keys[:, 0], self._count
        )
        confidence, scaled_nll = compute_scaled_scores(logits, labels)
        return pack_fields(
            self.layout,
            key=keys,
            bin=bins,
            label=labels,
            correct=ops.equal(ops.argmax(logits, axis=1), labels),
            weight=weights,
            margin=compute_top_margin(logits),
            confidence=confidence,
            scaled_nll=scaled_nll,
        )

    def finish_pass(self) -> tuple[dict[str, Array], Array] | None:
        """Return the predictions with a positive weight and their bins, if a pass has run."""
        records, num_bins = self.collect_records(), self._settings.num_bins
        if records is None:
            return None
        indices = self.ranker.finish_pass(records)
        is_counted = records["weight"] > 0
        predictions = {name: records[name][is_counted] for name in _PREDICTION_FIELDS}
        labels = predictions["label"]
        if not np.isfinite(predictions["confidence"]).all():
            # The model has diverged.
            return predictions, np.full(len(labels), UNRANKED)
        validation_checks.check_validation_size(len(labels), num_bins)
        if self.format.output.task.is_single_label:
            whole_epochs = self.fit.whole_epochs and not self.model.stop_training
            validation_checks.check_class_coverage(
                labels, self._state.class_totals[0], whole_epochs
            )
        if self.ranker.uses_margins:
            return predictions, assign_bins_by_margin(predictions["margin"], num_bins)
        if self.format.has_bins:
            bins = validate_bins(records["bin"], num_bins)
        else:
            bins = np.append(self._state.tables["validation"].bins, UNRANKED)[indices]
        return predictions, bins.repeat(is_counted.sum(axis=1))
