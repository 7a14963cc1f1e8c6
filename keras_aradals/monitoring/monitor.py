"""Detecting drift in a model's inputs without labels."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_aradals.data.batches import Batch, Batches, iterate_with_progress, take_rows
from keras_aradals.data.class_names import validate_class_names
from keras_aradals.data.images import PixelRange
from keras_aradals.models.fingerprint import compute_fingerprint
from keras_aradals.models.inputs import PROBE_ROWS, match_input_columns
from keras_aradals.models.logits import Logits
from keras_aradals.models.outputs import check_model
from keras_aradals.monitoring.logs import read_log
from keras_aradals.monitoring.network import MonitorNetwork
from keras_aradals.monitoring.profile import ReferenceProfile
from keras_aradals.monitoring.reference import fit_profile
from keras_aradals.monitoring.report import Drift, create_report
from keras_aradals.monitoring.statistics import SampleStatistics, SampleSummary, create_batch
from keras_aradals.ood.features import HiddenFeatures
from keras_aradals.predictions.base import ReadOptions
from keras_aradals.predictions.model import find_finite_samples
from keras_aradals.utils.types import Array, FilePath
from keras_aradals.utils.validation import validate_fraction


class Monitor:
    """Tests unlabelled inputs for drift, and estimates the model's accuracy on them.

    Args:
        model: The classifier as it will be used, after any calibration.
        x: The reference: at least 100 inputs that the model did not train on, as arrays or a
            batched dataset of `(x, y)`. Of more than 3,000, a random sample is used.
        y: Their labels, for arrays.
        class_names: The classes in order, for the report and for labels that are names.
        from_logits: Overrides what the compiled loss or the last activation implies.
        task: "multiclass", "multilabel" or "segmentation". By default it is inferred.
        ignore_class: A label that does not count in the reference accuracy.
        unknown_label: The label of out-of-scope samples, on which every prediction is wrong.
        verbose: 0 hides the progress bar.
    """

    def __init__(
        self,
        model: keras.Model,
        x: Any,
        y: Any = None,
        *,
        class_names: Any = None,
        from_logits: bool | None = None,
        task: str | None = None,
        ignore_class: int | None = None,
        unknown_label: Any = None,
        verbose: int = 1,
    ) -> None:
        check_model(model)
        names = validate_class_names(class_names)
        options = ReadOptions(task, from_logits, names, ignore_class, unknown_label)
        batches = Batches(match_input_columns(model, x), y, labelled=True)
        self._network: MonitorNetwork | None
        self.profile, self._network = fit_profile(model, batches, options, verbose)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one reference sample of the model's first input."""
        return tuple(self.profile.metadata.input_shape)

    @property
    def pixel_range(self) -> PixelRange | None:
        """The values of black and white in the reference images, if known. It can be set."""
        pixel_range = self.profile.metadata.pixel_range
        return None if pixel_range is None else (pixel_range[0], pixel_range[1])

    @pixel_range.setter
    def pixel_range(self, pixel_range: PixelRange | None) -> None:
        metadata = self.profile.metadata._replace(pixel_range=pixel_range)
        self.profile = self.profile._replace(metadata=metadata)

    def check(self, x: Any, *, false_alarms: float = 0.05, verbose: int = 1) -> Drift:
        """Compare new inputs, as arrays or a batched dataset, with the reference.

        Args:
            x: At least 20 inputs, as `model.predict` takes them.
            false_alarms: The significance level: the largest probability of reporting a drift
                where there is none.
            verbose: 0 hides the progress bar.
        """
        validate_fraction("false_alarms", false_alarms)
        if self._network is None:
            raise ValueError(
                "Checking inputs needs the model. Received: a monitor that was loaded without it. "
                "Use `Monitor.load(path, model)`, or `check_outputs` for a server's outputs."
            )
        parts, is_valid = zip(*self._iterate_statistics(self._network, x, verbose), strict=True)
        statistics = SampleStatistics.merge(parts)
        return create_report(self.profile, statistics, np.concatenate(is_valid), false_alarms)

    def check_outputs(self, outputs: Any, *, false_alarms: float = 0.05) -> Drift:
        """Do what `check` does from a server's outputs, without the model or its inputs.

        Args:
            outputs: What an export with this monitor returned: a dict or a data frame by output
                name, a decoded JSON response, or a list of those.
            false_alarms: As for `check`.
        """
        validate_fraction("false_alarms", false_alarms)
        return create_report(self.profile, *read_log(outputs, self.profile), false_alarms)

    def _iterate_statistics(
        self, network: MonitorNetwork, x: Any, verbose: int
    ) -> Iterator[tuple[SampleStatistics, Array]]:
        """Yield the statistics of each batch's valid rows, and which rows those are."""
        logits_model, task = network.hidden_features.logits_model, self.profile.task
        (metadata, gaussian, _), is_checked = self.profile, False
        self.check_fingerprint(logits_model.model)
        batches = Batches(match_input_columns(logits_model.model, x))
        for batch in iterate_with_progress(batches, verbose):
            if not is_checked and (rows := np.flatnonzero(find_finite_samples(batch.x))).size:
                # A compiled call would answer a wrong shape with a long backend error.
                logits_model.check(take_rows(batch.x, rows[:PROBE_ROWS]))
                is_checked = True
            for part, logits, features, mask in network.iterate_outputs(Batch(batch.x)):
                is_valid = np.isfinite(logits.reshape(len(logits), -1).max(axis=1))
                if not metadata.allow_nan:
                    is_valid &= find_finite_samples(part.x)
                if not is_valid.all():
                    logits = np.nan_to_num(logits, posinf=0, neginf=0)
                predictions = create_batch(task, logits, mask)
                summary = SampleSummary.from_batch(predictions, metadata.temperature)
                valid_rows = take_rows((summary, gaussian.compute_distances(features)), is_valid)
                yield SampleStatistics.from_summary(task, *valid_rows), is_valid

    def check_fingerprint(self, model: keras.Model) -> None:
        """Raise a `ValueError` unless the monitor was fitted on `model` as it is now."""
        check_model(model)
        if compute_fingerprint(model) != self.profile.metadata.fingerprint:
            raise ValueError(
                "A monitor works only with the model that it was fitted on. Received: "
                f"`{model.name}`, whose weights or calibration differ. Make a new monitor for it."
            )

    def save(self, path: FilePath) -> None:
        """Write one `.npz` file. It holds statistics, and neither inputs nor the model."""
        self.profile.save(path)

    @staticmethod
    def load(path: FilePath, model: keras.Model | None = None) -> "Monitor":
        """Read what `save` wrote. `check` needs the model, and `check_outputs` does not."""
        monitor = Monitor.__new__(Monitor)
        monitor.profile, monitor._network = ReferenceProfile.load(path), None
        if model is not None:
            monitor.check_fingerprint(model)
            metadata = monitor.profile.metadata
            logits_model = Logits(model, metadata.from_logits, metadata.task)
            monitor._network = MonitorNetwork(HiddenFeatures(logits_model, metadata.sources))
        return monitor
