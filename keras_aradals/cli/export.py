"""`keras-aradals export`."""

from typing import Any

from keras_aradals.cli.commands import Flags
from keras_aradals.cli.input_shapes import reshape_inputs
from keras_aradals.cli.matching import MatchedData, infer_data_range
from keras_aradals.cli.monitor import check_monitor_path, fit_monitor
from keras_aradals.cli.pixel_ranges import parse_range, rescale_pixels
from keras_aradals.cli.rules import RuleFlags
from keras_aradals.cli.saved_model import SavedModel
from keras_aradals.data.images import PixelRange
from keras_aradals.datasets.image_headers import FULL_16_BIT
from keras_aradals.datasets.images import PILLOW_FIT
from keras_aradals.models.inputs import create_dummy_inputs, get_declared_inputs
from keras_aradals.serving.export import export
from keras_aradals.serving.pixel_range import infer_range_from_model
from keras_aradals.utils.text import print_message


def run_command(flags: Flags) -> None:
    rule_flags, given_range = RuleFlags(flags), parse_range(flags)
    needs_data = bool(rule_flags.targets or flags.monitor)
    if flags.monitor:
        check_monitor_path(flags)
    if not (needs_data or flags.image_bytes) and (
        flags.data or ((given_range or flags.resize_mode) and not flags.warmup)
    ):
        raise ValueError(
            "--data and the flags for images need a threshold or sets to fit, --monitor or "
            "--image_bytes."
        )
    if flags.unknown_label is not None and not needs_data:
        raise ValueError("--unknown_label needs a threshold or sets to fit, or --monitor.")
    saved, matched = SavedModel(flags), None
    options = rule_flags.load_rules(saved.model)
    if needs_data:
        matched = saved.match_data(saved.load_held_out_data("data"))
        options |= rule_flags.fit_rules(saved.get_samples(matched.data))
    elif flags.image_bytes and (source := flags.data or flags.warmup):
        matched = saved.match_data(saved.load_data(source))
    if flags.monitor and matched:
        options["monitor"] = fit_monitor(saved, matched)
    pixel_range = matched.model_range if matched else given_range or saved.pixel_range
    if flags.image_bytes:
        options |= _get_image_options(saved, matched, pixel_range)
    if flags.warmup is not None:
        data = saved.load_data(flags.warmup)
        x, _ = reshape_inputs(saved.model, data.evaluation_split).sample(1).arrays()
        source, target = infer_data_range(data), options.get("pixel_range", pixel_range)
        options["warmup"] = rescale_pixels(x, source, target) if source and target else x
    names = (matched.data if matched else saved).class_names or None
    options |= {"task": flags.task, "allow_nan": flags.allow_nan or None, "verbose": flags.verbose}
    export(saved.model, flags.output, names, **options)
    rule_flags.save_rules(options)
    if flags.monitor:
        options["monitor"].save(flags.monitor)
        print_message(flags.verbose, f"Wrote {flags.monitor}")


def _get_image_options(
    saved: SavedModel, matched: MatchedData | None, pixel_range: PixelRange | None
) -> dict[str, Any]:
    """Return the arguments of `export` that decode image files as training did."""
    max_pixel_value = (matched.data if matched else saved).max_pixel_value
    if max_pixel_value not in (None, FULL_16_BIT):
        raise ValueError(
            f"--image_bytes needs 8-bit or full 16-bit images. Received: a model for images with "
            f"{max_pixel_value:g} as white. Omit --image_bytes, and send arrays."
        )
    rows = None if pixel_range else create_dummy_inputs(get_declared_inputs(saved.model))
    if getattr(rows, "ndim", 0) > 2:
        pixel_range = infer_range_from_model(saved.model, rows)
    if pixel_range is None:
        raise ValueError(
            "--image_bytes needs the model's pixel range. Pass it, as in --pixel_range=0,1, or "
            "pass labelled images as --data to infer it."
        )
    size = saved.get_image_shape()[:2]
    return {
        "image_bytes": True,
        "pixel_range": pixel_range,
        "resize_mode": "fit_bicubic" if saved.resize_mode == PILLOW_FIT else saved.resize_mode,
        "image_size": size if all(size) else None,
    }
