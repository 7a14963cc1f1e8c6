"""Detecting that samples have fitted a calibrator, without storing the samples.

A calibrator stores a sketch: a Bloom filter with one hash function, in which a fifth of the bits
are set. It shows that two sets of samples overlap, but any single row may match by chance.
"""

import base64
import json
import math
import weakref
from typing import NamedTuple

import keras
import numpy as np
import xxhash

from keras_aradals.data.batches import is_text, take_rows, to_numpy, to_tensors
from keras_aradals.data.class_names import format_label
from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.models.logits import Logits
from keras_aradals.predictions.base import Predictions
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Array, Nest

_SKETCH_VERSION = 1
_BITS_PER_SAMPLE, _MAX_SKETCH_SAMPLES = 4, 8192
# An overlap is reported if it is this many standard errors, and this fraction of the new samples.
_MIN_Z_SCORE, _MIN_OVERLAP_FRACTION = 5.0, 0.05
_PROBE_SAMPLES, _PROBE_BYTES, _MIN_DISTINCT_PROBE_SCORES = 32, 2**22, 8


class _Probe(NamedTuple):
    """The first calibration samples, with their uncalibrated probabilities."""

    inputs: Nest
    labels: Array
    probabilities: Array


# An array of calibrated predictions has no link to its model. This one is never saved.
_probes: weakref.WeakKeyDictionary[keras.Model, _Probe] = weakref.WeakKeyDictionary()


class SampleRecorder:
    """Hashes each sample's inputs and labels, as batches of predictions pass."""

    def __init__(self) -> None:
        self._hashes: list[Array] = []
        self._probe: _Probe | None = None

    def add(self, batch: Predictions) -> None:
        inputs = batch.inputs
        if batch.logits_model is None:
            inputs = batch.task.to_outputs(batch.unflatten(batch.scores), batch.from_logits)
        hashes = [0] * batch.num_samples
        for values in (*keras.tree.flatten(inputs), batch.unflatten(batch.labels)):
            hashes = list(map(xxhash.xxh3_64_intdigest, _serialize_rows(values), hashes))
        self._hashes.append(np.array(hashes, np.uint64))
        if self._probe is None:
            sample_bytes = sum(leaf[:1].nbytes for leaf in keras.tree.flatten(inputs))
            rows = np.arange(min(len(hashes), _PROBE_SAMPLES, 1 + _PROBE_BYTES // sample_bytes))
            first = batch.take_samples(rows)
            self._probe = _Probe(take_rows(inputs, rows), first.labels, first.probabilities)

    def create_sketch(self) -> str:
        """Return JSON text of at most 6 kB for a calibrator's `sample_sketch`."""
        hashes = np.concatenate(self._hashes)
        stride = math.ceil(len(hashes) / _MAX_SKETCH_SAMPLES)
        singletons, doubleton_count = _select_singletons(hashes, stride)
        bits = np.zeros(8 * (1 + len(singletons) * _BITS_PER_SAMPLE // 8), bool)
        bits[singletons % len(bits)] = True
        sketch = {
            "version": _SKETCH_VERSION,
            "samples": len(hashes),
            "checksum": int(hashes.sum()),
            "stride": stride,
            "doubletons": doubleton_count,
            "bits": base64.b64encode(np.packbits(bits).tobytes()).decode(),
        }
        return json.dumps(sketch)

    def register_model(self, calibrated_model: keras.Model) -> None:
        """Let `is_calibrated_output` recognise this model's predictions while the model lives."""
        if self._probe is not None:
            _probes[calibrated_model] = self._probe

    def overlaps_sketch(self, sample_sketch: str) -> bool:
        """Return whether more of the recorded samples are in the sketch than chance explains."""
        sketch, hashes = json.loads(sample_sketch), np.concatenate(self._hashes)
        if int(hashes.sum()) == sketch["checksum"]:
            return True
        bits = np.unpackbits(np.frombuffer(base64.b64decode(sketch["bits"]), np.uint8))
        singletons, doubleton_count = _select_singletons(hashes, sketch["stride"])
        fill, count = bits.mean(), len(singletons)
        overlap = (np.count_nonzero(bits[singletons % len(bits)]) - count * fill) / (1 - fill)
        # Independent samples of discrete data share rows too. The Good-Turing estimate of their
        # number comes from the rows that the larger set holds exactly twice.
        ratio = len(hashes) / sketch["samples"]
        doubleton_count = doubleton_count if ratio > 1 else sketch["doubletons"]
        scale = 2 * min(ratio, 1 / ratio)
        expected = scale * doubleton_count
        variance = count * fill / (1 - fill) + (1 + scale) * (expected + scale)
        excess = overlap - expected
        return bool(excess > max(_MIN_Z_SCORE * variance**0.5, _MIN_OVERLAP_FRACTION * count))


def list_sample_sketches(model: keras.Model) -> list[str]:
    """Return the sketch of each calibrator in `model`."""
    sketches = (getattr(layer, "sample_sketch", None) for layer in list_layers(model))
    return [sketch for sketch in sketches if sketch]


def find_uncalibrated_logits(model: keras.Model) -> Logits | None:
    """Return the layer that holds the classifier of a model that `calibrate` returned."""
    if not any(layer.name == "calibrator" for layer in model.layers):
        return None
    inner = (layer for outer in model.layers for layer in list_layers(outer))
    return next((layer for layer in inner if isinstance(layer, Logits)), None)


def is_calibrated_output(batch: Predictions) -> bool:
    """Return whether `batch` starts with a live model's predictions on its calibration samples."""
    for model, probe in list(_probes.items()):
        rows = len(probe.labels)
        has_same_shape = batch.scores[:rows].shape == probe.probabilities.shape
        if not has_same_shape or not np.array_equal(batch.labels[:rows], probe.labels):
            continue
        given = batch.take_samples(slice(rows // batch.predictions_per_sample)).probabilities
        is_varied = len(np.unique(given.max(axis=1))) >= _MIN_DISTINCT_PROBE_SCORES
        if not is_varied or _are_close(given, probe.probabilities):
            continue
        logits_model = Logits(model)
        logits = logits_model(to_tensors(logits_model.preprocess_batch(probe.inputs)))
        if _are_close(given, PredictionBatch.from_class_scores(to_numpy(logits)).probabilities):
            return True
    return False


def _are_close(first: Array, second: Array) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-3, atol=1e-5)


def _serialize_rows(values: Array) -> list[bytes] | Array:
    """Return a buffer for each row, which does not depend on the dtype of `values`."""
    rows = values.reshape(len(values), -1)
    if is_text(rows):
        return [ascii([format_label(value) for value in row]).encode() for row in rows]
    return np.ascontiguousarray(rows.real, "<f4")


def _select_singletons(hashes: Array, stride: int) -> tuple[Array, int]:
    """Among one in `stride` of the hashes, return those seen once and the number seen twice."""
    values, counts = np.unique(hashes[hashes % stride == 0] // stride, return_counts=True)
    return values[counts == 1], int(np.count_nonzero(counts == 2))
