"""A user's `.keras` file, with the class names and the run record beside it."""

import re
import warnings
import zipfile
from pathlib import Path

import keras

# These imports register the classes that a saved model may hold.
from keras_aradals import datasets, ensemble, losses, metrics  # noqa: F401
from keras_aradals.calibration import calibrate  # noqa: F401
from keras_aradals.cli import run_directory
from keras_aradals.cli.commands import Flags
from keras_aradals.cli.input_shapes import get_image_shape
from keras_aradals.cli.matching import MatchedData, infer_data_range, match_data
from keras_aradals.cli.pixel_ranges import parse_range
from keras_aradals.cli.samples import Samples
from keras_aradals.data.images import PixelRange
from keras_aradals.datasets import Splits
from keras_aradals.datasets.split_names import parse_split_name
from keras_aradals.models.logits import Logits
from keras_aradals.tasks.batch import UNKNOWN_CLASS
from keras_aradals.utils.text import print_message

_RUN_FILE_NAMES = r"(model|trained(-\d+)?)\.keras"
_HELD_OUT_RULE = "A guarantee needs samples that neither trained nor calibrated the model"


def load_model(path: str | Path) -> keras.Model:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"The model {path} does not exist. Pass a .keras file.")
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise ValueError(
            f'{path} is not a complete .keras file. Save it with model.save("m.keras").'
        )
    try:
        with warnings.catch_warnings():
            # Keras advises compiling a loaded KerasHub task, which no command needs.
            warnings.filterwarnings("ignore", r"`compile\(\)` was not called")
            return keras.saving.load_model(path)
    except (TypeError, ValueError, KeyError) as error:
        raise ValueError(
            f"{path} cannot be loaded. A model with custom layers or losses needs their code, so "
            f"use the library from Python. Keras reported: {error!s:.200}"
        ) from error


class SavedModel:
    """The model that `--model` names.

    Attributes:
        class_names: `--class_names`, or else those beside the file, or else None.
        run: The record of the run of `train` that wrote the file, or None.
        pixel_range: The pixel range that the run recorded, or None.
        max_pixel_value: The value of white in the run's images of more than 8 bits, or None.
        resize_mode: `--resize_mode`, or else the run's, or else `default_resize_mode`.
    """

    def __init__(self, flags: Flags, default_resize_mode: str = "stretch") -> None:
        # `train` has no flags for labels.
        defaults = dict.fromkeys(("class_names", "task", "ignore_class", "unknown_label", "groups"))
        flags = self._flags = Flags(**defaults | vars(flags))
        path = Path(flags.model).expanduser()
        self.model = load_model(path)
        self.logits_model = Logits(self.model, None, flags.task, flags.ignore_class)
        is_from_run = re.fullmatch(_RUN_FILE_NAMES, path.name)
        self.run = run_directory.read_record(path.parent) if is_from_run else None
        self._record = self.run.data if self.run else None
        self.pixel_range = self._record.pixel_range if self._record else None
        self.max_pixel_value = self._record.max_pixel_value if self._record else None
        run_mode = self.run.resize_mode if self.run else None
        self.resize_mode = flags.resize_mode or run_mode or default_resize_mode

        given = flags.class_names
        saved = run_directory.read_class_names(path.parent) if self.run or not given else None
        self.class_names, self._trained_names = given or saved, saved or given
        for index, (name, saved_name) in enumerate(zip(given or (), saved or (), strict=False)):
            if name != saved_name and name in (saved or ()):
                raise ValueError(
                    f"The model was trained with {saved_name!r} as its class {index}. "
                    f"Received: {name!r} at that index in --class_names."
                )

    def get_image_shape(self, side: int | None = None) -> tuple[int | None, ...]:
        """Return the height, width and channels to decode image files to."""
        run_shape = tuple(self._record.sample_shape) if self._record else ()
        if side is None and len(run_shape) == 3 and run_shape[-1] in (1, 3):
            return run_shape
        return get_image_shape(self.model, side)

    def load_data(self, source: str) -> Splits:
        """Load data whose image files are decoded as the model's training images were."""
        flags = self._flags
        return datasets.load(
            source,
            self.get_image_shape(),
            flags.verbose,
            resize_mode=self.resize_mode,
            max_pixel_value=self.max_pixel_value,
            task=flags.task,
            unknown_label=flags.unknown_label,
            groups=flags.groups or (),
        )

    def load_audit_data(self, source: str) -> Splits:
        """Load `source`. If it is the run's data, restore the run's splits."""
        data = self.load_data(source)
        return (
            self.run.split_data(data) if self.run and not self._describe_difference(data) else data
        )

    def load_held_out_data(self, flag_name: str) -> Splits:
        """Load the data that a flag names. Its evaluation split must have fitted nothing."""
        source = getattr(self._flags, flag_name) or (self.run and self.run.flags["data"])
        if not source:
            raise ValueError(f"{_HELD_OUT_RULE}. Pass them as --{flag_name}.")
        data = self.load_data(source)
        split = data.evaluation_split
        # The data of a run has no out-of-scope samples, so data that has them is separate.
        if self.run is None or (data.is_single_label and UNKNOWN_CLASS in split.labels):
            if parse_split_name(split.source_name) in ("train", "validation"):
                raise ValueError(
                    f"{_HELD_OUT_RULE}. Received: {split.source_name} in {source}. "
                    "If those samples are held out, name them test."
                )
            message = f"The guarantee holds only if {split.source_name or source} is held out."
            print_message(self._flags.verbose, message)
            return data
        if difference := self._describe_difference(data):
            remedy = f"Pass the run's data as --{flag_name}"
            if self._record is None:
                remedy = "Repeat its `train` command, which adds the record without training"
            raise ValueError(
                f"{_HELD_OUT_RULE}, and they are known only in the data of its run. Received: "
                f"data that cannot be matched to it: {difference}. {remedy}."
            )
        data = self.run.split_data(data)
        if data.test is None:
            raise ValueError(
                f"{_HELD_OUT_RULE}, and its run has no test split. "
                "Train into a new --output, with a --test_fraction above 0."
            )
        return data

    def _describe_difference(self, data: Splits) -> str | None:
        if self._record is None:
            return "the run has no fingerprint"
        return self._record.describe_difference(data, data.compute_fingerprint())

    def parse_range(self, data_range: PixelRange | None) -> PixelRange | None:
        """Return the pixel range that the flags state, or else a divisor that the run had."""
        given = parse_range(self._flags, data_range)
        has_saved_divisor = self.run and self.run.flags["model"].endswith(".keras")
        if given or self.pixel_range or not (self.run and has_saved_divisor):
            return given
        return parse_range(Flags(**self.run.flags), data_range)

    def match_data(self, data: Splits) -> MatchedData:
        """Convert `data` for the model, and print a summary."""
        # `--class_names` may rename the classes, while the data has the trained names.
        has_given_names = set(data.class_names) <= set(self.class_names or ())
        names = self.class_names if has_given_names else self._trained_names
        given_range = self.parse_range(infer_data_range(data))
        matched = match_data(self.logits_model, data, names, self.pixel_range, given_range)
        names = self.class_names or matched.data.class_names
        matched = matched._replace(data=matched.data._replace(class_names=names))
        print_message(self._flags.verbose, matched)
        return matched

    def get_samples(self, data: Splits) -> Samples:
        """Return the evaluation split of `data`, which `match_data` has converted."""
        return Samples(self.model, data.evaluation_split, self._flags, data.class_names)
