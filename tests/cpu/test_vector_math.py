"""The generated elementary functions, against float64 over the whole range of float32."""

import math

import numpy as np
import pytest

import kernelry as kr
from layer_cases import Case, run_compiled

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
