"""One trace of a jitted function serves all lengths along its free axes."""

import pickle

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.errors import ArgumentError
from support.onnx_models import floats, parsed
from support.oracles import assert_close


def smoothed(xp, x, w):
    n = x.shape[0]
    y = xp.concat([x[1:] - x[:-1], x[n - 1][None]]) @ w
    return xp.sum(y * xp.astype(xp.arange(1, n + 1), y.dtype)[:, None], axis=0) / n


def doubled(x):
    return x * 2


def traces_of(function, calls):
    with kr.profile() as profile:
        results = [function(*call) for call in calls]
    return profile.traces, results


@pytest.mark.parametrize("free_axes", [{0: 0}, {"x": (-2,)}])
def test_one_trace_serves_all_lengths(backend, free_axes):
    f = kr.jit(lambda x, w: smoothed(kr, x, w), free_axes=free_axes)
    calls = [(floats(n, 5), floats(5, 3)) for n in (7, 4, 30, 12)]
    traces, results = traces_of(f, calls)
    assert traces == []
    for y, call in zip(results, calls, strict=True):
        assert_close(y, smoothed(np, *(x.astype(float) for x in call)))
    x, w = floats(1, 5), floats(5, 2)
    assert_close(f(w=w, x=x), smoothed(np, x.astype(float), w))


def test_branches_on_a_length_are_followed_and_explained():
    f = kr.jit(lambda x: x + 1 if x.shape[0] < 10 else x - 1, free_axes=0)
    lengths = (3, 9, 10, 50, 4, 0, 1)
    traces, results = traces_of(f, [(np.zeros(n),) for n in lengths])
    assert [y.numpy().tolist() for y in results] == [[1 if n < 10 else -1] * n for n in lengths]
    assert traces[0] == "the function relied on input 0.shape[0] < 10, and it is now 10"
    assert len(traces) == 3


def test_lengths_that_were_equal_may_come_apart():
    f = kr.jit(lambda a, b: a[:, None] * b, free_axes=0)
    for n, m in ((4, 4), (6, 6), (3, 5), (5, 5)):
        a, b = floats(n), floats(m)
        assert_close(f(a, b), np.outer(a, b))


def test_lengths_in_the_result_are_ints():
    f = kr.jit(lambda x: (x, {"shape": x.shape, "more": x.shape[0] + 1}), free_axes=0)
    for n in (3, 8):
        assert repr(f(floats(n, 2))[1]) == repr({"shape": (n, 2), "more": n + 1})


def test_a_triangle_needs_no_number():
    calls = [(floats(n, n + 2),) for n in (3, 7)]
    traces, results = traces_of(kr.jit(lambda x: kr.tril(x, k=1), free_axes=(0, 1)), calls)
    assert traces == []
    np.testing.assert_array_equal(results[1], np.tril(calls[1][0], 1))


def test_a_numpy_scalar_keeps_its_dtype():
    assert (
        kr.jit(lambda x: x * (np.float32(2) * x.shape[0]), free_axes=0)(floats(5)).dtype
        == kr.float32
    )


def test_code_that_needs_an_int_gets_one():
    f = kr.jit(lambda x: x * int.__add__(x.shape[0], 0), free_axes=0)
    traces, results = traces_of(f, [(np.ones(n),) for n in (3, 4)])
    assert [y.numpy().tolist() for y in results] == [[3] * 3, [4] * 4]
    assert "its lengths cannot be free" in traces[0]


def test_an_error_names_numbers():
    with pytest.raises(kr.ShapeError, match=r"\(3,\).*\(4,\)"):
        kr.jit(kr.add, free_axes=0)(floats(3), floats(4))


def test_gradients_and_models_are_traced_once():
    w = floats(4, 2)
    model = kr.load(parsed("(float[N, 4] x) => (y) { y = MatMul(x, w) }", w=w))
    f = kr.jit(kr.grad(lambda x: kr.mean(model(x) ** 2)), free_axes=0)
    calls = [(floats(n, 4),) for n in (5, 9, 7)]
    traces, results = traces_of(f, calls)
    assert traces == []
    for y, (x,) in zip(results, calls, strict=True):
        assert_close(y, x.astype(float) @ w @ w.T / len(x))


def test_a_pickle_keeps_its_free_axes():
    f = pickle.loads(pickle.dumps(kr.jit(doubled, free_axes=0)))
    assert len(traces_of(f, [(floats(n),) for n in (3, 4, 1)])[0]) == 1


@pytest.mark.parametrize(
    ("free_axes", "message"),
    [("x", "Pass an axis"), ({"y": 0}, "names 'y'"), ({1: 0}, "names 1"), ({0: 1.0}, "has 1.0")],
)
def test_bad_axes_are_refused(free_axes, message):
    with pytest.raises(ArgumentError, match=message):
        kr.jit(doubled, free_axes=free_axes)


@pytest.mark.cpu
def test_a_length_may_be_a_windows_stride():
    f = kr.jit(lambda x: kr.nn.max_pool(x, 1, strides=x.shape[2] // 4), free_axes=(1, 2))
    for side in (8, 12, 8):
        x = floats(1, side, side, 16)
        np.testing.assert_array_equal(f(x), x[:, :: side // 4, :: side // 4])
