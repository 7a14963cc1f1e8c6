"""Inferring the labels, scores and classes in a table of predictions, where that is unambiguous."""

import fnmatch
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, takewhile

import numpy as np
import pandas as pd

from keras_aradals.datasets.tables import parse_numbers, sample_rows, unescape_text
from keras_aradals.math.class_scores import are_probabilities
from keras_aradals.predictions.columns import names_negative_class, sort_numbered_columns
from keras_aradals.utils.text import format_names
from keras_aradals.utils.types import Array

_BINARY_LABELS = ("0 1", "-1 1", "false true", "no yes", "negative positive")
# In order of precedence: beside `true_label`, `label` may be the predicted class.
_LABEL_NAMES = (
    "(true|actual|gold)(label|class)|actual|(ground)?truth|ytrue",
    "labels?|targets?|y(test|val)",
    "y|class|outcome|observed",
)
# Statistics of a whole row of scores.
_SUMMARY_NAME = (
    r"(?i).*(confidence|entropy|uncertainty|margin)|conf|(log_?)?loss|nll|(max|top)([_p\d].*)?"
)
# A column below this value changes no row's sum, so only its name can show that it is a class.
_NEGLIGIBLE = 1e-4


def normalize_label(label: str) -> str:
    """Return a key that survives a spreadsheet: `1.0` gives `1`, and `TRUE` gives `true`."""
    text = " ".join(unicodedata.normalize("NFC", unescape_text(label)).split()).casefold()
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", text)


def find_label_columns(columns: Sequence[str], flag: str | None) -> list[str]:
    """Return the columns that `flag` names, or else those with the most specific usual name."""
    if flag is not None:
        matches = (fnmatch.filter(columns, pattern) for pattern in flag.split(","))
        return [flag] if flag in columns else [*chain(*map(sort_numbered_columns, matches))]
    letters = [(name, re.sub(r"[\W_]", "", name).lower()) for name in columns]
    tiers = ([name for name, key in letters if re.fullmatch(tier, key)] for tier in _LABEL_NAMES)
    return next(filter(None, tiers), [])


def select_columns(columns: Sequence[str], patterns: Sequence[str], flag: str) -> list[str]:
    """Expand `patterns`, which are column names or wildcards such as `p_*`."""
    names: list[str] = []
    for pattern in patterns:
        matches = [pattern] if pattern in columns else fnmatch.filter(columns, pattern)
        if not matches or any(columns.count(name) > 1 or name in names for name in matches):
            raise ValueError(
                f"--{flag} must name distinct columns among {format_names(columns):.300}. "
                f"Received: {pattern!r}."
            )
        names += sort_numbered_columns(matches)
    return names


def infer_score_columns(
    rows: pd.DataFrame, labels: Collection[str], from_logits: bool
) -> list[str]:
    """Return the classes' columns, if the `rows` and the normalised `labels` show one set."""
    columns, values = list(rows), parse_numbers(sample_rows(rows))
    is_valid = np.isfinite(values) if from_logits else np.abs(values - 0.5) <= 0.501
    is_numeric = is_valid.mean(axis=0) > 0.5
    names, values = np.array(columns)[is_numeric], np.where(is_valid, values, 0)[:, is_numeric]
    # Each candidate is a mask of `names`.
    is_label = np.isin([normalize_label(name) for name in names], list(labels))
    is_summary = np.array([re.fullmatch(_SUMMARY_NAME, name) for name in names], bool)
    is_score = is_label | ~is_summary & (np.abs(values - values.round()) > _NEGLIGIBLE).any(axis=0)
    prefixes = np.array([re.sub(r"(?<=[^\W_])[\W_].*|\d.*", "", name) for name in names])
    if from_logits:
        # Logits have no constraint to test, so their names must show that each is a class.
        is_logit = is_score & np.array(["logit" in name.lower() for name in names], bool)
        is_clear = len(set(prefixes[is_score])) == 1 or is_label[is_score].all()
        candidates = [mask for mask in (is_logit, is_score & is_clear) if mask.any()][:1]
    else:
        named = [is_label, *(prefixes == prefix for prefix in set(prefixes))]
        candidates = [mask for mask in named if _is_distribution(values, mask)]
        unnamed = (is_score, np.ones_like(is_score))
        candidates = candidates or [mask for mask in unnamed if _is_distribution(values, mask)]
        # A single column that never falls below 0.5 may be the confidence of the top class.
        if not candidates and is_score.sum() == 1 and values[:, is_score].min() < 0.5:
            candidates = [is_score]
    sets = sorted({tuple(names[mask].tolist()) for mask in candidates})
    if len(sets) != 1:
        received = " and ".join(f"({format_names(names)})" for names in sets[:2]) or "none"
        raise ValueError(
            "The table needs one set of columns whose probabilities sum to 1, or for two classes "
            f"a single column. Received: {received} among {format_names(columns):.300}. Name them "
            "with --class_columns, and add --logits for logits or --task=multilabel for sigmoids."
        )
    return sort_numbered_columns(sets[0])


def _is_distribution(values: Array, mask: Array) -> bool:
    """Return whether most rows of the columns sum to 1, and no column more or less fits better."""
    if mask.sum() < 2 or (is_valid := are_probabilities(values[:, mask])).mean() <= 0.5:
        return False
    excess = values[is_valid][:, mask].sum(axis=1, keepdims=True) - 1
    alternatives = excess + np.where(mask, -1, 1) * values[is_valid]
    error, best_error = np.mean(excess**2), np.mean(alternatives**2, axis=0).min()
    return bool(error < _NEGLIGIBLE**2 or best_error > 0.75 * error)


def infer_class_names(columns: Sequence[str], labels: Collection[str] = ()) -> list[str]:
    """Return `columns` without the words that they share, unless `labels` include those.

    >>> infer_class_names(["P(cat)", "P(cow)"], {"0", "1"})
    ['cat', 'cow']
    """
    tokens = [re.findall(r"[^\W\d_]+|\d+|.", name, re.DOTALL) for name in columns]
    positions = (zip(*(name[::step] for name in tokens), strict=False) for step in (1, -1))
    prefix, suffix = (sum(takewhile(bool, (len({*t}) == 1 for t in p))) for p in positions)
    cuts = [(start, end) for end in (suffix, 0) for start in range(prefix, -1, -1)]
    spellings = (["".join(name[start : len(name) - end]) for name in tokens] for start, end in cuts)
    return max(
        filter(all, spellings),
        key=lambda names: sum(normalize_label(name) in labels for name in names),
    )


def infer_binary_class_names(columns: Sequence[str], labels: Mapping[str, str]) -> list[str]:
    """Return the two classes of which a single column scores the second, or none if unclear.

    `labels` maps each distinct label, after `normalize_label`, to its spelling in the file.
    """
    (column,) = columns
    pair = next((pair for pair in map(str.split, _BINARY_LABELS) if set(labels) <= set(pair)), [])
    named_class = re.sub(r"^\W*((p|pred|prob|proba|probability|score|logit)[_(])+|\)$", "", column)
    # pandas calls the only column of an array 0.
    if len(labels) == 2 and (key := normalize_label(named_class)) in labels and column != "0":
        pair = sorted(labels, key=key.__eq__)
    elif names_negative_class(column):
        pair = []
    return [key if key[-1].isdigit() else labels.get(key, key) for key in pair]
