"""The callback's state, and its file format.

Version 2 adds `class_totals`. Version 3 adds the teacher, the updater's state, the margin edges and
each split's `hash_version`; the keys of earlier files are migrated during their first epoch.
"""

import dataclasses
import zipfile
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from keras_aradals.callbacks.sample_table import Recurrence, SampleTable
from keras_aradals.callbacks.soft_label_updater import UpdaterState
from keras_aradals.utils.files import write_atomically
from keras_aradals.utils.types import Array, FilePath

FORMAT_VERSION = 3
_HISTORY_KEYS = ("epoch", "soft_labels", "confidence", "accuracy", "count")
SplitName = Literal["training", "validation"]
_SPLITS: tuple[SplitName, ...] = get_args(SplitName)


@dataclasses.dataclass
class CallbackState:
    """Everything that the callback has learnt, apart from its `soft_labels` variable.

    Attributes:
        ranking_epoch: The number of epochs after which the latest ranking became due, or 0.
        class_totals: The count and the weight of each class in the latest epoch, `(2, classes)`.
        margin_edges: The quantiles of that epoch's logit margins that separate the bins.
        label_frequencies: The fraction of positives of each label, in a multi-label task.
        scaled_output: The output index and `from_logits` of the final logit scaling, if any.
        path: The file that the state was loaded from, until the end of the next `fit()`.
    """

    updater: UpdaterState = dataclasses.field(default_factory=UpdaterState.create)
    history: dict[str, list[Any]] = dataclasses.field(
        default_factory=lambda: {name: [] for name in _HISTORY_KEYS}
    )
    tables: dict[SplitName, SampleTable] = dataclasses.field(
        default_factory=lambda: {split: SampleTable() for split in _SPLITS}
    )
    ranking_epoch: int = 0
    num_classes: int = 0
    class_totals: Array = dataclasses.field(default_factory=lambda: np.zeros((2, 0)))
    margin_edges: Array = dataclasses.field(default_factory=lambda: np.zeros(0, np.float32))
    label_frequencies: Array = dataclasses.field(default_factory=lambda: np.zeros(0))
    scaled_output: tuple[Any, ...] = ()
    path: Path | None = None

    def create_other_data_error(self) -> ValueError:
        return ValueError(
            f"{self.path} was saved from other data, or from data that was prepared differently. "
            "Train on the same data, or leave the file out to start afresh."
        )


def write_state(path: FilePath, state: CallbackState, soft_labels: Array) -> None:
    arrays: dict[str, Any] = {
        "aradals_state_version": FORMAT_VERSION,
        "soft_labels": soft_labels,
        "ranking": state.ranking_epoch,
        "num_classes": state.num_classes,
        "class_totals": state.class_totals,
        "margin_edges": state.margin_edges,
        "label_frequencies": state.label_frequencies,
        "scaled_output": np.array(state.scaled_output, int),
        **{f"history/{name}": np.array(values) for name, values in state.history.items()},
        **{f"updater/{name}": value for name, value in state.updater._asdict().items()},
    }
    for split, table in state.tables.items():
        arrays[f"{split}/keys"], arrays[f"{split}/bins"] = table.keys, table.bins
        arrays[f"{split}/ranking"] = table.ranked_after
        arrays[f"{split}/repeats"] = int(table.recurrence)
        arrays[f"{split}/hash_version"] = table.hash_version
        if table.teacher is not None:
            arrays[f"{split}/teacher"] = table.teacher
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def read_state(path: FilePath, num_bins: int) -> tuple[CallbackState, Array]:
    """Return the state and the soft labels in the file at `path`."""
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        version = int(arrays["aradals_state_version"])
        if 1 <= version <= FORMAT_VERSION:
            state, soft_labels = _parse_arrays(arrays, version), arrays["soft_labels"]
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is truncated, damaged, or not a state file of ARAdaLS ({error}). "
            "Use another copy, or delete it to start afresh."
        ) from error
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade keras_aradals."
        )
    if len(soft_labels) != num_bins:
        raise ValueError(
            f"{path} holds {len(soft_labels)} bins, and the callback has {num_bins}. "
            f"Pass `num_bins={len(soft_labels)}`."
        )
    state.path = path
    return state, soft_labels


def read_ranks(path: FilePath, num_bins: int) -> CallbackState:
    """Return a new state that has only the ranks of the file at `path`."""
    saved, _ = read_state(path, num_bins)
    if not all(table.ranked_after for table in saved.tables.values()):
        raise ValueError(
            f"{saved.path} holds no ranks. Save the state of a run that ranked its samples, "
            "which takes at least two epochs."
        )
    tables = {split: dataclasses.replace(t, teacher=None) for split, t in saved.tables.items()}
    return CallbackState(tables=tables, ranking_epoch=saved.ranking_epoch, path=saved.path)


def _parse_arrays(arrays: dict[str, Array], version: int) -> CallbackState:
    state = CallbackState()
    state.history = {name: list(arrays[f"history/{name}"]) for name in _HISTORY_KEYS}
    state.history["epoch"] = arrays["history/epoch"].tolist()
    state.ranking_epoch, state.num_classes = int(arrays["ranking"]), int(arrays["num_classes"])
    for split in _SPLITS:
        state.tables[split] = SampleTable(
            arrays[f"{split}/keys"],
            arrays[f"{split}/bins"],
            int(arrays[f"{split}/ranking"]),
            Recurrence(int(arrays[f"{split}/repeats"])),
            arrays.get(f"{split}/teacher"),
            int(arrays[f"{split}/hash_version"]) if version >= 3 else 1,
        )
    if version >= 2:
        state.class_totals = arrays["class_totals"]
    if version >= 3:
        state.margin_edges = arrays["margin_edges"]
        state.label_frequencies = arrays["label_frequencies"]
        state.scaled_output = tuple(arrays["scaled_output"].tolist())
        state.updater = UpdaterState(*(arrays[f"updater/{n}"].item() for n in UpdaterState._fields))
    return state
