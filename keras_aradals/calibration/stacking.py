"""Fitting `method="auto"`: softmax regressions, stacked with cross-validated weights."""

import numpy as np

from keras_aradals.calibration import diagnostics
from keras_aradals.calibration.basis import BASIS_NAMES, MIN_BASIS_SIZE
from keras_aradals.calibration.data import CalibrationData
from keras_aradals.calibration.design import (
    MAX_DENSE_CLASSES,
    Design,
    RowSample,
    create_design,
    sample_rows,
)
from keras_aradals.calibration.members import Member, get_prior_stds, list_members
from keras_aradals.calibration.mixture import (
    compute_outlier_likelihoods,
    fit_mixture_weights,
    predict_out_of_fold,
)
from keras_aradals.calibration.regression import SoftmaxRegression
from keras_aradals.calibration.stacked_layer import StackedCalibrator
from keras_aradals.calibration.temperature import SUBSAMPLE_SCORES, fit_robust_temperature
from keras_aradals.utils.types import Array

_BIAS, _LINEAR = BASIS_NAMES.index("bias"), BASIS_NAMES.index("linear")
# The logit offset that takes a class out of the fit.
_MASKED = -30.0
_MAX_VALIDATION_SCORES = 2**21


def fit_stacked_calibrator(
    data: CalibrationData, class_prior: Array | None, is_misnumbered: bool
) -> StackedCalibrator:
    """Fit every member by cross-validation, and weight them by their out-of-fold likelihood."""
    base_rates = data.class_rates if class_prior is None else class_prior[None]
    # By Bayes's rule, these biases convert from the held-out class distribution to the prior.
    prior_biases = np.log(base_rates / data.class_rates)
    subsample = data.subsample_rows(SUBSAMPLE_SCORES)
    temperature = fit_robust_temperature(subsample)
    input_scale = _compute_input_scale(subsample, temperature)
    names, rows = _list_feature_names(data), sample_rows(data, temperature)
    design = create_design(
        data, rows, input_scale, len(names), data.num_classes <= MAX_DENSE_CLASSES
    )
    members = list_members(data.num_classes, data.num_labels, is_misnumbered)
    class_offsets = _compute_class_offsets(data, class_prior, is_misnumbered)
    slope = 1 / (temperature * input_scale)
    coefficients = _fit_members(data, design, members, slope, class_offsets, prior_biases)
    slope = max(float(coefficients[0, 0, _LINEAR, 0].mean()), 1e-3 * slope)
    temperature = 1 / (slope * input_scale)

    # The uncalibrated model is the first member.
    coefficients = np.pad(coefficients, [(0, 0)] * 3 + [(1, 0), (0, 0)])
    coefficients[:, :, _LINEAR, 0] = 1 / input_scale
    coefficients[:, :, _BIAS] += prior_biases[..., None, None]
    if design.class_indices is not None:
        # A sampled softmax underestimates the loss of noisy biases, so validation uses all classes.
        order = np.random.default_rng(0).permutation(rows.indices.shape[1])
        rows = RowSample(*(v[:, order[: _MAX_VALIDATION_SCORES // data.num_classes]] for v in rows))
        design = create_design(data, rows, input_scale, len(names), is_dense=True)
    probabilities = predict_out_of_fold(design, coefficients, class_offsets)
    weights = fit_mixture_weights(data, design, probabilities, members)

    preserves_class = is_misnumbered
    if data.num_labels == 1 and not is_misnumbered:
        mixture = probabilities[0] @ weights[:-1] + weights[-1] * data.class_rates.T
        validation = data.take_rows(rows.indices[0]), rows.weights[0], mixture.T
        diagnostics.check_informative(*validation, temperature)
        if class_prior is None and data.sample_indices is None:
            diagnostics.check_label_shift(*validation)
        elif class_prior is None:
            preserves_class = diagnostics.may_lower_iou(*validation)

    used_indices = np.flatnonzero(weights[:-1])
    basis, matrix = np.split(
        coefficients.mean(axis=-1)[..., used_indices], [len(BASIS_NAMES)], axis=2
    )
    arrays = [basis.reshape(-1, *basis.shape[2:]), base_rates]
    if matrix.any():
        arrays.append(matrix[0].transpose(1, 0, 2).reshape(base_rates.size, -1))
    biases = basis[:, :, _BIAS] @ weights[used_indices]
    biases = biases[0] - biases.mean() if len(biases) == 1 else biases[:, 1] - biases[:, 0]
    layer = StackedCalibrator(
        *(temperature, biases, weights[-1], input_scale, weights[used_indices]),
        shapes=[array.shape for array in arrays],
        preserves_class=preserves_class,
    )
    layer.set_weights(arrays)
    return layer


def _list_feature_names(data: CalibrationData) -> list[str]:
    if data.sample_indices is not None:
        return list(BASIS_NAMES[:MIN_BASIS_SIZE])
    has_matrix = 2 < data.num_classes <= MAX_DENSE_CLASSES
    return [*BASIS_NAMES, *["matrix"] * (has_matrix * data.num_classes)]


def _fit_members(
    data: CalibrationData,
    design: Design,
    members: list[Member],
    slope: float,
    class_offsets: Array,
    prior_biases: Array,
) -> Array:
    """Return the coefficients of `SoftmaxRegression`, with a prior centered on a linear `slope`."""
    prior_stds = get_prior_stds(members, _list_feature_names(data))
    offsets = slope * design.features[..., _LINEAR] + design.log_counts
    offsets = offsets + design.expand_to_cells(class_offsets + prior_biases)
    if has_prior := prior_biases.any():
        # The model may be calibrated for the prior already. A shared feature fits that fraction.
        cells = np.broadcast_to(design.expand_to_cells(prior_biases), offsets.shape).astype("f")
        design = design._replace(features=np.concatenate([design.features, cells[..., None]], -1))
        prior_stds = [np.c_[s, np.full(len(s), level == 0)] for level, s in enumerate(prior_stds)]
    floors = compute_outlier_likelihoods(data, design) / (data.size + 1)
    coefficients = SoftmaxRegression(design, data.num_classes, offsets, floors, prior_stds).fit()
    coefficients[:, :, _LINEAR] += slope
    if has_prior:
        coefficients[:, :, _BIAS] += prior_biases[..., None, None] * coefficients[:, :, -1]
        return coefficients[:, :, :-1]
    return coefficients


def _compute_input_scale(data: CalibrationData, temperature: float) -> float:
    """Return the factor on the logits from which the basis is computed.

    It is the inverse temperature, unless a large bias makes that so small that the logits would
    no longer span the knots.
    """
    logits = np.maximum(data.logits, -1e4)
    spread = np.sqrt((logits - logits.mean(axis=1, keepdims=True)).var(axis=0).mean())
    return max(1 / temperature, 2 / max(float(spread), 2))


def _compute_class_offsets(
    data: CalibrationData, class_prior: Array | None, is_misnumbered: bool
) -> Array:
    """Return the biases that take probabilities in deployment to the held-out distribution."""
    counts = data.class_counts
    if class_prior is not None:
        return np.maximum(np.log(np.maximum(counts, 1e-30) / data.size / class_prior), _MASKED)
    if data.num_labels > 1:
        return np.zeros(counts.shape)
    return _MASKED * diagnostics.check_absent_classes(data, is_silent=is_misnumbered)[None]
