"""The forward pass that gives a monitor its logits and features."""

from collections.abc import Iterator

import keras
from keras import ops

from keras_aradals.data.batches import Batch, count_rows, take_rows
from keras_aradals.models.preprocessing import get_preprocessor
from keras_aradals.ood.features import HiddenFeatures
from keras_aradals.predictions.base import MAX_BATCH_SCORES
from keras_aradals.utils.types import Array, Nest, Tensor

_MAX_BATCH_SIZE = 256
# A preprocessor may enlarge images, so it gets no more rows at once than `predict` gives it.
_PREPROCESSOR_BATCH_SIZE = 32


class MonitorNetwork(keras.Model):
    """A `HiddenFeatures` that also returns a mask of the predictions, which is 0 for padding."""

    def __init__(self, hidden_features: HiddenFeatures) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.hidden_features, self.built = hidden_features, True
        self.run_eagerly = hidden_features.run_eagerly

    def call(self, inputs: Nest) -> tuple[Tensor, Tensor, Tensor]:
        logits, features, mask = self.hidden_features.compute_outputs(inputs, training=False)
        mask = ops.ones_like(logits[..., 0]) if mask is None else ops.cast(mask, "float32")
        return logits, features, mask

    def iterate_outputs(self, batch: Batch) -> Iterator[tuple[Batch, Array, Array, Array]]:
        """Run `batch` in parts of bounded size. Yield each with its logits, features and mask."""
        logits_model = self.hidden_features.logits_model
        has_preprocessor = get_preprocessor(logits_model.model) is not None
        size = _PREPROCESSOR_BATCH_SIZE if has_preprocessor else _MAX_BATCH_SIZE
        size = max(1, min(size, MAX_BATCH_SCORES // max(1, logits_model.output_size)))
        for start in range(0, count_rows(batch.x), size):
            part = take_rows(batch, slice(start, start + size))
            yield part, *self.predict_on_batch(logits_model.preprocess_batch(part.x))
