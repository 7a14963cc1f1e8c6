"""Finding the output whose labels are smoothed, with its task and its compiled loss."""

import dataclasses
import math
from typing import Any, NamedTuple

import keras

from keras_aradals.attacks.attacked_model import take_probe_rows
from keras_aradals.data import tags
from keras_aradals.data.batches import Batch, to_tensors
from keras_aradals.keras_internals.compiled_loss import CompiledLoss, list_compiled_losses
from keras_aradals.losses import AdaptiveSmoothingCrossentropy, LabelSmoothingCrossentropy
from keras_aradals.models.activations import ActivationRecorder
from keras_aradals.models.outputs import infer_from_logits, infer_model_task
from keras_aradals.tasks.base import Shape, Task
from keras_aradals.tasks.inference import infer_task
from keras_aradals.tasks.multilabel import MultilabelTask, is_multi_hot

# The class in which Keras wraps a loss that is given as a function or a name.
_FunctionWrapper: Any = keras.losses.CategoricalCrossentropy.__base__
_CROSSENTROPIES = (
    keras.losses.sparse_categorical_crossentropy,
    keras.losses.categorical_crossentropy,
    keras.losses.binary_crossentropy,
)


class OutputOptions(NamedTuple):
    """The arguments of `ARAdaLS` that select and describe the output."""

    output: str | int | None = None
    from_logits: bool | None = None
    task: str | None = None
    ignore_class: int | None = None


@dataclasses.dataclass(frozen=True)
class SmoothedOutput:
    """The output whose labels are smoothed.

    Attributes:
        loss_index: The index of its loss among the compiled losses.
        has_siblings: Whether other outputs have a loss too.
        shape: Its shape on the first batch, with None for the number of rows.
        is_crossentropy: Whether its loss is a plain cross-entropy, which takes soft labels.
    """

    loss_index: int
    compiled: CompiledLoss
    has_siblings: bool
    task: Task
    shape: Shape
    from_logits: bool
    is_crossentropy: bool
    label_smoothing: float

    @property
    def prediction_shape(self) -> Shape:
        return self.task.get_prediction_shape(self.shape)

    @property
    def predictions_per_sample(self) -> int:
        return math.prod(self.prediction_shape)

    @property
    def loss_soft_labels(self) -> keras.Variable | None:
        """The variable of its loss, if that is `AdaptiveSmoothingCrossentropy`."""
        return getattr(self.compiled.loss, "soft_labels", None)


def find_smoothed_output(
    model: keras.Model, batch: Batch, options: OutputOptions
) -> SmoothedOutput:
    """Run a few rows of a host batch through `model`, and validate its output and loss."""
    if model.loss is None:
        raise create_loss_error([None])
    x, y, sample_weight = to_tensors(take_probe_rows(tuple(batch)))
    if not model.built:
        model(x, training=False)
    with ActivationRecorder(model).record() as record, keras.StatelessScope():
        outputs = model(x, training=False)
    if len(getattr(outputs, "shape", ())) > 2 and hasattr(y, "shape"):
        # The loss would raise a broadcasting error for masks of another size.
        infer_task(outputs.shape).check_label_shape(y.shape, outputs.shape)
    losses = list_compiled_losses(model, tags.remove_tags(y), outputs, sample_weight)
    loss_index = _select_loss(losses, options.output)
    compiled = losses[loss_index]
    y_pred = keras.tree.flatten(outputs)[compiled.output_index]
    is_crossentropy, task_name = _is_crossentropy(compiled.loss), options.task
    if task_name is None and not is_crossentropy and len(y_pred.shape) == 2:
        labels = keras.tree.flatten(batch.y)[compiled.label_index]
        task_name = MultilabelTask.name if is_multi_hot(labels, options.ignore_class) else None
    # A function's wrapper has no settings, and its `get_config` would import TensorFlow.
    loss = compiled.loss.fn if type(compiled.loss) is _FunctionWrapper else compiled.loss
    task = infer_model_task(y_pred, record, loss, task_name, options.ignore_class)
    _check_loss_fits_task(compiled.loss, task)
    return SmoothedOutput(
        loss_index,
        compiled,
        has_siblings=len(losses) > 1,
        task=task,
        shape=(None, *y_pred.shape[1:]),
        from_logits=infer_from_logits(y_pred, record, loss, options.from_logits, task),
        is_crossentropy=is_crossentropy,
        label_smoothing=getattr(compiled.loss, "label_smoothing", 0.0),
    )


def create_bypass_error(step_name: str, consequence: str) -> ValueError:
    return ValueError(
        f"The model's `{step_name}` or `compute_loss` does not use the compiled loss, so "
        f"{consequence}. Get the loss from `self.compute_loss(x, y, y_pred, sample_weight)`, and "
        "call `super().compute_loss(...)` if you override that."
    )


def create_loss_error(losses: Any) -> ValueError:
    names = [getattr(loss, "name", loss) for loss in keras.tree.flatten(losses)]
    return ValueError(
        "Soft labels need a cross-entropy loss. "
        f"Received: loss={', '.join(map(str, names))}. Compile the model with Keras's sparse "
        "categorical, categorical or binary cross-entropy, or `AdaptiveSmoothingCrossentropy`. "
        "Multi-label and segmentation models may also have a focal or a custom loss."
    )


def _is_built_in(loss: keras.losses.Loss) -> bool:
    return getattr(getattr(loss, "fn", None), "__module__", "").startswith("keras.")


def _is_crossentropy(loss: keras.losses.Loss) -> bool:
    loss_type = type(loss)
    if loss_type in (AdaptiveSmoothingCrossentropy, LabelSmoothingCrossentropy):
        return True
    # A subclass that overrides the computation would silently lose its override.
    return (
        loss_type.call is _FunctionWrapper.call
        and loss_type.__call__ is keras.losses.Loss.__call__
        and loss.fn in _CROSSENTROPIES
    )


def _select_loss(losses: list[CompiledLoss], output: str | int | None) -> int:
    names = [compiled.name for compiled in losses]
    indices = [
        index
        for index, compiled in enumerate(losses)
        if output is None or output in (compiled.name, compiled.output_index)
    ]
    if not indices:
        raise ValueError(
            f"`output` must name one of the outputs that have a loss, {names}, or give its "
            f"position. Received: output={output!r}."
        )
    if len(indices) == 1:
        return indices[0]
    indices = [index for index in indices if _is_crossentropy(losses[index].loss)]
    if not indices:
        raise create_loss_error([compiled.loss for compiled in losses])
    if len(indices) > 1:
        raise ValueError(
            f"The outputs {[names[index] for index in indices]} all have a cross-entropy loss. "
            f"Name the one to smooth, as in `ARAdaLS(output={names[indices[0]]!r})`."
        )
    return indices[0]


def _check_loss_fits_task(loss: keras.losses.Loss, task: Task) -> None:
    if not _is_crossentropy(loss):
        is_other_built_in = _is_built_in(loss) and "crossentropy" not in loss.fn.__name__
        if is_other_built_in or task.is_single_label:
            raise create_loss_error(loss)
        return
    function = getattr(loss, "fn", None)
    if function is keras.losses.binary_crossentropy:
        if task.num_classes > 2:
            raise ValueError(
                "Binary cross-entropy needs a sigmoid or logits. Received: a softmax over "
                f"{task.num_classes} classes. Use a categorical cross-entropy, or for multi-label "
                "data end the model with a sigmoid."
            )
    elif task.uses_sigmoid and (function is not None or task.has_independent_labels):
        raise ValueError(
            f"{loss.name} needs a softmax with one output column for each class. Received: "
            f"{task.num_columns} sigmoid column(s). Use binary cross-entropy."
        )
