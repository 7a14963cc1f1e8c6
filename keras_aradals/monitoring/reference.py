"""Fitting a `ReferenceProfile` on labelled held-out samples."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import keras
import numpy as np

from keras_aradals.data.batches import Batch, Batches, iterate_with_progress, take_rows
from keras_aradals.data.class_names import get_class_names
from keras_aradals.data.images import infer_range_from_images
from keras_aradals.data.reservoir import ReservoirSampler
from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.math.solvers import match_confidence
from keras_aradals.models.fingerprint import compute_fingerprint
from keras_aradals.models.logits import Logits
from keras_aradals.models.outputs import check_finite_outputs
from keras_aradals.monitoring.network import MonitorNetwork
from keras_aradals.monitoring.profile import MonitorMetadata, ReferenceProfile
from keras_aradals.monitoring.statistics import (
    SampleStatistics,
    SampleSummary,
    compute_tempered_confidence,
    create_batch,
)
from keras_aradals.ood.distances import GaussianReference, MahalanobisDistances
from keras_aradals.ood.features import HiddenFeatures
from keras_aradals.predictions.base import ReadOptions
from keras_aradals.predictions.model import (
    create_logits_model,
    find_finite_samples,
    read_model_labels,
)
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Array

# With fewer samples, even a gross drift could go undetected.
_MIN_SAMPLES = 100
_LOG_TEMPERATURE_BOUNDS = (-5.0, 7.0)
# The temperature of a task with positions is fitted on every 16th of the sampled positions.
_POSITION_STRIDE = 16


class _Records(NamedTuple):
    """One row for each reference sample. `logits` and `mask` are for the temperature."""

    summary: SampleSummary
    features: Array
    logits: Array
    mask: Array
    correct_counts: Array
    label_counts: Array
    is_finite: Array


def fit_profile(
    model: keras.Model, batches: Batches, options: ReadOptions, verbose: int
) -> tuple[ReferenceProfile, MonitorNetwork]:
    """Read `batches` once, and return the profile with the network that computed it."""
    stream: Iterable[Batch] = iterate_with_progress(batches, verbose)
    first_batch = next(stream := iter(stream))
    logits_model = create_logits_model(model, first_batch, options)
    task, stream = logits_model.task, itertools.chain([first_batch], stream)
    class_names = get_class_names(options.class_names, task.num_names)
    hidden_features = HiddenFeatures.from_inputs(logits_model, first_batch.x)
    network, sampler = MonitorNetwork(hidden_features), ReservoirSampler()
    # Sampling the inputs saves forward passes, but too few large masks would fit in memory.
    for batch in stream if task.has_positions else _sample_inputs(stream, verbose):
        for outputs in network.iterate_outputs(batch):
            sampler.add(Batch(_create_records(logits_model, options, *outputs)))
    indices, records = sampler.get_sample()
    if len(indices) < _MIN_SAMPLES or not records.label_counts.any():
        raise ValueError(
            f"A monitor needs at least {_MIN_SAMPLES} reference samples with labels that are not "
            f"ignored. Received: {np.count_nonzero(records.label_counts)}. Hold out more of them: "
            "a thousand show even a mild drift."
        )
    correct_count, label_count = records.correct_counts.sum(), records.label_counts.sum()
    first_input = keras.tree.flatten(first_batch.x)[0]
    metadata = MonitorMetadata(
        fingerprint=compute_fingerprint(model),
        from_logits=bool(logits_model.from_logits),
        task=task.name,
        class_names=class_names,
        sources=hidden_features.sources,
        has_input_temperature=any(
            isinstance(layer, MahalanobisDistances) for layer in list_layers(model)
        ),
        accuracy=float(correct_count / label_count),
        temperature=_fit_temperature(records, (correct_count + 0.5) / (label_count + 1)),
        allow_nan=not records.is_finite.all(),
        input_shape=list(first_input.shape[1:]),
        pixel_range=infer_range_from_images(first_input[:64]),
    )
    fitted = fit_statistics(task, records.summary, records.features)
    return ReferenceProfile(metadata, *fitted), network


def fit_statistics(
    task: Task, summary: SampleSummary, features: Array
) -> tuple[GaussianReference, SampleStatistics]:
    """Fit a Gaussian on half of some shuffled samples, and describe the other half.

    Samples are close to a Gaussian that they fitted. Even out-of-fold distances differ a little
    from those of new samples, and a large check would detect that as a drift.
    """
    half = len(features) // 2
    gaussian = GaussianReference.from_features(features[:half])
    summary, features = take_rows((summary, features), slice(half, None))
    statistics = SampleStatistics.from_summary(task, summary, gaussian.compute_distances(features))
    return gaussian, statistics.anonymize()


def _sample_inputs(batches: Iterable[Batch], verbose: int) -> Iterable[Batch]:
    sampler = ReservoirSampler()
    labels = np.concatenate([batch.y for batch in sampler.sample_batches(batches)])
    indices, x = sampler.get_sample()
    if x is None:
        raise ValueError(
            "The reference inputs must have one shape. Received: batches of several shapes. "
            "Pad or resize them as the model's later inputs will be."
        )
    return iterate_with_progress(Batches(x, labels[indices]), verbose)


def _create_records(
    model: Logits, options: ReadOptions, batch: Batch, logits: Array, features: Array, mask: Array
) -> _Records:
    check_finite_outputs(logits, batch.x)
    task, labels = model.task, read_model_labels(model, batch, logits, options)
    # New inputs have no labels, so only the accuracy may depend on `ignore_class`.
    unlabelled = create_batch(task, logits, mask)
    labelled = create_batch(task, logits, mask, labels)
    positions = np.s_[:, ::_POSITION_STRIDE] if task.has_positions else np.s_[:]
    return _Records(
        SampleSummary.from_batch(unlabelled, temperature=1.0),
        features,
        unlabelled.unflatten(unlabelled.scores)[positions],
        unlabelled.unflatten(unlabelled.weights)[positions],
        (labelled.correct * labelled.weights).reshape(len(logits), -1).sum(axis=1, dtype=float),
        labelled.weights.reshape(len(logits), -1).sum(axis=1, dtype=float),
        find_finite_samples(batch.x),
    )


def _fit_temperature(records: _Records, accuracy: float) -> float:
    """Return the temperature at which the mean confidence is `accuracy`."""
    batch = PredictionBatch.from_class_scores(records.logits)

    def compute_confidence(log_temperature: float) -> float:
        confidence = compute_tempered_confidence(batch, float(np.exp(log_temperature)))
        return float(np.average(confidence, weights=records.mask.ravel()))

    return float(np.exp(match_confidence(compute_confidence, accuracy, _LOG_TEMPERATURE_BOUNDS)))
