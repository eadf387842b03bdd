"""A user's numba function as a kernel, called eagerly and from inside a plan."""

import sys

import numba
import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu import NumbaKernel

pytestmark = pytest.mark.cpu
X = np.float32([[0.5, -1, 2], [3, -4, 0]])


@pytest.fixture
def register():
    """Gives cpu a NumbaKernel for the length of a test."""
    names = []

    def register(name, function, **options):
        kr.register_kernel(name, "cpu", override=True, **options)(NumbaKernel(function))
        names.append(name)

    with kr.use_backend("cpu"):
        yield register
    for name in names:
        kr.unregister_kernel(name, "cpu")


def calls_from_python(f, *arguments):
    """The result of a second call of `f`, and how often Python then called a NumbaKernel."""
    calls, code = [], NumbaKernel.__call__.__code__
    f(*arguments)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        return f(*arguments), calls.count(code)
    finally:
        sys.setprofile(None)


@numba.njit
def thrice(x, y):
    for i, value in enumerate(x.flat):
        y.flat[i] = 3 * value


def test_a_plan_calls_it_between_its_own_steps(register):
    register("Erf", thrice)
    y, calls = calls_from_python(kr.erf, X)
    assert np.array_equal(y, 3 * X) and calls == 1
    # Its input is a strided view, and it is a piece of a layer.
    f = kr.jit(lambda x: kr.nn.gelu(kr.erf(x.T)) + 1)
    for x in (X, np.tile(X, (30, 7)), X[:0]):
        y, calls = calls_from_python(f, x)
        np.testing.assert_allclose(y, 1.5 * x.T * (9 * x.T / np.sqrt(2) + 1) + 1, 1e-6)
        assert calls == 0
    with kr.profile() as profile:
        f(X)
    steps = [(r.name, r.reason) for r in profile.records if r.route == "native"]
    assert steps.count(("Erf", "compiled")) == 2


def test_the_compiler_assumes_nothing_of_the_op_that_it_replaces(register):
    def reverse(x, y, perm):
        for i, value in enumerate(x.flat):
            y.flat[y.size - 1 - i] = value

    register("Transpose", reverse)
    register("Relu", thrice)
    y, calls = calls_from_python(kr.jit(lambda x: kr.nn.relu(x + 1).T * 2), X)
    np.testing.assert_array_equal(y, (6 * X + 6).ravel()[::-1].reshape(3, 2))
    assert calls == 0


@pytest.mark.parametrize("is_jitted", [False, True])
def test_it_takes_every_kind_of_input_output_and_attribute(declare_op, register, is_jitted):
    @numba.njit
    def mix(x, offset, rest, y, count, factor, mode, picks):
        for i in np.ndindex(x.shape):
            y[i] = x[i] * factor if mode == "times" else x[i] / factor
            if offset is not None:
                y[i] += offset[()]
            for each in rest:
                y[i] += each[i]
        count[()] = len(rest) + picks[1]

    declare_op(
        "Mix",
        ("x", "offset?", "rest*"),
        attrs={"factor": 2.0, "mode": "times", "picks": (0, 1)},
        infer=lambda inputs, attrs: [(inputs["x"].shape, inputs["x"].dtype), ((), kr.int32)],
    )
    register("Mix", mix)

    def f(x):
        first = kr.run_kernel("Mix", {"x": x, "rest": [x, x]})
        inputs, attrs = {"x": first[0], "offset": x[0, 0], "rest": [x]}, {"mode": "over"}
        return *first, *kr.run_kernel("Mix", inputs, attrs | {"picks": (0, 5)})

    results, calls = calls_from_python(kr.jit(f) if is_jitted else f, X.astype(float))
    for y, expected in zip(results, (4 * X, 3, 3 * X + 0.5, 6), strict=True):
        np.testing.assert_array_equal(y, expected)
    assert calls == (0 if is_jitted else 2)


def test_its_exception_leaves_a_plan_as_it_is(register):
    def positive(x, y):
        for i, value in enumerate(x.flat):
            if value < 0:
                raise ValueError("a negative number")
            y.flat[i] = value

    register("Abs", positive, dtypes=["float32"])
    f = kr.jit(lambda x: kr.abs(kr.abs(x + 1) * x))
    for x in (X, -X / 8):
        with pytest.raises(ValueError, match="a negative number"):
            f(x)
    np.testing.assert_array_equal(f(X * X), (X * X + 1) * X * X)


def test_mistakes_are_named(register):
    register("Exp", lambda x, y: x[0, 0])
    with pytest.raises(kr.BackendError, match="Fill the outputs"):
        kr.jit(kr.exp)(X)
    with pytest.raises(kr.DTypeError, match="numba has no float16"):
        kr.jit(kr.exp)(X.astype(np.float16))
    with pytest.raises(TypeError, match="got a str"):
        NumbaKernel("exp")


def test_it_serves_a_backend_with_memory_of_its_own(npu):
    kr.register_kernel("Erf", "npu")(NumbaKernel(thrice))
    np.testing.assert_array_equal(kr.jit(kr.erf)(X), 3 * X)
