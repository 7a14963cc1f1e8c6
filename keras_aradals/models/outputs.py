"""Inferring and validating what a model outputs: the task, and logits or probabilities."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_aradals.backend import native
from keras_aradals.data.batches import check_finite, to_tensors
from keras_aradals.math.class_scores import are_probabilities
from keras_aradals.models.activations import ActivationRecord
from keras_aradals.models.preprocessing import RunsPreprocessor, get_preprocessor, preprocess_batch
from keras_aradals.tasks.base import Task
from keras_aradals.tasks.inference import infer_task
from keras_aradals.utils.types import Array, Nest, Tensor

# Fewer distinct rows of logits can sum to 1 by chance.
_MIN_DISTINCT_ROWS = 4


def _get_loss_settings(loss: Any) -> tuple[str, dict[str, Any]]:
    """Return the lower-case function name and the settings of a model's only compiled loss."""
    losses = keras.tree.flatten(loss)
    if len(losses) != 1:
        return "", {}
    (loss,), settings = losses, {}
    if isinstance(loss, keras.losses.Loss):
        settings = vars(loss) if hasattr(loss, "from_logits") else loss.get_config()
        loss = getattr(loss, "fn", None)
    if callable(loss) and loss.__module__.startswith("keras."):
        loss = getattr(loss, "__name__", None)
    return loss.lower() if isinstance(loss, str) else "", settings


def get_loss_from_logits(loss: Any) -> bool | None:
    """Return whether a compiled loss takes logits, or None if it does not specify that."""
    name, settings = _get_loss_settings(loss)
    if "from_logits" in settings:
        return bool(settings["from_logits"])
    return False if "crossentropy" in name or name in ("ce", "bce") else None


def infer_model_task(
    output: Tensor,
    record: ActivationRecord,
    loss: Any,
    task: str | None = None,
    ignore_class: int | None = None,
) -> Task:
    """Return the task that `task` names, or else the one that the activation or `loss` implies."""
    activation, (name, settings) = record.find_activation_name(output), _get_loss_settings(loss)
    has_binary_loss = name.startswith("binary") or name == "bce"
    is_independent = activation == "sigmoid" or (has_binary_loss and activation is None)
    ignore_class = settings.get("ignore_class") if ignore_class is None else ignore_class
    result = infer_task(output.shape, task, ignore_class, is_independent)
    expected = "sigmoid" if result.uses_sigmoid else "softmax"
    if activation not in (None, expected):
        raise ValueError(
            f"A {result.name} model with {result.num_columns} output column(s) must end with a "
            f"{expected} or with logits. Received: a {activation}. Correct the last activation, "
            "the labels or `task`."
        )
    return result


def infer_from_logits(
    output: Tensor,
    record: ActivationRecord,
    loss: Any,
    from_logits: bool | None,
    task: Task | None = None,
) -> bool:
    """Return whether a model outputs logits, as opposed to probabilities.

    `from_logits` decides, or else the compiled `loss`, or else the last activation in `record`.
    An `output` that contradicts the result is refused. `task` is inferred by default.
    """
    task = task or infer_model_task(output, record, loss)
    has_activation = record.find_logits(output) is not None
    if from_logits is not None:
        result, source = from_logits, f"`from_logits={from_logits}`"
    elif (compiled := get_loss_from_logits(loss)) is not None:
        result, source = compiled, "The compiled loss"
    else:
        result, source = not has_activation, "The last activation"

    if native.is_concrete(output):
        values = native.to_local_array(ops.cast(output, "float32"))
        check_finite_outputs(values)
        rows = task.to_class_scores(values, False).reshape(-1, task.num_classes)
        is_valid = are_probabilities(rows).all()
        if not result and not is_valid:
            first_row = np.array2string(values[0].squeeze(), precision=3, threshold=12)
            raise ValueError(
                f"{source} says that the model outputs probabilities that sum to 1. Received: the "
                f"output {first_row}. Use `from_logits=True` for logits, or end the model with a "
                "softmax."
            )
        if is_valid and from_logits is None and not has_activation and not task.uses_sigmoid:
            subsample = rows[:: max(1, len(rows) // 256)]
            has_activation = len(np.unique(subsample, axis=0)) >= _MIN_DISTINCT_ROWS
    if result and has_activation:
        raise ValueError(
            f"{source} says that the model outputs logits, but it outputs probabilities. "
            "Use `from_logits=False`, or remove the final softmax or sigmoid."
        )
    return result


def get_single_output(outputs: Nest, index: int | None = None) -> Tensor:
    """Return a model's only output, or the one at `index`."""
    outputs = keras.tree.flatten(outputs)
    if len(outputs) == 1:
        return outputs[0]
    if index is None:
        raise ValueError(
            f"The model must have one output. Received: a model with {len(outputs)}. "
            "Pass `keras.Model(model.input, model.get_layer(name).output)`."
        )
    return outputs[index]


def check_model(model: Any, name: str = "model") -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`{name}` must be a Keras model. Received: {model!r:.200}.")


def check_matches_predict(model: keras.Model, x: Nest) -> None:
    """Refuse a model whose `predict(x)` is not its preprocessor followed by its call."""
    methods = {getattr(m, "__func__", m) for m in (model.predict, model.predict_step)}
    # These are known to do just that, and compiling them would take seconds.
    if methods <= {keras.Model.predict, keras.Model.predict_step, RunsPreprocessor.predict}:
        for member in getattr(model, "members", ()) if isinstance(model, RunsPreprocessor) else ():
            check_matches_predict(member, x)
        return

    def flatten_outputs(outputs: Nest) -> Array:
        leaves = [native.to_local_array(leaf).ravel() for leaf in keras.tree.flatten(outputs)]
        return np.concatenate(leaves).astype(float)

    inputs = to_tensors(preprocess_batch(get_preprocessor(model), x))
    called = flatten_outputs(model(inputs, training=False))
    predicted = flatten_outputs(model.predict(x, verbose=0))
    # The tolerance is that of bfloat16.
    if called.shape != predicted.shape or not np.allclose(called, predicted, rtol=0.05, atol=0.02):
        raise ValueError(
            f"`{model.name}.predict(x)` must give what calling the model gives, after its KerasHub "
            f"preprocessor if it has one. Received: {predicted[:4].round(3)} from `predict`, and "
            f"{called[:4].round(3)} from the call. Move the steps that only `predict` or "
            "`predict_step` takes into the model's `call`."
        )


class NonFiniteOutputError(ValueError):
    """A model returned NaN or +inf."""


def check_finite_outputs(values: Array, x: Nest = None) -> None:
    """Refuse NaN and +inf in `values`. The error names the inputs `x` if those are not finite."""
    if not values.max(initial=0) < np.inf:
        if x is not None:
            check_finite(x)
        raise NonFiniteOutputError(
            "The model's outputs hold NaN or infinity, so its weights have probably diverged. "
            "Lower the learning rate or check the inputs' scale."
        )
