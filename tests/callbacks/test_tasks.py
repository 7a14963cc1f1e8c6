"""The callback on multi-label, segmentation and token tagging models."""

import keras
import numpy as np
import pytest
from callbacks.fitting import (
    allow_untrained_model,
    assert_same_weights,
    compile_model,
    create_fixed_callback,
    fit_model,
    read_stored_bins,
)
from helpers import (
    SOFT_LABELS,
    build_linear_model,
    build_mlp,
    create_logits_loss,
    make_noisy_data,
    to_numpy,
)
from keras import layers, ops
from scipy import special

import keras_aradals as ka
from keras_aradals.attacks import FastCarliniWagnerL2
from keras_aradals.callbacks.records import sample_predictions
from keras_aradals.callbacks.soft_loss import sample_hard_labels
from keras_aradals.data.batches import to_tensors
from keras_aradals.tasks.inference import infer_task

RANDOM = np.random.default_rng(0)
ROWS = make_noisy_data(120)[0]
TAGS = np.float32(ROWS[:, :4] + 0.5 * RANDOM.normal(size=(120, 4)) > 0.5)
IMAGES = RANDOM.normal(size=(12, 20, 20, 3)).astype("float32")
MASKS = (IMAGES + 0.5 * RANDOM.normal(size=IMAGES.shape)).argmax(axis=-1).astype("int32")
MASKS[:, :3] = 255


def fit_on(model, callbacks, x, y, **settings):
    return fit_model(model, callbacks, x, y, validation_data=(x, y), **settings)


def build_segmenter(classes=3, activation=None):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input((20, 20, 3)), layers.Conv2D(classes, 1, activation=activation)]
    )


def compute_dice_and_crossentropy(y_true, y_pred):
    labels = ops.one_hot(ops.cast(ops.where(ops.equal(y_true, 255), 3, y_true), "int32"), 4)[
        ..., :3
    ]
    overlap = 2 * ops.sum(labels * y_pred) / ops.sum(labels + y_pred)
    return 1 - overlap - ops.mean(labels * ops.log(y_pred + 1e-7))


def compute_weighted_crossentropy(y_true, logits):
    losses = ops.where(ops.equal(y_true, 1), 3 * ops.softplus(-logits), ops.softplus(logits))
    return ops.mean(losses, axis=-1)


def build_tagger():
    keras.utils.set_random_seed(0)
    stack = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(3)]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *stack])


TOKENS = RANDOM.integers(1, 9, (40, 5), np.int32) * (np.arange(5) < RANDOM.integers(1, 6, (40, 1)))
FOCAL = keras.losses.BinaryFocalCrossentropy(from_logits=True)
IGNORING = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=255)
# The model, its loss, the data and the callback's settings.
SETUPS = {
    "multi-label": (lambda: build_mlp(4, "sigmoid"), "binary_crossentropy", ROWS, TAGS, {}),
    "focal": (lambda: build_mlp(4), FOCAL, ROWS, TAGS, {}),
    "weighted": (lambda: build_mlp(4), compute_weighted_crossentropy, ROWS, TAGS, {}),
    "ignored pixels": (build_segmenter, IGNORING, IMAGES, MASKS, {}),
    "Dice": (
        lambda: build_segmenter(3, "softmax"),
        compute_dice_and_crossentropy,
        IMAGES,
        MASKS,
        {"ignore_class": 255},
    ),
    "binary mask": (
        lambda: build_segmenter(1, "sigmoid"),
        "binary_crossentropy",
        IMAGES,
        np.float32(MASKS == 0)[..., None],
        {},
    ),
    "padded tokens": (build_tagger, create_logits_loss(), TOKENS, TOKENS % 3, {}),
}
CASES = [
    pytest.param(
        name, marks=pytest.mark.core if name in ("focal", "ignored pixels") else pytest.mark.once
    )
    for name in SETUPS
]


@allow_untrained_model
@pytest.mark.parametrize("name", CASES)
def test_callback_default_on_each_task_trains_and_scales_logits(name):
    """Short runs keep hard labels, so only the scale of the last layer differs from plain."""
    build_model, loss, x, y, settings = SETUPS[name]
    plain, model = (compile_model(build_model(), loss, rate=1.0) for _ in range(2))
    expected = fit_on(plain, [], x, y, epochs=1)
    logs = fit_on(model, [ka.ARAdaLS(3, **settings)], x, y, epochs=1)
    assert logs["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
    kernel, plain_kernel = model.get_weights()[-2], plain.get_weights()[-2]
    scale = np.linalg.norm(kernel) / np.linalg.norm(plain_kernel)
    np.testing.assert_allclose(kernel, scale * plain_kernel, atol=1e-3)
    assert abs(np.log(scale)) > 0.01


def test_callback_multilabel_soft_labels_equal_dense_training():
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    plain, model = (compile_model(build_mlp(4), loss) for _ in range(2))
    weights = np.linspace(0, 2, 120)
    fit_on(plain, [], ROWS, 0.1 + 0.8 * TAGS, sample_weight=weights, epochs=1)
    fit_on(model, [create_fixed_callback([0.9])], ROWS, TAGS, sample_weight=weights, epochs=1)
    assert_same_weights(model, plain)


@allow_untrained_model
def test_callback_multilabel_default_smooths_towards_label_frequencies():
    model = compile_model(build_mlp(4), keras.losses.BinaryCrossentropy(True), rate=0.0)
    tags, logits, callback = TAGS * [1, 1, 1, 0], to_numpy(model(ROWS)), ka.AdaLS()
    control = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: callback.soft_labels.assign([0.95])
    )
    logs = fit_on(model, [callback, control], ROWS, tags, epochs=2)
    # The last label has no positive, and so gets no probability.
    frequencies = tags.mean(axis=0)
    soft_labels = tags + 0.05 / np.mean(2 * frequencies * (1 - frequencies)) * (frequencies - tags)
    expected = np.mean(np.logaddexp(0, logits) - soft_labels * logits)
    assert logs["loss"][1] == pytest.approx(expected, rel=1e-4)


def test_callback_pixels_get_soft_label_of_their_margin_bin(tmp_path):
    model, callback = compile_model(build_segmenter(), IGNORING, rate=0.0), create_fixed_callback()
    fit_on(model, [callback], IMAGES, MASKS, epochs=1)
    callback.save_state(tmp_path / "state.npz")
    logs = fit_on(model, [callback], IMAGES, MASKS, epochs=1)
    logits, labels = to_numpy(model(IMAGES))[MASKS != 255], MASKS[MASKS != 255]
    margins, edges = (
        np.diff(np.sort(logits))[:, -1],
        np.load(tmp_path / "state.npz")["margin_edges"],
    )
    targets = SOFT_LABELS[np.digitize(margins, edges), None]
    soft_labels = np.where(np.eye(3)[labels], targets, (1 - targets) / 2)
    expected = -np.mean(np.sum(soft_labels * special.log_softmax(logits, axis=1), axis=1))
    assert logs["loss"][0] == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(np.mean(margins[:, None] < edges, axis=0), [1 / 3, 2 / 3], atol=0.15)
    # Validation records 256 of each image's 400 pixels, of which 15% are ignored.
    assert callback.history["count"][1].sum() == pytest.approx(12 * 256 * 0.85, rel=0.01)


@pytest.mark.once
def test_callback_distort_moves_masks_with_images():
    # Each pixel's class is its largest channel, and the model copies the channels.
    blocks = RANDOM.integers(0, 3, (16, 5, 5)).repeat(4, 1).repeat(4, 2)
    x, y, model = np.eye(3, dtype="f4")[blocks], np.int32(blocks), build_segmenter()
    y[:, :2] = 255
    model.set_weights([20 * np.eye(3)[None, None], np.zeros(3)])
    leave_out = ["tone", "warp", "filter", "blur", "noise", "stripes", "blend"]
    seen = []

    def record_batch(y_true, y_pred):
        seen.append(to_numpy(y_true))
        return ops.zeros(())

    compile_model(model, IGNORING, rate=0.0, metrics=[record_batch], run_eagerly=True)
    callback = create_fixed_callback([1.0], distort=True, leave_out=leave_out)
    assert fit_on(model, [callback], x, y, epochs=1)["loss"][0] < 1e-6
    moved = seen[0].reshape(y.shape)
    assert 0.01 < np.mean(moved != y) < 0.5 and set(np.unique(moved)) == {0, 1, 2, 255}


@pytest.mark.once
@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (IGNORING, MASKS[:, ::2, ::2], "Resize the masks"),
        (compute_dice_and_crossentropy, MASKS, "`ignore_class`"),
        ("mse", np.eye(3)[MASKS % 3], "need a cross-entropy"),
    ],
)
def test_callback_invalid_segmentation_raises(loss, y, message):
    model = build_segmenter(3, None if loss is IGNORING else "softmax")
    with pytest.raises(ValueError, match=message):
        fit_on(compile_model(model, loss), [ka.ARAdaLS()], IMAGES, y)


@pytest.mark.once
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_sample_hard_labels_frequencies_equal_soft_labels(is_one_hot):
    classes = np.tile(np.int32([1, 255 * (not is_one_hot)]), (20_000, 1))
    labels = np.float32(classes[..., None] == np.arange(3))
    soft_labels = labels @ np.float32([[1, 0, 0], [0.1, 0.7, 0.2], [0, 0, 1]])
    arguments = (
        labels if is_one_hot else classes,
        labels,
        soft_labels,
        np.arange(20_000, dtype="i4"),
    )
    sampled = to_numpy(sample_hard_labels(*to_tensors(arguments)))
    sampled = sampled.argmax(axis=-1) if is_one_hot else sampled
    np.testing.assert_allclose(np.bincount(sampled[:, 0]) / 20_000, [0.1, 0.7, 0.2], atol=0.01)
    np.testing.assert_array_equal(sampled[:, 1], classes[:, 1])


@pytest.mark.once
@pytest.mark.parametrize("length", [5, 1000])
def test_sample_predictions_weighted_sum_estimates_total(length):
    logits = np.tile(np.linspace(0, 1, length, dtype="f4")[:, None], (200, 1, 2))
    labels, seeds = np.zeros((200, length), "i4"), np.arange(200, dtype="i4")
    logits, labels, seeds = to_tensors((logits, labels, seeds))
    sampled = sample_predictions(infer_task(logits.shape), logits, labels, None, None, seeds, 8)
    assert sampled.logits.shape == (1600, 2)
    total = to_numpy(sampled.logits)[:, 0] @ to_numpy(sampled.weights)
    assert total == pytest.approx(200 * length / 2, rel=0.01)


@pytest.mark.once
def test_callback_multilabel_published_rule_ranks_by_smallest_flip(tmp_path):
    kernel = RANDOM.normal(size=(6, 4)).astype("f4") * np.float32([0.7, 1, 1.3, 1.6])
    model = compile_model(build_linear_model(kernel), FOCAL, rate=0.0)
    callback = create_fixed_callback(attack=FastCarliniWagnerL2())
    logs = fit_on(model, [callback], ROWS, TAGS, epochs=2)
    distances = np.min(np.abs(ROWS @ kernel) / np.linalg.norm(kernel, axis=0), axis=1)
    bins = read_stored_bins(callback, tmp_path, ROWS)
    assert np.mean(bins == ka.robustness_bins(distances, 3)) > 0.9
    # The focal loss receives newly sampled labels in each epoch.
    assert logs["loss"][0] != logs["loss"][1]
