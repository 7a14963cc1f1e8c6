"""Proper scoring rules, which are means over the predictions."""

from keras_aradals.math.class_scores import get_array_namespace
from keras_aradals.metrics.base import StreamingMetric, register
from keras_aradals.metrics.sums import divide_safely, sum_by_bin, take_class_values
from keras_aradals.tasks.batch import PredictionBatch
from keras_aradals.utils.types import Tensor

_MIN_PROBABILITY = 1e-37


def compute_brier_scores(batch: PredictionBatch) -> Tensor:
    """Return each row's squared distance from its one-hot label, or `(p - y)^2` for a sigmoid."""
    xp, probabilities = get_array_namespace(batch.scores), batch.probabilities
    true_probability = take_class_values(probabilities, batch.labels)
    if batch.task.uses_sigmoid:
        return xp.square(1 - true_probability)
    squares = xp.einsum("ij,ij->i", probabilities, probabilities)
    return squares - xp.square(true_probability) + xp.square(1 - true_probability)


def compute_log_losses(batch: PredictionBatch) -> Tensor:
    """Return each row's `-log(p)` for the probability `p` of its label."""
    xp = get_array_namespace(batch.scores)
    true_score = take_class_values(batch.scores, batch.labels)
    if not batch.from_logits:
        return -xp.log(xp.maximum(true_score, _MIN_PROBABILITY))
    return take_class_values(batch.scores, batch.predicted) - true_score - xp.log(batch.confidence)


class _MeanScore(StreamingMetric):
    def _get_sums_shape(self) -> tuple[int, int]:
        return 2, 1

    def _compute_value(self, sums: Tensor) -> Tensor:
        return divide_safely(get_array_namespace(sums), sums[1, 0], sums[0, 0])


@register
class BrierScore(_MeanScore):
    """The squared error of the probabilities, summed over the classes, logged as "brier".

    For a sigmoid it is `(p - y)^2`, as in scikit-learn. It takes the arguments of `AURC`.
    """

    default_name = "brier"

    def _compute_sums(self, batch: PredictionBatch) -> Tensor:
        return sum_by_bin(batch, [compute_brier_scores(batch)])


@register
class NegativeLogLikelihood(_MeanScore):
    """The mean of `-log(p)` for the true class's probability `p`, logged as "nll".

    It takes the arguments of `AURC`.
    """

    default_name = "nll"

    def _compute_sums(self, batch: PredictionBatch) -> Tensor:
        return sum_by_bin(batch, [compute_log_losses(batch)])
