"""Models with held-out, clean and shifted data, for the benchmarks under distribution shift."""

import argparse
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pandas as pd
from keras import layers
from PIL import Image

import keras_aradals as ka
from benchmarks import common
from keras_aradals.utils.types import Array

type LabelledData = tuple[Array, Array]

VOCABULARY_SIZE = 10_000
_IMAGE_SIDE, _SEQUENCE_LENGTH, _BATCH_SIZE = 32, 120, 64


class ShiftedTask(NamedTuple):
    """`train_model` trains the model again, with the callbacks that it is given."""

    model: keras.Model
    held_out: LabelledData
    clean: LabelledData
    iterate_shifts: Callable[[], Iterator[LabelledData]]
    train_model: Callable[..., keras.Model] | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `list_tasks` reads."""
    add = parser.add_argument
    add("--data", required=True, help="images for --model, a zip of domain/class/image, or a CSV")
    add("--output", required=True, type=Path, help="a directory for the models and the results")
    add("--model", help="a .keras file for inputs in [0, 1]")
    add("--held_out", type=int, default=3000, help="the images that calibrate --model")
    add("--images", type=int, default=500, help="the images for each corruption and severity")
    add("--extra", action="store_true", help="use the four corruptions that are meant for tuning")
    add("--label", help="the CSV's column of classes")
    add("--domain", help="the CSV's column of domains")
    add("--sources", nargs="+", help="the domains to train on; by default all but one, in turn")


def list_tasks(options: argparse.Namespace) -> dict[str, Callable[[], ShiftedTask]]:
    """Return a function that creates each task, under the task's name."""
    options.output.mkdir(parents=True, exist_ok=True)
    if options.model:
        types = ka.shift.EXTRA_TYPES if options.extra else ka.shift.MAIN_TYPES
        sizes = options.held_out, options.images
        name = f"{Path(options.model).stem}, {sizes[0]} held out, {len(types)} x {sizes[1]} images"
        return {name: partial(create_corruption_task, options.data, options.model, *sizes, types)}
    data = read_domains(options.data, options.label, options.domain)
    domains = np.unique(data[2]).tolist()
    leave_one_out = [[domain for domain in domains if domain != target] for target in domains]
    factories: dict[str, Callable[[], ShiftedTask]] = {}
    for sources in [options.sources] if options.sources else leave_one_out:
        name = f"{Path(options.data).name.split('.')[0]} from {' '.join(sources)}"
        model_path = options.output / f"{name}.keras"
        factories[name] = partial(create_domain_task, *data, sources, model_path)
    return factories


def create_corruption_task(
    data: str, model_path: str, held_out_count: int, image_count: int, types: Sequence[str]
) -> ShiftedTask:
    """Calibrate on the first rows of the data's held-out split, and test on its second half."""
    x, y = common.load_held_out(data)
    half = len(x) // 2
    source = ka.shift.generated(x[half:][:image_count], y[half:][:image_count], types, (1, 3))

    def iterate_shifts() -> Iterator[LabelledData]:
        for corruption in source.types:
            for severity in source.severities:
                images, labels = zip(*source.batches(corruption, severity), strict=True)
                yield np.concatenate(images), np.concatenate(labels)

    rows, model = slice(min(held_out_count, half)), keras.saving.load_model(model_path)
    return ShiftedTask(model, (x[rows], y[rows]), (x[half:], y[half:]), iterate_shifts)


def read_domains(path: str, label_column: str, domain_column: str) -> tuple[Array, Array, Array]:
    """Return inputs, classes and domains, from a CSV file or a zip of `domain/class/image`."""
    if path.endswith(".zip"):
        with zipfile.ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if not name.endswith("/"))
            images = (Image.open(archive.open(name)).convert("RGB") for name in names)
            x = np.stack([image.resize((_IMAGE_SIDE, _IMAGE_SIDE)) for image in images])
        domains, labels = np.array([name.split("/")[-3:-1] for name in names]).T
    else:
        table = pd.read_csv(path)
        domains, labels = table.pop(domain_column).to_numpy(str), table.pop(label_column).to_numpy()
        is_text = table.shape[1] == 1
        x = tokenize_texts(table.iloc[:, 0], _SEQUENCE_LENGTH) if is_text else table.to_numpy("f")
    return x, np.unique(labels, return_inverse=True)[1], domains


def tokenize_texts(texts: pd.Series, length: int) -> Array:
    """Return word ids of shape `(texts, length)`, with 0 for padding and 1 for a rare word."""
    words = texts.str.lower().str.findall(r"[a-z']+")
    vocabulary = words.explode().value_counts().index[:VOCABULARY_SIZE]
    ids = {word: index + 2 for index, word in enumerate(vocabulary)}
    rows = [[ids.get(word, 1) for word in row] for row in words]
    return keras.utils.pad_sequences(rows, length, padding="post", truncating="post")


def create_domain_task(
    x: Array, y: Array, domains: Array, sources: Sequence[str], model_path: Path, seed: int = 0
) -> ShiftedTask:
    """Train on 60% of the `sources` and calibrate on 20%. Every other domain is a shift."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(np.isin(domains, sources)))
    training, held_out, clean = np.split(rows, [len(rows) * 6 // 10, len(rows) * 8 // 10])

    def train_model(*callbacks: keras.callbacks.Callback) -> keras.Model:
        keras.utils.set_random_seed(seed)
        model, epochs = _build_compiled_model(x[training], int(y.max()) + 1)
        validation = (x[held_out], y[held_out]) if callbacks else None
        settings = {"verbose": 0, "callbacks": [*callbacks], "validation_data": validation}
        model.fit(x[training], y[training], _BATCH_SIZE, epochs, **settings)
        return model

    if not model_path.exists():
        temporary_path = model_path.with_suffix(".partial.keras")
        train_model().save(temporary_path)
        temporary_path.replace(model_path)
    targets = [domains == domain for domain in np.unique(domains) if domain not in sources]
    return ShiftedTask(
        keras.saving.load_model(model_path),
        (x[held_out], y[held_out]),
        (x[clean], y[clean]),
        lambda: ((x[mask], y[mask]) for mask in targets),
        train_model,
    )


def _build_compiled_model(x: Array, num_classes: int) -> tuple[keras.Model, int]:
    """Return a small model for inputs like `x`, and its number of epochs."""
    if x.ndim == 4:
        epochs, stack = 12, [layers.Rescaling(1 / 255), layers.RandomFlip("horizontal")]
        for index, width in enumerate((16, 16, 32, 32, 64, 64)):
            convolution = layers.Conv2D(width, 3, 1 + index % 2, "same", use_bias=False)
            stack += [convolution, layers.BatchNormalization(momentum=0.9), layers.ReLU()]
        stack.append(layers.GlobalAveragePooling2D())
    elif x.dtype.kind == "i":
        epochs, stack = 6, [layers.Embedding(VOCABULARY_SIZE + 2, 32)]
        stack += [layers.GlobalAveragePooling1D(), layers.Dense(32, "relu")]
    else:
        scaling = layers.Normalization(mean=x.mean(axis=0), variance=x.var(axis=0))
        epochs, stack = 30, [scaling, layers.Dense(64, "relu"), layers.Dense(64, "relu")]
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Sequential([inputs, *stack, layers.Dense(num_classes, "softmax")])
    schedule = keras.optimizers.schedules.CosineDecay(0.005, epochs * -(-len(x) // _BATCH_SIZE))
    model.compile(keras.optimizers.AdamW(schedule), "sparse_categorical_crossentropy")
    return model, epochs
