"""Plots of input images."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from matplotlib.axes import Axes
from PIL import Image

from keras_aradals.augmentation.augmenter import Augmenter
from keras_aradals.data.batches import to_numpy
from keras_aradals.models.input_types import InputType, infer_input_type
from keras_aradals.plots.common import ReportLike, escape_name, get_section, prepare_axes

_MAX_IMAGES, _NUM_COLUMNS = 8, 4


def distortions(
    images: Any, ax: Axes | None = None, leave_out: Sequence[str] = (), seed: int = 0
) -> Axes:
    """Show the augmentations of `ARAdaLS(distort=True)`, with one column for each type.

    Args:
        images: Two or more training images, as the model gets them. The first 8 are shown.
        ax: The axes to draw on.
        leave_out: As in `ARAdaLS`.
        seed: Each seed shows other random parameters and strengths.
    """
    x, identity = np.atleast_1d(np.asarray(to_numpy(images)))[:_MAX_IMAGES], keras.layers.Identity()
    if len(x) < 2 or infer_input_type(identity, x) is not InputType.IMAGES:
        raise ValueError(
            "`images` must be a batch of at least two images, of 8 pixels a side or more. "
            f"Received: shape {x.shape}."
        )
    x = x.astype(np.float32)
    augmenter = Augmenter(identity, x, leave_out)
    num_types = len(augmenter.types)
    # Rows take the types in rotation, so each image is repeated once for each type.
    augmented = augmenter(x.repeat(num_types, axis=0), seed, offset=num_types)
    grid = np.concatenate([x[:, None], augmented.reshape(len(x), num_types, *x.shape[1:])], axis=1)
    if x.ndim == 4 and keras.config.image_data_format() == "channels_first":
        grid = np.moveaxis(grid, 2, 4)
    if grid.ndim == 5 and grid.shape[4] != 3:
        grid = grid.mean(axis=4)
    mosaic = np.concatenate([np.concatenate(row, axis=1) for row in grid])
    ax, height = prepare_axes(ax), grid.shape[2] / grid.shape[3]
    extent = (-0.5, num_types + 0.5, 0, len(x) * height)
    ax.imshow((mosaic - x.min()) / (np.ptp(x) or 1), cmap="gray", vmin=0, vmax=1, extent=extent)
    ax.vlines(np.arange(num_types) + 0.5, *extent[2:], color="white", linewidth=2)
    ax.hlines(np.arange(1, len(x)) * height, *extent[:2], color="white", linewidth=2)
    ax.set_xticks(range(num_types + 1), ["original", *augmenter.types], fontsize=8)
    ax.tick_params(length=0, labelleft=False, labelbottom=False, labeltop=True)
    ax.set_frame_on(False)
    return ax


def least_robust(report: ReportLike, ax: Axes | None = None, model: str | None = None) -> Axes:
    """Show the inputs that the smallest change flips, with their prediction and label."""
    samples, ax = get_section(report, model, "least_robust"), prepare_axes(ax)
    for index, sample in enumerate(samples):
        left, top = index % _NUM_COLUMNS * 1.3, index // _NUM_COLUMNS * 1.5
        if sample["png"]:
            image = np.asarray(Image.open(io.BytesIO(base64.b64decode(sample["png"]))))
            ax.imshow(image, cmap="gray", extent=(left, left + 1, top + 1, top))
        else:
            ax.text(left + 0.5, top + 0.6, f"Row {sample['index']}", ha="center")
        caption = f"{escape_name(sample['predicted'])}\nlabel: {escape_name(sample['label'])}"
        ax.text(left + 0.5, top + 1.05, caption, ha="center", va="top", fontsize=7)
    num_rows = max(1, -(-len(samples) // _NUM_COLUMNS))
    ax.set(xlim=(-0.15, _NUM_COLUMNS * 1.3 - 0.15), ylim=(num_rows * 1.5, 0))
    ax.set_axis_off()
    return ax
