"""Scoring a model on each corruption type and severity."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_aradals.data.batches import Batches
from keras_aradals.metrics.summary import RunReader, score_batches
from keras_aradals.predictions.base import ReadOptions
from keras_aradals.shift.sources import ShiftedData, check_shifted_data
from keras_aradals.utils.progress import Progress


def evaluate(
    model: keras.Model | Sequence[keras.Model],
    data: ShiftedData,
    *,
    task: str | None = None,
    ignore_class: int | None = None,
    from_logits: bool | None = None,
    verbose: int = 1,
) -> dict[str, Any]:
    """Score a model on each corruption type and severity, batch by batch, and then average.

    Args:
        model: A classifier, or several runs of one. The first is scored, and all give the variance.
        data: From `from_tfds`, `from_npy` or `generated`.
        task: As in `audit`.
        ignore_class: A label whose predictions are excluded.
        from_logits: Overrides what the compiled loss or the last activation says.
        verbose: 0 hides the progress bar.

    Returns:
        A dict that JSON can hold. `average` has accuracy, ece, ace, nll, brier, aurc and, for
        several runs, variance. `cells`, `by_type` and `by_severity` are lists of the same metrics,
        each with its `type` or `severity`. `source` names the data.
    """
    check_shifted_data(data)
    options = ReadOptions(task=task, from_logits=from_logits, ignore_class=ignore_class)
    return score_shifted_data(RunReader(model, options), data, verbose)


def score_shifted_data(reader: RunReader, data: ShiftedData, verbose: int) -> dict[str, Any]:
    """Return the result of `evaluate` for the runs of `reader`."""
    cells = list(itertools.product(data.types, map(int, data.severities)))
    progress = Progress(f"Evaluating on {data.name}", len(cells), verbose, unit="corruption")
    metrics = {}
    for cell in cells:
        metrics[cell] = score_batches(reader, Batches(data.batches(*cell), labelled=True))
        progress.add(1)
    progress.close()

    def average_cells(key: str | int | None = None) -> dict[str, float]:
        rows = [row for cell, row in metrics.items() if key is None or key in cell]
        return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}

    return {
        "source": data.name,
        "average": average_cells(),
        "by_type": [{"type": name, **average_cells(name)} for name in data.types],
        "by_severity": [
            {"severity": int(level), **average_cells(level)} for level in data.severities
        ],
        "cells": [{"type": cell[0], "severity": cell[1], **metrics[cell]} for cell in cells],
    }
