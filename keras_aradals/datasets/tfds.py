"""Image datasets of tensorflow-datasets."""

import itertools
import os
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import Image

from keras_aradals.datasets.image_headers import ImageHeader, infer_shape
from keras_aradals.datasets.images import ImageOptions, convert_image, store_images
from keras_aradals.datasets.split_names import SPLIT_NAMES, parse_split_name
from keras_aradals.datasets.splits import Split, Splits
from keras_aradals.utils.extras import import_extra
from keras_aradals.utils.text import format_names
from keras_aradals.utils.types import Array
from keras_aradals.utils.validation import format_suggestion

_SIZE_SAMPLE = 100


def load_tfds(name: str, options: ImageOptions, verbose: int) -> Splits:
    """Load the dataset `name` from TFDS_DATA_DIR, and download it first if it is missing."""
    tfds = import_extra("tensorflow_datasets", "datasets")
    try:
        builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        suggestion = format_suggestion(name, tfds.list_builders(with_community_datasets=False))
        raise ValueError(
            f"{name} is not a file, a directory or a dataset of tensorflow-datasets.{suggestion}"
        ) from error
    keys, features = builder.info.supervised_keys or (None, None), builder.info.features
    image, label = (features[key] if isinstance(key, str) else None for key in keys[:2])
    is_image = isinstance(image, tfds.features.Image) and image.np_dtype == np.uint8
    if not (is_image and isinstance(label, tfds.features.ClassLabel)):
        raise ValueError(
            f"{name} is not a dataset of 8-bit images with one class each. Save it as .npz."
        )
    try:
        builder.download_and_prepare()
    except Exception as error:
        # Each of its downloaders raises different exception types.
        raise OSError(
            f"{name} could not be downloaded and prepared. Check the network, or set TFDS_DATA_DIR "
            f"to a prepared copy. The cause: {error!s:.300}"
        ) from error

    def iterate_samples(source_name: str) -> Iterator[tuple[Image.Image, int]]:
        for x, y in builder.as_dataset(source_name, as_supervised=True).as_numpy_iterator():
            yield Image.fromarray(x[..., 0] if x.shape[-1] == 1 else x), int(y)

    available = list(builder.info.splits)
    sources: dict[str, str] = {}
    for split_name in SPLIT_NAMES:
        matches = [source for source in available if parse_split_name(source) == split_name]
        if split_name not in matches and matches[1:]:
            raise ValueError(
                f"{name} must have at most one {split_name} split. Received: the splits "
                f"{format_names(matches)}. Save the required ones as .npz."
            )
        source = split_name if split_name in matches else "".join(matches)
        # Some test splits have only the label -1.
        if source and next(iterate_samples(source))[1] >= 0:
            sources[split_name] = source
    if not sources:
        raise ValueError(
            f"{name} needs a labelled split such as train. Received: {format_names(available)}."
        )
    if skipped := [source for source in available if source not in sources.values()]:
        warnings.warn(f"Skipped these splits of {name}: {format_names(skipped)}.", stacklevel=2)
    samples = itertools.islice(iterate_samples(next(iter(sources.values()))), _SIZE_SAMPLE)
    headers = [ImageHeader(name, None, image.size, image.mode) for image, _ in samples]
    shape = infer_shape(headers, options.shape, _SIZE_SAMPLE)

    def load_split(source_name: str) -> Split:
        labels = np.empty(builder.info.splits[source_name].num_examples, np.int64)

        def iterate_batches() -> Iterator[Array]:
            for index, (image, label) in enumerate(iterate_samples(source_name)):
                labels[index] = label
                yield convert_image(image, shape, options.resize_mode)[None]

        return store_images(iterate_batches(), labels, source_name, verbose)

    splits = {split_name: load_split(source_name) for split_name, source_name in sources.items()}
    return Splits.from_dict(splits, features[keys[1]].names)
