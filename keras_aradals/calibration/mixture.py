"""Weighting the default calibrator's members by their out-of-fold likelihood."""

import numpy as np
from scipy import special

from keras_aradals.calibration.data import CalibrationData
from keras_aradals.calibration.design import NUM_FOLDS, Design
from keras_aradals.calibration.members import Member
from keras_aradals.utils.types import Array

# Below this floor, a sigmoid's output would round to 1 in float32.
MIN_FLOOR = 1e-6
# The Dirichlet prior's parameters for the uncalibrated model and for the base rates.
_IDENTITY_PSEUDO_COUNT, _FLOOR_PSEUDO_COUNT = 3.0, 0.1
# With this many errors the uncalibrated model's pseudo-count doubles, and with fewer it grows on.
_FEW_ERRORS = 10.0
# A member's pseudo-count falls by a factor of e for this many nats behind the best member.
_PSEUDO_COUNT_DECAY = 15.0
_MIN_MEMBER_WEIGHT, _MAX_NEWTON_STEPS = 0.005, 50


def predict_out_of_fold(design: Design, coefficients: Array, class_offsets: Array) -> Array:
    """Return probabilities of shape `(labels, classes, rows, members)` for a dense design."""
    logits = np.empty((*design.features.shape[:3], coefficients.shape[3]), np.float32)
    for fold in range(NUM_FOLDS):
        is_test = (design.rows.folds == fold)[:, None, :, None]
        np.copyto(logits, design.features @ coefficients[..., fold].copy(), where=is_test)
    logits += class_offsets[..., None, None].astype(np.float32)
    return special.softmax(logits, axis=1)


def compute_outlier_likelihoods(data: CalibrationData, design: Design) -> Array:
    """Return the base rate of each row's class, estimated without that row."""
    counts, weights = data.class_counts + 1, data.weights[design.rows.indices]
    class_counts = np.take_along_axis(counts, data.labels[design.rows.indices], axis=1)
    return (class_counts - weights) / (counts.sum(axis=1, keepdims=True) - weights)


def fit_mixture_weights(
    data: CalibrationData, design: Design, probabilities: Array, members: list[Member]
) -> Array:
    """Return the weights of the uncalibrated model, of `members`, and last of the base rates."""
    likelihoods = np.take_along_axis(probabilities, design.targets[:, None, :, None], axis=1)
    likelihoods = likelihoods.reshape(design.targets.size, -1).astype(float)
    outlier_likelihoods = compute_outlier_likelihoods(data, design).reshape(-1, 1)
    row_weights = design.rows.weights.ravel()
    scores = row_weights @ np.log(likelihoods + outlier_likelihoods / (data.size + 1))
    identity_count = _IDENTITY_PSEUDO_COUNT * (1 + _FEW_ERRORS / max(data.error_count, 1))
    pseudo_counts = np.array([identity_count, *(m.pseudo_count for m in members)])
    pseudo_counts *= np.exp((scores - scores.max()) / _PSEUDO_COUNT_DECAY) + 0.01
    # For segmentation only the best is used, since each member costs a copy of the masks' logits.
    is_used = (scores == scores.max()) | (data.sample_indices is None)
    weights = np.zeros(len(scores) + 1)
    weights[np.append(is_used, True)] = _maximize_posterior(
        np.hstack([likelihoods[:, is_used], outlier_likelihoods]),
        row_weights,
        np.append(pseudo_counts[is_used], _FLOOR_PSEUDO_COUNT),
    )
    weights[:-1] *= weights[:-1] >= _MIN_MEMBER_WEIGHT * weights[:-1].sum()
    weights[-1] = max(weights[-1], MIN_FLOOR)
    return weights / weights.sum()


def _maximize_posterior(likelihoods: Array, row_weights: Array, pseudo_counts: Array) -> Array:
    """Maximize `row_weights @ log(likelihoods @ w) + pseudo_counts @ log(w)` on the simplex.

    Newton's method, since EM needs thousands of steps where the members nearly agree.
    """
    weights, total = pseudo_counts / pseudo_counts.sum(), row_weights.sum() + pseudo_counts.sum()
    for _ in range(_MAX_NEWTON_STEPS):
        # In relative steps. `total` is the Lagrange multiplier of the simplex.
        responsibilities = likelihoods * weights / (likelihoods @ weights)[:, None]
        gradient = row_weights @ responsibilities + pseudo_counts - total * weights
        hessian = responsibilities.T * row_weights @ responsibilities + np.diag(pseudo_counts)
        step = np.linalg.solve(hessian, gradient)
        weights = weights * (1 + step / max(1, -step.min() / 0.9))
        if gradient @ step < 1e-4:
            break
    return weights
