"""Fitting an image classifier's input-dependent temperature on augmented held-out images."""

import math
from collections.abc import Callable, Iterable

import keras
import numpy as np

from keras_aradals.augmentation.augmenter import Augmenter
from keras_aradals.calibration.data import CalibrationData, normalize_weights
from keras_aradals.calibration.diagnostics import emit_warning
from keras_aradals.calibration.input_temperature_fit import fit_temperature_layer
from keras_aradals.calibration.layers import Calibrator
from keras_aradals.data.batches import count_rows, take_rows, to_numpy, to_tensors
from keras_aradals.data.reservoir import ReservoirSampler
from keras_aradals.models.input_types import InputType, infer_input_type, is_convolutional
from keras_aradals.models.logits import Logits
from keras_aradals.ood.distances import OODFeatures
from keras_aradals.ood.features import HiddenFeatures
from keras_aradals.predictions.base import Predictions
from keras_aradals.utils.progress import Progress
from keras_aradals.utils.types import Array, Nest, Tensor

_MIN_SAMPLES = 200
_COPY_COUNT, _AUGMENTATION_STRENGTH = 2, 2.0
# Blocks of this many values are augmented eagerly, which takes less time than tracing would.
_BLOCK_VALUES = 2**24


def has_image_inputs(batch: Predictions) -> bool:
    """Return whether `batch` is from a single-label model that reads only images.

    In a table or a text, a new category is out of distribution without being harder to classify.
    """
    if batch.logits_model is None or not batch.task.is_single_label:
        return False
    model = batch.logits_model.model
    # Without convolutions, three axes may as well be a table for each time step.
    return all(
        infer_input_type(model, leaf) is InputType.IMAGES
        and (leaf.ndim == 4 or is_convolutional(model))
        for leaf in keras.tree.flatten(batch.inputs)
    )


def fit_input_temperature(
    logits_model: Logits,
    calibrator: Calibrator,
    images: ReservoirSampler,
    class_prior: Array | None,
    leave_out: Iterable[str],
    verbose: int,
) -> Callable[[Nest], Tensor] | None:
    """Return a function from symbolic inputs to calibrated logits, or None if it has no gain.

    `images` holds `(inputs, labels, weights)`.
    """
    _, sample = images.get_sample()
    if sample is None:
        return None
    x, labels, weights = sample
    weights = normalize_weights(weights)
    augmenter = Augmenter(logits_model.model, x, leave_out, _AUGMENTATION_STRENGTH)
    if weights.sum() < _MIN_SAMPLES or not augmenter.types:
        return None
    hidden = HiddenFeatures.from_inputs(logits_model, x)
    if not hidden.has_hidden_sources:
        return None
    logits, features = _predict_copies(hidden, x, augmenter, verbose)
    if not logits.max() < np.inf:
        emit_warning(
            "The model's outputs are not finite on augmented images, so it is calibrated without "
            "an input-dependent temperature. `distort=False` skips the attempt."
        )
        return None

    logits = np.stack([to_numpy(calibrator(to_tensors(copy))) for copy in logits])
    weights = CalibrationData(logits[0], labels, weights).reweight_classes(class_prior).weights
    if weights.sum() < _MIN_SAMPLES:
        return None
    ood_layer, ood_features = OODFeatures.from_features(features, logits.argmax(2), logits.shape[2])
    temperature_layer = fit_temperature_layer(logits, ood_features, labels, weights)
    if temperature_layer is None:
        return None

    def compute_logits(inputs: Nest) -> Tensor:
        logits, features = hidden(inputs)
        logits = calibrator(logits)
        return temperature_layer(logits, ood_layer(features, logits))

    return compute_logits


def _predict_copies(
    hidden: HiddenFeatures, x: Nest, augmenter: Augmenter, verbose: int
) -> tuple[Array, Array]:
    """Return the logits and the features of `x` and of each augmented copy, stacked."""
    count, value_count = count_rows(x), sum(leaf.size for leaf in keras.tree.flatten(x))
    size = math.ceil(count / math.ceil(value_count / _BLOCK_VALUES))
    title = "Fitting the input-dependent temperature"
    progress, copies = Progress(title, (1 + _COPY_COUNT) * count, verbose), []
    for copy in range(1 + _COPY_COUNT):
        blocks = []
        for start in range(0, count, size):
            # The last block wraps around, since JAX compiles each operation for each shape.
            rows = np.arange(start, start + size, dtype=np.int32)
            inputs = take_rows(x, rows % count)
            if copy:
                # The rotation gives a row another augmentation type in each copy.
                arguments = inputs, rows, np.int32(copy), np.int32(start + copy)
                inputs = to_numpy(augmenter.augment_inputs(*to_tensors(arguments)))
            blocks.append(hidden.predict_batch(inputs))
            progress.add(min(size, count - start))
        copies.append([np.concatenate(arrays)[:count] for arrays in zip(*blocks, strict=True)])
    progress.close()
    logits, features = map(np.stack, zip(*copies, strict=True))
    return logits, features
