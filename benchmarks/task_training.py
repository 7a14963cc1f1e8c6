"""Trains multi-label and segmentation models plainly and with `ARAdaLS()`, over three seeds."""

import argparse
import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
from keras import layers, ops
from scipy import ndimage, optimize, special

import keras_aradals as ka
from benchmarks import common
from benchmarks.fit_timing import format_ratios, measure_epoch_seconds
from keras_aradals.utils.types import Array

type Split = tuple[Array, Array]
_VOCABULARY_SIZE, _LABEL_COUNT = 1000, 28
_SIDE, _IGNORED = 32, 255


def load_goemotions(directory: Path) -> list[Split]:
    """Return bags of words: 5,000 training, 2,000 validation and 5,000 test comments."""
    table = pd.read_csv(directory / "goemotions.csv.gz", keep_default_na=False)
    sizes = {"train": 5000, "dev": 2000, "test": 5000}
    parts = [table[table["split"] == name][:size] for name, size in sizes.items()]
    words = [part["text"].str.lower().str.findall(r"[a-z']+") for part in parts]
    counts = Counter(word for row in words[0] for word in row)
    vocabulary = {word: i for i, (word, _) in enumerate(counts.most_common(_VOCABULARY_SIZE))}
    splits = []
    for part, rows in zip(parts, words, strict=True):
        x, y = (np.zeros((len(part), size), "f4") for size in (_VOCABULARY_SIZE, _LABEL_COUNT))
        for index, (row, labels) in enumerate(zip(rows, part["labels"], strict=True)):
            x[index, [vocabulary[word] for word in row if word in vocabulary]] = 1
            y[index, [int(label) for label in labels.split(",")]] = 1
        splits.append((x, y))
    return splits


def load_nuclei(directory: Path) -> list[Split]:
    """Return the central crops, each standardised, and their binary masks."""
    arrays, splits = np.load(directory / "nuclei.npz"), []
    crop = np.s_[:, _SIDE // 2 : -_SIDE // 2, _SIDE // 2 : -_SIDE // 2]
    for name in ("train", "val", "test"):
        x = arrays[f"x_{name}"].astype("f4")
        x = (x - np.median(x, (1, 2), keepdims=True)) / (x.std((1, 2, 3), keepdims=True) + 1)
        splits.append((x[crop], arrays[f"y_{name}"][crop][..., None].astype("f4")))
    return splits


def load_nucleus_edges(directory: Path) -> list[Split]:
    """Return masks of background, edge and interior, each with a square of ignored pixels."""
    random, splits = np.random.default_rng(0), []
    for x, y in load_nuclei(directory):
        masks = y[..., 0].astype("i4")
        masks += ndimage.minimum_filter(masks, (1, 3, 3))
        for mask, (top, left) in zip(masks, random.integers(0, 21, (len(x), 2)), strict=True):
            mask[top : top + 12, left : left + 12] = _IGNORED
        splits.append((x, masks))
    return splits


def build_tagger() -> keras.Model:
    stack = [layers.Dense(64, "relu"), layers.Dense(_LABEL_COUNT)]
    return keras.Sequential([keras.Input((_VOCABULARY_SIZE,)), *stack])


def build_unet(column_count: int = 1) -> keras.Model:
    convolution = functools.partial(layers.Conv2D, padding="same", activation="relu")
    inputs = keras.Input((_SIDE, _SIDE, 3))
    skips = [convolution(8, 3)(inputs)]
    skips.append(convolution(16, 3, 2)(skips[0]))
    x = convolution(32, 3, 2)(skips[1])
    for skip in reversed(skips):
        x = layers.UpSampling2D()(convolution(skip.shape[-1], 3)(x))
        x = layers.Concatenate()([skip, x])
    return keras.Model(inputs, layers.Conv2D(column_count, 1)(convolution(8, 3)(x)))


def compute_dice_and_crossentropy(y_true: Any, logits: Any) -> Any:
    crossentropy = keras.losses.binary_crossentropy(y_true, logits, from_logits=True)
    return ops.mean(crossentropy) + keras.losses.dice(y_true, ops.sigmoid(logits))


def flatten_predictions(logits: Array, y: Array) -> Split:
    """Return the log-probabilities `(predictions, classes)` and labels that are not ignored."""
    if logits.shape == y.shape:
        logits = np.stack([np.zeros_like(logits), logits], axis=-1)
    return special.log_softmax(logits[y != _IGNORED], axis=1), y[y != _IGNORED].astype(int)


def compute_macro_f1(validation: Split, test: Split) -> float:
    """Tune each label's threshold on `(logits, labels)` of validation, and score it on test."""

    def compute_f1(logits: Array, y: Array, thresholds: Array) -> Array:
        is_positive = logits[:, None] > thresholds
        return 2 * (is_positive * y[:, None]).sum(0) / np.maximum(is_positive.sum(0) + y.sum(0), 1)

    grid = np.quantile(validation[0], 1 - np.geomspace(0.001, 0.6, 60), axis=0)
    best = grid[compute_f1(*validation, grid).argmax(axis=0), range(_LABEL_COUNT)]
    return float(compute_f1(*test, best[None]).mean())


def compute_mean_iou(validation: Split, test: Split) -> float:
    scores, y = flatten_predictions(*test)
    pairs = [(scores.argmax(axis=1) == index, y == index) for index in range(scores.shape[1])]
    return float(np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs]))


def compute_nll(logits: Array, y: Array) -> float:
    scores, y = flatten_predictions(logits, y)
    return float(-scores[np.arange(len(y)), y].mean())


def compute_ece(logits: Array, y: Array) -> float:
    scores, y = flatten_predictions(logits, y)
    confidence = np.exp(scores.max(axis=1))
    gaps = confidence - (scores.argmax(axis=1) == y)
    bins = (confidence * 15).astype(int).clip(max=14)
    return float(np.abs(np.bincount(bins, gaps)).sum() / len(gaps))


def compute_rare_label_ratio(logits: Array, y: Array) -> float:
    """Return the predicted over the observed positives of the rarest quarter of the labels."""
    if y.ndim != 2:
        return np.nan
    predicted, observed = special.expit(logits).sum(axis=0), y.sum(axis=0)
    rarest = np.argsort(observed)[: len(observed) // 4]
    return float(predicted[rarest].sum() / observed[rarest].sum())


class Subject(NamedTuple):
    load: Callable[[Path], list[Split]]
    build: Callable[[], keras.Model]
    loss: Any
    compute_score: Callable[[Split, Split], float] = compute_mean_iou
    batch_size: int = 8
    epochs: int = 20


_BINARY = keras.losses.BinaryCrossentropy(from_logits=True)
_GOEMOTIONS = Subject(load_goemotions, build_tagger, _BINARY, compute_macro_f1, batch_size=32)
SUBJECTS = {
    "goemotions": _GOEMOTIONS,
    "focal": _GOEMOTIONS._replace(loss=keras.losses.BinaryFocalCrossentropy(from_logits=True)),
    "nuclei": Subject(load_nuclei, build_unet, _BINARY),
    "dice": Subject(load_nuclei, build_unet, compute_dice_and_crossentropy),
    "edges": Subject(
        load_nucleus_edges,
        functools.partial(build_unet, 3),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=_IGNORED),
    ),
}


def train_models(
    subject: Subject, splits: list[Split], seed: int
) -> tuple[list[list[Split]], Array]:
    """Train plainly and with the callback, from the same weights and on the same batches.

    Returns:
        Each model's logits and labels of the validation and test splits, and each fit's seconds.
    """
    order = np.random.default_rng(seed).permutation(len(splits[0][0]))
    x, y = (values[order] for values in splits[0])
    steps, models = subject.epochs * -(-len(x) // subject.batch_size), []
    for _ in range(2):
        keras.utils.set_random_seed(seed)
        models.append(subject.build())
        schedule = keras.optimizers.schedules.CosineDecay(0.005, steps)
        models[-1].compile(keras.optimizers.Adam(schedule), subject.loss)

    def fit_model(model: keras.Model, timer: keras.callbacks.Callback) -> None:
        callbacks = [timer] if model is models[0] else [ka.ARAdaLS(), timer]
        settings = {"validation_data": splits[1], "callbacks": callbacks, "shuffle": False}
        model.fit(x, y, subject.batch_size, subject.epochs, 0, **settings)

    seconds = measure_epoch_seconds([functools.partial(fit_model, model) for model in models])
    outputs = [[(m.predict(x, len(x), 0).astype(float), y) for x, y in splits[1:]] for m in models]
    return outputs, seconds.sum(axis=1)


def score_outputs(subject: Subject, validation: Split, test: Split) -> list[float]:
    score = 100 * subject.compute_score(validation, test)
    nll = [compute_nll(*split) for split in (validation, test)]
    return [score, *nll, 100 * compute_ece(*test), compute_rare_label_ratio(*test)]


def apply_temperature(splits: list[Split]) -> list[Split]:
    """Scale all logits by the factor with the least NLL on the first of `splits`."""
    logits, y = splits[0]
    settings = {"bounds": (0.05, 20), "options": {"xatol": 1e-3}}
    scale = optimize.minimize_scalar(lambda scale: compute_nll(scale * logits, y), **settings).x
    return [(scale * logits, y) for logits, y in splits]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="holds goemotions.csv.gz and nuclei.npz")
    parser.add_argument("--subjects", nargs="*", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    common.print_machine()
    for name in arguments.subjects:
        subject, scores, seconds, rows = SUBJECTS[name], [], [], []
        splits = subject.load(arguments.directory)
        for seed in range(arguments.seeds):
            (plain, smoothed), fit_seconds = train_models(subject, splits, seed)
            outputs = plain, apply_temperature(plain), smoothed
            scores.append([score_outputs(subject, *output) for output in outputs])
            seconds.append(fit_seconds)
        methods = "Plain", "Plain, then a temperature", "`ARAdaLS()`"
        deviations = np.std(scores, axis=0, ddof=len(scores) > 1)
        for method, *columns in zip(methods, np.mean(scores, axis=0), deviations, strict=True):
            cells = zip(*columns, (1, 4, 4, 2, 2), strict=True)
            rows.append([method, *(f"{m:.{n}f} ± {d:.{n}f}" for m, d, n in cells)])
        plain_seconds, smoothed_seconds = np.transpose(seconds)
        ratios = format_ratios(smoothed_seconds / plain_seconds)
        print(f"{name}: {ratios} of {np.median(plain_seconds):.1f} s")
        header = ["Training", "Macro F1 or mean IoU", "Validation NLL", "NLL", "ECE"]
        common.print_table([*header, "Rare labels, predicted over observed"], rows)


if __name__ == "__main__":
    main()
