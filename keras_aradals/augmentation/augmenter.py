"""Applying one augmentation type to each row of a batch."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import keras
import numpy as np
from keras import ops

from keras_aradals.augmentation import images, tables
from keras_aradals.augmentation.pairs import cast_like, sample_pair_indices, take_cyclically
from keras_aradals.augmentation.randomness import RowRandom, derive_seeds
from keras_aradals.backend import native
from keras_aradals.data.batches import count_rows, to_tensors
from keras_aradals.models.input_types import InputType, infer_input_type
from keras_aradals.utils.types import Nest, Tensor
from keras_aradals.utils.validation import validate_choice

type Augmentation = Callable[[Tensor, Tensor, Tensor, RowRandom], Tensor]

_AUGMENTATIONS: dict[InputType, dict[str, Augmentation]] = {
    InputType.IMAGES: {
        "tone": images.shift_tone,
        "warp": images.warp_affine,
        "filter": images.apply_random_filter,
        "blur": images.scale_spectrum,
        "noise": images.add_noise,
        "stripes": images.add_stripes,
        "blend": images.blend_images,
        "patches": images.swap_patches,
    },
    InputType.NUMBERS: {
        "noise": tables.add_noise,
        "swap": tables.swap_features,
        "gain": tables.apply_gain,
    },
    InputType.TOKENS: {"drop": tables.drop_tokens},
    InputType.TEXT: {},
}
# The image augmentations that move pixels, in the form that moves a mask without interpolating.
_MASK_AUGMENTATIONS: dict[str, Augmentation] = {
    "warp": partial(images.warp_affine, nearest=True),
    "patches": images.swap_patches,
}
AUGMENTATION_TYPES = tuple(dict.fromkeys(n for names in _AUGMENTATIONS.values() for n in names))


def validate_augmentation_types(name: str, types: str | Iterable[str]) -> tuple[str, ...]:
    types = (types,) if isinstance(types, str) else tuple(types)
    for augmentation_type in types:
        validate_choice(name, augmentation_type, AUGMENTATION_TYPES)
    return types


class Augmenter:
    """Augments batches like `x`, each row by one type and at a random strength.

    Rows take the types in rotation, so that each type is computed on a static number of rows.

    Args:
        model: The classifier, whose layers help to tell images, numbers and tokens apart.
        x: A batch of its inputs, as arrays. Raw text is never augmented.
        leave_out: Types never to use, from `AUGMENTATION_TYPES`.
        strength: The maximum strength. At 1, most images still show their class.
        every: 1 augments every row, 2 half of the rows, and so on.

    Attributes:
        types: The types that apply to these inputs. Without any, a batch is returned unchanged.
    """

    def __init__(
        self,
        model: keras.Model,
        x: Nest,
        leave_out: Iterable[str] = (),
        strength: float = 1.0,
        every: int = 1,
    ) -> None:
        excluded = validate_augmentation_types("leave_out", leave_out)
        self._input_types = [infer_input_type(model, leaf) for leaf in keras.tree.flatten(x)]
        names = (name for input_type in self._input_types for name in _AUGMENTATIONS[input_type])
        self.types = tuple(name for name in dict.fromkeys(names) if name not in excluded)
        self._strength, self._every = strength, every
        # XLA takes longer to compile this than it saves on a few thousand rows.
        self._compiled = native.compile_function(self._augment_leaves, xla=False)

    def __call__(self, x: Nest, seed: int, offset: int | None = None) -> Nest:
        """Return an augmented copy of a batch of arrays, in which row `i` has the type `i`.

        Each row is paired with the one `offset` rows later, or by default with a random one.
        """
        row_count, leaves = count_rows(x), self._select_leaves(x)
        seeds = to_tensors(np.random.default_rng(seed).integers(0, 2**31, row_count, np.int32))
        if offset is None:
            pair_indices = sample_pair_indices(seeds, 0)
        else:
            pair_indices = to_tensors(np.arange(offset, offset + row_count, dtype=np.int32))
        results = self._compiled(to_tensors(leaves), seeds, pair_indices, ops.zeros((), "int32"))
        arrays = {i: native.to_local_array(results[i]).astype(leaves[i].dtype) for i in leaves}
        return _replace_leaves(x, arrays)

    def augment_inputs(self, x: Nest, keys: Tensor, epoch: Tensor, rotation: Tensor) -> Nest:
        """Return an augmented copy of a batch of tensors, inside compiled code.

        Args:
            keys: One int32 for each row, from which its random numbers follow.
            epoch: An int32 scalar.
            rotation: An int32 scalar that shifts which row gets which type. It should change with
                each step. A replica adds the global index of its first row.
        """
        parameters = *_sample_parameters(keys, epoch), rotation
        return _replace_leaves(x, self._augment_leaves(self._select_leaves(x), *parameters))

    def move_masks(self, masks: Tensor, keys: Tensor, epoch: Tensor, rotation: Tensor) -> Tensor:
        """Move `(rows, height, width, channels)` masks as `augment_inputs` moves the images.

        Values are only copied, so labels and weights can be stacked as channels.
        """
        if InputType.IMAGES not in self._input_types:
            return masks
        functions = [
            partial(_apply_to_masks, _MASK_AUGMENTATIONS.get(name))
            for name in self._list_types(InputType.IMAGES)
        ]
        return self._apply_in_rotation(functions, masks, *_sample_parameters(keys, epoch), rotation)

    def _list_types(self, input_type: InputType) -> list[str]:
        return [name for name in _AUGMENTATIONS[input_type] if name in self.types]

    def _select_leaves(self, x: Nest) -> dict[int, Tensor]:
        leaves = enumerate(keras.tree.flatten(x))
        return {i: leaf for i, leaf in leaves if self._list_types(self._input_types[i])}

    def _augment_leaves(
        self, leaves: dict[int, Tensor], seeds: Tensor, pair_indices: Tensor, rotation: Tensor
    ) -> dict[int, Tensor]:
        results = {}
        for index, leaf in leaves.items():
            input_type, values = self._input_types[index], ops.cast(leaf, "float32")
            adapter = _apply_to_images if input_type is InputType.IMAGES else _apply_to_rows
            augmentations = (_AUGMENTATIONS[input_type][n] for n in self._list_types(input_type))
            functions = [partial(adapter, augmentation) for augmentation in augmentations]
            augmented = self._apply_in_rotation(functions, values, seeds, pair_indices, rotation)
            if input_type is InputType.NUMBERS:
                paired = take_cyclically(values, pair_indices)
                augmented = tables.restrict_to_columns(augmented, values, paired)
            # An unchanged entry keeps the digits that float32 lacks, as a large id needs.
            results[index] = ops.where(
                ops.equal(augmented, values), leaf, cast_like(augmented, leaf)
            )
        return results

    def _apply_in_rotation(
        self,
        functions: list[partial[Tensor]],
        values: Tensor,
        seeds: Tensor,
        pair_indices: Tensor,
        rotation: Tensor,
    ) -> Tensor:
        if not functions:
            return values
        row_count, period = ops.shape(values)[0], len(functions) * self._every
        starts = ops.arange((row_count + period - 1) // period, dtype="int32") * period
        parts = [values]
        for phase, function in enumerate(functions):
            rows = starts + ops.mod(phase - rotation, period)
            random = RowRandom(take_cyclically(seeds, rows))
            paired = take_cyclically(values, take_cyclically(pair_indices, rows))
            strength = self._strength * random.uniform(1)
            parts.append(function(take_cyclically(values, rows), paired, strength, random))
        rows = ops.arange(row_count, dtype="int32")
        phases = ops.mod(rotation + rows, period)
        augmented_rows = row_count + phases * ops.shape(starts)[0] + rows // period
        indices = ops.where(phases < len(functions), augmented_rows, rows)
        return ops.take(ops.concatenate(parts), indices, axis=0)


def _sample_parameters(keys: Tensor, epoch: Tensor) -> tuple[Tensor, Tensor]:
    """Return seeds and pair indices that are independent of those of mixup on the same keys."""
    keys = ops.bitwise_not(keys)
    return derive_seeds(keys, epoch), sample_pair_indices(keys, epoch)


def _replace_leaves(x: Nest, replacements: dict[int, Tensor]) -> Nest:
    leaves = [replacements.get(index, leaf) for index, leaf in enumerate(keras.tree.flatten(x))]
    return keras.tree.pack_sequence_as(x, leaves)


def _apply_to_rows(
    augmentation: Augmentation, x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom
) -> Tensor:
    shape = (-1, math.prod(ops.shape(x)[1:]))
    rows = augmentation(ops.reshape(x, shape), ops.reshape(paired, shape), strength, random)
    return ops.reshape(rows, ops.shape(x))


def _apply_to_masks(
    augmentation: Augmentation | None,
    x: Tensor,
    paired: Tensor,
    strength: Tensor,
    random: RowRandom,
) -> Tensor:
    return x if augmentation is None else augmentation(x, paired, strength[..., None, None], random)


def _apply_to_images(
    augmentation: Augmentation, x: Tensor, paired: Tensor, strength: Tensor, random: RowRandom
) -> Tensor:
    """Scale each image by its own minimum and maximum, so that any pixel range works."""
    original, x, paired = x, images.to_channels_last(x), images.to_channels_last(paired)
    low, high = ops.min(x, (1, 2, 3), keepdims=True), ops.max(x, (1, 2, 3), keepdims=True)
    x, paired = (ops.divide_no_nan(batch - low, high - low) for batch in (x, paired))
    x = low + (high - low) * augmentation(x, paired, strength[..., None, None], random)
    return images.restore_layout(ops.minimum(ops.maximum(x, low), high), original)
