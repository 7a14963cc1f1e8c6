"""What is stored for each sample: a sorted table on the host, and a hash table on the device."""

import dataclasses
import enum
from typing import Self

import numpy as np
from keras import ops

from keras_aradals.backend import native
from keras_aradals.data.hashing import HASH_VERSION, split_key_words
from keras_aradals.utils.types import Array, Tensor

# The bin of a sample that has no rank, and the index of a key that the table lacks.
UNRANKED = MISSING = -1
# A look-up reads this many entries. With one key a bucket, 6e-11 of the buckets hold more.
_BUCKET_SIZE = 12


class Recurrence(enum.IntEnum):
    """Whether the latest pass had the samples of the pass before. State files store the values."""

    SEEN_ONCE = -1
    CHANGING = 0
    RECURRING = 1
    VARYING_SHAPES = 2


@dataclasses.dataclass(frozen=True)
class SampleTable:
    """The training samples or the validation samples.

    Attributes:
        keys: Their hashes or ids, as sorted, distinct uint64.
        bins: Their int16 bins, or `UNRANKED`.
        ranked_after: The number of epochs after which the attacked weights were taken, or 0.
        teacher: Their teacher distributions, of shape `(samples, width)`. Zeros mean none.
        hash_version: The version of the hash that made `keys`.
    """

    keys: Array = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    bins: Array = dataclasses.field(default_factory=lambda: np.zeros(0, np.int16))
    ranked_after: int = 0
    recurrence: Recurrence = Recurrence.SEEN_ONCE
    teacher: Array | None = None
    hash_version: int = HASH_VERSION

    @property
    def is_trackable(self) -> bool:
        return self.recurrence in (Recurrence.SEEN_ONCE, Recurrence.RECURRING)

    def find_indices(self, keys: Array) -> Array:
        """Return the index of each of `keys`, or `MISSING`."""
        if not len(self.keys):
            return np.full(len(keys), MISSING)
        indices = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        return np.where(self.keys[indices] == keys, indices, MISSING)

    def get_bins(self, keys: Array) -> Array:
        return np.append(self.bins, np.int16(UNRANKED))[self.find_indices(keys)]

    def reindex(self, keys: Array) -> Self:
        """Return the table of the distinct `keys`, with the values that this table has for them."""
        keys, teacher = np.unique(keys), self.teacher
        if teacher is not None:
            teacher = np.pad(teacher, ((0, 1), (0, 0)))[self.find_indices(keys)]
        return dataclasses.replace(self, keys=keys, bins=self.get_bins(keys), teacher=teacher)


def build_hash_table(keys: Array, capacity: int) -> dict[str, Array]:
    """Return the constants for `look_up_samples`. Their shapes depend only on `capacity`."""
    words = split_key_words(keys)
    buckets = words[:, 0] % capacity
    order = np.argsort(buckets)
    entries = np.zeros((capacity + _BUCKET_SIZE, 3), np.int32)
    entries[: len(order)] = np.column_stack([words[order], order + 1])
    sizes = np.bincount(buckets, minlength=capacity)
    return {"bucket_starts": (sizes.cumsum() - sizes).astype(np.int32), "entries": entries}


def look_up_samples(constants: dict[str, Tensor], keys: Tensor) -> Tensor:
    """Return the index plus 1 of each row of int32 `keys`, or 0 for an unknown key."""
    starts = constants["bucket_starts"]
    starts = native.take_rows(starts, keys[:, :1] % ops.shape(starts)[0])
    entries = native.take_rows(
        constants["entries"], starts + ops.arange(_BUCKET_SIZE, dtype="int32")
    )
    is_match = ops.equal(entries[..., 0], keys[:, :1]) & ops.equal(entries[..., 1], keys[:, 1:])
    return ops.sum(ops.where(is_match, entries[..., 2], 0), axis=1)
