"""The splits of a study, which are the same for every method and seed."""

import collections
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.reproduce.presets import StudyConfig
from keras_aradals import datasets, shift
from keras_aradals.utils.types import Array

VOCABULARY_SIZE, _TOKEN_COUNT = 5000, 120
_TEST_FRACTION = 0.3


class StudyData(NamedTuple):
    train: datasets.Split
    validation: datasets.Split
    test: datasets.Split
    num_classes: int
    corrupted: shift.ShiftedData | None = None


def load_data(config: StudyConfig, source: str, corrupted_source: str | None = None) -> StudyData:
    if config.label_column is not None:
        return _load_table(config, source)
    splits = datasets.load(source)
    if splits.held_out is None:
        raise ValueError(f"{source} has no test split. Add `x_test` and `y_test` to it.")
    fraction = config.validation_samples / len(splits.train)
    train, validation = splits._replace(validation=None).training_pair(fraction, seed=0)
    parts = [train.sample(config.samples or len(train)), validation, splits.held_out]
    if config.architecture == "dense" and config.corrupted is None:
        parts = [_create_split(_pool_to_columns(p.arrays()[0]), p.labels) for p in parts]
    if config.positive_class is not None:
        labels = [(part.labels == config.positive_class).astype(int) for part in parts]
        train, validation, test = map(_create_split, (p.arrays()[0] for p in parts), labels)
        return StudyData(train, validation, test, 2)
    corrupted = _load_corrupted(config, corrupted_source or config.corrupted)
    return StudyData(parts[0], parts[1], parts[2], len(splits.class_names), corrupted)


def _load_corrupted(config: StudyConfig, source: str | None) -> shift.ShiftedData | None:
    if source is None:
        return None
    load = shift.from_npy if Path(source).is_dir() else shift.from_tfds
    return load(source, np.asarray, config.corrupted_types or shift.MAIN_TYPES, config.severities)


def _create_split(x: Array, y: Array) -> datasets.Split:
    return datasets.Split(x.__getitem__, np.arange(len(y)), y)


def _pool_to_columns(images: Array) -> Array:
    """Average each 2 x 2 block of grey pixels, and flatten the result."""
    count, height, width = images.shape[:3]
    blocks = images.reshape(count, height // 2, 2, width // 2, 2)
    return blocks.mean(axis=(2, 4), dtype=np.float32).reshape(count, -1)


def _load_table(config: StudyConfig, source: str) -> StudyData:
    frame = pd.read_csv(source).drop(columns=list(config.dropped_columns))
    class_names, y = np.unique(frame.pop(config.label_column), return_inverse=True)
    sizes = [int(_TEST_FRACTION * len(y)), config.validation_samples, config.samples or len(y)]
    order = np.random.default_rng(0).permutation(len(y))
    test, validation, train, _ = np.split(order, np.cumsum(sizes))
    if config.architecture == "embedding_bag":
        x = _tokenize(frame["text"].tolist(), train)
    else:
        x = pd.get_dummies(frame).to_numpy(np.float32)
    splits = [_create_split(x[rows], y[rows]) for rows in (train, validation, test)]
    return StudyData(splits[0], splits[1], splits[2], len(class_names))


def _tokenize(texts: list[str], training_rows: Array) -> Array:
    """Return token ids: 0 is padding, and 1 a word outside the training rows' vocabulary."""
    documents = [re.findall(r"[a-z']+", text.lower())[:_TOKEN_COUNT] for text in texts]
    counts = collections.Counter(word for row in training_rows for word in documents[row])
    ids = {word: index for index, (word, _) in enumerate(counts.most_common(VOCABULARY_SIZE - 2))}
    tokens = np.zeros((len(texts), _TOKEN_COUNT), np.int32)
    for row, words in zip(tokens, documents, strict=True):
        row[: len(words)] = [ids.get(word, -1) + 2 for word in words]
    return tokens
