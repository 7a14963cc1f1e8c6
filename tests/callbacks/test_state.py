import signal

import keras
import numpy as np
import pytest
from callbacks.fitting import X_VAL, Y_VAL, X, Y, allow_untrained_model
from helpers import (
    SCRIPTS,
    Interrupt,
    build_mlp,
    create_logits_loss,
    make_noisy_data,
    run_python,
    to_numpy,
)

import keras_aradals as ka


def build_model(classes=3):
    model = build_mlp(classes)
    model.compile(keras.optimizers.Adam(0.01), create_logits_loss())
    return model


def train_model(model, callbacks, x=X, epochs=4, **settings):
    model.fit(
        x,
        Y,
        validation_data=(X_VAL, Y_VAL),
        epochs=epochs,
        callbacks=callbacks,
        verbose=0,
        shuffle=False,
        **settings,
    )
    return model


def assert_same_files(first, second):
    first, second = np.load(first), np.load(second)
    assert first.files == second.files
    for name in first.files:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


@pytest.fixture(scope="module")
def state_path(tmp_path_factory):
    callback, path = ka.ARAdaLS(3), tmp_path_factory.mktemp("state") / "state.npz"
    train_model(build_model(), [callback])
    callback.save_state(path)
    return path


@pytest.mark.once
def test_load_state_then_save_keeps_every_array(state_path, tmp_path):
    callback = ka.ARAdaLS(3)
    callback.load_state(state_path)
    callback.save_state(tmp_path / "again.npz")
    assert_same_files(state_path, tmp_path / "again.npz")
    assert callback.history["epoch"] == [0, 1, 2, 3]


class StopAfterTwoEpochs(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = epoch == 1


@pytest.mark.once
def test_second_fit_same_data_continues_exactly(state_path, tmp_path):
    callback = ka.ARAdaLS(3)
    train_model(
        train_model(build_model(), [callback, StopAfterTwoEpochs()]), [callback], initial_epoch=2
    )
    callback.save_state(tmp_path / "state.npz")
    assert_same_files(state_path, tmp_path / "state.npz")


@pytest.mark.once
def test_second_fit_other_data_ranks_it(tmp_path):
    callback = ka.ARAdaLS(3)
    train_model(train_model(build_model(), [callback]), [callback], x=X + 1)
    callback.save_state(tmp_path / "state.npz")
    assert np.bincount(np.load(tmp_path / "state.npz")["training/bins"]).tolist() == [32] * 3


@pytest.mark.once
def test_ranks_from_saved_state_reuses_ranks(state_path, tmp_path):
    callback = ka.ARAdaLS(3, ranks_from=state_path)
    train_model(build_model(), [callback], epochs=2)
    callback.save_state(tmp_path / "state.npz")
    np.testing.assert_array_equal(
        np.load(tmp_path / "state.npz")["training/bins"], np.load(state_path)["training/bins"]
    )
    assert callback.history["epoch"] == [0, 1] and callback.history["count"][0].tolist() == [30] * 3


@pytest.mark.parametrize(("x", "classes"), [(X + 1, 3), (X, 4)])
def test_load_state_other_data_raises_before_any_step(state_path, x, classes):
    callback, model = ka.ARAdaLS(3), build_model(classes)
    callback.load_state(state_path)
    with pytest.raises(ValueError, match=r"state\.npz was saved from other data"):
        train_model(model, [callback], x)
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize(
    "damage", ["empty", "cut", "flipped", "foreign", "pickle", "newer", "bins"]
)
@pytest.mark.once
def test_load_state_invalid_file_raises_with_its_name(state_path, tmp_path, damage):
    path, content, arrays = tmp_path / "bad.npz", state_path.read_bytes(), dict(np.load(state_path))
    changed = {
        "foreign": {"x": X},
        "pickle": arrays | {"soft_labels": np.array([{}] * 3)},
        "newer": arrays | {"aradals_state_version": 4},
        "bins": arrays | {"soft_labels": np.ones(4)},
    }
    offset = content.index(arrays["training/keys"].tobytes())
    cut = {
        "empty": b"",
        "cut": content[:-300],
        "flipped": content[:offset] + b"12345678" + content[offset + 8 :],
    }
    np.savez(path, **changed[damage]) if damage in changed else path.write_bytes(cut[damage])
    callback = ka.ARAdaLS(3)
    with pytest.raises(ValueError, match=r"bad\.npz"):
        callback.load_state(path)
    assert callback.history["epoch"] == []


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.once
def test_early_stopping_either_order_sees_callback_logs(order):
    callback, stopper = (
        ka.AdaLS(0.5),
        keras.callbacks.EarlyStopping("soft_label_mean", mode="max", restore_best_weights=True),
    )
    train_model(build_model(), [callback, stopper][::order], epochs=50)
    assert callback.history["epoch"] == [0, 1]


@pytest.mark.once
def test_checkpoint_during_fit_loads_without_library(tmp_path):
    model, path = build_mlp(3, "softmax"), tmp_path / "model.keras"
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    train_model(model, [ka.ARAdaLS(3), keras.callbacks.ModelCheckpoint(path, save_freq=2)])
    code = f"import keras, numpy; model = keras.saving.load_model(r'{path}')\n"
    code += "print(model.predict(numpy.ones((1, 6)), verbose=0)[0, 0])"
    assert float(run_python("-c", code).stdout) == pytest.approx(
        to_numpy(keras.saving.load_model(path)(np.ones((1, 6))))[0, 0], rel=1e-5
    )


@pytest.mark.once
def test_backup_killed_runs_end_like_uninterrupted_run(state_path, tmp_path):
    script = SCRIPTS / "killed_run.py"
    for stage in ("ranking", "save"):
        assert run_python(script, tmp_path, stage, check=False).returncode == -signal.SIGKILL
    run_python(script, tmp_path, "never")
    assert_same_files(state_path, tmp_path / "state.npz")


@pytest.mark.parametrize("order", [1, -1])
def test_backup_either_order_resumes_exactly(state_path, tmp_path, order):
    def raise_error(epoch, logs):
        if epoch == 2:
            raise RuntimeError

    model = build_model()
    with pytest.raises(RuntimeError):
        callbacks = [ka.ARAdaLS(3), keras.callbacks.BackupAndRestore(tmp_path / "backup")][::order]
        train_model(model, [keras.callbacks.LambdaCallback(on_epoch_end=raise_error), *callbacks])
    callback = ka.ARAdaLS(3)
    train_model(model, [callback, keras.callbacks.BackupAndRestore(tmp_path / "backup")][::order])
    callback.save_state(tmp_path / "state.npz")
    assert_same_files(state_path, tmp_path / "state.npz")


@pytest.mark.once
def test_backup_of_last_epoch_applies_final_logit_scaling(tmp_path):
    expected, model = train_model(build_model(), [ka.AdaLS()]), build_model()
    with pytest.raises(KeyboardInterrupt):
        train_model(model, [ka.AdaLS(), keras.callbacks.BackupAndRestore(tmp_path), Interrupt(4)])
    assert not np.allclose(model.get_weights()[-2], expected.get_weights()[-2])
    resumed = train_model(build_model(), [ka.AdaLS(), keras.callbacks.BackupAndRestore(tmp_path)])
    np.testing.assert_equal(resumed.get_weights(), expected.get_weights())


@pytest.mark.once
@allow_untrained_model
def test_state_thousand_classes_takes_under_50_bytes_a_sample(tmp_path):
    model, sizes = build_model(1000), []
    for sample_count in (2000, 4000):
        x, y = make_noisy_data(sample_count)
        callback = ka.AdaLS()
        model.fit(x, y, 500, 2, 0, [callback], validation_data=(X_VAL, Y_VAL))
        callback.save_state(tmp_path / "state.npz")
        sizes.append((tmp_path / "state.npz").stat().st_size)
    assert 10 < (sizes[1] - sizes[0]) / 2000 < 50


@allow_untrained_model
def test_checkpoint_holds_scaled_weights_and_leaves_training_unchanged(tmp_path):
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras")
    model = train_model(build_model(), [checkpoint, ka.AdaLS()], epochs=2)
    for epochs in (1, 2):
        expected = train_model(build_model(), [ka.AdaLS()], epochs=epochs).get_weights()
        saved = keras.saving.load_model(tmp_path / f"{epochs}.keras")
        np.testing.assert_equal(saved.get_weights(), expected)
    np.testing.assert_equal(model.get_weights(), expected)
