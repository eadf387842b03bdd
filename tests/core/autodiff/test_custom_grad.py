import math

import numpy as np
import pytest

import kernelry as kr

X = np.array([1, 2, 3], np.float32)


@kr.custom_grad
def clipped_gradient(x, limit):
    return x, lambda dy: (kr.clip(dy, -limit, limit), None)


@kr.custom_grad
def softplus(x):
    slope = kr.nn.sigmoid(x)
    return kr.logaddexp(0, x), lambda dy: dy * slope


@pytest.mark.parametrize("inside", [lambda f: f, kr.jit])
@pytest.mark.parametrize("outside", [lambda f: f, kr.jit])
def test_backward_replaces_the_gradient_of_that_call_alone(backend, inside, outside):
    def f(x):
        return kr.sum(inside(clipped_gradient)(x, 1.5) * X + 10 * x)

    value, found = outside(kr.value_and_grad(f))(X)
    assert (value.item(), found.tolist()) == (74, [11, 11.5, 11.5])


def test_outside_grad_it_returns_the_value():
    assert clipped_gradient(X, 1).tolist() == [1, 2, 3]
    assert clipped_gradient.__name__ == "clipped_gradient"


def test_higher_orders_follow_what_backward_closes_over():
    s = 1 / (1 + math.exp(-0.5))
    assert kr.grad(kr.grad(softplus))(0.5).item() == pytest.approx(s * (1 - s))
    third = kr.jit(kr.grad(kr.grad(kr.grad(softplus))))(0.5).item()
    assert third == pytest.approx(s * (1 - s) * (1 - 2 * s), rel=1e-5)


def test_an_outer_grad_uses_backward_too():
    def inner_value(x):
        return kr.value_and_grad(lambda y: 5 * clipped_gradient(y, 2))(x)[0]

    assert kr.grad(inner_value)(1.0).item() == 2
    assert kr.grad(lambda x: kr.grad(lambda y: 5 * y * clipped_gradient(x, 2))(1.0))(1.0) == 2


def test_both_passes_may_be_numpy():
    @kr.custom_grad
    def sine(x):
        return np.sin(x), lambda dy: np.asarray(dy) * np.cos(x)

    found = kr.grad(lambda x: kr.sum(2 * sine(x)))(X)
    np.testing.assert_allclose(found.numpy(), 2 * np.cos(X), rtol=1e-6)


def test_nested_arguments_and_results():
    @kr.custom_grad
    def f(p, *, k):
        return (p["a"], {"b": p["b"][0]}), lambda dy: {"b": [dy[1]["b"] + 7], "a": dy[0] * k}

    found = kr.grad(lambda p: f(p, k=3)[0])({"a": 1.0, "b": [1.0]})
    assert kr.tree_map(float, found) == {"a": 3, "b": [7]}


@pytest.mark.parametrize("wrap", [lambda dx: dx, lambda dx: (dx,), lambda dx: [dx]])
@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x], lambda x: {"x": x}])
def test_a_lone_gradient_may_be_in_a_sequence(wrap, nest):
    f = kr.custom_grad(lambda x: (kr.zeros(()), lambda dy: wrap(nest(dy * 4))))
    assert kr.tree_map(float, kr.grad(f)(nest(1.0))) == nest(4)


def test_backward_keeps_the_value_that_it_was_given():
    square = kr.custom_grad(lambda x: (x * x, lambda dy: 2 * x * dy))

    def f(x):
        y = square(x)
        x *= 100
        return y

    assert kr.grad(f)(3.0).item() == 6


def test_a_variable_that_is_not_an_argument_is_refused():
    def f(w):
        return kr.custom_grad(lambda x: (x * w, lambda dy: dy))(w + 1)

    with pytest.raises(ValueError, match="not among its positional arguments"):
        kr.grad(f)(1.0)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x, y: x, r"returned a Tensor. Return \(value, backward\)"),
        (lambda x, y: (x, lambda dy: dy), "returned 1 gradients for 2 arguments"),
        (lambda x, y: (x, lambda dy: (dy[:2], None)), r"has shape \(2,\), but that input has"),
        (lambda x, y: (x, lambda dy: (dy, dy)), "holds a list of 1, but its gradient does not"),
    ],
)
def test_mistakes_are_named(f, message):
    with pytest.raises(kr.KernelryError, match=rf"custom_grad\(<lambda>\).*{message}"):
        kr.grad(lambda x: kr.sum(kr.custom_grad(f)(x, [x])))(X)


@pytest.mark.parametrize("make", [kr.asarray, np.array])
def test_backward_keeps_the_keyword_arrays_that_it_was_given(make):
    scaled = kr.custom_grad(lambda x, *, w, more: (x * w, lambda dy: dy * w * more["w"]))

    def f(x):
        w = make(X)
        y = scaled(x, w=w, more={"w": w})
        w *= 10
        return kr.sum(y)

    assert kr.grad(f)(X).tolist() == [1, 4, 9]


def test_a_variable_that_is_passed_by_keyword_is_refused():
    scaled = kr.custom_grad(lambda x, *, w: (x * w, lambda dy: dy))
    with pytest.raises(ValueError, match="not among its positional arguments"):
        kr.grad(lambda w: scaled(w + 1, w=w))(1.0)
