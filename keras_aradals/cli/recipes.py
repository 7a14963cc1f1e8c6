"""The loss, the optimiser and the callbacks of each training method of `train`."""

import functools
from typing import Any

import keras

from keras_aradals import baselines, losses
from keras_aradals.callbacks import AdaLS, ARAdaLS
from keras_aradals.cli.commands import Flags

# The argument of each method that `--strength` overrides.
_STRENGTH_ARGUMENTS = {
    "label_smoothing": "label_smoothing",
    "focal": "gamma",
    "adals": "alpha",
    "aradals": "alpha",
    "mixup": "alpha",
    "ccat": "radius",
}
TRAINING_METHODS = ("vanilla", *_STRENGTH_ARGUMENTS)


def _get_strength(settings: Flags, method: str) -> dict[str, Any]:
    is_overridden = settings.strength is not None and method == settings.training_methods[0]
    return {_STRENGTH_ARGUMENTS[method]: settings.strength} if is_overridden else {}


def compile_model(
    model: keras.Model, step_count: int, loss: Any = None, learning_rate: float = 2e-3
) -> None:
    """Use Adam with cosine decay over `step_count` steps. The default loss takes logits."""
    schedule = keras.optimizers.schedules.CosineDecay(learning_rate, step_count)
    loss = loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(schedule), loss, metrics=["accuracy"])


def create_loss(settings: Flags, from_logits: bool, is_binary: bool) -> keras.losses.Loss:
    classes = {"focal": losses.FocalLoss, "label_smoothing": losses.LabelSmoothingCrossentropy}
    for name, loss_class in classes.items():
        if name in settings.training_methods:
            return loss_class(from_logits=from_logits, **_get_strength(settings, name))
    if is_binary:
        return keras.losses.BinaryCrossentropy(from_logits)
    return keras.losses.SparseCategoricalCrossentropy(from_logits)


def create_callbacks(settings: Flags, num_bins: int, bounds: Any) -> list[keras.callbacks.Callback]:
    """`bounds` is the inputs' box constraint for CCAT, or None."""
    augmentation = {"distort": settings.distort, "leave_out": settings.distort_without}
    factories: dict[str, Any] = {
        "adals": functools.partial(AdaLS, **augmentation),
        "aradals": functools.partial(ARAdaLS, num_bins, **augmentation),
        "mixup": baselines.MixUp,
        "ccat": functools.partial(baselines.CCAT, bounds=bounds),
    }
    names = [name for name in settings.training_methods if name in factories]
    return [factories[name](**_get_strength(settings, name)) for name in names]
