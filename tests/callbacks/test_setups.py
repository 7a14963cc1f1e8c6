"""Set-ups of real training scripts. Each trains on the right soft labels, or is refused.

At learning rate 0 the ranks and the teacher are known, so the last epoch's loss shows each
sample's soft label. The default callback runs, and `SOFT_LABELS` is assigned before each epoch.
"""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
import pytest
import tensorflow as tf
from callbacks.fitting import allow_untrained_model
from helpers import (
    BACKEND,
    SOFT_LABELS,
    build_mlp,
    compute_crossentropy,
    compute_soft_labels,
    create_logits_loss,
    make_noisy_data,
    only_tensorflow,
    run_python,
    to_numpy,
)
from keras import layers, ops
from PIL import Image

import keras_aradals as ka
from keras_aradals.attacks.queue import AttackQueue
from keras_aradals.attacks.ranking import RankingAttack
from keras_aradals.callbacks import soft_labels
from keras_aradals.data.batches import to_numpy as to_arrays
from keras_aradals.data.batches import to_tensors
from keras_aradals.models.logits import Logits
from keras_aradals.models.outputs import get_loss_from_logits

pytestmark = [
    allow_untrained_model,
    pytest.mark.filterwarnings("ignore:.*imaginary", "ignore:`shuffle=True` was passed"),
]
(X, Y), (X_VAL, Y_VAL) = make_noisy_data(90), make_noisy_data(60, seed=1)
WEIGHTS = np.linspace(0.5, 2, 90).astype("float32")
# Set-ups that differ only in their data share a model, and so its compiled attack.
get_shared_model = functools.cache(build_mlp)


@dataclasses.dataclass
class Setup:
    """`fit` gives the arguments of `fit()` that differ from plain arrays."""

    fit: Callable = dict
    model: Callable = get_shared_model
    inputs: Callable = lambda x: x
    compile: dict = dataclasses.field(default_factory=dict)
    callback: dict = dataclasses.field(default_factory=dict)
    rows: np.ndarray = dataclasses.field(default_factory=lambda: np.arange(90))
    weights: np.ndarray | float = 1.0
    classes: int = 3
    tolerance: float = 1e-4


def train_setup(setup, epochs=3):
    """Return the model, without its final logit scaling, and the last epoch's loss."""
    model, callback, weights = setup.model(), ka.ARAdaLS(3, **setup.callback), []
    model.compile(keras.optimizers.SGD(0.0), **{"loss": create_logits_loss()} | setup.compile)
    arguments = {"validation_data": (setup.inputs(X_VAL), Y_VAL % setup.classes), "epochs": epochs}
    arguments |= setup.fit()
    if "x" not in arguments:
        arguments = {
            "x": setup.inputs(X[setup.rows]),
            "y": Y[setup.rows] % setup.classes,
        } | arguments
    control = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: callback.soft_labels.assign(SOFT_LABELS),
        on_epoch_end=lambda *_: weights.append(model.get_weights()),
    )
    logs = model.fit(**arguments, callbacks=[callback, control], verbose=0).history
    model.set_weights(weights[0])
    return model, logs.get("digit_loss", logs["loss"])[-1]


def compute_expected_labels(setup, logits, y, targets):
    if "alpha" in setup.callback:
        return compute_soft_labels(y, targets, setup.classes)
    labels, logits, targets = to_tensors((np.eye(setup.classes, dtype="f4")[y], logits, targets))
    summaries = to_numpy(soft_labels.summarize_training(logits, labels))
    # The class factors depend on the teacher, so it is built as in `fit()`, epoch by epoch.
    teacher, rows = np.zeros_like(summaries), np.unique(setup.rows)
    for _ in range(2):
        teacher[rows] = soft_labels.update_teacher(teacher[rows], summaries[rows])
    teacher = to_tensors(teacher)
    return to_numpy(soft_labels.soften_labels(labels, logits, targets, teacher))


def assert_soft_labels_reach_loss(setup):
    model, loss = train_setup(setup)
    from_logits = get_loss_from_logits(keras.tree.flatten(model.loss)[0])
    if len(getattr(model, "outputs", None) or ()) > 1:
        model = keras.Model(model.input, model.get_layer("digit").output)
    x = to_arrays(setup.inputs(X))
    queue = AttackQueue(RankingAttack(), model, from_logits, task="multiclass", output=0)
    (result,) = *queue.add(x), *queue.flush()
    bins = np.argsort(np.lexsort((result.margin, result.distance))) // 30
    logits = Logits(model).predict_batch(x)
    labels = compute_expected_labels(setup, logits, Y % setup.classes, SOFT_LABELS[bins])
    losses = compute_crossentropy(labels, logits) * setup.weights
    assert loss == pytest.approx(losses[setup.rows].mean(), rel=setup.tolerance)


def create_dataset(*parts):
    return tf.data.Dataset.from_tensor_slices(parts or (X, Y))


class ShuffledBatches(keras.utils.PyDataset):
    def __init__(self, batch=lambda rows: (X[rows], Y[rows]), **settings):
        super().__init__(**settings)
        self.batch, self.order = batch, np.arange(90)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.batch(self.order[index * 32 : index * 32 + 32])

    def on_epoch_end(self):
        self.order = np.random.permutation(90)


def add_jitter(x):
    """Too small to change the loss, and large enough to change every hash."""
    return (x * (1 + 1e-6 * np.random.normal(size=np.shape(x)))).astype("float32")


def add_tf_jitter(x, *rest):
    return x * (1 + 1e-6 * tf.random.normal(tf.shape(x))), *rest


def create_jittered_batches(batches):
    class Jittered(ShuffledBatches):
        def __getitem__(self, index):
            x, y = batches[index]
            return add_jitter(x), y

    return Jittered()


def create_loader(tag=False):
    data = pytest.importorskip("torch").utils.data
    import torch

    samples = data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    if not tag:
        return data.DataLoader(samples, 32, shuffle=True)

    def augment(items):
        x, y = data.default_collate(items)
        return torch.from_numpy(add_jitter(x.numpy())), y

    return data.DataLoader(ka.with_ids(samples), 32, shuffle=True, collate_fn=augment)


def create_tagged_batch(rows):
    x, y = ka.with_ids((X[rows], Y[rows]))
    return add_jitter(x), y


def to_pixels(x):
    return np.clip(x * 40 + 128, 0, 255).astype("uint8")


def to_tokens(x):
    return np.clip(x * 4 + 10, 0, 19).astype("int32")


def build_stack(*stack, shape=(6,), dtype="float32"):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input(shape, dtype=dtype), *stack, layers.Flatten(), layers.Dense(3)]
    )


def build_two_input_model(as_dict):
    inputs = [keras.Input((3,), name="b"), keras.Input((3,), name="a")]
    outputs = build_mlp()(layers.Concatenate()(inputs))
    return keras.Model({tensor.name: tensor for tensor in inputs} if as_dict else inputs, outputs)


def build_tabular_model():
    numbers, category = (
        keras.Input((5,), name="numbers"),
        keras.Input((1,), dtype="int32", name="category"),
    )
    encoded = layers.CategoryEncoding(20, output_mode="multi_hot")(category)
    return keras.Model(
        [numbers, category], build_mlp(features=25)(layers.Concatenate()([numbers, encoded]))
    )


def build_two_output_model():
    inputs = keras.Input((6,))
    hidden = layers.Dense(16, "relu")(inputs)
    return keras.Model(
        inputs, [layers.Dense(2, name="parity")(hidden), layers.Dense(3, name="digit")(hidden)]
    )


def build_frozen_backbone_model():
    backbone = keras.Sequential(
        [keras.Input((6,)), layers.Dense(16), layers.BatchNormalization(), layers.ReLU()]
    )
    backbone.trainable = False
    return build_stack(backbone)


def build_mixed_precision_model():
    hidden, head = (
        layers.Dense(16, "relu", dtype="mixed_float16"),
        layers.Dense(3, "softmax", dtype="mixed_float16"),
    )
    return keras.Sequential([keras.Input((6,)), hidden, head])


def build_text_model():
    vectoriser = layers.TextVectorization(
        vocabulary=list(map(str, range(20))), output_sequence_length=6
    )
    return build_stack(vectoriser, layers.Embedding(22, 4), shape=(), dtype="string")


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(16, "relu"), layers.Dense(3, "softmax")

    def call(self, x):
        return self.head(self.hidden(x))


class TakeModel(keras.Model):
    """Reads integer ids without an `Embedding` layer."""

    def __init__(self):
        super().__init__()
        self.table, self.head = self.add_weight((20, 4), "normal"), layers.Dense(3)

    def call(self, ids):
        return self.head(ops.reshape(ops.take(self.table, ids, axis=0), (-1, 24)))


def create_custom_step_class(compute_loss):
    """A model whose own `train_step` differentiates `compute_loss(model, x, y, y_pred)`."""

    class Custom(Subclassed):
        def train_step(self, *arguments):
            x, y = arguments[-1]
            if BACKEND == "tensorflow":
                with tf.GradientTape() as tape:
                    loss = compute_loss(self, x, y, self(x, training=True))
                self.optimizer.apply(
                    tape.gradient(loss, self.trainable_weights), self.trainable_weights
                )
                self.metrics[0].update_state(loss, tf.shape(x)[0])
                return self.get_metrics_result()
            import jax

            trainable, non_trainable, optimizer, metrics = arguments[0]
            loss, gradients = jax.value_and_grad(
                lambda weights: compute_loss(
                    self, x, y, self.stateless_call(weights, non_trainable, x)[0]
                )
            )(trainable)
            trainable, optimizer = self.optimizer.stateless_apply(optimizer, gradients, trainable)
            metrics = self.metrics[0].stateless_update_state(metrics, loss, len(x))
            return {"loss": self.metrics[0].stateless_result(metrics)}, (
                trainable,
                non_trainable,
                optimizer,
                metrics,
            )

    return Custom


PROBABILITIES = {"loss": "sparse_categorical_crossentropy"}
TWO_OUTPUTS = {
    "model": build_two_output_model,
    "compile": {"loss": {"parity": create_logits_loss(), "digit": create_logits_loss()}},
    "fit": lambda: {
        "batch_size": 30,
        "y": {"parity": Y % 2, "digit": Y},
        "validation_data": (X_VAL, [Y_VAL % 2, Y_VAL]),
    },
}
SETUPS = {
    "arrays, shuffled, short last batch": Setup(),
    "validation_split": Setup(
        lambda: {
            "x": np.r_[X, X_VAL],
            "y": np.r_[Y, Y_VAL],
            "validation_data": None,
            "validation_split": 0.4,
        }
    ),
    "one-hot labels": Setup(
        lambda: {"y": np.eye(3)[Y], "validation_data": (X_VAL, np.eye(3)[Y_VAL])},
        compile={"loss": keras.losses.CategoricalCrossentropy(from_logits=True)},
    ),
    "duplicate rows": Setup(rows=np.r_[0:90, 0:40]),
    "sample_weight": Setup(lambda: {"sample_weight": WEIGHTS}, weights=WEIGHTS),
    "class_weight": Setup(lambda: {"class_weight": {0: 1, 1: 2, 2: 3}}, weights=Y + 1),
    "validation_freq": Setup(lambda: {"validation_freq": 2, "epochs": 4}),
    "validation_steps": Setup(
        lambda: {
            "validation_data": create_dataset(X_VAL, Y_VAL).repeat().batch(30),
            "validation_steps": 2,
        }
    ),
    "tf.data, shuffled": Setup(lambda: {"x": create_dataset().shuffle(90).batch(32)}),
    "tf.data, repeated": Setup(
        lambda: {"x": create_dataset().shuffle(90).repeat().batch(30), "steps_per_epoch": 3}
    ),
    "tf.data, unknown length": Setup(
        lambda: {"x": create_dataset().filter(lambda x, y: True).batch(32)}
    ),
    "tf.data, from a generator": Setup(
        lambda: {
            "x": tf.data.Dataset.from_generator(
                lambda: zip(X, Y, strict=True), output_signature=create_dataset().element_spec
            ).batch(32)
        }
    ),
    "PyDataset": Setup(lambda: {"x": ShuffledBatches()}),
    "DataLoader": Setup(lambda: {"x": create_loader()}),
    "ids in tf.data": Setup(
        lambda: {"x": ka.with_ids(create_dataset().shuffle(90)).map(add_tf_jitter).batch(32)}
    ),
    "ids in tf.data, weighted": Setup(
        lambda: {
            "x": ka.with_ids(create_dataset(X, Y, WEIGHTS).shuffle(90)).map(add_tf_jitter).batch(32)
        },
        weights=WEIGHTS,
    ),
    "ids in tf.data, with class_weight": Setup(
        lambda: {
            "x": ka.with_ids(create_dataset()).map(add_tf_jitter).batch(32),
            "class_weight": {1: 2, 2: 3},
        },
        weights=Y + 1,
    ),
    "ids in a PyDataset, with class_weight": Setup(
        lambda: {"x": ShuffledBatches(create_tagged_batch), "class_weight": {0: 1, 1: 2, 2: 3}},
        weights=Y + 1,
    ),
    "ids around a PyDataset": Setup(
        lambda: {"x": create_jittered_batches(ka.with_ids(ShuffledBatches())), "shuffle": False}
    ),
    "ids inside a PyDataset": Setup(lambda: {"x": ShuffledBatches(create_tagged_batch)}),
    "ids in a DataLoader": Setup(lambda: {"x": create_loader(tag=True)}),
    "steps_per_execution": Setup(lambda: {"batch_size": 16}, compile={"steps_per_execution": 4}),
    "steps_per_execution, unknown length": Setup(
        lambda: {"x": create_dataset().filter(lambda x, y: True).batch(15)},
        compile={"steps_per_execution": 3},
    ),
    "published rule": Setup(callback={"alpha": 0, "attack": RankingAttack()}),
    "jit_compile": Setup(compile={"jit_compile": True}),
    "ids read with ops.take": Setup(model=TakeModel, inputs=to_tokens),
    "run_eagerly": Setup(model=build_mlp, compile={"run_eagerly": True}),
    "augmentation in the model": Setup(model=lambda: build_stack(layers.GaussianNoise(1e-6))),
    "subclassed": Setup(model=Subclassed, compile=PROBABILITIES),
    "custom train_step": Setup(
        model=create_custom_step_class(lambda model, x, y, p: model.compute_loss(x, y, p)),
        compile=PROBABILITIES,
    ),
    "inputs in a list": Setup(
        model=lambda: build_two_input_model(False), inputs=lambda x: [x[:, :3], x[:, 3:]]
    ),
    "inputs in a dict": Setup(
        model=lambda: build_two_input_model(True), inputs=lambda x: {"b": x[:, :3], "a": x[:, 3:]}
    ),
    "several outputs": Setup(**TWO_OUTPUTS, callback={"output": "digit"}),
    "single sigmoid": Setup(
        model=lambda: build_mlp(1, "sigmoid"), compile={"loss": "binary_crossentropy"}, classes=2
    ),
    "uint8 Input": Setup(
        model=lambda: build_stack(layers.Rescaling(1 / 40, -3), dtype="uint8"), inputs=to_pixels
    ),
    "tabular": Setup(model=build_tabular_model, inputs=lambda x: [x[:, :5], to_tokens(x[:, 5:])]),
    "tokens": Setup(
        model=lambda: build_stack(layers.Embedding(20, 4), layers.SimpleRNN(8), dtype="int32"),
        inputs=to_tokens,
    ),
    "frozen backbone": Setup(model=build_frozen_backbone_model),
    "mixed precision": Setup(
        model=build_mixed_precision_model, compile=PROBABILITIES, tolerance=1e-3
    ),
}


# These differ in how Keras feeds the step, or in how the step runs, on each backend.
CORE_SETUPS = {"arrays, shuffled, short last batch", "ids in a DataLoader"}
JAX_SETUPS = {"steps_per_execution", "run_eagerly", "custom train_step", "several outputs"}
JAX_SETUPS |= {"steps_per_execution, unknown length", "ids read with ops.take", "ids in tf.data"}


def mark_setup(name):
    marks = (
        pytest.mark.core if name in CORE_SETUPS else () if name in JAX_SETUPS else pytest.mark.once
    )
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [mark_setup(name) for name in SETUPS])
def test_callback_setup_trains_on_soft_labels(name):
    assert_soft_labels_reach_loss(SETUPS[name])


@only_tensorflow
def test_callback_raw_text_trains_on_soft_labels():
    def to_sentences(x):
        return tf.constant([" ".join(map(str, row)) for row in to_tokens(x)])

    assert_soft_labels_reach_loss(Setup(model=build_text_model, inputs=to_sentences))


@pytest.mark.once
def test_callback_image_directory_trains_on_soft_labels(tmp_path):
    def to_images(x):
        return to_pixels(x).reshape(-1, 2, 3, 1).astype("float32")

    for row, (image, label) in enumerate(zip(to_images(X), Y, strict=True)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0].astype("uint8")).save(tmp_path / str(label) / f"{row}.png")
    data = keras.utils.image_dataset_from_directory(
        tmp_path, color_mode="grayscale", image_size=(2, 3), verbose=False
    )
    model = build_stack(layers.Rescaling(1 / 40, -3), shape=(2, 3, 1))
    assert_soft_labels_reach_loss(Setup(lambda: {"x": data}, lambda: model, to_images))


def compute_margin_binned_loss(model):
    logits = Logits(model).predict_batch(X)
    bins = ka.robustness_bins(np.diff(np.sort(logits, axis=1))[:, -1], 3)
    return compute_crossentropy(compute_soft_labels(Y, SOFT_LABELS[bins], 3), logits).mean()


@pytest.mark.parametrize("settings", [{"alpha": 0}, {}], ids=["published rule", "default"])
def test_callback_augmentation_without_ids_bins_by_margin_or_keeps_hard_labels(settings):
    data = create_dataset().shuffle(90).map(add_tf_jitter).batch(32)
    with pytest.warns(UserWarning, match="logit margins"):
        model, loss = train_setup(Setup(lambda: {"x": data}, callback=settings))
    hard_loss = compute_crossentropy(np.eye(3)[Y], to_numpy(model(X))).mean()
    expected = compute_margin_binned_loss(model) if settings else hard_loss
    assert loss == pytest.approx(expected, rel=1e-4)


def test_callback_step_that_reorders_rows_bins_by_margin():
    model_class = create_custom_step_class(
        lambda model, x, y, p: model.compute_loss(x, ops.flip(y, 0), ops.flip(p, 0))
    )
    setup = Setup(model=model_class, compile=PROBABILITIES, callback={"alpha": 0})
    with pytest.warns(UserWarning, match="replaces `y`"):
        model, loss = train_setup(setup)
    assert loss == pytest.approx(compute_margin_binned_loss(model), rel=1e-4)


@pytest.mark.once
def test_callback_mixed_labels_are_smoothed_linearly():
    mixed = 0.7 * np.eye(3)[Y] + 0.3 * np.eye(3)[Y[::-1]]
    setup = dataclasses.replace(
        SETUPS["one-hot labels"],
        fit=lambda: {"y": mixed, "validation_data": (X_VAL, np.eye(3)[Y_VAL])},
        callback={"alpha": 0},
    )
    model, loss = train_setup(setup, epochs=1)
    parts = [compute_soft_labels(y, SOFT_LABELS.mean(), 3) for y in (Y, Y[::-1])]
    expected = compute_crossentropy(0.7 * parts[0] + 0.3 * parts[1], to_numpy(model(X)))
    assert loss == pytest.approx(expected.mean(), rel=1e-4)


@pytest.mark.once
def test_with_ids_without_callback_changes_nothing():
    model = build_mlp()
    model.compile(keras.optimizers.SGD(0.0), create_logits_loss(), metrics=["accuracy"])
    tagged, plain = (
        model.fit(d.batch(32), verbose=0).history
        for d in (ka.with_ids(create_dataset()), create_dataset())
    )
    assert tagged == plain


def compute_bypassing_loss(model, x, y, y_pred):
    model.compute_loss(x, y, y_pred)
    return ops.mean(keras.losses.sparse_categorical_crossentropy(y, y_pred))


INVALID_SETUPS = {
    "ids after augmentation": (
        Setup(
            lambda: {"x": ka.with_ids(create_dataset().shuffle(90).map(add_tf_jitter)).batch(32)}
        ),
        "before any random step",
    ),
    "ids after batching": (
        Setup(lambda: {"x": ka.with_ids(create_dataset().batch(32))}),
        "before `batch",
    ),
    "ids on a DataLoader": (Setup(lambda: {"x": ka.with_ids(create_loader())}), "tag its data set"),
    "train_step that bypasses the loss": (
        Setup(model=create_custom_step_class(compute_bypassing_loss), compile=PROBABILITIES),
        "nothing would be smoothed",
    ),
    "several outputs, none named": (Setup(**TWO_OUTPUTS), "Name the one"),
    "several outputs, misspelt": (
        Setup(**TWO_OUTPUTS, callback={"output": "digits"}),
        "must name one of",
    ),
}


@pytest.mark.once
@pytest.mark.parametrize("name", INVALID_SETUPS)
def test_callback_invalid_setup_raises(name):
    setup, message = INVALID_SETUPS[name]
    with pytest.raises((ValueError, TypeError), match=message):
        train_setup(setup, epochs=2)


@pytest.mark.skipif(BACKEND != "jax", reason="needs JAX's backend")
def test_callback_nnx_mode_trains_on_soft_labels():
    pytest.importorskip("flax")
    code = "from callbacks.test_setups import *; assert keras.config.is_nnx_enabled()\n"
    run_python("-c", code + "assert_soft_labels_reach_loss(Setup())", KERAS_NNX_ENABLED="true")
