"""The models, their data and their recipes, which follow the Keras guides."""

import dataclasses
import functools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers
from PIL import Image

import keras_aradals as ka
from keras_aradals.utils.types import Array

Split = tuple[Array, Array]
BATCH_SIZE = 32
_SIDE, _SHIFT, _TOKENS = 48, 4, 32


@functools.cache
def _read_data(path: Path, label: str) -> Split:
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if not name.endswith("/"))
            images = (Image.open(archive.open(name)).convert("RGB") for name in names)
            x = np.stack([image.resize((_SIDE, _SIDE)) for image in images])
        labels = [name.split("/")[-2] for name in names]
    else:
        table = pd.read_csv(path).drop(columns=["domain", "batch"], errors="ignore")
        labels = table.pop(label)
        x = table["text"].to_numpy(object) if "text" in table else table.to_numpy(np.float32)
    return x, np.unique(labels, return_inverse=True)[1]


@functools.cache
def _load_preset(class_name: str, preset: str, num_classes: int) -> keras.Model:
    import keras_hub

    return getattr(keras_hub.models, class_name).from_preset(preset, num_classes=num_classes)


def _copy_with_new_head(pretrained: keras.Model) -> keras.Model:
    model = type(pretrained).from_config(pretrained.get_config())
    model.backbone.set_weights(pretrained.backbone.get_weights())
    return model


def _build_resnet18(x: Array, num_classes: int, frozen: bool = False) -> keras.Model:
    preset = "hf://timm/resnet18.a1_in1k"
    model = _copy_with_new_head(_load_preset("ImageClassifier", preset, num_classes))
    model.preprocessor.image_size = (_SIDE, _SIDE)
    model.backbone.trainable = not frozen
    return model


def _build_small_resnet(x: Array, num_classes: int) -> keras.Model:
    """Return the first two of ResNet-18's four stages, with a new head."""
    full = _build_resnet18(x, num_classes)
    stages = keras.Model(full.backbone.input, full.backbone.pyramid_outputs["P3"])
    head = [layers.GlobalAveragePooling2D(), layers.Dense(num_classes)]
    return keras.Sequential(
        [keras.Input(x.shape[1:]), full.preprocessor.image_converter, stages, *head]
    )


def _build_minilm(x: Array, num_classes: int) -> keras.Model:
    preset = "hf://sentence-transformers/all-MiniLM-L6-v2"
    model = _copy_with_new_head(_load_preset("TextClassifier", preset, num_classes))
    model.preprocessor.sequence_length = _TOKENS
    return model


def _build_dense_model(x: Array, num_classes: int) -> keras.Model:
    stack = [keras.Input(x.shape[1:]), layers.Normalization(mean=x.mean(0), variance=x.var(0))]
    for _ in range(2):
        stack += [layers.Dense(64, "relu"), layers.Dropout(0.3)]
    return keras.Sequential([*stack, layers.Dense(num_classes)])


def _augment_image(image: Any, label: Any) -> tuple[Any, Any]:
    padded = tf.pad(image, [[_SHIFT, _SHIFT], [_SHIFT, _SHIFT], [0, 0]], "REFLECT")
    return tf.image.random_flip_left_right(tf.image.random_crop(padded, image.shape)), label


@dataclasses.dataclass(frozen=True)
class Subject:
    """One model on one data file, whose rows are shuffled and split anew for each seed.

    Attributes:
        label: The column of classes, in a CSV file.
        sizes: The training, validation and test rows.
    """

    title: str
    file: str
    label: str
    build: Callable[[Array, int], keras.Model]
    sizes: tuple[int, int, int]
    epochs: int
    learning_rate: float

    @property
    def has_images(self) -> bool:
        return self.file.endswith(".zip")

    @property
    def is_pretrained(self) -> bool:
        return self.build is not _build_dense_model

    def load_splits(self, directory: Path, seed: int) -> list[Split]:
        x, y = _read_data(directory / self.file, self.label)
        order = np.random.default_rng(seed).permutation(len(y))
        return [(x[rows], y[rows]) for rows in np.split(order, np.cumsum(self.sizes))[:3]]

    def build_model(self, train: Split, seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        model = self.build(train[0], int(train[1].max()) + 1)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(self.learning_rate), loss, metrics=["accuracy"])
        return model

    def create_pipeline(self, train: Split, seed: int, has_ids: bool) -> Any:
        rows = tf.data.Dataset.from_tensor_slices(train)
        rows = (ka.with_ids(rows) if has_ids and self.has_images else rows).shuffle(
            len(train[1]), seed
        )
        return (rows.map(_augment_image) if self.has_images else rows).batch(BATCH_SIZE).prefetch(2)


def create_batches(data: Split) -> Any:
    return tf.data.Dataset.from_tensor_slices(data).batch(BATCH_SIZE)


_build_frozen_resnet18 = functools.partial(_build_resnet18, frozen=True)
_IMAGE_SIZES = 512, 256, 768
SUBJECTS = {
    "small": Subject(
        "ResNet-18, two stages", "pacs.zip", "", _build_small_resnet, _IMAGE_SIZES, 4, 2e-3
    ),
    "whole": Subject("ResNet-18, whole", "pacs.zip", "", _build_resnet18, _IMAGE_SIZES, 4, 5e-4),
    "frozen": Subject(
        "ResNet-18, frozen", "pacs.zip", "", _build_frozen_resnet18, _IMAGE_SIZES, 5, 3e-3
    ),
    "text": Subject(
        "MiniLM", "reviews.csv.gz", "positive", _build_minilm, (480, 256, 768), 3, 5e-5
    ),
    "gas": Subject(
        "Dense, gas", "gas_sensors.csv.gz", "gas", _build_dense_model, (3200, 800, 2688), 20, 1e-3
    ),
    "rare": Subject(
        "Dense, mammography",
        "mammography.csv.gz",
        "positive",
        _build_dense_model,
        (4800, 1600, 4768),
        20,
        1e-3,
    ),
}
