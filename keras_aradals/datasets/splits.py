"""A dataset's training, validation and test splits, and their batches."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import xxhash

from keras_aradals.datasets.split_names import SPLIT_NAMES
from keras_aradals.tasks.batch import UNKNOWN_CLASS
from keras_aradals.utils.types import Array

BATCH_SIZE = 256
# The number of input values that an evaluation batch holds at most, unless it has one sample.
_MAX_BATCH_VALUES = 2**24


@dataclasses.dataclass(frozen=True)
class Split:
    """Labelled samples whose inputs are read on demand.

    Attributes:
        read_inputs: Maps row indices of the source to inputs.
        rows: This split's row indices in the source.
        labels: Class indices of shape `(samples,)`, multi-hot rows or masks.
        source_name: The directory, array or split that the rows come from.
        groups: A data frame of group attributes with one row a sample, or None.
    """

    read_inputs: Callable[[Array], Array]
    rows: Array
    labels: Array
    source_name: str = ""
    groups: Any = None

    @classmethod
    def from_arrays(cls, x: Array, y: Array, source_name: str = "", groups: Any = None) -> Self:
        return cls(x.__getitem__, np.arange(len(y)), y, source_name, groups)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.read_inputs(self.rows[:1]).shape[1:]

    def part(self, indices: Array) -> Self:
        """Return the samples that `indices`, or a boolean mask, select."""
        groups = None if self.groups is None else self.groups.iloc[indices].reset_index(drop=True)
        rows, labels = self.rows[indices], self.labels[indices]
        return dataclasses.replace(self, rows=rows, labels=labels, groups=groups)

    def arrays(self) -> tuple[Array, Array]:
        """Return all inputs and labels."""
        return self.read_inputs(self.rows), self.labels

    def sample(self, size: int) -> Self:
        """Return a seeded random subset of at most `size` samples, in their original order."""
        return self.part(np.sort(np.random.default_rng(0).permutation(len(self))[:size]))

    def map_inputs(self, transform: Callable[[Array], Array]) -> Self:
        return dataclasses.replace(self, read_inputs=lambda rows: transform(self.read_inputs(rows)))

    def to_batches(
        self, size: int | None = None, shuffle_seed: int | None = None
    ) -> keras.utils.PyDataset:
        """Return `(x, y)` batches, which are shuffled in each epoch if there is a seed."""
        max_size = _MAX_BATCH_VALUES // int(np.prod(self.sample_shape))
        return _SplitBatches(self, size or int(np.clip(max_size, 1, BATCH_SIZE)), shuffle_seed)


class Splits(NamedTuple):
    """A dataset. A source without named splits is all `train`.

    Attributes:
        class_names: In the order of the class indices. Multi-hot rows and masks may have none.
        max_pixel_value: The value that maps to 255 in image files of more than 8 bits.
    """

    train: Split
    validation: Split | None
    test: Split | None
    class_names: list[str]
    max_pixel_value: float | None = None

    @classmethod
    def from_dict(cls, splits: dict[str, Split], class_names: list[str]) -> "Splits":
        train = splits.get("train", Split.from_arrays(np.zeros(0), np.zeros(0, int)))
        return cls(train, splits.get("validation"), splits.get("test"), class_names)

    @property
    def parts(self) -> dict[str, Split]:
        """The splits that have samples, by name."""
        splits = (self.train, self.validation, self.test)
        return {name: split for name, split in zip(SPLIT_NAMES, splits, strict=True) if split}

    @property
    def held_out(self) -> Split | None:
        """The test split, or else the validation split."""
        return self.validation if self.test is None else self.test

    @property
    def evaluation_split(self) -> Split:
        return self.held_out or self.train

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.evaluation_split.sample_shape

    @property
    def is_single_label(self) -> bool:
        return self.evaluation_split.labels.ndim == 1

    def _map_splits(self, transform: Callable[[Split], Split]) -> "Splits":
        splits: dict[str, Any] = {name: transform(split) for name, split in self.parts.items()}
        return self._replace(**splits)

    def map_inputs(self, transform: Callable[[Array], Array]) -> "Splits":
        return self._map_splits(lambda split: split.map_inputs(transform))

    def reindex_classes(self, indices: Sequence[int] | Array, class_names: list[str]) -> "Splits":
        """Move class `i` to `indices[i]`. Labels that are `UNKNOWN_CLASS` stay so."""
        lookup = np.append(np.asarray(indices, int), UNKNOWN_CLASS)
        data = self._map_splits(lambda s: dataclasses.replace(s, labels=lookup[s.labels]))
        return data._replace(class_names=class_names)

    def divided(self, validation_fraction: float, test_fraction: float, seed: int) -> "Splits":
        """Fill each missing split with a seeded fraction of `train`.

        With no held-out split and a `test_fraction` of 0, the result has no test split.
        """
        if not self.train:
            names = " and ".join(split.source_name for split in self.parts.values())
            raise ValueError(f"The data must have a training split. Received: only {names}.")
        if self.validation is not None and self.test is not None:
            return self
        order = np.random.default_rng(seed).permutation(len(self.train))
        fractions = {"validation": validation_fraction}
        if self.held_out is None and test_fraction:
            fractions["test"] = test_fraction
        splits: dict[str, Any] = {"test": self.held_out}
        for name, fraction in fractions.items():
            size = round(fraction * len(self.train))
            if not 0 < size < len(order):
                raise ValueError(
                    f"Each split needs at least one sample. Received: --{name}_fraction={fraction} "
                    f"for {len(self.train)} samples."
                )
            splits[name], order = self.train.part(np.sort(order[:size])), order[size:]
        return self._replace(train=self.train.part(np.sort(order)), **splits)

    def training_pair(self, fraction: float, seed: int) -> tuple[Split, Split]:
        """Return the training and validation splits of `divided(fraction, 0, seed)`."""
        splits = self.divided(fraction, 0, seed).parts
        return splits["train"], splits["validation"]

    def compute_fingerprint(self) -> dict[str, str]:
        """Hash each split's inputs and labels. Run directories store the result."""
        hashes: dict[str, str] = {}
        for name, split in self.parts.items():
            inputs = xxhash.xxh3_128(str(self.sample_shape).encode())
            for start in range(0, len(split), BATCH_SIZE):
                inputs.update(split.read_inputs(split.rows[start : start + BATCH_SIZE]).tobytes())
            labels = xxhash.xxh3_128(split.labels.astype("<i8").tobytes())
            hashes |= {f"{name} inputs": inputs.hexdigest(), f"{name} labels": labels.hexdigest()}
        return hashes


class _SplitBatches(keras.utils.PyDataset):
    def __init__(self, split: Split, size: int, shuffle_seed: int | None) -> None:
        super().__init__()
        self._split, self._size = split, size
        self._random = None if shuffle_seed is None else np.random.default_rng(shuffle_seed)
        self._order: Any = np.arange(len(split))
        self.on_epoch_end()

    def __len__(self) -> int:
        return -(-len(self._split) // self._size)

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        split, indices = self._split, self._order[index * self._size : (index + 1) * self._size]
        return split.read_inputs(split.rows[indices]), split.labels[indices]

    def on_epoch_end(self) -> None:
        if self._random is not None:
            self._order = self._random.permutation(len(self._split))
