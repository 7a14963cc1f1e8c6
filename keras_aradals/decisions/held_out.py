"""Reading the held-out samples of a threshold or of prediction sets."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from keras_aradals.calibration.sample_record import (
    SampleRecorder,
    is_calibrated_output,
    list_sample_sketches,
)
from keras_aradals.data.class_names import get_class_names
from keras_aradals.data.groups import check_group_length, read_groups
from keras_aradals.models.fingerprint import compute_fingerprint
from keras_aradals.predictions.base import Predictions
from keras_aradals.predictions.model import find_finite_samples
from keras_aradals.predictions.reader import iterate_predictions
from keras_aradals.utils.types import Array


class HeldOutData:
    """A stream of labelled predictions that refuses samples which fitted the model's calibrator.

    It can be iterated once. The task is known from the start, and `num_samples` at the end.

    Attributes:
        groups: A boolean mask of the samples for each group's name. It may be empty.
    """

    def __init__(self, model: Any, x: Any, y: Any, groups: Any, **options: Any) -> None:
        self.groups = read_groups(groups)
        batches = iterate_predictions(model, x, y, **options)
        self._first = next(batches)
        self._batches = itertools.chain([self._first], batches)
        self.task, self.num_samples = self._first.task, 0
        self._has_nonfinite_inputs = False

    @cached_property
    def class_names(self) -> list[str]:
        return get_class_names(self._first.class_names, self.task.num_names)

    def __iter__(self) -> Iterator[Predictions]:
        logits_model, recorder = self._first.logits_model, SampleRecorder()
        sketches = [] if logits_model is None else list_sample_sketches(logits_model)
        for batch in self._batches:
            self.num_samples += batch.num_samples
            if sketches:
                recorder.add(batch)
            if logits_model is not None:
                self._has_nonfinite_inputs |= not find_finite_samples(batch.inputs).all()
            yield batch
        for mask in self.groups.values():
            check_group_length(len(mask), self.num_samples)
        is_reused = logits_model is None and is_calibrated_output(self._first)
        if is_reused or any(map(recorder.overlaps_sketch, sketches)):
            raise ValueError(
                "A guarantee needs samples that the model was not fitted on. Received: samples "
                "that fitted its calibrator. Pass the uncalibrated model, or its predictions, with "
                "these same samples: `export` serves that rule with the calibrated model. Or pass "
                "other samples."
            )

    def read_all(self) -> Predictions:
        return Predictions.concatenate(list(self))

    def get_group_masks(self, samples: Array) -> dict[str, Array]:
        """Return which of `samples` are in each group, under a phrase for messages.

        Without groups, there is one mask of all `samples`.
        """
        masks = {f" in the group {name!r:.100}": m[samples] for name, m in self.groups.items()}
        return masks or {"": np.ones(len(samples), bool)}

    def create_rule_fields(self) -> dict[str, Any]:
        """Return the arguments of `Rule`."""
        first, logits_model = self._first, self._first.logits_model
        return {
            "task": type(self.task)(self.task.num_columns),
            "samples": self.num_samples,
            "prediction_rank": len(first.prediction_shape),
            "fingerprint": logits_model and compute_fingerprint(logits_model.model),
            "columns": first.columns,
            "from_logits": bool((logits_model or first).from_logits),
            "allows_nonfinite_inputs": self._has_nonfinite_inputs,
            "logits_model": logits_model,
        }


def split_indices(keys: Array, is_selected: Array, num_keys: int) -> list[Array]:
    """Return the selected indices at which `keys` equals each of `range(num_keys)`."""
    indices = np.flatnonzero(is_selected)
    if num_keys == 1:
        return [indices]
    indices = indices[np.argsort(keys[indices], kind="stable")]
    return np.split(indices, np.searchsorted(keys[indices], np.arange(1, num_keys)))


def check_group_sizes(
    masks: dict[str, Array], required_count: int, qualifier: str, guarantee: object
) -> None:
    """Refuse too few samples in any of `masks`. `qualifier` follows "samples" in the message."""
    group = min(masks, key=lambda name: masks[name].sum())
    if (count := masks[group].sum()) < required_count:
        raise ValueError(
            f"At least {required_count:,} held-out samples{qualifier}{group} are needed to "
            f"guarantee that {guarantee}. Received: {count:,}. Use more data, "
            f"{'merge small groups, ' if group else ''}or ask for less."
        )
