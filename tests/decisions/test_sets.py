import numpy as np
import pytest
from scipy import special

import keras_aradals as ka

pytestmark = pytest.mark.once


def make_overconfident(shape, seed=0, bias=(0, 0, 0, 0, -5)):
    random = np.random.default_rng(seed)
    logits = 2 * random.normal(size=(*np.atleast_1d(shape), len(bias))) + bias
    y = (logits + random.gumbel(size=logits.shape)).argmax(axis=-1)
    return special.softmax(2 * logits, axis=-1), y


def test_sets_per_class_cover_a_rare_class_that_marginal_sets_miss():
    (p, y), (new_p, new_y) = (make_overconfident(50_000, seed) for seed in range(2))
    marginal, per_class = (
        ka.prediction_sets(p, y, per_class=flag).predict(new_p)[np.arange(len(y)), new_y]
        for flag in (False, True)
    )
    assert marginal[new_y == 4].mean() < 0.7
    assert all(0.85 < per_class[new_y == index].mean() < 0.95 for index in range(5))


@pytest.mark.parametrize(("samples", "coverage"), [(99, 0.9), (1000, 0.8), (2500, 0.95)])
def test_sets_continuous_scores_match_mapie(samples, coverage):
    mapie = pytest.importorskip("mapie.classification")
    from benchmarks.decisions import PrecomputedClassifier

    (p, y), (new_p, _) = make_overconfident(samples, bias=[0] * 5), make_overconfident(20_000, 1)
    peer = mapie.SplitConformalClassifier(PrecomputedClassifier(5), coverage).conformalize(p, y)
    sets = ka.prediction_sets(p, y, coverage=coverage)
    np.testing.assert_array_equal(sets.predict(new_p), peer.predict_set(new_p)[1][..., 0])
    assert sets.mean_size == sets.predict(p).sum(axis=1).mean()


@pytest.mark.parametrize("probability", [1e-40, 1e-9, 0.3, 0.5, 1.0])
def test_sets_tied_scores_stay_covered_after_rounding(probability):
    p = np.full(100, probability, np.float32)
    served = special.expit(special.logit(p.clip(0, 1 - 1e-7)) - 0.05) * (p > 1e-38)
    assert ka.prediction_sets(p, np.ones(100)).predict(served)[:, 1].all()


def test_sets_too_few_samples_name_the_class_and_the_group():
    p, y = make_overconfident(200)
    assert ka.prediction_sets(p[:9], y[:9]).samples == 9
    with pytest.raises(ValueError, match="At least 9 held-out samples are"):
        ka.prediction_sets(p[:8], y[:8])
    with pytest.raises(ValueError, match="of class 'e'"):
        ka.prediction_sets(p, y, per_class=True, class_names=list("abcde"))
    with pytest.raises(ValueError, match="in the group 'new'"):
        ka.prediction_sets(p, y, groups=["new"] * 8 + ["old"] * 192)
    with pytest.raises(ValueError, match="below 1"):
        ka.prediction_sets(p, y, coverage=90)


def find_risk_control_threshold(scores_by_sample, coverage):
    """Return the highest score that conformal risk control allows, by trying each."""
    samples = [scores for scores in scores_by_sample if len(scores)]
    candidates = np.unique(np.concatenate(samples))
    misses = sum((scores < candidates[:, None]).mean(axis=1) for scores in samples)
    return candidates[(misses + 1) / (len(samples) + 1) <= 1 - coverage].max()


@pytest.mark.parametrize("per_class", [False, True])
def test_sets_masks_with_ignored_pixels_match_conformal_risk_control(per_class):
    p, y = make_overconfident((40, 8, 6), bias=(0, 0, -2))
    scores = np.take_along_axis(p, y[..., None], axis=-1)[..., 0]
    y[:20, :5], y[3] = 255, 255
    sets = ka.prediction_sets(p, y, per_class=per_class, ignore_class=255)
    for index in range(3):
        is_counted = y == index if per_class else y != 255
        expected = find_risk_control_threshold(map(np.extract, is_counted, scores), 0.9)
        assert 0.99 * expected < sets.thresholds[index] < expected
    members = sets.predict(p)
    assert members.shape == p.shape
    assert sets.mean_size == pytest.approx(members[y != 255].sum(axis=-1).mean(), abs=0.005)


def test_sets_multilabel_match_conformal_risk_control():
    p = np.random.default_rng(0).random((300, 4))
    y = np.random.default_rng(1).random(p.shape) < p
    sets, expected = (
        ka.prediction_sets(p, y),
        find_risk_control_threshold(map(np.extract, y, p), 0.9),
    )
    assert ((0.99 * expected < sets.thresholds) & (sets.thresholds < expected)).all()
    np.testing.assert_array_equal(sets.predict(p), p >= sets.thresholds)


@pytest.mark.filterwarnings("ignore:::mapie")
@pytest.mark.parametrize("samples", [50, 200])
def test_min_recall_masks_are_no_larger_than_mapies(samples):
    pytest.importorskip("mapie")
    from benchmarks.decisions import fit_mapie_mask_threshold, make_masks

    p, y = make_masks(samples, 16)
    threshold = ka.choose_threshold(p, y, min_recall=0.9)
    masks = threshold.predict(p)
    assert masks.shape == y.shape and threshold.coverage == pytest.approx(masks.mean(), abs=0.002)
    assert masks.mean() <= np.mean(p > fit_mapie_mask_threshold(p, y, 0.9))


def test_min_recall_few_images_with_many_pixels_are_refused():
    p, y = make_overconfident((30, 32, 32), bias=(0, 0))
    y[:2] = 0
    with pytest.raises(ValueError, match=r"At least 29 .* with a positive pixel .* Received: 28"):
        ka.choose_threshold(p, y, min_recall=0.9)
    with pytest.raises(ValueError, match="`min_precision` is not supported"):
        ka.choose_threshold(p, y, min_precision=0.9)
    with pytest.raises(ValueError, match="counts samples, not pixels"):
        ka.choose_threshold(p, 1 - y, max_error=0.1)
