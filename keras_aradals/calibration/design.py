"""The design matrices of the default calibrator, on a sample of the rows and classes.

Arrays have the shape `(labels, columns, rows, ...)`. A column is a class or, with many classes, a
rank: the top classes exactly, and one random class for each stratum of the lower ranks.
"""

from typing import NamedTuple

import numpy as np

from keras_aradals.calibration.basis import compute_basis
from keras_aradals.calibration.data import CalibrationData
from keras_aradals.math.reliability import split_row_blocks
from keras_aradals.utils.types import Array

NUM_FOLDS = 4
MAX_DENSE_CLASSES = 24
_EXACT_RANKS, _STRATUM_COUNT = 5, 4
_MIN_ROWS, _MAX_CELLS = 1000, 2**19
# Segmentation is fitted on at most this many positions for each image, or else `_MIN_POSITIONS`.
_POSITIONS_PER_SAMPLE, _MIN_POSITIONS = 100, 5000


class RowSample(NamedTuple):
    """The rows of the fit, in arrays of shape `(labels, rows)`.

    Attributes:
        indices: Each row's index in the `CalibrationData`.
        weights: The data's weights, divided by the probability that the row was sampled.
        folds: Each row's fold in the cross-validation.
    """

    indices: Array
    weights: Array
    folds: Array


class Design(NamedTuple):
    """The inputs of the regression.

    Attributes:
        features: Shape `(labels, columns, rows, features)`: the basis, then any matrix inputs.
        log_counts: The log of the number of classes that each cell represents.
        class_indices: Each cell's class, in shape `(columns, rows)`, or None if that is its column.
        targets: The column of each row's true class, in shape `(labels, rows)`.
    """

    features: Array
    log_counts: Array
    class_indices: Array | None
    targets: Array
    rows: RowSample

    def expand_to_cells(self, values: Array) -> Array:
        """Convert `(labels, classes)` to a shape that broadcasts to `(labels, columns, rows)`."""
        return values[..., None] if self.class_indices is None else values[:, self.class_indices]


def sample_rows(data: CalibrationData, temperature: float) -> RowSample:
    column_count = data.num_classes
    if column_count > MAX_DENSE_CLASSES:
        column_count = _EXACT_RANKS + _STRATUM_COUNT + 1
    max_rows = max(_MAX_CELLS // (data.num_labels * column_count), _MIN_ROWS // 4)
    if data.sample_indices is not None:
        sample_count = int(data.sample_indices.max()) + 1
        max_rows = min(max_rows, max(_POSITIONS_PER_SAMPLE * sample_count, _MIN_POSITIONS))
    likelihoods = data.compute_likelihoods(1 / temperature)
    indices, weights = _sample_by_priority(data, likelihoods, max_rows)
    if data.sample_indices is not None:
        return RowSample(indices, weights, data.sample_indices[indices] % NUM_FOLDS)
    # Stratified folds would share the noise in the class counts, and so favor fitting that noise.
    folds = np.random.default_rng(0).permutation(indices.shape[1]) % NUM_FOLDS
    return RowSample(indices, weights, np.broadcast_to(folds, indices.shape))


def create_design(
    data: CalibrationData, rows: RowSample, input_scale: float, feature_count: int, is_dense: bool
) -> Design:
    """Compute the basis. The features beyond it are the matrix inputs, one for each class."""
    class_indices, counts = None, np.ones((1, 1, 1), np.float32)
    if is_dense:
        logits, targets = data.logits[rows.indices].transpose(0, 2, 1), data.labels[rows.indices]
    else:
        class_indices, counts, targets = _sample_classes(data, rows.indices[0])
        logits = data.logits[rows.indices, class_indices][None]
    logits = np.ascontiguousarray(logits) * np.float32(input_scale)
    features, matrix_inputs = compute_basis(logits, feature_count, 1, counts)
    if feature_count > features.shape[-1]:
        shape = (*logits.shape, data.num_classes)
        repeated = np.broadcast_to(matrix_inputs.transpose(0, 2, 1)[:, None], shape)
        features = np.concatenate([features, repeated], axis=-1)
    log_counts = np.log(np.maximum(counts, np.float32(1e-20)))
    return Design(features, log_counts, class_indices, targets, rows)


def _sample_by_priority(
    data: CalibrationData, likelihoods: Array, max_rows: int
) -> tuple[Array, Array]:
    """Return row indices and unbiased weights for each label, by priority sampling.

    A row that is predicted correctly with high confidence hardly affects the fit, so a few such
    rows represent all. Errors and rare classes are always retained, up to `max_rows`.
    """
    rows = np.arange(len(data)).reshape(-1, data.num_labels).T
    weights, labels = data.weights[rows], data.labels[rows]
    class_sizes = np.stack([np.bincount(row)[row] for row in labels])
    importance = np.sqrt(10 * (1.002 - likelihoods[rows])) + 20 / class_sizes
    importance *= weights / weights.mean()
    count = min(max(int(np.minimum(importance, 1).sum(axis=1).max()), _MIN_ROWS), max_rows)
    if count >= rows.shape[1]:
        return rows, weights
    priorities = importance / (1 - np.random.default_rng(0).random(rows.shape))
    order = np.argpartition(-priorities, count, axis=1)
    threshold = np.take_along_axis(priorities, order[:, count : count + 1], axis=1)
    weights = weights * np.maximum(1, threshold / np.maximum(importance, 1e-300))
    rows, weights = (np.take_along_axis(v, order[:, :count], axis=1) for v in (rows, weights))
    return rows, weights


def _sample_classes(data: CalibrationData, rows: Array) -> tuple[Array, Array, Array]:
    """Return `Design.class_indices`, the number of classes in each cell, and `Design.targets`.

    The last column holds the true class where that is not among the exact ranks.
    """
    edges = np.geomspace(_EXACT_RANKS, data.num_classes, _STRATUM_COUNT + 1).round().astype(int)
    edges = np.concatenate([np.arange(_EXACT_RANKS), edges])
    ranks = np.random.default_rng(0).integers(edges[:-1], edges[1:], (len(rows), len(edges) - 1))
    classes, label_ranks = np.empty((len(rows), len(edges)), int), np.empty(len(rows), int)
    for block in split_row_blocks(np.broadcast_to(0, (len(rows), data.num_classes))):
        order = np.argsort(-data.logits[rows[block]], axis=1)
        label_ranks[block] = (order == data.labels[rows[block], None]).argmax(axis=1)
        last_ranks = np.maximum(label_ranks[block], _EXACT_RANKS)
        classes[block] = np.take_along_axis(order, np.c_[ranks[block], last_ranks], axis=1)
    is_exact = label_ranks < _EXACT_RANKS
    holds_label = (edges[:-1, None] <= label_ranks) & (label_ranks < edges[1:, None])
    counts = np.vstack([np.diff(edges)[:, None] - (holds_label & ~is_exact), ~is_exact])
    targets = np.where(is_exact, label_ranks, len(edges) - 1)
    return np.ascontiguousarray(classes.T), counts[None].astype(np.float32), targets[None]
