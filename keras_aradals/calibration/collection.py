"""Collecting a stream of predictions as `CalibrationData`, in bounded memory for segmentation."""

import dataclasses

import numpy as np
from scipy import sparse

from keras_aradals.calibration.data import CalibrationData, compute_odds, normalize_weights
from keras_aradals.math.reliability import split_row_blocks
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Array

# The numbers of pixels or tokens, and of their logits, that are retained at most.
_MAX_POSITIONS, _MAX_POSITION_SCORES = 2**17, 2**23
_MIN_PROBABILITY = float(np.finfo(np.float32).tiny)


class DataCollector:
    """Retains every prediction, or for segmentation a uniform sample of the positions."""

    def __init__(self) -> None:
        # Each chunk holds logits, labels, weights and sample indices.
        self._chunks: list[list[Array]] = []
        self._random, self._sampling_rate = np.random.default_rng(0), 1.0
        self._sample_count, self._num_labels, self._has_positions = 0, 1, False

    def add(self, batch: PredictionBatch) -> None:
        self._num_labels = batch.task.num_labels
        self._has_positions = batch.task.has_positions
        rows = np.arange(len(batch.scores))
        if batch.weights is not None and self._num_labels == 1:
            rows = np.flatnonzero(batch.weights)
        if self._has_positions:
            rows = self._sample_positions(rows, batch.num_classes)
        weights = np.ones(len(rows)) if batch.weights is None else batch.weights[rows]
        sample_indices = self._sample_count + rows // batch.predictions_per_sample
        logits = _compute_logits(batch, rows)
        self._chunks.append([logits, batch.labels[rows], weights, sample_indices])
        self._sample_count += batch.num_samples

    def _sample_positions(self, rows: Array, num_classes: int) -> Array:
        """Return a Bernoulli sample of `rows`. Halve the rate for all chunks if it does not fit."""
        capacity = min(_MAX_POSITIONS, _MAX_POSITION_SCORES // num_classes)
        while sum(len(c[1]) for c in self._chunks) + self._sampling_rate * len(rows) > capacity:
            self._sampling_rate /= 2
            chunk = [np.concatenate(arrays) for arrays in zip(*self._chunks, strict=True)]
            if chunk:
                is_retained = self._random.random(len(chunk[1])) < 0.5
                self._chunks = [[array[is_retained] for array in chunk]]
        count = self._random.binomial(len(rows), self._sampling_rate)
        return np.sort(self._random.choice(rows, count, replace=False))

    def get_data(self) -> CalibrationData:
        """Return the rows. A probability of exactly 0 has the logit -inf."""
        logits, labels, weights, sample_indices = (
            np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
            for arrays in zip(*self._chunks, strict=True)
        )
        self._chunks = []
        if not weights.any():
            raise ValueError(
                "At least one sample weight must be above zero. Received: only zeros or ignored "
                "labels. Check `sample_weight` and `ignore_class`."
            )
        data = CalibrationData(logits, labels, normalize_weights(weights), self._num_labels)
        if not self._has_positions:
            return data
        weights = data.weights / _estimate_design_effect(data, sample_indices)
        return dataclasses.replace(data, weights=weights, sample_indices=sample_indices)


def _compute_logits(batch: PredictionBatch, rows: Array) -> Array:
    """Return float32 logits with the maximum 0 in each row, and -inf for a probability of 0."""
    logits = np.empty((len(rows), batch.num_classes), np.float32)
    for block in split_row_blocks(logits) if len(rows) else ():
        scores = batch.scores[rows[block]]
        logits[block] = PredictionBatch.from_class_scores(scores, batch.from_logits).logits
        if not batch.from_logits:
            logits[block][scores <= _MIN_PROBABILITY] = -np.inf
        elif scores.max() <= 1e-3:
            # These are log-probabilities, which `Logits` clips at the smallest float32.
            logits[block][np.abs(scores - np.log(_MIN_PROBABILITY)) < 1e-4] = -np.inf
            logits[block][scores == -np.inf] = -np.inf
    return logits


def _estimate_design_effect(data: CalibrationData, sample_indices: Array) -> float:
    """Return how many positions of one sample carry the information of one independent row.

    It is the cluster-robust variance of the sum of the residuals over its independent variance.
    """
    residuals = compute_odds(data.logits, np.float32(1))
    residuals /= residuals @ np.ones((data.num_classes, 1), np.float32)
    residuals[np.arange(len(data)), data.labels] -= 1
    clusters = sparse.csr_array((data.weights, (sample_indices, np.arange(len(data)))))
    sums, sizes = clusters @ residuals, clusters.sum(axis=1)
    cluster_count = np.count_nonzero(sizes)
    # The mean is shrunk, so that a single sample does not appear to have no variance.
    mean = sums.sum(axis=0) / data.size * (1 - 1 / cluster_count)
    variance = np.square(sums - sizes[:, None] * mean).sum()
    independent_variance = data.weights**2 @ np.einsum("ij,ij->i", residuals, residuals)
    effect = variance / max(independent_variance, 1e-30)
    return float(np.clip(effect, 1, max(1, data.size / cluster_count)))
