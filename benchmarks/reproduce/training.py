"""One training run of one method."""

import functools
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import layers

import keras_aradals as ka
from benchmarks.reproduce.augmix import apply_augmix
from benchmarks.reproduce.data import VOCABULARY_SIZE, StudyData
from benchmarks.reproduce.methods import EARLY_STOPPING_MONITORS, METHODS, MethodConfig
from benchmarks.reproduce.presets import StudyConfig
from benchmarks.reproduce.scores import BATCH_SIZE
from keras_aradals import architectures

# The rows from which a model computes its input standardisation.
_STANDARDIZATION_ROWS = 2000


def build_model(config: StudyConfig, data: StudyData) -> keras.Model:
    sample, _ = data.train.sample(_STANDARDIZATION_ROWS).arrays()
    if config.architecture != "embedding_bag":
        return architectures.build(config.architecture, sample, data.num_classes, config.augment)
    tokens = keras.Input(sample.shape[1:], dtype="int32")
    embeddings = layers.Embedding(VOCABULARY_SIZE, 32, mask_zero=True)(tokens)
    hidden = layers.Dense(64, "relu")(layers.GlobalAveragePooling1D()(embeddings))
    return keras.Model(tokens, layers.Dense(data.num_classes)(hidden))


def get_best_weights_path(run_directory: Path, monitor: str) -> Path:
    return run_directory / f"best-{monitor}.weights.h5"


def train_model(
    config: StudyConfig,
    data: StudyData,
    method: MethodConfig,
    setting: Any,
    seed: int,
    run_directory: Path,
) -> keras.Model:
    """Train a new model. A plain run also saves its best epochs, for early stopping."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    members = [build_model(config, data) for _ in range(config.seeds if method.is_joint else 1)]
    model = ka.Ensemble(members) if method.is_joint else members[0]
    train = data.train
    if method.uses_augmix:
        random = np.random.default_rng(seed)
        train = train.map_inputs(functools.partial(apply_augmix, random=random))
    batches = train.to_batches(config.batch_size, seed)

    schedule = keras.optimizers.schedules.CosineDecay(
        config.learning_rate, config.epochs * len(batches)
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=not method.is_joint)
    if method.smooths_labels:
        loss = ka.losses.LabelSmoothingCrossentropy(label_smoothing=setting, from_logits=True)
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=config.weight_decay)
    model.compile(optimizer, loss, metrics=["accuracy"])

    callbacks = [method.create_callback(setting)] if method.create_callback else []
    needs_validation = method is METHODS["plain"] or any(
        isinstance(c, ka.ARAdaLS) for c in callbacks
    )
    if method is METHODS["plain"]:
        callbacks += [_create_checkpoint(run_directory, name) for name in EARLY_STOPPING_MONITORS]
    elif config.architecture not in ("dense", "embedding_bag"):
        # A resumed plain run would forget its best epoch, so it starts again instead.
        callbacks.append(keras.callbacks.BackupAndRestore(str(run_directory / "backup")))
    counts = np.bincount(train.labels)
    class_weight = dict(enumerate(counts.mean() / counts)) if config.balances_classes else None
    with ExitStack() as stack:
        for attribute, replacement in method.patches.items():
            stack.enter_context(mock.patch(attribute, replacement))
        model.fit(
            batches,
            validation_data=data.validation.to_batches(BATCH_SIZE),
            epochs=config.epochs,
            validation_freq=1 if needs_validation else config.epochs,
            class_weight=class_weight,
            shuffle=False,
            verbose=0,
            callbacks=[
                *callbacks,
                keras.callbacks.CSVLogger(run_directory / "log.csv", append=True),
            ],
        )
    return model


def _create_checkpoint(run_directory: Path, monitor: str) -> keras.callbacks.Callback:
    path = get_best_weights_path(run_directory, monitor)
    mode = "min" if "loss" in monitor else "max"
    return keras.callbacks.ModelCheckpoint(
        path, monitor, save_best_only=True, save_weights_only=True, mode=mode
    )
