"""The data that `monitor` tests: unlabelled inputs, or a server's log."""

import json
import re
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from keras_aradals.cli.commands import Flags
from keras_aradals.cli.input_shapes import reshape_inputs, to_image_shape
from keras_aradals.cli.matching import infer_data_range
from keras_aradals.cli.pixel_ranges import format_range, rescale_pixels
from keras_aradals.cli.saved_model import SavedModel
from keras_aradals.data.images import RAW_RANGE
from keras_aradals.datasets import Split
from keras_aradals.datasets.directories import load_unlabelled_directory
from keras_aradals.datasets.images import ImageOptions
from keras_aradals.datasets.npz import load_unlabelled_npz
from keras_aradals.monitoring.monitor import Monitor
from keras_aradals.utils.npz import read_npz
from keras_aradals.utils.text import print_message

_WHITESPACE = re.compile(r"\s*")


def load_new_inputs(saved: SavedModel, monitor: Monitor, flags: Flags) -> Split:
    """Load `--data`, preprocessed as the monitor's reference data was."""
    path, shape = Path(flags.data).expanduser(), monitor.input_shape
    if not path.is_dir():
        split = load_unlabelled_npz(path)
    elif len(shape) in (2, 3):
        options = ImageOptions(to_image_shape(shape), saved.resize_mode, saved.max_pixel_value)
        split = load_unlabelled_directory(path, options, flags.verbose)
    else:
        raise ValueError(
            f"A directory needs a monitor of images. Received: one for inputs of shape {shape}. "
            "Pass an .npz file."
        )
    x, source = split.read_inputs(split.rows[:1]), infer_data_range(split)
    target = saved.parse_range(source)
    # Floats stay unchanged, because a change in their scale is drift.
    if target is None and x.dtype.kind in "iu" and source:
        target = monitor.pixel_range or saved.pixel_range
        if target is None and x.ndim > 2:
            raise ValueError(
                "The monitor does not record the model's pixel range. "
                "Pass it, as in --pixel_range=0,1."
            )
    pixels = f"with pixels in {format_range(target)} for the model" if target else "unchanged"
    print_message(flags.verbose, f"New inputs: {len(split):,} of shape {x.shape[1:]}, {pixels}")
    split, source = reshape_inputs(saved.model, split), source or RAW_RANGE
    return split.map_inputs(partial(rescale_pixels, source=source, target=target or source))


def read_log(source: str) -> Iterator[Any]:
    """Yield the arrays of an `.npz` file, or consecutive JSON values that are not errors."""
    path = Path(source).expanduser()
    if path.suffix.lower() == ".npz":
        yield read_npz(path)
        return
    decoder, error_count = json.JSONDecoder(), 0
    try:
        text, end = path.read_text(encoding="utf-8-sig"), 0
        while (space := _WHITESPACE.match(text, end)) and space.end() < len(text):
            value, end = decoder.raw_decode(text, space.end())
            if isinstance(value, dict) and list(value) == ["error"]:
                error_count += 1
            else:
                yield value
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(
            f"{path} must hold the server's JSON responses, one after another. Received: {error}."
        ) from error
    if error_count:
        warnings.warn(f"Skipped {error_count:,} responses that are errors.", stacklevel=1)
