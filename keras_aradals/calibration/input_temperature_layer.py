"""The layer named "doubt": a temperature that is a function of each input's OOD features."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_aradals.calibration.layers import ConfiguredLayer
from keras_aradals.math.class_scores import get_array_namespace
from keras_aradals.ood.serialization import register_as
from keras_aradals.utils.types import Tensor

# Bounds on the two terms of the log temperature.
_MAX_NETWORK_TERM, _MAX_DISTANCE_TERM = 4.0, 1.2


class TemperatureNetwork(NamedTuple):
    """One tanh layer beside a skip connection, from OOD features to a log temperature.

    If `output_kernel` has several columns, it holds several networks, whose results are averaged.
    """

    hidden_kernel: Tensor
    hidden_bias: Tensor
    output_kernel: Tensor
    skip_kernel: Tensor
    output_bias: Tensor
    offset: Tensor

    def compute_log_temperatures(self, ood_features: Tensor) -> Tensor:
        """Return a softplus of the network's output, plus `offset`, for each sample."""
        xp = get_array_namespace(ood_features)
        input_size, unit_count = self.hidden_kernel.shape
        inputs = xp.reshape(ood_features, (-1, input_size))
        hidden = xp.tanh(xp.matmul(inputs, self.hidden_kernel) + self.hidden_bias)
        outputs = xp.matmul(hidden, xp.reshape(self.output_kernel, (unit_count, -1)))
        outputs += xp.matmul(inputs, xp.reshape(self.skip_kernel, (input_size, -1)))
        softplus = xp.log(1 + xp.exp(xp.minimum(outputs + self.output_bias, 20.0)))
        return xp.mean(xp.minimum(softplus, _MAX_NETWORK_TERM) + self.offset, 1)


def compute_distance_log_temperatures(ood_features: Tensor, slope: float) -> Tensor:
    """Return a term that grows with the mean distance, for shifts unlike any augmentation."""
    xp = get_array_namespace(ood_features)
    if len(ood_features.shape) == 2:
        # The first saved models pass `MahalanobisDistances`, and were fitted with these bounds.
        return xp.clip(slope * xp.mean(ood_features, 1), -0.3, 0.8)
    return xp.clip(slope * xp.mean(ood_features[:, :, 0], 1), 0.0, _MAX_DISTANCE_TERM)


@register_as("Doubt")
class InputDependentTemperature(ConfiguredLayer):
    """Divides calibrated logits by a temperature that it computes from `OODFeatures`."""

    hidden_kernel: list[list[float]]
    hidden_bias: list[float]
    output_kernel: list[Any]
    skip_kernel: list[Any]
    output_bias: Any
    offset: Any
    slope: float
    stored_keys = tuple(
        zip(
            TemperatureNetwork._fields,
            ("first", "first_bias", "second", "direct", "bias"),
            strict=False,
        )
    )

    def compute_output_shape(self, logits_shape: Any, ood_features_shape: Any = None) -> Any:
        return logits_shape

    def call(self, logits: Tensor, ood_features: Tensor) -> Tensor:
        arrays = (np.array(getattr(self, name), np.float32) for name in TemperatureNetwork._fields)
        network = TemperatureNetwork(*map(ops.convert_to_tensor, arrays))
        log_temperatures = network.compute_log_temperatures(ood_features)
        log_temperatures += compute_distance_log_temperatures(ood_features, self.slope)
        # An attack should move the class, and not the temperature.
        return logits * ops.stop_gradient(ops.exp(-log_temperatures))[:, None]
