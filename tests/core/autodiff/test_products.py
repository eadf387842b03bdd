"""vjp, jvp and jacobian."""

import numpy as np
import pytest

import kernelry as kr

X = np.array([0.5, -1.0, 2.0])


@pytest.fixture(autouse=True)
def on_reference():
    with kr.use_backend("reference"):
        yield


def f(p, t):
    return {"square": p["x"] ** 2 * t, "same": p["x"], "place": p["x"].argmax()}


def test_a_pullback_serves_many_calls():
    value, pull_back = kr.vjp(f, {"x": X}, 0.1)
    np.testing.assert_array_equal(value["square"], X**2 * 0.1)
    for v in (X, X + 1):
        dp, dt = pull_back({"same": v, "square": v, "place": None})
        np.testing.assert_allclose(dp["x"], v + 0.2 * X * v, rtol=1e-14)
        assert float(dt) == v @ X**2


def test_tangents_are_nested_like_the_result():
    _, dy = kr.jvp(f, ({"x": X}, 0.1), ({"x": X + 1}, 0.3))
    np.testing.assert_allclose(dy["square"], 0.2 * X * (X + 1) + 0.3 * X**2, rtol=1e-14)
    assert (dy["same"].tolist(), dy["place"].item()) == ((X + 1).tolist(), 0)
    assert float(kr.jvp(lambda t: t * t, (0.1,), (0.3,))[1]) == 2 * 0.1 * 0.3


def test_forward_mode_keeps_no_past_values():
    counts = []

    def iterated(x):
        for _ in range(20):
            x = kr.sin(x)
            counts.append(kr.memory())
        return x

    kr.jvp(iterated, (X,), (X,))
    assert counts[-1] == counts[5]


@pytest.mark.parametrize("rows", [1, 9], ids=["reverse", "forward"])
def test_a_jacobian_is_nested_like_the_result_and_then_the_arguments(rows, rng):
    w = rng.standard_normal((rows, 2, 3))
    (dp, dt), (_, twice) = kr.jacobian(lambda p, t: [w @ p["x"] * t, 2 * t], (0, 1))({"x": X}, 0.1)
    np.testing.assert_allclose(dp["x"], w * 0.1, rtol=1e-14)
    np.testing.assert_allclose(dt, w @ X, rtol=1e-14)
    assert float(twice) == 2


def test_a_hessian():
    found = kr.jacobian(kr.jacobian(lambda x: (x @ x) ** 2))(X)
    np.testing.assert_allclose(found, 4 * (X @ X) * np.eye(3) + 8 * np.outer(X, X))


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda dy: kr.clip(dy, -0.5, 0.5), "applies ClipByValue"),
        (lambda dy: dy.numpy() / 2, "reads"),
    ],
)
def test_forward_mode_refuses_a_rule_that_it_cannot_transpose(backward, message):
    odd = kr.custom_grad(lambda x: (x, backward))
    with pytest.raises(NotImplementedError, match=rf"custom_grad\(<lambda>\) {message}.*linear"):
        kr.jvp(odd, (X,), (X,))
    assert kr.jvp(lambda x: kr.where(odd(x) > 0, x, 0), (X,), (X,))[1].tolist() == [0.5, 0, 2]


def test_a_jacobian_goes_backwards_through_such_a_rule():
    clipped = kr.custom_grad(lambda x: (x, lambda dy: kr.clip(dy, -1, 1)))
    assert kr.jacobian(lambda t: clipped(t) * X)(1.0).tolist() == [0.5, -1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kr.jvp(kr.sin, X, X), "primals is a ndarray.*Pass a tuple"),
        (lambda: kr.jvp(kr.add, (X, X), (X,)), "a tuple of 2 in the primals"),
        (
            lambda: kr.jvp(kr.sin, (X,), (X[:2],)),
            r"tangents\[0\] is float64\[2\], but primals\[0\]",
        ),
        (lambda: kr.jvp(kr.sin, (1,), (1,)), "jvp: argument 0 holds an integer"),
        (lambda: kr.jvp(np.sin, (X,), (X,)), "being differentiated"),
        (
            lambda: kr.vjp(kr.sin, X)[1](1.0),
            r"cotangent is float64\[\], but result is float64\[3\]",
        ),
        (lambda: kr.vjp(kr.sin, X)[1]((X,)), "cotangent is a tuple"),
        (lambda: kr.vjp(kr.sin, X)[1](X * 1j), "cotangent is complex128"),
        (lambda: kr.vjp(lambda x: {"y": x}, X)[1](X), r"a dict of \['y'\] in the result"),
        (lambda: kr.vjp(None), "vjp: f is a NoneType"),
        (lambda: kr.jacobian(f)({"x": X}, 1.0), r"result\['place'\] is int64\[\]"),
        (lambda: kr.jacobian(kr.sin, 1)(X), "jacobian: argnums names argument 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(kr.KernelryError, match=message):
        call()
