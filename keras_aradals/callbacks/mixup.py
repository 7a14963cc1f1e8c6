"""Adaptive mixup: softening an image's label by mixing in another image, with its label."""

from typing import override

import keras
import numpy as np
from keras import ops

from keras_aradals.augmentation.mixing import mix_images
from keras_aradals.augmentation.pairs import sample_pair_indices
from keras_aradals.augmentation.randomness import RowRandom, derive_seeds, sample_low_discrepancy
from keras_aradals.callbacks.batch_format import BatchFormat
from keras_aradals.callbacks.transforms import BatchTransform, TrainingBatch, mix_batch
from keras_aradals.data.batches import Batch
from keras_aradals.ensemble import Ensemble
from keras_aradals.keras_internals.runners.base import StepEnvironment
from keras_aradals.models.input_types import InputType, infer_input_type, is_convolutional
from keras_aradals.utils.types import Tensor

# A row always keeps the larger part of its own image.
_MAX_FRACTION = 0.5
# A model that sees only mixed images is biased on unmixed ones, which costs rare classes recall.
UNMIXED_PROBABILITY = 1 / 3
CUTMIX_PROBABILITY = 0.5


def compute_mixing_fractions(targets: Tensor, uniforms: Tensor) -> Tensor:
    """Map uniform numbers to fractions in [0, 0.5] with the mean `1 - targets`."""
    mean = ops.minimum((1 - targets) / (1 - UNMIXED_PROBABILITY), _MAX_FRACTION)
    uniforms = ops.maximum(uniforms - UNMIXED_PROBABILITY, 0.0) / (1 - UNMIXED_PROBABILITY)
    fractions = _MAX_FRACTION * uniforms ** (_MAX_FRACTION / ops.maximum(mean, 1e-12) - 1)
    return ops.where(mean > 0, fractions, 0.0)


class AdaptiveMixup(BatchTransform):
    """Mixup and CutMix, whose strength for each row follows from the row's target."""

    @override
    def prepare(self, model: keras.Model, batch_format: BatchFormat, batch: Batch) -> bool:
        images, *other_inputs = keras.tree.flatten(batch.x)
        output = batch_format.output
        # Custom training code could read the labels, which it receives unmixed.
        has_default_step = type(model).train_step is keras.Model.train_step and (
            type(model).compute_loss in (keras.Model.compute_loss, Ensemble.compute_loss)
        )
        return (
            has_default_step
            and not (other_inputs or output.has_siblings or output.prediction_shape)
            and not batch_format.has_bins
            and (images.dtype.kind == "f" or images.dtype == np.uint8)
            and is_convolutional(model)
            and infer_input_type(model, images) is InputType.IMAGES
        )

    @override
    def transform(self, batch: TrainingBatch, environment: StepEnvironment) -> TrainingBatch:
        epoch = environment.constants["epoch"]
        pair_indices = sample_pair_indices(batch.keys, epoch)
        fractions = compute_mixing_fractions(
            batch.targets, sample_low_discrepancy(batch.keys, epoch)
        )
        # A row with an ignored label or a weight of 0 must not reach the model inside another row.
        mass = ops.sum(batch.labels, axis=1) * (1 if batch.weights is None else batch.weights)
        fractions = ops.where(ops.take(mass, pair_indices, axis=0) > 0, fractions, 0.0)
        fractions = ops.where(mass > 0, fractions, 0.0)
        random = RowRandom(derive_seeds(batch.keys, epoch))
        # Two classes are often the presence and absence of a detail, which a rectangle can hide.
        cutmix_probability = CUTMIX_PROBABILITY if batch.labels.shape[1] > 2 else 0.0
        (images,) = keras.tree.flatten(batch.x)
        images, fractions = mix_images(images, fractions, pair_indices, random, cutmix_probability)
        mixed = mix_batch(batch._replace(x=(), targets=None), fractions, pair_indices)
        return mixed._replace(x=keras.tree.pack_sequence_as(batch.x, [images]))
