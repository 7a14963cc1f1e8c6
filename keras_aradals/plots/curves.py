"""Plots with one line for each model of a report."""

from typing import Any, Literal

from matplotlib.axes import Axes

from keras_aradals.plots.common import COLORS, ReportLike, add_legend, escape_name, prepare_axes

# Each measure's axis label, and the label of each of its lines.
_MEASURES = {
    "accuracy": ("Accuracy and confidence", {"accuracy": "accuracy", "confidence": "confidence"}),
    "ece": ("ECE", {"ece": "ECE", "ece_noise_floor": "noise floor"}),
    "variance": ("Variance over runs", {"variance": ""}),
}
_LINE_STYLES: tuple[dict[str, Any], ...] = ({"marker": "o"}, {"linestyle": "--", "linewidth": 1.2})


def _draw_line(
    ax: Axes, report: ReportLike, model: str, label: str, x: Any, y: Any, **style: Any
) -> None:
    label = ", ".join(filter(None, [escape_name(model) if len(report.models) > 1 else "", label]))
    color = COLORS[list(report.models).index(model) % len(COLORS)]
    gid = f"line{len(ax.lines)}" if label else None
    ax.plot(x, y, color=color, label=label, gid=gid, markersize=4, **style)


def by_robustness(
    report: ReportLike,
    ax: Axes | None = None,
    measure: Literal["accuracy", "ece", "variance"] = "ece",
) -> Axes:
    """Plot a measure at each adversarial robustness level.

    Args:
        report: From `audit`.
        ax: The axes to draw on.
        measure: "accuracy" with confidence, "ece" with its noise floor, or "variance" over runs.
    """
    models = {name: model for name, model in report.models.items() if measure in model}
    if measure not in _MEASURES or not models:
        raise ValueError(
            '`measure` must be "accuracy", "ece" or, for an audit of several runs, "variance". '
            f"Received: measure={measure!r}."
        )
    if not any(model["robustness_levels"] for model in models.values()):
        raise ValueError(
            "The report has no attack. Audit a multiclass model, without `attack=False`."
        )
    y_label, labels = _MEASURES[measure]
    percent = "" if measure == "variance" else "y"
    ax = prepare_axes(ax, "Robustness level (1 is the easiest to flip)", y_label, percent)
    for name, model in models.items():
        levels = model["robustness_levels"]
        numbers = range(1, len(levels) + 1)
        for (key, label), style in zip(labels.items(), _LINE_STYLES, strict=False):
            _draw_line(ax, report, name, label, numbers, [level[key] for level in levels], **style)
        ax.set_xticks(numbers)
    if measure != "accuracy":
        ax.set_ylim(bottom=0)
    add_legend(ax)
    return ax


def risk_coverage(report: ReportLike, ax: Axes | None = None) -> Axes:
    """Plot the error rate among the most confident predictions against their fraction of all."""
    ax = prepare_axes(ax, "Coverage (most confident first)", "Error rate", "xy")
    for name, model in report.models.items():
        curve = model["risk_coverage"]
        _draw_line(ax, report, name, f"AURC {model['aurc']:.2%}", curve["coverage"], curve["risk"])
    ax.set(xlim=(0, 1), ylim=(0, None))
    add_legend(ax, "upper left")
    return ax


def by_severity(report: ReportLike, ax: Axes | None = None) -> Axes:
    """Plot the ECE on clean data and at each severity, for an audit with `shift=`."""
    if any("shift" not in model for model in report.models.values()):
        raise ValueError("The report has no shifted data. Call `audit(..., shift=...)`.")
    ax = prepare_axes(ax, "Shift severity", "ECE", "y")
    for name, model in report.models.items():
        rows = sorted(model["shift"]["by_severity"], key=lambda row: row["severity"])
        severities = [0, *(row["severity"] for row in rows)]
        values = [model["ece"], *(row["ece"] for row in rows)]
        _draw_line(ax, report, name, "", severities, values, marker="o")
        ax.set_xticks(severities, ["clean", *map(str, severities[1:])])
    ax.set_ylim(bottom=0)
    add_legend(ax)
    return ax
