"""Small models, data and plain NumPy references."""

import io
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image
from scipy import special

ROOT = Path(__file__).parent.parent
SCRIPTS = ROOT / "tests" / "scripts"
BACKEND = keras.backend.backend()
SOFT_LABELS = np.array([0.5, 0.7, 0.95], np.float32)
only_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow's backend")


def get_data_path(name):
    path = Path(os.environ.get("ARADALS_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not in ARADALS_TEST_DATA")
    return path


def make_noisy_data(samples=96, features=6, classes=3, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(samples, features)).astype("float32")
    return x, (x[:, :classes] + 0.5 * random.normal(size=(samples, classes))).argmax(axis=1)


def build_mlp(classes=3, activation=None, features=6, width=16, seed=0):
    keras.utils.set_random_seed(seed)
    hidden = layers.Dense(width, activation="relu")
    head = layers.Dense(
        classes, activation, kernel_initializer=keras.initializers.RandomNormal(0, 1)
    )
    return keras.Sequential([keras.Input((features,)), hidden, head])


def make_noisy_images(samples, seed=0):
    x, y = make_noisy_data(samples, 16, seed=seed)
    return x.reshape(-1, 4, 4, 1), y


def build_cnn(classes=3, activation=None):
    keras.utils.set_random_seed(0)
    stack = [
        layers.Conv2D(16, 2, activation="relu"),
        layers.Flatten(),
        layers.Dense(classes, activation),
    ]
    return keras.Sequential([keras.Input((4, 4, 1)), *stack])


def build_linear_model(weights, bias=None, activation=None, shape=None):
    weights = np.asarray(weights, "float32")
    dense = layers.Dense(weights.shape[1], activation)
    model = keras.Sequential([keras.Input(shape or weights.shape[:1]), layers.Flatten(), dense])
    dense.set_weights([weights, np.zeros(weights.shape[1]) if bias is None else np.array(bias)])
    return model


class Interrupt(keras.callbacks.Callback):
    """Ends `fit()` as Ctrl-C does, once `after` epochs are complete."""

    def __init__(self, after):
        super().__init__()
        self.after = after

    def on_epoch_end(self, epoch, logs=None):
        if epoch + 1 == self.after:
            raise KeyboardInterrupt


def create_logits_loss():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def to_numpy(tensor):
    return np.asarray(keras.ops.convert_to_numpy(tensor))


def compute_soft_labels(y, targets, classes):
    targets = np.broadcast_to(targets, len(y))[:, None]
    return np.where(np.eye(classes, dtype=bool)[y], targets, (1 - targets) / (classes - 1))


def compute_crossentropy(probabilities, logits):
    return -(probabilities * special.log_softmax(np.asarray(logits, float), axis=1)).sum(axis=1)


def compute_ece(probabilities, y, bins=15):
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    total = 0.0
    for index in range(bins):
        is_in_bin = (confidence * bins >= index) & (
            (confidence * bins < index + 1) | (index == bins - 1)
        )
        total += abs(confidence[is_in_bin].sum(dtype=float) - correct[is_in_bin].sum())
    return total / len(y)


def run_python(*arguments, check=True, **environment):
    """Run a new Python process that can import the library and these helpers."""
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths} | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert not (check and result.returncode), result.stderr[-3000:]
    return result


def write_tfds(tfds, directory, name, splits, config=None):
    """Store small arrays where and how tensorflow-datasets stores the data set `name`."""
    original = tfds.builder(name, config=config, data_dir=directory)
    texts = {key: "" for key in original.info.features if key not in ("image", "label")}

    def create_example(image, label):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "PNG")
        return {"image": io.BytesIO(file.getvalue()), "label": label, **texts}

    class SmallBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = original.version
        BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=config)] if config else []

        def _info(self):
            keys = original.info.supervised_keys
            return tfds.core.DatasetInfo(
                builder=self, features=original.info.features, supervised_keys=keys
            )

        def _split_generators(self, manager):
            return {split: self._generate_examples(*arrays) for split, arrays in splits.items()}

        def _generate_examples(self, x, y):
            return enumerate(map(create_example, x, y))

    SmallBuilder.name = name
    SmallBuilder(data_dir=directory).download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
