"""A monitor's reference data, and its file format."""

import json
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from keras_aradals.data.images import PixelRange
from keras_aradals.math.class_scores import get_array_namespace
from keras_aradals.monitoring.statistics import SampleStatistics, SampleSummary
from keras_aradals.ood.distances import GaussianReference
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.inference import TASKS
from keras_aradals.tasks.multiclass import MulticlassTask
from keras_aradals.utils.files import write_atomically
from keras_aradals.utils.npz import read_npz
from keras_aradals.utils.types import Array, FilePath, Tensor

FORMAT_VERSION = 2
_VERSION_KEY = "aradals_monitor_version"
# Keeps the OOD score finite for a model whose confidence or features are constant.
_MIN_STD = 0.01


class MonitorMetadata(NamedTuple):
    """Properties of the model and its reference inputs.

    Attributes:
        task: The name of the task.
        class_names: One for each class, or for each label of a multi-label task.
        sources: Those of `HiddenFeatures`.
        has_input_temperature: Whether the model has an input-dependent temperature.
        accuracy: The accuracy on the reference.
        temperature: The one at which the reference's mean confidence equals `accuracy`.
        allow_nan: Whether the reference inputs had NaN or infinite values.
        input_shape: The shape of one sample of the first input.
        pixel_range: The values of black and white, if the inputs are images that show them.
    """

    fingerprint: str
    from_logits: bool
    task: str
    class_names: list[str]
    sources: list[Any]
    has_input_temperature: bool
    accuracy: float
    temperature: float
    allow_nan: bool
    input_shape: list[int]
    pixel_range: PixelRange | None


class ReferenceProfile(NamedTuple):
    """`statistics` are of samples that did not fit `gaussian`, as new inputs did not."""

    metadata: MonitorMetadata
    gaussian: GaussianReference
    statistics: SampleStatistics

    @property
    def id(self) -> int:
        """The served `monitor_id`, which a float32 holds exactly."""
        content = self.metadata.fingerprint.encode() + self.gaussian.center.tobytes()
        return xxhash.xxh32(content).intdigest() % 2**24

    @property
    def task(self) -> Task:
        """The task, with one column for each class name, as a response has."""
        return TASKS[self.metadata.task](len(self.metadata.class_names))

    def compute_ood_scores(self, confidence: Tensor, distances: Tensor) -> Tensor:
        """Return the mean of two standard scores: low confidence, and mean absolute distance.

        Distances alone fall on inputs that activate little, such as queries of unknown words, and
        confidence alone rises on inputs far from the data.
        """
        xp, reference = get_array_namespace(distances), self.statistics

        def standardize(values: Tensor, reference_values: Array) -> Tensor:
            std = max(float(reference_values.std()), _MIN_STD)
            return (values - float(reference_values.mean())) / std

        deviations = standardize(xp.mean(xp.abs(distances), axis=1), reference.deviations)
        return (deviations - standardize(confidence, reference.confidence)) / 2

    def save(self, path: FilePath) -> None:
        arrays: dict[str, Any] = {
            _VERSION_KEY: FORMAT_VERSION,
            "metadata": json.dumps(self.metadata._asdict()),
            **self.gaussian.to_arrays(),
            **self.statistics._asdict(),
        }
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, **arrays)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        arrays = read_npz(Path(path).expanduser())
        try:
            if (version := int(arrays[_VERSION_KEY])) <= FORMAT_VERSION:
                arrays = _migrate_version_1(arrays) if version == 1 else arrays
                return cls(
                    MonitorMetadata(**json.loads(str(arrays["metadata"]))),
                    GaussianReference.from_arrays(arrays),
                    SampleStatistics(*(arrays[name] for name in SampleStatistics._fields)),
                )
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged, or not a monitor's file ({error!r:.100}). "
                "Use another copy, or create the monitor again."
            ) from error
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade keras_aradals."
        )


def _migrate_version_1(arrays: dict[str, Any]) -> dict[str, Any]:
    """Aggregate the per-sample rows that version 1 stored, which were all multiclass."""
    metadata = json.loads(str(arrays["facts"]))
    num_classes = metadata.pop("num_classes")
    renamed = {"model": "fingerprint", "sites": "sources", "doubts": "has_input_temperature"}
    metadata = {renamed.get(key, key): value for key, value in metadata.items()}
    class_names = [str(index) for index in range(num_classes)]
    metadata |= {"task": MulticlassTask.name, "class_names": class_names, "allow_nan": False}
    one_hot = np.float32(arrays["predicted"][:, None] == np.arange(num_classes))
    summary = SampleSummary(arrays["confidence"], arrays["chance_right"], one_hot)
    task, distances = MulticlassTask(num_classes), arrays["unfamiliarity"]
    statistics = SampleStatistics.from_summary(task, summary, distances)
    return arrays | statistics._asdict() | {"metadata": json.dumps(metadata)}
