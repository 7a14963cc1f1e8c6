"""Upgrading the stored sections of earlier report formats."""

import numpy as np

from keras_aradals.evaluation.events import EventCounts
from keras_aradals.evaluation.sections import Section
from keras_aradals.evaluation.significance import (
    Failure,
    find_confidence_failures,
    find_predicted_class_failures,
)
from keras_aradals.math.reliability import Reliability
from keras_aradals.utils.types import Array

FORMAT_VERSION = 3
_VERSION_1_LEVEL = 0.05 / 8


def migrate_section(section: Section, version: int) -> Section:
    """Return a model's section in the current format. Results that were not stored stay absent."""
    if version < 2:
        section = section | {"faults": _find_top_label_failures(section)}
    if version < 3:
        empty: Section = {
            key: [] for key in ("groups", "regions", "worst_samples", "failed_classes")
        }
        section = section | empty | {"task": "multiclass", "predictions": section["samples"]}
    return section


def _find_top_label_failures(section: Section) -> list[Failure]:
    """Run the tests that version 1 has the data for. They can reject a model, but not pass it."""
    bins, classes = Reliability.from_lists(section["reliability"]), section["worst_classes"]
    correct = _count_correct(
        bins.counts, np.nan_to_num(bins.accuracy), np.nan_to_num(bins.confidence)
    )
    errors = EventCounts(*np.sum(correct, axis=1, keepdims=True)).complement()
    failures = find_confidence_failures(
        errors, bins.compute_ece(), bins.simulate_null_ece(), _VERSION_1_LEVEL
    )
    columns = ([row[key] for row in classes] for key in ("samples", "accuracy", "confidence"))
    # The stored classes are the worst of all, so the correction is for all.
    level = _VERSION_1_LEVEL * len(classes) / section["classes"]
    by_class = find_predicted_class_failures(
        _count_correct(*map(np.array, columns)),
        section["samples"],
        level,
        lambda index: {"name": classes[index]["name"]},
    )
    return failures + by_class[:1]


def _count_correct(counts: Array, accuracy: Array, confidence: Array) -> EventCounts:
    expected = counts * confidence.clip(0, 1)
    variance = expected * np.maximum(1 - confidence, 0)
    return EventCounts.from_independent_trials(counts, counts * accuracy, expected, variance)
