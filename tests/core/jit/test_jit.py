"""What `kr.jit` traces, what is static, and when it traces again."""

import gc
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelry as kr
from support.fresh_process import output_of

X = np.float32([1, 2, 3])


def counting(f):
    """`f` jitted, and a list that grows with each trace."""
    traces = []
    return kr.jit(lambda *args, **kwargs: traces.append(1) or f(*args, **kwargs)), traces


def test_one_trace_for_each_shape_and_dtype():
    f, traces = counting(lambda x: x * 2 + 1)
    for x, count in ((X, 1), (kr.asarray(-X), 1), (X[:2], 2), (X.astype(int), 3), (X, 3)):
        np.testing.assert_array_equal(f(x), np.asarray(x) * 2 + 1, strict=True)
        assert len(traces) == count


def test_the_first_call_of_a_process_is_not_traced_again():
    code = """
        import kernelry as kr
        f = kr.jit(lambda x: print("traced") or x * 2)
        f(1.0), f(2.0)
        kr.set_backend("reference"), kr.set_backend("cpu")
        f(3.0)
    """
    assert output_of(code, KERNELRY_BACKEND="cpu") == "traced"


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.int32])
def test_python_floats_are_traced_and_behave_as_they_do_outside(dtype):
    def decay(x, rate):
        return x * (1 - rate) + -rate / 3

    (f, traces), x = counting(decay), kr.asarray(X, dtype)
    for rate in (0.1, 0.9999999):
        np.testing.assert_array_equal(f(x, rate), decay(x, rate), strict=True)
    assert len(traces) == 1


def test_bools_ints_strings_and_none_are_static():
    f, traces = counting(lambda x, mode=None: (x + 1 if mode else x, mode))
    for mode in (None, 0, 1, True, "on") * 2:
        y, returned = f(X, mode=mode)
        assert (y.numpy()[0], returned, type(returned)) == (1 + bool(mode), mode, type(mode))
    assert len(traces) == 5


def test_nested_arguments_and_results():
    Pair = namedtuple("Pair", "low high")
    f = kr.jit(lambda tree: {"pair": Pair(-tree["a"][0], [tree["b"].high]), "fixed": X})
    for tree in ({"a": [X], "b": Pair(None, 2 * X)}, {"b": Pair(None, 2 * X), "a": [X]}):
        result = f(tree)
        np.testing.assert_array_equal(result["pair"].low, -X)
        np.testing.assert_array_equal(result["pair"].high[0], 2 * X)
        assert isinstance(result["fixed"], kr.Tensor)


def test_the_same_tensor_twice_is_two_inputs():
    f, x = kr.jit(kr.subtract), kr.asarray(X)
    assert f(x, x).numpy().tolist() == [0, 0, 0]
    assert f(x, -x).numpy().tolist() == [2, 4, 6]


def test_closed_over_arrays_are_read_when_traced():
    weight = X.copy()
    f = kr.jit(lambda x: x + weight)
    f(X)
    weight[:] = 0
    assert f(X).numpy().tolist() == [2, 4, 6]


def test_python_can_read_what_derives_from_constants_alone():
    f = kr.jit(lambda x: x[: int(kr.sum([1, 1]))])
    assert f(X).numpy().tolist() == [1, 2]


def test_the_cache_keeps_only_the_recently_used():
    f, traces = counting(lambda x, n: x + n)
    for n in range(1, 100):
        f(X, 0), f(X, n)
    assert len(traces) == 100
    assert (f(X, 1).numpy()[0], len(traces)) == (2, 101)


def test_plans_follow_the_backend_and_the_flags(make_backend):
    make_backend().implement("Exp", np.negative)
    f = kr.jit(kr.exp)
    assert float(f(0.0)) == 1
    with kr.use_backend("npu"):
        assert (float(f(2.0)), f(2.0).device) == (-2, "npu")
        with kr.flags.override(fallback="error"), pytest.raises(kr.KernelNotFoundError):
            kr.jit(kr.tanh)(1.0)


def test_jit_nests_and_binds_methods():
    class Layer:
        @kr.jit
        def double(self, x):
            return x * 2

    layer = Layer()
    outer = kr.jit(lambda x: kr.jit(lambda y: layer.double(y) + x)(x))
    assert [outer(x).numpy().tolist() for x in (X, -X)] == [[3, 6, 9], [-3, -6, -9]]
    assert layer.double(X).numpy().tolist() == [2, 4, 6]


def test_a_nested_call_sees_tensors_where_it_is_given_arrays():
    inner = kr.jit(lambda w: isinstance(w, kr.Tensor))
    assert inner(X) and kr.jit(lambda x: inner(X))(X)


def test_threads_share_one_trace():
    f, traces = counting(lambda x: x * x)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda i: float(f(float(i))), range(64))) == [i * i for i in range(64)]
    assert len(traces) == 1


@pytest.mark.parametrize("read", [bool, float, np.asarray, lambda x: kr.reshape(X, [x])])
def test_reading_a_traced_value_is_an_error_that_leaves_no_trace_open(read):
    with pytest.raises(kr.KernelryError, match=r"being traced.*kr.where"):
        kr.jit(read)(np.int64(3))
    assert float(kr.add(1.0, 2.0)) == 3


def test_a_traced_tensor_cannot_be_used_afterwards():
    kept = []
    kr.jit(lambda x: kept.append(-x))(X)
    for use in (kr.exp, kr.jit(kr.exp), lambda y: kr.jit(lambda x: x + y)(X)):
        with pytest.raises(kr.KernelryError, match="must not be kept"):
            use(kept[0])


def test_an_unhashable_static_argument_is_an_error():
    with pytest.raises(kr.KernelryError, match=r"jit.*not hashable.*set"):
        kr.jit(lambda x, options: x)(X, {1})


def test_disposing_of_results_spares_inputs_and_constants():
    x, weight = kr.asarray(X), kr.asarray(2 * X)
    f = kr.jit(lambda x: (x, weight, x + weight))
    kr.dispose(f(x))
    assert [float(y[0]) for y in (x, weight, *f(x))] == [1, 2, 1, 2, 3]


@pytest.mark.parametrize("release", [kr.dispose, list.clear])
def test_a_functions_constants_are_freed_with_it(backend, release):
    weight = np.ones((70, 70), np.float32)
    gc.disable()
    try:
        start = kr.memory()
        held = [kr.jit(lambda x: kr.nn.relu(x @ (kr.asarray(weight) * 2)))]
        assert held[0](weight).numpy()[0, 0] == 140
        assert kr.memory().num_bytes > start.num_bytes
        release(held)
        assert kr.memory() == start
    finally:
        gc.enable()
