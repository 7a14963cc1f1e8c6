"""Each new pair of a model and an attack is compiled, so tests share models where they can."""

import functools
import gc
import weakref

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    build_linear_model,
    build_mlp,
    get_data_path,
    make_noisy_data,
    only_tensorflow,
)
from hypothesis import example, given
from hypothesis import strategies as st
from keras import layers, ops
from scipy import optimize

import keras_aradals as ka
from keras_aradals.attacks import CarliniWagnerL2, FastCarliniWagnerL2
from keras_aradals.attacks.attacked_model import AttackedModel
from keras_aradals.attacks.base import attack_dataset
from keras_aradals.attacks.queue import AttackQueue
from keras_aradals.attacks.ranking import RankingAttack
from keras_aradals.backend import native

once, core = pytest.mark.once, pytest.mark.core
SHORT_CARLINI_WAGNER = functools.partial(
    CarliniWagnerL2, steps=200, search_steps=8, initial_constant=0.1
)
WEIGHTS = np.random.default_rng(0).normal(size=(6, 2))


@functools.cache
def get_cached_model(shape, activation):
    return build_linear_model(np.ones(shape), activation=activation)


def get_linear_model(weights, bias=0.0, activation=None):
    """Return the one linear model of this shape, with new weights."""
    model = get_cached_model(np.shape(weights), activation)
    model.set_weights([np.array(weights, float), bias + np.zeros(np.shape(weights)[1])])
    return model


def compute_linear_distances(weights, bias, x):
    """Return the distance from each row of `x` to the nearest boundary of a linear softmax."""
    logits = x @ weights + bias
    norms = np.linalg.norm(weights.T[logits.argmax(axis=1)][:, None] - weights.T, axis=2)
    margins = logits.max(axis=1, keepdims=True) - logits
    return np.where(norms > 0, margins / np.maximum(norms, 1e-30), np.inf).min(axis=1)


def assert_distances(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0.01, atol=1e-4)


def assert_flipped(model, x, result):
    before, after = (model.predict_on_batch(v).argmax(axis=1) for v in (x, result.adversarial))
    np.testing.assert_array_equal(before != after, result.success)
    norms = np.linalg.norm((result.adversarial - x).reshape(len(x), -1), axis=1)
    np.testing.assert_allclose(norms[result.success], result.distance[result.success], rtol=1e-4)


@pytest.mark.parametrize("create_attack", [FastCarliniWagnerL2, CarliniWagnerL2])
def test_attack_linear_model_matches_closed_form(create_attack):
    model, x = get_linear_model(WEIGHTS, [0.5, 0]), make_noisy_data(16)[0]
    result = create_attack(batch_size=16)(model, x)
    expected = compute_linear_distances(WEIGHTS, [0.5, 0], x)
    # The published attack's resolution is a fraction of its learning rate.
    np.testing.assert_allclose(result.distance, expected, rtol=0.01, atol=1e-3)
    assert_flipped(model, x, result)


@once
@given(st.integers(0, 10**6))
def test_fast_attack_all_rivals_matches_closed_form(seed):
    random = np.random.default_rng(seed)
    weights = random.normal(size=(6, 5)) * random.lognormal(size=5)
    bias, x = random.normal(size=5), make_noisy_data(20, seed=seed)[0]
    attack = FastCarliniWagnerL2(rivals=4, batch_size=8)
    distances = ka.adversarial_robustness(get_linear_model(weights, bias), x, attack)
    assert_distances(distances, compute_linear_distances(weights, bias, x))


@once
def test_fast_attack_steep_third_class_finds_nearest_boundary():
    model = get_linear_model([[0, 0.1, 0], [0, 0, 10]], [2, 1, 0])
    assert_distances(ka.adversarial_robustness(model, np.zeros((1, 2))), [0.2])


@core
@given(st.integers(0, 10**6))
@example(1)  # Two labels' boundaries lie within 0.3% of each other.
def test_fast_attack_multilabel_finds_nearest_label(seed):
    random = np.random.default_rng(seed)
    weights = random.normal(size=(6, 4)) * random.lognormal(size=4)
    bias, x = random.normal(size=4), make_noisy_data(12, seed=seed)[0]
    model = get_linear_model(weights, bias, "sigmoid")
    result = FastCarliniWagnerL2(rivals=4, batch_size=8)(model, x)
    logits = x @ weights + bias
    assert_distances(result.distance, (abs(logits) / np.linalg.norm(weights, axis=0)).min(axis=1))
    assert ((result.adversarial @ weights + bias > 0) != (logits > 0)).any(axis=1).all()


@once
def test_attacks_multilabel_logits_follow_task_or_loss():
    weights, x = np.eye(600, 3), make_noisy_data(8, 600)[0]
    model, expected = build_linear_model(weights), abs(x[:, :3]).min(axis=1)
    result = attack_dataset(AttackQueue(RankingAttack(), model, task="multilabel"), x, 0)
    assert_distances(result.distance, expected)
    assert_distances(result.margin, expected)

    def flip_first_label(model_fn, x):
        return x - 2 * model_fn(x)[:, :1] * ops.convert_to_tensor(weights[:, 0], "float32")

    model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    assert_distances(ka.adversarial_robustness(model, x, flip_first_label), 2 * abs(x[:, 0]))


@core
@pytest.mark.parametrize("head", ["argument", "layer", "operation", "sigmoid"])
def test_attacked_model_saturated_head_returns_exact_logits(head):
    weights, inputs = np.array([[1.0, -1.0], [0.5, 0.5]]), keras.Input((2,))
    if head == "argument":
        model = build_linear_model(weights, activation="softmax")
    elif head == "sigmoid":
        model = build_linear_model(weights[:, 1:] - weights[:, :1], activation="sigmoid")
    else:
        softmax = layers.Softmax() if head == "layer" else ops.softmax
        model = keras.Model(inputs, softmax(build_linear_model(weights)(inputs)))
    x, values = np.float32([[150, 1], [-0.1, 3]]), native.copy_weights(model.variables, None)
    logits = AttackedModel(model, values, x).compute_logits(values, [], ops.convert_to_tensor(x))
    np.testing.assert_allclose(np.diff(native.to_local_array(logits))[:, 0], [-300, 0.2], 1e-5)


@pytest.mark.parametrize(
    "create_attack", [pytest.param(FastCarliniWagnerL2, marks=once), SHORT_CARLINI_WAGNER]
)
def test_attack_box_constraint_holds_in_any_unit(create_attack):
    random = np.random.default_rng(1)
    weights, fractions = random.normal(size=(12, 2)), random.choice([0, 0.4, 0.6, 1], (4, 12))
    distances = []
    for low, high in [(-127.5, 127.5), (0, 1)]:
        width, attack = high - low, create_attack(bounds=(low, high), batch_size=4)
        model = get_linear_model(weights / width, -low / width * weights.sum(axis=0))
        result = attack(model, (low + width * fractions).astype("float32"))
        assert result.success.all()
        assert low <= result.adversarial.min() <= result.adversarial.max() <= high
        distances.append(result.distance / width)
    np.testing.assert_allclose(*distances, rtol=0.02)

    # Class 1 now needs a sum above 13, which is outside the box.
    x = fractions.astype("float32")
    result = attack(get_linear_model([[0, 1]] * 12, [13, 0]), x)
    assert not result.success.any() and np.isposinf(result.distance).all()
    np.testing.assert_array_equal(result.adversarial, x)


def test_fast_attack_tight_box_matches_quadratic_program():
    random = np.random.default_rng(0)
    normal, x = random.lognormal(size=30), random.choice([0.7, 0.95, 1], (6, 30)).astype("float32")
    bias = 0.99 * normal.sum()
    model = get_linear_model(np.stack([0 * normal, normal], 1), [bias, 0])
    result = FastCarliniWagnerL2((0, 1), batch_size=4)(model, x)
    for row, distance in zip(x.astype(float), result.distance, strict=True):
        optimum = optimize.minimize(
            lambda point, row=row: ((point - row) ** 2).sum(),
            row,
            bounds=[(0, 1)] * 30,
            constraints={"type": "ineq", "fun": lambda point: point @ normal - bias},
        )
        assert_distances(distance, optimum.fun**0.5)


@once
def test_attack_batch_size_and_input_rank_do_not_change_result():
    random, shape = np.random.default_rng(0), (2, 4, 4, 3)
    model = build_linear_model(random.normal(size=(np.prod(shape), 3)), shape=shape)
    x = random.normal(size=(5, *shape)).astype("float32")
    small, large = (FastCarliniWagnerL2(batch_size=size)(model, x) for size in (4, 16))
    assert small.adversarial.shape == x.shape and small.success.all()
    np.testing.assert_allclose(small.distance, large.distance, rtol=2e-3)


@once
def test_attack_many_pools_keeps_sample_order():
    model, x = get_linear_model(WEIGHTS), make_noisy_data(600)[0]
    attack, buffer = FastCarliniWagnerL2(batch_size=16), np.empty((60, 6), "float32")

    def generate_batches():
        for batch in np.split(x, 10):
            buffer[:] = batch
            # The labels are wrong for some samples, and must be ignored.
            yield buffer, np.zeros(60)

    for data in (x, x.astype(float).tolist(), generate_batches()):
        assert_distances(attack(model, data).distance, compute_linear_distances(WEIGHTS, 0, x))


@core
def test_queue_tensor_batches_stay_on_device(monkeypatch):
    model, x = get_linear_model(WEIGHTS), make_noisy_data(600)[0]
    queue = AttackQueue(FastCarliniWagnerL2(batch_size=16), model, keep_points=True)
    first, *batches = map(ops.convert_to_tensor, np.split(x, [10, 110, 210, 580]))
    results = list(queue.add(first))
    shapes, to_local_array = [], native.to_local_array
    monkeypatch.setattr(
        native, "to_local_array", lambda v: shapes.append(tuple(v.shape)) or to_local_array(v)
    )
    for batch in batches:
        results += queue.add(batch)
    results += queue.flush()
    distances = np.concatenate([result.distance for result in results])
    assert_distances(distances, compute_linear_distances(WEIGHTS, 0, x))
    # Only the four fields of each pool's result were read.
    assert shapes == [(257,), (257,), (257,), (257, 6)] * len(results)


@once
@pytest.mark.parametrize(
    ("activation", "cases"),
    [("relu", [(1, -3, 1, 4)]), ("tanh", [(5, -6, 0, 1.2), (50, -100, 0, 2)])],
)
def test_fast_attack_flat_or_saturated_region_finds_boundary(activation, cases):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1, activation), layers.Dense(2)])
    normal, x = np.array([[0.6], [-0.8], [0]]), np.float32([[0, 0, 0], [0.1, 0.1, 1]])
    for scale, offset, threshold, boundary in cases:
        model.set_weights(list(map(np.array, (scale * normal, [offset], [[0, 1]], [threshold, 0]))))
        result = FastCarliniWagnerL2()(model, x)
        assert_flipped(model, x, result)
        np.testing.assert_allclose(result.distance, boundary - x @ normal[:, 0], rtol=0.05)


def test_attack_new_weights_need_no_retracing_and_model_is_released():
    calls = []

    class CallCounter(layers.Layer):
        def call(self, x):
            calls.append(1)
            return x

    model, call_counts = keras.Sequential([keras.Input((6,)), CallCounter(), layers.Dense(2)]), []
    for seed in range(8):
        weights, x = np.random.default_rng(seed).normal(size=(6, 2)), make_noisy_data(3 + seed)[0]
        model.set_weights([weights, np.zeros(2)])
        distances = ka.adversarial_robustness(model, x)
        assert_distances(distances, compute_linear_distances(weights, 0, x))
        call_counts.append(len(calls))
    assert BACKEND == "torch" or len(set(call_counts)) == 1
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@core
def test_attack_dropout_and_batch_normalization_run_in_inference_mode():
    stack = [layers.Dense(16, "relu"), layers.BatchNormalization(), layers.Dropout(0.5)]
    model, x = (
        keras.Sequential([keras.Input((6,)), *stack, layers.Dense(3)]),
        make_noisy_data(20)[0],
    )
    expected_values = [variable.numpy() for variable in model.variables]
    first, second = (FastCarliniWagnerL2(batch_size=32)(model, x) for _ in range(2))
    assert first.success.all()
    assert_flipped(model, x, first)
    np.testing.assert_array_equal(first.distance, second.distance)
    for variable, expected in zip(model.variables, expected_values, strict=True):
        np.testing.assert_array_equal(variable.numpy(), expected)


@core
@pytest.mark.parametrize("form", ["functional", "sequential", "nested"])
def test_attack_uint8_input_measures_distance_in_pixel_values(form):
    weights, x = np.tile(WEIGHTS, (100, 1)), np.random.default_rng(0).integers(0, 256, (4, 600))
    inputs = keras.Input((600,), dtype="uint8")
    model = keras.Model(inputs, build_linear_model(weights)(layers.Rescaling(1 / 255)(inputs)))
    if form != "functional":
        stack = [model] if form == "nested" else model.layers[1:]
        model = keras.Sequential([keras.Input((600,), dtype="uint8"), *stack])
    distances = ka.adversarial_robustness(model, x.astype("uint8"), RankingAttack())
    assert_distances(distances, compute_linear_distances(weights, 0, x))
    assert inputs.dtype == "uint8"


@pytest.mark.parametrize("dtype", [pytest.param("int32", marks=core), "float32"])
def test_attack_tokens_measures_distance_at_embedding(dtype):
    random, embedding = np.random.default_rng(0), layers.Embedding(9, 3)
    weights, tokens = random.normal(size=(12, 2)), random.integers(0, 9, (7, 4))
    head = build_linear_model(weights, shape=(4, 3))
    model = keras.Sequential([keras.Input((4,), dtype=dtype), embedding, head])
    vectors = embedding.get_weights()[0][tokens].reshape(7, -1)
    distances = ka.adversarial_robustness(model, tokens.astype(dtype))
    assert_distances(distances, compute_linear_distances(weights, 0, vectors))


@core
def test_callable_attack_result_is_verified():
    model, x = get_linear_model([[1, -1], [0, 0]]), np.float32([[0.5, 0], [2, 0], [-1, 0]])
    shift = ops.convert_to_tensor([1.0, 0.0])
    distances = ka.adversarial_robustness(model, x, lambda model_fn, x: x - shift)
    assert distances.tolist() == [1, np.inf, np.inf]
    with pytest.raises(ValueError, match="only `x_adv`"):
        ka.adversarial_robustness(model, x, lambda model_fn, x: (x, x))


@core
@pytest.mark.skipif(BACKEND == "jax", reason="CleverHans's JAX attacks need jax.experimental.stax")
def test_callable_attack_cleverhans_flips_samples_within_budget():
    package = f"cleverhans.{'tf2' if BACKEND == 'tensorflow' else BACKEND}.attacks"
    fgm = pytest.importorskip(f"{package}.fast_gradient_method").fast_gradient_method
    pgd = pytest.importorskip(f"{package}.projected_gradient_descent").projected_gradient_descent
    model, x = get_linear_model(WEIGHTS, activation="softmax"), make_noisy_data(40)[0]
    expected = np.where(compute_linear_distances(WEIGHTS, 0, x) < 0.7, 0.7, np.inf)
    for attack in (
        lambda model_fn, x: fgm(model_fn, x, 0.7, 2),
        lambda model_fn, x: pgd(model_fn, x, 0.7, 0.2, 8, 2, rand_init=False),
    ):
        np.testing.assert_allclose(ka.adversarial_robustness(model, x, attack), expected, rtol=1e-4)


def test_attack_accelerator_code_path_matches_closed_form(monkeypatch):
    monkeypatch.setattr(native, "has_accelerator", lambda: True)
    x = make_noisy_data()[0]
    result = FastCarliniWagnerL2()(build_linear_model(WEIGHTS), x)
    assert_distances(result.distance, compute_linear_distances(WEIGHTS, 0, x))


@only_tensorflow
def test_attack_layer_without_xla_kernel_runs_unfused():
    import tensorflow as tf

    class HostLayer(layers.Layer):
        def call(self, x):
            return x + tf.reshape(tf.numpy_function(lambda: np.float32(0), [], "float32"), ())

    head = build_linear_model([[1, -1], [0, 0]])
    model = keras.Sequential([keras.Input((2,)), HostLayer(), head])
    assert_distances(ka.adversarial_robustness(model, np.array([[2.0, 0]])), [2])


@once
@pytest.mark.parametrize("num_columns", [1, 3])
def test_fast_attack_tight_flips_hold_at_another_batch_size(num_columns):
    # At a sigmoid's boundary both logits are near 0, and the terms that sum to them are not.
    model, x = build_mlp(num_columns, features=200, width=64), make_noisy_data(128, 200)[0]
    result = FastCarliniWagnerL2(steps=30, tolerance=1e-4, batch_size=128)(model, x)
    rows = np.concatenate([x, result.adversarial])[:, None]
    logits = np.concatenate([model.predict_on_batch(row) for row in rows])
    before, after = np.split(logits[:, 0] > 0 if num_columns == 1 else logits.argmax(axis=1), 2)
    assert result.success.all() and (before != after).all()


@once
def test_fast_attack_trained_resnet_flips_noise_images():
    model = keras.saving.load_model(get_data_path("models/resnet8.keras"))
    x = np.random.default_rng(0).random((8, 32, 32, 3), np.float32)
    result = FastCarliniWagnerL2((0, 1), batch_size=8)(model, x)
    assert result.success.all() and result.gradients.mean() < 12
    assert_flipped(model, x, result)


@once
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.full((2, 6), -2.0), "attack": FastCarliniWagnerL2((0, 1))}, "from -2 to -2"),
        ({"x": np.full((2, 6), np.nan)}, "must be finite"),
        ({"x": np.zeros((0, 6))}, "no samples"),
        ({"attack": CarliniWagnerL2}, "attack object"),
        ({"from_logits": False}, "from_logits=True"),
        ({"task": "multi-label"}, "Did you mean multilabel"),
        ({"model": "model.keras"}, "Keras model"),
    ],
)
def test_adversarial_robustness_invalid_argument_raises(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ka.adversarial_robustness(**{"model": build_mlp(), "x": make_noisy_data()[0]} | arguments)


@once
def test_adversarial_robustness_segmentation_model_raises():
    model = keras.Sequential([keras.Input((4, 4, 1)), layers.Conv2D(3, 1)])
    with pytest.raises(ValueError, match=r"segmentation outputs of shape \(samples, 4, 4, 3\)"):
        ka.adversarial_robustness(model, np.zeros((2, 4, 4, 1)))


@once
def test_attack_invalid_settings_raise():
    with pytest.raises(ValueError, match="the lower first"):
        FastCarliniWagnerL2((1, 0))
    with pytest.raises(ValueError, match="at least 1"):
        CarliniWagnerL2(steps=0)


@pytest.mark.parametrize(
    "options", [{}, {"pool_size": (3, 2)}, {"padding": "same"}, {"strides": 1}]
)
def test_attacked_model_max_pooling_keeps_logits_and_gradient(options):
    stack = [layers.MaxPooling2D(**options), layers.Flatten(), layers.Dense(3)]
    model = keras.Sequential([keras.Input((7, 5, 2)), *stack])
    x = np.random.default_rng(0).normal(size=(2, 7, 5, 2)).astype("float32")
    weights = native.copy_weights(model.variables, None)
    attacked_model = AttackedModel(model, weights, x)

    def compute_attacked_logits(x):
        return attacked_model.compute_logits(weights, [], attacked_model.flatten_inputs([x]))

    actual, expected = (
        native.compute_input_gradient(lambda x, f=f: (f(x),) * 2, ops.convert_to_tensor(x))
        for f in (compute_attacked_logits, model)
    )
    for first, second in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*map(native.to_local_array, (first, second)), atol=1e-6)
