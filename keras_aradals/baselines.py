"""Train-time baselines that transform the batches. Each works alone or beside `ARAdaLS`."""

import random
from typing import Any, override

import keras
import numpy as np
from keras import ops
from scipy import stats

from keras_aradals.attacks.attacked_model import AttackedModel
from keras_aradals.augmentation.pairs import cast_like, sample_pair_indices
from keras_aradals.augmentation.randomness import RowRandom, derive_seeds
from keras_aradals.backend import native
from keras_aradals.callbacks import ARAdaLS
from keras_aradals.callbacks.batch_format import BatchFormat
from keras_aradals.callbacks.sample_table import SampleTable
from keras_aradals.callbacks.smoothed_output import OutputOptions, find_smoothed_output
from keras_aradals.callbacks.training_step import TrainingOptions, TrainingStep
from keras_aradals.callbacks.transforms import BatchTransform, TrainingBatch, mix_batch
from keras_aradals.data.batches import Batch
from keras_aradals.data.tags import validate_bins
from keras_aradals.keras_internals.fit_call import FitCall
from keras_aradals.keras_internals.runners.base import StepEnvironment
from keras_aradals.math.binning import MAX_BINS
from keras_aradals.utils.types import Array, Nest, Tensor
from keras_aradals.utils.validation import (
    validate_bounds,
    validate_integer,
    validate_positive_float,
)

__all__ = ["CCAT", "MixUp"]

# CCAT's steps add up to this many radii, so that any point of the ball can be reached and left.
_PATH_RADII = 2.5
# MixUp samples its Beta distribution through this many quantiles.
_QUANTILE_COUNT = 4096


class _BaselineStep(TrainingStep):
    """The training step without `ARAdaLS`.

    Labels stay hard, unless they come with bins for `AdaptiveSmoothingCrossentropy`.
    """

    epoch = 0

    @override
    def prepare_step(self, batch: Batch) -> None:
        model, fit = self.model, self.fit
        output = find_smoothed_output(model, batch, OutputOptions())
        variable = output.loss_soft_labels
        num_bins = MAX_BINS if variable is None else variable.shape[0]
        batch_format = BatchFormat.from_batch(batch, output, num_bins, fit.has_class_weight)
        self._variable = variable if batch_format.has_bins else None
        transforms = fit.find_callbacks(BatchTransform)
        transforms = [t for t in transforms if t.prepare(model, batch_format, batch)]
        num_bins = len(self._read_soft_labels())
        self.configure_step(batch_format, TrainingOptions(num_bins, transforms=transforms))

    def _read_soft_labels(self) -> Array:
        return np.ones(1, np.float32) if self._variable is None else self._variable.numpy()

    @override
    def prepare_pass(self) -> None:
        self.set_constants(self.epoch, self._read_soft_labels(), SampleTable())

    def finish_pass(self) -> None:
        records = self.collect_records()
        if records is not None and self._variable is not None:
            validate_bins(records["bin"], self.options.num_bins)


class _Baseline(BatchTransform, keras.callbacks.Callback):
    """Intercepts the training step, unless another of this library's callbacks does."""

    def __init__(self) -> None:
        super().__init__()
        self._step: _BaselineStep | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The objects of a running `fit()` cannot be pickled or copied.
        return vars(self) | dict.fromkeys(["_step", "_attacked", "_variables"])

    def on_train_begin(self, logs: Any = None) -> None:
        fit = FitCall(self)
        is_first = fit.find_callbacks(BatchTransform)[0] is self and not fit.find_callbacks(ARAdaLS)
        self._step = _BaselineStep(self.model, fit) if is_first else None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._step is not None:
            self._step.epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._step is not None:
            self._step.install_hook()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._step is not None:
            self._step.finish_pass()

    def on_train_end(self, logs: Any = None) -> None:
        self._step = None

    @override
    def prepare(self, model: keras.Model, batch_format: BatchFormat, batch: Batch) -> bool:
        if batch_format.output.prediction_shape:
            raise ValueError(
                f"{type(self).__name__} needs one class for each sample. Received: a "
                f"{batch_format.output.task.name} model. Use `ARAdaLS()` alone."
            )
        for leaf in keras.tree.flatten(batch.x):
            if leaf.dtype.kind != "f" and leaf.dtype != np.uint8:
                raise TypeError(
                    f"{type(self).__name__} perturbs the inputs, so they must be floats or uint8 "
                    f"pixels. Received: dtype {leaf.dtype}. Cast any that are not tokens."
                )
        return True


class MixUp(_Baseline):
    """Trains on convex combinations of two samples (Zhang et al., 2018), for inputs of any shape.

    Inputs, labels and weights are mixed by a fraction drawn from Beta(alpha, alpha). The model, its
    loss and its labels need no change. Training metrics compare with the larger part's label.

    Args:
        alpha: The parameter of the Beta distribution. Larger values mix more.
        seed: The random seed. By default it follows from `keras.utils.set_random_seed`.
    """

    def __init__(self, alpha: float = 0.2, seed: int | None = None) -> None:
        super().__init__()
        self.alpha = validate_positive_float("alpha", alpha)
        self.seed = random.getrandbits(32) if seed is None else seed
        # The distribution is symmetric, so its lower half is that of the smaller fraction.
        levels = (np.arange(_QUANTILE_COUNT) + 0.5) / (2 * _QUANTILE_COUNT)
        self._quantiles = stats.beta.ppf(levels, self.alpha, self.alpha).astype(np.float32)

    @override
    def transform(self, batch: TrainingBatch, environment: StepEnvironment) -> TrainingBatch:
        keys = ops.bitwise_xor(batch.keys, self.seed % 2**31)
        seeds = derive_seeds(keys, environment.constants["epoch"])
        indices = ops.cast(RowRandom(seeds).uniform(1)[:, 0] * _QUANTILE_COUNT, "int32")
        return mix_batch(batch, ops.take(self._quantiles, indices), sample_pair_indices(seeds, 0))


class CCAT(_Baseline):
    """Confidence-calibrated adversarial training (Stutz et al., 2020).

    Half of each batch is replaced by L-infinity PGD examples that maximise the top wrong
    probability. Their label is `lam * onehot + (1 - lam) / K`, where
    `lam = (1 - min(1, max|change| / radius)) ** power`. Each step adds half a gradient.

    Args:
        radius: The largest change of a value, in widths of the box if there is one.
        steps: PGD steps.
        power: How quickly the label turns uniform.
        bounds: The lowest and highest value of an input, or None for no box.
    """

    def __init__(
        self,
        radius: float = 0.03,
        steps: int = 40,
        power: float = 10.0,
        bounds: tuple[float, float] | None = (0.0, 1.0),
    ) -> None:
        super().__init__()
        self.bounds = validate_bounds(bounds)
        self.radius = validate_positive_float("radius", radius)
        self.steps = validate_integer("steps", steps)
        self.power = validate_positive_float("power", power)

    @override
    def prepare(self, model: keras.Model, batch_format: BatchFormat, batch: Batch) -> bool:
        super().prepare(model, batch_format, batch)
        output = batch_format.output
        weights = native.copy_weights(model.variables, native.get_local_devices(model)[0])
        self._variables = model.variables
        self._attacked = AttackedModel(
            model, weights, batch.x, output.from_logits, output.compiled.output_index
        )
        self._attacked.check_bounds(keras.tree.flatten(batch.x), self.bounds or (-np.inf, np.inf))
        return True

    @override
    def transform(self, batch: TrainingBatch, environment: StepEnvironment) -> TrainingBatch:
        with environment.variable_scope():
            weights = [variable.value for variable in self._variables]
        half = ops.shape(batch.labels)[0] // 2
        radius = self.radius * (1 if self.bounds is None else self.bounds[1] - self.bounds[0])
        origin = self._attacked.flatten_inputs([x[:half] for x in keras.tree.flatten(batch.x)])
        labels = batch.labels[:half]
        points = ops.stop_gradient(self._run_pgd(origin, ops.argmax(labels, 1), radius, weights))
        change = ops.max(ops.abs(points - origin), axis=1, keepdims=True)
        lam = (1 - ops.minimum(change / radius, 1.0)) ** self.power
        labels = lam * labels + (1 - lam) * ops.mean(labels, axis=1, keepdims=True)

        def replace_first_half(replacement: Tensor, rows: Tensor) -> Tensor:
            return ops.concatenate([cast_like(replacement, rows), rows[half:]])

        adversarial = self._attacked.unflatten_points(points)
        x = keras.tree.map_structure(replace_first_half, adversarial, batch.x)
        return batch._replace(x=x, labels=replace_first_half(labels, batch.labels))

    def _run_pgd(
        self, origin: Tensor, classes: Tensor, radius: float, weights: list[Tensor]
    ) -> Tensor:
        """Return the best point of signed gradient ascent on the top wrong probability."""
        is_true = ops.equal(ops.arange(self._attacked.task.num_classes), classes[:, None])

        def compute_score(points: Tensor) -> tuple[Tensor, Tensor]:
            # The logarithm has the same signs of gradient, and does not saturate.
            log_probabilities = ops.log_softmax(self._attacked.compute_logits(weights, [], points))
            score = ops.max(ops.where(is_true, -np.inf, log_probabilities), axis=1)
            return score, score

        def run_step(state: Nest) -> Nest:
            points, best, best_score = state
            gradient, score = native.compute_input_gradient(compute_score, points)
            best = ops.where((score > best_score)[:, None], points, best)
            change = points - origin + _PATH_RADII * radius / self.steps * ops.sign(gradient)
            points = origin + ops.clip(change, -radius, radius)
            points = points if self.bounds is None else ops.clip(points, *self.bounds)
            return points, best, ops.maximum(score, best_score)

        initial_state = origin, origin, ops.zeros_like(origin[:, 0]) - np.inf
        return native.repeat_step(self.steps + 1, run_step, initial_state)[1]
