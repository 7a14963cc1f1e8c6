"""Calibrating a trained model on held-out data."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_aradals.augmentation.augmenter import validate_augmentation_types
from keras_aradals.calibration.collection import DataCollector
from keras_aradals.calibration.data import CalibrationData
from keras_aradals.calibration.diagnostics import check_label_numbering, emit_warning
from keras_aradals.calibration.input_temperature import fit_input_temperature, has_image_inputs
from keras_aradals.calibration.layers import BiasedTemperature, Calibrator, Temperature
from keras_aradals.calibration.methods import CLASS_PRESERVING_METHODS
from keras_aradals.calibration.mixture import MIN_FLOOR
from keras_aradals.calibration.prediction_model import CalibratedPredictions, PredictionLogits
from keras_aradals.calibration.priors import validate_class_prior
from keras_aradals.calibration.sample_record import SampleRecorder
from keras_aradals.calibration.stacking import fit_stacked_calibrator
from keras_aradals.calibration.temperature import replace_zeros
from keras_aradals.data.batches import Batch
from keras_aradals.data.reservoir import ReservoirSampler
from keras_aradals.metrics.sums import get_weights
from keras_aradals.models.logits import Probabilities
from keras_aradals.predictions.base import Predictions
from keras_aradals.predictions.reader import iterate_predictions
from keras_aradals.utils.types import Array, Nest, Tensor
from keras_aradals.utils.validation import validate_choice

METHODS = ("auto", *CLASS_PRESERVING_METHODS)


def calibrate(
    model: Any,
    x: Any = None,
    y: Any = None,
    method: str = "auto",
    *,
    sample_weight: Any = None,
    class_prior: Any = None,
    class_names: Any = None,
    task: str | None = None,
    ignore_class: int | None = None,
    distort: bool = True,
    leave_out: Iterable[str] = (),
    from_logits: bool | None = None,
    verbose: int = 1,
) -> keras.Model:
    """Fit a post-hoc calibrator, and return a model that outputs calibrated probabilities.

    Args:
        model: A trained classifier or `Ensemble`. It is left unchanged, and shares its weights
            with the result: calibrate again after more training. Or an array or data frame of
            any model's probabilities, followed by the labels: `calibrate(p, y)`.
        x: Held-out inputs as arrays, or a batched data set of `(x, y)` or `(x, y, weight)`.
        y: Their labels, for arrays.
        method: "auto" averages maps from a temperature to matrix scaling, with cross-validated
            weights, and can change a predicted class. "temperature", "margin_temperature",
            "ensemble_temperature" and "isotonic" never change one.
        sample_weight: The weight of each held-out sample, pixel or token, for arrays.
        class_prior: The class distribution in deployment, if the held-out data has another: a
            list, a dict, or for two classes the fraction of class 1. Not for multi-label data.
        class_names: The classes in order, if the labels are names.
        task: "multiclass", "multilabel" or "segmentation". By default it is inferred.
        ignore_class: A label to leave out, such as that of unannotated pixels.
        distort: Whether "auto" may add an input-dependent temperature to an image classifier. It
            is fitted on augmented copies, in three more passes over at most 3,000 images.
        leave_out: Augmentation types never to use, such as "noise" or "blur".
        from_logits: Overrides what the compiled loss or the last activation says. For an array,
            True says that it holds logits.
        verbose: 0 hides the progress bar.

    Returns:
        A functional model with the same inputs and output shape, or one that takes predictions.
        Its layer named "calibrator" holds what was fitted, such as `.temperature`. It has a
        layer named "doubt" if it has an input-dependent temperature.
    """
    validate_choice("method", method, METHODS)
    leave_out = validate_augmentation_types("leave_out", leave_out)
    collector, recorder, images = DataCollector(), SampleRecorder(), ReservoirSampler()
    prior = None
    for batch in iterate_predictions(
        model,
        x,
        y,
        weighted=True,
        sample_weight=sample_weight,
        class_names=class_names,
        task=task,
        ignore_class=ignore_class,
        from_logits=from_logits,
        verbose=verbose,
    ):
        if prior is None and class_prior is not None:
            prior = _validate_prior(class_prior, batch)
        collector.add(batch)
        recorder.add(batch)
        if method == "auto" and distort and has_image_inputs(batch):
            images.add(Batch((batch.inputs, batch.labels, get_weights(batch)), None, batch.weights))

    data, min_log_probability = replace_zeros(collector.get_data())
    calibrator = _fit_calibrator(method, data, prior)
    calibrator.name, calibrator.min_log_probability = "calibrator", min_log_probability
    calibrator.sample_sketch = recorder.create_sketch()

    head = Probabilities.from_task(batch.task)
    if (logits_model := batch.logits_model) is None:
        calibrated = _build_prediction_model(batch, calibrator, head)
    else:
        fitted = fit_input_temperature(logits_model, calibrator, images, prior, leave_out, verbose)

        def compute_outputs(inputs: Nest) -> Tensor:
            return head(fitted(inputs) if fitted else calibrator(logits_model(inputs)))

        name = f"calibrated_{model.name}"
        calibrated = logits_model.build_functional_model(compute_outputs, batch.inputs, name)
    recorder.register_model(calibrated)
    return calibrated


def _validate_prior(class_prior: Any, batch: Predictions) -> Array:
    if batch.task.num_labels > 1:
        raise ValueError(
            "`class_prior` needs one class for each prediction. Received: multi-label data. Pass "
            "a `sample_weight` that gives the held-out data the distribution of the deployment."
        )
    return validate_class_prior(class_prior, batch.num_classes, batch.class_names)


def _fit_calibrator(method: str, data: CalibrationData, prior: Array | None) -> Calibrator:
    is_misnumbered = check_label_numbering(data)
    if data.error_count and method == "auto":
        return fit_stacked_calibrator(data, prior, is_misnumbered)
    if data.error_count:
        return CLASS_PRESERVING_METHODS[method](data.reweight_classes(prior))
    emit_warning(
        f"The model gets all {len(data)} calibration predictions right, so any fit would push "
        "its confidence to 1. It keeps the temperature 1. Use more held-out data."
    )
    if method != "auto":
        return Temperature(1.0)
    rates = data.class_rates.mean(axis=0)
    base_rates = rates if prior is None else prior
    return BiasedTemperature(1.0, np.log(base_rates / rates), MIN_FLOOR, base_rates)


def _build_prediction_model(
    batch: Predictions, calibrator: Calibrator, head: Probabilities
) -> keras.Model:
    task = batch.task
    position_axes = len(batch.prediction_shape) if task.has_positions else 0
    inputs = keras.Input((*[None] * position_axes, task.num_columns), name="predictions")
    logits = PredictionLogits(batch.from_logits, batch.columns, task.name)(inputs)
    return CalibratedPredictions(inputs, head(calibrator(logits)), name="calibrated")
