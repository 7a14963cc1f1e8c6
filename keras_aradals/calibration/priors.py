"""Validating `class_prior`, the class distribution in deployment."""

from typing import Any

import numpy as np

from keras_aradals.utils.types import Array


def validate_class_prior(prior: Any, num_classes: int, class_names: list[str] | None) -> Array:
    """Return a distribution from a list, a mapping, or for two classes the rate of class 1."""
    # A pandas Series counts as a mapping, since `value_counts()` sorts by frequency.
    is_mapping = hasattr(prior, "items")
    rates = np.asarray(_order_by_class(prior, num_classes, class_names) if is_mapping else prior)
    if rates.dtype.kind not in "iuf":
        raise TypeError(f"`class_prior` must hold numbers. Received: {prior!r:.200}.")
    if rates.ndim == 0 and num_classes == 2:
        rates = np.array([1 - rates, rates])
    if rates.shape != (num_classes,) or not (np.isfinite(rates) & (rates > 0)).all():
        raise ValueError(
            f"`class_prior` must give each of the {num_classes} classes a fraction or a count "
            f"above zero. Received: {prior!r:.200}. For two classes, that of class 1 is enough."
        )
    return rates / rates.sum(dtype=float)


def _order_by_class(prior: Any, num_classes: int, class_names: list[str] | None) -> list[Any]:
    rates_by_name = {str(key): rate for key, rate in prior.items()}
    if class_names and set(rates_by_name) == set(class_names):
        return [rates_by_name[name] for name in class_names]
    rates_by_index = dict(prior.items())
    if set(rates_by_index) != set(range(num_classes)):
        raise ValueError(
            f"`class_prior` must have one key for each class, {class_names or range(num_classes)}. "
            f"Received: the keys {list(rates_by_index)!r:.200}."
        )
    return [rates_by_index[index] for index in range(num_classes)]
