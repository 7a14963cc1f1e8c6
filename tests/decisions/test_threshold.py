import re

import numpy as np
import pandas as pd
import pytest
from helpers import get_data_path
from scipy import special

import keras_aradals as ka

pytestmark = pytest.mark.once
COSTS = {"false_negative": 20, "false_positive": 1}


def make_binary(samples, seed=0, rate=0.3):
    """Return calibrated probabilities of class 1, and labels."""
    random = np.random.default_rng(seed)
    y = random.random(samples) < rate
    return special.expit(special.logit(rate) + 3 * random.normal(3 * y - 1.5)), y


def compute_mapie_coverage(scores, labels, risk, level):
    controller = pytest.importorskip("mapie.risk_control").BinaryClassificationController(
        lambda p: np.stack([1 - p, p], axis=1), risk, level, confidence_level=0.95
    )
    value = controller.calibrate(scores, labels.astype(int)).best_predict_param
    return 0 if value is None else np.mean(scores >= value)


@pytest.mark.filterwarnings("ignore:::mapie")
@pytest.mark.parametrize(("samples", "rate"), [(600, 0.3), (20_000, 0.02)])
def test_threshold_same_guarantee_is_as_tight_as_mapie(samples, rate):
    p, y = make_binary(samples, rate=rate)
    expected = compute_mapie_coverage(np.maximum(p, 1 - p), (p > 0.5) == y, "precision", 0.95)
    assert ka.choose_threshold(p, y, max_error=0.05).coverage >= expected > 0
    expected = compute_mapie_coverage(p, y, "precision", 0.8)
    assert ka.choose_threshold(p, y, min_precision=0.8).coverage >= expected > 0
    expected = compute_mapie_coverage(p, y, "recall", 0.9)
    assert ka.choose_threshold(p, y, min_recall=0.9).coverage <= expected


def test_threshold_real_outputs_keeps_the_default_error():
    with np.load(get_data_path("outputs/cifar10_resnet20.npz")) as file:
        p, y = special.softmax(file["logits"], axis=1), file["labels"]
    draws = np.random.default_rng(0).integers(len(y), size=(200, 3000))
    values = np.array([ka.choose_threshold(p[rows], y[rows]).value for rows in draws])
    accepted = p.max(axis=1) >= values[:, None]
    errors = (accepted & (p.argmax(axis=1) != y)).sum(axis=1) / accepted.sum(axis=1)
    assert np.sum(errors > 0.02) <= 10 and accepted.mean() > 0.7


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("decimals", [1, 2, 4])
def test_threshold_tied_rows_in_any_order_describes_its_rows(decimals, dtype):
    p, y = make_binary(2000, decimals)
    p = p.round(decimals).astype(dtype)
    threshold = ka.choose_threshold(p, y, max_error=0.03)
    accepted = np.maximum(p, 1 - p) >= threshold.value
    np.testing.assert_array_equal(threshold.predict(p), accepted)
    assert threshold.coverage == accepted.mean() < 1
    assert threshold.error == ((p > 0.5) != y)[accepted].mean() < 0.03
    assert ka.choose_threshold(p[::-1], y[::-1], max_error=0.03).value == threshold.value


def test_threshold_ties_split_by_rounding_are_deferred_together():
    # The last 40 rows have the second score, but came from a batch of another size.
    p = np.repeat([0.99, 0.8, 0.8 + 4e-6], [400, 500, 40])
    y = np.concatenate([np.ones(400), np.arange(500) < 400, np.ones(40)])
    assert 0.81 < ka.choose_threshold(p, y).value < 0.98


def test_threshold_no_errors_needs_149_samples_for_2_percent():
    assert ka.choose_threshold(np.linspace(0.6, 1, 149), np.ones(149)).coverage == 1
    with pytest.raises(ValueError, match="At least 149"):
        ka.choose_threshold(np.linspace(0.6, 1, 148), np.ones(148))


def test_threshold_too_little_evidence_estimates_the_samples_needed():
    p, y = np.full(400, 0.9), np.arange(400) >= 6
    with pytest.raises(ValueError, match=r"accepts 100\.0%, with 1\.5% of those wrong") as error:
        ka.choose_threshold(p, y)
    repeats = int(re.search(r"About ([\d,]+)", str(error.value))[1].replace(",", "")) // 400 + 1
    assert ka.choose_threshold(np.tile(p, repeats), np.tile(y, repeats)).coverage == 1
    with pytest.raises(ValueError, match="unlikely to help"):
        ka.choose_threshold(p, y, max_error=0.01)


def test_threshold_unprotected_rare_class_is_named_in_the_summary():
    threshold = ka.choose_threshold(np.full(5000, 0.01), np.arange(5000) < 50)
    assert '100% of the samples of class "1"' in repr(threshold)


def test_groups_small_or_failing_group_is_named():
    p, y = make_binary(2000)
    frame = pd.DataFrame({"sex": np.resize(["F", "M"], 2000), "new": np.arange(2000) < 8})
    for options in ({"max_error": 0.05}, {"min_recall": 0.9}, {"per_class": True}):
        with pytest.raises(ValueError, match="in the group 'new=True'"):
            ka.choose_threshold(p, y, groups=frame, **options)
    with pytest.raises(ValueError, match=r"No threshold .* in the group 'sex=F'"):
        ka.choose_threshold(p, y ^ (np.arange(2000) % 8 == 0), max_error=0.05, groups=frame["sex"])
    with pytest.raises(ValueError, match="each of the 2,000 samples"):
        ka.choose_threshold(p, y, groups=frame[1:])
    with pytest.raises(ValueError, match="at most 200 groups"):
        ka.choose_threshold(p, y, groups=p)


def test_per_class_rarely_predicted_class_is_deferred_with_a_warning():
    y = np.repeat([0, 1, 2], [400, 400, 10])
    p = pd.DataFrame(0.7 * np.eye(3)[y] + 0.1, columns=["a", "b", "c"])
    with pytest.warns(UserWarning, match="always deferred: 'c'"):
        threshold = ka.choose_threshold(p, y, per_class=True)
    assert threshold.uncertified == ["c"]
    np.testing.assert_array_equal(threshold.predict(p), y < 2)


def test_unknown_label_confident_out_of_scope_rows_count_as_errors():
    p = pd.DataFrame(np.repeat([[0.9, 0.1], [0.7, 0.3]], 500, axis=0), columns=["a", "b"])
    y = np.where(np.arange(1000) < 900, "a", "oos")
    assert ka.choose_threshold(p[:900], y[:900]).coverage == 1
    assert ka.choose_threshold(p, y, unknown_label="oos").coverage == 0.5
    y[:200:2], p.iloc[:200:2] = "b", [0.1, 0.9]
    options = {"max_error": 0.05, "unknown_label": "oos"}
    rare = ka.choose_threshold(p, y, class_prior={"a": 0.89, "b": 0.1, "oos": 0.01}, **options)
    assert (rare.coverage, rare.error) == pytest.approx((1, 0.01))


def test_class_prior_missing_class_is_named():
    with pytest.raises(ValueError, match="none of the class '0'"):
        ka.choose_threshold(np.full(200, 0.9), np.ones(200), class_prior=0.5)


def compute_cost(decisions, y, costs):
    table = np.array([[0, 20], [1, 0], [costs.get("defer", 0)] * 2])
    return table[decisions, y * 1].mean()


@pytest.mark.parametrize("defer", [{}, {"defer": 0.4}, {"defer": 2}])
def test_costs_calibrated_probabilities_give_the_bayes_decision(defer):
    (p, y), costs = make_binary(3000), COSTS | defer
    threshold = ka.choose_threshold(p, y, costs=costs)
    expected = np.argmin([np.full(3000, defer.get("defer", np.inf)), 20 * p, 1 - p], axis=0) - 1
    np.testing.assert_array_equal(threshold.predict(p), expected)
    assert threshold.cost == pytest.approx(compute_cost(expected, y, costs))
    assert threshold.coverage == pytest.approx(np.mean(expected >= 0))


def test_costs_overconfident_model_and_class_prior_stay_near_the_least_cost():
    (p, y), (new_p, new_y) = make_binary(4000, rate=0.5), make_binary(100_000, 1, rate=0.02)
    least_cost = compute_cost((new_p >= 1 / 21) * 1, new_y, COSTS)
    logits = special.logit(p), special.logit(new_p) - special.logit(0.02)
    for scale, shift in [(1, 0), (3, 4)]:
        fitted, new = (special.expit(scale * values + shift) for values in logits)
        threshold = ka.choose_threshold(fitted, y, costs=COSTS, class_prior=0.02)
        assert compute_cost(threshold.predict(new), new_y, COSTS) < 1.06 * least_cost
        assert threshold.cost == pytest.approx(least_cost, rel=0.15)


@pytest.mark.parametrize(
    ("objective", "outcome", "is_flagged"),
    [("min_recall", "always flagged", True), ("min_precision", "never flagged", False)],
)
def test_multilabel_label_without_positives_is_named_and_spares_the_others(
    objective, outcome, is_flagged
):
    p, y = np.stack([make_binary(1000, seed) for seed in range(3)], axis=-1)
    y[:, 2], y[::7, 0] = 0, -1
    with pytest.warns(UserWarning, match=f"{outcome}: 'c'"):
        threshold = ka.choose_threshold(
            p, y, class_names=list("abc"), ignore_class=-1, **{objective: 0.8}
        )
    flags = threshold.predict(p)
    assert flags.shape == (1000, 3) and (flags[:, 2] == is_flagged).all()
    np.testing.assert_array_equal(flags, p >= threshold.value)
    assert threshold.coverage[0] == flags[y[:, 0] >= 0, 0].mean() == pytest.approx(0.3, abs=0.07)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 2}, "such as 0.05"),
        ({"max_error": float("nan")}, "above 0"),
        ({"confidence_level": "95%"}, "must be a number"),
        ({"max_error": 0.1, "min_recall": 0.9}, "only one"),
        ({"min_precision": 0.9}, "two classes"),
        ({"min_recall": 0.9, "per_class": True}, "`per_class` is not supported"),
        ({"costs": COSTS}, "two classes"),
        ({"costs": COSTS, "groups": [0, 0, 1]}, "`groups` is not supported"),
        ({"costs": COSTS | {"deferr": 1}}, "'deferr'. Did you mean defer"),
        ({"costs": COSTS | {"defer": -1}}, "above zero"),
        ({"costs": {"false_negative": 1}}, "the key 'false_positive'"),
        ({"costs": [20, 1]}, "must be a dict"),
    ],
)
def test_choose_threshold_invalid_argument_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ka.choose_threshold(np.eye(3), [0, 1, 2], **options)
