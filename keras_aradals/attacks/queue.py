"""Collecting batches into pools of a fixed shape, and attacking each on a snapshot of weights."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, Self

import keras
import numpy as np

from keras_aradals.attacks.attacked_model import AttackedModel, convert_inputs
from keras_aradals.backend import native
from keras_aradals.data.batches import is_text, take_rows, to_numpy
from keras_aradals.keras_internals.layers import list_operations
from keras_aradals.math.class_scores import get_array_namespace
from keras_aradals.models.outputs import check_finite_outputs, check_model, get_loss_from_logits
from keras_aradals.models.preprocessing import get_preprocessor, preprocess_batch
from keras_aradals.utils.types import Nest, Tensor

# Limits on a CPU, where a batch should fit the cache, and on an accelerator, which must be filled.
_BATCH_VALUES = {False: 2**17, True: 2**23}
_BATCH_SIZE_RANGE = {False: (4, 512), True: (8, 2048)}
_POOL_VALUES = {False: 2**23, True: 2**26}
_MAX_CPU_BATCH_VALUES = 2**20
# A pool's last samples leave slots idle, which a pool of many batches amortises.
_MAX_POOL_BATCHES = 16

_caches: weakref.WeakKeyDictionary[keras.Model, dict[Any, Any]] = weakref.WeakKeyDictionary()


class PoolResult(NamedTuple):
    """One row for each sample of a pool."""

    distance: Tensor  # The L2 norm of the smallest flipping perturbation, or `inf`.
    margin: Tensor  # The smallest top-two logit margin of the unperturbed sample.
    gradients: Tensor  # The number of gradients computed.
    point: Tensor  # The nearest flipped point. It has no columns without `keep_points`.

    @classmethod
    def create_empty(cls, num_rows: int) -> Self:
        distance, margin = np.zeros((2, num_rows), np.float32)
        points = np.zeros((num_rows, 0), np.float32)
        return cls(distance, margin, np.zeros(num_rows, np.int32), points)


# `function(weights, leaves, count)` returns NumPy results for the first `count` rows of `leaves`.
type PoolFunction = Callable[[list[Tensor], list[Tensor], int], PoolResult]


class PoolAttack(Protocol):
    """What the queue needs of an attack. Equal attacks share their compiled code."""

    @property
    def bounds(self) -> tuple[float, float] | None: ...

    @property
    def batch_size(self) -> int | None: ...

    def build_pool_function(
        self, model: AttackedModel, batch_size: int, keep_points: bool
    ) -> PoolFunction: ...


def _is_string(leaf: Tensor) -> bool:
    return is_text(leaf) if isinstance(leaf, np.ndarray) else repr(leaf.dtype) == "tf.string"


def get_signature(x: Nest) -> Hashable:
    """Return a value that is equal for batches that one compiled function can take."""
    # The width of a NumPy string is part of its dtype.
    return tuple(
        (path, tuple(leaf.shape[1:]), getattr(leaf.dtype, "char", leaf.dtype))
        for path, leaf in keras.tree.flatten_with_path(x)
    )


class AttackQueue:
    """Attacks samples in the order given. It holds at most one pool for each local device.

    Args:
        attack: The attack to run.
        model: The classifier. Its current weights are copied, or if unbuilt those at first use.
        from_logits: Overrides what the compiled loss or the last activation implies.
        task: The name of the task. By default it is inferred.
        output: The index of the attacked output, if the model has several.
        raw: Whether the batches are what `predict` takes, as opposed to what a call takes.
        keep_points: Whether the results hold the adversarial points.

    Attributes:
        num_pending: The number of samples that have no result yet.
    """

    def __init__(
        self,
        attack: PoolAttack,
        model: keras.Model,
        from_logits: bool | None = None,
        *,
        task: str | None = None,
        output: int | None = None,
        raw: bool = True,
        keep_points: bool = False,
    ) -> None:
        check_model(model)
        self._attack, self.model, self._keep_points = attack, model, keep_points
        self._from_logits, self._task, self._output_index = from_logits, task, output
        self._preprocessor = get_preprocessor(model) if raw else None
        self._devices = native.get_local_devices(model)
        self._weights = self._copy_weights() if model.built else []
        self._signature: Hashable = None
        self._pending: list[list[Tensor]] = []
        self.num_pending = 0

    def _copy_weights(self) -> list[list[Tensor]]:
        return [native.copy_weights(self.model.variables, device) for device in self._devices]

    def add(self, x: Nest) -> Iterator[PoolResult]:
        """Enqueue a batch, and yield NumPy results for each pool that becomes full.

        `x` holds arrays or tensors. Numeric tensors stay on the device.
        """
        preprocessor = self._preprocessor
        if not self._weights:
            self.model(preprocess_batch(preprocessor, to_numpy(take_rows(x, slice(1)))))
            self._weights = self._copy_weights()
        # Text has no gradient, so it is tokenised first. Images are attacked as they are given.
        if any(map(_is_string, keras.tree.flatten(x))):
            x, preprocessor = preprocess_batch(preprocessor, to_numpy(x)), None
        if (signature := get_signature(x)) != self._signature:
            yield from self.flush()
            self._signature = signature
            self._build_pool_function(x, preprocessor is not None)

        leaves, capacity = keras.tree.flatten(x), len(self._devices) * self._pool_size
        size = leaves[0].shape[0]
        # A batch is split only if no pool can hold it: JAX compiles each new shape of a slice.
        for start in range(0, size, capacity):
            part = leaves if size <= capacity else take_rows(leaves, slice(start, start + capacity))
            if self.num_pending + part[0].shape[0] > capacity:
                yield from self.flush()
            # A generator may reuse its arrays.
            self._pending.append([v.copy() if isinstance(v, np.ndarray) else v for v in part])
            self.num_pending += part[0].shape[0]

    def flush(self) -> Iterator[PoolResult]:
        """Attack the pending samples, divided among the devices, and yield their results."""
        batches, count, self._pending, self.num_pending = self._pending, self.num_pending, [], 0
        if not count:
            return
        leaves = [get_array_namespace(v[0]).concatenate(v) for v in zip(*batches, strict=True)]
        if self._attack.bounds is not None:
            self.attacked_model.check_bounds(leaves, self._attack.bounds)
        shard_size = -(-count // len(self._devices))
        shards = [range(count)[start : start + shard_size] for start in range(0, count, shard_size)]
        if len(shards) == 1:
            yield self._attack_shard(leaves, 0, shards[0])
            return
        with ThreadPoolExecutor(len(shards)) as threads:
            yield from threads.map(
                lambda pair: self._attack_shard(leaves, *pair), enumerate(shards)
            )

    def _build_pool_function(self, x: Nest, preprocess: bool) -> None:
        """Look up or build the attacked model and the pool function for batches like `x`."""
        model, cache = self.model, _caches.setdefault(self.model, {})
        options = (self._from_logits, self._output_index, preprocess, self._task)
        loss_names = [str(getattr(loss, "name", loss)) for loss in keras.tree.flatten(model.loss)]
        compile_settings = (*loss_names, get_loss_from_logits(model.loss), model.run_eagerly)
        model_key = (self._signature, options, compile_settings, *map(id, list_operations(model)))
        if model_key not in cache:
            cache[model_key] = AttackedModel(model, self._weights[0], x, *options)
        self.attacked_model: AttackedModel = cache[model_key]
        batch_size, self._pool_size = choose_batch_and_pool_size(
            self.attacked_model.activation_size, model.count_params(), self._attack.batch_size
        )
        settings = (self.attacked_model, batch_size, self._keep_points)
        if (function_key := (self._attack, *settings)) not in cache:
            cache[function_key] = self._attack.build_pool_function(*settings)
        self._attack_pool: PoolFunction = cache[function_key]

    def _attack_shard(self, leaves: list[Tensor], device_index: int, rows: range) -> PoolResult:
        # Repeats of the last row pad the pool to its fixed shape.
        indices = np.minimum(np.arange(self._pool_size, dtype=np.int32) + rows[0], rows[-1])
        pool = [get_array_namespace(leaf).take(leaf, indices, axis=0) for leaf in leaves]
        device, weights = self._devices[device_index], self._weights[device_index]
        with native.use_device(device):
            pool = convert_inputs(pool)
            if device is not None:
                pool = [native.move_to_device(leaf, device) for leaf in pool]
            result = self._attack_pool(weights, pool, len(rows))
        check_finite_outputs(np.minimum(result.margin, 0))
        return result


def choose_batch_and_pool_size(
    sample_size: int, num_weights: int, batch_size: int | None = None
) -> tuple[int, int]:
    """Return the number of rows in a batch and in a pool, for samples of `sample_size` values."""
    has_accelerator = native.has_accelerator()
    if batch_size is None:
        # Weights that fit no cache are better read once for many rows.
        values = max(_BATCH_VALUES[has_accelerator], min(num_weights // 16, _MAX_CPU_BATCH_VALUES))
        power_of_two = 2 ** int(np.log2(max(1, values // sample_size)))
        batch_size = int(np.clip(power_of_two, *_BATCH_SIZE_RANGE[has_accelerator]))
    num_batches = _POOL_VALUES[has_accelerator] // (batch_size * sample_size)
    return batch_size, batch_size * int(np.clip(num_batches, 2, _MAX_POOL_BATCHES))
