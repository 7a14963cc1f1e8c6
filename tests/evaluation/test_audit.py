"""The audit of multiclass models, its report and its plots."""

import base64
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import build_linear_model, compute_ece
from matplotlib.figure import Figure
from scipy import special

import keras_aradals as ka
from keras_aradals.evaluation import audit as audit_module

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(2000, 8, 8)).astype("float32")
WEIGHTS = np.linalg.qr(GENERATOR.normal(size=(64, 3)))[0] * 2
LOGITS = X.reshape(-1, 64) @ WEIGHTS
Y = (LOGITS + GENERATOR.gumbel(size=LOGITS.shape)).argmax(axis=1)
NAMES = ["<script>alert(1)</script>", r"$\frac{$ 5 $", "猫\x1b[31m"]


def build_model(scale):
    return build_linear_model(WEIGHTS * scale, shape=(8, 8))


def extract_svg_text(page):
    charts = re.findall(r'svg\+xml;base64,([^"]*)', page)
    return "".join(base64.b64decode(chart).decode() for chart in charts)


@pytest.fixture(scope="module")
def report():
    shifted = ka.shift.ShiftedData(
        "dimming", ["contrast"], [1, 3], lambda _, level: [(X[:200] / level, Y[:200])]
    )
    batches = ((X[start : start + 500], Y[start : start + 500]) for start in range(0, 2000, 500))
    models = {"_sharp": [build_model(3), build_model(2)], "<i>exact</i>": build_model(1)}
    groups = np.array(["<u>{0}</u>", "$a_$"])[np.arange(2000) % 2]
    return ka.audit(models, batches, class_names=NAMES, groups=groups, shift=shifted, verbose=0)


def test_audit_linear_model_matches_numpy(report):
    result, probabilities = report.models["_sharp"], special.softmax(3 * LOGITS, axis=1)
    correct = LOGITS.argmax(axis=1) == Y
    assert result["accuracy"] == correct.mean()
    assert result["ece"] == pytest.approx(compute_ece(probabilities, Y), abs=1e-5)
    assert result["nll"] == pytest.approx(-np.log(probabilities[range(2000), Y]).mean(), rel=1e-5)
    assert result["ece_interval"][0] < result["ece"] < result["ece_interval"][1]
    runs = [probabilities, special.softmax(2 * LOGITS, axis=1)]
    assert result["variance"] == pytest.approx(ka.prediction_variance(runs), rel=1e-4)
    assert result["groups"][0]["ece"] == pytest.approx(
        compute_ece(probabilities[1::2], Y[1::2]), abs=1e-5
    )
    # The classes' weights are orthogonal and equally long, so robustness is the logit margin.
    order = np.argsort(np.diff(np.sort(LOGITS, axis=1)[:, -2:]).ravel())
    for level, rows in zip(result["robustness_levels"], np.split(order, 10), strict=True):
        assert level["accuracy"] == pytest.approx(correct[rows].mean(), abs=0.011)
        assert level["ece"] == pytest.approx(compute_ece(probabilities[rows], Y[rows]), abs=0.011)
    assert [sample["index"] for sample in result["least_robust"]] == order[:12].tolist()
    expected_risk = 1 - correct[np.argsort(-probabilities.max(axis=1))[:1000]].mean()
    assert result["risk_coverage"]["risk"][99] == pytest.approx(expected_risk, abs=1e-3)


@pytest.mark.once
def test_findings_two_models_differ_and_quote_the_chart(report):
    sharp, exact = (" ".join(model["findings"]) for model in report.models.values())
    assert "is over-confident" in sharp and "Less robust inputs are worse calibrated" in sharp
    assert "No miscalibration shows" in exact and "not clearly worse" in exact
    ece, floor = (
        line.get_ydata() for line in ka.plots.by_robustness(report, Figure().subplots()).lines[:2]
    )
    index = np.argmax(ece - floor)
    assert f"level {index + 1} of 10, with {ece[index]:.1%}" in sharp


@pytest.mark.once
def test_report_json_round_trip_is_lossless(report, tmp_path):
    report.to_json(tmp_path / "report.json")
    loaded = ka.Report(json.loads((tmp_path / "report.json").read_text()))
    assert loaded.to_dict() == report.to_dict() and str(loaded) == str(report)
    with pytest.raises(ValueError, match="version 4"):
        ka.Report(report.to_dict() | {"format_version": 4})


@pytest.mark.once
def test_page_markup_in_names_stays_text(report, tmp_path):
    report.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search("<script|<i>|<u>", page) and "&lt;script&gt;" in page
    assert "\x1b" not in str(report)
    assert all(url.startswith("data:image/") for url in re.findall(r'(?:src|href)="([^"]*)', page))
    svg = extract_svg_text(page)
    assert NAMES[1] in svg and "_sharp, AURC" in svg and "<script" not in svg


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("name", sorted(set(ka.plots.__all__) - {"distortions", "soft_labels"}))
def test_plot_given_axes_draws_on_them(report, name):
    ax = Figure().subplots()
    assert getattr(ka.plots, name)(report, ax) is ax and ax.has_data()
    ax.figure.savefig(io.BytesIO(), dpi=30)


@pytest.mark.once
def test_reliability_diagram_empty_bins_have_no_bars():
    metric = ka.metrics.ExpectedCalibrationError()
    metric.update_state([0, 0, 1], [[0.9, 0.1], [0.55, 0.45], [0.55, 0.45]])
    bars = ka.plots.reliability_diagram(metric, Figure().subplots()).patches
    assert [bar.get_height() for bar in bars] == pytest.approx([0.5, 1])


@pytest.mark.once
def test_distortions_list_is_drawn_and_dataset_raises():
    excluded = ["tone", "warp", "filter", "blur", "noise", "stripes", "patches"]
    ax = ka.plots.distortions(list(X[:3]), Figure().subplots(), excluded)
    assert ax.images[0].get_array().shape == (3 * 8, 2 * 8)
    with pytest.raises(ValueError, match="a batch of at least two images"):
        ka.plots.distortions(iter([X[:3]]))


@pytest.mark.once
def test_soft_labels_plot_has_one_line_per_bin():
    callback = ka.ARAdaLS(2)
    callback.history["soft_labels"] += [[1, 1], [0.8, 0.9]]
    lines = ka.plots.soft_labels(callback, Figure().subplots()).lines
    assert [list(line.get_ydata()) for line in lines] == [[1, 0.8], [1, 0.9]]


@pytest.mark.core
def test_audit_tiny_sigmoid_model_skips_ignored_sample():
    model, x = build_linear_model([[1]], activation="sigmoid"), [[0.1], [0.0], [2.0], [-1.0]]
    report = ka.audit(model, x, [9, 0, 1, 1], ignore_class=9, verbose=0)
    result = report.models["model"]
    assert result["accuracy"] == pytest.approx(2 / 3) and "rough" in str(report)
    assert result["brier"] == pytest.approx(np.mean((special.expit([0, 2, -1]) - [0, 1, 1]) ** 2))
    assert [sample["index"] for sample in result["least_robust"]] == [1, 3, 2]


@pytest.mark.once
def test_audit_predictions_and_model_without_attack_agree(report, monkeypatch):
    monkeypatch.setattr(audit_module, "AttackQueue", None)
    for module in (audit_module, ka.metrics.summary):
        monkeypatch.setattr(module, "BLOCK_SCORES", 900)
    frame = pd.DataFrame(special.softmax(3 * LOGITS, axis=1), columns=NAMES)
    labels, expected = np.array(NAMES)[Y], report.models["_sharp"]
    without_attack = ka.audit(build_model(3), X, labels, NAMES, attack=False, verbose=0)
    for other in (ka.audit(frame, labels), without_attack):
        for key in ("accuracy", "ece", "nll", "brier", "aurc", "ace"):
            assert other.models["model"][key] == pytest.approx(expected[key], abs=1e-4), key
        assert other.models["model"]["findings"][0] == expected["findings"][0]
        assert "robust" not in str(other)
    page = without_attack._repr_html_()
    assert "robust" not in page and "<html" not in page and "sequential" not in page
    with pytest.raises(ValueError, match="no attack"):
        ka.plots.by_robustness(without_attack)
    with pytest.raises(ValueError, match="need a model"):
        ka.audit(frame, Y, attack=ka.attacks.FastCarliniWagnerL2())


@pytest.mark.once
@pytest.mark.parametrize(
    "p",
    [np.eye(8)[np.arange(160) % 7], np.full((160, 8), 0.12), np.full((160, 8), 1 / 8, "float16")],
)
def test_audit_hard_or_rounded_probabilities_gives_finite_report(p):
    report = ka.audit(p, np.zeros(160, int))
    assert report.models["model"]["verdict"] == "miscalibrated"
    assert "nan" not in str(report) and json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.once
def test_audit_runs_of_predictions_give_variance():
    runs = [special.softmax(scale * LOGITS, axis=1) for scale in (3, 2)]
    results = ka.audit({"runs": runs, "single": runs[1]}, Y).models
    assert results["runs"]["variance"] == pytest.approx(ka.prediction_variance(runs))
    assert "variance" not in results["single"]


@pytest.mark.once
def test_selective_prediction_section_matches_decision_functions():
    p = special.softmax(3 * LOGITS, axis=1)
    y = (3 * LOGITS + np.random.default_rng(0).gumbel(size=p.shape)).argmax(axis=1)
    result = ka.audit(p, y).models["model"]
    for row in result["thresholds"]:
        threshold = ka.choose_threshold(p, y, max_error=row["max_error"])
        assert row["coverage"] == pytest.approx(threshold.coverage, abs=1e-3)
        assert row["threshold"] == pytest.approx(threshold.value, abs=1e-3)
    for row in result["set_sizes"]:
        sets = ka.prediction_sets(p, y, coverage=row["coverage"])
        assert row["mean_size"] == pytest.approx(sets.mean_size, rel=2e-3)


@pytest.mark.once
def test_page_150_calibrated_classes_leads_with_all_classes_and_separates_ticks():
    generator = np.random.default_rng(0)
    logits = 4 * generator.normal(size=(4500, 150))
    y = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)
    names = [f"a_long_name_of_the_intent_{index}" for index in range(150)]
    report = ka.audit(logits, y, class_names=names, from_logits=True)
    page = report._repr_html_()
    assert report.models["model"]["calibrated"] and "<h1>Calibration audit</h1>" in page
    assert "Probabilities of all 150 classes" in page and "150 classes: " not in page
    assert "The worst of 150 classes. None fails a test." in page
    for plot in (ka.plots.base_rates, ka.plots.worst_classes, ka.plots.reliability_diagram):
        ax = plot(report, Figure(figsize=(4.6, 3.5), layout="constrained").subplots())
        ax.figure.draw_without_rendering()
        for texts in (ax.get_xticklabels(), ax.get_yticklabels(), ax.texts):
            boxes = [text.get_window_extent() for text in texts]
            assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.once
def test_page_rare_positives_states_low_recall_beside_verdict():
    generator = np.random.default_rng(0)
    p = special.expit(generator.normal(-4, 1.7, 8000))
    y = generator.random(8000) < p
    report = ka.audit(p, y, class_names=["healthy", "ill"])
    sentence, page = f"finds only {(p[y] > 0.5).mean():.0%} of the {y.sum()} ", report._repr_html_()
    assert report.models["model"]["calibrated"] and sentence in str(report)
    assert page.index(sentence) < page.index("<table") and page.count(sentence) == 1


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_names": ["a"]}, "3 classes"),
        ({"class_names": "abc"}, "must be a list"),
        ({"groups": [0, 1]}, "each of the 5 samples"),
        ({"x": [(X[:5], Y[:5])], "y": None, "groups": [0] * 6}, "each of the 5 samples"),
        ({"x": [(X[:5], Y[:5], np.full(5, 0.5))], "y": None}, "weights 0 and 1"),
        ({"y": np.full(5, 7), "ignore_class": 7}, "At least one prediction"),
    ],
)
def test_audit_invalid_arguments_raise(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ka.audit(build_model(1), **{"x": X[:5], "y": Y[:5], "attack": False} | arguments)
