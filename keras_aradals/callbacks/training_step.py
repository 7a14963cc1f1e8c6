"""The training step: look up each sample, transform the batch, and train on soft labels."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, override

import keras
import numpy as np
from keras import ops

from keras_aradals.augmentation.pairs import take_cyclically
from keras_aradals.augmentation.randomness import derive_seeds
from keras_aradals.backend import native
from keras_aradals.callbacks.batch_format import BatchFormat
from keras_aradals.callbacks.recording_step import RecordingStep
from keras_aradals.callbacks.records import pack_fields, sample_predictions
from keras_aradals.callbacks.sample_table import SampleTable, build_hash_table, look_up_samples
from keras_aradals.callbacks.smoothed_output import create_bypass_error
from keras_aradals.callbacks.soft_labels import TEACHER_WIDTH, soften_labels, summarize_training
from keras_aradals.callbacks.soft_loss import (
    compute_soft_crossentropy,
    sample_hard_labels,
    smooth_towards_priors,
)
from keras_aradals.callbacks.transforms import BatchTransform, DataAugmentation, TrainingBatch
from keras_aradals.keras_internals.fit_call import FitCall
from keras_aradals.keras_internals.runners.base import StepEnvironment
from keras_aradals.losses import smooth_uniformly
from keras_aradals.math.class_scores import compute_top_margin
from keras_aradals.math.update_rule import Smoothing
from keras_aradals.utils.types import Array, Nest, Tensor

# This many pixels, tokens or labels of a sample estimate the class totals and margin quantiles.
_MAX_RECORDED_PREDICTIONS = 8


class TrainingOptions(NamedTuple):
    """What is fixed when the step is traced."""

    num_bins: int
    smoothing: Smoothing | None = None
    transforms: Sequence[BatchTransform] = ()
    augmentation: DataAugmentation | None = None
    uses_label_priors: bool = False
    records_margins: bool = False

    @property
    def uses_teacher(self) -> bool:
        return self.smoothing is Smoothing.TEACHER


class _Samples(NamedTuple):
    """What the step knows about the rows of a batch before the forward pass.

    Attributes:
        keys: One int32 for each row, from which its random numbers follow.
        targets: Each row's entry of `soft_labels`, or None if its label is not to be smoothed.
        teacher: Each row's teacher. It has no columns unless labels are smoothed towards it.
    """

    keys: Tensor
    targets: Tensor | None
    teacher: Tensor


class TrainingStep(RecordingStep):
    """Runs the model's training step with soft labels.

    Attributes:
        loses_samples: Whether tracing showed that the loss receives rows of unknown origin.
    """

    def __init__(self, model: keras.Model, fit: FitCall) -> None:
        super().__init__(model, fit, "train")
        self._table_keys: Array | None = None
        self._capacity, self.loses_samples = 1, False

    def configure_step(self, batch_format: BatchFormat, options: TrainingOptions) -> None:
        self.format, self.options, output = batch_format, options, batch_format.output
        self._count = min(output.predictions_per_sample, _MAX_RECORDED_PREDICTIONS)
        # A row that is not recognised has no teacher, and mixup precedes the logits.
        self.can_use_margins = options.num_bins > 1 and options.smoothing is Smoothing.UNIFORM
        fields: list[Any] = [("key", "i4", (2,)), ("index", "i4", ())]
        fields += [("bin", "f4", ())] * batch_format.has_bins
        fields += [("label", "i4", (self._count,)), ("weight", "f4", (self._count,))]
        fields += [("margin", "f4", (self._count,))] * (
            self.can_use_margins or options.records_margins
        )
        fields += [("label_index", "i4", (self._count,))] * options.uses_label_priors
        fields += [("summary", "f4", (TEACHER_WIDTH,))] * options.uses_teacher
        self.layout = np.dtype(fields)
        self._find_samples = self.runner.fuse_operations(self._look_up_samples)
        self._compute_targets = self.runner.fuse_operations(self._smooth_and_record)

    def set_constants(
        self, epoch: int, soft_labels: Array, table: SampleTable, margin_edges: Array | None = None
    ) -> None:
        """Copy what is constant in an epoch to the device. A larger table causes a compilation.

        With `margin_edges`, margins decide the bins.
        """
        if len(table.keys) > self._capacity:
            self._capacity = 2 ** (len(table.keys) - 1).bit_length()
        if table.keys is not self._table_keys:
            self._table_keys = table.keys
            self.runner.set_constants(**build_hash_table(table.keys, self._capacity))
        # The first entry of `targets` and of `values` is that of the unranked or unknown samples.
        targets = np.append(soft_labels.mean(), soft_labels).astype(np.float32)
        values = np.zeros((self._capacity + 1, 1 + TEACHER_WIDTH * self.options.uses_teacher), "f4")
        values[: len(table.keys) + 1, 0] = targets[np.append(0, table.bins + 1)]
        if self.options.uses_teacher and table.teacher is not None:
            values[1 : len(table.keys) + 1, 1:] = table.teacher
        self.runner.set_constants(epoch=np.array(epoch, np.int32), targets=targets, values=values)
        if self.can_use_margins:
            if margin_edges is None or not len(margin_edges):
                margin_edges = np.full(len(soft_labels) - 1, np.nan, np.float32)
            self.runner.set_constants(margin_edges=margin_edges)

    @override
    def run_step(self, batch: Nest, environment: StepEnvironment) -> tuple[Nest, Tensor]:
        constants, options, mixed = environment.constants, self.options, None
        data, bins = self.format.remove_tags(batch)
        samples, records = self._find_samples(self.format.get_key_source(batch), bins, constants)
        if options.augmentation is not None:
            data = options.augmentation.augment_data(data, samples.keys, environment)
        y_true = self.format.get_labels(data)
        if options.transforms:
            output, weights = self.format.output, self.format.get_weights(data)
            labels = output.task.to_class_probabilities(y_true, output.shape)
            weights = None if weights is None else ops.cast(ops.reshape(weights, (-1,)), "float32")
            mixed = TrainingBatch(data[0], labels, weights, samples.targets, samples.keys)
            for transform in options.transforms:
                mixed = native.prevent_fusion(transform.transform(mixed, environment))
            # The metrics receive the unmixed labels.
            data, samples = (mixed.x, *data[1:]), samples._replace(targets=mixed.targets)

        self._replica.loss_inputs = constants, y_true, samples, mixed
        self._replica.records = [records]
        logs = environment.run_model_step(data)
        if len(self._replica.records) == 1:
            raise create_bypass_error("train_step", "nothing would be smoothed")
        return logs, ops.concatenate(self._replica.records[:2], axis=1)

    def _look_up_samples(
        self, key_source: Nest, given_bins: Tensor | None, constants: dict[str, Tensor]
    ) -> tuple[_Samples, Tensor]:
        keys = self.format.compute_keys(key_source)
        indices = look_up_samples(constants, keys)
        values = native.take_rows(constants["values"], indices)
        targets = values[:, 0]
        if given_bins is not None:
            bins = ops.cast(ops.clip(given_bins + 1, 1, self.options.num_bins), "int32")
            targets = native.take_rows(constants["targets"], bins)
        records = pack_fields(self.layout, key=keys, index=indices, bin=given_bins)
        return _Samples(keys[:, 0], targets, values[:, 1:]), records

    @override
    def compute_loss(self, y_true: Tensor, y_pred: Tensor, weights: Tensor | None) -> Tensor:
        constants, batch_labels, samples, mixed = self._replica.loss_inputs
        output, keys = self.format.output, samples.keys
        logits, mask = self._read_output(y_pred)
        is_aligned = y_true is batch_labels or mixed is not None
        if not is_aligned:
            samples = self._forget_samples(samples, constants, logits)
        mixed_labels = None if mixed is None else mixed.labels
        soft_labels, records = self._compute_targets(
            y_true, ops.stop_gradient(logits), weights, mask, samples, mixed_labels, constants
        )
        if not is_aligned:
            records = take_cyclically(records, ops.arange(ops.shape(keys)[0], dtype="int32"))
        if output.is_crossentropy:
            weights = weights if mixed is None else mixed.weights
            loss = compute_soft_crossentropy(output, y_true, soft_labels, logits, weights, mask)
        else:
            if self.options.smoothing is not None:
                labels = output.task.to_class_probabilities(y_true, output.shape)
                seeds = derive_seeds(samples.keys, constants["epoch"])
                y_true = sample_hard_labels(y_true, labels, soft_labels, seeds)
            loss = output.compiled.loss(y_true, y_pred, weights)
        # The hook runs only if this loss reaches the weights.
        return native.add_gradient_hook(loss, self._replica.records.append, records)

    def _forget_samples(
        self, samples: _Samples, constants: dict[str, Tensor], logits: Tensor
    ) -> _Samples:
        if self.format.output.task.is_single_label:
            warnings.warn(
                "The model's training code replaces `y` before the loss, so ARAdaLS cannot tell "
                "which row is which sample, and treats each as new. For the full method, pass `y` "
                "to `compute_loss` unchanged.",
                stacklevel=2,
            )
        self.loses_samples = True
        rows = ops.arange(ops.shape(logits)[0], dtype="int32")
        values = native.take_rows(constants["values"], 0 * rows)
        return _Samples(take_cyclically(samples.keys, rows), values[:, 0], values[:, 1:])

    def _smooth_and_record(
        self,
        y_true: Tensor,
        logits: Tensor,
        weights: Tensor | None,
        mask: Tensor | None,
        samples: _Samples,
        mixed_labels: Tensor | None,
        constants: dict[str, Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Return the soft labels, and the part of the records that depends on the logits."""
        task, shape = self.format.output.task, self.format.output.shape
        labels = task.to_class_probabilities(y_true, shape)
        classes, seeds = task.to_class_indices(y_true, shape), samples.keys + constants["epoch"]
        sampled = sample_predictions(task, logits, classes, weights, mask, seeds, self._count)
        fields = {"label": sampled.labels, "weight": sampled.weights}
        if self.can_use_margins or self.options.records_margins:
            fields["margin"] = compute_top_margin(sampled.logits)
        if self.options.uses_label_priors:
            fields["label_index"] = sampled.label_indices
        if self.options.uses_teacher:
            fields["summary"] = summarize_training(logits, labels)
        labels = labels if mixed_labels is None else mixed_labels
        soft_labels = self._smooth_labels(labels, logits, samples, constants)
        return soft_labels, pack_fields(self.layout, **fields)

    def _smooth_labels(
        self, labels: Tensor, logits: Tensor, samples: _Samples, constants: dict[str, Tensor]
    ) -> Tensor:
        if samples.targets is None:
            return labels
        if self.options.uses_teacher:
            return soften_labels(labels, logits, samples.targets, samples.teacher)
        targets = ops.reshape(samples.targets, (-1, *[1] * (len(logits.shape) - 2)))
        if self.can_use_margins:
            edges = constants["margin_edges"]
            is_above = compute_top_margin(logits)[..., None] >= edges
            bins = ops.sum(ops.cast(is_above, "int32"), axis=-1)
            margin_targets = native.take_rows(constants["targets"], bins + 1)
            targets = ops.where(ops.isnan(edges[0]), targets, margin_targets)
        if self.options.uses_label_priors:
            return smooth_towards_priors(labels, targets, constants["label_priors"])
        return smooth_uniformly(labels, targets)
