"""Checks that the held-out data matches the model, and that a correction does no harm."""

import warnings
from pathlib import Path

import numpy as np
from scipy import sparse, special

from keras_aradals.calibration.data import CalibrationData
from keras_aradals.calibration.temperature import MAX_TEMPERATURE, MIN_TEMPERATURE
from keras_aradals.utils.types import Array

# The probability of reporting a class that is absent by chance.
_SIGNIFICANCE_LEVEL = 0.005
# A correction is costly if it multiplies the error rate by this, and adds this to it.
_COSTLY_ERROR_RATIO, _COSTLY_ERROR_INCREASE = 2.0, 0.01
# Label shift is reported if a class is this many times as frequent as in training, and
# yet no more frequent than balancing makes it.
_MIN_SHIFT_RATIO, _MAX_BALANCED_RATE = 3.0, 0.65
_IOU_TOLERANCE, _BOOTSTRAP_DRAWS = 0.002, 200
_CHANCE_ADVICE = "check the labels and the scale of the inputs, or use more held-out data."


def emit_warning(message: str) -> None:
    """Warn at the line that called into this package."""
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]),))


def check_temperature(temperature: float) -> float:
    if not 1.01 * MIN_TEMPERATURE < temperature < 0.99 * MAX_TEMPERATURE:
        emit_warning(
            f"The temperature stopped at its limit, {temperature:.3g}. The model may be no better "
            f"than chance on this data: {_CHANCE_ADVICE}"
        )
    return temperature


def check_informative(
    data: CalibrationData, weights: Array, probabilities: Array, temperature: float
) -> None:
    """Warn if calibration discards the logits, and does no better than the base rates.

    Args:
        data: Sampled rows with their uncalibrated logits.
        weights: Their weights.
        probabilities: Their calibrated out-of-fold probabilities.
    """
    nll = -weights @ np.log(probabilities[np.arange(len(data)), data.labels]) / weights.sum()
    entropy = special.entr(np.bincount(data.labels, weights) / weights.sum()).sum()
    if nll > 0.99 * entropy and temperature > 30 * data.median_margin:
        emit_warning(
            "The model is no better than chance on the held-out data, so the calibrated model "
            f"returns about the class frequencies for every input: {_CHANCE_ADVICE}"
        )


def check_absent_classes(data: CalibrationData, is_silent: bool) -> Array:
    """Return a mask of the classes that the model often predicts and no label has."""
    predicted_counts = np.bincount(data.predicted, data.weights, data.num_classes)
    # A class's count is about Poisson, with a mean of at least its correct predictions.
    accuracy = 1 - data.error_count / data.size
    is_expected = accuracy * predicted_counts > np.log(data.num_classes / _SIGNIFICANCE_LEVEL)
    is_absent = (data.class_counts[0] == 0) & is_expected
    if is_absent.any() and not is_silent:
        classes = np.flatnonzero(is_absent)[:10].tolist()
        emit_warning(
            f"The held-out data has no sample of the classes {classes}, which the model does "
            "predict, so their bias is not corrected. Shuffle the data before you split it, or "
            "use more of it."
        )
    return is_absent


def check_label_numbering(data: CalibrationData) -> bool:
    """Warn and return True if the labels number the classes differently from the model.

    A label is misnumbered if the model maps most of its samples to another class, and that class
    is not just overpredicted: any samples of that class are mapped elsewhere too.
    """
    if data.num_labels > 1:
        return False
    classes = np.arange(data.num_classes)
    shape = data.num_classes, data.num_classes
    confusion = sparse.coo_array((data.weights, (data.labels, data.predicted)), shape).tocsr()
    modes, mode_counts = confusion.argmax(axis=1), confusion.max(axis=1).toarray().ravel()
    counts = data.class_counts[0]
    is_mapped_elsewhere = (modes != classes) & (mode_counts - counts / 2 > 1.5 * np.sqrt(counts))
    is_vacant = is_mapped_elsewhere | (counts == 0)
    is_unique = np.bincount(modes[counts > 0], minlength=len(modes))[modes] == 1
    misnumbered = np.flatnonzero(is_mapped_elsewhere & is_vacant[modes] & is_unique)
    if len(misnumbered):
        pairs = ", ".join(f"{label} as {modes[label]}" for label in misnumbered[:5])
        emit_warning(
            "The labels appear to number the classes differently from the model, which mostly "
            f"predicts the label {pairs}. A likely cause is a class directory that the held-out "
            "data lacks, or another order of the class names. No predicted class is changed, but "
            "the confidence will be too low. Correct the labels; for another class distribution "
            "than the held-out one, pass `class_prior`."
        )
    return bool(len(misnumbered))


def check_label_shift(data: CalibrationData, weights: Array, probabilities: Array) -> None:
    """Warn if the held-out data looks balanced, and the correction is costly without that."""
    predicted = probabilities.argmax(axis=1)
    counts = np.bincount(data.labels, weights, data.num_classes)
    fractions = weights / np.maximum(counts[data.labels], 1e-30)
    rates = counts / counts.sum()
    errors_before, errors_after = (
        np.bincount(data.labels, fractions * (classes != data.labels), data.num_classes)
        for classes in (data.predicted, predicted)
    )
    if (errors_after - errors_before).max() < _COSTLY_ERROR_INCREASE:
        return
    training_rates = _estimate_training_rates(data, fractions, rates)
    before, after = training_rates @ errors_before, training_rates @ errors_after
    is_costly = after > max(_COSTLY_ERROR_RATIO * before, before + _COSTLY_ERROR_INCREASE)
    ratios = rates / (training_rates + 1e-9)
    is_more_balanced = special.entr(rates).sum() > special.entr(training_rates).sum()
    index = ratios.argmax()
    is_oversampled = ratios[index] > _MIN_SHIFT_RATIO and rates[index] < _MAX_BALANCED_RATE
    if is_costly and is_more_balanced and is_oversampled:
        emit_warning(
            f"Class {index} is {rates[index]:.1%} of the held-out data, but the model behaves as "
            f"if it was trained on {training_rates[index]:.1%}. A likely cause is a balanced "
            "held-out set. The result is calibrated for the held-out class distribution: under the "
            f"training one its accuracy would fall from {1 - before:.1%} to {1 - after:.1%}. Pass "
            "the class distribution in deployment as `class_prior`."
        )


def _estimate_training_rates(data: CalibrationData, fractions: Array, rates: Array) -> Array:
    """Return the class distribution under which the mean predicted probabilities equal it.

    It is the stationary distribution of the soft confusion matrix.
    """
    by_class = sparse.csr_array((fractions.astype("f"), (data.labels, np.arange(len(data)))))
    by_class.resize((data.num_classes, len(data)))
    transitions = by_class @ special.softmax(data.logits, axis=1) * (rates > 0)
    # A small restart probability makes the solution unique if the classes are separable.
    transitions = 0.9999 * transitions / np.maximum(transitions.sum(axis=1, keepdims=True), 1e-30)
    solution = np.linalg.solve(np.eye(len(rates)) - transitions.T, rates).clip(0)
    return solution / solution.sum()


def may_lower_iou(data: CalibrationData, weights: Array, probabilities: Array) -> bool:
    """Return whether a Bayesian bootstrap over the images leaves a lower mean IoU possible."""
    images = np.unique(np.asarray(data.sample_indices), return_inverse=True)[1]
    shape = images.max() + 1, data.num_classes
    draws = np.random.default_rng(0).exponential(size=(_BOOTSTRAP_DRAWS, shape[0]))

    def count_positions(classes: Array, mask: Array | bool = True) -> Array:
        return draws @ sparse.csr_array((weights * mask, (images, classes)), shape)

    def compute_mean_ious(classes: Array) -> Array:
        intersections = count_positions(classes, classes == data.labels)
        unions = count_positions(classes) + count_positions(data.labels) - intersections
        present = np.unique(data.labels[weights > 0])
        return (intersections[:, present] / unions[:, present]).mean(axis=1)

    gains = compute_mean_ious(probabilities.argmax(axis=1)) - compute_mean_ious(data.predicted)
    return bool(shape[0] < 8 or np.quantile(gains, 0.025) < -_IOU_TOLERANCE)
