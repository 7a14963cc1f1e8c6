"""Loading the data of `train`, comparing it with the run's record, and splitting it."""

from collections.abc import Sequence
from pathlib import Path

import xxhash

from keras_aradals import datasets
from keras_aradals.cli import run_directory
from keras_aradals.cli.class_order import find_model_indices
from keras_aradals.cli.input_shapes import is_channels_first, move_channels_last, reshape_inputs
from keras_aradals.cli.matching import MatchedData, infer_data_range, match_data
from keras_aradals.cli.pixel_ranges import COMMON_RANGES, parse_range
from keras_aradals.cli.run_directory import INITIAL_WEIGHTS_KEY, DataRecord, RunRecord
from keras_aradals.cli.saved_model import SavedModel
from keras_aradals.cli.train_settings import TrainSettings
from keras_aradals.data.batches import check_finite
from keras_aradals.data.class_names import get_class_names
from keras_aradals.data.images import PixelRange
from keras_aradals.datasets import Splits

DEFAULT_RESIZE_MODE = "fit"


def prepare_data(
    settings: TrainSettings,
    saved: SavedModel | None,
    directory: Path,
    run: RunRecord | None,
    verbose: int,
) -> tuple[MatchedData, DataRecord]:
    """Return the data with all its splits, and the record of it.

    Args:
        saved: The model to fine-tune, or None for a built-in one.
        run: The record of the run to resume, or None.
    """
    record, side = run.data if run else None, settings.image_size
    resize_mode = saved.resize_mode if saved else settings.resize_mode or DEFAULT_RESIZE_MODE
    resize_mode = run.resize_mode if run else resize_mode
    data = datasets.load(
        settings.data,
        saved.get_image_shape(side) if saved else (side, side, None),
        verbose,
        resize_mode=resize_mode,
        max_pixel_value=saved.max_pixel_value if saved else None,
    )
    _check_trainable(data, saved)
    fingerprint = data.compute_fingerprint()
    if saved:
        weights = b"".join(values.tobytes() for values in saved.model.get_weights())
        fingerprint[INITIAL_WEIGHTS_KEY] = xxhash.xxh3_128_hexdigest(weights)
    if record and (difference := record.describe_difference(data, fingerprint)):
        raise run_directory.create_data_error(directory, difference)
    names = run_directory.read_class_names(directory) if run else None
    if run and not record:
        names = _get_version_1_class_names(data, names, settings, directory)

    splits = data.divided(settings.validation_fraction, settings.test_fraction, settings.seed)
    moves_channels = not (saved or run) and is_channels_first(data.sample_shape)
    moves_channels = record.channels_moved if record else moves_channels
    if saved:
        matched = _match_saved_model(saved, splits, names, settings, run)
    else:
        if names is not None:
            splits = splits.reindex_classes(find_model_indices(data.class_names, names), names)
        splits = splits.map_inputs(move_channels_last) if moves_channels else splits
        data_range = infer_data_range(splits)
        matched = MatchedData(splits, data_range, data_range)
    return matched, DataRecord(
        data.class_names,
        fingerprint,
        list(data.sample_shape),
        moves_channels,
        data.max_pixel_value,
        matched.model_range,
        resize_mode,
    )


def _check_trainable(data: Splits, saved: SavedModel | None) -> None:
    split, received = data.evaluation_split, None
    if not data.is_single_label:
        received = f"labels of shape {split.labels.shape}"
    elif saved:
        saved.logits_model.check(reshape_inputs(saved.model, split).sample(2).arrays()[0])
        if not (task := saved.logits_model.task).is_single_label:
            received = f"a {task.name} model"
    if received:
        raise ValueError(
            f"train needs one class for each sample. Received: {received}. Train multi-label and "
            "segmentation models in Python, with `ARAdaLS()`. The other commands accept them."
        )
    if len(data.class_names) < 2:
        raise ValueError(f"train needs two classes or more. Received: {data.class_names}.")
    if saved is None and split.read_inputs(split.rows[:1]).dtype.kind == "f":
        # A saved model may impute missing values, but the built-in ones do not.
        for split in data.parts.values():
            check_finite(split.arrays()[0])


def _match_saved_model(
    saved: SavedModel,
    data: Splits,
    names: list[str] | None,
    settings: TrainSettings,
    run: RunRecord | None,
) -> MatchedData:
    if names is None and sorted(saved.class_names or ()) == sorted(data.class_names):
        names = saved.class_names
    data_range = infer_data_range(data)
    known_range = run.data.pixel_range if run and run.data else saved.pixel_range
    candidates: Sequence[PixelRange] = COMMON_RANGES
    if run and not run.data:
        # Version 1 did not record its range. It chose between two, and only for uint8.
        is_uint8 = data.train.sample(1).arrays()[0].dtype == "uint8"
        known_range, candidates = None if is_uint8 else data_range, COMMON_RANGES[:2]
    ranges = known_range, parse_range(settings, data_range)
    return match_data(
        saved.logits_model, data, names, *ranges, will_train=True, candidates=candidates
    )


def _get_version_1_class_names(
    data: Splits, saved_names: list[str] | None, settings: TrainSettings, directory: Path
) -> list[str]:
    """Return the classes of a run of version 1, which saved their names only when it finished."""
    names = data.class_names
    is_file = Path(settings.data).expanduser().is_file()
    if is_file and all(map(str.isdecimal, names)) and saved_names != names:
        # Every integer up to the largest label was a class.
        names = get_class_names(None, max(map(int, names)) + 1)
    if saved_names not in (None, names):
        difference = run_directory.describe_class_difference(saved_names or [], names)
        raise run_directory.create_data_error(directory, difference)
    return names
