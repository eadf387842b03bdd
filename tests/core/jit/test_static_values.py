"""Static arguments that equality and hashes do not tell apart."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pytest

import kernelry as kr

X = kr.asarray([1.0, 2.0, 3.0])


def test_an_object_whose_hash_changes():
    @dataclass(unsafe_hash=True)
    class Options:
        n: int

    options, f = Options(0), kr.jit(lambda options: X * options.n)
    for options.n in [*range(70), 0]:
        assert f(options)[0] == options.n


@dataclass(frozen=True)
class Frozen:
    value: object


@pytest.mark.parametrize(
    ("read", "values"),
    [
        (lambda v: v.value, [Frozen(1), Frozen(1.0), Frozen(True)]),
        (lambda v: v.value[0], [Frozen((1,)), Frozen((1.0,))]),
        (lambda v: 1 / kr.asarray(v.value), [Frozen(0.0), Frozen(-0.0)]),
        (lambda v: next(iter(v)), [{1: X}, {1.0: X}, {True: X}]),
        (lambda v: next(iter(v))[0], [{(1,): X}, {(1.0,): X}]),
        (lambda v: next(iter(v)), [frozenset([1]), frozenset([1.0])]),
        (lambda v: len(str(v)), [Decimal("1.0"), Decimal("1.00")]),
        (lambda v: v.start, [range(0), range(2, 2)]),
        (lambda v: v, [-1, -2]),  # whose hashes are equal
    ],
)
def test_static_values_that_are_equal_but_differ(read, values):
    def f(value):
        return kr.asarray(read(value))

    jitted = kr.jit(f)
    for value in values * 2:
        np.testing.assert_array_equal(jitted(value), f(value), strict=True)
