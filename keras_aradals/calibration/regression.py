"""Ridge-penalized softmax regression, for several priors and all folds in one optimization."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from keras_aradals.calibration.design import NUM_FOLDS, Design
from keras_aradals.math.solvers import minimize_loss
from keras_aradals.utils.types import Array

_TRAINING_FRACTION = 1 - 1 / NUM_FOLDS
_MAX_EVALUATIONS = 40


class _Term(NamedTuple):
    """Coefficients `stds * (whitening @ parameters)` that are added for some of the features.

    Attributes:
        stds: The prior standard deviations, of shape `(members, 1, 1, features, 1)`.
        whitening: The inverse root of the initial Hessian, of shape
            `(members, labels or 1, classes or 1, features, features)`.
    """

    feature_indices: Array
    stds: Array
    whitening: Array

    @classmethod
    def from_hessian(cls, stds: Array, feature_indices: Array, hessian: Array) -> "_Term":
        stds = stds[:, None, None, feature_indices, None]
        hessian = stds * (_TRAINING_FRACTION * hessian) * stds.swapaxes(-1, -2)
        root = np.linalg.cholesky(hessian + np.eye(len(feature_indices)))
        return cls(feature_indices, stds, np.linalg.inv(root).swapaxes(-1, -2))

    def sum_groups(self, values: Array) -> Array:
        """Sum `(members, labels, classes, ...)` over the axes along which the term is shared."""
        axes = tuple(axis for axis in (1, 2) if self.whitening.shape[axis] == 1)
        return values.sum(axis=axes, keepdims=True)


class SoftmaxRegression:
    """Minimizes `-sum(weights * log(softmax(logits)[targets] + floors))` plus normal priors.

    Each coefficient is the sum of three terms: one shared by all classes, one for each class, and
    one for each label and class. The floors bound the loss of an outlier.

    Args:
        offsets: The logits at zero coefficients, of shape `(labels, columns, rows)`.
        floors: Shape `(labels, rows)`.
        prior_stds: For each of the three terms, an array of shape `(members, features)`.
    """

    def __init__(
        self,
        design: Design,
        num_classes: int,
        offsets: Array,
        floors: Array,
        prior_stds: Sequence[Array],
    ) -> None:
        self._design, self._offsets = design, offsets.astype(np.float32)[..., None]
        num_labels, column_count, row_count, feature_count = design.features.shape
        self._member_count = len(prior_stds[0])
        self._shape = num_labels, num_classes, feature_count
        self._floors = floors.astype(np.float32)[..., None]
        is_training = design.rows.folds[..., None] != np.arange(NUM_FOLDS)
        weights = (is_training * design.rows.weights[..., None]).astype(np.float32)
        self._weights = np.tile(weights, self._member_count)
        label_offsets = column_count * np.arange(num_labels)[:, None]
        self._target_cells = (label_offsets + design.targets) * row_count + np.arange(row_count)
        self._class_features = np.flatnonzero(prior_stds[1].any(axis=0))
        self._class_design = (
            None
            if design.class_indices is None
            else self._create_class_design(design.class_indices)
        )
        self._terms = self._create_terms(prior_stds)

    def _create_class_design(self, class_indices: Array) -> sparse.csr_array:
        """Return the sparse map from `(classes * class features)` to the cells of the design."""
        count = len(self._class_features)
        values = self._design.features[0][..., self._class_features].ravel()
        columns = (class_indices.reshape(-1, 1) * count + np.arange(count)).ravel()
        row_starts = np.arange(self._offsets.size + 1) * count
        shape = self._offsets.size, self._shape[1] * count
        return sparse.csr_array((values, columns, row_starts), shape)

    def _create_terms(self, prior_stds: Sequence[Array]) -> list[_Term]:
        features, weights = self._design.features, self._design.rows.weights[:, None, :, None]
        probabilities = np.exp(self._offsets - self._offsets.max(axis=1, keepdims=True))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        terms = []
        for level, stds in enumerate(prior_stds):
            if not len(indices := np.flatnonzero(stds.any(axis=0))):
                continue
            values, variances = features.take(indices, -1), probabilities * weights.astype("f")
            if level == 0:
                values -= (probabilities * values).sum(axis=1, keepdims=True)
            else:
                variances *= 1 - probabilities
            if level and self._class_design is not None:
                hessian = self._class_design.T @ (values * variances).reshape(-1, len(indices))
                hessian = hessian.reshape(1, -1, len(indices), len(indices))
            else:
                hessian = (values * variances).swapaxes(-1, -2) @ values
            hessian = hessian.sum(axis=((0, 1), (0,), ())[level], keepdims=True, dtype=float)
            # Rounding in float32 must not leave the Hessian indefinite.
            terms.append(
                _Term.from_hessian(stds, indices, hessian * (1 + 1e-4 * np.eye(len(indices))))
            )
        return terms

    def _unpack_parameters(self, parameters: Array) -> list[Array]:
        """Return each term's coefficients in units of their prior standard deviation."""
        shapes = [(*term.whitening.shape[:-1], NUM_FOLDS) for term in self._terms]
        parts = np.split(parameters, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        return [
            t.whitening @ p.reshape(s) for t, p, s in zip(self._terms, parts, shapes, strict=True)
        ]

    def _sum_terms(self, scores: list[Array], terms: slice, shape: tuple[int, ...]) -> Array:
        """Return coefficients of shape `(*shape, members * folds)`."""
        coefficients = np.zeros((self._member_count, *shape, NUM_FOLDS), np.float32)
        for term, score in zip(self._terms[terms], scores[terms], strict=True):
            coefficients[..., term.feature_indices, :] += term.stds * score
        return np.moveaxis(coefficients, 0, -2).reshape(*shape, -1)

    def _compute_logits(self, scores: list[Array]) -> Array:
        """Return logits of shape `(labels, columns, rows, members * folds)`."""
        if self._class_design is None:
            logits = self._design.features @ self._sum_terms(scores, slice(None), self._shape)
        else:
            shared = self._sum_terms(scores, slice(1), (1, 1, self._shape[2]))
            logits = self._design.features @ shared
            for term, score in zip(self._terms[1:], scores[1:], strict=True):
                by_class = np.moveaxis(term.stds * score, 0, -2).reshape(-1, logits.shape[-1])
                logits += (self._class_design @ by_class.astype(np.float32)).reshape(logits.shape)
        logits += self._offsets
        return logits

    def _compute_loss(self, parameters: Array) -> tuple[float, Array]:
        scores = self._unpack_parameters(parameters)
        odds = self._compute_logits(scores)
        np.exp(np.clip(odds, -40, 40, out=odds), out=odds)
        totals, cells = odds.sum(axis=1), odds.reshape(-1, odds.shape[-1])
        probabilities = cells.take(self._target_cells, axis=0) / totals
        likelihoods = probabilities + self._floors
        responsibilities = self._weights * probabilities / likelihoods
        loss = -(self._weights * np.log(likelihoods)).sum(dtype=float)
        odds *= (responsibilities / totals)[:, None]
        cells[self._target_cells] = responsibilities * (probabilities - 1)

        dense_gradient, gradients = self._design.features.swapaxes(-1, -2) @ odds, []
        for index, (term, score) in enumerate(zip(self._terms, scores, strict=True)):
            if index and self._class_design is not None:
                gradient = (self._class_design.T @ cells).reshape(
                    1, self._shape[1], -1, cells.shape[1]
                )
            else:
                gradient = dense_gradient[:, :, term.feature_indices]
            gradient = np.moveaxis(gradient.reshape(*gradient.shape[:3], -1, NUM_FOLDS), 3, 0)
            gradient = term.stds * term.sum_groups(gradient) + _TRAINING_FRACTION * score
            gradients.append((term.whitening.swapaxes(-1, -2) @ gradient).ravel())
            loss += _TRAINING_FRACTION * np.vdot(score, score) / 2
        return loss, np.concatenate(gradients)

    def fit(self) -> Array:
        """Return coefficients of shape `(labels, classes, features, members, folds)`."""
        size = sum(term.whitening[..., 0].size * NUM_FOLDS for term in self._terms)
        options = {"maxfun": _MAX_EVALUATIONS, "gtol": 0.1, "ftol": 2e-5, "maxcor": 5}
        result = minimize_loss(self._compute_loss, np.zeros(size), **options)
        coefficients = self._sum_terms(self._unpack_parameters(result), slice(None), self._shape)
        return coefficients.reshape(*self._shape, -1, NUM_FOLDS)
