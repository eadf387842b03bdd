"""Python's floats keep their digits: beside float64, and among themselves under jit and grad."""

import copy
import operator
import pickle
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import kernelry as kr

X = np.array([0.7, -1.3, 2.9])


def assigned(x, value):
    x = x.copy()
    x[1:] = value
    return x


# Each takes NumPy or kernelry, a float64 vector and a Python float.
BESIDE_FLOAT64 = {
    "list": lambda xp, x, k: x * [k, 0.2, 0.3],
    "list first": lambda xp, x, k: xp.subtract((k, 2, 0.3), x),
    "nested list": lambda xp, x, k: x + [[k], [0.3]],  # noqa: RUF005
    "list beside integers": lambda xp, x, k: xp.arange(3) * [k, k, 0.3],
    "complex list": lambda xp, x, k: x * [k, 0.1j, 0.3],
    "comparison": lambda xp, x, k: x * 0 + k == [k, 0.1, 0.3],
    "where": lambda xp, x, k: xp.where(x > 0, x, [k, k, 0.3]),
    "maximum": lambda xp, x, k: xp.maximum(x, k),
    "clip": lambda xp, x, k: xp.clip(x, -k, k),
    "clip of a float": lambda xp, x, k: xp.clip(k, 0.01, x),
    "clip by a list": lambda xp, x, k: xp.clip(x, [k, k, k], 2.2),
    "pad": lambda xp, x, k: xp.pad(x, 1, constant_values=k),
    "full": lambda xp, x, k: xp.full(2, k, dtype=x.dtype),
    "full_like": lambda xp, x, k: xp.full_like(x, k),
    "asarray": lambda xp, x, k: xp.asarray([k, 0.3], dtype=x.dtype),
    "astype": lambda xp, x, k: kr.astype([k, 0.3], x.dtype) if xp is kr else np.array([k, 0.3]),
    "astype to integers": lambda xp, x, k: (
        kr.astype(k + 2**24 + 1, kr.int64) if xp is kr else np.int64(2**24 + 1)
    ),
    "assignment": lambda xp, x, k: assigned(x, k),
    "assignment of a list": lambda xp, x, k: assigned(x, [k, 0.3]),
    "concat": lambda xp, x, k: xp.concat([x, [k, 0.3]]),
    "stack": lambda xp, x, k: xp.stack([x, [k, 0.2, 0.3]]),
    "matmul": lambda xp, x, k: x @ [k, 0, 0],
    "einsum": lambda xp, x, k: xp.einsum("i,i->i", x, [k, 0.2, 0.3]),
    "tensordot": lambda xp, x, k: xp.tensordot(x, [k, 0.3], axes=0),
    "vecdot": lambda xp, x, k: xp.vecdot(x, [k, 0, 0]),
    "outer": lambda xp, x, k: xp.linalg.outer(x, [k, 0.3]),
    "cross": lambda xp, x, k: xp.linalg.cross(x, [k, 0, 0]),
    "solve": lambda xp, x, k: xp.linalg.solve(xp.eye(2, dtype=x.dtype), [k, 0.3]),
    "diff": lambda xp, x, k: xp.diff(x, prepend=k, append=[0.3]),
    "diff of a list": lambda xp, x, k: xp.diff([k, 0.3], append=x),
    "sum": lambda xp, x, k: xp.sum([k, 0.3], dtype=x.dtype),
    "prod": lambda xp, x, k: xp.prod([k, 0.3], dtype=x.dtype),
    "linspace": lambda xp, x, k: xp.linspace(k, 0.3, 2, dtype=x.dtype),
    "searchsorted": lambda xp, x, k: xp.searchsorted(x * 0 + k, [k]),
    "isin": lambda xp, x, k: xp.isin(x * 0 + k, [k, 0.3]),
    "prelu": lambda xp, x, k: kr.nn.prelu(x, [k] * 3) if xp is kr else np.where(x > 0, x, x * k),
    "bias": lambda xp, x, k: (
        kr.fused.matmul(x[:, None], [[1.0]], [k]) if xp is kr else x[:, None] + k
    ),
    "batch_norm": lambda xp, x, k: kr.nn.batch_norm(x, k, 1.0, epsilon=0) if xp is kr else x - k,
    "layer_norm": lambda xp, x, k: kr.nn.layer_norm(x, 0.0, [k] * 3) if xp is kr else x * 0 + k,
    "uniform": lambda xp, x, k: (
        kr.random.uniform(kr.random.key(0), 3, x.dtype, k, k) if xp is kr else x * 0 + k
    ),
}


def under_grad(f):
    return lambda x, k: kr.grad(lambda k: (k, f(x, k)), has_aux=True)(k)[1]


@pytest.mark.parametrize("transform", [lambda f: f, kr.jit, under_grad])
@pytest.mark.parametrize("name", BESIDE_FLOAT64)
def test_a_float_beside_float64(name, transform):
    f = BESIDE_FLOAT64[name]
    got = transform(lambda x, k: f(kr, x, k))(kr.asarray(X), 0.1)
    np.testing.assert_array_equal(got.numpy(), f(np, X, 0.1), strict=True)


def test_a_result_is_fed_back_with_all_its_digits():
    traces, clock, ours = [], 1e5, 1e5
    step = kr.jit(lambda t: traces.append(1) or t + 1e-3)
    for _ in range(100):
        clock, ours = clock + 1e-3, step(ours)
    twins = ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), np.asarray(ours)
    assert ([float(twin) for twin in twins], len(traces)) == ([clock] * 4, 1)
    assert ours.dtype == ours.numpy().dtype == kr.float32
    assert (kr.ones(1, dtype=kr.float64) * ours).item() == clock


def test_gradient_descent_on_a_float():
    ours = expected = 0.1
    for _ in range(20):
        ours -= 0.1 * kr.grad(lambda k: (k - 1e-9) * (k - 1e-9))(ours)
        expected -= 0.1 * 2 * (expected - 1e-9)
    assert float(ours) == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("transform", [lambda f: f, kr.jit])
def test_custom_and_stopped_gradients_keep_the_digits(transform):
    @kr.custom_grad
    def tripled(k):
        return k * 3, lambda dy: dy * k

    value, slope = transform(kr.value_and_grad(lambda k: tripled(k) * kr.stop_gradient(k)))(0.1)
    assert (float(value), float(slope)) == (0.1 * 3 * 0.1, 0.1 * 0.1)


def test_a_traced_bound_has_the_gradient_of_a_fixed_one():
    slope = kr.grad(lambda x, low, high: kr.sum(kr.clip(x, low, high)))
    for f in (slope, kr.jit(slope)):
        assert f(np.float32([0, 0.5, 1, 2, 3]), 0.5, 2.0).tolist() == [0, 0, 1, 0, 0]


@pytest.mark.parametrize("transform", [lambda f: f, kr.jit])
def test_a_device_needs_no_float64(backend, transform):
    f = transform(kr.value_and_grad(lambda k, x: kr.sum(x * (1 - k)) + kr.sum(x * k * k)))
    with kr.flags.override(fallback="allow" if backend == "cpu" else "error"):
        value, slope = f(2.0, np.float32([1, 2]))
    assert (float(value), float(slope), slope.device) == (9, 9, backend)


@dataclass
class Record:
    value: object


# How an operand is passed, and how the function gets it out again.
HOLDERS = [
    (lambda v: v, lambda v: v),
    (lambda v: [v], lambda held: held[0]),
    (lambda v: {"k": (v,)}, lambda held: held["k"][0]),
    (Record, lambda held: held.value),
    (lambda v: SimpleNamespace(value=v), lambda held: held.value),
]
DTYPES = [kr.float16, kr.float32, kr.float64, kr.int8, kr.int32, kr.int64]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
FORMULAS = [
    *ARITHMETIC * 2,
    kr.multiply,
    kr.maximum,
    lambda a, b: -abs(a) + b,
    lambda a, b: (a > b) * 0.1 + b,
    lambda a, b: (a <= b) * a,
    lambda a, b: kr.where(a >= b, a, b),
    lambda a, b: (
        kr.multiply([a, b, 0.3], b) if np.ndim(a) == np.ndim(b) == 0 else kr.add(a, [0.1, 0.2, 3])
    ),
]


def operand(pick):
    number = pick.uniform(1, 3)
    return pick.choice(
        [
            number,
            number,
            1.5 + number * 1e-9,  # these differ in float64 alone
            1.5 + number * 1e-9,
            pick.randint(1, 3),
            kr.asarray(np.array([number, 1.1, 2.7]), pick.choice(DTYPES)),
            kr.asarray(number, pick.choice(DTYPES)),
        ]
    )


def random_program(pick, count, formulas):
    steps = [(pick.choice(formulas), pick.randrange(count)) for _ in range(pick.randint(1, 4))]

    def run(y, *others):
        given = (y, *others)
        for formula, i in steps:
            y = formula(y, given[i])
        return y

    return run


def assert_same(got, want):
    """A Python number must come back whole, and anything else with its dtype."""
    np.testing.assert_array_equal(np.asarray(got), np.asarray(want), strict=True)


@pytest.mark.parametrize("seed", range(300))
def test_jit_gives_the_eager_result(seed):
    pick = random.Random(seed)
    run, holders = random_program(pick, 3, FORMULAS), pick.choices(HOLDERS, k=3)

    def f(*held):
        return run(*(take(each) for (_, take), each in zip(holders, held, strict=True)))

    jitted = kr.jit(f)
    with kr.use_backend("reference"):
        for _ in range(3):
            arguments = [hold(operand(pick)) for hold, _ in holders]
            assert_same(jitted(*arguments), f(*arguments))


@pytest.mark.parametrize("seed", range(150))
def test_grad_gives_the_eager_value_and_its_slope(seed):
    pick = random.Random(seed)
    run, k = random_program(pick, 3, ARITHMETIC), pick.uniform(4, 5)
    others = [operand(pick), operand(pick)]

    def f(k, *others):
        y = run(k, *others)
        return kr.sum(y) if np.ndim(y) else y

    # A complex step gives the slope of a rational function to the last digits.
    wide = [np.asarray(x, np.complex128) for x in others]
    slope = np.sum(run(k + 1e-30j, *wide)).imag * 1e30
    narrowest = min(
        (np.result_type(x.dtype, "e") for x in others if hasattr(x, "dtype")), default="d"
    )
    with kr.use_backend("reference"):
        for both in (kr.value_and_grad(f), kr.jit(kr.value_and_grad(f))):
            value, gradient = both(k, *others)
            assert_same(value, f(k, *others))
            tolerance = 100 * float(np.finfo(narrowest).eps)
            assert float(gradient) == pytest.approx(slope, rel=tolerance, abs=tolerance)
