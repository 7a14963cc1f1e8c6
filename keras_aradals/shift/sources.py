"""Sources of corrupted images, by corruption type and severity."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_aradals.utils.extras import import_extra
from keras_aradals.utils.types import Array, FilePath
from keras_aradals.utils.validation import validate_choice

MAIN_TYPES = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
EXTRA_TYPES = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
SEVERITIES = (1, 2, 3, 4, 5)
_BATCH_SIZE = 256
_TFDS_SPLITS = {"cifar10_corrupted": "test", "imagenet2012_corrupted": "validation"}
_CIFAR10_TFDS_NAMES = {"glass_blur": "frosted_glass_blur", "elastic_transform": "elastic"}
_IMAGENET_REQUIREMENTS = (
    "tensorflow-datasets regenerates ImageNet-C, so it needs ILSVRC2012_img_val.tar in "
    "downloads/manual, OpenCV, scikit-image, and ImageMagick's `convert` as a program named "
    "`imagemagick`."
)

type Preprocess = Callable[[Array], Any]


@dataclasses.dataclass(frozen=True)
class ShiftedData:
    """A source of corrupted images. `batches(type, severity)` yields `(x, y)` for the model."""

    name: str
    types: Sequence[str]
    severities: Sequence[int]
    batches: Callable[[str, int], Iterable[tuple[Any, Any]]]

    def __post_init__(self) -> None:
        if not self.severities or not set(self.severities) <= set(SEVERITIES):
            raise ValueError(f"`severities` must be from 1 to 5. Received: {self.severities}.")
        if not self.types or not set(self.types) <= {*MAIN_TYPES, *EXTRA_TYPES}:
            raise ValueError(
                f"`types` must be a list from {MAIN_TYPES + EXTRA_TYPES}. Received: {self.types!r}."
            )


def check_shifted_data(data: Any) -> None:
    if not isinstance(data, ShiftedData):
        raise TypeError(
            "Shifted data must come from `shift.from_tfds`, `shift.from_npy` or `shift.generated`. "
            f"Received: {data!r:.100}."
        )


def from_tfds(
    name: str,
    preprocess: Preprocess,
    types: Sequence[str] = MAIN_TYPES,
    severities: Sequence[int] = SEVERITIES,
    data_dir: FilePath | None = None,
) -> ShiftedData:
    """Load CIFAR-10-C or ImageNet-C through tensorflow-datasets (the `datasets` extra).

    For "imagenet2012_corrupted", tensorflow-datasets does not download the published images. It
    regenerates them from ImageNet's validation archive, which you download manually. That needs
    OpenCV and scikit-image, and for motion blur and snow ImageMagick under the name `imagemagick`.

    Args:
        name: "cifar10_corrupted" or "imagenet2012_corrupted".
        preprocess: Converts a batch of uint8 images to the model's input, as `lambda x: x / 255`.
        types: The corruptions, by their authors' names. The default is the 15 main ones.
        severities: From 1 to 5.
        data_dir: Where tensorflow-datasets keeps its data. The default is TFDS_DATA_DIR.
    """
    validate_choice("name", name, tuple(_TFDS_SPLITS))
    tfds = import_extra("tensorflow_datasets", "datasets")
    tensorflow = import_extra("tensorflow", "datasets")
    data_dir = data_dir or os.environ.get("TFDS_DATA_DIR")
    tfds_names = _CIFAR10_TFDS_NAMES if name == "cifar10_corrupted" else {}

    def iterate_batches(corruption: str, severity: int) -> Iterator[tuple[Any, Any]]:
        config = f"{name}/{tfds_names.get(corruption, corruption)}_{severity}"
        try:
            data = tfds.load(
                config, split=_TFDS_SPLITS[name], data_dir=data_dir, as_supervised=True
            )
        except (AssertionError, ImportError, OSError, tensorflow.errors.OpError) as error:
            if name != "imagenet2012_corrupted":
                raise
            raise ValueError(f"{_IMAGENET_REQUIREMENTS} Received: for {config}, {error}") from error
        return ((preprocess(x), y) for x, y in data.batch(_BATCH_SIZE).as_numpy_iterator())

    return ShiftedData(name, types, severities, iterate_batches)


def from_npy(
    folder: FilePath,
    preprocess: Preprocess,
    types: Sequence[str] = MAIN_TYPES,
    severities: Sequence[int] = SEVERITIES,
) -> ShiftedData:
    """Load the layout of CIFAR-10-C: `labels.npy`, and `<type>.npy` with five severities.

    Args:
        folder: The directory. Its files are memory-mapped, not loaded.
        preprocess: As in `from_tfds`.
        types: As in `from_tfds`.
        severities: From 1 to 5.
    """
    directory = Path(folder).expanduser()
    images: dict[str, Array] = {}

    def iterate_batches(corruption: str, severity: int) -> Iterator[tuple[Any, Any]]:
        size = len(labels) // len(SEVERITIES)
        for start in range((severity - 1) * size, severity * size, _BATCH_SIZE):
            rows = slice(start, min(start + _BATCH_SIZE, severity * size))
            yield preprocess(np.array(images[corruption][rows])), labels[rows]

    source = ShiftedData(directory.resolve().name, types, severities, iterate_batches)
    missing = [
        f"{name}.npy" for name in ("labels", *types) if not (directory / f"{name}.npy").exists()
    ]
    if missing:
        raise ValueError(
            f"{directory} lacks {', '.join(missing)}. Add them, or name fewer `types`."
        )
    labels = np.load(directory / "labels.npy")
    for corruption in types:
        images[corruption] = np.load(directory / f"{corruption}.npy", mmap_mode="r")
        if len(images[corruption]) != len(labels) or len(labels) % len(SEVERITIES):
            raise ValueError(
                f"{directory / corruption}.npy must hold five consecutive severities, with a "
                "label for each image. "
                f"Received: {len(images[corruption])} images and {len(labels)} labels."
            )
    return source
