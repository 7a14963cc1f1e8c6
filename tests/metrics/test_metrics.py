import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    build_linear_model,
    build_mlp,
    compute_ece,
    create_logits_loss,
    get_data_path,
    make_noisy_data,
    to_numpy,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import keras_aradals as ka
from keras_aradals import metrics
from keras_aradals.backend import native
from keras_aradals.math.reliability import find_top_class

METRIC_CLASSES = [getattr(metrics, name) for name in metrics.__all__]
ECE = metrics.ExpectedCalibrationError


def sample_outputs(num_samples=200, num_classes=4, seed=0):
    generator = np.random.default_rng(seed)
    logits = (3 * generator.normal(size=(num_samples, num_classes))).astype("float32")
    return (logits / 2 + generator.gumbel(size=logits.shape)).argmax(axis=1), logits


def sample_multilabel_outputs(num_samples):
    generator = np.random.default_rng(0)
    logits = generator.normal(-1, 2, (num_samples, 4)).astype("float32")
    return (generator.random(logits.shape) < special.expit(logits)).astype("float32"), logits


@pytest.fixture
def to_device(monkeypatch):
    """Convert arrays to tensors that the metrics read with the backend, as on an accelerator."""
    monkeypatch.setattr(native, "has_accelerator", lambda: True)
    return lambda *arrays: map(keras.ops.convert_to_tensor, arrays)


def compute_column_ece(probabilities, occurred):
    bins = np.minimum(probabilities * 15, 14).astype(int)
    return np.abs(np.bincount(bins, probabilities - occurred)).sum() / len(bins)


def compute_references(y, probabilities):
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    bins = np.minimum(confidence * 15, 14).astype(int)
    groups = [(confidence[bins == b], correct[bins == b]) for b in np.unique(bins)]
    order, one_hot = np.argsort(-confidence), np.eye(probabilities.shape[1])[y]
    debiased = sum(
        len(c) * ((c.mean() - a.mean()) ** 2 - a.mean() * (1 - a.mean()) / (len(c) - 1))
        for c, a in groups
        if len(c) > 1
    )
    return {
        "ece": compute_ece(probabilities, y),
        "mce": max(abs(c.mean() - a.mean()) for c, a in groups),
        "debiased_ece": max(debiased / len(y), 0) ** 0.5,
        "classwise_ece": np.mean(list(map(compute_column_ece, probabilities.T, one_hot.T))),
        "brier": np.square(probabilities - one_hot).sum(axis=1).mean(),
        "nll": -np.log(probabilities[range(len(y)), y]).mean(),
        "ace": np.abs((confidence - correct)[order].reshape(15, -1).mean(axis=1)).mean(),
        "aurc": np.mean(np.cumsum(~correct[order]) / np.arange(1, len(y) + 1)),
    }


def compute_multilabel_references(y, logits):
    p = special.expit(logits.astype(float))
    return compute_references(y.ravel().astype(int), np.c_[1 - p.ravel(), p.ravel()]) | {
        "brier": np.square(p - y).mean(),
        "classwise_ece": np.mean(list(map(compute_column_ece, p.T, y.T))),
    }


def assert_matches_references(results, expected):
    for name, value in results.items():
        tolerance = 3e-3 if name in ("ace", "aurc") else 1e-5
        assert float(value) == pytest.approx(expected[name], abs=tolerance), name


@pytest.mark.once
@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from([15, 3000]))
def test_metrics_random_outputs_match_references_within_bound(seed, num_samples):
    y, logits = sample_outputs(num_samples, seed=seed)
    expected = compute_references(y, special.softmax(logits.astype(float), axis=1))
    for metric in (metric_class(from_logits=True) for metric_class in METRIC_CLASSES):
        result = float(metric(y, logits))
        bound = metric.error_bound() if hasattr(metric, "error_bound") else 0
        assert abs(result - expected[metric.name]) <= bound + 2e-5, metric.name
        assert num_samples < 1000 or bound < 0.02


@pytest.mark.once
def test_error_bound_confidences_in_one_cell_holds():
    probabilities = np.array([[0.7 + 1e-6 * row, 0.3 - 1e-6 * row] for row in range(30)])
    y = (np.arange(30) >= 20).astype(int)
    expected = compute_references(y, probabilities)
    for metric in (metrics.AURC(), metrics.AdaptiveCalibrationError()):
        error = abs(float(metric(y, probabilities)) - expected[metric.name])
        assert 0.1 < error <= metric.error_bound()


@pytest.mark.skipif(BACKEND != "torch", reason="importing PyTorch is slow on other backends")
@pytest.mark.core
def test_ece_and_mce_match_torchmetrics():
    peer = pytest.importorskip("torchmetrics.functional.classification")
    y, logits = sample_outputs(2000)
    tensors = [keras.ops.convert_to_tensor(v) for v in (special.softmax(logits, axis=1), y)]
    for metric_class, norm in ((ECE, "l1"), (metrics.MaximumCalibrationError, "max")):
        expected = float(peer.multiclass_calibration_error(*tensors, 4, 15, norm))
        assert float(metric_class()(*tensors[::-1])) == pytest.approx(expected, abs=1e-5)


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cifar10_resnet20", (0.03896, 0.28152, 0.11870)),
        ("cifar10_vgg19_bn", (0.04999, 0.35189, 0.11137)),
        ("cifar100_resnet20", (0.10339, 1.22526, 0.44525)),
    ],
)
def test_metrics_published_outputs_match_references(name, expected):
    data = np.load(get_data_path(f"outputs/{name}.npz"))
    classes = (ECE, metrics.NegativeLogLikelihood, metrics.BrierScore)
    results = [float(cls(from_logits=True)(data["labels"], data["logits"])) for cls in classes]
    np.testing.assert_allclose(results, expected, atol=1e-5)


@pytest.mark.once
def test_ece_published_imagenet_confidences_match_reference():
    data, metric = np.load(get_data_path("outputs/imagenet_resnet101_top1.npz")), ECE()
    for rows in np.split(np.arange(50_000), 10):
        confidence = data["confidence"][rows].astype("float32")
        probabilities = np.repeat((1 - confidence[:, None]) / 999, 1000, axis=1)
        probabilities[range(5000), data["predicted"][rows]] = confidence
        metric.update_state(data["labels"][rows], probabilities)
    assert float(metric.result()) == pytest.approx(0.04917, abs=1e-5)


@pytest.mark.core
def test_metrics_small_inputs_give_exact_values():
    assert float(ECE()([1, 1], [[0.3], [0.7]])) == pytest.approx(0.2)
    assert float(ECE()([1, 1], [0.3, 0.7])) == pytest.approx(0.2)
    assert float(metrics.BrierScore()([1, 1], [[0.3], [0.7]])) == pytest.approx(0.29)
    assert float(metrics.AURC()([1, 0], [[0.9, 0.1], [0.6, 0.4]])) == pytest.approx(0.75)
    # On a tie, the first class is the prediction.
    assert float(ECE()([1], [[0.4, 0.4, 0.2]])) == pytest.approx(0.4)


@pytest.mark.once
@given(st.integers(0, 10**6), st.sampled_from([2, 10, 32, 33]))
def test_find_top_class_with_ties_matches_argmax(seed, num_classes):
    scores = np.random.default_rng(seed).integers(-2, 3, (5000, num_classes)).astype("float32")
    expected = [scores.argmax(axis=1), scores.max(axis=1)]
    np.testing.assert_array_equal(find_top_class(scores), expected)


@pytest.mark.core
def test_ece_sums_beyond_float32_precision_stay_exact(to_device):
    half_precision = np.tile(np.float16([0.9, 0.1]), (3000, 1))
    expected = 1 - float(np.float16(0.9))
    assert float(ECE()(np.zeros(3000), half_precision)) == pytest.approx(expected, rel=1e-5)
    metric, size = ECE(), 2**20
    arguments = np.ones(size, "int32"), np.full((size, 1), 0.9, "float32"), np.full(size, 17.0)
    assert float(metric(*to_device(*arguments))) == pytest.approx(0.1, rel=1e-5)
    for _ in range(5):
        metric.update_state([0], [[0.9]])
    assert sum(float(v.numpy()[0].sum()) for v in metric.variables[1:]) == 17 * size + 5


@pytest.mark.core
def test_metric_variables_keep_released_order_and_shapes():
    shapes = {"ece": (3, 15), "mce": (3, 15), "debiased_ece": (4, 15), "classwise_ece": (61,)}
    shapes |= {"ace": (2, 2048), "aurc": (3, 2048), "brier": (2, 1), "nll": (2, 1)}
    for metric in (metric_class(from_logits=True) for metric_class in METRIC_CLASSES):
        metric.update_state(*sample_outputs(5))
        expected = [("faults", (2,))]
        expected += [(name, shapes[metric.name]) for name in ("sums", "rounded_off")]
        assert [(v.name, tuple(v.shape)) for v in metric.variables] == expected


@pytest.mark.once
@pytest.mark.parametrize("metric_class", METRIC_CLASSES)
def test_metric_equivalent_inputs_give_equal_values(metric_class, to_device):
    y, logits = sample_outputs(24)
    probabilities, one_hot = special.softmax(logits, axis=1), np.eye(4)[y]
    padded = np.r_[probabilities, np.full((1, 4), np.nan, "float32")]
    streamed = metric_class()
    assert float(streamed.result()) == 0
    streamed(y[::-1], probabilities)
    streamed.reset_state()
    streamed.update_state(y[:12], probabilities[:12])
    results = [
        streamed(y[12:], probabilities[12:]),
        metric_class()(y[:, None], probabilities),
        metric_class()(y.astype("uint8"), probabilities),
        metric_class()(ka.with_bins(y, y), probabilities),
        metric_class()(one_hot, probabilities),
        metric_class()(0.9 * one_hot + 0.025, probabilities),
        metric_class()(*to_device(one_hot, probabilities)),
        metric_class()(y.reshape(2, 3, 4), probabilities.reshape(2, 3, 4, 4), [3, 3]),
        metric_class(ignore_class=255)(*to_device(np.r_[y, 255], padded)),
        metric_class(ignore_class=255)(np.r_[y, 255], padded),
        metric_class()(np.r_[y, 0], padded, np.r_[np.ones(24), 0]),
        keras.metrics.get(keras.metrics.serialize(metric_class(from_logits=True)))(y, logits),
    ]
    expected = float(metric_class()(y, probabilities))
    np.testing.assert_allclose(list(map(float, results)), expected, atol=1e-5)
    assert np.isnan(float(metric_class()(np.r_[y, 0], padded)))


@pytest.mark.once
def test_ece_weighted_blocks_equal_repeated_rows(monkeypatch):
    (y, logits), repeats = sample_outputs(40), np.arange(40) % 3
    monkeypatch.setattr(ka.metrics.base, "_BLOCK_SCORES", 40)
    probabilities = special.softmax(logits, axis=1)
    expected = compute_ece(probabilities.repeat(repeats, axis=0), y.repeat(repeats))
    assert float(ECE()(y, probabilities, repeats)) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(ValueError, match="not a class"):
        ECE()(np.r_[y[1:], 4], probabilities)


@pytest.mark.once
def test_metrics_calibrated_sigmoids_are_read_as_multilabel():
    y, logits = sample_multilabel_outputs(6000)
    expected = compute_multilabel_references(y, logits)
    assert expected["ece"] < 0.01
    for from_logits, outputs in ((True, logits), (False, special.expit(logits))):
        instances = [metric_class(from_logits=from_logits) for metric_class in METRIC_CLASSES]
        assert_matches_references({m.name: m(y, outputs) for m in instances}, expected)
    missing = np.r_[y, -np.ones((5, 4))], np.r_[logits, logits[:5]]
    result = ECE(from_logits=True, task="multilabel", ignore_class=-1)(*missing)
    assert float(result) == pytest.approx(expected["ece"], abs=1e-6)


@pytest.mark.core
@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_metrics_in_compiled_fit_match_references(task):
    if task == "multiclass":
        (y, logits), loss = sample_outputs(90), create_logits_loss()
        expected = compute_references(y, special.softmax(logits.astype(float), axis=1))
    else:
        (y, logits), loss = sample_multilabel_outputs(90), keras.losses.BinaryCrossentropy(True)
        # The first and the last batch could be one-hot labels of a multiclass task.
        y[:30] = y[60:] = np.eye(4)[np.arange(30) % 4]
        expected = compute_multilabel_references(y, logits)
    model, compiled = (
        build_linear_model(np.eye(4)),
        [cls(from_logits=True) for cls in METRIC_CLASSES],
    )
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=compiled, jit_compile=BACKEND != "torch")
    stoppers = [keras.callbacks.EarlyStopping(metric.name) for metric in compiled]
    history = model.fit(logits, y, 30, 5, 0, stoppers, shuffle=False).history
    assert len(history["loss"]) == 2 and all(stopper.monitor_op(0, 1) for stopper in stoppers)
    assert_matches_references({name: history[name][-1] for name in expected}, expected)


@pytest.mark.core
def test_ece_padded_tokens_are_excluded():
    generator = np.random.default_rng(0)
    x, y = generator.integers(0, 5, (16, 6)), generator.integers(0, 3, (16, 6))
    layers = [keras.layers.Embedding(5, 4, mask_zero=True), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers])
    model.compile(
        keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy", metrics=[ECE(), "acc"]
    )
    probabilities = to_numpy(model(x))
    expected = compute_ece(probabilities[x > 0], y[x > 0])
    history = model.fit(x, y, 8, validation_data=(x, y), verbose=0).history
    assert history["val_ece"][0] == pytest.approx(expected, abs=1e-5)
    # JAX's training step drops the mask for every metric, so Keras's accuracy shows what counts.
    is_correct = probabilities.argmax(axis=-1) == y
    assert is_correct[x > 0].mean() != pytest.approx(is_correct.mean())
    counts_padding = BACKEND == "jax" and history["acc"][0] == pytest.approx(is_correct.mean())
    rows = x >= 0 if counts_padding else x > 0
    assert history["ece"][0] == pytest.approx(compute_ece(probabilities[rows], y[rows]), abs=1e-5)


@pytest.mark.core
def test_ece_invalid_input_raises_and_keeps_state():
    metric = ECE()
    metric.update_state([0], [[0.9, 0.1]])
    for y, outputs, message in [
        ([0], [[3.0, -1]], "from_logits=True"),
        ([[1, 0]], [[3.0, -1]], "from_logits=True"),
        ([0], [[0.9, 0.8]], "multilabel"),
        ([2], [[0.5, 0.5]], "ignore_class"),
        ([2**32], [[0.5, 0.5]], "ignore_class"),
        ([[[1, 1], [0, 0]]], [[[0.5, 0.5], [0.5, 0.5]]], "binary mask"),
        ([0, 1], [[0.5, 0.5]], "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            metric.update_state(y, outputs)
    assert float(metric.result()) == pytest.approx(0.1)
    with pytest.raises(ValueError, match="multi-label"):
        ECE(from_logits=True, task="multiclass")(*sample_multilabel_outputs(20))
    model = build_mlp()
    model.compile("sgd", create_logits_loss(), metrics=[ECE()])
    with pytest.raises(ValueError, match="from_logits=True"):
        model.fit(*make_noisy_data(), verbose=0)


@pytest.mark.once
def test_prediction_variance_two_runs_gives_sample_variance():
    runs = [[[0.6, 0.3, 0.1]], [[0.4, 0.5, 0.1]]]
    assert ka.prediction_variance(runs) == pytest.approx(0.04)
    assert ka.prediction_variance(runs, classes="top") == pytest.approx(0.02)
    for invalid, message in [(runs[:1], "two runs"), (np.array(runs) * 5, "softmax")]:
        with pytest.raises(ValueError, match=message):
            ka.prediction_variance(invalid)
