"""The generated elementary functions, against float64 over the whole range of float32."""

import math

import numpy as np
import pytest

import kernelry as kr
from support.layer_cases import Case, run_compiled

SIZES = (0, 1, 2, 3, 0.5, 2.5, 1e-45, 1e-39, 1e-8, 87.5, 88.7, 88.8, 103, 105, 2**23 - 0.5, 3e38)
EDGES = np.float32([np.nan] + [sign * x for x in (*SIZES, np.inf) for sign in (1.0, -1.0)])
FUNCTIONS = {
    "exp": (kr.exp, np.exp),
    "expm1": (kr.expm1, np.expm1),
    "log": (kr.log, np.log),
    "log1p": (kr.log1p, np.log1p),
    "tanh": (kr.tanh, np.tanh),
    "floor": (kr.floor, np.floor),
    "ceil": (kr.ceil, np.ceil),
    "trunc": (kr.trunc, np.trunc),
    "round": (kr.round, np.round),
    "sign": (kr.sign, np.sign),
    "sqrt": (kr.sqrt, np.sqrt),
    "sigmoid": (kr.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "elu": (kr.nn.elu, lambda x: np.where(x < 0, np.expm1(x), x)),
}


@pytest.fixture(params=["host", "sse"])
def target(request):
    """With and without fused multiply-adds."""
    with kr.flags.override(cpu_target=request.param):
        yield


def check(function, oracle, inputs, units):
    with np.errstate(all="ignore"):
        expected = np.float32(oracle(*map(np.float64, inputs)))
    got = run_compiled(Case(function, inputs, expected))
    np.testing.assert_allclose(got, expected, rtol=units * 2.0**-23, atol=3e-45)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_three_units_in_the_last_place(name, target, rng):
    any_float = rng.integers(0, 0x7F800000, 50_000, np.int32).view(np.float32)
    x = np.concatenate([EDGES, any_float, -any_float, np.linspace(-110, 110, 50_001)])
    check(*FUNCTIONS[name], (np.float32(x),), units=3)


def test_erf_is_within_four_units(target):
    x = np.concatenate([EDGES, np.linspace(-5, 5, 100_001, dtype=np.float32)])
    check(lambda x: kr.run_kernel("Erf", {"x": x}), np.vectorize(math.erf), (x,), units=4)


ERF = {kr: lambda x: kr.run_kernel("Erf", {"x": x}), np: np.vectorize(math.erf)}
AROUND_GELU = {
    "by division": lambda xp, x: x * (ERF[xp](x / 2**0.5) + 1) * 0.5,
    "by a shift and a scale": lambda xp, x: x * ((1 + ERF[xp](x * 0.5**0.5)) * 0.5),
    "by tanh": lambda xp, x: 0.5 * x * (1 + xp.tanh(0.7978846 * (x + 0.044715 * x**3))),
    "nearly one": lambda xp, x: ERF[xp](x) + 1.001,
    "minus one": lambda xp, x: xp.tanh(x) - 1,
    "erf read again": lambda xp, x: ((y := ERF[xp](x / 3)) + 1) * y,
    "a denormal divisor": lambda xp, x: ERF[xp](x / 2.0**-140) + 1,
}


@pytest.mark.parametrize("name", AROUND_GELU)
def test_gelu_and_its_near_misses(name, target):
    x = np.concatenate([EDGES[abs(EDGES) != 3e38], np.linspace(-20, 20, 40_001, dtype=np.float32)])
    with np.errstate(all="ignore"):
        expected = AROUND_GELU[name](np, np.float64(x))
    got = run_compiled(Case(lambda x: AROUND_GELU[name](kr, x), (x,), expected))
    # As for erf itself, whose error the near misses keep where the sum cancels.
    np.testing.assert_allclose(got, expected, rtol=4 * 2.0**-23, atol=4 * 2.0**-23)


def test_gelu_vanishes_far_below_zero(target):
    x = -np.geomspace(12, 3e38, 10_000, dtype=np.float32)
    assert not run_compiled(Case(kr.nn.gelu, (x,), x)).any()


def test_softmax_keeps_the_digits_of_its_smallest_results(target):
    def oracle(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    x = np.stack([np.zeros(50_001), np.linspace(-110, 0, 50_001)], 1)
    check(kr.nn.softmax, oracle, (np.float32(x),), units=3)


def test_pow_follows_c_in_every_special_case(target):
    check(kr.pow, np.power, (EDGES[:, None], EDGES[None, :]), units=1)


def test_pow_is_within_one_unit_even_for_large_results(target, rng):
    a, b = np.float32(rng.uniform(0, 4, 50_000)), np.float32(rng.uniform(-60, 60, 50_000))
    check(kr.pow, np.power, (a, b), units=1)


def test_pow_of_small_integers_is_exact(target):
    a, b = np.arange(-15, 16, dtype=np.float32)[:, None], np.arange(7, dtype=np.float32)
    check(kr.pow, np.power, (a, b), units=0)


def test_a_deep_product_does_not_drift_whatever_its_depth():
    x = np.full(200_003, 0.1, np.float32)  # a prime
    check(lambda x: x @ x, lambda x: x @ x, (x,), units=500)


def test_a_large_window_does_not_drift():
    x = np.full((1, 224, 224, 2), 0.1, np.float32)
    check(lambda x: kr.nn.avg_pool(x, 224), lambda x: x.mean((1, 2), keepdims=True), (x,), units=40)


@pytest.mark.parametrize("shape", [(3_000_000, 1), (1_000_000, 3)])
def test_long_sums_do_not_drift(shape):
    x = np.full(shape, 0.1, np.float32)
    check(lambda x: kr.sum(x, axis=0), lambda x: x.sum(0), (x,), units=20)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", [-1, -0.5, 0.5, 1.5, 3, 4])
def test_cheaper_powers_keep_their_special_values(dtype, exponent, rng):
    x = np.concatenate([EDGES, rng.uniform(0, 9, 999)]).astype(dtype)
    with np.errstate(all="ignore"):
        # An array of exponents, since NumPy takes a square root for a lone 0.5.
        expected = np.power(np.longdouble(x), np.full(x.size, exponent, np.longdouble)).astype(
            dtype
        )
    got = run_compiled(Case(lambda x: x**exponent, (x,), expected))
    info, numbers = np.finfo(dtype), ~np.isnan(expected)
    np.testing.assert_allclose(got, expected, rtol=2.5 * info.eps, atol=2 * info.smallest_subnormal)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))
