"""Changing a training batch inside the step, before the model sees it."""

from typing import NamedTuple

import keras
from keras import ops

from keras_aradals.augmentation.augmenter import Augmenter
from keras_aradals.augmentation.pairs import cast_like
from keras_aradals.augmentation.randomness import mix_bits
from keras_aradals.backend import native
from keras_aradals.callbacks.batch_format import BatchFormat
from keras_aradals.data.batches import Batch
from keras_aradals.keras_internals.runners.base import StepEnvironment
from keras_aradals.models.input_types import InputType, infer_input_type
from keras_aradals.utils.types import Nest, Tensor


class TrainingBatch(NamedTuple):
    """A single-label training batch inside the step.

    Attributes:
        labels: The probability of each class, `(rows, classes)`, not yet smoothed.
        weights: The weight of each row, if the data has any.
        targets: Each row's entry of `soft_labels`. With None, the labels are not smoothed.
        keys: One int32 for each row, from which its random numbers follow.
    """

    x: Nest
    labels: Tensor
    weights: Tensor | None
    targets: Tensor | None
    keys: Tensor


class BatchTransform:
    """A change of the inputs and labels of each training batch, computed on the device."""

    def prepare(self, model: keras.Model, batch_format: BatchFormat, batch: Batch) -> bool:
        """Inspect the first batch on the host, and return whether the transform applies."""
        raise NotImplementedError

    def transform(self, batch: TrainingBatch, environment: StepEnvironment) -> TrainingBatch:
        """Return the changed batch. `environment.constants["epoch"]` counts from 0."""
        raise NotImplementedError


def mix_batch(batch: TrainingBatch, fractions: Tensor, pair_indices: Tensor) -> TrainingBatch:
    """Mix `fractions` of the rows at `pair_indices` into each row. Labels mix by weight."""

    def mix_rows(rows: Tensor) -> Tensor:
        values = ops.cast(rows, "float32")
        fraction = ops.reshape(fractions, (-1, *[1] * (len(rows.shape) - 1)))
        mixed = values + fraction * (ops.take(values, pair_indices, axis=0) - values)
        return cast_like(mixed, rows, clip=False)

    x = keras.tree.map_structure(mix_rows, batch.x)
    batch = batch._replace(x=x, targets=None if batch.targets is None else mix_rows(batch.targets))
    if batch.weights is None:
        return batch._replace(labels=mix_rows(batch.labels))
    weights = mix_rows(batch.weights)
    labels = ops.divide_no_nan(mix_rows(batch.labels * batch.weights[:, None]), weights[:, None])
    return batch._replace(labels=labels, weights=weights)


class DataAugmentation:
    """Augments half of the rows of each batch. Segmentation masks move with their images."""

    def __init__(
        self,
        model: keras.Model,
        batch_format: BatchFormat,
        batch: Batch,
        leave_out: tuple[str, ...],
    ) -> None:
        self._model, output = model, batch_format.output
        self._augmenter = Augmenter(model, batch.x, leave_out, every=2)
        if not self._augmenter.types:
            raise ValueError(
                "`distort=True` has no augmentation for these inputs. Received: "
                f"leave_out={leave_out}. Leave fewer types out, and tokenise any raw text in the "
                "input pipeline."
            )
        sizes = {
            leaf.shape[1:3]
            for leaf in keras.tree.flatten(batch.x)
            if infer_input_type(model, leaf) is InputType.IMAGES
        }
        moves_pixels = not {"warp", "patches"}.isdisjoint(self._augmenter.types)
        self._moves_masks = len(output.shape) > 2 and moves_pixels
        if self._moves_masks and (sizes != {output.prediction_shape} or output.has_siblings):
            raise ValueError(
                "`distort=True` moves one mask with its image, so both must have the same size. "
                f"Received: images of size {sorted(sizes)}, and an output of shape {output.shape}"
                f'{" among others" * output.has_siblings}. Pass `leave_out=["warp", "patches"]`.'
            )

    def augment_data(
        self, data: tuple[Nest, ...], keys: Tensor, environment: StepEnvironment
    ) -> tuple[Nest, ...]:
        """Return the augmented `(x, y)` or `(x, y, sample_weight)`."""
        with environment.variable_scope():
            step = ops.cast(self._model.optimizer.iterations, "int32")
        first_row = native.get_replica_index() * ops.shape(keys)[0]
        rotation = ops.bitwise_and(mix_bits(step), 2**16 - 1) + first_row
        parameters = keys, environment.constants["epoch"], rotation

        def move_masks(values: Tensor | None) -> Tensor | None:
            if not self._moves_masks or values is None or len(values.shape) < 3:
                return values
            masks = ops.cast(values if len(values.shape) == 4 else values[..., None], "float32")
            moved = self._augmenter.move_masks(masks, *parameters)
            return ops.cast(moved if len(values.shape) == 4 else moved[..., 0], values.dtype)

        x = self._augmenter.augment_inputs(data[0], *parameters)
        return x, *(keras.tree.map_structure(move_masks, part) for part in data[1:])
