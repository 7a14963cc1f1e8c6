"""The variance of predictions over independent training runs."""

from typing import Literal

import numpy as np
import numpy.typing as npt

from keras_aradals.math.class_scores import expand_binary_scores
from keras_aradals.utils.types import Array
from keras_aradals.utils.validation import validate_choice


def prediction_variance(
    probabilities: npt.ArrayLike, classes: Literal["all", "top"] = "all"
) -> float:
    """Return the sample variance of the probabilities over runs, averaged over the samples.

    Args:
        probabilities: Of shape `(runs, samples, classes)`. A single column counts as two classes.
        classes: "all" sums the variance over the classes. "top" takes that of the class which the
            runs' mean predicts.

    >>> round(prediction_variance([[[0.9, 0.1]], [[0.7, 0.3]]]), 4)
    0.04
    """
    values = np.asarray(probabilities)
    if values.ndim != 3 or len(values) < 2 or not values.size:
        raise ValueError(
            "`probabilities` must have shape (runs, samples, classes), with at least two runs. "
            f"Received: shape {values.shape}."
        )
    if not (values.min() >= 0 and values.max() <= 1.001):
        raise ValueError(
            f"`probabilities` must lie in [0, 1]. Received: values from {values.min():g} to "
            f"{values.max():g}. Apply a softmax to logits."
        )
    validate_choice("classes", classes, ("all", "top"))
    return float(compute_sample_variances(expand_binary_scores(values), classes).mean())


def compute_sample_variances(probabilities: Array, classes: str = "all") -> Array:
    """Reduce `(runs, samples, classes)` to each sample's variance over the runs."""
    if classes == "top":
        top_classes = probabilities.mean(axis=0).argmax(axis=1)
        probabilities = np.take_along_axis(probabilities, top_classes[None, :, None], axis=2)
    return probabilities.var(axis=0, ddof=1, dtype=np.float64).sum(axis=1)
