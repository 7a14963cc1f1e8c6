"""Reading arrays and batched datasets as a stream of NumPy batches."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_aradals.backend import native
from keras_aradals.utils.progress import Progress
from keras_aradals.utils.types import Array, Nest

_ARRAY_BATCH_SIZE = 256


class Batch(NamedTuple):
    x: Nest
    y: Nest = None
    weights: Nest = None


def to_numpy(values: Nest) -> Nest:
    """Convert tensors, data frames and lists of numbers to arrays. Arrays are not copied."""
    if values is None:
        return None
    if isinstance(values, dict):
        return {name: to_numpy(value) for name, value in values.items()}
    if isinstance(values, list | tuple) and any(np.ndim(v) and _is_array(v) for v in values[:1]):
        return (tuple if isinstance(values, tuple) else list)(map(to_numpy, values))
    return native.to_local_array(values)


def to_tensors(values: Nest) -> Nest:
    return keras.tree.map_structure(
        lambda leaf: None if leaf is None else keras.ops.convert_to_tensor(leaf), values
    )


def is_text(values: Array) -> bool:
    return values.dtype.kind in "OSU"


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape")


def is_dataset(x: Any) -> bool:
    """Return whether `x` yields batches, as opposed to holding arrays."""
    if isinstance(x, keras.utils.PyDataset):
        return True
    if isinstance(x, list) and x and isinstance(x[0], tuple):
        return any(map(_is_array, keras.tree.flatten(x[0])))
    return isinstance(x, Iterable) and not (
        _is_array(x) or isinstance(x, list | tuple | dict | str)
    )


def count_rows(values: Nest) -> int:
    """Return the length of the first axis, which all arrays in `values` must share."""
    sizes = {len(leaf) if leaf.ndim else -1 for leaf in keras.tree.flatten(values)}
    if len(sizes) != 1 or -1 in sizes:
        shapes = keras.tree.map_structure(lambda leaf: str(leaf.shape), values)
        raise ValueError(
            f"All arrays must have one row for each sample. Received: shapes {shapes}."
        )
    return sizes.pop()


def take_rows(values: Nest, rows: slice | Array) -> Nest:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else leaf[rows], values)


def check_finite(x: Nest) -> None:
    for leaf in keras.tree.flatten(x):
        if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            raise ValueError(
                f"Inputs must be finite. Received: {leaf[~np.isfinite(leaf)][0]} in an input of "
                f"shape {leaf.shape[1:]}. Fill in or drop the samples with NaN or infinite values."
            )


def validate_sample_weights(weights: Nest) -> Array:
    """Return float weights of shape `(samples,)`, or as given if there is one for each position."""
    weights = np.asarray(weights)
    if weights.dtype.kind not in "biuf" or weights.ndim == 0:
        raise ValueError(
            f"Sample weights must be one number for each sample. Received: {weights!r:.200}."
        )
    if weights.size == len(weights):
        weights = weights.reshape(-1).astype(float)
    if not (valid := np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(
            f"Sample weights must be finite and at least 0. Received: {weights[~valid][0]}."
        )
    return weights


class Batches:
    """Arrays, a batched `tf.data.Dataset`, a `PyDataset` or any iterable of batches.

    Labelled batches carry sample weights only if they are `weighted`, and refuse them otherwise.

    Attributes:
        size: The number of samples, if it is known before they are read.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        labelled: bool = False,
        weighted: bool = False,
    ) -> None:
        self.size: int | None = None
        self._labelled, self._weighted = labelled, weighted
        if x is None:
            raise ValueError("Inputs are needed. Pass `x`, as arrays or a batched dataset.")
        if not is_dataset(x):
            self._source: Any = Batch(*map(to_numpy, (x, y, sample_weight)))
            self.size = count_rows([part for part in self._source if part is not None])
        elif y is not None:
            raise ValueError("A dataset yields its own labels. Leave `y` out.")
        elif sample_weight is not None:
            raise ValueError("A dataset yields its own weights. Leave `sample_weight` out.")
        elif _is_infinite(x):
            raise ValueError("The dataset is infinite. Remove `repeat()`, or `take()` a part.")
        else:
            self._source = x

    def __iter__(self) -> Iterator[Batch]:
        is_empty = True
        for batch in self._iterate_source():
            if self._labelled and batch.y is None:
                raise ValueError("Labels are needed. Pass `y`, or a dataset of `(x, y)` batches.")
            if self._labelled and not self._weighted and batch.weights is not None:
                raise ValueError(
                    "The dataset yields sample weights, which would be ignored here. "
                    "Map it to `(x, y)` batches."
                )
            if count_rows([part for part in batch if part is not None]):
                is_empty = False
                if self._weighted and batch.weights is not None:
                    yield batch._replace(weights=validate_sample_weights(batch.weights))
                else:
                    yield batch
        if is_empty:
            raise ValueError("The data holds no samples. Pass at least one.")

    def _iterate_source(self) -> Iterator[Batch]:
        source = self._source
        if self.size is not None:
            for start in range(0, self.size, _ARRAY_BATCH_SIZE):
                yield take_rows(source, slice(start, start + _ARRAY_BATCH_SIZE))
            return
        if isinstance(source, keras.utils.PyDataset):
            source = map(source.__getitem__, range(source.num_batches))
        for item in source:
            yield Batch(*map(to_numpy, keras.utils.unpack_x_y_sample_weight(item)))


def iterate_with_progress(
    batches: Batches, verbose: int, title: str = "Predicting"
) -> Iterator[Batch]:
    progress = Progress(title, batches.size, verbose)
    for batch in batches:
        yield batch
        progress.add(count_rows(batch.x))
    progress.close()


def _is_infinite(dataset: Any) -> bool:
    if isinstance(dataset, keras.utils.PyDataset):
        return dataset.num_batches is None
    # -1 is tf.data.INFINITE_CARDINALITY.
    return hasattr(dataset, "cardinality") and int(dataset.cardinality()) == -1
