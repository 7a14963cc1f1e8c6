"""Estimating the accuracy on unlabelled inputs.

In distribution, the mean calibrated confidence is the accuracy. Out of distribution a multiclass
model stays confident, but its predictions concentrate in a few classes. If the true class
distribution is unchanged, the fraction of predictions that has moved must be wrong.
"""

import numpy as np

from keras_aradals.monitoring.profile import ReferenceProfile
from keras_aradals.monitoring.statistics import SampleStatistics

# In standard deviations: the feature shift that is ignored, and the one at which moved
# predictions count in full.
_MIN_SHIFT, _FULL_SHIFT = 0.03, 0.2
_NUM_STANDARD_ERRORS = 1.5
# The largest fraction that the feature shift alone takes off the estimate.
_MAX_SHIFT_LOSS = 0.1
# An input-dependent temperature has already taken the rest of the loss off the confidence.
_INPUT_TEMPERATURE_FACTOR = 2 / 3
_NUM_PERMUTATIONS = 50


def estimate_accuracy(profile: ReferenceProfile, new: SampleStatistics) -> float:
    accuracy = float(new.accuracy_sum) / new.num_samples
    if not profile.task.is_single_label:
        return accuracy
    shift = _compute_feature_shift(profile.statistics, new)
    # Without a feature shift, moved predictions indicate label shift and no errors.
    moved = _compute_excess_variation(profile.statistics, new) * min(1.0, shift / _FULL_SHIFT)
    loss = 1 - (1 - moved) * (1 - _MAX_SHIFT_LOSS * np.tanh(shift / 2))
    if profile.metadata.has_input_temperature:
        loss *= _INPUT_TEMPERATURE_FACTOR
    return float(accuracy * (1 - loss))


def _compute_feature_shift(reference: SampleStatistics, new: SampleStatistics) -> float:
    """Return how far the mean distances are from those expected for the predicted classes."""
    # Each class gets one pseudo-sample at the overall mean, in case it was never predicted.
    counts = 1 + reference.class_counts
    class_means = (reference.class_distance_sums + reference.mean_distances) / counts[:, None]
    fractions = new.class_counts / new.num_samples
    gap = np.abs(new.mean_distances - fractions @ class_means).mean()
    standard_error = np.sqrt(fractions**2 @ (1 / counts) + 1 / new.num_samples)
    return max(0.0, gap - _MIN_SHIFT - _NUM_STANDARD_ERRORS * standard_error)


def _compute_excess_variation(reference: SampleStatistics, new: SampleStatistics) -> float:
    """Return the total variation distance of the predicted classes, beyond its null mean."""
    counts = np.rint(new.class_counts).astype(int)
    pooled = counts + np.rint(reference.class_counts).astype(int)
    # With many classes, even two samples of one distribution have very different counts.
    random = np.random.default_rng(0)
    permuted = random.multivariate_hypergeometric(pooled, new.num_samples, _NUM_PERMUTATIONS)
    counts = np.vstack([counts, permuted])
    differences = counts / new.num_samples - (pooled - counts) / reference.num_samples
    distances = np.abs(differences).sum(axis=1) / 2
    null_mean = distances[1:].mean()
    return max(0.0, distances[0] - null_mean) / max(1 - null_mean, 0.1)
