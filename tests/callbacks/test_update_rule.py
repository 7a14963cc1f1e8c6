"""The update rules, the teacher and the validation statistics, without `fit()`."""

import numpy as np
import pytest
from helpers import to_numpy
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import optimize, special

import keras_aradals as ka
from keras_aradals.callbacks import soft_labels, validation_scores
from keras_aradals.math import label_shift, update_rule
from keras_aradals.math.update_rule import Smoothing

GAPS = np.array([0.04, 0.01, 0.02, 0.01])
# The mean of `GAPS`, weighted from 4/3 for the least robust bin to 2/3.
WEIGHTED_GAPS = 0.02 * np.linspace(4 / 3, 2 / 3, 4)


def create_validation(gaps=GAPS, weight_shift=0.0, nll=0.5):
    confidence = np.full(len(gaps), 0.7)
    return update_rule.Validation(confidence, confidence - gaps, weight_shift, nll, best_nll=0.5)


@pytest.mark.once
def test_published_rule_example_matches_formula():
    result = update_rule.update_soft_labels(
        np.array([1.0, 0.9, 0.99, 0.3]),
        np.array([0.9, 0.5, 0.5, 1.0]),
        np.array([0.7, 0.6, 0.9, 0.0]),
        0.5,
        4,
    )
    np.testing.assert_allclose(result, [0.9, 0.95, 1.0, 0.25], atol=2e-6)
    assert np.float32(result[3]) > 0.25


@pytest.mark.once
@pytest.mark.parametrize(
    ("smoothing", "validation", "expected"),
    [
        (Smoothing.TEACHER, create_validation(), 0.9 - 8 * WEIGHTED_GAPS),
        (Smoothing.TEACHER, create_validation(weight_shift=0.3), 0.9),
        (Smoothing.TEACHER, create_validation()._replace(reweighted_gap=0), 0.9),
        (Smoothing.TEACHER, create_validation(nll=0.4), 0.9),
        (Smoothing.TEACHER, create_validation(-GAPS / 4, nll=0.4), 0.9 + 2 * WEIGHTED_GAPS),
        (
            Smoothing.MIXUP,
            create_validation(0.035 + 0 * GAPS),
            0.78,
        ),
        (Smoothing.MIXUP, create_validation(), 0.9),
        (Smoothing.MIXUP, create_validation(-GAPS), 0.9),
        (Smoothing.UNIFORM, create_validation(), 0.9 - 0.5 * WEIGHTED_GAPS),
    ],
    ids=[
        *("teacher", "class_weights", "label_shift", "improving", "underconfident"),
        *("mixup", "small_gap_mixup", "underconfident_mixup", "uniform"),
    ],
)
def test_default_rule_example_gives_expected_labels(smoothing, validation, expected):
    rule = update_rule.create_default_rule(smoothing, 10, can_scale_logits=True)
    np.testing.assert_allclose(rule.update(np.full(4, 0.9), validation), expected, atol=1e-4)


@pytest.mark.once
@pytest.mark.parametrize(("can_scale_logits", "progress"), [(False, 0.1), (True, 0.7)])
def test_default_rule_unscalable_or_late_weakens_mixup_again(can_scale_logits, progress):
    rule = update_rule.create_default_rule(Smoothing.MIXUP, 10, can_scale_logits, progress)
    assert (rule.update(np.full(4, 0.9), create_validation(-GAPS)) > 0.9).all()


@pytest.mark.once
@given(st.integers(0, 10**6), st.sampled_from(Smoothing))
def test_default_rule_random_gaps_keep_labels_in_range(seed, smoothing):
    random, labels = np.random.default_rng(seed), np.ones(10)
    rule = update_rule.create_default_rule(smoothing, 2, can_scale_logits=True)
    for _ in range(10):
        labels = rule.update(labels, create_validation(random.normal(0, 0.1, 10)))
        assert labels.min() >= rule.min_soft_label and labels.max() <= 1


@pytest.mark.core
def test_teacher_two_epochs_gives_mean_log_odds(monkeypatch):
    monkeypatch.setattr(soft_labels, "CLASS_EXPONENT", 0)
    random = np.random.default_rng(0)
    epochs, labels = np.float32(random.normal(size=(3, 4, 5))), np.eye(5, dtype="float32")[:4]
    teacher, targets = np.zeros((4, soft_labels.TEACHER_WIDTH), "float32"), np.float32([0, 0.5] * 2)
    for logits in epochs[:2]:
        summaries = soft_labels.summarize_training(*map(ops.convert_to_tensor, (logits, labels)))
        # The last sample is never seen.
        summaries = to_numpy(summaries) * [[1], [1], [1], [0]]
        teacher = soft_labels.update_teacher(teacher, summaries)
    arguments = map(ops.convert_to_tensor, (labels, epochs[2], targets, teacher))
    result = to_numpy(soft_labels.soften_labels(*arguments))

    log_odds = special.logit((special.softmax(epochs[:2], axis=2) * labels).sum(axis=2))
    means = special.expit(log_odds.clip(-6, 6).mean(axis=0))
    true_class = np.append((targets + (1 - targets) * means)[:3], 1)[:, None]
    others = special.softmax(np.where(labels, -np.inf, epochs[2]), axis=1)
    np.testing.assert_allclose(result, true_class * labels + (1 - true_class) * others, atol=1e-6)


@pytest.mark.once
def test_teacher_difficult_class_gets_smaller_factor():
    summaries = np.array([[1.0, 0, 1], [0.5, 1, 1]])
    teacher = soft_labels.update_teacher(np.zeros((2, 3)), summaries)
    np.testing.assert_allclose(
        teacher, [[6, 1, 1], [0, 1, (0.5 + special.expit(-6)) ** 0.2]], rtol=1e-6
    )


@pytest.mark.core
@pytest.mark.parametrize("factor", [0.3, 1.0, 4.0])
def test_temperature_fit_interpolated_scale_matches_direct_minimum(factor):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(5000, 4))
    y, logits = (logits + random.gumbel(size=logits.shape)).argmax(axis=1), factor * logits
    tensors = ops.convert_to_tensor(logits, "float32"), ops.convert_to_tensor(y, "int32")
    confidence, scaled_nll = map(to_numpy, validation_scores.compute_scaled_scores(*tensors))
    margins = np.diff(np.sort(logits)[:, -2:])[:, 0]
    records = {"label": y, "margin": margins, "scaled_nll": scaled_nll}
    fit = validation_scores.TemperatureFit.from_records(records, np.ones(len(y)))

    expected = optimize.minimize_scalar(
        lambda scale: -special.log_softmax(scale * logits, axis=1)[range(len(y)), y].mean()
    )
    np.testing.assert_allclose(confidence, special.softmax(logits, axis=1).max(axis=1), atol=1e-6)
    assert fit.nll == pytest.approx(expected.fun, 1e-3)
    assert validation_scores.choose_logit_scale([fit]) == pytest.approx(expected.x, 0.015)


@pytest.mark.once
@given(st.integers(0, 10**6), st.sampled_from([2, 10, 1000]), st.integers(20, 3000))
def test_missing_classes_random_sample_finds_none(seed, class_count, sample_count):
    random = np.random.default_rng(seed)
    prior = random.dirichlet(np.full(class_count, 0.3))
    training, validation = random.multinomial(5000, prior), random.multinomial(sample_count, prior)
    assert not len(label_shift.find_missing_classes(validation, training))
    assert not len(label_shift.find_missing_classes(training, validation))


@pytest.mark.once
def test_weightings_label_shift_match_each_training_prior():
    labels, totals = np.arange(1000) % 2, np.array([[9000, 1000], [9000, 3000.0]])
    weightings = label_shift.compute_weightings(labels, np.ones(1000), totals)
    assert [np.average(labels, weights=w) for w in weightings] == pytest.approx([0.5, 0.1, 0.25])
    assert len(label_shift.compute_weightings(labels, np.ones(1000), np.full((2, 2), 5000.0))) == 1


@pytest.mark.once
@given(st.lists(st.floats(0, allow_nan=False), min_size=7, max_size=200), st.integers(1, 7))
def test_robustness_bins_any_distances_are_equal_and_ordered(distances, num_bins):
    bins = ka.robustness_bins(distances, num_bins)
    assert np.ptp(np.bincount(bins, minlength=num_bins)) <= 1
    assert (np.diff(np.array(distances)[np.lexsort((distances, bins))].clip(max=1e308)) >= 0).all()


@pytest.mark.once
@pytest.mark.parametrize(
    ("distances", "num_bins", "message"),
    [
        ([1, np.nan], 2, "NaN at index 1"),
        ([1.0], 2, "fewer bins"),
        ([[1, 2]], 1, "shape"),
        ([1], 0, "at least 1"),
    ],
)
def test_robustness_bins_invalid_input_raises(distances, num_bins, message):
    with pytest.raises(ValueError, match=message):
        ka.robustness_bins(distances, num_bins)
