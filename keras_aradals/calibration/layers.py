"""Layers that map logits to calibrated logits, with the classes on the last axis."""

import inspect
import math
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_aradals.math.class_scores import compute_top_margin
from keras_aradals.utils.types import Tensor

register_layer = keras.saving.register_keras_serializable("keras_aradals")
# The weight of the original probability, which keeps the isotonic map strictly increasing. The
# published 1e-9 would vanish in float32.
_TIE_BREAKING_WEIGHT = 1e-5


class ConfiguredLayer(keras.layers.Layer):
    """A layer whose fitted numbers are part of its configuration, so training cannot change them.

    As in a dataclass, a subclass's annotated attributes are its arguments. `stored_keys` maps an
    attribute to its key in saved models, where the two differ.
    """

    stored_keys: Any = ()

    def __init__(self, *values: Any, **kwargs: Any) -> None:
        names = tuple(inspect.get_annotations(type(self)))
        settings = dict(zip(names, values, strict=False))
        settings |= {name: kwargs.pop(name) for name in names if name in kwargs}
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.supports_masking = True
        for name, value in settings.items():
            setattr(self, name, np.asarray(value, float).tolist())

    def get_fitted_values(self) -> list[Any]:
        """Return the arrays that `compute_fingerprint` hashes."""
        settings = self.get_config().values()
        return [np.array(value) for value in settings if isinstance(value, float | list)]

    def get_config(self) -> dict[str, Any]:
        keys, names = dict(self.stored_keys), inspect.get_annotations(type(self))
        settings = {keys.get(name, name): np.array(getattr(self, name)).tolist() for name in names}
        return super().get_config() | settings

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        names = {key: name for name, key in dict(cls.stored_keys).items()}
        return cls(**{names.get(key, key): value for key, value in config.items()})


class Calibrator(ConfiguredLayer):
    """The layer named "calibrator". A subclass implements `transform_logits`.

    Attributes:
        min_log_probability: The lower bound on the inputs, if the held-out data had exact zeros.
        sample_sketch: Lets thresholds and prediction sets detect the samples that it was fitted on.
    """

    def __init__(
        self,
        *values: Any,
        min_log_probability: float | None = None,
        sample_sketch: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*values, **kwargs)
        self.min_log_probability, self.sample_sketch = min_log_probability, sample_sketch

    def call(self, logits: Tensor) -> Tensor:
        if self.min_log_probability is not None:
            logits = ops.maximum(ops.log_softmax(logits), self.min_log_probability)
        return self.transform_logits(logits)

    def transform_logits(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = "min_log_probability", "sample_sketch"
        return super().get_config() | {name: getattr(self, name) for name in names}


def preserve_top_class(calibrated: Tensor, logits: Tensor) -> Tensor:
    """Raise the calibrated logit of the top class of `logits` until it is the largest."""
    classes = ops.arange(logits.shape[-1], dtype="int32")
    is_top = ops.equal(classes, ops.expand_dims(ops.argmax(logits, axis=-1), -1))
    runner_up = ops.max(ops.where(is_top, -np.inf, calibrated), axis=-1, keepdims=True)
    minimum = runner_up + 1e-6 * (1 + ops.abs(runner_up))
    return ops.where(is_top, ops.maximum(calibrated, minimum), calibrated)


@register_layer
class Temperature(Calibrator):
    """`logits / temperature`."""

    temperature: float

    def transform_logits(self, logits: Tensor) -> Tensor:
        return logits * (1 / self.temperature)


@register_layer
class BiasedTemperature(Calibrator):
    """`(1 - floor) * softmax(logits / temperature + biases) + floor * base_rates`.

    It is `method="auto"` for held-out data with no error, and in models that version 0.1 saved.
    """

    temperature: float
    biases: list[float]
    floor: float
    base_rates: list[float]

    def transform_logits(self, logits: Tensor) -> Tensor:
        logits = ops.add(logits * (1 / self.temperature), np.array(self.biases, np.float32))
        if not self.floor:
            return logits
        log_floors = np.log(np.multiply(self.base_rates, self.floor / (1 - self.floor)))
        return ops.logaddexp(ops.log_softmax(logits), log_floors.astype(np.float32))


@register_layer
class EnsembleTemperature(Calibrator):
    """A mixture of `softmax(logits / temperature)`, `softmax(logits)` and the uniform row."""

    temperature: float
    mixture_weights: list[float]
    stored_keys = (("mixture_weights", "shares"),)

    def transform_logits(self, logits: Tensor) -> Tensor:
        components = logits / self.temperature, logits, ops.zeros_like(logits)
        terms = [
            ops.log_softmax(component) + math.log(weight)
            for weight, component in zip(self.mixture_weights, components, strict=True)
            if weight > 0
        ]
        return preserve_top_class(ops.logsumexp(ops.stack(terms), axis=0), logits)


@register_layer
class Isotonic(Calibrator):
    """One increasing, piecewise linear map of every class's probability, normalized afterwards."""

    knots: list[float]
    levels: list[float]

    def transform_logits(self, logits: Tensor) -> Tensor:
        knots, levels = (np.array(values, np.float32) for values in (self.knots, self.levels))
        inputs = ops.reshape(ops.softmax(logits), (-1,))
        # A bisection, since Keras 3.10 cannot trace `searchsorted` on TensorFlow.
        upper = ops.ones_like(inputs, "int32")
        for bit in reversed(range(len(knots).bit_length())):
            candidate = ops.minimum(upper + 2**bit, len(knots) - 1)
            upper = ops.where(ops.take(knots, candidate - 1) < inputs, candidate, upper)
        (x0, y0), (x1, y1) = ((ops.take(knots, i), ops.take(levels, i)) for i in (upper - 1, upper))
        outputs = y0 + (y1 - y0) * ops.clip((inputs - x0) / ops.maximum(x1 - x0, 1e-30), 0, 1)
        outputs = ops.reshape(outputs + _TIE_BREAKING_WEIGHT * inputs, ops.shape(logits))
        return preserve_top_class(ops.log(ops.maximum(outputs, 1e-37)), logits)


def compute_margin_basis(margins: Tensor, median_margin: float, size: int) -> list[Tensor]:
    """Return the `size` Bernstein polynomials of `margins / (margins + median_margin)`."""
    complement, degree = median_margin / (margins + median_margin), size - 1
    return [
        math.comb(degree, i) * math.prod([1 - complement] * i + [complement] * (degree - i))
        for i in range(size)
    ]


@register_layer
class MarginTemperature(Calibrator):
    """`logits / T(m)`, where `1 / T` is smooth in the margin `m` between the top two logits."""

    median_margin: float
    inverse_temperatures: list[float]
    stored_keys = (("median_margin", "typical_margin"),)

    def transform_logits(self, logits: Tensor) -> Tensor:
        coefficients = self.inverse_temperatures
        margins = compute_top_margin(logits)
        basis = compute_margin_basis(margins, self.median_margin, len(coefficients))
        inverse = sum(c * term for c, term in zip(coefficients, basis, strict=True))
        return preserve_top_class(logits * ops.expand_dims(inverse, -1), logits)
