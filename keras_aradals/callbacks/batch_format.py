"""Where a split's batches hold their labels, weights, bins and ids."""

import dataclasses
import enum
from typing import Self

import keras
from keras import ops

from keras_aradals.backend import native
from keras_aradals.callbacks.smoothed_output import SmoothedOutput
from keras_aradals.data import tags
from keras_aradals.data.batches import Batch
from keras_aradals.data.hashing import compute_row_keys
from keras_aradals.utils.types import Nest, Tensor


class TagType(enum.Enum):
    NONE = enum.auto()
    IDS = enum.auto()
    BINS_IN_LABELS = enum.auto()
    BINS_IN_WEIGHTS = enum.auto()


@dataclasses.dataclass(frozen=True)
class BatchFormat:
    """The format of the training or the validation batches, as their first one shows it."""

    output: SmoothedOutput
    tag_type: TagType

    @classmethod
    def from_batch(
        cls, batch: Batch, output: SmoothedOutput, num_bins: int, has_class_weight: bool = False
    ) -> Self:
        """Validate the labels and bins of a host batch, and return its format."""
        y = keras.tree.flatten(batch.y)[output.compiled.label_index]
        output.task.validate_labels(y, output.shape)
        if tags.is_tagged(y):
            if (y.imag <= 0).all():
                return cls(output, TagType.IDS)
            tags.validate_bins(y.imag - 1, num_bins)
            return cls(output, TagType.BINS_IN_LABELS)
        if batch.weights is None or output.loss_soft_labels is None or has_class_weight:
            return cls(output, TagType.NONE)
        if output.has_siblings:
            raise ValueError(
                "With several outputs, `sample_weight` cannot carry bins, since other losses would "
                "take them for weights. Pass the bins as `with_bins(y, bins)`."
            )
        tags.validate_bins(keras.tree.flatten(batch.weights)[0], num_bins)
        return cls(output, TagType.BINS_IN_WEIGHTS)

    @property
    def has_bins(self) -> bool:
        return self.tag_type in (TagType.BINS_IN_LABELS, TagType.BINS_IN_WEIGHTS)

    def get_labels(self, data: tuple[Nest, ...]) -> Tensor:
        return keras.tree.flatten(data[1])[self.output.compiled.label_index]

    def get_weights(self, data: tuple[Nest, ...]) -> Tensor | None:
        return (keras.tree.flatten(data[2:]) or [None])[self.output.compiled.weight_index]

    def get_key_source(self, batch: Nest) -> Nest:
        """Return the numeric tensors from which `compute_keys` identifies the samples."""
        if self.tag_type is TagType.IDS:
            return tags.get_tags(self.get_labels(batch))
        leaves = keras.tree.flatten(batch[0])
        return [native.encode_strings(leaf) for leaf in leaves if leaf is not None]

    def compute_keys(self, source: Nest) -> Tensor:
        """Return each sample's id or content hash, as int32 of shape `(rows, 2)`."""
        if self.tag_type is not TagType.IDS:
            return compute_row_keys(source)
        ids = native.bitcast(source, "int32")
        return ops.stack([ids, ops.zeros_like(ids)], axis=1)

    def remove_tags(self, batch: Nest) -> tuple[tuple[Nest, ...], Tensor | None]:
        """Return the batch for the model's step, and the float32 bins that it had, if any."""
        x, y, *weights = batch
        bins = None
        if self.tag_type is TagType.BINS_IN_LABELS:
            bins = tags.get_tags(self.get_labels(batch)) - 1
        elif self.tag_type is TagType.BINS_IN_WEIGHTS:
            bins, weights = ops.cast(ops.reshape(self.get_weights(batch), (-1,)), "float32"), []
        return (x, tags.remove_tags(y), *weights), bins
