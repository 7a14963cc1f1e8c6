"""The tables of a study's results, in Markdown."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from benchmarks.common import format_markdown_table
from benchmarks.reproduce.methods import ABLATIONS, METHODS
from benchmarks.reproduce.scores import Scores

HEADLINE_METHODS = (
    *("plain", "temperature", "label_smoothing", "mixup", "published"),
    *("aradals", "one_bin", "calibrate", "distort"),
)
_COLUMNS = {"accuracy": "Accuracy", "ece": "ECE", "nll": "NLL"}
_CORRUPTED_COLUMNS = {f"corrupted_{key}": f"{title}, corrupted" for key, title in _COLUMNS.items()}
_FAMILIES = {"noise": "Noise", "blur": "Blur", "": "The others"}


@dataclasses.dataclass(frozen=True)
class StudyResults:
    """The part of a results file that belongs to one data set."""

    name: str
    stored: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return self.stored[f"{self.name}/settings"]

    def get_scores(self, method: str) -> Scores | None:
        """Return the scores with the most seeds, or None."""
        keys = (f"{self.name}/{method}/scores/{n}" for n in range(self.settings["seeds"], 0, -1))
        return next((self.stored[key] for key in keys if key in self.stored), None)

    def filter_scored(self, methods: Iterable[str]) -> list[str]:
        return [method for method in methods if self.get_scores(method)]

    def get_runs(self, method: str, variant: str | None = None) -> list[Scores]:
        """Return each seed's scores, by default with a temperature if the method gets one."""
        scores = self.get_scores(method)
        runs = [run[variant or _get_variant(method)] for run in scores["runs"]] if scores else []
        return [run | {"min_recall": min(run["recall"])} for run in runs]

    def get_ensemble(self, method: str, variant: str | None = None) -> Scores | None:
        ensemble = (self.get_scores(method) or {}).get("ensemble")
        return ensemble and ensemble[variant or _get_variant(method)]

    def format_title(self, method: str, variant: str | None = None) -> str:
        setting = self.get_scores(method)["setting"]
        suffix = f" ({setting:g})" if isinstance(setting, float) else ""
        return _format_title(method, variant, suffix)


def _get_variant(method: str) -> str:
    return "scaled" if METHODS[method].uses_temperature else "raw"


def _format_title(method: str, variant: str | None = None, suffix: str = "") -> str:
    is_scaled = (variant or _get_variant(method)) == "scaled"
    return METHODS[method].title + suffix + " + temperature" * is_scaled


def _format_cell(runs: Sequence[Scores], key: str, with_spread: bool = True) -> str:
    """Format the mean over the seeds and their standard deviation, in percent except for NLL."""
    if not runs or key not in runs[0]:
        return ""
    scale, digits = (1, 3) if "nll" in key else (100, 1)
    values = np.array([np.mean(run[key]) * scale for run in runs])
    spread = f" ± {values.std(ddof=1):.{digits}f}" if with_spread and len(runs) > 1 else ""
    return f"{values.mean():.{digits}f}{spread}"


def _format_headline(study: StudyResults) -> str:
    columns = _COLUMNS | _CORRUPTED_COLUMNS
    rows = [
        [study.format_title(m), *(_format_cell(study.get_runs(m), key, False) for key in columns)]
        for m in study.filter_scored(HEADLINE_METHODS)
    ]
    return format_markdown_table(["Method", *columns.values()], rows)


def _format_methods(study: StudyResults) -> str:
    columns, runs = _COLUMNS | {"aurc": "AURC"} | _CORRUPTED_COLUMNS, {}
    methods = study.filter_scored(name for name in METHODS if name not in ABLATIONS)
    for method in methods:
        # The paper compares with label smoothing and mixup without a temperature.
        variants = ["raw"] * (method in ("label_smoothing", "mixup")) + [_get_variant(method)]
        runs |= {study.format_title(method, v): study.get_runs(method, v) for v in variants}
    for method in methods:
        if METHODS[method].has_ensemble_row and (ensemble := study.get_ensemble(method, "raw")):
            runs[f"Ensemble: {METHODS[method].title}"] = [ensemble]
    rows = [
        [title, len(r), *(_format_cell(r, key) for key in columns)] for title, r in runs.items()
    ]
    return format_markdown_table(["Method", "Seeds", *columns.values()], rows)


def _format_families(study: StudyResults) -> str:
    rows = []
    methods = ("temperature", "calibrate", "distort", "distort_without", "augmix")
    for method in study.filter_scored(methods):
        errors: dict[str, list[Scores]] = {family: [] for family in _FAMILIES}
        for run in study.get_runs(method):
            for name, ece in run.get("type_ece", {}).items():
                errors[next(family for family in _FAMILIES if family in name)].append({"ece": ece})
        cells = [_format_cell(values, "ece", False) for values in errors.values()]
        rows.append([study.format_title(method), *cells])
    return format_markdown_table(["Method", *_FAMILIES.values()], rows)


def _format_variance(study: StudyResults) -> str:
    rows = []
    for method in study.filter_scored(name for name in METHODS if name not in ABLATIONS):
        if values := (study.get_ensemble(method) or {}).get("corrupted_variance"):
            cells = [f"{100 * value:.1f}" for value in (*values, np.mean(values))]
            rows.append([study.format_title(method), *cells])
    severities = [f"Severity {severity}" for severity in study.settings["severities"]]
    return format_markdown_table(["Method", *severities, "Mean"], rows)


def _format_bins(studies: Sequence[StudyResults]) -> str:
    """Compare ten bins with one. Each cell has ten bins first."""
    rows = []
    for study in studies:
        if len(methods := study.filter_scored(("aradals", "one_bin"))) == 2:
            cells = [
                ", ".join(_format_cell(study.get_runs(m), key) for m in methods)
                for key in ("nll", "fragile_ece")
            ]
            ensembles = [[study.get_ensemble(m) or {}] for m in methods]
            variances = ", ".join(_format_cell(e, "fragile_variance") for e in ensembles)
            rows.append([study.name, *cells, variances])
    header = ["Data", "NLL", "ECE, least robust fifth", "Variance, least robust fifth"]
    return format_markdown_table(header, rows)


def _format_by_study(
    studies: Sequence[StudyResults], methods: Iterable[str], key: str, with_ratio: bool = False
) -> str:
    """Format one metric with a column for each study, and its mean ratio to a temperature's."""
    rows = []
    for method in methods:
        runs = [study.get_runs(method) for study in studies]
        if not any(runs):
            continue
        rows.append([_format_title(method), *(_format_cell(r, key) for r in runs)])
        if with_ratio:
            references = [study.get_runs("temperature") for study in studies]
            ratios = [
                np.mean([run[key] for run in r]) / np.mean([run[key] for run in reference])
                for r, reference in zip(runs, references, strict=True)
                if r and reference
            ]
            rows[-1].append(f"{np.mean(ratios):.3f}" if len(ratios) == len(studies) else "")
    header = ["Method", *(study.name for study in studies), *["Mean ratio"] * with_ratio]
    return format_markdown_table(header, rows)


def _format_metrics(studies: Sequence[StudyResults]) -> str:
    """Compare a temperature with the default. Each cell has the temperature first."""
    columns = {"accuracy": "Accuracy", "min_recall": "Lowest recall", "ece": "ECE", "aurc": "AURC"}
    rows = []
    for study in studies:
        pair = study.get_runs("temperature"), study.get_runs("aradals")
        cells = [", ".join(_format_cell(runs, key) for runs in pair) for key in columns]
        rows.append([study.name, *cells])
    return format_markdown_table(["Data", *columns.values()], rows)


def format_sections(preset: str, studies: Sequence[StudyResults]) -> dict[str, str]:
    """Return the Markdown of each named section of a page."""
    ablations = ("temperature", "aradals", "one_bin", *ABLATIONS)
    if preset == "mixup":
        return {
            "mixup_ablation": _format_by_study(studies, ablations, "nll"),
            "mixup_ablation_recall": _format_by_study(studies, ablations, "min_recall"),
        }
    if preset == "tables":
        methods = [name for name in METHODS if name not in (*ABLATIONS, "plain", "one_bin")]
        unweighted = [study for study in studies if not study.settings["balances_classes"]]
        return {
            "table_nll": _format_by_study(unweighted, methods, "nll", with_ratio=True),
            "table_metrics": _format_metrics(unweighted),
            "table_bins": _format_bins(unweighted),
            "table_ablation": _format_by_study(studies, ablations, "nll"),
            "table_ablation_recall": _format_by_study(
                studies, ("aradals", "no_class_factor"), "min_recall"
            ),
        }

    def format_each(format_study: Callable[[StudyResults], str]) -> str:
        titles = [f"**{study.name}**\n\n" * (len(studies) > 1) for study in studies]
        return "\n\n".join(t + format_study(s) for t, s in zip(titles, studies, strict=True))

    return {
        "headline": format_each(_format_headline),
        "methods": format_each(_format_methods),
        "families": format_each(_format_families),
        "variance": format_each(_format_variance),
        "bins": _format_bins(studies),
    }
