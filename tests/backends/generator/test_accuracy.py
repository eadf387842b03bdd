"""The generated elementary functions keep to the bounds of docs/accuracy.md on every target."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import mpmath
import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.simd.targets import NATIVE_TARGETS
from support.layer_cases import Case, run_compiled
from support.requirements import require_backend


class Row(NamedTuple):
    function: Callable
    # The oracle for float32, in float64, and for the special values of both.
    in_numpy: Callable
    # The oracle for float64.
    in_mpmath: Callable
    # In ulp, for float32 and float64.
    bounds: tuple[float, float] = (2, 2)


def sigmoid(exp):
    return lambda x: 1 / (1 + exp(-x))


def floor_divide(a, b):
    return np.where(np.isinf(a) | np.isinf(b), a / b, np.floor_divide(a, b))


UNARY = {
    "exp": Row(kr.exp, np.exp, mpmath.exp),
    "expm1": Row(kr.expm1, np.expm1, mpmath.expm1, (2.5, 2)),
    "log": Row(kr.log, np.log, mpmath.log, (3, 1)),
    "log1p": Row(kr.log1p, np.log1p, mpmath.log1p, (4.5, 2)),
    "log2": Row(kr.log2, np.log2, lambda x: mpmath.log(x, 2)),
    "log10": Row(kr.log10, np.log10, mpmath.log10),
    "sigmoid": Row(kr.nn.sigmoid, sigmoid(np.exp), sigmoid(mpmath.exp), (4, 3)),
    "erf": Row(
        lambda x: kr.run_kernel("Erf", {"x": x}), np.vectorize(math.erf), mpmath.erf, (5.5, 2)
    ),
    "sin": Row(kr.sin, np.sin, mpmath.sin),
    "cos": Row(kr.cos, np.cos, mpmath.cos),
    "tan": Row(kr.tan, np.tan, mpmath.tan),
    "asin": Row(kr.asin, np.arcsin, mpmath.asin),
    "acos": Row(kr.acos, np.arccos, mpmath.acos),
    "atan": Row(kr.atan, np.arctan, mpmath.atan),
    "sinh": Row(kr.sinh, np.sinh, mpmath.sinh),
    "cosh": Row(kr.cosh, np.cosh, mpmath.cosh),
    "tanh": Row(kr.tanh, np.tanh, mpmath.tanh, (3, 2)),
    "asinh": Row(kr.asinh, np.arcsinh, mpmath.asinh),
    "acosh": Row(kr.acosh, np.arccosh, mpmath.acosh),
    "atanh": Row(kr.atanh, np.arctanh, mpmath.atanh),
}


def logaddexp(a, b):
    return max(a, b) + mpmath.log1p(mpmath.exp(-abs(a - b)))


BINARY = {
    "pow": Row(kr.pow, np.power, mpmath.power, (1, 1)),
    "atan2": Row(kr.atan2, np.arctan2, mpmath.atan2),
    "hypot": Row(kr.hypot, np.hypot, mpmath.hypot),
    "logaddexp": Row(kr.logaddexp, np.logaddexp, logaddexp, (3, 3)),
}
ROUNDED = UNARY | BINARY
# With NumPy's function, and the number of arguments.
EXACT = {
    "floor": (kr.floor, np.floor, 1),
    "round": (kr.round, np.rint, 1),
    "sign": (kr.sign, np.sign, 1),
    "remainder": (kr.remainder, np.remainder, 2),
    "floor_divide": (kr.floor_divide, floor_divide, 2),
    "nextafter": (kr.nextafter, np.nextafter, 2),
}
TARGETS = [
    *(pytest.param(("cpu", {"cpu_target": name}), id=name) for name in NATIVE_TARGETS),
    *(
        pytest.param(("wasm", {"wasm_relaxed_simd": relaxed}), id=name, marks=pytest.mark.wasm)
        for name, relaxed in [("wasm", False), ("wasm-relaxed", True)]
    ),
]
# Points in each range. mpmath is slow.
COUNTS = {np.float32: 5000, np.float64: 120}
# Unusually close to a multiple of π / 2: a huge and a small one of each type.
HARD_ANGLES = [6381956970095103 * 2.0**797, 16367173 * 2.0**72, 45.553093477052, 252.89820861816406]

pytestmark = pytest.mark.parametrize("dtype", COUNTS)


@pytest.fixture(params=TARGETS, autouse=True)
def target(request):
    backend, flags = request.param
    require_backend(backend)
    with kr.use_backend(backend), kr.flags.override(**flags), np.errstate(all="ignore"):
        yield


def run(function, *inputs):
    result = run_compiled(Case(function, inputs, None))
    assert result.dtype == inputs[0].dtype
    return result


def edges(dtype):
    """Special values, the ends of ranges, and the floats next to them, with both signs."""
    info = np.finfo(dtype)
    tiniest, overflow = info.smallest_subnormal, math.log(info.max)
    sizes = [0, 0.5, 1, 2, 2.5, 3, tiniest, info.tiny, info.eps, 1 / info.eps, info.max, np.inf]
    sizes = np.array([*sizes, overflow, overflow + math.log(2), -math.log(tiniest)], dtype)
    sizes = np.unique([sizes, *(np.nextafter(sizes, dtype(end)) for end in (0, np.inf))])
    return np.concatenate([sizes, -sizes, [dtype(np.nan)]])


@cache
def points(arguments, dtype):
    rng, count = np.random.default_rng(0), COUNTS[dtype]
    reach = 1.06 * math.log(np.finfo(dtype).max)

    def within(size):
        return rng.uniform(-size, size, count)

    def sizes(low, high):
        return rng.choice([-1, 1], count) * 2 ** rng.uniform(low, high, count)

    def any_float():
        x = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
        return np.nan_to_num(x)

    if arguments == 1:
        quarter_turns = np.round(sizes(0, 36)) * (np.pi / 2)
        ranges = [edges(dtype), HARD_ANGLES, quarter_turns, any_float(), sizes(-60, 40)]
        ranges += [1 + sizes(-53, 0), sizes(-53, 0) - 1, *map(within, (1, 2, 7, 40, reach))]
        return (np.concatenate(ranges).astype(dtype),)
    x, divisor = any_float(), within(10).astype(dtype)
    pairs = [
        [grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))],
        (any_float(), any_float()),
        (within(4), within(4)),
        (within(40), np.round(within(40))),
        (x, x * sizes(-60, 2)),
        (divisor * np.round(sizes(0, 56)), divisor),
        # Powers from the least to the greatest.
        *((a, within(reach) / np.log(a)) for a in (abs(x), 1 + within(0.4), 1 + sizes(-50, -1))),
    ]
    return tuple(np.concatenate(side).astype(dtype) for side in zip(*pairs, strict=True))


@cache
def truth(name, dtype):
    """The true values in float64, and how far from those they are, as a fraction."""
    row, inputs = ROUNDED[name], points(1 if name in UNARY else 2, dtype)
    nearest = row.in_numpy(*(x.astype(np.float64) for x in inputs))
    fractions = np.zeros_like(nearest)
    if dtype == np.float64:
        # mpmath has no signed zeros. The sigmoid's formula overflows before its result is 0.
        ordinary = np.isfinite([nearest, *inputs]).all(0) & np.all(inputs, 0)
        ordinary &= (nearest != 0) | (name == "sigmoid")
        with mpmath.workprec(100):
            for i in np.flatnonzero(ordinary):
                value = row.in_mpmath(*(mpmath.mpf(float(x[i])) for x in inputs))
                nearest[i] = float(value)
                fractions[i] = float(value / float(value) - 1) if nearest[i] else 0
    return inputs, nearest, fractions


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", ROUNDED)
def test_error_is_within_the_bound(name, dtype):
    row, (inputs, nearest, fractions) = ROUNDED[name], truth(name, dtype)
    got, expected = run(row.function, *inputs), nearest.astype(dtype)

    special = ~np.isfinite(expected) | ((nearest == 0) & (got == 0))
    if name == "logaddexp":
        special &= nearest != 0  # its sum may cancel
    assert_same(got[special], expected[special])

    size = np.maximum(abs(nearest), abs(np.maximum(*inputs)) if name == "logaddexp" else 0)
    info = np.finfo(dtype)
    ulp = np.ldexp(float(info.eps), np.frexp(np.maximum(size, info.tiny))[1] - 1)
    errors = np.where(special, 0, abs((got - nearest) / ulp - nearest / ulp * fractions))
    worst = errors.argmax()
    assert errors[worst] <= row.bounds[dtype == np.float64], [x[worst] for x in inputs]


@pytest.mark.parametrize("name", EXACT)
def test_same_bits_as_numpy(name, dtype):
    function, oracle, arguments = EXACT[name]
    inputs = points(arguments, dtype)
    assert_same(run(function, *inputs), oracle(*inputs))


def test_results_that_a_float_can_hold_are_exact(dtype):
    def check(function, cases):
        *inputs, expected = (np.array(column, dtype) for column in zip(*cases, strict=True))
        assert_same(run(function, *inputs), expected)

    info = np.finfo(dtype)
    whole = 2 ** (info.nmant + 1)
    exponents = range(info.minexp - info.nmant, info.maxexp)
    check(kr.log2, [(2.0**k, k) for k in exponents])
    check(kr.log10, [(float(f"1e{k}"), k) for k in range(int(math.log10(info.max)) + 1)])
    powers = [(a, b, a**b) for a in range(-99, 100) for b in range(54) if abs(a**b) <= whole]
    roots = [(a * a, b / 2, a**b) for a in range(200) for b in (1, 3)]
    check(kr.pow, [*powers, *roots, *((2, k, 2.0**k) for k in exponents)])
    sides = [(m * m - n * n, 2 * m * n, m * m + n * n) for m in range(50) for n in range(m)]
    check(kr.hypot, sides)
    for function in (kr.exp, kr.cos, kr.cosh):
        check(function, [(0.0, 1), (-0.0, 1)])
    for name in ("erf", "tanh"):
        check(UNARY[name].function, [(x, np.sign(x)) for x in (-np.inf, -20, 20, np.inf)])


@pytest.mark.parametrize("name", ["sin", "log"])
def test_a_lane_is_the_same_beside_one_that_takes_the_slow_path(name, dtype, rng):
    x = rng.uniform(0, 100, 1000).astype(dtype)
    mixed = x.copy()
    mixed[::2] = np.resize([1e30, 0, np.inf, np.nan], 500)
    assert_same(run(UNARY[name].function, mixed)[1::2], run(UNARY[name].function, x)[1::2])
