"""The size and the power of the audit's tests."""

import datetime

import numpy as np
import pandas as pd
import pytest
from helpers import get_data_path
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import special, stats

import keras_aradals as ka
from benchmarks.verdict import SIMULATIONS, audit_rare_class
from keras_aradals.evaluation import segmentation, selective
from keras_aradals.evaluation.events import EventCounts
from keras_aradals.evaluation.statistics import BIN_EDGES, CalibrationStatistics
from keras_aradals.math.reliability import Reliability
from keras_aradals.tasks.batch import PredictionBatch

pytestmark = pytest.mark.once


def audit_array(p, y, **arguments):
    return ka.audit(p, y, **arguments).models["model"]


def simulate(name, num_samples):
    logits = SIMULATIONS[name].sample_logits(num_samples)
    return logits, next(SIMULATIONS[name].sample_labels(logits))


@pytest.mark.parametrize("name", SIMULATIONS)
def test_verdict_simulated_models_has_size_and_power(name, monkeypatch):
    # The verdict reads none of these, and they take much of the time.
    monkeypatch.setattr(segmentation, "_encode_maps", lambda *_: {})
    monkeypatch.setattr(Reliability, "compute_ece_interval", lambda *_: [0, 1])
    monkeypatch.setattr(selective.DecisionEvaluator, "add", lambda *_: None)
    simulation = SIMULATIONS[name]
    small, large = simulation.sizes
    assert simulation.compute_rejection_rate(small, 40) <= 0.05
    for change in ({"factor": 2}, {"factor": 0.5}, {"bias": 1}):
        assert simulation.compute_rejection_rate(large, 2, **change) == 1, change


def test_ece_noise_floor_and_interval_match_simulation():
    generator = np.random.default_rng(0)
    confidence = generator.uniform(0.5, 1, 3000)
    calibrated, overconfident = (
        [
            Reliability.from_predictions(confidence, u < confidence - gap)
            for u in generator.random((100, 3000))
        ]
        for gap in (0, 0.1)
    )
    mean_ece = np.mean([bins.compute_ece() for bins in calibrated])
    assert calibrated[0].simulate_null_ece().mean() == pytest.approx(mean_ece, rel=0.1)
    low, high = np.transpose([bins.compute_ece_interval() for bins in overconfident])
    assert 0.9 <= np.mean((low < 0.1) & (high > 0.1)) < 1


def test_verdict_errors_that_cancel_in_top_label_names_base_rate():
    # Both predictions claim 80%. One is right 95% of the time, and the other 65%.
    p, y = np.repeat([0.2, 0.8], 1000), np.r_[np.arange(1000) < 50, np.arange(1000) < 650]
    report = ka.audit(p, y, class_names=["well", "ill"])
    result, page = report.models["model"], report._repr_html_()
    assert result["ece"] < 1e-6 and result["calibrated"] is False
    assert 'base rate of class "ill"' in result["findings"][0] and "35.0%" in result["findings"][0]
    assert page.index("base rate of") < page.index("ka.calibrate(p_val") < page.index("<table")
    assert datetime.date.fromisoformat(result["date"]) and result["date"] in page
    assert "commonest class" in page and "65.00%" in page
    curve = ka.plots.class_curve(report, Figure().subplots()).lines[1]
    np.testing.assert_allclose(np.array(curve.get_data(), float), [[0.2, 0.8], [0.05, 0.65]])


def test_verdict_errors_behind_top_class_fails_probability_bin():
    p = np.repeat([[0.6, 0.35, 0.05], [0.6, 0.05, 0.35]], 500, axis=0)
    result = audit_array(p, np.repeat([0, 2, 1, 0, 1, 2], [300, 175, 25] * 2))
    assert [failure["kind"] for failure in result["faults"]] == ["band"]


@pytest.mark.parametrize("num_classes", [2, 10])
@pytest.mark.parametrize(
    ("confidence", "num_errors", "is_calibrated"),
    [
        (0.999, 127, False),
        (0.999, 45, False),
        (0.999, 16, True),
        (0.9999, 13, False),
        (0.99, 10, False),
    ],
)
def test_verdict_confident_rows_compares_errors_as_ratio(
    num_classes, confidence, num_errors, is_calibrated
):
    generator = np.random.default_rng(0)
    top = np.r_[np.full(14_000, confidence), generator.uniform(0.5, 0.95, 6000)]
    is_error = np.r_[np.arange(14_000) < num_errors, generator.random(6000) > top[14_000:]]
    predicted = np.arange(20_000) % num_classes
    p = np.where(
        np.eye(num_classes)[predicted], top[:, None], (1 - top[:, None]) / (num_classes - 1)
    )
    y = (predicted + is_error * generator.integers(1, num_classes, 20_000)) % num_classes
    result = audit_array(p.astype("float32"), y)
    assert result["calibrated"] is is_calibrated
    assert is_calibrated or f"{num_errors} are wrong, where" in result["findings"][0]


def test_verdict_confident_errors_of_rare_prediction_are_not_diluted():
    p = np.repeat([0.008, 0.992], [19_500, 500])
    result = audit_array(p, np.r_[np.arange(19_500) < 156, np.arange(500) >= 25])
    assert '500 predictions of "1"' in result["findings"][0]


def test_verdict_significant_gap_within_tolerance_passes():
    logits, y = simulate("2 classes", 300_000)
    result = audit_array(special.softmax(1.04 * logits, axis=1), y)
    assert result["ece"] > result["ece_noise_ceiling"] and result["calibrated"] is True


@pytest.mark.parametrize(
    ("p", "y"),
    [(np.full(40, 0.6), np.arange(40) % 2), (np.full(5000, 0.001), np.arange(5000) < 2)],
)
def test_verdict_too_few_samples_is_undecided(p, y):
    result = audit_array(p, y)
    assert (result["calibrated"], result["verdict"]) == (False, "undecided")
    assert "oo few" in result["findings"][0] and "more held-out data" in result["remedy"]


def test_verdict_pass_states_its_limits():
    logits, y = simulate("10 classes, some rare", 200)
    result = audit_array(logits, y, from_logits=True, groups=np.arange(200) < 30)
    assert result["calibrated"]
    for limit in ("could go undetected", "too few samples", "too small to judge: True."):
        assert limit in result["findings"][0]


def test_verdict_group_errors_that_cancel_overall_fail_and_are_charted():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"sex": generator.choice(["F", "M"], 8000), "zone": np.arange(8000) % 3})
    p, is_female = generator.uniform(0.1, 0.5, 8000), (frame["sex"] == "F").to_numpy()
    y = generator.random(8000) < p * np.where(is_female, 0.6, 1.4)
    assert audit_array(p, y)["calibrated"]
    report = ka.audit(p, y, groups=frame)
    result = report.models["model"]
    failed = [group["name"] for group in result["groups"] if group["verdict"] == "miscalibrated"]
    assert result["verdict"] == "miscalibrated" and failed == ["sex=F", "sex=M"]
    assert 'In the group "sex=' in result["findings"][0] and "groups=" in result["remedy"]
    texts = [text.get_text() for text in ka.plots.by_group(report, Figure().subplots()).texts]
    assert texts[0] == f'"1": {y[is_female].sum()} observed, {p[is_female].sum():,.0f} expected'


def test_audit_unknown_label_counts_accepted_samples_as_errors():
    logits, y = simulate("10 classes", 6000)
    names, is_unknown = np.array(list("abcdefghij")), np.arange(6000) % 25 == 0
    p, labels = special.softmax(logits, axis=1), np.where(is_unknown, "other", names[y])
    result = audit_array(p, labels, class_names=names, unknown_label="other")
    in_scope = audit_array(p[~is_unknown], y[~is_unknown])
    is_error = is_unknown | (p.argmax(axis=1) != y)
    assert result["accuracy"] == pytest.approx(1 - is_error.mean())
    assert result["nll"] == pytest.approx(in_scope["nll"])
    assert result["set_sizes"] == in_scope["set_sizes"]
    assert in_scope["calibrated"] and "unknown_label=" in result["remedy"]
    assert "240 samples are out of scope" in " ".join(result["findings"])
    row = result["thresholds"][-1]
    assert row["coverage"] < in_scope["thresholds"][-1]["coverage"]


def test_verdict_class_weights_on_mammography_fails_until_calibrated():
    before, after = audit_rare_class(get_data_path("mammography.csv.gz")).models.values()
    assert not before["calibrated"] and "base rate" in before["findings"][0]
    assert after["calibrated"]


@given(st.integers(0, 10**6), st.sampled_from([2, 3, 40]))
def test_class_bins_streamed_match_dense_sums(seed, num_classes):
    generator, statistics = np.random.default_rng(seed), CalibrationStatistics()
    p = generator.dirichlet(np.full(num_classes, 0.2), 60)
    y, weights = generator.integers(-1, num_classes, 60), generator.integers(0, 2, 60)
    for rows in (slice(25), slice(25, None)):
        statistics.add(
            PredictionBatch.from_class_scores(p[rows], False, None, y[rows], weights[rows])
        )
    in_bin = np.digitize(p, BIN_EDGES[1:-1])[..., None] == np.arange(len(BIN_EDGES) - 1)
    terms = (np.ones_like(p), y[:, None] == np.arange(num_classes), p, p * (1 - p * (p >= 0.01)))
    expected = [(term[..., None] * in_bin)[weights > 0].sum(axis=0) for term in terms]
    np.testing.assert_allclose(statistics.tables["class_bins"][:4], expected, atol=1e-9)


@given(st.integers(0, 10**6), st.sampled_from([(0.1, 0.1), (0.1, 5), (5, 0.1), (3, 3)]))
def test_p_values_poisson_binomial_counts_are_valid(seed, shape):
    p, observed = np.random.default_rng(seed).beta(*shape, 80), np.arange(81.0)
    counts = EventCounts.from_independent_trials(
        *np.broadcast_arrays(80.0, observed, p.sum(), p @ (1 - p))
    )
    mass, p_values = stats.poisson_binom(p).pmf(observed), counts.compute_p_values(0, 0.05)
    assert all(mass[p_values <= level].sum() <= level for level in (1e-2, 1e-4, 1e-6))
