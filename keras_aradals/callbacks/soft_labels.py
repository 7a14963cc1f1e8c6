"""Self-distillation: soft labels from the mean of a sample's predictions in earlier epochs.

The teacher is one number for each sample: the mean log-odds that the model has given the sample's
class, as in temporal ensembling (Laine and Aila, 2017). Its memory does not depend on the number of
classes. A mean of probabilities would keep the near-uniform first epochs as label noise.
"""

import numpy as np
from keras import ops
from scipy import special

from keras_aradals.math.binning import compute_bin_means
from keras_aradals.utils.types import Array, Tensor

# A teacher row is (mean log-odds, epoch count, class factor).
# A summary row is (true-class probability, class index, 1).
TEACHER_WIDTH = 3
# The limit keeps memorised epochs from dominating the mean, and the model's logits from growing.
MAX_LOG_ODDS = 6.0
# A class with r times the mean teacher error is softened `r ** -exponent` times as much, for r > 1.
CLASS_EXPONENT = 0.2


def soften_labels(labels: Tensor, logits: Tensor, targets: Tensor, teacher: Tensor) -> Tensor:
    """Return `targets * labels + (1 - targets) * teacher_probabilities`, as `(rows, classes)`.

    The teacher's error is divided among the other classes as the current `logits` divide it, so
    the loss exerts no force between those classes.

    Args:
        labels: Class probabilities of shape `(rows, classes)`.
        logits: The current logits, of the same shape.
        targets: The weight of each row's label, from 0 to 1.
        teacher: Shape `(rows, TEACHER_WIDTH)`. A row of zeros leaves its label unchanged.
    """
    is_label = ops.equal(ops.arange(labels.shape[1]), ops.argmax(labels, axis=1)[:, None])
    other_logits = ops.where(is_label, -np.inf, ops.maximum(ops.stop_gradient(logits), -1e30))
    others = ops.softmax(other_logits) * ops.sum(labels, axis=1, keepdims=True)
    errors = (1 - targets) * teacher[:, 2] * ops.sigmoid(-teacher[:, 0])
    return labels + errors[:, None] * (others - labels)


def summarize_training(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's summary for `update_teacher`, of shape `(rows, TEACHER_WIDTH)`.

    For a soft input label, the probability of its top class is relative to the label's.
    """
    classes = ops.argmax(labels, axis=1)[:, None]
    is_label = ops.cast(ops.equal(ops.arange(labels.shape[1]), classes), "float32")
    predicted = ops.sum(ops.softmax(ops.stop_gradient(logits)) * is_label, axis=1, keepdims=True)
    predicted = ops.divide_no_nan(predicted, ops.max(labels, axis=1, keepdims=True))
    return ops.concatenate([predicted, ops.cast(classes, "float32"), ops.ones_like(predicted)], 1)


def update_teacher(teacher: Array, summaries: Array) -> Array:
    """Add one epoch to each sample's running mean.

    Rare and difficult classes get a factor below 1. Their teacher errs most, so they would lose the
    most probability to other classes, and with it their recall.

    Args:
        teacher: Shape `(samples, TEACHER_WIDTH)`.
        summaries: The same shape, from `summarize_training`, with zeros for unseen samples.
    """
    (means, counts, factors), (probabilities, classes, flags) = teacher.T, summaries.T
    is_seen = (flags > 0) & np.isfinite(probabilities)
    log_odds = special.logit(probabilities.clip(0, 1)).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    counts = counts + is_seen
    means = means + np.where(is_seen, log_odds - means, 0) / np.maximum(counts, 1)
    if is_seen.any():
        errors, classes = special.expit(-means[is_seen]), classes[is_seen].astype(int)
        class_errors = compute_bin_means(errors, classes, classes.max() + 1)[classes]
        factors = factors.copy()
        factors[is_seen] = np.minimum(errors.mean() / class_errors, 1) ** CLASS_EXPONENT
    return np.stack([means, counts, factors], axis=1, dtype="float32")
