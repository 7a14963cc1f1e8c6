"""The final logit scaling: temperature scaling, folded into the last layer when `fit()` ends."""

import warnings
from functools import cached_property

import keras
import numpy as np
import xxhash
from keras import ops

from keras_aradals.data.batches import to_tensors
from keras_aradals.ensemble import Ensemble
from keras_aradals.keras_internals.fit_call import FitCall
from keras_aradals.keras_internals.layers import list_layers
from keras_aradals.models.activations import ActivationRecorder
from keras_aradals.models.hooks import capture_layer_outputs
from keras_aradals.models.inputs import create_dummy_inputs, get_declared_inputs
from keras_aradals.utils.types import Array, Nest, Tensor

# A power of two changes no rounding, so the verification is as strict in every precision.
_PROBE_SCALE, _RELATIVE_TOLERANCE = 0.5, 1e-3
# A layer's output is linear in its other weights while these stay constant.
_UNSCALED_WEIGHTS = ("lora_kernel_a", "depthwise_kernel", "moving_mean", "moving_variance")
# Weights that were never validated get the last scale within this fraction of the epochs.
_MAX_UNVALIDATED_FRACTION = 0.25
_FINGERPRINT_VARIABLE_COUNT = 4


class LogitScaling(keras.callbacks.Callback):
    """Multiplies the logits by the scale that was recorded for the model's final weights.

    It edits a layer only if, on `probe_x`, that scales the logits and leaves every other output
    unchanged.

    Args:
        model: The model in training.
        probe_x: A few rows as the model's call takes them, or None for random inputs.
        output_index: The position of the classification output among the flattened outputs.
        from_logits: Whether that output holds logits.

    Attributes:
        covers_checkpoints: False if a checkpoint is saved within an epoch, where it is not scaled.
    """

    def __init__(
        self, model: keras.Model, probe_x: Nest | None, output_index: int, from_logits: bool
    ) -> None:
        super().__init__()
        self._scaled_model, self._probe_x = model, probe_x
        self._output_index, self._from_logits = output_index, from_logits
        self._scales_by_fingerprint: dict[int, float] = {}
        self._last_scale, self._epoch_count, self._unvalidated_epoch_count = 1.0, 0, 0
        self._is_epoch_validated, self.covers_checkpoints = False, True
        self._failure_cause = "no trainable layer scales the logits and changes no other output"
        # Each scaled variable, with its values before and after.
        self._edits: list[tuple[keras.Variable, Array, Array]] = []

    def attach_to_fit(self, fit: FitCall) -> None:
        """Run after all other callbacks, which may restore weights, and around each checkpoint."""
        scale = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: self._apply_scale())
        restore = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: self.restore_weights())
        callbacks = []
        for callback in fit.callbacks:
            is_checkpoint = isinstance(callback, keras.callbacks.ModelCheckpoint)
            callbacks += [scale, callback, restore] if is_checkpoint else [callback]
            self.covers_checkpoints &= not is_checkpoint or callback.save_freq == "epoch"
        fit.callbacks = [*callbacks, self]

    @property
    def is_applicable(self) -> bool:
        """Whether a layer passed the verification, which runs once, on the current weights."""
        return bool(self._scalable_variables)

    @cached_property
    def _scalable_variables(self) -> list[keras.Variable]:
        try:
            return self._find_scalable_variables()
        except Exception as error:
            # An exception would end the program before the trained model is saved.
            self._failure_cause = f"its verification raised {error!r:.200}"
            return []

    def record_scale(self, scale: float) -> None:
        """Record the factor of the logits that calibrates the current weights."""
        self._last_scale, self._is_epoch_validated = float(scale), True
        self._scales_by_fingerprint[self._compute_fingerprint()] = self._last_scale

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self._epoch_count += 1
        self._unvalidated_epoch_count += 1
        if self._is_epoch_validated:
            # `SwapEMAWeights(swap_on_epoch=True)` has exchanged the weights since `record_scale`.
            self._scales_by_fingerprint[self._compute_fingerprint()] = self._last_scale
            self._unvalidated_epoch_count, self._is_epoch_validated = 0, False

    def on_train_end(self, logs: object = None) -> None:
        scale = self._apply_scale()
        # No scale keeps an ensemble's predicted classes, so none is expected there.
        if scale != 1 and not self._edits and not isinstance(self._scaled_model, Ensemble):
            warnings.warn(
                f"ARAdaLS skipped the final logit scaling by {scale:.2f}: {self._failure_cause}. "
                "Use `calibrate` on the trained model.",
                stacklevel=2,
            )

    def _apply_scale(self) -> float:
        """Scale the weights if a layer allows that, and return the scale that they need."""
        is_recent = self._is_epoch_validated or (
            self._unvalidated_epoch_count <= _MAX_UNVALIDATED_FRACTION * self._epoch_count
        )
        default = self._last_scale if is_recent else 1.0
        scale = self._scales_by_fingerprint.get(self._compute_fingerprint(), default)
        for variable in self._scalable_variables if scale != 1 else ():
            original = variable.numpy().copy()
            variable.assign(original * original.dtype.type(scale))
            self._edits.append((variable, original, variable.numpy().copy()))
        return scale

    def restore_weights(self) -> None:
        """Restore the unscaled weights, unless any has been changed or replaced since."""
        edits, self._edits = self._edits, []
        weight_ids = {id(weight) for weight in self._scaled_model.weights}
        if all(
            id(variable) in weight_ids and np.array_equal(variable.numpy(), scaled)
            for variable, _, scaled in edits
        ):
            for variable, original, _ in edits:
                variable.assign(original)

    def _find_scalable_variables(self) -> list[keras.Variable]:
        """Return the variables of one layer that scale the logits and nothing else, or none."""
        model, x = self._scaled_model, self._probe_x
        if x is None and (x := create_dummy_inputs(get_declared_inputs(model))) is None:
            return []
        x = to_tensors(x)
        layers = [layer for layer in list_layers(model) if layer.trainable and layer.weights]
        layers = [layer for layer in layers if len(list_layers(layer)) == 1]
        with capture_layer_outputs(layers) as calls:
            expected, column_count = self._compute_outputs(x, [])
        expected[self._output_index] = _PROBE_SCALE * expected[self._output_index]
        heads = [
            call.operation
            for call in reversed(calls)
            if ops.is_tensor(call.output) and call.output.shape[-1] == column_count
        ]
        for head in dict.fromkeys(heads):
            variables = [
                v for v in head.weights if "float" in v.dtype and v.name not in _UNSCALED_WEIGHTS
            ]
            values = [(variable, variable.value * _PROBE_SCALE) for variable in variables]
            if all(map(_is_close, self._compute_outputs(x, values)[0], expected)):
                return variables
        return []

    def _compute_outputs(
        self, x: Nest, values: list[tuple[keras.Variable, Tensor]]
    ) -> tuple[list[Array], int]:
        """Return the flat outputs with `values` substituted, and the classifier's output width.

        The classification output is replaced by its logits.
        """
        model, index = self._scaled_model, self._output_index
        with ActivationRecorder(model).record() as record, keras.StatelessScope(values):
            outputs = keras.tree.flatten(model(x, training=False))
        y_pred = outputs[index]
        logits = y_pred if self._from_logits else record.find_logits(y_pred)
        if logits is None:
            logits = record.to_logits(y_pred, from_logits=False)
            logits = logits - ops.max(logits, axis=-1, keepdims=True)
        outputs[index] = logits
        return [ops.convert_to_numpy(output) for output in outputs], y_pred.shape[-1]

    def _compute_fingerprint(self) -> int:
        """Hash the last trainable variables, which identify an epoch at a small cost."""
        variables = self._scaled_model.trainable_variables[-_FINGERPRINT_VARIABLE_COUNT:]
        return xxhash.xxh3_64_intdigest(b"".join(v.numpy().tobytes() for v in variables))


def _is_close(actual: Array, expected: Array) -> bool:
    if expected.dtype.kind in "OSU":
        return bool(np.array_equal(actual, expected))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    # A masked logit is -inf, or close to it, and stays so.
    is_masked = expected < -1e4
    tolerance = _RELATIVE_TOLERANCE * np.abs(expected[~is_masked]).max(initial=0)
    return bool(
        np.allclose(actual[~is_masked], expected[~is_masked], rtol=0, atol=tolerance)
        and (actual[is_masked] < -1e4).all()
    )
