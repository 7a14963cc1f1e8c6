"""Each sample's adversarial robustness."""

from typing import Any

import keras

from keras_aradals.attacks.base import Attack, attack_dataset
from keras_aradals.attacks.callable_attack import AttackFunction, CallableAttack
from keras_aradals.attacks.fast import FastCarliniWagnerL2
from keras_aradals.attacks.queue import AttackQueue
from keras_aradals.utils.types import Array


def resolve_attack(attack: Attack | AttackFunction | None) -> Attack:
    """Convert the value of an `attack=` argument to an `Attack`."""
    if attack is None:
        return FastCarliniWagnerL2()
    if isinstance(attack, Attack):
        return attack
    if isinstance(attack, type) or not callable(attack):
        raise TypeError(
            "`attack` must be an attack object, such as `FastCarliniWagnerL2()`, or a function "
            f"`(model_fn, x) -> x_adv`. Received: attack={attack!r}."
        )
    return CallableAttack(function=attack)


def adversarial_robustness(
    model: keras.Model,
    x: Any,
    attack: Attack | AttackFunction | None = None,
    *,
    from_logits: bool | None = None,
    task: str | None = None,
    verbose: int = 1,
) -> Array:
    """Return the L2 norm of the smallest perturbation found that changes each prediction.

    For a multi-label model, that is the smallest one that flips any label. A segmentation model
    is refused.

    Args:
        model: A classifier. It runs in inference mode and is left unchanged.
        x: Arrays, or a batched data set, whose labels are ignored.
        attack: An attack object, or a function `(model_fn, x) -> x_adv` as in CleverHans, where
            `model_fn` returns logits. The default is `FastCarliniWagnerL2()`.
        from_logits: Overrides what the compiled loss or the last activation implies.
        task: "multiclass" or "multilabel". By default the loss or the activation decides.
        verbose: 0 hides the progress bar.

    Returns:
        One distance for each sample, or `inf` where the prediction never changed.
    """
    queue = AttackQueue(resolve_attack(attack), model, from_logits, task=task)
    return attack_dataset(queue, x, verbose).distance
