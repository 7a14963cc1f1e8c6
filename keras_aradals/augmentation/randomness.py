"""Counter-based random numbers on the device.

A row's numbers depend only on its int32 key and the epoch, so they are the same in any batch, on
any replica and in a resumed run. All int32 arithmetic wraps around.
"""

import math

from keras import ops

from keras_aradals.utils.types import Tensor

_MANTISSA_BITS = 22
# 2^32 over the golden ratio squared, and the odd multipliers of an xorshift-multiply hash.
_GOLDEN_STRIDE, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0x61C88647, 0x7FEB352D, 0x2C1B3C6D


def _xorshift(bits: Tensor, shift: int) -> Tensor:
    high_bits = ops.bitwise_and(ops.right_shift(bits, shift), 2 ** (32 - shift) - 1)
    return ops.bitwise_xor(bits, high_bits)


def mix_bits(bits: Tensor) -> Tensor:
    """Hash int32 values bijectively, so that each input bit affects every output bit."""
    bits = _xorshift(bits, 16) * _FIRST_MULTIPLIER
    return _xorshift(_xorshift(bits, 15) * _SECOND_MULTIPLIER, 16)


def derive_seeds(keys: Tensor, counter: Tensor) -> Tensor:
    """Return independent int32 seeds for each value of the int32 scalar `counter`."""
    return mix_bits(mix_bits(keys) + ops.cast(counter, "int32") * _GOLDEN_STRIDE)


def sample_low_discrepancy(keys: Tensor, epoch: Tensor) -> Tensor:
    """Return a number in (0, 1) for each row. Over the epochs a row's numbers spread evenly."""
    bits = mix_bits(keys) + ops.cast(epoch, "int32") * _GOLDEN_STRIDE
    return _to_unit_interval(ops.right_shift(bits, 32 - _MANTISSA_BITS))


def _to_unit_interval(bits: Tensor) -> Tensor:
    bits = ops.bitwise_and(bits, 2**_MANTISSA_BITS - 1)
    return (ops.cast(bits, "float32") + 0.5) / 2**_MANTISSA_BITS


class RowRandom:
    """Each call returns new float32 numbers of shape `(rows, *shape)`, for one int32 seed a row."""

    def __init__(self, seeds: Tensor) -> None:
        self._seeds, self._call_count = seeds, 0

    def uniform(self, *shape: Tensor) -> Tensor:
        self._call_count += 1
        seeds = mix_bits(self._seeds + self._call_count * _GOLDEN_STRIDE % 2**31)
        counters = ops.arange(math.prod(shape), dtype="int32") * _GOLDEN_STRIDE
        return ops.reshape(_to_unit_interval(mix_bits(seeds[:, None] - counters)), (-1, *shape))

    def normal(self, *shape: Tensor) -> Tensor:
        return math.sqrt(2) * ops.erfinv(2 * self.uniform(*shape) - 1)
