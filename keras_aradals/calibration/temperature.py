"""Fitting a temperature, and the probability that replaces an exact zero."""

import dataclasses

import numpy as np
from scipy import optimize

from keras_aradals.calibration.data import CalibrationData, compute_odds
from keras_aradals.math.reliability import split_row_blocks
from keras_aradals.math.solvers import minimize_loss
from keras_aradals.utils.types import Array

MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 1000.0
# The number of logits on which starting points and the probability of a zero are fitted.
SUBSAMPLE_SCORES = 2**16
# The prior's weight, in samples, that keeps adjacent coefficients of a basis close.
_SMOOTHNESS = 5.0


def fit_inverse_temperatures(data: CalibrationData, basis: Array, start: float) -> Array:
    """Return the coefficients for which `(basis @ coefficients) * logits` has the least NLL.

    A temperature below 1 is penalized as if one more row with the median margin were an error, as
    in Platt (1999). Without that prior, data with few errors gives a temperature near 0.
    """
    logits, fractions = data.logits, data.weights / data.size
    differences = np.diff(np.eye(basis.shape[1]), axis=0)
    roughness = _SMOOTHNESS / data.size * differences.T @ differences
    error_cost = data.median_margin / data.size / basis.shape[1]
    ones = np.ones(data.num_classes, np.float32)

    def compute_loss(relative: Array) -> tuple[float, Array]:
        # Both terms of the NLL must round alike, or the line search follows their difference.
        inverse = (basis @ relative * start).astype(np.float32)
        totals, moments = np.empty((2, len(logits)))
        for rows in split_row_blocks(logits):
            odds = compute_odds(logits[rows], inverse[rows, None])
            totals[rows] = odds @ ones
            moments[rows] = np.multiply(odds, logits[rows], out=odds) @ ones
        loss = fractions @ (np.log(totals) - inverse * data.label_logits)
        gradient = (fractions * (moments / totals - data.label_logits)) @ basis
        # A smooth hinge, which is 0 for a temperature of 1 or more.
        excess = np.maximum(relative * start - 1, 0)
        hinge = np.hypot(excess, 0.1)
        loss += error_cost * hinge.sum() + relative @ roughness @ relative
        return loss, (gradient + error_cost * excess / hinge) * start + 2 * roughness @ relative

    bounds = [(1 / MAX_TEMPERATURE / start, 1 / MIN_TEMPERATURE / start)] * basis.shape[1]
    return start * minimize_loss(compute_loss, np.ones(len(bounds)), bounds, gtol=1e-5, ftol=1e-9)


def fit_temperature(data: CalibrationData) -> float:
    """Return the temperature with the least penalized NLL (Guo et al., 2017)."""
    start, subsample = 1.0, data.subsample_rows(SUBSAMPLE_SCORES)
    if len(data) > 4 * len(subsample):
        start = float(np.clip(1 / fit_temperature(subsample), 0.1, 10))
    return float(1 / fit_inverse_temperatures(data, np.ones((len(data), 1)), start)[0])


def fit_robust_temperature(data: CalibrationData) -> float:
    """Return a temperature that outliers cannot move, since each row's loss is bounded."""
    floor = 1 / (data.size + 1) / data.num_classes

    def compute_loss(log_inverse: float) -> float:
        inverse = np.exp(log_inverse)
        nll = -data.weights @ np.log(data.compute_likelihoods(inverse) + floor)
        return nll + data.median_margin * max(inverse - 1, 0)

    # The loss is not convex, so a grid finds the basin first.
    grid = np.arange(-4.5, 4, 1.5) - np.log(data.median_margin)
    center = min(grid, key=compute_loss)
    bounds = center - 1.5, center + 1.5
    result = optimize.minimize_scalar(compute_loss, bounds=bounds, options={"xatol": 0.03})
    return float(np.exp(-result.x))


def replace_zeros(data: CalibrationData) -> tuple[CalibrationData, float | None]:
    """Raise the logits of exact zeros in place. Return the log-probability that they now have.

    After a temperature, it is the Krichevsky-Trofimov estimate of how often a class with the
    probability 0 is the label. It stays below the positive probabilities.
    """
    if data.logits.min() > -np.inf:
        return data, None
    zero_count = data.weights @ np.count_nonzero(np.isneginf(data.logits), axis=1)
    log_rate = np.log((data.weights @ np.isneginf(data.label_logits) + 0.5) / (zero_count + 1))
    subsample = data.subsample_rows(SUBSAMPLE_SCORES // 4)
    log_probabilities = subsample.logits - _compute_log_totals(subsample.logits)
    # A low quantile in place of the minimum ignores the residues of floating-point sums.
    limit = np.quantile(log_probabilities[log_probabilities > -np.inf], 0.01) - np.log(2)
    minimum = min(limit, log_rate)
    for _ in range(2):
        logits = subsample.logits.copy()
        _clip_log_probabilities(logits, minimum)
        temperature = fit_temperature(dataclasses.replace(subsample, logits=logits))
        minimum = max(min(limit, log_rate * temperature), -87.0)
    _clip_log_probabilities(data.logits, minimum)
    return dataclasses.replace(data), float(minimum)


def _compute_log_totals(logits: Array) -> Array:
    return np.log(np.exp(logits) @ np.ones((logits.shape[1], 1), np.float32))


def _clip_log_probabilities(logits: Array, minimum: float) -> None:
    for rows in split_row_blocks(logits):
        lower_bounds = np.minimum(np.float32(minimum) + _compute_log_totals(logits[rows]), 0)
        np.maximum(logits[rows], lower_bounds, out=logits[rows])
