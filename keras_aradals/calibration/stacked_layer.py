"""The layer of `method="auto"`: a mixture of softmax regressions on basis functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_aradals.calibration.basis import compute_basis
from keras_aradals.calibration.layers import Calibrator, preserve_top_class, register_layer
from keras_aradals.utils.types import Tensor


@register_layer
class StackedCalibrator(Calibrator):
    """`sum(member_weights * softmax(member logits)) + floor * base_rates`, as log-probabilities.

    A member's logits are linear in `compute_basis(input_scale * logits)`. The layer's weights are
    not trainable: `coefficients` of shape `(labels * classes, basis size, members)`, `base_rates`
    of shape `(labels, classes)` and, for few classes, `matrix` of `(classes, classes * members)`.

    Attributes:
        temperature: That of the member that is temperature scaling.
        biases: The members' mean constant term for each class, or for each label.
        floor: The weight of the base rates, which is the estimated fraction of outliers.
        preserves_class: Whether the predicted class is always that of the inputs.
    """

    temperature: float
    biases: list[float]
    floor: float
    input_scale: float
    member_weights: list[float]

    def __init__(
        self, *values: Any, shapes: Sequence[Sequence[int]], preserves_class: bool, **kwargs: Any
    ) -> None:
        super().__init__(*values, **kwargs)
        self.preserves_class = preserves_class
        for name, shape in zip(("coefficients", "base_rates", "matrix"), shapes, strict=False):
            self.add_weight(shape=tuple(shape), initializer="zeros", trainable=False, name=name)
        self.built = True

    def transform_logits(self, logits: Tensor) -> Tensor:
        coefficients, base_rates, *matrices = map(ops.convert_to_tensor, self.weights)
        (column_count, basis_size, member_count), num_classes = coefficients.shape, logits.shape[-1]
        rows = ops.reshape(logits, (-1, num_classes))
        basis, matrix_inputs = compute_basis(rows * self.input_scale, basis_size, axis=-1)
        basis = ops.transpose(ops.reshape(basis, (-1, column_count, basis_size)), (1, 0, 2))
        member_logits = ops.transpose(ops.matmul(basis, coefficients), (1, 0, 2))
        member_logits = ops.reshape(member_logits, (-1, num_classes * member_count))
        for matrix in matrices:
            member_logits += ops.matmul(matrix_inputs, matrix)
        member_logits = ops.reshape(member_logits, (-1, num_classes, member_count))
        probabilities = ops.softmax(ops.transpose(member_logits, (0, 2, 1)))
        weights = ops.convert_to_tensor([[weight] for weight in self.member_weights], "float32")
        mixture = ops.reshape(ops.sum(probabilities * weights, axis=1), (-1, *base_rates.shape))
        calibrated = ops.reshape(ops.log(mixture + self.floor * base_rates), ops.shape(logits))
        return preserve_top_class(calibrated, logits) if self.preserves_class else calibrated

    def get_config(self) -> dict[str, Any]:
        shapes = [list(weight.shape) for weight in self.weights]
        return super().get_config() | {"shapes": shapes, "preserves_class": self.preserves_class}

    def get_fitted_values(self) -> list[Any]:
        names = "floor", "input_scale", "member_weights", "min_log_probability", "preserves_class"
        return [np.array(getattr(self, name) or 0, float) for name in names]
