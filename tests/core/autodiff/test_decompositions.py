"""An op that has no gradient rule is differentiated through its decomposition."""

import numpy as np
import pytest

import kernelry as kr

X = np.array([0.5, -1.0, 2.0])


def by(function):
    return [kr.Decomposition(lambda inputs, attrs: function(*inputs.values()))]


@pytest.mark.parametrize("wrap", [lambda f: f, kr.jit])
def test_first_and_second_derivatives(declare_op, wrap):
    declare_op("Cube", decompositions=by(lambda x: x * x * x))
    slope = kr.grad(lambda x: kr.sum(kr.run_kernel("Cube", {"x": x})))
    np.testing.assert_allclose(wrap(slope)(X), 3 * X**2)
    np.testing.assert_allclose(wrap(kr.grad(lambda x: kr.sum(slope(x))))(X), 6 * X)


def test_the_kernel_still_computes_the_result(declare_op):
    declare_op("Cube", decompositions=by(lambda x: x * x * x))
    kr.register_kernel("Cube", "reference")(kr.ArrayKernel(lambda x: np.full_like(x, 7)))
    with kr.use_backend("reference"):
        y, dx = kr.value_and_grad(lambda x: kr.sum(kr.run_kernel("Cube", {"x": x})))(X)
    assert float(y) == 21
    np.testing.assert_allclose(dx, 3 * X**2)


def test_repeated_operands_and_several_results(declare_op):
    declare_op(
        "Both",
        ("a", "b"),
        infer=lambda inputs, attrs: [inputs["a"]] * 3 + [(X.shape, "bool")],
        decompositions=by(lambda a, b: (a * kr.sin(b), a, a, a > b)),
    )

    def f(x):
        product, first, second, _ = kr.run_kernel("Both", {"a": x, "b": x})
        return kr.sum(product + 2 * first + 3 * second)

    np.testing.assert_allclose(kr.grad(f)(X), np.sin(X) + X * np.cos(X) + 5)


def test_ops_that_only_stand_for_each_other_have_no_gradient(declare_op):
    for name, other in (("Ping", "Pong"), ("Pong", "Ping")):
        declare_op(name, decompositions=by(lambda x, other=other: kr.run_kernel(other, {"x": x})))
        kr.register_kernel(name, "reference")(kr.ArrayKernel(np.sin))
    with pytest.raises(kr.KernelNotFoundError, match="Ping has no gradient rule"):
        kr.grad(lambda x: kr.sum(kr.run_kernel("Ping", {"x": x})))(X)
