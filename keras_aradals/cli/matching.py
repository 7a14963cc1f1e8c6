"""Converting data to the input shape, pixel range and class order of a model."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_aradals.cli import class_order, pixel_ranges
from keras_aradals.cli.input_shapes import reshape_inputs
from keras_aradals.cli.pixel_ranges import COMMON_RANGES, format_range, rescale_pixels
from keras_aradals.data.class_names import get_class_names
from keras_aradals.data.images import RAW_RANGE, PixelRange, infer_range_from_images
from keras_aradals.datasets import Split, Splits
from keras_aradals.models.logits import Logits
from keras_aradals.serving.pixel_range import infer_range_from_model
from keras_aradals.utils.text import format_names
from keras_aradals.utils.types import Array

_PROBE_SAMPLES = 512


class MatchedData(NamedTuple):
    """Data as a model takes it. The ranges are None for data that is not pixels."""

    data: Splits
    data_range: PixelRange | None
    model_range: PixelRange | None

    def __str__(self) -> str:
        data, names = self.data, self.data.class_names
        sizes = [
            f"{len(split):,} {name}" + (f" (from {split.source_name})" if split.source_name else "")
            for name, split in data.parts.items()
        ]
        lines = [f"Samples: {', '.join(sizes)}, of shape {data.sample_shape}"]
        if names:
            lines.append(f"Classes ({len(names):,}): {format_names(names, 20)}")
        if self.data_range and self.model_range:
            source = (0, data.max_pixel_value) if data.max_pixel_value else self.data_range
            target = format_range(self.model_range)
            lines.append(f"Pixels: {format_range(source)} in the data, {target} for the model")
        return "\n".join(lines)


def infer_data_range(data: Splits | Split) -> PixelRange | None:
    split = data if isinstance(data, Split) else next(iter(data.parts.values()))
    return infer_range_from_images(split.sample(pixel_ranges.PROBE_BATCH_SIZE).arrays()[0])


def match_data(
    logits_model: Logits,
    data: Splits,
    class_names: list[str] | None = None,
    known_range: PixelRange | None = None,
    given_range: PixelRange | None = None,
    *,
    will_train: bool = False,
    candidates: Sequence[PixelRange] = COMMON_RANGES,
) -> MatchedData:
    """Infer from the model's accuracy whatever is not known, and refuse what stays ambiguous.

    Args:
        logits_model: The classifier's `Logits`.
        data: The data, as it was loaded.
        class_names: The model's classes in its order, if they are known.
        known_range: The pixel range that the model was trained on, if it is recorded.
        given_range: The range that a flag states. It also applies to data that is not pixels.
        will_train: The model will be trained on the data, so any ambiguous choice is valid.
        candidates: The pixel ranges to compare.
    """
    model, data_range = logits_model.model, infer_data_range(data)
    source, are_images = data_range or RAW_RANGE, len(data.sample_shape) > 1
    data = reshape_inputs(model, data)
    split = max(data.parts.values(), key=len)
    x, _ = split.sample(pixel_ranges.PROBE_BATCH_SIZE if data.is_single_label else 2).arrays()
    logits_model.check(x[:2])
    target = given_range or (known_range if data_range else RAW_RANGE)
    if not (given_range or data_range) and x.ndim == 4:
        _check_contrast(x, known_range or infer_range_from_model(model, x[:1]))
    if target is None and data_range == RAW_RANGE:
        target = infer_range_from_model(model, x[:1].astype(np.float32))

    if data.is_single_label:
        if not (task := logits_model.task).is_single_label:
            raise ValueError(
                f"The model's task is {task.name}. Received: data with one class for each sample. "
                "Pass an .npz file of multi-hot labels or masks, and --task."
            )
        x, y = split.part(split.labels >= 0).sample(_PROBE_SAMPLES).arrays()
        probe = pixel_ranges.RangeProbe(logits_model, x, source, [target] if target else candidates)
        class_names = class_names or class_order.infer_order(
            data.class_names, task.num_classes, y, lambda: probe.outputs.values(), will_train
        )
        get_class_names(class_names, task.num_classes)
        indices = class_order.find_model_indices(data.class_names, class_names)
        target = target or probe.infer_range(indices[y], are_images, will_train)
        data = data.reindex_classes(indices, class_names)
    elif target is None and are_images and x.dtype.kind in "iu":
        raise ValueError(
            "Integer images with multi-hot labels or masks need the model's pixel range. "
            "Pass it, as in --pixel_range=0,1."
        )
    target = target or source
    data = data.map_inputs(functools.partial(rescale_pixels, source=source, target=target))
    return MatchedData(data, data_range, target if data_range else None)


def _check_contrast(x: Array, model_range: PixelRange | None) -> None:
    """Images of an unknown range reach the model unchanged, so they must not be nearly black."""
    if model_range and np.ptp(x) < 0.02 * (model_range[1] - model_range[0]):
        raise ValueError(
            f"The model takes pixels in {format_range(model_range)}. Received: values from "
            f"{x.min():g} to {x.max():g}, in no known range. Save the images as uint8, or pass "
            "--pixel_divisor."
        )
