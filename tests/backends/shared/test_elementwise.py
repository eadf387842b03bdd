"""Elementwise ops, against Python's own arithmetic or NumPy in float64."""

import math
import operator

import numpy as np
import pytest

import kernelry as kr
from support.routes import run

UNARY = {
    "Abs": (kr.abs, abs),
    "Neg": (kr.negative, operator.neg),
    "Square": (kr.square, lambda x: x * x),
    "Sqrt": (kr.sqrt, lambda x: math.sqrt(x) if x >= 0 else math.nan),
    "Exp": (kr.exp, math.exp),
    "Expm1": (kr.expm1, math.expm1),
    "Log": (kr.log, lambda x: math.log(x) if x > 0 else math.nan),
    "Log1p": (kr.log1p, lambda x: math.log1p(x) if x > -1 else math.nan),
    "Tanh": (kr.tanh, math.tanh),
    "Floor": (kr.floor, math.floor),
    "Relu": (kr.nn.relu, lambda x: max(x, 0)),
    "Relu6": (kr.nn.relu6, lambda x: min(max(x, 0), 6)),
    "Elu": (kr.nn.elu, lambda x: x if x > 0 else math.expm1(x)),
    "Sigmoid": (kr.nn.sigmoid, lambda x: math.exp(x) / (1 + math.exp(x))),
    "LeakyRelu": (lambda x: kr.nn.leaky_relu(x, -1.5), lambda x: x if x > 0 else -1.5 * x),
    "ClipByValue": (lambda x: kr.clip(x, -1, 2.5), lambda x: min(max(x, -1), 2.5)),
}
BINARY = {
    "Add": (kr.add, operator.add),
    "Sub": (kr.subtract, operator.sub),
    "Multiply": (kr.multiply, operator.mul),
    "RealDiv": (kr.divide, operator.truediv),
    "Pow": (kr.pow, lambda a, b: a**b if a > 0 else math.nan),
    "Maximum": (kr.maximum, max),
    "Minimum": (kr.minimum, min),
    "Prelu": (kr.nn.prelu, lambda a, b: a if a > 0 else a * b),
}
COMPARISONS = {
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
}
SHAPES = [((), ()), ((37,), (37,)), ((3, 1, 5), (7, 1)), ((), (2, 9)), ((2, 1, 3, 1), (2, 1, 17))]


def each(function, *arrays):
    return np.vectorize(lambda *xs: function(*map(float, xs)), otypes=[float])(*arrays)


@pytest.mark.parametrize("kernel", UNARY)
def test_unary(backend, rng, kernel):
    function, oracle = UNARY[kernel]
    for shape, spread in (((), 1), ((3, 1, 7), 1e-5), ((1003,), 5)):
        x = np.asarray(spread * rng.standard_normal(shape), np.float32)
        y = run(kernel, function, x)
        assert (y.shape, y.dtype) == (shape, np.float32)
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(y, each(oracle, x), rtol=1e-5)


@pytest.mark.parametrize("kernel", BINARY)
def test_binary(backend, rng, kernel):
    function, oracle = BINARY[kernel]
    for shapes in SHAPES:
        a, b = (np.asarray(rng.standard_normal(shape), np.float32) for shape in shapes)
        y = run(kernel, function, a, b)
        assert (y.shape, y.dtype) == (np.broadcast_shapes(*shapes), np.float32)
        np.testing.assert_allclose(y, each(oracle, a, b), rtol=1e-5)


@pytest.mark.parametrize("kernel", COMPARISONS)
def test_comparison_operators(backend, kernel):
    row = np.array([-np.inf, -1, -0.0, 0, 2, np.nan], np.float32)
    y = run(kernel, COMPARISONS[kernel], kr.asarray(row[:, None]), row)
    assert y.dtype == bool
    assert y.tolist() == [[COMPARISONS[kernel](a, b) for b in row.tolist()] for a in row.tolist()]


def test_where_broadcasts_all_three(backend):
    a, b = np.float32([1, 2, 3]), np.float32(np.nan)
    y = run("Select", kr.where, np.array([[True], [False]]), a, b)
    np.testing.assert_array_equal(y, [[1, 2, 3], [np.nan] * 3])


def test_casts_round_toward_zero(backend):
    x = np.float32([-1.9, -0.5, 0, 2.7])
    assert run("Cast", kr.astype, x, kr.int32).tolist() == [-1, 0, 0, 2]
    assert run("Cast", kr.astype, x, kr.bool).tolist() == [True, True, False, True]


def test_integer_arithmetic_is_exact(backend):
    assert int(kr.asarray(2**62 + 1) + 2) == 2**62 + 3
    assert kr.pow([2, -1, 1, 3], [-1, -3, -2, 4]).numpy().tolist() == [0, -1, 1, 81]
    assert kr.matmul(np.int32([[2**24 + 1]]), np.int32([[3]])).numpy().item() == 3 * 2**24 + 3


@pytest.mark.parametrize(
    ("function", "a", "b", "dtype"),
    [
        (kr.add, 1, 2, "int64"),
        (kr.add, 1, 2.0, "float32"),
        (kr.divide, 1, 2, "float32"),
        (kr.add, np.float16([1]), 2.5, "float16"),
        (kr.add, np.int8([1]), 2, "int8"),
        (kr.add, np.int8([1]), np.uint8([1]), "int16"),
        (kr.add, np.int32([1]), 0.5, "float64"),
        (kr.add, np.float32([1]), np.float64(1), "float64"),
        (kr.add, np.float32([1]), 1j, "complex64"),
    ],
)
def test_promotion(function, a, b, dtype):
    assert function(a, b).dtype == dtype
    assert function(b, a).dtype == dtype


def test_a_python_float_keeps_its_precision_beside_float64():
    assert float(kr.asarray(np.float64(1)) * 0.1) == 0.1
