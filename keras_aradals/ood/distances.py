"""Mahalanobis distances of hidden features from their in-distribution values (Lee et al., 2018)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_aradals.math.class_scores import get_array_namespace
from keras_aradals.ood.serialization import register_as
from keras_aradals.utils.types import Array, Tensor

_NUM_FOLDS = 5
# Standard scores are clipped, so that one feature cannot outweigh all the others.
_MAX_SCORE = 6.0
_WINSORIZED_FRACTION = 0.005
_RIDGE = 0.1
# A class mean is shrunk to the overall mean with the weight of this many samples.
_PRIOR_COUNT = 5
# A stored mean or covariance of fewer samples than these would disclose a sample's features.
_MIN_CLASS_COUNT, _MIN_COVARIANCE_COUNT = 10, 5
_NUM_DIRECTIONS, _MAX_PROJECTION = 2, 4.0
# The fields of `GaussianReference` in a monitor's file.
_STORED_KEYS = ("centre", "scale", "whitening", "typical", "spread")


class GaussianReference(NamedTuple):
    """A normal distribution for each feature group of `HiddenFeatures`.

    Its methods take features of shape `(samples, groups, width)`, as an array or a tensor.

    Attributes:
        center: Shape `(groups, width)`, as `scale`.
        whitening: Shape `(groups, width, width)`.
        distance_mean: The mean in-distribution log distance, of shape `(groups,)`.
        distance_std: Its standard deviation.
    """

    center: Array
    scale: Array
    whitening: Array
    distance_mean: Array
    distance_std: Array

    @classmethod
    def from_features(cls, features: Array) -> "GaussianReference":
        return _fit_reference(features[None])[0]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        return cls(*(arrays[key] for key in _STORED_KEYS))

    def to_arrays(self) -> dict[str, Array]:
        return dict(zip(_STORED_KEYS, self, strict=True))

    def whiten_features(self, features: Tensor) -> Tensor:
        """Return decorrelated standard scores of shape `(groups, samples, width)`."""
        xp = get_array_namespace(features)
        scores = xp.divide(xp.subtract(features, self.center), self.scale)
        scores = xp.clip(scores, -_MAX_SCORE, _MAX_SCORE)
        return xp.matmul(xp.transpose(scores, (1, 0, 2)), self.whitening)

    def compute_whitened_distances(self, whitened: Tensor) -> Tensor:
        xp = get_array_namespace(whitened)
        log_distances = xp.transpose(xp.log(1 + xp.sum(xp.square(whitened), axis=-1)))
        return xp.divide(xp.subtract(log_distances, self.distance_mean), self.distance_std)

    def compute_distances(self, features: Tensor) -> Tensor:
        """Return log distances of shape `(samples, groups)`, standardized on new clean inputs."""
        return self.compute_whitened_distances(self.whiten_features(features))


def _winsorize_features(features: Array) -> Array:
    rank = round(_WINSORIZED_FRACTION * (len(features) - 1))
    return np.clip(features, *np.sort(features, axis=0)[[rank, -1 - rank]])


def _fit_gaussian(features: Array) -> GaussianReference:
    """Fit a reference whose log distances are not standardized."""
    count, num_groups, width = features.shape
    winsorized = _winsorize_features(features)
    center = winsorized.mean(axis=0, dtype=float)
    # Rounding, which differs between backends, must not count as a deviation.
    scale = winsorized.std(axis=0, dtype=float) + 1e-3 * np.abs(center) + 1e-6
    center, scale = center.astype(np.float32), scale.astype(np.float32)
    scores = np.clip((features - center) / scale, -_MAX_SCORE, _MAX_SCORE).transpose(1, 0, 2)
    covariance = scores.transpose(0, 2, 1) @ scores / count

    # The covariances of a feature that only one sample sets are that sample's other features.
    squares = np.square(scores - np.median(scores[:, :99], axis=1, keepdims=True))
    effective_counts = squares.sum(axis=1) ** 2 / (np.square(squares).sum(axis=1) + 1e-30)
    is_common = effective_counts >= _MIN_COVARIANCE_COUNT
    covariance *= (is_common[:, :, None] & is_common[:, None, :]) | np.eye(width, dtype=bool)

    ridge = (_RIDGE + 0.3 * width / count) * np.eye(width)
    whitening = np.linalg.inv(np.linalg.cholesky(covariance + ridge)).transpose(0, 2, 1)
    arrays = center, scale, whitening, np.zeros(num_groups), np.ones(num_groups)
    return GaussianReference(*(array.astype(np.float32) for array in arrays))


def _fit_reference(feature_sets: Array) -> tuple[GaussianReference, Array]:
    """Fit a reference to `feature_sets[0]`, and whiten each set out of fold.

    A sample is closer to a reference that was fitted on it than a new sample is.
    """
    features = feature_sets[0]
    folds = np.arange(len(features)) % _NUM_FOLDS
    whitened = np.empty(feature_sets.swapaxes(1, 2).shape, np.float32)
    for fold in range(_NUM_FOLDS):
        is_test, reference = folds == fold, _fit_gaussian(features[folds != fold])
        whitened[:, :, is_test] = [reference.whiten_features(f[is_test]) for f in feature_sets]
    reference = _fit_gaussian(features)
    distances = reference.compute_whitened_distances(whitened[0])
    mean, std = distances.mean(axis=0), np.maximum(distances.std(axis=0), 0.05)
    return reference._replace(distance_mean=mean, distance_std=std), whitened


@register_as("Distances")
class MahalanobisDistances(keras.layers.Layer):
    """`GaussianReference.compute_distances` as a layer, whose weights are the reference."""

    _weight_names: tuple[str, ...] = GaussianReference._fields

    def __init__(self, shapes: Sequence[Sequence[int]], **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        for name, shape in zip(self._weight_names, shapes, strict=True):
            self.add_weight(shape=tuple(shape), initializer="ones", trainable=False, name=name)
        self.built = True

    @classmethod
    def from_arrays(cls, weights: Sequence[Array], name: str | None = None) -> Self:
        layer = cls([weight.shape for weight in weights], name=name)
        layer.set_weights(weights)
        return layer

    def call(self, features: Tensor) -> Tensor:
        reference = GaussianReference(*map(ops.convert_to_tensor, self.weights))
        return reference.compute_distances(features)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape[:2]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"shapes": [list(weight.shape) for weight in self.weights]}


@register_as("Symptoms")
class OODFeatures(MahalanobisDistances):
    """How features differ from their predicted class's mean, in shape `(samples, groups, 3)`.

    Column 0 is the standardized log distance. The others are projections on the principal
    directions of augmentation. Their sign separates blur, which lowers activations, from noise.
    """

    _weight_names = (*GaussianReference._fields, "class_means", "directions")

    @classmethod
    def from_features(
        cls, feature_sets: Array, predicted: Array, num_classes: int
    ) -> tuple[Self, Array]:
        """Return the layer, and its out-of-fold outputs for `feature_sets`.

        Args:
            feature_sets: The features of clean samples and then of each augmented copy, stacked.
            predicted: Their predicted classes, of shape `(1 + copies, samples)`.
            num_classes: The number of classes.
        """
        counts = np.bincount(predicted[0], minlength=num_classes)
        is_counted = counts[predicted[0]] >= _MIN_CLASS_COUNT
        # The other samples stay out of the overall mean too, or a subtraction would give their sum.
        centered = _winsorize_features(feature_sets[0]) * is_counted[:, None, None]
        centered[is_counted] -= centered.sum(axis=0, dtype=float) / max(is_counted.sum(), 1)
        sums = np.zeros((num_classes, *centered.shape[1:]), np.float32)
        np.add.at(sums, predicted[0], centered)
        divisors = counts[:, None, None].astype(np.float32) + _PRIOR_COUNT
        is_same_class = (predicted == predicted[0])[..., None, None]
        leave_one_out_means = sums[predicted] - is_same_class * centered
        leave_one_out_means /= divisors[predicted] - is_same_class

        reference, whitened = _fit_reference(feature_sets - leave_one_out_means)
        changes = np.concatenate(whitened[1:] - whitened[0], axis=1)
        directions = np.linalg.eigh(changes.transpose(0, 2, 1) @ changes)[1][..., -_NUM_DIRECTIONS:]
        outputs = np.stack([_compute_ood_features(reference, w, directions) for w in whitened])
        return cls.from_arrays([*reference, sums / divisors, directions], "ood_features"), outputs

    def call(self, features: Tensor, logits: Tensor) -> Tensor:  # type: ignore[override]
        *arrays, class_means, directions = map(ops.convert_to_tensor, self.weights)
        reference = GaussianReference(*arrays)
        residuals = features - ops.take(class_means, ops.argmax(logits, 1), 0)
        return _compute_ood_features(reference, reference.whiten_features(residuals), directions)

    def compute_output_shape(self, features_shape: Any, logits_shape: Any = None) -> Any:
        return (*features_shape[:2], 1 + self.weights[-1].shape[-1])


def _compute_ood_features(
    reference: GaussianReference, whitened: Tensor, directions: Tensor
) -> Tensor:
    xp = get_array_namespace(whitened)
    projections = xp.transpose(xp.matmul(whitened, directions), (1, 0, 2))
    distances = xp.expand_dims(reference.compute_whitened_distances(whitened), -1)
    return xp.concatenate([distances, _MAX_PROJECTION * xp.tanh(projections / _MAX_PROJECTION)], 2)
