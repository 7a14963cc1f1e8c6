"""The record that `train` keeps in its output directory, which ties a run to its data."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from keras_aradals.cli.commands import COMMANDS
from keras_aradals.data.images import PixelRange
from keras_aradals.datasets import Splits
from keras_aradals.datasets.images import PILLOW_FIT
from keras_aradals.utils.files import write_atomically
from keras_aradals.utils.text import format_names

FORMAT_VERSION = 3
INITIAL_WEIGHTS_KEY = "weights of --model"
_SETTINGS_FILE, _CLASS_NAMES_FILE = "settings.json", "class_names.json"
# The values, in earlier runs, of the flags that versions 2 and 3 added.
_ADDED_FLAGS: dict[str, Any] = {
    "test_fraction": 0.0,
    "pixel_range": None,
    "distort": False,
    "distort_without": [],
    "resize_mode": None,
}


@dataclasses.dataclass(frozen=True)
class DataRecord:
    """A run's data and its preprocessing. The file stores it under the key "found".

    Attributes:
        class_names: The data's classes, in the data's order.
        fingerprint: Hashes of the data's splits, and of the initial weights of a `.keras` model.
        sample_shape: The shape of one sample, as it was loaded.
        channels_moved: Whether a built-in model got channels-first images as channels-last.
        max_pixel_value: The value of white in images of more than 8 bits, stored as "white".
        pixel_range: The model's values for black and white, if the data is pixels.
        resize_mode: How image files were decoded.
    """

    class_names: list[str]
    fingerprint: dict[str, str]
    sample_shape: list[int]
    channels_moved: bool
    max_pixel_value: float | None
    pixel_range: PixelRange | None
    resize_mode: str = PILLOW_FIT

    def describe_difference(self, data: Splits, fingerprint: dict[str, str]) -> str | None:
        """Describe how `data`, which has `fingerprint`, differs from the run's, if it does."""
        if data.class_names != self.class_names:
            return describe_class_difference(self.class_names, data.class_names)
        # Only `train` has the initial weights.
        keys = sorted((self.fingerprint.keys() - {INITIAL_WEIGHTS_KEY}) | fingerprint.keys())
        changed = [key for key in keys if self.fingerprint.get(key) != fingerprint.get(key)]
        return f"the {' and the '.join(changed)} have changed" if changed else None


class RunRecord(NamedTuple):
    """A run's flags, and its data, which version 1 did not record."""

    flags: dict[str, Any]
    data: DataRecord | None

    @property
    def resize_mode(self) -> str:
        return self.data.resize_mode if self.data else PILLOW_FIT

    def split_data(self, data: Splits) -> Splits:
        """Return the run's data in the splits that the run used."""
        flags = self.flags
        return data.divided(flags["validation_fraction"], flags["test_fraction"], flags["seed"])


def describe_class_difference(before: list[str], after: list[str]) -> str:
    changes = {"lost": set(before) - set(after), "gained": set(after) - set(before)}
    phrases = [f"{verb} {format_names(sorted(names))}" for verb, names in changes.items() if names]
    return f"its classes have {' and '.join(phrases) or 'another order'}"


def create_data_error(directory: Path, difference: str) -> ValueError:
    return ValueError(
        f"{directory} holds a run on other data: {difference}. "
        "Restore the data to resume it, or choose another --output."
    )


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def _write_json(path: Path, value: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding="utf-8")


def read_class_names(directory: Path) -> list[str] | None:
    names = _read_json(path := directory / _CLASS_NAMES_FILE)
    if names is not None and not isinstance(names, list):
        raise ValueError(f"{path} must hold a list of names, in the order of the model's outputs.")
    return None if names is None else [str(name) for name in names]


def read_record(directory: Path) -> RunRecord | None:
    flags = _read_json(path := directory / _SETTINGS_FILE)
    # Other programs write files of this name too.
    if not isinstance(flags, dict) or not {"format_version", "method"} <= flags.keys():
        return None
    if (version := flags.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has the format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade keras_aradals."
        )
    if (fields := flags.pop("found", None)) is not None:
        fields["pixel_range"] = fields["pixel_range"] and tuple(fields["pixel_range"])
        fields["max_pixel_value"] = fields.pop("white")
    return RunRecord(_ADDED_FLAGS | flags, fields and DataRecord(**fields))


def write_record(
    directory: Path, flags: dict[str, Any], data: DataRecord, class_names: list[str]
) -> None:
    fields = dataclasses.asdict(data)
    fields["white"] = fields.pop("max_pixel_value")
    record = {"format_version": FORMAT_VERSION, **flags, "found": fields}
    _write_json(directory / _SETTINGS_FILE, record)
    _write_json(directory / _CLASS_NAMES_FILE, class_names)


def find_resumable_run(directory: Path, flags: dict[str, Any]) -> RunRecord | None:
    """Return the record in `directory` if the run has weights. Refuse other files or flags."""
    record = read_record(directory)
    if record is None:
        if any(directory.glob("[!.]*")):
            raise ValueError(f"{directory} holds other files. Choose an empty or new --output.")
        return None
    if not any([*directory.glob("*.keras"), *directory.glob("backup*/*.h5")]):
        return None
    # The fingerprint identifies the data even if it has moved.
    ignored = {"data"} if record.data else set()
    default_fraction = COMMANDS["train"].flags["test_fraction"].default
    if not record.flags["test_fraction"] and flags["test_fraction"] == default_fraction:
        # The command lines of version 1 do not have this flag.
        ignored.add("test_fraction")
    for name, value in flags.items():
        if name not in ignored and (saved := record.flags[name]) != value:
            raise ValueError(
                f"{directory} holds a run with --{name}="
                f"{','.join(saved) if isinstance(saved, list) else saved}. "
                "Repeat its flags to resume it, or choose another --output."
            )
    return record
