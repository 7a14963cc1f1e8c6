"""Checks that the validation data can represent the training data."""

import numpy as np

from keras_aradals.keras_internals.fit_call import FitCall
from keras_aradals.math.label_shift import find_missing_classes
from keras_aradals.utils.types import Array

MIN_VALIDATION_SAMPLES_PER_BIN = 20


def check_fit_arguments(fit: FitCall, callback_name: str) -> None:
    """Refuse a `fit()` call that would never validate, before any data is read."""
    if not fit.has_validation:
        raise ValueError(
            f"{callback_name} learns its soft labels from validation data, and `fit()` has none. "
            "Pass `validation_data=(x_val, y_val)` or `validation_split=0.1`."
        )
    frequency = fit.validation_freq
    first_validation = frequency if isinstance(frequency, int) else min(frequency, default=np.inf)
    if 0 < fit.epochs < first_validation:
        raise ValueError(
            "`fit()` would never validate, so nothing would be smoothed. Received: epochs="
            f"{fit.epochs}, validation_freq={fit.validation_freq}. Lower `validation_freq`."
        )


def check_validation_size(sample_count: int, num_bins: int) -> None:
    if sample_count < MIN_VALIDATION_SAMPLES_PER_BIN * num_bins:
        raise ValueError(
            f"Each bin needs {MIN_VALIDATION_SAMPLES_PER_BIN} validation samples, which is "
            f"{MIN_VALIDATION_SAMPLES_PER_BIN * num_bins} for num_bins={num_bins}. "
            f"Received: {sample_count}. Use more validation data or a smaller `num_bins`."
        )


def check_class_coverage(labels: Array, training_counts: Array, whole_epochs: bool) -> None:
    """Refuse splits of which one lacks classes of the other, beyond chance."""
    counts = np.bincount(labels, minlength=len(training_counts))
    missing_classes = {"validation": find_missing_classes(counts, training_counts)}
    # An epoch that `steps_per_epoch` cuts short may lack classes.
    if whole_epochs:
        missing_classes["training"] = find_missing_classes(training_counts, counts)
    for split, classes in missing_classes.items():
        if len(classes):
            raise ValueError(
                "The validation data must have the classes of the training data. Received: "
                f"{split} data with no sample of the classes "
                f"{np.array2string(classes, threshold=9)}. The rows may be sorted by class, and "
                "`validation_split` takes the last ones. Shuffle the rows before you split them."
            )
