"""The metrics of one run, and of several runs together."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from scipy import optimize, special

from benchmarks.reproduce.data import StudyData
from keras_aradals.math.reliability import Reliability
from keras_aradals.math.stability import compute_sample_variances
from keras_aradals.models.logits import Logits
from keras_aradals.utils.types import Array

BATCH_SIZE = 500
# The test rows fall into this many robustness levels. The first two are the least robust fifth.
LEVEL_COUNT, _FRAGILE_LEVEL_COUNT = 10, 2

type Scores = dict[str, Any]


class Predictor:
    """The log-probabilities of a model, without and with a temperature fitted on validation."""

    def __init__(self, model: keras.Model, data: StudyData) -> None:
        self._logits_model = Logits(model)
        logits, y = self._predict_logits(data.validation.to_batches(BATCH_SIZE))

        def compute_nll(log_scale: float) -> float:
            return -special.log_softmax(np.exp(log_scale) * logits, 1)[np.arange(len(y)), y].mean()

        self._scale = np.exp(optimize.minimize_scalar(compute_nll, bounds=(-4, 4)).x)

    def _predict_logits(self, batches: Iterable[Any]) -> tuple[Array, Array]:
        pairs = [(self._logits_model.predict_batch(x), y) for x, y in batches]
        logits, y = map(np.concatenate, zip(*pairs, strict=True))
        return logits.astype(float), y

    def predict(self, batches: Iterable[Any]) -> tuple[dict[str, Array], Array]:
        """Return the log-probabilities under "raw" and "scaled", and the labels."""
        logits, y = self._predict_logits(batches)
        scales = {"raw": 1, "scaled": self._scale}
        return {key: special.log_softmax(s * logits, axis=1) for key, s in scales.items()}, y


def compute_metrics(log_probabilities: Array, y: Array) -> Scores:
    confidence, is_correct = np.exp(log_probabilities.max(1)), log_probabilities.argmax(1) == y
    return {
        "accuracy": is_correct.mean(),
        "ece": Reliability.from_predictions(confidence, is_correct).compute_ece(),
        "nll": -log_probabilities[np.arange(len(y)), y].mean(),
    }


def score_validation(model: keras.Model, data: StudyData) -> Scores:
    variants, y = Predictor(model, data).predict(data.validation.to_batches(BATCH_SIZE))
    return {key: compute_metrics(values, y) for key, values in variants.items()}


def _score_test_rows(log_probabilities: Array, y: Array, levels: Array) -> Scores:
    is_correct = log_probabilities.argmax(axis=1) == y
    errors = ~is_correct[np.argsort(-log_probabilities.max(axis=1), kind="stable")]
    by_level = [
        compute_metrics(log_probabilities[levels == level], y[levels == level])
        for level in range(LEVEL_COUNT)
    ]
    is_fragile = levels < _FRAGILE_LEVEL_COUNT
    return compute_metrics(log_probabilities, y) | {
        "aurc": np.mean(errors.cumsum() / np.arange(1, len(y) + 1)),
        "recall": (np.bincount(y, is_correct) / np.bincount(y).clip(1)).tolist(),
        "fragile_ece": compute_metrics(log_probabilities[is_fragile], y[is_fragile])["ece"],
        **{f"level_{key}": [row[key] for row in by_level] for key in ("accuracy", "ece")},
    }


def _list_cells(data: StudyData) -> list[tuple[str, int]]:
    source = data.corrupted
    return [(name, s) for name in source.types for s in source.severities] if source else []


def _summarize_cells(cells: Sequence[Scores], data: StudyData) -> Scores:
    """Average each metric of the corrupted sets by severity, and ECE by type too."""
    scores = {}
    for key in cells[0] if cells else ():
        grid = np.reshape([cell[key] for cell in cells], (len(data.corrupted.types), -1))
        scores[f"corrupted_{key}"] = grid.mean(axis=0).tolist()
        if key == "ece":
            scores["type_ece"] = dict(zip(data.corrupted.types, grid.mean(axis=1), strict=True))
    return scores


def score_runs(models: Sequence[keras.Model], data: StudyData, levels: Array) -> Scores:
    """Score each run under "runs", and several runs' mean and variance under "ensemble".

    Each entry has a "raw" and a "scaled" variant. The variance is summed over the classes.
    """
    predictors = [Predictor(model, data) for model in models]

    def score_set(create_batches: Any, score: Any) -> dict[str, list[Scores]]:
        predictions, labels = zip(*(p.predict(create_batches()) for p in predictors), strict=True)
        scores = {}
        for variant in predictions[0]:
            runs = np.stack([prediction[variant] for prediction in predictions])
            scores[variant] = [score(run, labels[0]) for run in runs]
            if len(runs) > 1:
                variances = compute_sample_variances(np.exp(runs))
                mean = special.logsumexp(runs, axis=0) - np.log(len(runs))
                scores[variant].append(score(mean, labels[0]) | {"variance": variances.mean()})
                if score is not compute_metrics:
                    fragile_variance = variances[levels < _FRAGILE_LEVEL_COUNT].mean()
                    scores[variant][-1]["fragile_variance"] = fragile_variance
        return scores

    clean = score_set(
        lambda: data.test.to_batches(BATCH_SIZE), lambda *rows: _score_test_rows(*rows, levels)
    )
    cells = [
        score_set(lambda cell=cell: data.corrupted.batches(*cell), compute_metrics)
        for cell in _list_cells(data)
    ]
    entries = [
        {
            variant: rows[index] | _summarize_cells([cell[variant][index] for cell in cells], data)
            for variant, rows in clean.items()
        }
        for index in range(len(clean["raw"]))
    ]
    return {"runs": entries[: len(models)], "ensemble": entries[-1] if len(models) > 1 else None}
