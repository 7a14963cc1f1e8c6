"""Calibration errors over confidence bins of equal width."""

from typing import Any

from keras_aradals.math.class_scores import cast, get_array_namespace
from keras_aradals.math.reliability import Reliability
from keras_aradals.metrics.base import StreamingMetric, register
from keras_aradals.metrics.sums import (
    apply_weights,
    assign_bins,
    divide_safely,
    get_weights,
    sum_by_bin,
    sum_segments,
)
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Tensor
from keras_aradals.utils.validation import validate_integer

DEFAULT_NUM_BINS, MAX_CONFIDENCE_BINS = 15, 1000


def sum_confidence_bins(batch: PredictionBatch, num_bins: int = DEFAULT_NUM_BINS) -> Tensor:
    """Return each bin's weight, sum of `confidence - correct` and weight of correct rows."""
    # Splitting each bin by correctness gives all three from two sums. Summing the gap, and not
    # the confidence, avoids a difference of two large numbers.
    cells = 2 * assign_bins(batch.confidence, num_bins) + cast(batch.correct, "int32")
    sums = sum_by_bin(batch, [compute_gaps(batch)], cells, 2 * num_bins)
    incorrect, correct = sums[:, 0::2], sums[:, 1::2]
    return get_array_namespace(sums).concatenate([incorrect + correct, correct[:1]])


def compute_gaps(batch: PredictionBatch) -> Tensor:
    """Return `confidence - correct` for each row."""
    return batch.confidence - cast(batch.correct, "float32")


class BinnedMetric(StreamingMetric):
    """A metric with the argument `num_bins`."""

    def __init__(
        self,
        num_bins: int = DEFAULT_NUM_BINS,
        from_logits: bool = False,
        *,
        task: str | None = None,
        ignore_class: int | None = None,
        name: str | None = None,
    ) -> None:
        self.num_bins = validate_integer("num_bins", num_bins, maximum=MAX_CONFIDENCE_BINS)
        super().__init__(from_logits, task=task, ignore_class=ignore_class, name=name)

    def _get_sums_shape(self) -> tuple[int, int] | None:
        return 3, self.num_bins

    def _compute_sums(self, batch: PredictionBatch) -> Tensor:
        return sum_confidence_bins(batch, self.num_bins)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_bins": self.num_bins}


@register
class ExpectedCalibrationError(BinnedMetric):
    """The mean gap between confidence and accuracy, over confidence bins of equal width.

    Every metric here takes integer, one-hot or multi-hot labels, and outputs with the classes on
    the last axis. A single column is the probability of class 1. Each pixel, token or label of a
    sample counts as one prediction, and positions that Keras masks as padding are excluded.

    Args:
        num_bins: The number of bins.
        from_logits: Whether `y_pred` holds logits, as opposed to probabilities.
        task: "multiclass", "multilabel" or "segmentation". By default it is inferred, which
            costs a second pass over labels that have the shape `(samples, classes)`.
        ignore_class: A label whose predictions are excluded.
        name: The key in the logs. The default is "ece".

    >>> round(float(ExpectedCalibrationError()([0, 1], [[0.95, 0.05], [1.0, 0.0]])), 3)
    0.475
    """

    default_name = "ece"

    def _compute_value(self, sums: Tensor) -> Tensor:
        xp = get_array_namespace(sums)
        return divide_safely(xp, xp.sum(xp.abs(sums[1])), xp.sum(sums[0]))

    def reliability(self) -> Reliability:
        """Return the bins that `plots.reliability_diagram` draws."""
        return Reliability.from_sums(*self._read_sums()[0])


@register
class MaximumCalibrationError(BinnedMetric):
    """The largest gap between confidence and accuracy in any bin, logged as "mce".

    It takes the arguments of `ExpectedCalibrationError`.
    """

    default_name = "mce"

    def _compute_value(self, sums: Tensor) -> Tensor:
        xp = get_array_namespace(sums)
        return xp.max(divide_safely(xp, xp.abs(sums[1]), sums[0]))


@register
class DebiasedCalibrationError(BinnedMetric):
    """The root mean squared gap, less the part that sampling noise explains.

    This is the estimator of Kumar, Liang and Ma (2019): `accuracy * (1 - accuracy) / (n - 1)` is
    subtracted from each bin's squared gap. It is logged as "debiased_ece", and takes the arguments
    of `ExpectedCalibrationError`.
    """

    default_name = "debiased_ece"

    def _get_sums_shape(self) -> tuple[int, int]:
        return 4, self.num_bins

    def _compute_sums(self, batch: PredictionBatch) -> Tensor:
        columns = [compute_gaps(batch), cast(batch.correct, "float32"), get_weights(batch)]
        bins = assign_bins(batch.confidence, self.num_bins)
        return sum_by_bin(batch, columns, bins, self.num_bins)

    def _compute_value(self, sums: Tensor) -> Tensor:
        xp, mass = get_array_namespace(sums), sums[0]
        gap, accuracy = divide_safely(xp, sums[1], mass), divide_safely(xp, sums[2], mass)
        effective_size = divide_safely(xp, mass, sums[3]) * mass
        noise = divide_safely(xp, accuracy * (1 - accuracy), effective_size - 1)
        total = xp.sum(xp.where(effective_size > 1.001, mass * (xp.square(gap) - noise), 0.0))
        return xp.sqrt(xp.maximum(divide_safely(xp, total, xp.sum(mass)), 0.0))


@register
class ClasswiseCalibrationError(BinnedMetric):
    """The calibration error of each class's probability, averaged over the classes.

    For a multi-label task it is the mean over the labels, whose errors therefore cannot cancel.
    It is logged as "classwise_ece", and takes the arguments of `ExpectedCalibrationError`.
    """

    default_name = "classwise_ece"

    def _get_sums_shape(self) -> None:
        return None

    def _compute_sums(self, batch: PredictionBatch) -> Tensor:
        xp, num_labels = get_array_namespace(batch.scores), batch.task.num_labels
        # A label's class 0 mirrors its class 1.
        first_class = int(num_labels > 1)
        width = batch.num_classes - first_class
        probabilities = batch.probabilities[:, first_class:]
        classes = xp.arange(first_class, batch.num_classes, dtype="int32")
        gaps = probabilities - cast(xp.equal(batch.labels[:, None], classes), "float32")
        columns = batch.label_indices[:, None] if num_labels > 1 else classes
        cells = columns * self.num_bins + assign_bins(probabilities, self.num_bins)
        sums = sum_segments(
            [xp.reshape(apply_weights(batch, gaps), (-1,))],
            xp.reshape(cells, (-1,)),
            num_labels * width * self.num_bins,
        )
        return xp.concatenate([sum_by_bin(batch, [])[0] * width, sums[0]])

    def _compute_value(self, sums: Tensor) -> Tensor:
        xp = get_array_namespace(sums)
        return divide_safely(xp, xp.sum(xp.abs(sums[1:])), sums[0])
