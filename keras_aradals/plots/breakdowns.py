"""Plots with one row for each class or group."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from keras_aradals.plots.common import (
    COLORS,
    FAILURE_COLOR,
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
from keras_aradals.utils.types import Array

_MAX_GROUPS = 30
_RATIO_TICKS = {0.25: "≤ 1/4", 0.5: "1/2", 1: "1", 2: "2", 4: "≥ 4"}
_Z_95 = 1.96


def worst_classes(report: ReportLike, ax: Axes | None = None, model: str | None = None) -> Axes:
    """Plot confidence and accuracy for the worst calibrated of the predicted classes."""
    classes = get_section(report, model, "worst_classes")
    labels = {"accuracy": "Accuracy", "confidence": "Confidence"}
    return _draw_class_rows(ax, classes, compute_error_bars(classes, "accuracy"), labels)


def base_rates(report: ReportLike, ax: Axes | None = None, model: str | None = None) -> Axes:
    """Plot the classes whose mean probability is furthest from their observed rate."""
    classes = get_section(report, model, "base_rates")
    # Both rates come from the same samples, so they differ by less than a binomial's interval.
    above = _Z_95 * np.array([row["standard_error"] for row in classes])
    below = np.minimum(above, [row["observed"] for row in classes])
    labels = {"observed": "Observed", "claimed": "Predicted"}
    return _draw_class_rows(ax, classes, np.array([below, above]), labels)


def _draw_class_rows(
    ax: Axes | None, classes: list[dict[str, Any]], error_bars: Array, labels: dict[str, str]
) -> Axes:
    """Draw each class's observed rate with its interval, and its predicted rate."""
    ax, rows = prepare_axes(ax, percent="x"), range(len(classes))
    observed, predicted = (np.array([row[key] for row in classes]) for key in labels)
    (below, above), (observed_label, predicted_label) = error_bars, labels.values()
    ax.hlines(rows, observed - below, observed + above, color=INTERVAL_COLOR, linewidth=2)
    ax.plot(observed, rows, "o", color=COLORS[0], label=observed_label)
    ax.plot(predicted, rows, "D", color=COLORS[1], markersize=5, label=predicted_label)
    names = [
        f"{escape_name(row['name'], 20)} ({abbreviate_count(row['samples'])})" for row in classes
    ]
    ax.set_yticks(rows, names, fontsize=9)
    ax.set_ylim(max(1, len(classes)) - 0.5, -0.5)
    ax.locator_params(axis="x", nbins=4)
    ax.legend(frameon=False, fontsize=9, ncols=2, loc="lower right", bbox_to_anchor=(1, 1))
    return ax


def by_group(report: ReportLike, ax: Axes | None = None, model: str | None = None) -> Axes:
    """Plot each group's observed count over its expected count, for an audit with `groups=`.

    The count is the one that failed a test, or else class 1 of two classes, or else the errors.
    Of more than 30 groups, the failing and then the largest are shown.
    """
    groups = get_section(report, model, "groups")
    if not groups:
        raise ValueError("The report has no groups. Call `audit(..., groups=...)`.")
    if len(groups) > _MAX_GROUPS:
        groups = sorted(groups, key=lambda g: (not g["faults"], -g["samples"]))[:_MAX_GROUPS]
    ax, limits = prepare_axes(ax, "Observed / expected"), (min(_RATIO_TICKS), max(_RATIO_TICKS))
    ax.axvline(1, **REFERENCE_LINE)
    for row, group in enumerate(groups):
        comparison = group["comparison"]
        observed, expected, error = (
            comparison[key] * comparison["trials"]
            for key in ("observed", "claimed", "standard_error")
        )
        counts = observed + _Z_95 * error * np.array([-1, 0, 1])
        low, ratio, high = np.clip(counts / max(expected, 1e-9), *limits)
        color = FAILURE_COLOR if group["faults"] else COLORS[0]
        ax.plot([low, high], [row, row], color=color, alpha=0.4, linewidth=2)
        ax.plot(ratio, row, "o", color=color)
        ax.text(
            1.02,
            row,
            f"{_format_event(comparison)}: {observed:,.0f} observed, "
            f"{expected:,.{int(expected < 10)}f} expected",
            transform=ax.get_yaxis_transform(),
            va="center",
            fontsize=9,
            color=FAILURE_COLOR if group["faults"] else NOTE_COLOR,
        )
    ax.set_xscale("log")
    ax.set_xticks(list(_RATIO_TICKS), list(_RATIO_TICKS.values()))
    ax.set_xticks([], minor=True)
    ax.set_yticks(range(len(groups)), [escape_name(g["name"], 32) for g in groups], fontsize=9)
    ax.set(xlim=(0.9 * limits[0], 1.1 * limits[1]), ylim=(len(groups) - 0.5, -0.5))
    return ax


def _format_event(comparison: dict[str, Any]) -> str:
    name = "any class" if comparison["name"] is None else f'"{escape_name(comparison["name"], 16)}"'
    name = f"no {name}" if comparison.get("is_absent") else name
    match comparison["kind"]:
        case "base_rate":
            return name
        case "band":
            return "{} at {:.0%} to {:.0%}".format(name, *comparison["band"])
        case "predicted_class":
            return f"correct {name}"
        case "confident_errors":
            subject = "errors" if comparison["name"] is None else f"wrong {name}"
            return f"{subject} at ≥ {100 * comparison['min_confidence']:g}%"
    return "errors"
