"""The data sets, models, schedules and methods of each study."""

import dataclasses
from typing import Any, NamedTuple

from benchmarks.reproduce.methods import ABLATIONS, METHODS, MIXUP_ABLATIONS, TEACHER_ABLATIONS


@dataclasses.dataclass(frozen=True)
class StudyConfig:
    """One data set with its model. Training uses AdamW, with a cosine decay to zero.

    Attributes:
        name: The key of the results, and the default source: a name in tensorflow-datasets.
        architecture: A key of `architectures.ARCHITECTURES`, or "embedding_bag" for text.
        samples: The number of training samples, or None for all.
        label_column: The column of classes, if the source is a CSV file.
        dropped_columns: Columns of that file that are no inputs.
        positive_class: A class of images to tell from all the others, or None to keep the classes.
        balances_classes: Whether `fit()` gets a `class_weight` that balances the classes.
        corrupted: The corrupted test data: a name in tensorflow-datasets, or a directory.
        corrupted_types: The types of corruption to score, or None for the 15 main ones.
    """

    name: str
    architecture: str
    epochs: int
    batch_size: int = 128
    learning_rate: float = 2e-3
    weight_decay: float = 0.0
    augment: str = "none"
    samples: int | None = None
    validation_samples: int = 5000
    seeds: int = 3
    label_column: str | None = None
    dropped_columns: tuple[str, ...] = ()
    positive_class: int | None = None
    balances_classes: bool = False
    corrupted: str | None = None
    corrupted_types: tuple[str, ...] | None = None
    severities: tuple[int, ...] = (1, 2, 3, 4, 5)


class Preset(NamedTuple):
    studies: tuple[StudyConfig, ...]
    methods: tuple[str, ...]


def _create_small_study(name: str, label_column: str | None, **fields: Any) -> StudyConfig:
    defaults: dict[str, Any] = {"architecture": "dense", "learning_rate": 3e-3}
    sizes: dict[str, Any] = {"batch_size": 100, "samples": 2000, "validation_samples": 1000}
    return StudyConfig(name, epochs=50, label_column=label_column, **sizes, **defaults | fields)


_LONG_RUN = StudyConfig(
    "cifar10", "bn_cnn", 50, 125, 4e-3, 0.05, "flip", 10_000, corrupted="cifar10_corrupted"
)
_PAPER: dict[str, Any] = {"augment": "flip_shift", "seeds": 5}
_IMAGE_METHODS = tuple(name for name in METHODS if name not in ABLATIONS)
_TABLE_METHODS = ("plain", "temperature", "early_stopping", "label_smoothing", "aradals", "one_bin")
PRESETS = {
    "images": Preset((_LONG_RUN,), _IMAGE_METHODS),
    "mixup": Preset(
        (
            _create_small_study("fashion_mnist", None, architecture="narrow_cnn"),
            _create_small_study(
                "shirts_weighted",
                None,
                architecture="narrow_cnn",
                positive_class=6,
                balances_classes=True,
            ),
        ),
        ("temperature", "aradals", "one_bin", *MIXUP_ABLATIONS),
    ),
    "tables": Preset(
        (
            _create_small_study("adult", "income"),
            _create_small_study("mammography", "positive"),
            _create_small_study("gas", "gas", dropped_columns=("batch",)),
            _create_small_study("fashion_mnist", None),
            _create_small_study(
                "reviews", "positive", architecture="embedding_bag", dropped_columns=("domain",)
            ),
            _create_small_study("adult_weighted", "income", balances_classes=True),
        ),
        (*_TABLE_METHODS, *TEACHER_ABLATIONS),
    ),
    "paper": Preset(
        (
            StudyConfig("cifar10", "resnet29v2", 200, corrupted="cifar10_corrupted", **_PAPER),
            StudyConfig("cifar100", "wrn28_10", 200, **_PAPER),
            StudyConfig(
                "imagenet2012",
                "resnet101",
                90,
                batch_size=256,
                validation_samples=25_000,
                corrupted="imagenet2012_corrupted",
                **_PAPER,
            ),
        ),
        _IMAGE_METHODS,
    ),
}
