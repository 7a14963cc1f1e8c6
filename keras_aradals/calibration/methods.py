"""Fitting the calibrators that preserve the predicted class."""

import math
from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from keras_aradals.calibration import layers
from keras_aradals.calibration.data import CalibrationData
from keras_aradals.calibration.diagnostics import check_temperature
from keras_aradals.calibration.temperature import (
    MAX_TEMPERATURE,
    fit_inverse_temperatures,
    fit_temperature,
)
from keras_aradals.utils.types import Array

_MARGIN_BASIS_SIZE = 5
# Isotonic regression is shrunk to the identity with the weight of this many errors.
_PRIOR_ERROR_COUNT = 20.0


def fit_temperature_scaling(data: CalibrationData) -> layers.Calibrator:
    return layers.Temperature(check_temperature(fit_temperature(data)))


def fit_margin_temperature(data: CalibrationData) -> layers.Calibrator:
    start = 1 / check_temperature(fit_temperature(data))
    basis = layers.compute_margin_basis(data.margins, data.median_margin, _MARGIN_BASIS_SIZE)
    coefficients = fit_inverse_temperatures(data, np.stack(basis, axis=1), start)
    return layers.MarginTemperature(data.median_margin, coefficients)


def fit_ensemble_temperature(data: CalibrationData) -> layers.Calibrator:
    """Fit ensemble temperature scaling (Zhang et al., 2020) by the least Brier score."""
    center, subsample = np.log(check_temperature(fit_temperature(data))), data.subsample_rows(2**22)
    root_weights = np.sqrt(subsample.weights / subsample.size)[:, None]

    def compute_residuals(log_temperature: float) -> Array:
        probabilities = special.softmax(subsample.logits / math.exp(log_temperature), axis=1)
        probabilities[np.arange(len(subsample)), subsample.labels] -= 1
        return (probabilities * root_weights).ravel()

    # The Brier score is not convex, so the search stays near the NLL's temperature. Below 1 it
    # stops at that temperature, which has the prior for few errors.
    bounds = max(center - 2, min(center, 0)), min(center + 2, np.log(MAX_TEMPERATURE))
    search = optimize.minimize_scalar(
        lambda t: np.square(compute_residuals(t)).sum(), bounds=bounds
    )
    residuals = np.stack([compute_residuals(t) for t in (search.x, 0.0, np.inf)])
    gram_matrix = residuals @ residuals.T
    # The uniform component has at least the weight of half a sample.
    min_weights = np.array([0, 0, 0.5 / (data.size + 1)])
    result = optimize.minimize(
        lambda weights: (weights @ gram_matrix @ weights, 2 * gram_matrix @ weights),
        np.array([1.0, 0.0, 0.0]),
        method="SLSQP",
        jac=True,
        bounds=[(minimum, 1) for minimum in min_weights],
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
        tol=1e-14,
    )
    return layers.EnsembleTemperature(np.exp(search.x), np.maximum(result.x, min_weights))


def fit_isotonic(data: CalibrationData) -> layers.Calibrator:
    """Fit one isotonic regression to all classes' probabilities (Zhang et al., 2020)."""
    data = data.subsample_rows(2**23)
    probabilities = special.softmax(data.logits, axis=1)
    values, indices = np.unique(probabilities, return_inverse=True)
    indices = indices.reshape(probabilities.shape)
    counts = np.bincount(indices.ravel(), np.repeat(data.weights, data.num_classes))
    positives = np.bincount(indices[np.arange(len(data)), data.labels], data.weights, len(values))
    # Half a positive at the bottom and half a negative at the top keep the map inside (0, 1).
    # The second term keeps that visible in float32 for any number of samples.
    pseudo_count = max(0.5, 1e-6 * data.size)
    positives[0] += pseudo_count
    np.add.at(counts, [0, -1], pseudo_count)
    result = optimize.isotonic_regression(positives / counts, weights=counts)
    ends = np.stack([result.blocks[:-1], result.blocks[1:] - 1], axis=1).ravel()
    shrinkage = (_PRIOR_ERROR_COUNT / (_PRIOR_ERROR_COUNT + data.error_count)) ** 2
    return layers.Isotonic(values[ends], result.x[ends] + shrinkage * (values - result.x)[ends])


CLASS_PRESERVING_METHODS: dict[str, Callable[[CalibrationData], layers.Calibrator]] = {
    "temperature": fit_temperature_scaling,
    "ensemble_temperature": fit_ensemble_temperature,
    "isotonic": fit_isotonic,
    "margin_temperature": fit_margin_temperature,
}
