from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import keras
import numpy as np
import pytest
from helpers import build_mlp, make_noisy_data, to_numpy

from keras_aradals.models.fingerprint import compute_fingerprint
from keras_aradals.models.hooks import add_forward_hook, capture_layer_outputs

pytestmark = pytest.mark.core
X = make_noisy_data(4)[0]


def test_overlapping_hooks_leave_layer_unchanged():
    model = build_mlp()
    layer, expected = model.layers[-1], to_numpy(model(X))
    first, second = ExitStack(), ExitStack()
    first.enter_context(add_forward_hook([layer], lambda _, call, x: 2 * call(x)))
    calls = second.enter_context(capture_layer_outputs([layer]))
    np.testing.assert_allclose(to_numpy(model(X)), 2 * expected)
    first.close()
    np.testing.assert_allclose(to_numpy(model(X)), expected)
    second.close()
    assert len(calls) == 2 and "call" not in vars(layer)


@pytest.mark.parametrize("all_threads", [False, True])
def test_hook_receives_other_threads_only_on_request(all_threads):
    model = build_mlp()
    with (
        capture_layer_outputs(model.layers[:1], all_threads=all_threads) as calls,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(model, X).result()
    assert len(calls) == all_threads


def test_fingerprint_survives_saving_and_changes_with_weights(tmp_path):
    model = build_mlp()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert compute_fingerprint(loaded) == compute_fingerprint(model)
    loaded.layers[0].bias.assign_add(np.full(16, 1e-6, "float32"))
    assert compute_fingerprint(loaded) != compute_fingerprint(model)
