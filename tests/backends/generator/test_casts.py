"""Conversions in generated code, and float16, which is storage that rounds as eager code does."""

import numpy as np
import pytest

import kernelry as kr
from support.plan_steps import assert_as_reference, compiled

DTYPES = [np.dtype(code) for code in "?bhiqBHIQefd"]
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_cast_of_what_the_result_can_hold(guarded, source):
    powers = [
        sign * (2**n + step)
        for n in (7, 8, 15, 24, 31, 32, 53)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    ]
    whole = np.array([0, 1, -1, 3, 2**63 - 1, -(2**63), 2**62 + 2**38 + 1, *powers])
    with np.errstate(over="ignore"):
        x = whole.astype(source)
    if source.kind == "f":
        x = np.concatenate([x, np.array([0.5, -0.5, 2.7, -2.7, -0.0, np.nan, np.inf], source)])

    def held(dtype):
        if source.kind != "f" or dtype.kind not in "iu":
            return x
        low, high = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max + 1)
        return np.where((np.float64(x) > low - 1) & (np.float64(x) < high), x, 0)

    assert_as_reference(lambda *xs: list(map(kr.astype, xs, DTYPES)), *map(held, DTYPES))


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_float_that_no_integer_holds_gives_the_same_everywhere(guarded, source):
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30], source)
    got, _ = compiled(lambda x: [kr.astype(x, name) for name in ("int32", "int64", "uint8")], x)
    assert [set(y.tolist()) for y in got] == [{-(2**31)}, {-(2**63)}, {0}]


def test_the_largest_unsigned_integers_come_from_floats(guarded):
    (got,), _ = compiled(lambda x: kr.astype(x, kr.uint64), np.array([2.0**63, 2.0**64 - 2048, 3]))
    assert got.tolist() == [2**63, 2**64 - 2048, 3]


def test_every_half_widens(guarded):
    assert_as_reference(lambda x: kr.astype(x, kr.float32), HALVES)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_between_halves_and_their_neighbours_round_once(guarded, dtype):
    finite = np.append(HALVES[:0x7C00].astype(dtype), dtype(65536))
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [np.nan, 1e38]])
    assert_as_reference(lambda x: kr.astype(x, kr.float16), np.concatenate([x, -x]).astype(dtype))


def test_jit_rounds_float16_after_each_op(guarded, rng):
    a, b = rng.permutation(HALVES), rng.permutation(HALVES)

    def function(a, b):
        y = kr.sqrt(abs((a + b) * b - a)) / b
        return kr.where(y > a, kr.nn.leaky_relu(y, 0.3), (a - b) ** 2), kr.nextafter(a, b), a // b

    assert len(assert_as_reference(function, a, b)) == 3


def test_a_sum_of_float16_is_rounded_only_at_its_end(guarded):
    ones = np.ones((5000, 40), np.float16)
    got, _ = compiled(lambda x: (x.sum(0), x.T.sum(1), x.mean(), x.cumsum(0)[-1]), ones)
    assert [set(y.ravel().tolist()) for y in got] == [{5000}, {5000}, {1}, {5000}]


def test_a_truth_value_is_any_byte_but_zero(guarded):
    x = np.arange(256, dtype=np.uint8).view(bool)
    (count, opposite), _ = compiled(lambda x: (kr.astype(x, kr.int32).sum(), ~x), x)
    assert (count, opposite.view(np.uint8).tolist()) == (255, [1] + [0] * 255)
