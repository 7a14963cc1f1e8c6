"""Fitting the network that maps OOD features to a log temperature, by cross-validation in NumPy.

Augmented copies supply the NLL to minimize. Clean samples are the constraint: their probabilities
are already calibrated, and must stay about as they are.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, special

from keras_aradals.calibration.data import normalize_weights
from keras_aradals.calibration.input_temperature_layer import (
    InputDependentTemperature,
    TemperatureNetwork,
    compute_distance_log_temperatures,
)
from keras_aradals.math.solvers import minimize_loss
from keras_aradals.utils.types import Array

_NUM_FOLDS, _MAX_COLUMNS = 3, 24
_UNIT_COUNT, _MAX_ITERATIONS, _WEIGHT_DECAY, _INITIAL_BIAS = 8, 100, 7.0, -2.0
# The clean NLL may rise by this fraction plus this amount.
_RELATIVE_NLL_INCREASE, _ABSOLUTE_NLL_INCREASE = 0.018, 2e-4
# The fractions of that budget that the fit aims to use, in turn, until the checks pass.
_BUDGET_FRACTIONS = (0.7, 0.5, 0.3, 0.1)
# The distance term may use this multiple of such a fraction, since the offset recovers some.
_DISTANCE_BUDGET_FACTOR = 1.2
# The penalties on the clean samples' squared excess over the budget and mean change of confidence.
_EXCESS_WEIGHT, _GAP_WEIGHT = 20.0, 2000.0
# In-distribution samples compensate for the others by a log temperature of at least this. A lower
# one would also sharpen the shifted samples that resemble a harmless augmentation.
_MIN_OFFSET = -0.15
# The offset moves every sample, so it takes smaller steps than the other parameters.
_OFFSET_SCALE = 0.2
# The clean ECE, if the probabilities before this temperature are taken as the truth.
_MAX_CALIBRATION_ERROR, _BIN_COUNT = 0.004, 15
# A rare class's total probability may change by this fraction, plus one sample.
_MAX_RATE_CHANGE = 0.02
# The copies' NLL must fall by this many standard errors, and by this fraction.
_MIN_GAIN_Z_SCORE, _MIN_RELATIVE_GAIN = 2.0, 0.01


class _PooledLogits(NamedTuple):
    """Sorted logits of shape `(columns, 1 + copies, samples)`. Low ranks are pooled into means.

    Attributes:
        column_sizes: The number of classes in each column.
        label_logits: The logit of the true class, of shape `(1 + copies, samples)`.
    """

    logits: Array
    column_sizes: Array
    label_logits: Array

    @classmethod
    def from_logits(cls, logits: Array, labels: Array) -> Self:
        logits, num_classes = logits - logits.max(axis=2, keepdims=True), logits.shape[2]
        ends = np.unique(np.geomspace(1, num_classes, _MAX_COLUMNS).round().astype(int))
        starts, sizes = np.r_[0, ends[:-1]], np.diff(ends, prepend=0).astype(logits.dtype)
        pooled = np.add.reduceat(-np.sort(-logits, axis=2), starts, axis=2) / sizes
        return cls(np.moveaxis(pooled, 2, 0).copy(), sizes, logits[:, range(len(labels)), labels])

    def take_samples(self, mask: Array) -> "_PooledLogits":
        logits = self.logits.compress(mask, axis=2)
        return _PooledLogits(logits, self.column_sizes, self.label_logits[:, mask])

    def apply_temperatures(self, log_temperatures: Array | float) -> tuple[Array, Array, Array]:
        """Return each row's NLL, confidence, and expected logit under its probabilities."""
        inverse = np.exp(-np.asarray(log_temperatures, self.logits.dtype))
        odds = np.exp(np.maximum(self.logits * inverse, -60))
        totals, moments = (
            np.tensordot(self.column_sizes, v, 1) for v in (odds, odds * self.logits)
        )
        return np.log(totals) - inverse * self.label_logits, 1 / totals, moments / totals

    def soften_clean_labels(self) -> Self:
        """Label the clean samples with their probabilities, which have no sampling noise."""
        expected_logits = self.apply_temperatures(0.0)[2]
        return self._replace(label_logits=np.r_[expected_logits[:1], self.label_logits[1:]])


def fit_temperature_layer(
    logits: Array, ood_features: Array, labels: Array, weights: Array
) -> InputDependentTemperature | None:
    """Return the layer, or None if out-of-fold rows show no gain or too high a clean cost.

    Args:
        logits: Calibrated logits of shape `(1 + copies, samples, classes)`, the clean ones first.
        ood_features: The out-of-fold outputs of `OODFeatures` for the same rows.
        labels: Shape `(samples,)`, as `weights`.
    """
    weights, folds = normalize_weights(weights), np.arange(len(labels)) % _NUM_FOLDS
    rows, fractions = _PooledLogits.from_logits(logits, labels), weights / weights.sum()
    soft_rows, (nll, confidence, _) = rows.soften_clean_labels(), rows.apply_temperatures(0.0)
    entropy = soft_rows.apply_temperatures(0.0)[0][0]
    max_nll_increase = _RELATIVE_NLL_INCREASE * fractions @ nll[0] + _ABSOLUTE_NLL_INCREASE
    flat_features = np.concatenate(ood_features)

    def compute_distance_terms(slope: float) -> Array:
        return compute_distance_log_temperatures(flat_features, slope).reshape(nll.shape)

    def compute_divergence(log_temperatures: Array) -> float:
        return fractions @ (soft_rows.apply_temperatures(log_temperatures)[0][0] - entropy)

    slopes = np.linspace(0, 1, 41, dtype=logits.dtype)
    slope_costs = np.array([compute_divergence(compute_distance_terms(s)) for s in slopes])
    for fraction in _BUDGET_FRACTIONS:
        budget = fraction * max_nll_increase
        slope = float(slopes[slope_costs <= _DISTANCE_BUDGET_FACTOR * budget].max())
        terms, networks = compute_distance_terms(slope), []
        for fold in range(_NUM_FOLDS):
            mask = folds != fold
            training = soft_rows.take_samples(mask), ood_features[:, mask], terms[:, mask]
            networks.append(_fit_network(*training, weights[mask], budget, fraction, fold))
        outputs = [n.compute_log_temperatures(flat_features).reshape(nll.shape) for n in networks]
        terms = terms + np.choose(folds, outputs)

        new_nll, new_confidence, _ = rows.apply_temperatures(terms)
        if not _has_gain(weights * nll[1:].sum(axis=0), weights * new_nll[1:].sum(axis=0)):
            return None
        expected, observed = compute_divergence(terms), fractions @ (new_nll[0] - nll[0])
        if (
            _preserves_nll(expected, observed, max_nll_increase)
            and _preserves_confidence(confidence[0], new_confidence[0], fractions)
            and _preserves_base_rates(logits[0], weights, terms[0])
        ):
            return InputDependentTemperature(*_merge_networks(networks), slope, name="doubt")
    return None


def _fit_network(
    rows: _PooledLogits,
    ood_features: Array,
    distance_terms: Array,
    weights: Array,
    budget: float,
    budget_fraction: float,
    seed: int,
) -> TemperatureNetwork:
    """Fit what is added to `distance_terms`, so that the clean NLL rises by about `budget`."""
    weights, copy_count = weights / weights.sum(), len(ood_features) - 1
    inputs = ood_features.reshape(distance_terms.size, -1)
    scale, input_size = inputs.std(axis=0) + 0.05, inputs.shape[1]
    inputs = inputs / scale
    initial_nll, initial_confidence, _ = rows.apply_temperatures(0.0)
    decay = _WEIGHT_DECAY / budget_fraction * (weights @ weights)
    ends = np.cumsum([input_size * _UNIT_COUNT, _UNIT_COUNT, _UNIT_COUNT])

    def unpack_parameters(parameters: Array) -> TemperatureNetwork:
        """The parameters are the offset, the output bias, and then those that decay."""
        kernel, bias, output_kernel, skip_kernel = np.split(parameters[2:], ends)
        arrays = kernel.reshape(input_size, -1), bias, output_kernel, skip_kernel
        return TemperatureNetwork(*arrays, parameters[1], _OFFSET_SCALE * parameters[0])

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        network = unpack_parameters(parameters.astype(inputs.dtype))
        hidden = np.tanh(inputs @ network.hidden_kernel + network.hidden_bias)
        outputs = hidden @ network.output_kernel + inputs @ network.skip_kernel
        outputs = outputs.reshape(distance_terms.shape) + network.output_bias
        log_temperatures = distance_terms + np.logaddexp(0, outputs) + network.offset
        nll, confidence, expected_logits = rows.apply_temperatures(log_temperatures)
        changes = (nll - initial_nll) @ weights
        excess = max(changes[0] / budget - 1, 0)
        gap = (confidence[0] - initial_confidence[0]) @ weights
        loss = changes[1:].mean() + changes[0] + _EXCESS_WEIGHT * budget * excess**2
        loss += _GAP_WEIGHT * gap**2 + decay / 2 * parameters[2:] @ parameters[2:]

        row_gradient = rows.label_logits - expected_logits
        row_gradient[1:] /= copy_count
        row_gradient[0] *= 1 + 2 * _EXCESS_WEIGHT * excess
        row_gradient[0] += 2 * _GAP_WEIGHT * gap * confidence[0] * expected_logits[0]
        row_gradient *= weights * np.exp(-log_temperatures)
        output_gradient = (row_gradient * special.expit(outputs)).ravel()
        unit_gradient = output_gradient[:, None] * network.output_kernel * (1 - hidden**2)
        gradients = [
            (inputs.T @ unit_gradient).ravel(),
            unit_gradient.sum(axis=0),
            output_gradient @ hidden,
            output_gradient @ inputs,
        ]
        scalars = [_OFFSET_SCALE * row_gradient.sum(), output_gradient.sum()]
        return loss, np.append(scalars, np.concatenate(gradients) + decay * parameters[2:])

    random = np.random.default_rng(seed)
    hidden_weights = random.normal(0, 1.5 / np.sqrt(input_size), (input_size + 1) * _UNIT_COUNT)
    # From a start that costs the clean samples much, the first steps saturate the softplus at 0.
    scalars = [_MIN_OFFSET / _OFFSET_SCALE, _INITIAL_BIAS]
    start = np.concatenate([scalars, hidden_weights, np.zeros(_UNIT_COUNT + input_size)])
    bounds = [(scalars[0], 0)] + [(-10, 10)] * (len(start) - 1)
    network = unpack_parameters(minimize_loss(compute_loss, start, bounds, maxiter=_MAX_ITERATIONS))
    hidden_kernel, skip_kernel = network.hidden_kernel / scale[:, None], network.skip_kernel / scale
    return network._replace(hidden_kernel=hidden_kernel, skip_kernel=skip_kernel)


def _merge_networks(networks: list[TemperatureNetwork]) -> TemperatureNetwork:
    """Return one network whose result is the mean of theirs."""
    kernels, biases, output_kernels, skip_kernels, *scalars = zip(*networks, strict=True)
    columns = linalg.block_diag(*output_kernels).T, np.transpose(skip_kernels)
    return TemperatureNetwork(np.hstack(kernels), np.hstack(biases), *columns, *np.array(scalars))


def _has_gain(losses_before: Array, losses_after: Array) -> bool:
    gains = losses_before - losses_after
    noise = _MIN_GAIN_Z_SCORE * gains.std() * np.sqrt(len(gains))
    return bool(gains.sum() > max(noise, _MIN_RELATIVE_GAIN * losses_before.sum()))


def _preserves_nll(expected_increase: float, observed_increase: float, limit: float) -> bool:
    """The observed increase is noisy. It has half the weight, unless it is a decrease."""
    average = (expected_increase + observed_increase) / 2
    return max(average, expected_increase + min(observed_increase, 0)) <= limit


def _preserves_confidence(before: Array, after: Array, fractions: Array) -> bool:
    bins, changes = (after * _BIN_COUNT).astype(int), fractions * (after - before)
    # Each bin's squared gap is debiased by its sampling variance.
    squared_gaps = np.bincount(bins, changes) ** 2 - np.bincount(bins, changes**2)
    return bool(np.sqrt(squared_gaps.clip(0)).sum() <= _MAX_CALIBRATION_ERROR)


def _preserves_base_rates(logits: Array, weights: Array, log_temperatures: Array) -> bool:
    """A higher temperature moves rows towards the uniform, which must not inflate a rare class."""
    before, after = (
        weights @ special.softmax(logits * inverse, axis=1)
        for inverse in (1, np.exp(-log_temperatures, dtype=np.float32)[:, None])
    )
    is_rare = before < before.mean() / 4
    return bool((np.abs(after - before) <= _MAX_RATE_CHANGE * before + 1)[is_rare].all())
