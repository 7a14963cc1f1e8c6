"""Multi-label `calibrate` against Platt scaling and isotonic regression, for three losses.

--data is GoEmotions (Demszky et al., 2020) as a CSV file with the columns `text`, `labels` (indices
separated by commas or spaces) and `split`. A bag-of-words network is trained on the training split.
Calibration samples are drawn from the other splits, and their remaining samples are the test set.
"""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import pandas as pd
from keras import layers, ops
from scipy import special
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import keras_aradals as ka
from benchmarks import common
from benchmarks.shifted_tasks import VOCABULARY_SIZE, tokenize_texts
from keras_aradals.utils.types import Array

type Calibrate = Callable[[Array, Array, Array], Array]


def predict_platt(logits: Array, labels: Array, new: Array) -> Array:
    """Fit Platt's smoothed targets, which stay finite for a label with no positive."""
    labels, positives = labels.ravel(), labels.sum()
    negatives = len(labels) - positives
    targets = np.where(labels, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    x, y = np.tile(logits.ravel(), 2)[:, None], np.repeat([1, 0], len(labels))
    model = LogisticRegression(C=1e4).fit(x, y, np.append(targets, 1 - targets))
    return model.predict_proba(new.reshape(-1, 1))[:, 1].reshape(new.shape)


def predict_isotonic(logits: Array, labels: Array, new: Array) -> Array:
    margin = 0.5 / len(labels)
    model = IsotonicRegression(y_min=margin, y_max=1 - margin, out_of_bounds="clip")
    return model.fit(logits, labels).predict(new)


def predict_per_label(predict: Calibrate, logits: Array, labels: Array, new: Array) -> Array:
    return np.transpose(list(map(predict, logits.T, labels.T, new.T)))


def predict_aradals(logits: Array, labels: Array, new: Array) -> Array:
    return ops.convert_to_numpy(ka.calibrate(logits, labels, from_logits=True)(new))


_CALIBRATORS: dict[str, Calibrate] = {
    "Uncalibrated": lambda logits, labels, new: special.expit(new),
    "Shared Platt": predict_platt,
    "Per-label Platt": partial(predict_per_label, predict_platt),
    "Per-label isotonic": partial(predict_per_label, predict_isotonic),
    "`calibrate`": predict_aradals,
}


def create_losses(rates: Array) -> dict[str, Callable]:
    positive_weights = np.float32(np.minimum((1 - rates) / rates, 50))

    def compute_weighted_loss(y_true: Array, y_pred: Array) -> Array:
        losses = ops.binary_crossentropy(y_true, y_pred, from_logits=True)
        return ops.mean(losses * (1 + y_true * (positive_weights - 1)), axis=-1)

    return {
        "Plain": keras.losses.BinaryCrossentropy(from_logits=True),
        "Positive weights": compute_weighted_loss,
        "Focal": keras.losses.BinaryFocalCrossentropy(from_logits=True),
    }


def train_model(tokens: Array, labels: Array, loss: Callable) -> keras.Model:
    keras.utils.set_random_seed(0)
    stack = [layers.Embedding(VOCABULARY_SIZE + 2, 32), layers.GlobalMaxPooling1D()]
    model = keras.Sequential([*stack, layers.Dense(64, "relu"), layers.Dense(labels.shape[1])])
    model.compile(keras.optimizers.Adam(0.01), loss)
    model.fit(tokens, labels, batch_size=256, epochs=3, verbose=0)
    return model


def compute_nll(probabilities: Array, labels: Array) -> float:
    return float(-np.log(np.where(labels, probabilities, 1 - probabilities).clip(1e-15)).mean())


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    parser.add_argument("--data", required=True, help="the CSV file")
    parser.add_argument("--draws", type=int, default=5)
    options = parser.parse_args()
    table = pd.read_csv(options.data, keep_default_na=False, dtype=str)
    labels = table["labels"].str.replace(" ", ",").str.get_dummies(",").to_numpy("float32")
    tokens, is_training = tokenize_texts(table["text"], 30), (table["split"] == "train").to_numpy()
    held_out, rows = labels[~is_training].astype(int), []
    for name, loss in create_losses(labels[is_training].mean(axis=0)).items():
        model = train_model(tokens[is_training], labels[is_training], loss)
        logits = model.predict(tokens[~is_training], batch_size=4096, verbose=0)
        for count in (500, 5000):
            scores = []
            for seed in range(options.draws):
                order = np.random.default_rng(seed).permutation(len(logits))
                fit, test = order[:count], order[count:]
                results = (
                    f(logits[fit], held_out[fit], logits[test]) for f in _CALIBRATORS.values()
                )
                scores.append([compute_nll(result, held_out[test]) for result in results])
            rows.append([name, count, *(f"{score:.5f}" for score in np.mean(scores, axis=0))])
    common.print_table(["Loss", "Samples", *_CALIBRATORS], rows)


if __name__ == "__main__":
    main()
