"""Attacking the samples of one pass as their batches arrive, and binning them by distance."""

import warnings
from collections.abc import Hashable, Iterable

import keras
import numpy as np

from keras_aradals.attacks.queue import AttackQueue, PoolResult, get_signature
from keras_aradals.backend import native
from keras_aradals.callbacks.sample_table import SampleTable
from keras_aradals.math.binning import assign_bins_by_order
from keras_aradals.models.outputs import NonFiniteOutputError
from keras_aradals.utils.progress import Progress
from keras_aradals.utils.types import Array, Nest

# The attack is compiled for each input shape.
_MAX_SHAPE_COUNT = 8


class RankingPass:
    """Feeds batches to `queue`. A diverged model ends the attack without an error.

    Attributes:
        has_many_shapes: Whether the attack stopped because the inputs have too many shapes.
    """

    def __init__(self, model: keras.Model, queue: AttackQueue, progress: Progress) -> None:
        self._model, self._queue, self._progress = model, queue, progress
        self._signatures: set[Hashable] = set()
        self._keys = [np.zeros(0, np.uint64)]
        self._distances, self._margins = [np.zeros(0, np.float32)], [np.zeros(0, np.float32)]
        self.has_many_shapes = self._has_diverged = False

    def add_inputs(self, x: Nest, keys: Array) -> None:
        self._signatures.add(get_signature(x))
        self.has_many_shapes = len(self._signatures) > _MAX_SHAPE_COUNT
        if not (self.has_many_shapes or self._has_diverged):
            self._keys.append(keys)
            self._store_results(self._queue.add(x))
        self._progress.add(len(keys))

    def _store_results(self, results: Iterable[PoolResult]) -> None:
        try:
            for result in results:
                self._distances.append(result.distance)
                self._margins.append(result.margin)
        except NonFiniteOutputError:
            self._has_diverged = True

    def finish_ranking(self, num_bins: int) -> SampleTable | None:
        """Return the bins of the attacked samples of all processes, or None after a failure."""
        if not (self.has_many_shapes or self._has_diverged):
            self._store_results(self._queue.flush())
        self._progress.close()
        flags = np.array([self.has_many_shapes, self._has_diverged], np.int32)
        failures = native.all_gather(flags, self._model).reshape(-1, 2).any(axis=0)
        self.has_many_shapes = bool(failures[0])
        if failures.any():
            return None
        keys, distances, margins = (
            native.all_gather(np.concatenate(parts), self._model)
            for parts in (self._keys, self._distances, self._margins)
        )
        if len(keys) and not np.isfinite(distances).any():
            warnings.warn(
                "The attack changed no prediction, so ARAdaLS ranks the samples by their logit "
                "margins. Give it a stronger attack, or check that the model depends on its input.",
                stacklevel=2,
            )
        # Margins order the samples with equal distances, such as those that were not flipped.
        return rank_samples(keys, num_bins, distances, margins)


def rank_samples(keys: Array, num_bins: int, *scores: Array) -> SampleTable:
    """Bin the distinct `keys` in ascending order of `scores[0]`. Further `scores` break ties."""
    keys, first = np.unique(keys, return_index=True)
    order = np.lexsort([values[first] for values in reversed(scores)])
    return SampleTable(keys, assign_bins_by_order(order, num_bins).astype(np.int16))
