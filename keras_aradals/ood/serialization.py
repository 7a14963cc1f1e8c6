"""Registering a layer under the class name that saved models hold."""

from collections.abc import Callable

import keras


def register_as[T: type](stored_name: str) -> Callable[[T], T]:
    """Return a decorator that registers a class with Keras as `stored_name`.

    A `.keras` file holds a class name twice: as the registered name in `config.json`, and as the
    snake-cased `__name__` in the paths of `model.weights.h5`. The decorator sets both.
    """

    def register_class(layer_class: T) -> T:
        layer_class.__name__ = stored_name
        return keras.saving.register_keras_serializable("keras_aradals")(layer_class)

    return register_class
