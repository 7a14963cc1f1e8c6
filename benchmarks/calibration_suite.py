"""`calibrate` against probmetrics and scikit-learn, on the stored outputs of many models.

--data is an .npz file with `NAME/labels` and `NAME/logits` or `NAME/probabilities` for each model.
Each calibrator is fitted on the first 200 and the first 1,000 rows. It is scored on the rows from
2,000 on, or from 1,000 on where there are at most 4,000. A peer that is not installed is skipped.
"""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy import special

import keras_aradals as ka
from benchmarks import common
from keras_aradals.utils.types import Array

type Predictor = Callable[[Array], Array]
type Fitter = Callable[[Array, Array], Predictor]


class Case(NamedTuple):
    name: str
    is_network: bool
    probabilities: Array
    labels: Array
    test_probabilities: Array
    test_labels: Array


def iterate_cases(path: Path, sample_counts: tuple[int, ...] = (200, 1000)) -> Iterator[Case]:
    with np.load(path) as arrays:
        for name in sorted({key.split("/")[0] for key in arrays}):
            labels, is_network = arrays[f"{name}/labels"].astype(int), f"{name}/logits" in arrays
            if is_network:
                outputs = special.softmax(arrays[f"{name}/logits"].astype(float), axis=1)
            else:
                outputs = arrays[f"{name}/probabilities"].astype(float)
            outputs /= outputs.sum(axis=1, keepdims=True)
            test = slice(2000 if len(labels) > 4000 else 1000, None)
            for n in sample_counts:
                yield Case(name, is_network, outputs[:n], labels[:n], outputs[test], labels[test])


def fit_aradals(probabilities: Array, labels: Array, method: str = "auto") -> Predictor:
    model = ka.calibrate(probabilities, labels, method=method)
    return lambda new: keras.ops.convert_to_numpy(model(new.astype("float32"))).astype(float)


def fit_probmetrics(probabilities: Array, labels: Array, with_mixture: bool = False) -> Predictor:
    """Fit structured matrix scaling, or for two classes quadratic scaling."""
    from probmetrics.calibrators import get_calibrator
    from sklearn import linear_model

    original = linear_model.LogisticRegression
    # probmetrics 1.3 passes `penalty=None`, which scikit-learn 1.10 has replaced by `C=np.inf`.
    linear_model.LogisticRegression = lambda penalty, **options: original(C=np.inf, **options)
    try:
        is_binary = probabilities.shape[1] == 2
        calibrator = get_calibrator("quadratic-scaling" if is_binary else "sms", with_mixture)
        calibrator.fit(probabilities, labels)
    finally:
        linear_model.LogisticRegression = original
    return calibrator.predict_proba


def fit_scikit_learn(probabilities: Array, labels: Array, method: str) -> Predictor:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.frozen import FrozenEstimator

    class StoredOutputs(ClassifierMixin, BaseEstimator):
        def fit(self, x: Array, y: Array) -> Any:
            self.classes_ = np.arange(x.shape[1])
            return self

        def predict_proba(self, x: Array) -> Array:
            return x

        def predict(self, x: Array) -> Array:
            return x.argmax(axis=1)

    # One row of weight 0 for each class, since scikit-learn refuses labels that lack a class.
    classes = np.arange(probabilities.shape[1])
    weights = np.append(np.ones(len(labels)), 0 * classes)
    x, y = np.vstack([probabilities, probabilities[0 * classes]]), np.append(labels, classes)
    estimator, rows = FrozenEstimator(StoredOutputs().fit(x, y)), np.arange(len(y))
    calibrator = CalibratedClassifierCV(estimator, method=method, cv=[(rows, rows)])
    return calibrator.fit(x, y, sample_weight=weights).predict_proba


def list_fitters() -> dict[str, Fitter]:
    fitters: dict[str, Fitter] = {
        "Uncalibrated": lambda *_: lambda new: new,
        "`calibrate`": fit_aradals,
        '`calibrate(method="temperature")`': partial(fit_aradals, method="temperature"),
    }
    if importlib.util.find_spec("probmetrics"):
        fitters["probmetrics"] = fit_probmetrics
        fitters["probmetrics with its uniform mixture"] = partial(
            fit_probmetrics, with_mixture=True
        )
    if importlib.util.find_spec("sklearn"):
        for method in ("temperature", "sigmoid", "isotonic"):
            fitters[f"scikit-learn, {method}"] = partial(fit_scikit_learn, method=method)
    return fitters


def compute_aurc(confidence: Array, is_correct: Array) -> float:
    """Return the area under the risk-coverage curve."""
    errors = ~is_correct[np.argsort(-confidence, kind="stable")]
    return float(np.mean(errors.cumsum() / np.arange(1, len(errors) + 1)))


def compute_scores(probabilities: Array, labels: Array) -> tuple[float, float, float]:
    """Return the NLL, with probabilities clipped at 1e-15, the Brier score and the AURC."""
    likelihoods = probabilities[np.arange(len(labels)), labels]
    brier = np.mean(np.square(probabilities).sum(axis=1) - 2 * likelihoods + 1)
    aurc = compute_aurc(probabilities.max(axis=1), probabilities.argmax(axis=1) == labels)
    return -np.log(np.maximum(likelihoods, 1e-15)).mean(), brier, aurc


def print_summary(cases: list[Case], scores: dict[str, Array]) -> None:
    reference_name = "probmetrics" if "probmetrics" in scores else "Uncalibrated"
    is_network = np.array([case.is_network for case in cases])
    is_binary = np.array([case.probabilities.shape[1] == 2 for case in cases])
    is_small = np.array([len(case.labels) == 200 for case in cases])
    groups = slice(None), is_network, is_binary & ~is_network, ~is_binary & ~is_network
    rows = []
    for name, values in scores.items():
        log_ratios = np.log(values[:, 0] / scores[reference_name][:, 0])
        brier_ratios = values[:, 1] / scores["Uncalibrated"][:, 1]
        cells = [np.exp(log_ratios[group].mean()) for group in groups]
        cells += [brier_ratios[is_small].max(), brier_ratios[~is_small].max()]
        rows.append([name, *(f"{cell:.3f}" for cell in cells)])
    header = [f"NLL over {reference_name}", "Networks", "Binary tables", "Multiclass tables"]
    common.print_table(["Calibrator", *header, "Worst Brier, 200", "Worst Brier, 1,000"], rows)


def print_error_ranking(cases: list[Case], scores: dict[str, Array]) -> None:
    rows = []
    for case, (_, _, aurc) in zip(cases, scores["`calibrate`"], strict=True):
        if case.probabilities.shape[1] >= 100:
            second, first = np.sort(case.test_probabilities)[:, -2:].T
            is_correct = case.test_probabilities.argmax(axis=1) == case.test_labels
            baselines = (compute_aurc(score, is_correct) for score in (first, first / second))
            rows.append([case.name, len(case.labels), float(aurc), *baselines])
    common.print_table(["Outputs", "Samples", "AURC", "Top probability", "Logit margin"], rows)


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    parser.add_argument("--data", required=True, type=Path, help="the .npz file of outputs")
    cases, scores = list(iterate_cases(parser.parse_args().data)), {}
    warnings.simplefilter("ignore")
    for name, fit in list_fitters().items():
        predictions = (fit(c.probabilities, c.labels)(c.test_probabilities) for c in cases)
        scores[name] = np.array(
            list(map(compute_scores, predictions, (c.test_labels for c in cases)))
        )
    print_summary(cases, scores)
    print_error_ranking(cases, scores)


if __name__ == "__main__":
    main()
