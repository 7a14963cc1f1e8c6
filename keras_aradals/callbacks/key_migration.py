"""Rekeying the ranks of state versions 1 and 2, whose keys are hashes computed on the host."""

import dataclasses

import keras
import numpy as np

from keras_aradals.backend import native
from keras_aradals.callbacks.sample_table import MISSING, SampleTable
from keras_aradals.data.hashing import HASH_VERSION, compute_host_hashes
from keras_aradals.utils.types import Array, Nest


class KeyMigration:
    """Pairs old with new keys during one pass, for which it copies the inputs to the host."""

    def __init__(self, model: keras.Model, old_table: SampleTable) -> None:
        self._model, self._old_table = model, old_table
        self._keys: list[Array] = []
        self._old_indices: list[Array] = []

    def migrate_inputs(self, inputs: list[Nest], keys: Array) -> SampleTable:
        """Return the table of one call's samples, given its batches of inputs and their keys."""
        arrays = (keras.tree.map_structure(native.to_local_array, x) for x in inputs)
        old_keys = np.concatenate([compute_host_hashes(x) for x in arrays])
        indices = self._old_table.find_indices(native.all_gather(old_keys, self._model))
        is_known = indices != MISSING
        self._keys.append(native.all_gather(keys, self._model)[is_known])
        self._old_indices.append(indices[is_known])
        return self._build_table(self._keys[-1], self._old_indices[-1])

    def build_full_table(self) -> SampleTable:
        """Return the table of all known samples of the pass."""
        return self._build_table(np.concatenate(self._keys), np.concatenate(self._old_indices))

    def _build_table(self, keys: Array, old_indices: Array) -> SampleTable:
        keys, first = np.unique(keys, return_index=True)
        bins = self._old_table.bins[old_indices[first]]
        return dataclasses.replace(self._old_table, keys=keys, bins=bins, hash_version=HASH_VERSION)
