"""Thresholds and prediction sets against MAPIE, on the same synthetic outputs."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from mapie.classification import SplitConformalClassifier
from mapie.risk_control import BinaryClassificationController, SemanticSegmentationController
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin

import keras_aradals as ka
from benchmarks import common
from keras_aradals.math.reliability import find_top_class
from keras_aradals.utils.types import Array

type Comparisons = dict[str, tuple[Callable[[], Any], Callable[[], Any]]]


class PrecomputedClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A fitted classifier whose inputs are its probabilities, so that it costs MAPIE nothing."""

    def __init__(self, num_classes: int) -> None:
        self.num_classes = self.n_features_in_ = num_classes
        self.classes_ = np.arange(num_classes)

    def fit(self, p: Array, y: Array) -> Self:
        return self

    def predict_proba(self, p: Array) -> Array:
        return p

    def predict(self, p: Array) -> Array:
        return p.argmax(axis=1)


def make_masks(num_images: int, size: int) -> tuple[Array, Array]:
    """Return probabilities and binary masks. The pixels of an image share a random margin."""
    random, shape = np.random.default_rng(0), (num_images, size, size)
    y = random.random(shape, np.float32) < random.uniform(0.1, 0.4, (num_images, 1, 1))
    margins = random.normal(2, 0.7, (num_images, 1, 1)) + random.standard_normal(shape, np.float32)
    return special.expit(np.where(y, margins, -margins), dtype=np.float32), y.astype(np.uint8)


def fit_mapie_mask_threshold(p: Array, y: Array, min_recall: float) -> float:
    """Use MAPIE's tightest bound that holds with 95% confidence, which is a betting bound too."""
    controller = SemanticSegmentationController(
        lambda masks: masks, "recall", "rcps", min_recall, 0.95, "wsr"
    )
    return float(controller.calibrate(p[:, None], y[:, None]).best_predict_param[0])


def compute_mapie_coverage(scores: Array, y: Array, risk: str, level: float, tests: int = 1) -> Any:
    """Return the fraction of `scores` that MAPIE accepts, as one of `tests` simultaneous tests."""
    # A fixed sequence is the tightest for a recall. For a precision, the default Holm procedure
    # finds no threshold on most of these labels.
    method = "fixed_sequence" if risk == "recall" else "bonferroni"
    controller = BinaryClassificationController(
        lambda p: np.stack([1 - p, p], axis=1), risk, level, 1 - 0.05 / tests, fwer_method=method
    )
    value = controller.calibrate(scores, y.astype(int)).best_predict_param
    return 0.0 if value is None else np.mean(scores >= value)


def create_multiclass_comparisons(num_samples: int, num_classes: int) -> Comparisons:
    random = np.random.default_rng(0)
    p = special.softmax(12 * random.standard_normal((num_samples, num_classes), np.float32), axis=1)
    y = (p.cumsum(axis=1)[:, :-1] < random.random((num_samples, 1))).sum(axis=1)

    def accept_with_mapie() -> Any:
        predicted, confidence = find_top_class(p)
        return compute_mapie_coverage(confidence, predicted == y, "precision", 0.95)

    def compute_mapie_set_size() -> Any:
        peer = SplitConformalClassifier(PrecomputedClassifier(num_classes), 0.9).conformalize(p, y)
        return np.count_nonzero(peer.predict_set(p)[1]) / len(p)

    size = f"{num_samples:,} x {num_classes:,} classes"
    return {
        f"5% error, {size}: fraction accepted": (
            lambda: ka.choose_threshold(p, y, max_error=0.05).coverage,
            accept_with_mapie,
        ),
        f"90% sets, fitted and applied, {size}: mean size": (
            lambda: np.count_nonzero(ka.prediction_sets(p, y).predict(p)) / len(p),
            compute_mapie_set_size,
        ),
    }


def create_multilabel_comparisons(num_samples: int, num_labels: int = 28) -> Comparisons:
    random = np.random.default_rng(0)
    y = random.random((num_samples, num_labels)) < np.geomspace(0.03, 0.3, num_labels)
    p = special.expit(random.normal(4 * y - 3), dtype=np.float32)

    def create_pair(risk: str) -> tuple[Any, Any]:
        options: dict[str, Any] = {f"min_{risk}": 0.8}
        columns = list(zip(p.T, y.T, strict=True))
        return (
            lambda: ka.choose_threshold(p, y, **options).coverage.mean(),
            lambda: np.mean([compute_mapie_coverage(*c, risk, 0.8, num_labels) for c in columns]),
        )

    return {
        f"80% {risk}, {num_samples:,} x {num_labels} labels: fraction flagged": create_pair(risk)
        for risk in ("recall", "precision")
    }


def create_mask_comparisons(num_images: int, size: int = 64) -> Comparisons:
    p, y = make_masks(num_images, size)
    return {
        f"90% recall, {num_images:,} masks of {size} x {size}: fraction flagged": (
            lambda: np.mean(p >= ka.choose_threshold(p, y, min_recall=0.9).value),
            lambda: np.mean(p > fit_mapie_mask_threshold(p, y, 0.9)),
        )
    }


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="times the samples")
    parser.add_argument("--repeats", type=int, default=9)
    arguments, rows = parser.parse_args(), []
    for scale in arguments.scales:
        comparisons = create_multiclass_comparisons(5000 * scale, 1000)
        comparisons |= create_multilabel_comparisons(5000 * scale)
        comparisons |= create_mask_comparisons(50 * scale)
        for name, (ours, mapie) in comparisons.items():
            results = float(ours()), float(mapie())
            seconds = common.measure_median_seconds(
                {"ours": ours, "MAPIE": mapie}, arguments.repeats
            )
            rows.append([name, *results, *seconds.values(), seconds["MAPIE"] / seconds["ours"]])
    common.print_machine()
    common.print_table(["Task", "Ours", "MAPIE", "Our seconds", "MAPIE's", "Speed-up"], rows)


if __name__ == "__main__":
    main()
