"""Plots of observed rates against predicted probabilities."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from keras_aradals.math.reliability import Reliability
from keras_aradals.metrics import ExpectedCalibrationError
from keras_aradals.plots.common import (
    COLORS,
    INTERVAL_COLOR,
    NOTE_COLOR,
    REFERENCE_LINE,
    ReportLike,
    abbreviate_count,
    compute_error_bars,
    escape_name,
    get_section,
    prepare_axes,
)

_SMALL_BIN_COUNT = 20


def reliability_diagram(
    source: ReportLike | ExpectedCalibrationError, ax: Axes | None = None, model: str | None = None
) -> Axes:
    """Plot accuracy against confidence, with each bin's count. Bins of under 20 are faint.

    Args:
        source: A report, or an `ExpectedCalibrationError` that has been updated with the data.
        ax: The axes to draw on.
        model: The name of one of the report's models. The default is the first.
    """
    if isinstance(source, ExpectedCalibrationError):
        return _draw_bars(source.reliability(), ax)
    return _draw_bars(Reliability.from_lists(get_section(source, model, "reliability")), ax)


def plot_region_reliability(report: ReportLike, ax: Axes, model: str, index: int) -> Axes:
    """Plot the reliability diagram of one region of a segmentation model's masks."""
    region = get_section(report, model, "regions")[index]
    return _draw_bars(Reliability.from_lists(region["reliability"]), ax)


def _draw_bars(bins: Reliability, ax: Axes | None) -> Axes:
    ax = prepare_axes(ax, "Confidence", "Accuracy", "xy")
    filled, width = np.flatnonzero(bins.counts), 1 / len(bins.counts)
    counts, confidence, accuracy = (values[filled] for values in bins)
    centers = (filled + 0.5) * width
    opacities = np.where(counts < _SMALL_BIN_COUNT, 0.3, 1.0)
    bar_colors, gap_colors = ([(color, alpha) for alpha in opacities] for color in COLORS[:2])
    ax.bar(centers, accuracy, width * 0.92, color=bar_colors)
    ax.vlines(centers, accuracy, confidence, color=gap_colors, linewidth=3)
    ax.plot([0, 1], [0, 1], **REFERENCE_LINE)
    for center, top, count in zip(centers, np.maximum(accuracy, confidence), counts, strict=True):
        text = abbreviate_count(count)
        ax.text(center, top + 0.03, text, ha="center", fontsize=6.5, color=NOTE_COLOR)
    ax.legend(
        [Patch(color=COLORS[0]), Line2D([], [], color=COLORS[1], linewidth=3)],
        ["Accuracy", "Gap to confidence"],
        title=f"ECE {bins.compute_ece():.1%}" if len(filled) else None,
        edgecolor="none",
        fontsize=9,
        loc="upper left",
        alignment="left",
    )
    ax.set(xlim=(0, 1), ylim=(0, 1.07))
    return ax


def class_curve(report: ReportLike, ax: Axes | None = None, model: str | None = None) -> Axes:
    """Plot how often a class occurs against its predicted probability, with 95% intervals.

    Of two classes it is class 1. Among more classes or labels, it is the worst calibrated one.
    """
    curve = get_section(report, model, "class_curve")
    ax = prepare_axes(
        ax, f'Predicted probability of "{escape_name(curve["name"])}"', "Observed rate", "xy"
    )
    claimed, observed, counts = _draw_curve(ax, curve["bands"])
    means = (np.average(values, weights=counts) for values in (claimed, observed))
    summary = "Mean predicted: {:.1%}\nObserved: {:.1%}".format(*means)
    ax.text(0.03, 0.98, summary, transform=ax.transAxes, va="top", fontsize=9)
    return ax


def plot_pooled_curve(report: ReportLike, ax: Axes, model: str) -> Axes:
    """Plot `class_curve` for the probabilities of all classes together."""
    ax = prepare_axes(ax, "Predicted probability of a class", "Observed rate", "xy")
    _draw_curve(ax, get_section(report, model, "pooled_curve")["bands"])
    return ax


def _draw_curve(ax: Axes, bins: list[dict[str, Any]]) -> list[list[float]]:
    columns = [[row[key] for row in bins] for key in ("claimed", "observed", "samples")]
    ax.plot([0, 1], [0, 1], **REFERENCE_LINE)
    style: dict[str, Any] = {"color": COLORS[0], "ecolor": INTERVAL_COLOR, "markersize": 5}
    ax.errorbar(columns[0], columns[1], compute_error_bars(bins, "observed"), fmt="o-", **style)
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return columns
