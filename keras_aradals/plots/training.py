"""Plots of the callback's history."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from keras_aradals.plots.common import add_legend, prepare_axes


def soft_labels(callback: Any, ax: Axes | None = None) -> Axes:
    """Plot each bin's target for the true class after each epoch."""
    targets = np.array(callback.history["soft_labels"])
    if not len(targets):
        raise ValueError("The callback has no history yet. Pass it to `fit()` first.")
    ax, last = prepare_axes(ax, "Epoch", "Target of the true class"), targets.shape[1] - 1
    labels = {0: "least robust bin", last: "most robust bin"} if last else {}
    for index, color in enumerate(colormaps["viridis"](np.linspace(0, 0.9, last + 1))):
        label = labels.get(index)
        ax.plot(range(1, len(targets) + 1), targets[:, index], color=color, label=label, gid=label)
    ax.locator_params(axis="x", integer=True)
    add_legend(ax)
    return ax
