"""The entry points that read `(model, x, y)`, `(model, dataset)` or `(predictions, labels)`."""

from collections.abc import Iterator
from typing import Any

import keras

from keras_aradals.data.batches import Batches, iterate_with_progress
from keras_aradals.data.class_names import validate_class_names
from keras_aradals.models.inputs import match_input_columns
from keras_aradals.models.logits import Logits
from keras_aradals.predictions.arrays import iterate_array
from keras_aradals.predictions.base import Predictions, ReadOptions
from keras_aradals.predictions.model import ModelReader


def is_predictions(model: Any) -> bool:
    """Return whether a first argument holds predictions, and not a model or a list of models."""
    if isinstance(model, list | tuple):
        return bool(model) and not callable(model[0])
    return hasattr(model, "shape") and not callable(model)


def iterate_predictions(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    weighted: bool = False,
    sample_weight: Any = None,
    class_names: Any = None,
    verbose: int = 1,
    **options: Any,
) -> Iterator[Predictions]:
    """Yield validated, labelled predictions in batches of bounded size, reading the data once.

    Args:
        model: A Keras model, its `Logits`, or an array or data frame of predictions.
        x: A model's inputs or dataset, or the labels of predictions.
        weighted: Whether to keep sample weights. If not, they are refused.
        options: The other fields of `ReadOptions`.
    """
    settings = ReadOptions(class_names=validate_class_names(class_names), **options)
    if is_predictions(model):
        if (x is None) == (y is None):
            raise ValueError(
                "Predictions replace the model and its inputs, so only their labels may follow. "
                f"Received: {'no labels' if x is None else 'two more arguments'}. Pass "
                "`(predictions, labels)`, and any other argument by its name."
            )
        yield from iterate_array(model, y if x is None else x, sample_weight, settings)
        return
    if not isinstance(model, keras.Model):
        raise TypeError(
            "The first argument must be a Keras model, or an array or data frame of predictions. "
            f"Received: {model!r:.200}. For another framework's model, pass its probabilities."
        )
    x = match_input_columns(model.model if isinstance(model, Logits) else model, x)
    batches = Batches(x, y, sample_weight, labelled=True, weighted=weighted)
    reader = ModelReader(model, settings)
    for batch in iterate_with_progress(batches, verbose):
        yield from reader.read_batch(batch)
