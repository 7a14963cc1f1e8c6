"""The headline metrics of a model, or of several training runs of it, in float64 on the host."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_aradals.data.batches import Batch, Batches
from keras_aradals.math.reliability import Reliability
from keras_aradals.math.stability import compute_sample_variances
from keras_aradals.metrics.calibration import compute_gaps, sum_confidence_bins
from keras_aradals.metrics.ordered import (
    compute_ace,
    compute_aurc,
    compute_risk_coverage,
    sum_confidence_cells,
)
from keras_aradals.metrics.scores import compute_brier_scores, compute_log_losses
from keras_aradals.metrics.sums import get_weights, sum_by_bin
from keras_aradals.models.outputs import check_model
from keras_aradals.predictions.base import Predictions, ReadOptions
from keras_aradals.predictions.model import ModelReader
from keras_aradals.tasks.batch import UNKNOWN_CLASS, PredictionBatch
from keras_aradals.utils.types import Array

# NumPy's cost for each call dominates small batches, so they are merged up to these limits.
BLOCK_SCORES, _MAX_PENDING_BATCHES = 2**20, 256


def list_runs(model: Any) -> list[Any]:
    """Return a model, or a list of training runs of one, as a validated list."""
    runs = list(model) if isinstance(model, list | tuple) else [model]
    if not runs:
        raise ValueError("At least one model is required. Received: an empty list.")
    for run in runs:
        check_model(run)
    return runs


def check_same_outputs(runs: Sequence[Predictions]) -> None:
    """Refuse runs that differ in their task, their shape or the order of their columns."""
    outputs = [(run.task.name, run.scores.shape, run.columns) for run in runs]
    if any(output != outputs[0] for output in outputs):
        raise ValueError(
            "All runs must have the same task, and the same classes in the same order. "
            f"Received: (task, shape, columns) = {outputs!r:.300}."
        )


class RunReader:
    """Converts batches to blocks of predictions, as a list with one entry for each run."""

    def __init__(self, runs: Any, options: ReadOptions) -> None:
        self._readers = [ModelReader(run, options) for run in list_runs(runs)]
        self.task: Any = None
        self._pending: list[list[Predictions]] = []

    def read_batch(self, batch: Batch) -> Iterator[list[Predictions]]:
        """Yield the blocks that `batch` completes. Images are never merged, to keep `inputs`."""
        for runs in zip(*(reader.read_batch(batch) for reader in self._readers), strict=False):
            check_same_outputs(runs)
            self.task = runs[0].task
            if self._pending and self._pending[0][0].prediction_shape != runs[0].prediction_shape:
                yield from self.flush()
            self._pending.append(list(runs))
            if len(runs[0].prediction_shape) < 2:
                self._pending[-1] = [dataclasses.replace(run, inputs=None) for run in runs]
            is_full = len(self._pending) >= min(
                _MAX_PENDING_BATCHES, BLOCK_SCORES / runs[0].scores.size
            )
            if is_full or len(runs[0].prediction_shape) >= 2:
                yield from self.flush()

    def flush(self) -> Iterator[list[Predictions]]:
        pending, self._pending = self._pending, []
        if pending:
            yield [Predictions.concatenate(batches) for batches in zip(*pending, strict=True)]


class MetricAccumulator:
    """Sums the metrics of the first of several runs, and the variance over all of them.

    An out-of-scope sample counts as an error, and is excluded from the NLL and the Brier score.
    """

    def __init__(self) -> None:
        self._bin_sums: Any = 0.0
        self._cell_sums: Any = 0.0
        self._score_sums: Any = 0.0
        self._variance_sum: float | None = None

    def add(self, runs: Sequence[PredictionBatch]) -> Array | None:
        """Add a block of rows with weights of 0 or 1. Return each row's variance over the runs."""
        batch = runs[0]
        self._bin_sums += sum_confidence_bins(batch)
        self._cell_sums += sum_confidence_cells(batch, [compute_gaps(batch), ~batch.correct])
        scores = [compute_log_losses(batch), compute_brier_scores(batch)]
        is_unknown = (batch.labels == UNKNOWN_CLASS).astype(np.intp)
        self._score_sums += sum_by_bin(batch, scores, is_unknown, 2)[:, 0]
        if len(runs) == 1:
            return None
        variances = compute_sample_variances(np.array([run.probabilities for run in runs]))
        self._variance_sum = (self._variance_sum or 0.0) + float(variances @ get_weights(batch))
        return variances

    def compute_risk_coverage(self) -> dict[str, Array]:
        counts, _, errors = self._cell_sums[:, ::-1]
        return compute_risk_coverage(counts, errors)

    def compute_metrics(self) -> dict[str, Any]:
        """Return accuracy, ece, ace, nll, brier and aurc, and for several runs, variance."""
        if not np.ndim(self._score_sums) or not self._score_sums[0]:
            raise ValueError(
                "At least one prediction must have a class as its label. Received: only labels "
                "that are ignored, masked or equal to `unknown_label`."
            )
        (counts, gaps, errors), (num_scored, nll, brier) = self._cell_sums, self._score_sums
        metrics = {
            "accuracy": self._bin_sums[2].sum() / counts.sum(),
            "ece": Reliability.from_sums(*self._bin_sums).compute_ece(),
            "ace": compute_ace(counts, gaps),
            "nll": nll / num_scored,
            "brier": brier / num_scored,
            "aurc": compute_aurc(counts[::-1], errors[::-1], counts[::-1]),
        }
        if self._variance_sum is not None:
            metrics["variance"] = self._variance_sum / counts.sum()
        return {name: float(value) for name, value in metrics.items()}


def score_batches(reader: RunReader, batches: Batches) -> dict[str, Any]:
    """Return `MetricAccumulator.compute_metrics` for the predictions on `batches`."""
    accumulator = MetricAccumulator()
    for batch in batches:
        for runs in reader.read_batch(batch):
            accumulator.add(runs)
    for runs in reader.flush():
        accumulator.add(runs)
    return accumulator.compute_metrics()
