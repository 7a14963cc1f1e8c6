"""The served outputs: probabilities, and the decisions that follow from them."""

import dataclasses
import math

import tensorflow as tf

from keras_aradals.decisions.rule import Rule
from keras_aradals.tasks.base import Task
from keras_aradals.utils.types import Tensor


@dataclasses.dataclass
class ResponseBuilder:
    """Computes a response from the outputs of a `ServingNetwork`.

    Attributes:
        rules: Each threshold or set rule, with the key of the logits that it was fitted on.
        allow_nan: Whether a sample with NaN or infinite inputs can be valid.
        with_probabilities: Whether to serve `probabilities`.
    """

    class_names: list[str] | None
    rules: list[tuple[Rule, str]]
    monitor_id: int | None
    allow_nan: bool
    with_probabilities: bool

    def build_response(
        self, task: Task, inputs: list[Tensor], network_outputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Return the outputs by name. Those of an invalid sample are NaN, -1, False or empty."""
        outputs = dict(network_outputs)
        mask, keys = outputs.pop("mask", None), outputs.keys() & {"logits", "uncalibrated_logits"}
        softmaxes = {key: tf.nn.softmax(outputs.pop(key)) for key in sorted(keys)}
        probabilities = softmaxes["logits"]
        outputs["class_id"] = tf.argmax(probabilities, axis=-1)
        for rule, key in self.rules:
            # A threshold's `class_id` replaces the most probable class, so that all outputs agree.
            outputs |= rule.compute_outputs(softmaxes[key], xp=tf.experimental.numpy)
        class_id = outputs["class_id"]
        outputs["confidence"] = tf.gather(probabilities, class_id, batch_dims=class_id.shape.rank)
        if task.has_independent_labels:
            outputs["is_positive"] = tf.equal(class_id, 1)
        if self.with_probabilities:
            outputs["probabilities"] = task.select_named_scores(probabilities)

        # A NaN logit makes the confidence NaN, but a ReLU or a pooling layer can hide a NaN input.
        checked = [outputs["confidence"], *([] if self.allow_nan else inputs)]
        is_valid = _find_finite_samples(checked)
        # Padding gets no decision either.
        is_decided = is_valid if mask is None else mask & _expand_rank(is_valid, mask)
        for key, values in outputs.items():
            condition = is_valid if values.dtype.is_floating else is_decided
            fill_value = math.nan if values.dtype.is_floating else -1
            condition = _expand_rank(condition, values)
            if values.dtype.is_bool:
                outputs[key] = condition & values
            else:
                outputs[key] = tf.where(condition, values, tf.constant(fill_value, values.dtype))
        if self.monitor_id is not None:
            outputs["monitor_id"] = tf.zeros_like(is_valid, tf.int64) + self.monitor_id
        return outputs | self._get_names(task, outputs["class_id"]) | {"valid": is_valid}

    def _get_names(self, task: Task, class_id: Tensor) -> dict[str, Tensor]:
        # A name for each pixel would only enlarge the response.
        if self.class_names is None or class_id.shape.rank > 2:
            return {}
        names = ["", *self.class_names]
        if task.has_independent_labels:
            indices = tf.maximum(class_id, 0) * tf.range(1, len(names), dtype=tf.int64)
            return {"label_names": tf.gather(names, indices)}
        return {"class_name": tf.gather(names, class_id + 1)}


def _find_finite_samples(tensors: list[Tensor]) -> Tensor:
    """Return for each sample whether all its values in the float `tensors` are finite."""
    is_finite = [
        tf.reduce_all(tf.math.is_finite(tensor), list(range(1, tensor.shape.rank)))
        for tensor in tensors
        if tensor.dtype.is_floating
    ]
    return tf.reduce_all(is_finite, axis=0)


def _expand_rank(condition: Tensor, values: Tensor) -> Tensor:
    for _ in range(values.shape.rank - condition.shape.rank):
        condition = tf.expand_dims(condition, -1)
    return condition
