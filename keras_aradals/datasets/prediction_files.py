"""Reading any model's predictions and their labels from a CSV table or an `.npz` file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_aradals.data.class_names import encode_labels, get_class_names
from keras_aradals.datasets import prediction_columns as columns
from keras_aradals.datasets.npz import pop_class_names, read_group_arrays, to_single_labels
from keras_aradals.datasets.tables import Table, parse_numbers, unescape_text
from keras_aradals.math.class_scores import are_probabilities
from keras_aradals.tasks.batch import UNKNOWN_CLASS
from keras_aradals.tasks.inference import get_task_class
from keras_aradals.utils.npz import read_npz
from keras_aradals.utils.text import format_names
from keras_aradals.utils.types import Array

UNLABELLED = -2
_MISSING_LABELS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_BOOLEANS = {"(?i)^false$": "0", "(?i)^true$": "1"}
_SCORE_KEYS = ("probabilities", "probs", "y_prob", "y_proba", "y_score", "logits")


@dataclasses.dataclass
class PredictionFile:
    """Validated predictions. The arguments are flags, and reading fills in those that are None.

    Attributes:
        scores: Probabilities or logits of shape `(samples, ..., columns)`.
        labels: Class indices, `UNKNOWN_CLASS` or `UNLABELLED`; or multi-hot rows; or masks.
        is_labelled: A mask of shape `(samples,)`.
        is_order_assumed: Whether only their positions match the columns to the labels.
    """

    path: Path
    label_column: str | None = None
    class_columns: Sequence[str] = ()
    class_names: list[str] | None = None
    logits: bool = False
    encoding: str = "utf-8-sig"
    task: str | None = None
    groups: Sequence[str] = ()
    unknown_label: str | None = None

    def __post_init__(self) -> None:
        self.table, self.is_order_assumed = None, False
        if self.path.suffix.lower() == ".npz":
            self._read_arrays(read_npz(self.path))
        else:
            self.table = Table(self.path, self.encoding, self._find_label_names)
            self._read_table(self.table)

    def _find_label_names(self, names: list[str]) -> list[str]:
        return columns.find_label_columns(names, self.label_column)

    def _locate_row(self, row: int) -> str:
        return self.table.locate_row(self._rows[row]) if self.table else f"row {row} of {self.path}"

    def _read_arrays(self, arrays: dict[str, Array]) -> None:
        self.class_names = self.class_names or pop_class_names(arrays)
        self.label_names = self._find_label_names(list(arrays))
        keys = [key for key in ("logits",) * self.logits + _SCORE_KEYS if key in arrays]
        self.class_columns = self.class_columns or keys[:1]
        scores = arrays.get(",".join(self.class_columns), np.zeros(0))
        labels = arrays[self.label_names[0]] if self.label_names else np.full(scores.shape[:1], "")
        is_paired = scores.ndim and scores.size and scores.shape[:1] == labels.shape[:1]
        if self.label_names[1:] or scores.dtype.kind != "f" or not is_paired:
            raise ValueError(
                f"{self.path} needs one array of probabilities or logits, and one of labels with "
                f"as many rows. Received: {format_names(list(arrays))}. Name them with "
                "--class_columns and --label_column."
            )
        self.scores = scores[:, None] if scores.ndim == 1 else scores
        self.logits |= "logits" in self.class_columns
        self.group_frame = read_group_arrays(arrays, self.groups, len(scores), self.path)
        self.task = self.task or ("segmentation" if scores.ndim > 2 else None)
        single_labels = to_single_labels(labels)
        if get_task_class(self.task).is_single_label and single_labels is not None:
            self._check_scores(self.scores)
            self._encode_labels(single_labels, get_class_names(None, self.scores.shape[1]))
        else:
            # The library validates multi-hot rows and masks, a few samples at a time.
            self.task, self.labels = self.task or "multilabel", labels
            self.is_labelled = np.full(len(scores), bool(self.label_names))

    def _read_table(self, table: Table) -> None:
        task, names = get_task_class(self.task), self._find_label_names(table.columns)
        group_names = columns.select_columns(table.columns, self.groups, "groups")
        frame = table.read_frame([*names, *group_names])
        self.label_names, self._rows, cells = names, frame.index, frame[names]
        self.group_frame = frame[group_names] if group_names else None
        labels = cells.iloc[:, 0] if names else np.full(len(frame), "")
        if task.is_single_label and not self.class_columns:
            # pandas writes its index with an empty name.
            others = frame.drop(columns=[*names, *group_names, ""], errors="ignore")
            known = self._find_known_labels(pd.unique(labels))
            self.class_columns = columns.infer_score_columns(others, known, self.logits)
        score_names = columns.select_columns(table.columns, self.class_columns, "class_columns")
        label_counts = (0, len(score_names) if task.has_independent_labels else 1)
        if task.has_positions or not score_names or cells.shape[1] not in label_counts:
            raise ValueError(
                "A table needs one --label_column. With --task=multilabel it needs pairs, as "
                "in --class_columns='p_*' --label_column='y_*', and masks need an .npz file. "
                f"Received: {len(score_names)} columns of scores, and the labels {names!s:.200}."
            )
        self.class_columns, self.scores = score_names, parse_numbers(frame[score_names])
        self._check_scores(frame[score_names])
        if task.is_single_label:
            self._encode_labels(labels, score_names)
            return
        classes = columns.infer_class_names(score_names)
        self.class_names = self.class_names or classes
        self.is_labelled = cells.notna().any(axis=1).to_numpy()
        self.labels = parse_numbers(cells.replace(_BOOLEANS, regex=True))
        is_valid = ~np.isnan(self.labels).any(axis=1) | ~self.is_labelled
        self._require_rows(is_valid, cells, "A row needs a 0 or 1 for each label, or for none")
        order = columns.infer_class_names(names) if names else []
        keys, label_keys = ([*map(columns.normalize_label, side)] for side in (classes, order))
        if {*keys} & {*label_keys}:
            self.labels = self.labels[:, encode_labels(keys, label_keys)]

    def _require_rows(self, is_valid: Array, cells: Any, rule: str) -> None:
        if not is_valid.all():
            row = int(is_valid.reshape(len(cells), -1).all(axis=1).argmin())
            values = np.asarray(cells[row : row + 1])[0].tolist()
            raise ValueError(f"{rule}. Received: {values!s:.200} in {self._locate_row(row)}.")

    @np.errstate(invalid="ignore")
    def _check_scores(self, cells: Any) -> None:
        if self.logits:
            return self._require_rows(np.isfinite(self.scores), cells, "Logits must be finite")
        task = get_task_class(self.task)(self.scores.shape[1])
        scores = task.to_class_scores(self.scores, from_logits=False).reshape(-1, task.num_classes)
        rule = "Scores must be numbers in [0, 1] that sum to 1 over the classes, or need --logits"
        return self._require_rows(are_probabilities(scores), cells, rule)

    def _find_known_labels(self, labels: Array) -> dict[str, str]:
        """Return the spelling of each of the distinct `labels` that is a class, by its key."""
        others = {*_MISSING_LABELS, columns.normalize_label(self.unknown_label or "")}
        texts = (unescape_text(str(label)) for label in labels)
        return {key: text for text in texts if (key := columns.normalize_label(text)) not in others}

    def _encode_labels(self, labels: Any, score_names: list[str]) -> None:
        """Set `labels`, `is_labelled` and `class_names`."""
        codes, distinct = pd.factorize(labels, use_na_sentinel=False)
        known, class_count = self._find_known_labels(distinct), max(2, len(score_names))
        infer = columns.infer_class_names if score_names[1:] else columns.infer_binary_class_names
        names = self.class_names or infer(score_names, known)
        if not len(set(names)) == len(names) == class_count:
            raise ValueError(
                f"The {class_count} classes of {format_names(score_names)} need distinct names. "
                f"Received: the labels {format_names(list(known.values()))}. Pass --class_names "
                "in the order of the columns. A single column scores the second class."
            )
        # Classes such as "a" and "A" differ only in their exact spelling.
        is_distinct = len({*map(columns.normalize_label, names)}) == class_count
        normalize = columns.normalize_label if is_distinct else unescape_text
        by_name, by_index = [*map(normalize, names)], get_class_names(None, class_count)
        are_indices = len(known.keys() & by_index) > len(known.keys() & by_name)
        lookup = by_index if are_indices else by_name
        keys = [normalize(str(label)) for label in distinct]
        others = {key: UNLABELLED for key in {*keys} - {*lookup} if key.lower() in _MISSING_LABELS}
        others |= {normalize(self.unknown_label): UNKNOWN_CLASS} if self.unknown_label else {}
        self.labels = encode_labels(
            keys, lookup, others, lambda code: self._locate_row(int(np.argmax(codes == code)))
        )[codes]
        self.is_order_assumed = not self.class_names and (are_indices or not score_names[1:])
        self.class_names, self.is_labelled = names, self.labels != UNLABELLED
