"""Reservoir sampling of inputs from a stream of batches, which can be read only once."""

from collections.abc import Iterable, Iterator

import keras
import numpy as np

from keras_aradals.data.batches import Batch, count_rows, take_rows
from keras_aradals.utils.types import Array, Nest

_MAX_BYTES = 2**29


class ReservoirSampler:
    """Gives each row a uniform random key, and retains the rows with the smallest keys.

    Rows whose weights are all 0 are skipped. `capacity` is lowered to fit in 512 MB.
    """

    def __init__(self, capacity: int = 3000) -> None:
        self._capacity, self._random = capacity, np.random.default_rng(0)
        # Each chunk holds keys, row indices and inputs.
        self._chunks: list[tuple[Array, Array, Nest]] = []
        self._input_shapes: set[tuple[tuple[int, ...], ...]] = set()
        self._row_count, self._max_key = 0, 1.0

    def sample_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield `batches` unchanged, adding each."""
        for batch in batches:
            self.add(batch)
            yield batch

    def add(self, batch: Batch) -> None:
        leaves, count = keras.tree.flatten(batch.x), count_rows(batch.x)
        self._input_shapes.add(tuple(leaf.shape[1:] for leaf in leaves))
        if len(self._input_shapes) > 1:
            self._chunks = []
            return
        row_bytes = sum(leaf.nbytes for leaf in leaves) // count
        self._capacity = min(self._capacity, max(1, _MAX_BYTES // row_bytes))
        keys = self._random.random(count)
        has_weight = batch.weights is None or batch.weights.reshape(count, -1).any(axis=1)
        rows = np.flatnonzero((keys < self._max_key) & has_weight)
        if len(rows):
            self._chunks.append((keys[rows], self._row_count + rows, take_rows(batch.x, rows)))
        self._row_count += count
        if sum(len(chunk[0]) for chunk in self._chunks) > 1.25 * self._capacity:
            self._max_key = np.sort(np.concatenate([c[0] for c in self._chunks]))[self._capacity]
            # In place, so that each chunk's memory is released before the next is copied.
            for index, chunk in enumerate(self._chunks):
                self._chunks[index] = take_rows(chunk, chunk[0] < self._max_key)
            self._chunks = [chunk for chunk in self._chunks if len(chunk[0])]

    def get_sample(self) -> tuple[Array, Nest]:
        """Return shuffled row indices and their inputs, which are None if batch shapes differ."""
        if not self._chunks:
            return np.zeros(0, int), None
        chunk = keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *self._chunks)
        self._chunks = [chunk]
        return take_rows(chunk[1:], np.argsort(chunk[0])[: self._capacity])
