"""The functions that are built from other kernels, against NumPy in float64."""

import numpy as np
import pytest

import kernelry as kr
from support.oracles import assert_close

eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, kr.jit], ids=["eager", "jit"])
everywhere = pytest.mark.parametrize(
    ("backend", "wrap"),
    [("reference", lambda f: f), ("cpu", kr.jit), ("wasm", kr.jit), ("gpu", kr.jit)],
    indirect=["backend"],
)
INF = np.inf


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


# Each with its value and its slope.
ACTIVATIONS = {
    "silu": (lambda x: x * sigmoid(x), lambda x: sigmoid(x) * (1 + x * sigmoid(-x))),
    "softplus": (lambda x: np.logaddexp(0, x), sigmoid),
}


def with_slopes(f):
    return kr.grad(lambda x: (kr.sum(y := f(x)), y), has_aux=True)


@everywhere
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_their_slopes(backend, wrap, name):
    x = np.float32([-1e30, -60, -20, -3, 0, 1e-6, 2, 20, 100, 1e30, INF, np.nan])
    slopes, y = wrap(with_slopes(getattr(kr.nn, name)))(x)
    value, slope = (f(np.float64(x[:-2])) for f in ACTIVATIONS[name])
    np.testing.assert_allclose(y, np.float32([*value, INF, np.nan]), 1e-5, 1e-37, strict=True)
    np.testing.assert_allclose(slopes[:-1], np.float32([*slope, 1]), 1e-5, 1e-37, strict=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_of_float16_integers_and_nothing(name):
    f, oracle, x = getattr(kr.nn, name), ACTIVATIONS[name][0], np.arange(-16.0, 16)
    np.testing.assert_array_equal(f(np.float16(x)), np.float16(oracle(x)), strict=True)
    np.testing.assert_allclose(f(np.int64(x)), oracle(x), 1e-12, strict=True)
    assert f(np.zeros((2, 0))).shape == (2, 0)


def test_erf():
    assert_close(kr.erf([-INF, -0.5, 0, 1]).numpy(), np.array([-1, -0.52049988, 0, 0.84270079]))


@everywhere
@pytest.mark.parametrize("axis", [None, (-1, 0)])
def test_logsumexp_and_its_gradient(backend, wrap, axis, rng):
    x = np.float32(3 * rng.standard_normal((2, 5, 19)))
    slopes, y = wrap(with_slopes(lambda x: kr.logsumexp(x, axis=axis)))(x)
    want = np.log(np.exp(np.float64(x)).sum(axis, keepdims=True))
    np.testing.assert_allclose(y, np.float32(want.squeeze(axis)), 1e-6, 1e-6, strict=True)
    np.testing.assert_allclose(slopes, np.exp(x - want), 1e-5)
    assert kr.logsumexp(x, axis=axis, keepdims=True).shape == want.shape


@everywhere
def test_logsumexp_at_extremes(backend, wrap):
    x = np.float32([[3e38, 3e38], [-INF, 2], [-INF, -INF], [0, -40], [INF, 1], [np.nan, 1]])
    slopes, y = wrap(with_slopes(lambda x: kr.logsumexp(x, axis=1)))(x)
    np.testing.assert_allclose(y, [3e38, 2, -INF, np.exp(-40), INF, np.nan], 1e-6)
    np.testing.assert_allclose(slopes[:4], [[0.5, 0.5], [0, 1], [0, 0], [1, np.exp(-40)]], 1e-6)
    slopes, y = wrap(with_slopes(lambda x: kr.logsumexp(x, axis=1)))(np.float32([[], []]))
    assert (y.tolist(), slopes.shape) == ([-INF, -INF], (2, 0))
    many = wrap(kr.logsumexp)(np.zeros(70000, np.float16))
    np.testing.assert_array_equal(many, np.float16(np.log(70000)), strict=True)


@everywhere
def test_one_hot(backend, wrap):
    x = np.int8([[0, 127], [-1, 5]])
    for count, axis in ((300, -1), (6, 0), (6, 1), (0, 2)):
        want = np.moveaxis(np.float32(np.int64(x)[..., None] == np.arange(count)), -1, axis)
        np.testing.assert_array_equal(wrap(kr.nn.one_hot)(x, count, axis=axis), want, strict=True)
    assert kr.nn.one_hot(1, 3, dtype=kr.bool).tolist() == [False, True, False]


@everywhere
def test_scatter_add_and_its_gradients(backend, wrap, rng):
    x, dy = np.float32(rng.standard_normal((2, 2, 4, 3)))
    indices, updates = np.int32([[3, 0], [-1, 3]]), np.float32(rng.standard_normal((2, 2, 1)))

    def loss(x, updates, indices):
        return kr.sum((y := kr.scatter_add(x, indices, updates, axis=-2)) * dy), y

    (dx, du), y = wrap(kr.grad(loss, (0, 1), has_aux=True))(x, updates, indices)
    np.add.at(want := np.float64(x), (slice(None), indices), updates)
    assert_close(y.numpy(), want, 1e-6)
    np.testing.assert_array_equal(dx, dy)
    assert_close(du.numpy(), np.float64(dy)[:, indices].sum((0, 3))[..., None], 1e-6)


def test_scatter_add_keeps_the_dtype_of_x():
    counts = kr.scatter_add(np.zeros(3, np.uint8), [2, 2, 0], 1)
    np.testing.assert_array_equal(counts, np.uint8([1, 0, 2]), strict=True)
    assert kr.scatter_add(np.zeros(1), [0], [0.1]).tolist() == [0.1]
    assert kr.scatter_add(np.zeros(1, np.float16), [0] * 4000, np.ones(1)).tolist() == [4000]
    assert kr.scatter_add([1, 2], [], []).tolist() == [1, 2]


# Where 2 of 5 entries begin, as in JAX.
STARTS = {0: 0, 2: 2, 3: 3, 4: 3, 99: 3, -1: 3, -3: 2, -5: 0, -99: 0}


@everywhere
@pytest.mark.parametrize("kind", [int, lambda n: np.array(n, np.int8)], ids=["static", "traced"])
def test_dynamic_slices_and_updates_and_their_gradients(backend, wrap, kind, rng):
    x, dy = np.float32(rng.standard_normal((2, 3, 5)))
    update = np.float32(rng.standard_normal((3, 2)))

    def loss(x, update, start):
        read = kr.dynamic_slice(x, start, 2, axis=-1)
        written = kr.dynamic_update(x, update, start, axis=1)
        return kr.sum(written * dy) + 7 * kr.sum(read), (read, written)

    run = wrap(kr.grad(loss, (0, 1), has_aux=True))
    for start in STARTS if kind is not int or wrap is not kr.jit else [-3]:
        block, want, want_dx = np.s_[:, STARTS[start] : STARTS[start] + 2], x.copy(), dy.copy()
        want[block], want_dx[block] = update, 7
        (dx, du), (read, written) = run(x, update, kind(start))
        for got, expected in ((read, x[block]), (written, want), (dx, want_dx), (du, dy[block])):
            np.testing.assert_array_equal(got, expected, strict=True)


@eager_and_jit
def test_dynamic_slices_at_extremes(wrap):
    x, read, write = np.arange(300), wrap(kr.dynamic_slice), wrap(kr.dynamic_update)
    starts = np.uint64(2**64 - 1), np.int64(2**63 - 1), np.int64(-(2**63)), np.int8(-7), 10**30
    assert [read(x, start, 1).item() for start in starts] == [299, 299, 0, 293, 299]
    for start in (1, np.array(1)):
        assert read(x[:0], start, 0).shape == (0,)
        assert write(x[:2], x[:0], start).tolist() == [0, 1]
        assert write(x[:2], x[5:7], start).tolist() == [5, 6]


@everywhere
def test_categorical_draws_by_the_softmax(backend, wrap):
    shares, count = np.array([0.1, 0, 0.6, 0.3]), 4000
    with np.errstate(divide="ignore"):
        lines = [np.log(shares), [1e30, 0, 1e30, -1e30], [INF, INF, 0, INF]]
    logits, key = np.tile(np.float32(lines).T[..., None], count), kr.random.key(0)
    drawn = wrap(kr.random.categorical)(key, logits, 0)
    assert (drawn.shape, drawn.dtype) == ((3, count), kr.int64)
    found = np.array([np.bincount(line, minlength=4) for line in drawn.numpy()]) / count
    want = np.array([shares, [0.5, 0, 0.5, 0], [1 / 3, 1 / 3, 0, 1 / 3]])
    assert (abs(found - want) <= 4 * np.sqrt(want * (1 - want) / count)).all()


def test_categorical_of_one_line_of_none_and_under_grad():
    key = kr.random.key(1)
    assert kr.random.categorical(key, np.float16([-INF, 6e4, 0])).item() == 1
    assert kr.random.categorical(key, np.zeros((0, 3))).shape == (0,)
    chosen = kr.grad(lambda x: x[kr.random.categorical(key, x)])(np.float32([0, 0, 99]))
    assert chosen.tolist() == [0, 0, 1]


X = np.zeros((2, 3), np.int32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: kr.nn.silu(1j), TypeError, "silu"),
        (lambda: kr.logsumexp(X, axis=2), IndexError, "logsumexp: axis 2"),
        (lambda: kr.nn.one_hot([0.5], 2), TypeError, r"one_hot \(x\)"),
        (lambda: kr.nn.one_hot(X, -1), ValueError, "num_classes is -1"),
        (lambda: kr.nn.one_hot(X, 2.0), ValueError, "num_classes is 2.0"),
        (lambda: kr.scatter_add(X, [2], 1), IndexError, "out of range"),
        (lambda: kr.scatter_add(X, [0], 0.5), TypeError, "int32, which cannot hold the float32"),
        (lambda: kr.scatter_add(X, [0], [1, 2]), ValueError, r"updates \(2,\) does not broadcast"),
        (lambda: kr.dynamic_slice(X, 0, 3), ValueError, "3 entries do not fit axis 0"),
        (lambda: kr.dynamic_slice(X, 0.0, 1), TypeError, r"dynamic_slice \(start\)"),
        (lambda: kr.dynamic_slice(X, [0], 1), ValueError, r"start has shape \(1,\)"),
        (lambda: kr.jit(kr.dynamic_slice)(X, 0, np.array(1)), TypeError, "depends on data"),
        (lambda: kr.dynamic_update(X, X[0], 0), ValueError, r"update \(3,\) does not fit"),
        (lambda: kr.dynamic_update(X, X[:, :2], 0), ValueError, "along axis 0 only"),
        (lambda: kr.random.categorical(kr.random.key(0), []), ValueError, "no class to choose"),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call()
    assert isinstance(caught.value, kr.KernelryError)
