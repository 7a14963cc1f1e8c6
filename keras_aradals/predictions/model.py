"""Running a Keras model on batches to get its predictions."""

from collections.abc import Iterator

import keras
import numpy as np

from keras_aradals.data.batches import Batch, count_rows, take_rows
from keras_aradals.models.logits import Logits, MaskedLogits
from keras_aradals.models.outputs import check_finite_outputs
from keras_aradals.predictions.base import MAX_BATCH_SCORES, Predictions, ReadOptions, read_labels
from keras_aradals.tasks.multilabel import MultilabelTask, is_multi_hot
from keras_aradals.utils.types import Array, Nest


def create_logits_model(model: keras.Model, batch: Batch, options: ReadOptions) -> Logits:
    """Return the checked `Logits` of `model`, with the task that it and `batch` show."""
    if not isinstance(model, Logits):
        model = Logits(model, options.from_logits, options.task, options.ignore_class)
    model.check(batch.x)
    # Logits with no compiled loss leave it to the labels to show a multi-label task.
    may_be_multilabel = model.from_logits and model.model.loss is None and options.task is None
    has_columns = batch.y is not None and np.shape(batch.y)[1:] == (model.output_size,)
    if may_be_multilabel and has_columns and is_multi_hot(batch.y, options.ignore_class):
        model = Logits(model.model, True, MultilabelTask.name, options.ignore_class)
        model.check(batch.x)
    return model


def read_model_labels(model: Logits, batch: Batch, logits: Array, options: ReadOptions) -> Array:
    """Return the class indices of `batch`, resized and validated against the model's `logits`."""
    shape = model.task.to_outputs(logits, from_logits=False).shape
    labels = model.preprocess_labels(batch.x, batch.y)
    return read_labels(labels, model.task, shape, options.class_names, options.unknown_label)


def find_finite_samples(x: Nest) -> Array:
    """Return for each sample of the inputs `x` whether all its float values are finite."""
    is_finite = np.ones(count_rows(x), bool)
    for leaf in keras.tree.flatten(x):
        if leaf.dtype.kind == "f":
            is_finite &= np.isfinite(leaf).reshape(len(leaf), -1).all(axis=1)
    return is_finite


class ModelReader:
    """Converts batches to one model's `Predictions`. The first batch settles the task.

    Args:
        model: A classifier, or the `Logits` of one, whose compiled function is then reused.
    """

    def __init__(self, model: keras.Model, options: ReadOptions) -> None:
        self._model, self._options = model, options
        self._logits_model: Logits | None = None
        self._masked_model: MaskedLogits | None = None

    def read_batch(self, batch: Batch) -> Iterator[Predictions]:
        """Yield the predictions of `batch`, in parts if they hold over `MAX_BATCH_SCORES`."""
        if self._logits_model is None:
            model = self._logits_model = create_logits_model(self._model, batch, self._options)
            self._masked_model = MaskedLogits(model) if model.has_mask else None
        size = max(1, MAX_BATCH_SCORES // self._logits_model.output_size)
        for start in range(0, count_rows(batch.x), size):
            yield self._read_rows(self._logits_model, take_rows(batch, slice(start, start + size)))

    def _predict(self, model: Logits, x: Nest) -> tuple[Array, Array | None]:
        if self._masked_model is None:
            return model.predict_batch(x), None
        logits, mask = self._masked_model.predict_on_batch(model.preprocess_batch(x))
        check_finite_outputs(logits, x)
        return logits, mask

    def _read_rows(self, model: Logits, batch: Batch) -> Predictions:
        (logits, mask), labels, weights = self._predict(model, batch.x), None, batch.weights
        if batch.y is not None:
            labels = read_model_labels(model, batch, logits, self._options)
        if mask is not None:
            weights = mask if weights is None else mask * weights.reshape(len(mask), -1)
        return Predictions.from_class_scores(
            logits,
            True,
            model.task,
            labels,
            weights,
            class_names=self._options.class_names,
            logits_model=model,
            inputs=batch.x,
        )
