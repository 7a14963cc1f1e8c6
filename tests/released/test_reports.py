"""Reports that a release saved open whole."""

import json
from pathlib import Path

import pytest

import keras_aradals as ka

pytestmark = pytest.mark.once


def load_report(directory):
    return json.loads((Path(__file__).parent / directory / "report.json").read_text("utf-8"))


@pytest.mark.parametrize("directory", ["5089986", "5089986/run", "c5f1879", "c5f1879/run"])
def test_report_released_format_keeps_every_metric(directory):
    stored = load_report(directory)
    report = ka.Report(stored)
    upgraded = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert upgraded["format_version"] == 3 and ka.Report(upgraded).to_dict() == upgraded
    for model in stored["models"]:
        for key in model.keys() - {"findings", "remedy"}:
            assert report.models[model["name"]][key] == model[key], key
        assert f"{model['ece']:.2%}" in str(report)
    assert directory.endswith("run") or f"{model['ece']:.2%}" in report._repr_html_()


def test_report_version_1_can_reject_but_not_pass():
    stored = load_report("5089986")
    calibrated, overconfident = stored["models"]
    calibrated["samples"] = 10_000
    overconfident |= {"samples": 1000, "accuracy": 0.6, "confidence": 0.9, "ece": 0.3}
    bins = {"counts": [0, 1000], "confidence": [None, 0.9], "accuracy": [None, 0.6]}
    overconfident["reliability"] = bins
    verdicts = [model["verdict"] for model in ka.Report(stored).models.values()]
    assert verdicts == ["undecided", "miscalibrated"]


def test_report_version_2_pass_names_the_missing_test():
    assert (
        "predates the test of errors"
        in ka.Report(load_report("c5f1879")).models["model"]["findings"][0]
    )
