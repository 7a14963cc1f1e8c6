"""The style that all plots share, and their access to a report."""

from typing import Any, Protocol

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter
from scipy import special

from keras_aradals.utils.text import escape_control_characters
from keras_aradals.utils.types import Array

COLORS = ("#2b6cb0", "#dd6b20", "#2f855a", "#b83280", "#6b46c1", "#4a5568")
INTERVAL_COLOR, NOTE_COLOR, FAILURE_COLOR = "#a9c4e4", "#52606d", "#c53030"
REFERENCE_LINE: dict[str, Any] = {"color": "#9aa5b1", "linestyle": "--", "linewidth": 1}


class ReportLike(Protocol):
    """What the plots read of a `Report`."""

    models: dict[str, dict[str, Any]]


def get_section(report: ReportLike, model: str | None, key: str) -> Any:
    """Return the entry `key` of the named model, which by default is the first."""
    if model is not None and model not in report.models:
        raise ValueError(f"`model` must be one of {list(report.models)}. Received: {model!r}.")
    section = report.models[next(iter(report.models)) if model is None else model]
    if key not in section:
        raise ValueError(f"The report's format has no {key!r}. Audit the model again.")
    return section[key]


def prepare_axes(ax: Axes | None, x_label: str = "", y_label: str = "", percent: str = "") -> Axes:
    """Style `ax`, or new axes. Each axis that `percent` names, "x" or "y", shows percentages."""
    if ax is None:
        _, ax = pyplot.subplots(figsize=(5.2, 4), layout="constrained")
    ax.set(xlabel=x_label, ylabel=y_label)
    ax.spines[["top", "right"]].set_visible(False)
    for axis in percent:
        getattr(ax, f"{axis}axis").set_major_formatter(
            lambda value, _: f"{round(100 * value, 10):g}%"
        )
    return ax


def add_legend(ax: Axes, location: Any = "best") -> None:
    """Label the lines that have a `gid`. Matplotlib would skip a label that begins with "_"."""
    if lines := [line for line in ax.lines if line.get_gid()]:
        labels = [str(line.get_label()) for line in lines]
        ax.legend(lines, labels, frameon=False, fontsize=9, loc=location)


def escape_name(name: str, max_length: int = 24) -> str:
    """Shorten a user's text, and keep Matplotlib from parsing it as mathematics."""
    name = escape_control_characters(name)
    return (name if len(name) <= max_length else name[: max_length - 1] + "…").replace("$", r"\$")


def abbreviate_count(count: float) -> str:
    """Format a count in at most four characters, such as 950, 1.2k, 35k or 4.1M."""
    return EngFormatter(sep="").format_eng(round(count) if count < 1000 else float(f"{count:.2g}"))


def compute_error_bars(rows: list[dict[str, Any]], key: str) -> Array:
    """Return how far a 95% Clopper-Pearson interval reaches below and above each `row[key]`."""
    rates = np.array([row[key] for row in rows], float)
    trials = np.array([row.get("effective_samples", row["samples"]) for row in rows], float)
    events = rates * trials
    low = np.nan_to_num(special.betaincinv(events, trials - events + 1, 0.025), nan=0)
    high = np.nan_to_num(special.betaincinv(events + 1, trials - events, 0.975), nan=1)
    return np.maximum([rates - low, high - rates], 0)
