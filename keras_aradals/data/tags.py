"""Carrying each sample's bin or id through `fit()`, inside its label.

Keras gives a batch three slots, and builds the loss and the metrics from their shapes before any
callback runs. A tag is therefore stored in the label's imaginary part. The label keeps its shape,
and code that ignores tags casts it to float and gets the plain label back.
A positive tag is a bin plus one. A negative tag holds the bits of an id.
"""

import sys
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_aradals.keras_internals.class_weight import allow_tagged_labels
from keras_aradals.math.binning import MAX_BINS
from keras_aradals.utils.types import Array, Nest, Tensor


def with_bins(y: Any, bins: Any) -> Any:
    """Attach each sample's robustness bin to its label, which leaves `sample_weight` free.

    Args:
        y: Integer or one-hot labels: an array, or a tensor inside `tf.data.Dataset.map`.
        bins: Each sample's bin, as from `robustness_bins`.

    Returns:
        Labels of the same shape for `fit()`, `evaluate()` and `AdaptiveSmoothingCrossentropy`.
        They are complex numbers: the real part is the label.
    """
    tf = sys.modules.get("tensorflow")
    if tf is not None and tf.is_symbolic_tensor(y):
        tf.debugging.assert_non_negative(bins, "Bins must be 0 or more.")
        return attach_tags_in_graph(y, tf.cast(bins, "float32") + 1)
    y, bins = np.asarray(y), np.asarray(bins)
    if bins.size != len(y):
        raise ValueError(
            "`bins` must hold one bin for each label. "
            f"Received: {len(y)} labels and bins of shape {bins.shape}."
        )
    return attach_tags(y, validate_bins(bins, MAX_BINS) + 1)


def validate_bins(bins: Array, num_bins: int) -> Array:
    """Return `bins` as flat int32, and refuse any value that is not a bin."""
    bins = bins.reshape(-1)
    valid = (bins >= 0) & (bins < num_bins) & (bins % 1 == 0)
    if not valid.all():
        raise ValueError(
            f"Bins must be whole numbers from 0 to {num_bins - 1}. Received: the bin "
            f"{bins[valid.argmin()]}. Give `robustness_bins` and the loss the same `num_bins`. "
            "To use `sample_weight` for real weights, pass the bins as `with_bins(y, bins)`."
        )
    return bins.astype(np.int32)


def attach_tags(y: Array, tags: Array) -> Array:
    """Return labels that carry one tag for each row."""
    result = np.array(y, dtype=np.complex64)
    result.imag = np.reshape(tags, np.shape(tags) + (1,) * (result.ndim - np.ndim(tags)))
    return result


def attach_tags_in_graph(y: Tensor, tags: Tensor) -> Tensor:
    """`attach_tags` for tf.data pipelines, which run on TensorFlow with every Keras backend."""
    import tensorflow as tf

    allow_tagged_labels()
    for _ in range(y.shape.rank - tags.shape.rank):
        tags = tags[..., None]
    return tf.complex(tf.cast(y, "float32"), tf.broadcast_to(tags, tf.shape(y)))


def get_tags(y: Tensor) -> Tensor:
    """Return the float32 tag of each sample of tagged labels."""
    return ops.cast(ops.imag(y[(slice(None), *[0] * (len(y.shape) - 1))]), "float32")


def is_tagged(y: Tensor) -> bool:
    return "complex" in str(y.dtype)


def remove_tags(y: Nest) -> Nest:
    """Return the plain labels of a nest of tensors."""
    return keras.tree.map_structure(
        lambda labels: ops.real(labels) if labels is not None and is_tagged(labels) else labels, y
    )
