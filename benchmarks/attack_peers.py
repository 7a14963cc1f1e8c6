"""Other libraries' attacks, on TensorFlow. A library that is not installed is skipped."""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import common
from keras_aradals.utils.types import Array, Tensor

# `peer(x, is_warmup)` returns adversarial inputs. A warm-up runs just long enough to compile.
type Peer = Callable[[Array, bool], Array]
SEARCH_STEPS, STEPS, INITIAL_CONSTANT, LEARNING_RATE = 3, 500, 1.0, 0.01


class CompiledModel:
    """The model, with or without XLA, whichever is faster. It counts the rows of its gradients."""

    def __init__(self, model: keras.Model, x: Array) -> None:
        self.num_classes = model.output_shape[-1]
        self.gradient_count = tf.Variable(0)
        functions = {
            name: tf.function(
                lambda x: model(x, training=False), jit_compile=name == "xla", reduce_retracing=True
            )
            for name in ("graph", "xla")
        }

        def compute_gradient(function: Callable[[Tensor], Tensor]) -> None:
            with tf.GradientTape() as tape:
                tape.watch(inputs := tf.constant(x))
                logits = function(inputs)
            tape.gradient(logits, inputs).numpy()

        calls = {name: functools.partial(compute_gradient, f) for name, f in functions.items()}
        seconds = common.measure_median_seconds(calls, 5)
        self._fastest_function = functions[min(seconds, key=seconds.__getitem__)]
        self.graph_function = functions["graph"]

    def __call__(self, x: Tensor, function: Any = None) -> Tensor:
        @tf.custom_gradient
        def count_gradients(x: Tensor) -> Any:
            def propagate_gradient(upstream: Tensor) -> Tensor:
                self.gradient_count.assign_add(tf.shape(upstream)[0])
                return tf.identity(upstream)

            return tf.identity(x), propagate_gradient

        return (function or self._fastest_function)(count_gradients(tf.convert_to_tensor(x)))


def create_foolbox_peers(model: CompiledModel) -> dict[str, Peer]:
    import foolbox

    device = "/GPU:0" if tf.config.list_physical_devices("GPU") else "/CPU:0"
    foolbox_model = foolbox.TensorFlowModel(model, (0, 1), device=device)

    def create_peer(attack_class: Any, steps: int, **settings: Any) -> Peer:
        def run_attack(x: Array, is_warmup: bool) -> Array:
            inputs = tf.constant(x)
            attack = attack_class(steps=2 if is_warmup else steps, **settings)
            return attack.run(foolbox_model, inputs, tf.argmax(model(inputs), 1)).numpy()

        return run_attack

    return {
        "Foolbox CW": create_peer(
            foolbox.attacks.L2CarliniWagnerAttack,
            STEPS,
            binary_search_steps=SEARCH_STEPS,
            initial_const=INITIAL_CONSTANT,
            stepsize=LEARNING_RATE,
        ),
        "Foolbox DDN": create_peer(foolbox.attacks.DDNAttack, 100),
        "Foolbox DeepFool": create_peer(foolbox.attacks.L2DeepFoolAttack, 50),
    }


def create_cleverhans_peers(model: CompiledModel) -> dict[str, Peer]:
    from cleverhans.tf2.attacks import carlini_wagner_l2 as module

    # As released, its constant has the image's shape, and it resets Keras 2's optimiser.
    source = inspect.getsource(module).replace("tf.ones(shape) *", "tf.ones(shape[:1]) *")
    source = source.replace(
        "optimizer.variables()", "optimizer.variables[:1] + self.optimizer.variables[2:]"
    )
    namespace: dict[str, Any] = {}
    exec(source.replace("@tf.function", "@tf.function(autograph=False)"), namespace)

    @functools.cache
    def get_attack(shape: tuple[int, ...]) -> Any:
        return namespace["CarliniWagnerL2"](
            lambda images: model(tf.reshape(images, shape)),
            batch_size=shape[0],
            binary_search_steps=SEARCH_STEPS,
            initial_const=INITIAL_CONSTANT,
        )

    def run_attack(x: Array, is_warmup: bool) -> Array:
        attack = get_attack(x.shape)
        attack.max_iterations = 2 if is_warmup else STEPS
        attack.optimizer = keras.optimizers.Adam(LEARNING_RATE)
        # It takes images only.
        return attack.attack(x if x.ndim == 4 else x.reshape(len(x), 1, 1, -1)).reshape(x.shape)

    return {"CleverHans CW, patched": run_attack}


def create_art_peers(model: CompiledModel) -> dict[str, Peer]:
    from art.attacks.evasion import CarliniL2Method
    from art.estimators.classification import TensorFlowV2Classifier

    def compute_logits(x: Tensor, training: bool = False) -> Tensor:
        # Its batches shrink from step to step, and XLA would compile each size.
        return model(x, model.graph_function)

    def run_attack(x: Array, is_warmup: bool) -> Array:
        classifier = TensorFlowV2Classifier(
            compute_logits, model.num_classes, x.shape[1:], clip_values=(0, 1)
        )
        # Each of its steps includes a line search, so it keeps its default of 10 steps.
        attack = CarliniL2Method(
            classifier,
            binary_search_steps=1 if is_warmup else SEARCH_STEPS,
            max_iter=1 if is_warmup else 10,
            initial_const=INITIAL_CONSTANT,
            batch_size=len(x),
            verbose=False,
        )
        return np.asarray(attack.generate(x))

    return {"ART CW": run_attack}


def create_installed_peers(model: CompiledModel) -> dict[str, Peer]:
    tf.get_logger().setLevel("ERROR")
    factories = {
        "foolbox": create_foolbox_peers,
        "cleverhans": create_cleverhans_peers,
        "art": create_art_peers,
    }
    peers: dict[str, Peer] = {}
    for package, create_peers in factories.items():
        if importlib.util.find_spec(package):
            peers |= create_peers(model)
    return peers
