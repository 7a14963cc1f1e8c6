"""A deep ensemble whose members train in one `fit()`, each on a separate loss."""

import threading
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_aradals.data.batches import to_tensors
from keras_aradals.keras_internals.compiled_loss import call_compiled_loss
from keras_aradals.keras_internals.layers import set_mask
from keras_aradals.models.activations import ActivationRecord
from keras_aradals.models.inputs import create_dummy_inputs, get_declared_inputs
from keras_aradals.models.logits import Logits, deserialize_built_model
from keras_aradals.models.outputs import (
    check_model,
    get_loss_from_logits,
    get_single_output,
    infer_model_task,
)
from keras_aradals.models.preprocessing import (
    Preprocessor,
    RunsPreprocessor,
    get_preprocessor,
    run_preprocessor,
)
from keras_aradals.tasks.base import Task
from keras_aradals.utils.types import Nest, Tensor


@keras.saving.register_keras_serializable("keras_aradals")
class Ensemble(RunsPreprocessor, keras.Model):
    """A model that outputs the mean probability of its members, for any task.

    Compile it with a loss on probabilities. `fit()` trains each member on a separate loss and logs
    their mean, while validation and metrics see the mean prediction. With `ARAdaLS()` the
    members share their soft labels, which follow the calibration of the mean.

    Args:
        members: Classifiers with the same inputs and classes. They are used, not copied.
            Each one's KerasHub preprocessor is run, if it has one.
        from_logits: Whether the members output logits, as one value or one for each. By default
            each member's compiled loss decides, or else its last activation.
        task: "multiclass", "multilabel" or "segmentation". Only multi-label members that output
            logits and are not compiled need it.
        name: The model's name.
    """

    def __init__(
        self,
        members: Sequence[keras.Model],
        from_logits: bool | Sequence[bool | None] | None = None,
        *,
        task: str | None = None,
        name: str | None = None,
    ) -> None:
        _check_members(members)
        # `compile` scales the loss for a model with this policy.
        is_mixed = any(member.dtype_policy.name == "mixed_float16" for member in members)
        super().__init__(
            name=name, dtype="mixed_float16" if is_mixed else "float32", autocast=False
        )
        # Passes the members' outputs from `call` to `compute_loss`, which saves a forward pass.
        self._thread_state = threading.local()
        flags = from_logits if isinstance(from_logits, Sequence) else [from_logits] * len(members)
        if len(flags) != len(members):
            raise ValueError(
                f"`from_logits` must have one entry for each of the {len(members)} members. "
                f"Received: from_logits={from_logits}."
            )
        self._is_task_given = task is not None
        self._logits_models = [Logits(*pair, task) for pair in zip(members, flags, strict=True)]
        for logits_model in self._logits_models:
            logits_model.build(None)
        self._softmax = keras.layers.Activation("softmax", dtype="float32")
        self._sigmoid = keras.layers.Activation("sigmoid", dtype="float32")
        if (inputs := create_dummy_inputs(get_declared_inputs(self))) is not None:
            self(to_tensors(inputs), training=False)

    @property
    def members(self) -> list[keras.Model]:
        return [logits_model.model for logits_model in self._logits_models]

    @property
    def preprocessor(self) -> Preprocessor | None:
        """If any member has one, a function that returns a dict with each member's inputs."""
        preprocessors = {key: get_preprocessor(m) for key, m in self._get_members_by_key().items()}
        if not any(preprocessors.values()):
            return None
        return lambda x: {key: run_preprocessor(value, x) for key, value in preprocessors.items()}

    def _get_members_by_key(self) -> dict[str, keras.Model]:
        return {f"member_{index}": member for index, member in enumerate(self.members)}

    def get_declared_inputs(self) -> Nest | None:
        declared = {key: get_declared_inputs(m) for key, m in self._get_members_by_key().items()}
        if self.preprocessor is None:
            return next((inputs for inputs in declared.values() if inputs is not None), None)
        if any(inputs is None for inputs in declared.values()):
            return None

        def rename_inputs(key: str, inputs: Nest) -> Nest:
            # Keras expects a tensor directly in a dict to be named by its key.
            def rename_input(x: keras.KerasTensor) -> keras.KerasTensor:
                name = f"{key}_{x.name}" if keras.tree.is_nested(inputs) else key
                return keras.KerasTensor(x.shape, x.dtype, name=name)

            return keras.tree.map_structure(rename_input, inputs)

        return {key: rename_inputs(key, inputs) for key, inputs in declared.items()}

    def build(self, input_shape: Any) -> None:
        # The members build themselves when they are called.
        self.built = True

    def _split_inputs(self, inputs: Nest) -> list[Nest]:
        if self.preprocessor is None:
            return [inputs] * len(self._logits_models)
        return [inputs[key] for key in self._get_members_by_key()]

    def compute_output_spec(self, inputs: Nest, **kwargs: Any) -> keras.KerasTensor:
        if not all(member.built for member in self.members):
            return super().compute_output_spec(inputs, **kwargs)
        pairs = zip(self.members, self._split_inputs(inputs), strict=True)
        shapes = [get_single_output(member.compute_output_spec(x)).shape for member, x in pairs]
        return keras.KerasTensor(max(shapes, key=lambda shape: shape[-1]))

    def _get_task(self) -> Task:
        """Return the members' task. With two classes, a softmax takes precedence over a sigmoid."""
        tasks = [logits_model.task for logits_model in self._logits_models]
        if len({(task.name, task.num_labels, task.num_classes) for task in tasks}) > 1:
            received = ", ".join(f"{task.name} with {task.num_columns} columns" for task in tasks)
            raise ValueError(f"Members must have the same classes and task. Received: {received}.")
        return max(tasks, key=lambda task: task.num_columns)

    def call(self, inputs: Nest, training: bool | None = None) -> Tensor:
        pairs = zip(self._logits_models, self._split_inputs(inputs), strict=True)
        results = [logits_model.compute_logits_and_mask(x, training) for logits_model, x in pairs]
        logits, task = [result[0] for result in results], self._get_task()
        mask = next((mask for _, mask in results if mask is not None), None)

        def compute_probabilities(logits: Tensor) -> Tensor:
            activation = self._sigmoid if task.uses_sigmoid else self._softmax
            probabilities = activation(task.to_outputs(logits, from_logits=True))
            set_mask(probabilities, mask)
            return probabilities

        # Averaging in log space keeps the logits exact for an attack, however saturated they are.
        log_sum = ops.logsumexp(ops.stack(list(map(ops.log_softmax, logits))), axis=0)
        mean = compute_probabilities(log_sum)
        self._thread_state.outputs = [mean, *map(compute_probabilities, logits)] if training else []
        return mean

    def compute_loss(
        self,
        x: Nest = None,
        y: Nest = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        self._check_loss(y_pred)
        if not training:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        outputs = getattr(self._thread_state, "outputs", [])
        if not outputs or outputs[0] is not y_pred:
            self(x, training=True)
        (_, first, *others), self._thread_state.outputs = self._thread_state.outputs, []
        total = super().compute_loss(x, y, first, sample_weight, training)
        for output in others:
            total = total + call_compiled_loss(self, y, output, sample_weight)
        # The sum gives each member the gradient that it would get alone. The mean is logged.
        return total - ops.stop_gradient(total * (1 - 1 / len(self._logits_models)))

    def _check_loss(self, y_pred: Tensor) -> None:
        if get_loss_from_logits(self.loss):
            raise ValueError(
                "An Ensemble outputs probabilities, whatever its members output. "
                "Compile it with a loss that has `from_logits=False`."
            )
        is_ambiguous = all(m.from_logits and m.model.loss is None for m in self._logits_models)
        if self._is_task_given or not is_ambiguous or len(y_pred.shape) > 2:
            return
        if infer_model_task(y_pred, ActivationRecord(), self.loss).name != self._get_task().name:
            raise ValueError(
                "The Ensemble applies a softmax to its members' logits. Received: a binary loss. "
                'Pass `task="multilabel"` to `Ensemble`, or use a categorical loss.'
            )

    def get_config(self) -> dict[str, Any]:
        configs = [logits_model.get_config() for logits_model in self._logits_models]
        return {
            "name": self.name,
            "members": [config["model"] for config in configs],
            "from_logits": [config["from_logits"] for config in configs],
            "task": configs[0]["task"],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        members = [deserialize_built_model(member) for member in config["members"]]
        return cls(members, config["from_logits"], task=config.get("task"), name=config["name"])


def _check_members(members: Sequence[keras.Model]) -> None:
    if not isinstance(members, list | tuple):
        raise TypeError(f"`members` must be a list of Keras models. Received: {members!r:.200}.")
    if not members:
        raise ValueError("An Ensemble needs at least one member. Received: an empty list.")
    for member in members:
        check_model(member, "members")
    if len(set(map(id, members))) < len(members):
        raise ValueError("A model occurs twice in `members`. Build each member separately.")
    declared = [get_declared_inputs(m) for m in members if get_preprocessor(m) is None]
    shapes = [
        [tuple(leaf.shape[1:]) for leaf in keras.tree.flatten(inputs)]
        for inputs in declared
        if inputs is not None
    ]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"Members must take the same inputs. Received: the shapes {shapes}.")
