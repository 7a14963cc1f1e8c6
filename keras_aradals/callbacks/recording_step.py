"""What the training and the validation step share: a replaced loss, and a record of each sample."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

import keras
import numpy as np

from keras_aradals.backend import native
from keras_aradals.callbacks.batch_format import BatchFormat
from keras_aradals.callbacks.ranker import Ranker
from keras_aradals.data.batches import Batch
from keras_aradals.keras_internals.compiled_loss import replace_compiled_loss
from keras_aradals.keras_internals.fit_call import FitCall
from keras_aradals.keras_internals.interceptor import StepInterceptor
from keras_aradals.keras_internals.layers import get_mask
from keras_aradals.models.activations import ActivationRecorder
from keras_aradals.tasks.inference import infer_task
from keras_aradals.utils.types import Array, Nest, Tensor


class RecordingStep(StepInterceptor):
    """Runs the model's step with the smoothed output's loss replaced by `compute_loss`.

    Attributes:
        layout: The structured dtype of a sample's record.
        ranker: Inspects the batches that it needs, if samples are tracked.
    """

    format: BatchFormat
    layout: np.dtype
    ranker: Ranker | None = None

    def __init__(self, model: keras.Model, fit: FitCall, name: str) -> None:
        super().__init__(model, fit, name)
        self._is_prepared, self._is_first_of_pass = False, True
        # Each replica traces its step in a separate thread.
        self._replica = threading.local()

    def prepare_step(self, batch: Batch) -> None:
        """Receive the first batch of the `fit()` as arrays, and set `format` and `layout`."""
        raise NotImplementedError

    def prepare_pass(self) -> None:
        """Set the constants of a pass, and of each call while sample keys are being migrated."""

    @property
    @override
    def needs_batches(self) -> bool:
        return not self._is_prepared or (self.ranker is not None and self.ranker.needs_batches)

    @override
    def inspect_batches(self, batches: list[Nest]) -> None:
        if self._is_first_of_pass:
            self.runner.restore_variables()
        if not self._is_prepared:
            self.prepare_step(_copy_to_host(batches[0]))
            self._recorder, self._is_prepared = ActivationRecorder(self.model), True
        if self.ranker is not None and self.ranker.needs_batches:
            self.ranker.inspect_batches(batches)

    @override
    def prepare_call(self) -> None:
        if self._is_first_of_pass or (self.ranker is not None and self.ranker.is_migrating):
            self.prepare_pass()
        self._is_first_of_pass = False

    @override
    @contextmanager
    def patch_model(self) -> Iterator[None]:
        with (
            self._recorder.record() as self._activations,
            replace_compiled_loss(self.model, self.format.output.loss_index, self.compute_loss),
        ):
            yield

    def compute_loss(self, y_true: Tensor, y_pred: Tensor, weights: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _read_output(self, y_pred: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the class scores as logits, and the padding mask of the predictions, if any."""
        output = self.format.output
        logits = self._activations.to_logits(y_pred, output.from_logits, output.task)
        mask = get_mask(y_pred)
        return logits, None if mask is None or len(mask.shape) != len(logits.shape) - 1 else mask

    def collect_records(self) -> Array | None:
        """Return the records of all processes since the last call, or None if no step has run."""
        self.check_hook_called()
        self._is_first_of_pass, rows = True, self.runner.collect_records()
        if rows is None:
            return None
        records = rows.view(self.layout)[:, 0]
        # Compiled code cannot raise an error, so the labels are validated here.
        shape = None, self.format.output.task.num_classes
        infer_task(shape).validate_labels(records["label"][records["weight"] != 0], shape)
        return records


def _copy_to_host(batch: Nest) -> Batch:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    if y is None:
        raise ValueError("The training and validation data must have labels. Pass `(x, y)` pairs.")

    def copy_leaf(leaf: Tensor | None) -> Array | None:
        return None if leaf is None else native.to_local_array(leaf)

    return Batch(*(keras.tree.map_structure(copy_leaf, part) for part in (x, y, weights)))
