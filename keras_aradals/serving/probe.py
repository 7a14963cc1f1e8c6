"""Running a model on a few rows before its export, and comparing the export with that run."""

from typing import Any, NamedTuple

import keras
import numpy as np
from scipy import special

from keras_aradals.data.batches import check_finite, take_rows, to_numpy, to_tensors
from keras_aradals.models.inputs import PROBE_ROWS, create_inputs, get_declared_inputs
from keras_aradals.models.logits import Logits
from keras_aradals.models.preprocessing import get_preprocessor
from keras_aradals.serving.inputs import RequestInputs
from keras_aradals.utils.types import Array, Nest

# The rounding of bfloat16, which differs between backends.
_TOLERANCE = 0.02


class Probe(NamedTuple):
    """An eager run. `rows` and `logits` are None if the model rejects the dummy inputs.

    Attributes:
        network_inputs: Symbolic tensors for the model's call, after any preprocessor.
        rows: Inputs as `predict` takes them.
    """

    network_inputs: Nest
    rows: Nest | None
    logits: Any


def run_probe(logits_model: Logits, inputs: RequestInputs, allow_nan: bool) -> Probe:
    """Check the model on the warm-up batch or on dummy inputs, which infers its task."""
    rows = inputs.create_dummy_inputs() if inputs.warmup is None else inputs.warmup
    rows = take_rows(rows, slice(PROBE_ROWS))
    if not allow_nan:
        check_finite(rows)
    try:
        logits = to_numpy(logits_model.check(rows))
    except Exception:  # Each backend raises other types for a wrong size or an unknown token.
        if inputs.warmup is not None or _accepts_inputs(logits_model, rows):
            raise
        return _trace_model(logits_model, inputs)
    return Probe(_create_network_inputs(logits_model, inputs, rows), rows, logits)


def check_agreement(response: dict[str, Array], logits_model: Logits, probe: Probe) -> None:
    """Refuse a response to `probe.rows` whose confidences differ from the model's."""
    class_ids = response["class_id"][..., None]
    expected = np.take_along_axis(special.softmax(probe.logits, axis=-1), class_ids, -1)
    errors = np.abs(response["confidence"][..., None] - expected)[class_ids >= 0]
    # In a single row, a steep calibrator can magnify a rounding error.
    error = np.median(errors) if errors.size else 0 if response["valid"].all() else np.inf
    # A model that is random on purpose does not even agree with itself.
    if error > _TOLERANCE and np.allclose(to_numpy(logits_model.check(probe.rows)), probe.logits):
        raise ValueError(
            "The exported model must give what `predict` gives. Received: probabilities that "
            f"differ by {error:.3g}. Look for a layer that acts differently when it is traced."
        )


def _accepts_inputs(logits_model: Logits, rows: Nest) -> bool:
    try:
        logits_model.model(to_tensors(logits_model.preprocess_batch(rows)), training=False)
    except Exception:
        return False
    return True


def _trace_model(logits_model: Logits, inputs: RequestInputs) -> Probe:
    try:
        network_inputs = _create_network_inputs(logits_model, inputs, None)
        # Unlike the method of `Logits`, this traces the call, which infers the task.
        keras.Model.compute_output_spec(logits_model, network_inputs)
    except Exception as error:
        raise ValueError(
            "`export` must run the model, which rejects dummy inputs. Pass a batch of real inputs "
            f"as `warmup`. Received: {str(error).strip()[-300:]}"
        ) from error
    return Probe(network_inputs, None, None)


def _create_network_inputs(logits_model: Logits, inputs: RequestInputs, rows: Nest) -> Nest:
    template = get_declared_inputs(logits_model.model)
    if template is None:
        has_preprocessor = get_preprocessor(logits_model.model) is not None
        template = logits_model.preprocess_batch(rows) if has_preprocessor else inputs.structure
    return create_inputs(template)
