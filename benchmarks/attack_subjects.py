"""Trains the models for `benchmarks.attacks`, and saves them in a directory."""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

from keras_aradals import architectures, datasets
from keras_aradals.utils.types import Array


def create_convolution(filters: int, size: int = 3, stride: int = 1) -> layers.Layer:
    return layers.Conv2D(filters, size, stride, "same", activation="relu")


def create_cnn_layers() -> dict[str, list[layers.Layer]]:
    """Return the convolutions of each CNN. The attack's defaults are tuned on `tuning_*` only."""
    conv, pool = create_convolution, layers.MaxPooling2D
    return {
        "tuning_strided": [conv(32, stride=2), conv(64, stride=2), conv(128, stride=2)],
        "tuning_pooled": [conv(16), pool(), conv(32), pool(), conv(64), pool()],
        "strided": [conv(24, 5, 2), conv(48, stride=2), conv(48), conv(96, stride=2)],
        "pooled": [
            *(layers.Conv2D(32, 3, activation="relu"), pool()),
            *(layers.Conv2D(64, 3, activation="relu"), pool()),
        ],
    }


def train_and_save(model: keras.Model, x: Array, y: Array, epochs: int, path: Path) -> None:
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, y, batch_size=64, epochs=epochs, verbose=0)
    model.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="images: an .npz file or a TFDS name")
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    directory = arguments.output
    directory.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)

    x, y = datasets.load(arguments.data).train.sample(10_000).arrays()
    for name, stack in create_cnn_layers().items():
        head = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(int(y.max()) + 1)]
        model = keras.Sequential([keras.Input(x.shape[1:]), layers.Rescaling(4, -2), *stack, *head])
        train_and_save(model, x / np.float32(255), y, 5, directory / f"{name}.keras")

    # ImageNet's input and output sizes, with random weights and enlarged images.
    x = keras.ops.convert_to_numpy(keras.ops.image.resize(x[:64] / 255, (224, 224))).clip(0, 1)
    options = {"activation": "relu", "kernel_initializer": "he_normal"}
    stack = [layers.Conv2D(filters, 3, 2, "same", **options) for filters in (16, 32, 64, 128, 128)]
    head = [layers.Flatten(), layers.Dense(256, **options), layers.Dense(1000)]
    model = keras.Sequential([keras.Input(x.shape[1:]), layers.Rescaling(4, -2), *stack, *head])
    model.save(directory / "large.keras")
    np.savez(directory / "large.npz", x=x.astype("float32"), y=y[:64])

    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    dense = [layers.Dense(256, "relu"), layers.Dense(256, "relu"), layers.Dense(10)]
    models = {
        "tabular": keras.Sequential([keras.Input((64,)), *dense]),
        # Standardising the nearly constant features gives some classes very steep gradients.
        "tabular_standardised": architectures.build("dense", x[:700], 10),
    }
    for name, model in models.items():
        train_and_save(model, x[:700], y[:700], 30, directory / f"{name}.keras")
    np.savez(directory / "tabular.npz", x=x[700:], y=y[700:])


if __name__ == "__main__":
    main()
