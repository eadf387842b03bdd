"""Integers at their edges give NumPy's results in generated code, and never trap."""

import operator

import numpy as np
import pytest

import kernelry as kr
from support.plan_steps import assert_as_reference, compiled

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
RISKY = [operator.floordiv, operator.mod, operator.lshift, operator.rshift, operator.pow]


def edges(dtype):
    limits, bits = np.iinfo(dtype), 8 * dtype.itemsize
    small = [0, 1, 2, 3, 7, 10, bits - 1, bits, bits + 1, limits.max // 2 + 1, limits.max // 3]
    numbers = [*small, *(-n for n in small), limits.min, limits.min + 1, limits.max - 1, limits.max]
    return np.array(sorted({n for n in numbers if limits.min <= n <= limits.max}), dtype)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_every_pair_of_edges(guarded, dtype):
    a, b = (x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype)))
    assert_as_reference(lambda a, b: [*(op(a, b) for op in RISKY), abs(a) * -b + kr.sign(a)], a, b)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_constants_that_are_baked_into_the_code(guarded, dtype):
    x, limits = edges(np.dtype(dtype)), np.iinfo(dtype)
    numbers = [n for n in (0, 2, 7, 64, -1, -3, limits.min, limits.max) if n >= limits.min]

    def every_op(x, n):
        """As one formula, in which no error could cancel another."""
        return sum(op(x, n) * (2 * i + 1) for i, op in enumerate(RISKY))

    assert_as_reference(lambda x: [every_op(x, n) for n in numbers], x)


def test_the_reference_itself_has_the_edges_right(guarded):
    lowest = np.int32([-(2**31)] * 3)
    (quotient, rest), _ = compiled(lambda a, b: (a // b, a % b), lowest, np.int32([-1, 0, 3]))
    assert quotient.tolist() == [-(2**31), 0, -(2**31) // 3]
    assert rest.tolist() == [0, 0, -(2**31) % 3]


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "uint32"])
def test_division_through_floats_is_exact(guarded, dtype, rng):
    limits = np.iinfo(dtype)
    a, b = rng.integers(limits.min, limits.max, (2, 20_000), dtype, endpoint=True)
    b >>= rng.integers(0, limits.bits, b.size).astype(dtype)
    # Multiples of the divisor and their neighbours are where a rounded quotient would be wrong.
    a = a - a % np.where(b == 0, 1, b) + rng.integers(-1, 2, a.size).astype(dtype)
    assert_as_reference(lambda a, b: (a // b, a % b), a, b)
