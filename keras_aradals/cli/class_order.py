"""Matching the data's classes to a model's outputs."""

import re
from collections.abc import Callable, Iterable

import numpy as np
from scipy import optimize, special

from keras_aradals.data.class_names import drop_default_names, encode_labels
from keras_aradals.utils.text import format_names
from keras_aradals.utils.types import Array

_REMEDY = "Pass the model's order as --class_names, or as a list in class_names.json beside it."


def is_more_accurate(correct: Array, other_correct: Array, significance: float = 0.01) -> bool:
    """Return whether the mask `correct` has more hits than `other_correct`, by McNemar's test."""
    wins, losses = np.sum(correct & ~other_correct), np.sum(other_correct & ~correct)
    return bool(wins and special.bdtrc(wins - 1, wins + losses, 0.5) < significance)


def _parse_indices(names: list[str], num_classes: int) -> list[int] | None:
    """Return `names` as integers, if they are distinct and below `num_classes`."""
    indices = [int(name) for name in names if name.isdecimal()]
    return indices if len(set(indices)) == len(names) and max(indices) < num_classes else None


def find_model_indices(names: list[str], model_names: list[str]) -> Array:
    """Return the output index of each of the data's classes, by name or else by number."""
    indices = None if set(names) <= set(model_names) else _parse_indices(names, len(model_names))
    return np.array(indices) if indices else encode_labels(names, model_names)


def _list_orders(names: list[str], num_classes: int) -> list[list[str]]:
    """Return the class orders that a model without names may have, starting with the data's."""
    orders = [names] if len(names) == num_classes else []
    if orders and names == sorted(names):
        # As text, 10 comes before 2.
        orders.append(sorted(names, key=lambda s: re.sub(r"\d+", lambda n: n[0].zfill(20), s)))
    if indices := _parse_indices(names, num_classes):
        name_by_index = dict(zip(indices, names, strict=True))
        orders.append([name_by_index.get(index, str(index)) for index in range(num_classes)])
    if not orders:
        raise ValueError(
            f"The model has {num_classes} classes, and the data has {len(names)}: "
            f"{format_names(names)}. {_REMEDY}"
        )
    return [list(order) for order in dict.fromkeys(map(tuple, orders))]


def infer_order(
    names: list[str],
    num_classes: int,
    y: Array,
    get_outputs: Callable[[], Iterable[Array]],
    will_train: bool,
) -> list[str]:
    """Return a model's classes in its order, from its accuracy on the indices `y` into `names`.

    Args:
        get_outputs: Returns the model's outputs for each pixel range that it may take.
        will_train: The model will be trained, so the data's order replaces an ambiguous one.
    """
    orders = _list_orders(names, num_classes)
    if len(orders) == 1 and (will_train or drop_default_names(names) is None):
        return orders[0]
    labels = [find_model_indices(names, order)[y] for order in orders]
    predictions = [outputs.argmax(axis=1) for outputs in get_outputs()]
    best = int(np.argmax([max(np.sum(p == indices) for p in predictions) for indices in labels]))
    # Under a wrong order, the right pixel range still separates the classes best.
    predicted = max(predictions, key=lambda p: sum(np.bincount(y[p == i]).max() for i in {*p}))
    best_labels = labels.pop(best)
    try:
        if not all(is_more_accurate(predicted == best_labels, predicted == o) for o in labels):
            raise ValueError(
                "The model's classes may be sorted as text (1, 10, 2) or as numbers (1, 2, 10), "
                f"and neither order is significantly more accurate. {_REMEDY}"
            )
        _check_order(orders[best], best_labels, predicted)
    except ValueError:
        if will_train:
            return orders[0]
        raise
    return orders[best]


def _check_order(order: list[str], y: Array, predicted: Array, remedy: str = _REMEDY) -> None:
    """Refuse the class `order` if a permutation of it is much more accurate on the labels `y`."""
    # The best permutation is fitted on half of the samples, and tested on the other half.
    classes, codes = np.unique(np.stack([y, predicted]), return_inverse=True)
    true_codes, predicted_codes = codes.reshape(2, -1)
    is_fitted = np.random.default_rng(0).random(len(y)) < 0.5
    confusion = 0.5 * np.eye(len(classes))
    np.add.at(confusion, (predicted_codes[is_fitted], true_codes[is_fitted]), 1)
    _, permutation = optimize.linear_sum_assignment(confusion, maximize=True)
    correct, permuted = predicted == y, (permutation[predicted_codes] == true_codes)[~is_fitted]
    # A weak model may merely confuse classes, so the permutation must also halve its errors.
    is_better = is_more_accurate(permuted, correct[~is_fitted])
    if is_better and 2 * np.mean(~permuted) < np.mean(~correct):
        mapping = dict(zip(classes, classes[permutation], strict=True))
        likely_order = [order[mapping.get(index, index)] for index in range(len(order))]
        raise ValueError(
            f"The accuracy is {correct.mean():.0%} with the class order {format_names(order)}, and "
            f"{permuted.mean():.0%} with the order {format_names(likely_order)}. {remedy}"
        )


def check_column_order(names: list[str], y: Array, scores: Array) -> None:
    """Refuse a table whose `scores` contradict the class indices `y`, as reordered columns do."""
    remedy = "Pass --class_columns in the order of the labels' indices, or else --class_names."
    if len(names) > 2:
        _check_order(names, y, scores.argmax(axis=1), remedy)
        return
    margins = np.diff(scores) if scores.shape[1] == 2 else scores
    if 0 < y.sum() < len(y) and margins[y == 0].mean() > margins[y == 1].mean():
        raise ValueError(
            f"The last column scores the second class, {names[1]}. Received: higher scores for "
            f"{names[0]}. {remedy}"
        )
