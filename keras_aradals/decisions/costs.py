"""The two-class decision of least expected cost."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_aradals.decisions.held_out import HeldOutData
from keras_aradals.decisions.rounding import list_candidate_thresholds
from keras_aradals.decisions.threshold import DEFERRED, Threshold
from keras_aradals.predictions.base import Predictions
from keras_aradals.utils.types import Array
from keras_aradals.utils.validation import validate_choice, validate_positive_float

_COST_KEYS = ("false_negative", "false_positive", "defer")
# The samples override the Bayes threshold if they contradict it by so many standard deviations.
_MIN_Z_SCORE = 3.0


def validate_costs(costs: Any) -> dict[str, float]:
    if not isinstance(costs, Mapping):
        raise TypeError(
            f"`costs` must be a dict with keys in {_COST_KEYS}. Received: {costs!r:.100}."
        )
    for key in costs:
        validate_choice("costs key", key, _COST_KEYS)
    if missing := [key for key in _COST_KEYS[:2] if key not in costs]:
        raise ValueError(f"`costs` must have the key {missing[0]!r}. Received: {costs!r:.200}.")
    return {key: validate_positive_float(f"costs[{key!r}]", cost) for key, cost in costs.items()}


def fit_cost_threshold(
    data: HeldOutData, batch: Predictions, costs: dict[str, float], class_weights: Array
) -> Threshold:
    """Fit a `Threshold` that predicts class 0, defers or predicts class 1.

    `class_weights` are the importance weights of class 0, class 1 and out-of-scope samples.
    """
    is_counted = batch.is_counted
    scores, labels = batch.probabilities[is_counted, 1], batch.labels[is_counted]
    if not len(labels):
        raise ValueError("At least one label must differ from `ignore_class`. Received: none.")
    # Rows are decisions and columns are labels. The index -1 is to defer, and out of scope.
    negative, positive, defer = cost_matrix = class_weights * np.array(
        [
            [0, costs["false_negative"], costs["false_negative"]],
            [costs["false_positive"], 0, costs["false_positive"]],
            [costs.get("defer", 0)] * 3,
        ]
    )
    value, low, high = find_cost_threshold(scores, labels, negative - positive), 0.0, 0.0
    if "defer" in costs:
        low = find_cost_threshold(scores, labels, negative - defer)
        high = find_cost_threshold(scores, labels, defer - positive)
    threshold = Threshold(
        **data.create_rule_fields(),
        objective="costs",
        value=np.clip(value, low, high) if low < high else value,
        defer_range=(low, high) if low < high else (0, 0),
    )
    decisions = threshold.compute_outputs(batch.probabilities)["decision"][is_counted]
    weights = class_weights[labels] / class_weights[labels].sum()
    decided_weights = weights * (decisions != DEFERRED)
    threshold.cost = float(cost_matrix[decisions, labels].sum() / class_weights[labels].sum())
    threshold.coverage = float(decided_weights.sum())
    threshold.error = float(decided_weights @ (decisions != labels)) / (threshold.coverage or 1)
    action = f"Predict class 1 from a probability of {threshold.value:.6g}"
    if low < high:
        action = f"Predict class 0 below a probability of {low:.6g}, and class 1 from {high:.6g}"
    threshold.summary = (
        f"{action}. On the {threshold.samples:,} held-out samples that costs {threshold.cost:.4g} "
        f"a sample, and defers {1 - threshold.coverage:.1%} of them."
    )
    return threshold


def find_cost_threshold(scores: Array, labels: Array, savings: Array) -> float:
    """Return the probability of class 1 from which one decision is cheaper than another.

    It is the Bayes threshold, which is optimal for calibrated probabilities. If the labels between
    that and the threshold of least empirical cost contradict those probabilities, it is the latter.

    Args:
        savings: How much less the first decision costs, for each label.
    """
    loss, gain = -savings[0], savings[1]
    bayes = np.inf if gain <= 0 else max(loss, 0) / (max(loss, 0) + gain)
    order = np.argsort(-scores)
    counts, thresholds = list_candidate_thresholds(scores[order])
    totals = np.append(0, np.cumsum(savings[labels[order]])[counts - 1])
    empirical = np.append(np.inf, thresholds)[totals.argmax()]

    signs = (scores >= empirical).astype(int) - (scores >= bayes)
    probabilities = np.clip(scores, 0, 1, dtype=float)
    excess_saving = signs @ (savings[labels] - (probabilities * (gain + loss) - loss))
    variance = (gain + loss) ** 2 * (np.abs(signs) @ (probabilities * (1 - probabilities)))
    # The last term is a continuity correction, so that one unlikely label decides nothing.
    is_contradicted = excess_saving > _MIN_Z_SCORE * np.sqrt(variance) + abs(gain + loss)
    return float(empirical if is_contradicted else bayes)
