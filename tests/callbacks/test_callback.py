import csv
import functools

import keras
import numpy as np
import pytest
from callbacks.fitting import (
    X_VAL,
    Y_VAL,
    X,
    Y,
    assert_same_weights,
    compile_model,
    create_fixed_callback,
    fit_model,
    flip_signs,
)
from helpers import (
    BACKEND,
    SOFT_LABELS,
    build_mlp,
    compute_ece,
    compute_soft_labels,
    to_numpy,
)
from scipy import special

import keras_aradals as ka
from keras_aradals.attacks import FastCarliniWagnerL2

BINS, VAL_BINS = np.arange(96) % 3, np.arange(90) % 3


def train_on_dense_labels(epoch_targets, weights=None, **loss_settings):
    """The reference: plain Keras on explicit soft labels, with one entry for each epoch."""
    model = compile_model(loss=keras.losses.CategoricalCrossentropy(True, **loss_settings))
    for targets in epoch_targets:
        y = compute_soft_labels(Y, targets, 3)
        fit_model(model, [], y=y, epochs=1, validation_data=None, sample_weight=weights)
    return model


@pytest.mark.core
def test_callback_reference_model_trains_as_on_dense_soft_labels():
    reference, attack = build_mlp(seed=5), FastCarliniWagnerL2()
    model = compile_model(build_mlp(3, "softmax"), "sparse_categorical_crossentropy")
    fit_model(model, [create_fixed_callback(reference_model=reference, attack=attack)])
    bins = ka.robustness_bins(ka.adversarial_robustness(reference, X, attack), 3)
    assert_same_weights(
        model, train_on_dense_labels([SOFT_LABELS.mean(), SOFT_LABELS[bins], SOFT_LABELS[bins]])
    )


def test_callback_model_in_training_is_ranked_on_snapshot():
    attack, model = FastCarliniWagnerL2(), compile_model()
    fit_model(model, [create_fixed_callback(attack=attack)])
    distances = ka.adversarial_robustness(train_on_dense_labels([SOFT_LABELS.mean()]), X, attack)
    targets = [
        SOFT_LABELS.mean(),
        SOFT_LABELS.mean(),
        SOFT_LABELS[ka.robustness_bins(distances, 3)],
    ]
    assert_same_weights(model, train_on_dense_labels(targets))


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:.*imaginary")
@pytest.mark.parametrize("is_tagged", [False, True])
def test_callback_given_bins_train_as_on_dense_soft_labels(is_tagged):
    loss = ka.losses.AdaptiveSmoothingCrossentropy(3, True, soft_labels=SOFT_LABELS)
    metric, callback = ka.metrics.ExpectedCalibrationError(from_logits=True), ka.ARAdaLS(alpha=0)
    model = compile_model(loss=loss, metrics=["accuracy", metric])
    weights, val_weights = (
        (np.linspace(0, 2, 96), np.linspace(0, 3, 90)) if is_tagged else (None, 1)
    )
    if is_tagged:
        y, validation = ka.with_bins(Y, BINS), (X_VAL, ka.with_bins(Y_VAL, VAL_BINS), val_weights)
        logs = fit_model(model, [callback], y=y, sample_weight=weights, validation_data=validation)
    else:
        validation = X_VAL, Y_VAL, VAL_BINS
        logs = fit_model(model, [callback], sample_weight=BINS, validation_data=validation)
    assert callback.soft_labels is loss.soft_labels
    assert_same_weights(model, train_on_dense_labels([SOFT_LABELS[BINS]] * 3, weights))
    probabilities = special.softmax(to_numpy(model(X_VAL)), axis=1)
    nll = -np.mean(val_weights * np.log(probabilities[range(90), Y_VAL]))
    assert logs["val_accuracy"][-1] == pytest.approx((probabilities.argmax(1) == Y_VAL).mean())
    assert logs["val_ece"][-1] == pytest.approx(compute_ece(probabilities, Y_VAL), abs=1e-5)
    assert logs["val_loss"][-1] == pytest.approx(nll, rel=1e-5)


@pytest.mark.once
def test_callback_replaced_train_function_raises():
    model = compile_model()
    replace = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: model.make_train_function(force=True)
    )
    with pytest.raises(ValueError, match=r"must pass through `model\.train_function`"):
        fit_model(model, [ka.ARAdaLS(3), replace])
    assert model.optimizer.iterations.numpy() == 1


@pytest.mark.once
def test_callback_loss_smoothing_and_reduction_are_kept():
    settings = {"label_smoothing": 0.1, "reduction": "mean_with_sample_weight"}
    model = compile_model(loss=keras.losses.CategoricalCrossentropy(True, **settings))
    weights, validation = np.linspace(1, 3, 96), (X_VAL, np.eye(3)[Y_VAL])
    callbacks = [create_fixed_callback([0.8])]
    fit_model(model, callbacks, y=np.eye(3)[Y], sample_weight=weights, validation_data=validation)
    assert_same_weights(model, train_on_dense_labels([0.8] * 3, weights, **settings))


def test_callback_hard_labels_with_regulariser_and_ignore_class_equal_plain_training():
    models, y = [build_mlp(), build_mlp()], np.where(np.arange(96) % 5, Y, -1)
    for model, callbacks in zip(models, ([], [ka.AdaLS(alpha=0)]), strict=True):
        model.layers[0].kernel.regularizer = keras.regularizers.L2(0.1)
        loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1)
        fit_model(compile_model(model, loss, loss_weights=0.5), callbacks, y=y)
    assert_same_weights(*models)


@pytest.mark.core
def test_callback_given_alpha_applies_published_rule_to_validation_bins():
    model, attack = compile_model(rate=0.0), FastCarliniWagnerL2()
    callback = ka.ARAdaLS(3, alpha=0.1, attack=attack)
    fit_model(model, [callback], epochs=4)
    probabilities = special.softmax(to_numpy(model(X_VAL)), axis=1)
    gaps = probabilities.max(axis=1) - (probabilities.argmax(axis=1) == Y_VAL)
    bins = ka.robustness_bins(ka.adversarial_robustness(model, X_VAL, attack), 3)
    bin_gaps = np.array([gaps[bins == index].mean() for index in range(3)])
    # Until the first ranking, after two epochs, all bins move together.
    expected = 1 - 0.1 * np.cumsum([np.full(3, gaps.mean()), *[bin_gaps] * 3], axis=0)
    history = callback.history
    np.testing.assert_allclose(history["soft_labels"], expected, atol=1e-5)
    np.testing.assert_allclose(
        history["confidence"][3] - history["accuracy"][3], bin_gaps, atol=1e-5
    )
    assert isinstance(callback.soft_labels, keras.Variable)


@pytest.mark.once
def test_callback_logs_reach_earlier_callbacks_and_respect_verbose(tmp_path, capsys):
    callback, model = ka.ARAdaLS(3, 0.5), compile_model()
    logs = fit_model(model, [keras.callbacks.CSVLogger(tmp_path / "log.csv"), callback])
    assert capsys.readouterr().out == ""
    with (tmp_path / "log.csv").open() as file:
        logged = [float(row["soft_label_mean"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(logged, np.mean(callback.history["soft_labels"], axis=1), rtol=1e-6)
    assert logs["val_confidence_gap"][0] > 0 and logs["soft_label_min"][0] < 1
    fit_model(model, [ka.ARAdaLS(3, 0.5)], verbose=1)
    assert "attacking the training samples" in capsys.readouterr().out


@pytest.mark.once
def test_callback_another_model_starts_afresh_and_one_epoch_warns():
    callback = ka.AdaLS(0.5)
    for _ in range(2):
        with pytest.warns(UserWarning, match="smoothed no label.*more epochs"):
            fit_model(compile_model(), [callback], epochs=1)
        assert callback.history["epoch"] == [0]
        gap = callback.history["confidence"][0] - callback.history["accuracy"][0]
        np.testing.assert_allclose(callback.history["soft_labels"][0], 1 - 0.5 * gap, atol=1e-6)


class WeightRecorder(keras.callbacks.Callback):
    """Keeps each epoch's predictions, and calls `action(model)` before the fourth epoch."""

    def __init__(self, action):
        super().__init__()
        self.action, self.logits = action, []

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 3:
            self.action(self.model)

    def on_epoch_end(self, epoch, logs=None):
        self.logits.append(to_numpy(self.model(X_VAL)))


def test_callback_diverged_run_returns_with_best_weights():
    # Six epochs rank the training samples in the fourth, so the attack meets NaN too.
    def diverge(model):
        model.set_weights([np.full_like(weight, np.nan) for weight in model.get_weights()])

    model, recorder = compile_model(), WeightRecorder(diverge)
    stopping = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
    callbacks = [ka.ARAdaLS(3), keras.callbacks.TerminateOnNaN(), stopping, recorder]
    logs = fit_model(model, callbacks, epochs=6)
    assert len(logs["loss"]) == 4 and np.isnan(logs["loss"][3]) and stopping.best_epoch == 2
    logits, best_logits = to_numpy(model(X_VAL)), recorder.logits[2]
    np.testing.assert_allclose(logits, best_logits * logits.std() / best_logits.std(), atol=1e-4)


@pytest.mark.parametrize("epochs", [6, 5], ids=["in validation", "in training"])
def test_callback_error_in_later_epoch_restores_best_weights(epochs):
    def attack(model_function, x):
        if len(x) and (epochs == 6 or np.isin(to_numpy(x)[:, 0], X[:, 0]).any()):
            raise MemoryError
        return -x

    model, recorder = compile_model(), WeightRecorder(lambda _: None)
    stopping = keras.callbacks.EarlyStopping("loss", 0, 9, mode="max", restore_best_weights=True)
    with pytest.raises(MemoryError):
        fit_model(model, [stopping, ka.ARAdaLS(3, attack=attack), recorder], epochs=epochs)
    np.testing.assert_array_equal(to_numpy(model(X_VAL)), recorder.logits[0])


def test_callback_refused_second_fit_changes_nothing():
    model, callback = compile_model(), ka.AdaLS()
    fit_model(model, [callback])
    weights = model.get_weights()
    for settings, message in [({"validation_data": None}, "has none"), ({"y": Y + 1}, "label 3")]:
        with pytest.raises(ValueError, match=message):
            fit_model(model, [callback], **settings)
        np.testing.assert_equal(model.get_weights(), weights)
    assert callback.history["epoch"] == [0, 1, 2]

    # The next accepted call continues from the unscaled weights.
    uninterrupted = compile_model()
    fit_model(uninterrupted, [ka.AdaLS()], epochs=4)
    fit_model(model, [callback], epochs=1)
    assert_same_weights(model, uninterrupted)


@pytest.mark.once
def test_callback_second_fit_after_enable_lora_trains():
    model, callback = compile_model(), ka.AdaLS()
    fit_model(model, [callback])
    model.layers[-1].enable_lora(2)
    fit_model(compile_model(model), [callback], epochs=1)
    assert np.abs(model.layers[-1].lora_kernel_b.numpy()).max() > 0
    assert callback.history["epoch"] == [0, 1, 2, 0]


@pytest.mark.once
def test_callback_distort_keeps_category_codes_and_positive_columns_valid():
    def create_table(x):
        return np.column_stack([np.exp(2 * x[:, :3]), np.digitize(x[:, 3], [-1, 0, 1])]).astype(
            "f4"
        )

    inputs = keras.Input((4,))
    codes = keras.layers.Embedding(4, 2)(inputs[:, 3])
    features = keras.layers.Concatenate()([keras.ops.log1p(inputs[:, :3]), codes])
    model = compile_model(keras.Model(inputs, keras.layers.Dense(3)(features)), rate=0.3)
    validation = create_table(X_VAL), Y_VAL
    logs = fit_model(model, [ka.AdaLS(distort=True)], create_table(X), validation_data=validation)
    assert logs["loss"][-1] < logs["loss"][0]


ADAPTIVE = {"loss": ka.losses.AdaptiveSmoothingCrossentropy(3, True)}
ONE_HOT = {"y": np.eye(3)[Y]}
INVALID_CALLS = {
    "no validation": ({}, {"validation_data": None}, "validation_split"),
    "never validates": ({}, {"validation_freq": 9}, "Lower `validation_freq`"),
    "few samples": ({}, {"validation_data": (X_VAL[:59], Y_VAL[:59])}, "60 for num_bins=3"),
    "few batches": ({}, {"validation_steps": 1, "validation_batch_size": 32}, "Received: 32"),
    "other loss": ({"loss": "mse"}, ONE_HOT, "need a cross-entropy"),
    "focal": ({"loss": keras.losses.CategoricalFocalCrossentropy()}, ONE_HOT, "need a cross-ent"),
    "logits as probabilities": ({"loss": "categorical_crossentropy"}, ONE_HOT, "from_logits=True"),
    "label too high": ({}, {"y": np.r_[Y[:-1], 3]}, "the label 3"),
    "validation label": ({}, {"validation_data": (X_VAL, Y_VAL - 1)}, "the label -1"),
    "bin too high": (ADAPTIVE, {"sample_weight": np.r_[BINS[:-1], 3]}, "the bin 3"),
    "weights as bins": (ADAPTIVE, {"sample_weight": BINS / 3}, "with_bins"),
    "no validation bins": (ADAPTIVE, {"sample_weight": BINS}, "validation data without bins"),
}


@pytest.mark.once
@pytest.mark.parametrize("name", INVALID_CALLS)
def test_callback_invalid_call_raises_in_first_epoch(name):
    compile_settings, fit_settings, message = INVALID_CALLS[name]
    model, callback = compile_model(**compile_settings), ka.ARAdaLS(3)
    with pytest.raises(ValueError, match=message):
        fit_model(model, [callback], **fit_settings)
    assert callback.history["epoch"] == [] and np.isfinite(to_numpy(model(X))).all()


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "attack"])
def test_callback_interrupt_leaves_ordinary_model(hook):
    calls = []

    def interrupt(*_, **__):
        calls.append(None)
        if len(calls) == 2 or hook == "attack":
            raise KeyboardInterrupt

    model = compile_model()
    callbacks = [create_fixed_callback(attack=interrupt)]
    if hook != "attack":
        callbacks.append(keras.callbacks.LambdaCallback(**{hook: interrupt}))
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, callbacks)
    clone = compile_model(keras.models.clone_model(model))
    clone.set_weights(model.get_weights())
    for trained in (model, clone):
        fit_model(trained, [], epochs=1, validation_data=None)
    assert_same_weights(model, clone)


@pytest.mark.core
@pytest.mark.skipif(BACKEND != "torch", reason="needs PyTorch's backend")
@pytest.mark.filterwarnings(
    "ignore:The .grad attribute", "ignore:Dynamo ", "ignore:.*_UnionGenericAlias"
)
def test_callback_torch_compile_traces_soft_loss_once(monkeypatch):
    import torch

    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    # Dynamo traces the step. Generating code for it would take a minute.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=record_graph))
    counts = []
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(len(graphs)))
    model = compile_model(jit_compile=True)
    callback = create_fixed_callback([0.8], attack=flip_signs)
    fit_model(model, [callback, count], validation_data=(X, Y))
    assert 0 < counts[1] == counts[2]
    assert_same_weights(model, train_on_dense_labels([0.8] * 3))
