"""Each guarantee over 1,000 draws from a finite population, whose true rates are exact sums."""

import contextlib

import numpy as np
import pytest
from scipy import special

import keras_aradals as ka
from keras_aradals.decisions import bounds

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:To keep the guarantee")]
DRAWS, MAX_FAILURES = 1000, 50
CONFIDENCE = np.linspace(0.505, 0.995, 400)
TIED_CONFIDENCE = np.repeat(CONFIDENCE[20::40], 40)
# The error probability at each of the equally likely confidences. No model here is calibrated.
POPULATIONS = {
    "rising": (CONFIDENCE, 0.3 * (1 - CONFIDENCE)),
    "tied": (TIED_CONFIDENCE, 0.3 * (1 - CONFIDENCE)),
    "too_high": (CONFIDENCE, np.full(400, 0.0505)),
    "wrong_at_top": (CONFIDENCE, np.where(CONFIDENCE > 0.98, 0.3, 0.02 + 0.2 * (CONFIDENCE < 0.7))),
}


def fit_thresholds(draw_arguments, **options):
    """Return the value of each draw that gives a threshold."""
    random, values = np.random.default_rng(0), []
    for _ in range(DRAWS):
        *data, groups = draw_arguments(random)
        with contextlib.suppress(ValueError):
            values.append(ka.choose_threshold(*data, groups=groups, **options).value)
    return np.array(values)


def compute_accepted_mean(values, scores, thresholds, weights=1.0):
    """Return the weighted mean of `values` among the scores that reach each threshold."""
    accepted = (scores >= thresholds[:, None]) * weights
    return accepted @ values / np.maximum(accepted.sum(axis=1), 1e-12)


@pytest.mark.parametrize("name", POPULATIONS)
def test_max_error_uncalibrated_population_fails_in_at_most_5_percent(name):
    (confidence, risk), random = POPULATIONS[name], np.random.default_rng(0)
    values = [
        bounds.find_selective_threshold(
            confidence[rows], random.random(800) < risk[rows], 0.05, 0.05
        )
        for rows in random.integers(400, size=(DRAWS, 800))
    ]
    values = np.array([value for value in values if value is not None])
    assert np.sum(compute_accepted_mean(risk, confidence, values) > 0.05) <= MAX_FAILURES
    assert len(values) > 500 or name not in ("rising", "tied")


def test_max_error_small_hard_group_holds_in_both_groups():
    risks = np.outer([0.1, 4.0], (1 - CONFIDENCE) ** 2)
    random, results = np.random.default_rng(0), []
    for rows in random.integers(400, size=(DRAWS, 1000)):
        is_minority = random.random(1000) < 0.15
        is_error = random.random(1000) < risks[is_minority * 1, rows]
        arguments = (TIED_CONFIDENCE[rows], is_error, 0.15, 0.05, [is_minority, ~is_minority])
        results.append(bounds.find_selective_threshold(*arguments))
    values = np.array([value for value in results if value is not None])
    errors = np.max([compute_accepted_mean(r, TIED_CONFIDENCE, values) for r in risks], axis=0)
    assert np.sum(errors > 0.15) <= MAX_FAILURES and len(values) > 400
    assert np.mean([0.85, 0.15] @ risks) < 0.15 < risks[1].mean()


def test_max_error_per_class_and_unknown_label_holds_for_all_classes_at_once():
    risks = np.outer([2.0, 3.0], (1 - CONFIDENCE) ** 2)

    def draw(random):
        rows, predicted = random.integers(400, size=600), (random.random(600) < 0.3) * 1
        labels = np.where(random.random(600) < risks[predicted, rows], 1 - predicted, predicted)
        labels[(labels != predicted) & (random.random(600) < 0.5)] = 9
        return np.abs(TIED_CONFIDENCE[rows] - (1 - predicted)), labels, None

    values = fit_thresholds(draw, max_error=0.12, per_class=True, unknown_label=9)
    errors = [compute_accepted_mean(risks[k], TIED_CONFIDENCE, values[:, k]) for k in (0, 1)]
    assert np.sum(np.max(errors, axis=0) > 0.12) <= MAX_FAILURES
    assert len(values) > 700 and np.isfinite(values).all(axis=1).sum() > 150


SCORES = special.expit(np.linspace(-6, 6, 49))
LIKELIHOODS = special.softmax(-0.5 * (special.logit(SCORES) / 1.2 - [[-1.5], [1.5]]) ** 2, axis=1)


def draw_binary(random, labels):
    draws = [random.choice(SCORES, labels.shape, p=likelihood) for likelihood in LIKELIHOODS]
    return np.choose(labels, draws)


@pytest.mark.parametrize(
    ("objective", "rate", "prior"), [("min_precision", 0.7, 0.05), ("max_error", 0.02, 0.9)]
)
def test_class_prior_balanced_samples_holds_under_the_prior(objective, rate, prior):
    labels = np.arange(2000) % 2
    values = fit_thresholds(
        lambda random: (draw_binary(random, labels), labels, None),
        class_prior=prior,
        **{objective: rate},
    )
    joint = LIKELIHOODS * [[1 - prior], [prior]]
    is_selective = objective == "max_error"
    risk = np.choose((SCORES <= 0.5) & is_selective, joint) / joint.sum(axis=0)
    scores = np.maximum(SCORES, 1 - SCORES) if is_selective else SCORES
    errors = compute_accepted_mean(risk, scores, values, joint.sum(axis=0))
    assert np.sum(errors > (rate if is_selective else 1 - rate)) <= MAX_FAILURES
    assert len(values) > 600


def test_min_recall_small_hard_group_holds_in_both_groups():
    groups, labels = np.arange(240) < 40, np.ones(240, int)

    def draw(random):
        return draw_binary(random, labels) ** (1 + 2 * groups), labels, groups

    values = fit_thresholds(draw, min_recall=0.8)
    recalls = (values[:, None] <= SCORES**3) @ LIKELIHOODS[1]
    assert len(values) == DRAWS and np.sum(recalls < 0.8) <= MAX_FAILURES
    assert np.median(recalls) < 0.95


@pytest.mark.parametrize("objective", ["min_precision", "min_recall"])
def test_multilabel_rare_label_holds_for_all_labels_at_once(objective):
    rates = np.array([0.5, 0.2, 0.01])

    def draw(random):
        labels = (random.random((400, 3)) < rates) * 1
        return draw_binary(random, labels), labels, None

    values = fit_thresholds(draw, **{objective: 0.8})
    false_rate, recall = np.moveaxis((values[..., None] <= SCORES) @ LIKELIHOODS.T, -1, 0)
    fails = recall < 0.8
    if objective == "min_precision":
        fails = 0.2 * rates * recall < 0.8 * (1 - rates) * false_rate
    assert len(values) == DRAWS and fails.any(axis=1).sum() <= MAX_FAILURES
    assert np.median(recall[:, 0]) > 0.8 and np.median(false_rate[:, 0]) < 0.3


def test_conformal_threshold_continuous_scores_has_the_order_statistics_coverage():
    draws = np.random.default_rng(0).random((DRAWS, 24))
    coverages = [1 - bounds.find_conformal_threshold(scores, 0.9) for scores in draws]
    assert np.mean(coverages) == pytest.approx(23 / 25, abs=0.005)


def test_sets_per_class_with_a_small_group_cover_every_class_in_every_group():
    random, groups, labels = np.random.default_rng(0), np.arange(140) < 40, np.arange(140) % 2
    thresholds = np.array(
        [
            ka.prediction_sets(p, labels, per_class=True, groups=groups).thresholds
            for p in draw_binary(random, np.tile(labels, (DRAWS, 1))) ** (1 + 2 * groups)
        ]
    )
    coverages = [
        ((np.abs(SCORES**power - (1 - k)) >= thresholds[:, k, None]) @ LIKELIHOODS[k]).mean()
        for power in (1, 3)
        for k in (0, 1)
    ]
    assert 0.9 <= min(coverages) < 0.94


def create_images():
    """Return 500 tied masks of 16 pixels, whose difficulty varies by image."""
    random = np.random.default_rng(0)
    labels = (random.random((500, 4, 4)) < random.uniform(0.1, 0.8, (500, 1, 1))) * 1
    margins = random.normal(2.5, 1.2, (500, 1, 1)) + random.normal(size=labels.shape)
    return special.expit((margins * (2 * labels - 1) * 4).round() / 4)[..., None], labels


@pytest.mark.parametrize("objective", ["min_recall", "max_error"])
def test_pixel_threshold_correlated_pixels_holds_over_images(objective):
    (p, labels), is_recall = create_images(), objective == "min_recall"

    def draw(random):
        rows = random.integers(500, size=40 if is_recall else 60)
        return p[rows], labels[rows], None

    if is_recall:
        values = fit_thresholds(draw, min_recall=0.8)
        weights = labels / np.maximum(labels.sum(axis=(1, 2), keepdims=True), 1)
        losses = 1 - (p.ravel() >= values[:, None]) @ weights.ravel() / weights.sum()
    else:
        labels = np.where(np.abs(p[..., 0] - 0.5) < 0.4, 1 - labels, labels)
        values = fit_thresholds(draw, max_error=0.2)
        is_error = (p[..., 0] > 0.5) != labels
        losses = compute_accepted_mean(is_error.ravel(), np.maximum(p, 1 - p).ravel(), values)
        assert is_error.mean() > 0.2
    assert len(values) > 700 and np.sum(losses > 0.2) <= MAX_FAILURES
    assert np.median(losses) > 0.08


def test_pixel_sets_small_group_cover_the_expected_fraction_of_an_image():
    (p, labels), random = create_images(), np.random.default_rng(0)
    scores = np.abs(p[..., 0] - (1 - labels))
    order = np.argsort(scores.mean(axis=(1, 2)))
    populations, groups = (order[:150], order[150:]), np.arange(60) < 20
    coverages = []
    for _ in range(DRAWS):
        rows = np.where(groups, *(random.choice(images, 60) for images in populations))
        sets = ka.prediction_sets(p[rows], labels[rows], coverage=0.8, groups=groups)
        coverages.append(np.mean(scores[populations[0]] >= sets.thresholds[0]))
    assert 0.8 <= np.mean(coverages) < 0.88
