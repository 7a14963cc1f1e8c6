"""Choosing the loader for a path or a dataset name."""

from collections.abc import Sequence
from pathlib import Path

from keras_aradals.data.class_names import encode_labels
from keras_aradals.datasets.directories import load_directory
from keras_aradals.datasets.images import ImageOptions
from keras_aradals.datasets.npz import load_npz
from keras_aradals.datasets.splits import Splits
from keras_aradals.datasets.tfds import load_tfds
from keras_aradals.tasks.batch import UNKNOWN_CLASS
from keras_aradals.tasks.inference import get_task_class
from keras_aradals.utils.validation import format_suggestion

DEMO = Path(__file__).parent / "fashion_mnist" / "slice.npz"


def load(
    source: str | Path,
    shape: tuple[int | None, ...] = (None, None, None),
    verbose: int = 1,
    *,
    resize_mode: str = "stretch",
    max_pixel_value: float | None = None,
    task: str | None = None,
    unknown_label: str | None = None,
    groups: Sequence[str] = (),
) -> Splits:
    """Read an `.npz` file, a directory of images, or a dataset of tensorflow-datasets.

    Args:
        source: The path or the name.
        shape: The height, width and channels of decoded images. None infers one from the images.
        verbose: 0 hides the progress bar.
        resize_mode: As in `export`, which has the same default.
        max_pixel_value: The value of white in images of more than 8 bits. None infers it.
        task: "multilabel" or "segmentation" keeps the labels of an `.npz` file as they are.
        unknown_label: The label or directory of out-of-scope samples, which get the label -1.
        groups: The names of arrays of group attributes in an `.npz` file.
    """
    path, options = Path(source).expanduser(), ImageOptions(shape, resize_mode, max_pixel_value)
    if path.suffix.lower() in (".csv", ".tsv") and not path.is_dir():
        raise ValueError(
            f"The data must be an .npz file, a directory of images or a name. Received: {path}. "
            "For a table of predictions, use `audit --predictions`."
        )
    if path.is_file():
        return load_npz(path, task, unknown_label, groups)
    is_path = path.suffix.lower() == ".npz" or path.is_absolute() or str(source)[:1] in ".~"
    if is_path and not path.exists():
        suggestion = format_suggestion(path.name, [entry.name for entry in path.parent.glob("*")])
        raise FileNotFoundError(f"The data {path} does not exist.{suggestion}")
    if groups or not get_task_class(task).is_single_label:
        raise ValueError(
            f"Groups, multi-hot labels and masks must be in an .npz file. Received: {source}."
        )
    if path.is_dir():
        data = load_directory(path, options, verbose, unknown_label)
    else:
        data = load_tfds(str(source), options, verbose)
    names = [name for name in data.class_names if name != unknown_label]
    indices = encode_labels(data.class_names, names, {unknown_label: UNKNOWN_CLASS})
    return data.reindex_classes(indices, names)
