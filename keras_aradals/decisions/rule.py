"""What thresholds and prediction sets share: the link to a model, prediction, and their file."""

import dataclasses
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np

from keras_aradals.calibration.sample_record import find_uncalibrated_logits
from keras_aradals.data.batches import Batch, Batches, check_finite, iterate_with_progress
from keras_aradals.models.fingerprint import compute_fingerprint
from keras_aradals.models.inputs import match_input_columns
from keras_aradals.models.logits import Logits
from keras_aradals.models.outputs import check_model
from keras_aradals.predictions.arrays import iterate_array
from keras_aradals.predictions.base import Predictions, ReadOptions
from keras_aradals.predictions.model import ModelReader
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.inference import TASKS
from keras_aradals.utils.files import write_atomically
from keras_aradals.utils.text import escape_control_characters
from keras_aradals.utils.types import Array, FilePath, Tensor

FORMAT_VERSION = 1


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Rule:
    """A decision that follows from a prediction's probabilities.

    Attributes:
        samples: The number of held-out samples.
        prediction_rank: The number of axes in which one sample's predictions are arranged.
        fingerprint: That of the model, or None if the rule was fitted on an array of predictions.
        columns: The column names of that array, if it had any.
        from_logits: Whether the model's outputs, or the array, were logits.
        allows_nonfinite_inputs: Whether some held-out inputs were NaN or infinite.
        summary: What `print` shows.
        logits_model: The model that `predict` runs. With none, it takes predictions.
    """

    function_name: ClassVar[str]
    task: Task
    samples: int
    prediction_rank: int
    fingerprint: str | None
    columns: list[str] | None
    from_logits: bool
    allows_nonfinite_inputs: bool
    summary: str = ""
    logits_model: Logits | None = None

    def __repr__(self) -> str:
        return escape_control_characters(self.summary)

    @property
    def num_classes(self) -> int:
        return self.task.num_classes

    @property
    def output_name(self) -> str:
        """The key of `compute_outputs` that `predict` returns."""
        raise NotImplementedError

    def compute_outputs(self, probabilities: Tensor, xp: Any = None) -> dict[str, Tensor]:
        """Apply the rule to valid probabilities of shape `(samples, *prediction_shape, classes)`.

        They may be an array or a tensor. `xp` is a namespace with NumPy's functions for them.
        """
        raise NotImplementedError

    def predict(self, x: Any, verbose: int = 1, *, from_logits: bool | None = None) -> Array:
        """Return the decision for each of the model's inputs, or for each row of predictions.

        A model whose weights have changed is refused, and so is an invalid input.

        Args:
            x: Inputs, or predictions if the rule was fitted on those or loaded with no model.
            verbose: 0 hides the progress bar.
            from_logits: Whether predictions are logits. By default only if those of the fit were.
        """
        if self.logits_model is None:
            batches = self._read_predictions(x, from_logits)
        else:
            batches = self._run_model(self.logits_model.model, x, verbose)
        decisions = []
        for batch in batches:
            self._check_task(batch.task)
            outputs = self.compute_outputs(batch.unflatten(batch.probabilities))
            decisions.append(outputs[self.output_name])
        return np.concatenate(decisions)

    def _read_predictions(self, x: Any, from_logits: bool | None) -> Iterator[Predictions]:
        if from_logits is None:
            from_logits = self.from_logits and self.fingerprint is None
        # Binary masks may lack their last axis.
        if np.ndim(x) == 1 + self.prediction_rank and self.task.accepts_rank(np.ndim(x) + 1):
            x = np.expand_dims(x, -1)
        return iterate_array(x, None, None, ReadOptions(self.task.name, from_logits), self.columns)

    def _run_model(self, model: keras.Model, x: Any, verbose: int) -> Iterator[Predictions]:
        self.check_model(model)
        for batch in iterate_with_progress(Batches(match_input_columns(model, x)), verbose):
            # A layer such as `Discretization` maps NaN to finite outputs.
            if not self.allows_nonfinite_inputs:
                check_finite(batch.x)
            yield from self._reader.read_batch(Batch(batch.x))

    @cached_property
    def _reader(self) -> ModelReader:
        """One reader for all calls, so that the model is compiled once."""
        return ModelReader(self.logits_model, ReadOptions())

    def check_model(
        self, model: keras.Model, task: Task | None = None, class_names: list[str] | None = None
    ) -> keras.Model:
        """Return the model whose probabilities the rule reads, and refuse any other model.

        That is `model`, or the classifier in it if `model` is calibrated and the rule was fitted
        on that classifier. A rule that was fitted on an array has no fingerprint to compare.
        """
        if task is not None:
            self._check_task(task)
        names, columns = list(class_names or ()), self.columns or []
        if names != columns and sorted(names) == sorted(columns):
            raise ValueError(
                f"`class_names` must be in the order of the columns that `{self.function_name}` "
                f"got, {columns!r:.200}. Received: {names!r:.200}. Reorder the columns."
            )
        if self.fingerprint is None or compute_fingerprint(model) == self.fingerprint:
            return model
        inner = find_uncalibrated_logits(model)
        if inner is not None and compute_fingerprint(inner.model) == self.fingerprint:
            return inner.model
        raise ValueError(
            f"The result of `{self.function_name}` holds only for the model that it was fitted "
            f"on. Received: the model {model.name!r:.100}, which has other weights. It is another "
            f"model, or has been trained since. Call `{self.function_name}` again."
        )

    def _check_task(self, task: Task) -> None:
        expected, received = (
            f"{item.name} predictions of {item.num_names} classes" for item in (self.task, task)
        )
        if expected != received:
            raise ValueError(
                f"The result of `{self.function_name}` needs {expected}, on which it was fitted. "
                f"Received: {received}. Use the same model."
            )

    def save(self, path: FilePath) -> None:
        """Write a JSON file with the thresholds and the model's fingerprint, atomically."""
        config = {"format": type(self).__name__, "version": FORMAT_VERSION}
        config |= {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        config["task"] = {"name": self.task.name, "num_columns": self.task.num_columns}
        del config["logits_model"]
        # Strict JSON has no infinity, so that becomes a string.
        config = json.loads(json.dumps(config, default=np.ndarray.tolist), parse_constant=str)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(config, indent=2) + "\n")

    @classmethod
    def load(cls, path: FilePath, model: keras.Model | None = None) -> Self:
        """Read a file that `save` wrote.

        Args:
            path: The file.
            model: The model that it was fitted on. Another one is refused. With none, `predict`
                takes probabilities instead of inputs.
        """
        try:
            config = json.loads(Path(path).expanduser().read_bytes())
            file_format, version = config.pop("format"), config.pop("version")
            if file_format != cls.__name__ or version != FORMAT_VERSION:
                raise ValueError(f"it has the format {file_format!r:.50}, version {version!r:.20}")
            task = TASKS[config["task"]["name"]](int(config["task"]["num_columns"]))
            rule = cls(**config | {"task": task, "logits_model": None})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"`path` must be a file of `{cls.__name__}.save`, version {FORMAT_VERSION}. "
                f"Received: {str(path)!r}, which gave {error!r:.300}. For a later version, "
                "upgrade keras_aradals."
            ) from error
        if model is None:
            return rule
        check_model(model)
        try:
            source = rule.check_model(model)
        except ValueError as error:
            raise ValueError(f"The file {str(path)!r} belongs to another model. {error}") from None
        from_logits = None if rule.fingerprint is None else rule.from_logits
        rule.logits_model = Logits(source, from_logits, task.name)
        return rule


def to_constant(values: Any, probabilities: Tensor) -> Array:
    """Convert thresholds to the dtype of `probabilities`, so that every runtime compares alike."""
    return np.asarray(values, keras.backend.standardize_dtype(probabilities.dtype))


def validate_thresholds(values: Any, *shapes: tuple[int, ...]) -> Array:
    """Return `values` as floats of one of `shapes`, which a damaged file may not have."""
    values = np.asarray(values, float)
    if values.shape not in shapes or not (values >= 0).all():
        raise ValueError(
            f"Thresholds must be at least 0, with a shape in {shapes}. Received: {values!r:.200}."
        )
    return values
