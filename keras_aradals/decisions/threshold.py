"""The rule that `choose_threshold` returns."""

import dataclasses
from typing import Any, override

import numpy as np

from keras_aradals.decisions.rule import Rule, to_constant, validate_thresholds
from keras_aradals.math.class_scores import get_array_namespace
from keras_aradals.utils.types import Tensor
from keras_aradals.utils.validation import validate_choice

DEFERRED = -1
_OUTPUT_NAMES = {
    "max_error": "accepted",
    "min_precision": "is_positive",
    "min_recall": "is_positive",
    "costs": "decision",
}


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Threshold(Rule):
    """The result of `choose_threshold`.

    `predict(x)` gives a boolean for each prediction: whether it is accepted, or for a precision or
    a recall whether it is positive. For costs it gives the class index, or -1 to defer.

    Attributes:
        objective: "max_error", "min_precision", "min_recall" or "costs".
        value: The least probability to accept. It is an array with `per_class=True` and for a
            multi-label model, in which infinity accepts nothing.
        positive_class: None if `value` applies to the top probability, and 1 if it applies to the
            probability of class 1.
        coverage: The fraction of the held-out predictions that is accepted, positive or decided.
            For a multi-label model, this and `error` have an entry for each label.
        error: The fraction of those that is wrong.
        uncertified: The names of the classes or labels for which the samples support only the
            trivial threshold: it accepts nothing, or for a recall everything.
        cost: For costs, the mean cost of a held-out sample.
        defer_range: For costs, the probabilities `[low, high)` of class 1 that are deferred.
        num_classes: The model's number of classes, 2 for a sigmoid.
        samples: The number of held-out samples.
    """

    function_name = "choose_threshold"
    objective: str
    value: Any
    coverage: Any = np.nan
    error: Any = np.nan
    uncertified: list[str] = dataclasses.field(default_factory=list)
    cost: float | None = None
    defer_range: Any = (0.0, 0.0)

    def __post_init__(self) -> None:
        validate_choice("objective", self.objective, tuple(_OUTPUT_NAMES))
        values = validate_thresholds(self.value, (), (self.task.num_names,))
        self.value, self.coverage, self.error = (
            np.asarray(item, float) if np.ndim(item) else float(item)
            for item in (values, self.coverage, self.error)
        )
        self.defer_range = tuple(validate_thresholds(self.defer_range, (2,)).tolist())

    @property
    def positive_class(self) -> int | None:
        return None if self.objective == "max_error" else 1

    @property
    @override
    def output_name(self) -> str:
        return _OUTPUT_NAMES[self.objective]

    @override
    def compute_outputs(self, probabilities: Tensor, xp: Any = None) -> dict[str, Tensor]:
        xp = xp or get_array_namespace(probabilities)
        values = to_constant(self.value, probabilities)
        if self.positive_class is None:
            class_id = xp.argmax(probabilities, axis=-1)
            if values.ndim and not self.task.has_independent_labels:
                values = xp.take(values, class_id)
            accepted = xp.greater_equal(xp.max(probabilities, axis=-1), values)
            return {"accepted": accepted, "class_id": class_id}
        scores = probabilities[..., self.positive_class]
        is_positive = xp.greater_equal(scores, values)
        class_id = xp.where(is_positive, 1, 0)
        if self.objective != "costs":
            return {"is_positive": is_positive, "class_id": class_id}
        low, high = (to_constant(end, probabilities) for end in self.defer_range)
        accepted = xp.logical_or(xp.less(scores, low), xp.greater_equal(scores, high))
        decision = xp.where(accepted, class_id, DEFERRED)
        return {"decision": decision, "accepted": accepted, "class_id": class_id}
