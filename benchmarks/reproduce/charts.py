"""The charts of a study's results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.reproduce.scores import Scores
from benchmarks.reproduce.tables import StudyResults
from keras_aradals.utils.files import write_atomically

_COLORS = {
    "plain": "#9aa5b1",
    "temperature": "#1f2933",
    "published": "#b83280",
    "aradals": "#dd6b20",
    "calibrate": "#2b6cb0",
    "distort": "#2f855a",
}
_PANELS = {"ece": "ECE, %", "accuracy": "Accuracy, %"}

# Maps a run's scores and a metric's name to the x ticks and the values of its curve.
type CurveReader = Callable[[StudyResults, Scores, str], tuple[Sequence[Any], Sequence[float]]]


def _plot_panels(
    studies: Sequence[StudyResults], path: Path, x_label: str, read_curve: CurveReader
) -> None:
    figure = Figure((9.6, 3.5 * len(studies) + 0.6), layout="constrained")
    grid = figure.subplots(len(studies), len(_PANELS), squeeze=False)
    for row, study in zip(grid, studies, strict=True):
        for axes, (key, y_label) in zip(row, _PANELS.items(), strict=True):
            for method in study.filter_scored(_COLORS):
                curves = [read_curve(study, run, key) for run in study.get_runs(method)]
                values = 100 * np.mean([curve for _, curve in curves], axis=0)
                style = {"color": _COLORS[method], "label": study.format_title(method)}
                axes.plot(curves[0][0], values, "o-", markersize=4, **style)
            axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, None) if key == "ece" else None)
            axes.spines[["top", "right"]].set_visible(False)
    legend = grid[0, 0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)


def plot_by_severity(studies: Sequence[StudyResults], path: Path) -> None:
    def read_curve(study: StudyResults, run: Scores, key: str) -> tuple[list[str], list[float]]:
        values = [run[key], *run.get(f"corrupted_{key}", ())]
        return ["clean", *map(str, study.settings["severities"])][: len(values)], values

    _plot_panels(studies, path, "Severity of the corruption", read_curve)


def plot_by_robustness(studies: Sequence[StudyResults], path: Path) -> None:
    def read_curve(study: StudyResults, run: Scores, key: str) -> tuple[range, list[float]]:
        return range(1, len(run[f"level_{key}"]) + 1), run[f"level_{key}"]

    _plot_panels(studies, path, "Robustness level (1 is the least robust)", read_curve)
