import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "agg")
# The tests' programs are tiny, so optimising them takes longer than running them.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
    os.environ.setdefault(variable, "1")
# Tracing makes millions of objects, which the garbage collector would scan repeatedly.
gc.set_threshold(200_000, 50, 100)

import hypothesis
import keras
import pytest

hypothesis.settings.register_profile(
    "quick", max_examples=15, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def set_random_seed():
    """Start every test from the same random state, whatever ran before it."""
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True, scope="session")
def disable_autotuner():
    """Freeing a tf.data iterator can block for a minute on its autotuner thread."""
    with pytest.MonkeyPatch.context() as patch:
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            options, iterate = tf.data.Options(), tf.data.Dataset.__iter__
            options.autotune.enabled = False
            patch.setattr(
                tf.data.Dataset, "__iter__", lambda data: iterate(data.with_options(options))
            )
        yield


@pytest.fixture
def tfds(monkeypatch):
    """tensorflow-datasets, with every download failing at once."""
    module = pytest.importorskip("tensorflow_datasets")

    def raise_connection_error(*_, **__):
        raise ConnectionError("no network")

    for name in ("download", "download_and_extract"):
        monkeypatch.setattr(module.download.DownloadManager, name, raise_connection_error)
    return module
