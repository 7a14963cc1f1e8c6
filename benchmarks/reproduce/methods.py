"""The compared methods, and the settings among which each baseline is tuned."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras

import keras_aradals as ka


@dataclasses.dataclass(frozen=True)
class MethodConfig:
    """A way to train, or a way to derive a model from the plain runs.

    Attributes:
        create_callback: Takes the tuned setting, or None if the method has none.
        grid: The settings to tune among, by the first seed's validation data.
        tuned_as: Another method, whose setting this one takes.
        uses_temperature: Whether tables and tuning apply a temperature after training. Tuning then
            minimises the NLL, and otherwise the ECE.
        post_hoc: A `method` of `calibrate`, to apply to the plain runs.
        stops_early: Whether to take a plain run's best epoch by the log entry in `grid`.
        smooths_labels: Whether the setting is the loss's `label_smoothing`.
        uses_augmix: Whether the training images pass through AugMix.
        is_joint: Whether it trains an ensemble, with one member for each seed of the others.
        is_costly: Whether it gets only one seed.
        has_ensemble_row: Whether tables also show the mean prediction of its runs.
        patches: Replacements for the library's attributes during training, for an ablation.
    """

    title: str
    create_callback: Callable[[Any], keras.callbacks.Callback] | None = None
    grid: tuple[Any, ...] = ()
    tuned_as: str | None = None
    uses_temperature: bool = False
    post_hoc: str | None = None
    stops_early: bool = False
    smooths_labels: bool = False
    uses_augmix: bool = False
    is_joint: bool = False
    is_costly: bool = False
    has_ensemble_row: bool = False
    patches: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def _create_ablation(title: str, attribute: str, replacement: Any = None) -> MethodConfig:
    """Return `ARAdaLS()` with one attribute replaced, by default with a step that does nothing."""
    replacement = (lambda values, *_: values) if replacement is None else replacement
    return MethodConfig(
        title, lambda _: ka.ARAdaLS(), patches={f"keras_aradals.{attribute}": replacement}
    )


def _create_published(alpha: float) -> ka.ARAdaLS:
    return ka.ARAdaLS(alpha=alpha)


EARLY_STOPPING_MONITORS = ("val_loss", "val_accuracy")
_RULE_ABLATIONS = {
    "no_pooling": _create_ablation("Each bin follows its own gap", "math.update_rule.pool_bins"),
    "no_hold": _create_ablation("No hold while improving", "math.update_rule.hold_while_improving"),
    "no_weight_hold": _create_ablation(
        "No hold under class weights", "math.update_rule.hold_under_class_weights"
    ),
}
TEACHER_ABLATIONS = _RULE_ABLATIONS | {
    "no_limit": _create_ablation(
        "No limit on the teacher's log-odds", "callbacks.soft_labels.MAX_LOG_ODDS", 20.0
    ),
    "no_class_factor": _create_ablation(
        "No class factor", "callbacks.soft_labels.CLASS_EXPONENT", 0.0
    ),
}
MIXUP_ABLATIONS = _RULE_ABLATIONS | {
    "no_ratchet": _create_ablation(
        "Mixup weakens on under-confidence", "math.update_rule._STRONG_MIXUP_PROGRESS", 0.0
    ),
    "no_weakening": _create_ablation(
        "Mixup stays strong to the end", "math.update_rule._STRONG_MIXUP_PROGRESS", 2.0
    ),
    "no_cutmix": _create_ablation("No CutMix", "callbacks.mixup.CUTMIX_PROBABILITY", 0.0),
    "no_translation": _create_ablation(
        "No translation", "augmentation.mixing.MAX_TRANSLATION", 0.0
    ),
    "no_unmixed": _create_ablation("No unmixed images", "callbacks.mixup.UNMIXED_PROBABILITY", 0.0),
}
ABLATIONS = TEACHER_ABLATIONS | MIXUP_ABLATIONS
METHODS = {
    "plain": MethodConfig("Plain", has_ensemble_row=True),
    "temperature": MethodConfig("Temperature scaling", post_hoc="temperature"),
    "early_stopping": MethodConfig(
        "Early stopping", grid=EARLY_STOPPING_MONITORS, uses_temperature=True, stops_early=True
    ),
    "label_smoothing": MethodConfig(
        "Label smoothing",
        grid=(0.02, 0.05, 0.1),
        uses_temperature=True,
        smooths_labels=True,
        has_ensemble_row=True,
    ),
    "mixup": MethodConfig("mixup", ka.baselines.MixUp, grid=(1.0, 2.0, 4.0), uses_temperature=True),
    "published": MethodConfig(
        "The paper's AR-AdaLS", _create_published, grid=(0.1, 0.2), has_ensemble_row=True
    ),
    "aradals": MethodConfig("ARAdaLS()", lambda _: ka.ARAdaLS()),
    "one_bin": MethodConfig("AdaLS(), with one bin", lambda _: ka.AdaLS()),
    "distort": MethodConfig("ARAdaLS(distort=True)", lambda _: ka.ARAdaLS(distort=True)),
    "calibrate": MethodConfig("calibrate()", post_hoc="auto"),
    "adals": MethodConfig(
        "The paper's AdaLS", ka.AdaLS, tuned_as="published", has_ensemble_row=True
    ),
    "ensemble_temperature": MethodConfig(
        "Mix-n-Match, ensemble temperature", post_hoc="ensemble_temperature"
    ),
    "isotonic": MethodConfig("Mix-n-Match, isotonic", post_hoc="isotonic"),
    "distort_without": MethodConfig(
        "The same without noise and blur",
        lambda _: ka.ARAdaLS(distort=True, leave_out=("noise", "blur", "filter")),
        is_costly=True,
    ),
    "augmix": MethodConfig("AugMix", uses_temperature=True, uses_augmix=True, is_costly=True),
    "joint": MethodConfig(
        "AR-AdaLS of Ensemble",
        _create_published,
        tuned_as="published",
        is_joint=True,
        is_costly=True,
    ),
    # The published 40 steps would take as long as twelve plain runs.
    "ccat": MethodConfig(
        "CCAT with 10 steps",
        lambda _: ka.baselines.CCAT(steps=10, bounds=(0, 255)),
        is_costly=True,
    ),
    **ABLATIONS,
}
