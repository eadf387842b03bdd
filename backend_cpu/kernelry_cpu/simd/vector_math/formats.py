"""The bits of float32 and float64."""

from typing import NamedTuple

import numpy as np

from kernelry_cpu.simd.elements import FLOAT32, FLOAT64, DType, integer_like
from kernelry_cpu.simd.vectors import Vec


class Format(NamedTuple):
    dtype: DType
    # Without the leading one, which is not stored.
    mantissa_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds to a whole number, which lands in the sum's lowest bits."""
        return 1.5 * 2.0**self.mantissa_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    def bits(self, value: float) -> int:
        return int(np.array(value, self.dtype).view(integer_like(self.dtype)))


FORMATS = {FLOAT32: Format(FLOAT32, 23, 127), FLOAT64: Format(FLOAT64, 52, 1023)}


def bits_of(x: Vec) -> Vec:
    """Unsigned, so `>>` shifts zeros in."""
    return x.bitcast(integer_like(x.dtype, "u"))


def with_sign_of(x: Vec, other: Vec) -> Vec:
    return x.intrinsic("copysign", other)


def flipped(x: Vec, bits: Vec) -> Vec:
    """`x`, negated where the highest of `bits` is set."""
    return (bits_of(x) ^ (bits & FORMATS[x.dtype].bits(-0.0))).bitcast(x.dtype)


def lowest_bits_as_exponent(x: Vec) -> Vec:
    """2^n, from the sum of n, the bias and the rounder."""
    return (bits_of(x) << FORMATS[x.dtype].mantissa_bits).bitcast(x.dtype)


def two_to(whole: Vec) -> Vec:
    """For a normal result."""
    form = FORMATS[whole.dtype]
    return lowest_bits_as_exponent(whole + (form.rounder + form.bias))


def leading_power(x: Vec) -> Vec:
    """The greatest power of two that is at most a normal |x|."""
    return (bits_of(x) & FORMATS[x.dtype].bits(np.inf)).bitcast(x.dtype)


def inverse_of_power(power: Vec) -> Vec:
    """Of a power of two, where both are normal."""
    return (2 * FORMATS[power.dtype].bits(1.0) - bits_of(power)).bitcast(power.dtype)
