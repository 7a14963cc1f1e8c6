"""The members of the default calibrator, each defined by a normal prior on the coefficients."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from keras_aradals.calibration.design import MAX_DENSE_CLASSES
from keras_aradals.utils.types import Array

_NONE: Mapping[str, float] = MappingProxyType({})
_TEMPERATURE = {"linear": 1.0}
_CURVE = _TEMPERATURE | {"asinh": 3.0, "step": 2.5, "margin": 1.0, "normalized": 6.0}


class Member(NamedTuple):
    """Prior standard deviations by feature name. A feature that is not named is not used.

    Attributes:
        pseudo_count: The member's parameter in the Dirichlet prior of the mixture weights.
    """

    pseudo_count: float
    shared: Mapping[str, float]
    per_class: Mapping[str, float] = _NONE
    per_label: Mapping[str, float] = _NONE


def list_members(num_classes: int, num_labels: int, is_class_agnostic: bool) -> list[Member]:
    """Return the members from the simplest, which is temperature scaling, to the most flexible."""
    members = [Member(0.5, _TEMPERATURE), Member(6, _CURVE)]
    if is_class_agnostic:
        return members
    if num_labels > 1:
        shared_map = {"bias": 3.0, "linear": 0.3, "asinh": 1.0, "step": 1.0}
        label_stds = (0.05, 0.01), (0.2, 0.05), (1.0, 0.15)
        label_maps = [{"bias": bias, "asinh": 2 * slope} for bias, slope in label_stds]
        return [members[0], *(Member(1, _CURVE, shared_map, label_map) for label_map in label_maps)]
    # The penalties of structured matrix scaling (Berta et al., 2026).
    matrix = {"bias": (2 * num_classes) ** -0.5, "matrix": 0.7 / (num_classes - 0.5)}
    members.append(Member(0.3, _CURVE, matrix))
    if num_classes > MAX_DENSE_CLASSES:
        return [*members, Member(0.3, _CURVE, {"bias": 1.0, "linear": 0.1})]
    class_curves = {"bias": 1.4, "asinh": 0.5, "step": 0.5}
    weak_prior = {"bias": 3.0, "asinh": 1.4, "step": 1.4, "matrix": num_classes**-0.5}
    return [*members, Member(0.3, _CURVE, class_curves), Member(0.3, _CURVE, weak_prior)]


def get_prior_stds(members: Sequence[Member], feature_names: Sequence[str]) -> list[Array]:
    """Return arrays of shape `(members, features)` for the shared, class and label terms."""
    levels = zip(*(member[1:] for member in members), strict=True)
    return [np.array([[s.get(name, 0.0) for name in feature_names] for s in v]) for v in levels]
