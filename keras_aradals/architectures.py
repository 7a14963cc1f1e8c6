"""The classifiers that the command line and the benchmarks train. They output logits."""

from collections.abc import Callable

import keras
import numpy as np
from keras import layers

from keras_aradals.utils.types import Array, Tensor


def _build_small_cnn(x: Tensor, width: int = 32) -> Tensor:
    for filters in (width, 2 * width, 4 * width):
        x = layers.Conv2D(filters, 3, strides=2, padding="same", activation="relu")(x)
    # Larger images would otherwise give the dense layer millions of weights.
    if min(x.shape[1:3]) >= 8:
        x = layers.AveragePooling2D((x.shape[1] // 4, x.shape[2] // 4))(x)
    return layers.Dense(256, activation="relu")(layers.Flatten()(x))


def _build_dense(x: Tensor) -> Tensor:
    x = layers.Flatten()(x)
    for _ in range(2):
        x = layers.Dense(256, activation="relu")(x)
    return x


def _convolve(x: Tensor, filters: int, size: int, stride: int = 1) -> Tensor:
    return layers.Conv2D(
        filters, size, stride, "same", use_bias=False, kernel_initializer="he_normal"
    )(x)


def _normalize_and_activate(x: Tensor) -> Tensor:
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))


def _build_bn_cnn(x: Tensor) -> Tensor:
    for filters in (32, 64, 128):
        for stride in (2, 1):
            x = _normalize_and_activate(_convolve(x, filters, 3, stride))
    return layers.GlobalAveragePooling2D()(x)


def _build_residual_network(x: Tensor, blocks: int, branch: list[tuple[int, int]]) -> Tensor:
    """Three stages of pre-activation blocks. `branch` lists the first stage's filters and sizes."""
    x = _convolve(x, 16, 3)
    for stage in range(3):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            y = _normalize_and_activate(x)
            if not block:
                x = _convolve(y, branch[-1][0] * 2**stage, 1, stride)
            for index, (filters, size) in enumerate(branch):
                y = _normalize_and_activate(y) if index else y
                y = _convolve(y, filters * 2**stage, size, 1 if index else stride)
            x = layers.Add()([x, y])
    return layers.GlobalAveragePooling2D()(_normalize_and_activate(x))


def _build_resnet101(x: Tensor) -> Tensor:
    options = {"include_top": False, "weights": None, "pooling": "avg"}
    return keras.applications.ResNet101(input_shape=x.shape[1:], **options)(x)


AUGMENT_CHOICES = ("none", "flip", "flip_shift")
ARCHITECTURES: dict[str, Callable[[Tensor], Tensor]] = {
    "small_cnn": _build_small_cnn,
    "narrow_cnn": lambda x: _build_small_cnn(x, 16),
    "bn_cnn": _build_bn_cnn,
    "dense": _build_dense,
    "resnet29v2": lambda x: _build_residual_network(x, 3, [(16, 1), (16, 3), (64, 1)]),
    "wrn28_10": lambda x: _build_residual_network(x, 4, [(160, 3), (160, 3)]),
    "resnet101": _build_resnet101,
}


def build(name: str, sample: Array, num_classes: int, augment: str = "none") -> keras.Model:
    """Build a classifier whose first layer standardises each channel as `sample` requires.

    Args:
        name: A key of `ARCHITECTURES`.
        sample: Some raw training inputs, of shape `(samples, ...)`.
        num_classes: The number of logits.
        augment: "none", "flip", or "flip_shift", which also shifts by an eighth of the image.
    """
    is_image = sample.ndim in (3, 4)
    if not is_image and (name != "dense" or augment != "none"):
        raise ValueError(
            f"The model {name} with augment={augment} needs images. Received: inputs of shape "
            f"{sample.shape[1:]}. Use the model dense, without augmentation."
        )
    x = inputs = keras.Input(sample.shape[1:])
    if sample.ndim == 3:
        x = layers.Reshape((*sample.shape[1:], 1))(x)
    values = sample.reshape(len(sample), -1, x.shape[-1])
    mean = values.mean(axis=(0, 1), dtype=float)
    # One sample at a time, since all of them as float64 could take gigabytes.
    variance = np.mean([np.square(row - mean).mean(axis=0) for row in values], axis=0)
    variance[variance == 0] = 1
    x = layers.Normalization(mean=mean.tolist(), variance=variance.tolist())(x)
    if augment != "none":
        x = layers.RandomFlip("horizontal")(x)
    if augment == "flip_shift":
        x = layers.RandomTranslation(0.125, 0.125, interpolation="nearest")(x)
    return keras.Model(inputs, layers.Dense(num_classes)(ARCHITECTURES[name](x)), name=name)
