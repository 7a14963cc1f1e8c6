"""The flags that determine what `train` trains. `commands.py` describes them."""

import warnings
from pathlib import Path

from keras_aradals.architectures import ARCHITECTURES, AUGMENT_CHOICES
from keras_aradals.augmentation.augmenter import validate_augmentation_types
from keras_aradals.calibration.calibrate import METHODS as POST_HOC_METHODS
from keras_aradals.cli.commands import Flags
from keras_aradals.cli.recipes import TRAINING_METHODS
from keras_aradals.utils.validation import (
    validate_choice,
    validate_integer,
    validate_positive_float,
)

JOINT_METHOD = "aradals_of_ensemble"


class TrainSettings(Flags):
    """The validated flags that a run records."""

    def __init__(self, flags: Flags) -> None:
        super().__init__(**vars(flags))
        del self.output, self.attack, self.verbose
        for name in self.method or [""]:
            validate_choice("method", name, (*TRAINING_METHODS, JOINT_METHOD, *POST_HOC_METHODS))
        if self.is_built_in:
            validate_choice("model", self.model, tuple(ARCHITECTURES))
        validate_choice("augment", self.augment, AUGMENT_CHOICES if self.is_built_in else ("none",))
        for name in ("members", "epochs", "batch_size", "image_size", "num_bins"):
            if getattr(self, name) is not None:
                validate_integer(name, getattr(self, name))
        validate_positive_float("learning_rate", self.learning_rate)
        validate_positive_float("validation_fraction", self.validation_fraction)
        validate_positive_float("test_fraction", self.test_fraction, allow_zero=True)
        validate_integer("seed", self.seed, minimum=0)
        validate_augmentation_types("distort_without", self.distort_without)
        methods = {*self.training_methods} - {"vanilla"}
        if self.distort and not methods & {"adals", "aradals"}:
            raise ValueError(f"--distort needs adals or aradals. Received: --method={self.method}.")
        if "focal" in methods and len(methods) > 1:
            raise ValueError(f"focal combines only with post-hoc methods. Received: {self.method}.")
        if self.distort_without and not self.distort:
            raise ValueError("--distort_without needs --distort.")
        if JOINT_METHOD in self.method and (self.members < 2 or not self.is_built_in):
            raise ValueError(f"{JOINT_METHOD} needs a built-in model and --members of 2 or more.")
        if self.pixel_range and self.is_built_in:
            raise ValueError("Built-in models standardise their inputs. Omit --pixel_range.")
        if self.pixel_divisor is not None and self.is_built_in:
            warnings.warn("--pixel_divisor is unused: built-in models scale inputs.", stacklevel=1)
        if self.strength is not None and self.training_methods[0] == "vanilla":
            warnings.warn(f"--strength is unused: {self.method[0]} has none.", stacklevel=1)

    @property
    def training_methods(self) -> list[str]:
        """The entry of `TRAINING_METHODS` that each of the methods trains with."""
        trained_as = {JOINT_METHOD: "aradals"} | dict.fromkeys(POST_HOC_METHODS, "vanilla")
        return [trained_as.get(name, name) for name in self.method]

    @property
    def is_built_in(self) -> bool:
        """Whether `--model` is the name of an architecture, and not a path."""
        return Path(self.model).stem == self.model
