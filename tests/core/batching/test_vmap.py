from dataclasses import dataclass

import numpy as np
import pytest

import kernelry as kr
from support.onnx_models import parsed

X = np.arange(6.0).reshape(3, 2) - 2


@pytest.fixture(autouse=True)
def on_reference():
    with kr.use_backend("reference"):
        yield


@dataclass
class Layer:
    w: object
    b: object


def kernels(f, *args):
    return [node.op for node in kr.graph.optimize(kr.graph.trace(f, *args)).nodes]


def test_axes_are_nested_like_their_values():
    def f(p, layer, *, shift):
        return {"y": p["a"] * p["b"][0] + layer.w * layer.b + shift, "same": p["b"][1], "one": 1}

    in_axes = {"b": None, "a": -1}, Layer(0, None)
    mapped = kr.vmap(f, in_axes, {"y": 1, "same": None, "one": 0})
    found = mapped({"a": X.T, "b": [2.0, "text"]}, Layer(X, X[0]), shift=X[:, 0])
    np.testing.assert_array_equal(found["y"], (X * 2 + X * X[0] + X[:, :1]).T)
    assert (found["same"], found["one"].tolist()) == ("text", [1, 1, 1])


@pytest.mark.parametrize("size", [0, 1])
def test_small_batches(size):
    def f(x):
        x = kr.while_loop(lambda x: x.sum() < 5, lambda x: x + 4, x)
        return kr.cond(x[0] > 0, lambda: x[x.argmax()], lambda: x @ x)

    assert kr.vmap(f)(X[:size]).tolist() == [3][:size]


def test_python_floats_keep_their_digits():
    assert (
        kr.jit(kr.vmap(lambda x, t: x * (t + 0.2), (0, None)))(X, 0.1).tolist()
        == (X * (0.1 + 0.2)).tolist()
    )
    slopes = kr.vmap(kr.grad(lambda t, x: (x * t * t).sum()), (None, 0))(0.5, X)
    assert slopes.tolist() == X.sum(1).tolist()


def test_the_function_may_assign_to_its_own_tensors():
    def f(x, shared):
        shared[0] = x[1]
        return shared

    shared = kr.zeros(2, dtype=kr.float64)
    assert kr.vmap(f, (0, None))(X, shared).tolist() == [[-1, 0], [1, 0], [3, 0]]
    assert shared.tolist() == [0, 0]


def test_gradients_for_each_example_are_whole_products(rng):
    def loss(p, x, y):
        return ((kr.tanh(x @ p[0] + p[1]) @ p[2] - y) ** 2).sum()

    p = w, b, v = [rng.standard_normal(shape) for shape in ((4, 5), (5,), (5, 3))]
    x, y = rng.standard_normal((7, 4)), rng.standard_normal((7, 3))
    each = kr.vmap(kr.grad(loss), (None, 0, 0))
    h = np.tanh(x @ w + b)
    dy = 2 * (h @ v - y)
    dz = dy @ v.T * (1 - h * h)
    expected = x[:, :, None] * dz[:, None], dz, h[:, :, None] * dy[:, None]
    for found, wanted in zip(kr.jit(each)(p, x, y), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-12)
    ops = kernels(each, p, x, y)
    assert sum("MatMul" in op for op in ops) == 3
    assert not {"Scan", "BroadcastTo", "Transpose"} & set(ops)


def test_one_trace_serves_every_size():
    each = kr.jit(kr.vmap(kr.grad(lambda x: x[x.argmax()] * (x[1:] @ x[:1]))), free_axes=0)
    with kr.profile() as profile:
        for size in (3, 7):
            x = np.arange(2.0 * size).reshape(size, 2)
            expected = np.stack([x[:, 1] ** 2, 2 * x[:, 0] * x[:, 1]], 1)
            np.testing.assert_array_equal(each(x), expected)
    assert not profile.traces


def test_a_loaded_model():
    text = "(float[N, 2] x) => (float[N, 2] y) { z = MatMul(x, w)\n y = Relu(z) }"
    w, x = np.float32(X[1:]), np.float32([X, -X])
    np.testing.assert_array_equal(kr.vmap(kr.load(parsed(text, w=w)))(x), np.maximum(x @ w, 0))


@pytest.mark.parametrize("index", [2, -3])
def test_an_index_out_of_range_reaches_no_other_example(index):
    with pytest.raises(IndexError):
        kr.vmap(lambda x, i: x[i])(X, np.array([0, index, 0]))


def test_an_example_does_not_fail_in_a_body_that_it_would_not_run():
    def total(x, start):
        def step(s):
            return s[0] + 1, s[1] + x[s[0]]

        return kr.while_loop(lambda s: s[0] < 2, step, (start, 0.0))[1]

    starts = np.array([9, 0, 1])
    assert kr.vmap(total)(X, starts).tolist() == [0, 1, 3]
    picked = kr.vmap(lambda x, i: kr.cond(i < 2, lambda: x[i], lambda: 7.0))
    assert picked(X, starts).tolist() == [7, 0, 3]
    assert picked(X, starts + 2).tolist() == [7, 7, 7]


def test_a_branch_that_is_not_taken_puts_no_nan_into_a_gradient():
    roots = kr.vmap(lambda x, w: kr.cond(x > 0, lambda: w * kr.sqrt(x), lambda: -x), (0, None))
    dx, dw = kr.grad(lambda x, w: roots(x, w).sum(), (0, 1))(np.array([-1.0, 0, 4]), 2.0)
    assert (dx.tolist(), float(dw)) == ([-1, -1, 0.5], 2)


def test_a_custom_rule_applies_to_each_example():
    clipped = kr.custom_grad(lambda x, w: (x * w, lambda dy: (None, kr.clip(dy * x, -1, 1))))
    each = kr.vmap(clipped, (0, None))
    dx, dw = kr.grad(lambda x, w: each(x, w).sum(), (0, 1))(X, np.ones(2))
    assert (dx.any().item(), dw.tolist()) == (False, np.clip(X, -1, 1).sum(0).tolist())


@pytest.mark.parametrize("has_pieces", [False, True])
def test_a_users_op_goes_by_its_pieces_or_else_by_a_loop(declare_op, has_pieces):
    pieces = [kr.Decomposition(lambda inputs, attrs: kr.flip(inputs["x"]))] * has_pieces
    declare_op("Mirror", decompositions=pieces, grad=lambda dy, *_: {"x": 5 * dy})
    kr.register_kernel("Mirror", backend="reference")(lambda call: call.inputs["x"].data[::-1])
    mirrored = kr.vmap(lambda x: kr.run_kernel("Mirror", {"x": x}))
    np.testing.assert_array_equal(mirrored(X), X[:, ::-1])
    assert ("Scan" in kernels(mirrored, X)) != has_pieces
    assert (kr.grad(lambda x: mirrored(x).sum())(X) == 5).all()


def assigns(x, total=kr.zeros(2)):  # noqa: B008 - it must outlive the call
    total += x.astype(kr.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kr.vmap(3), "f is a int"),
        (lambda: kr.vmap(kr.add)(X, X.T), r"lengths args\[0\]: 3, args\[1\]: 2"),
        (lambda: kr.vmap(kr.add)(X, 1.0), r"args\[1\] has shape \(\), and no axis 0"),
        (lambda: kr.vmap(kr.add)(X, object()), r"args\[1\] is a object, and no array"),
        (lambda: kr.vmap(kr.add, (0,))(X, X), r"in_axes has \(0,\) for a tuple of 2"),
        (lambda: kr.vmap(kr.add, (0, 1.0))(X, X), r"in_axes has 1.0 for args\[1\]"),
        (lambda: kr.vmap(kr.add, ((0, 0), 0))(X, X), r"in_axes has \(0, 0\) for args\[0\]"),
        (lambda: kr.vmap(kr.exp, None)(X), "no array is mapped"),
        (lambda: kr.vmap(kr.exp, 0, None)(X), "None for result, which differs"),
        (lambda: kr.vmap(kr.exp, 0, 2)(X), "Use an axis from -2 to 1"),
        (lambda: kr.vmap(lambda x: x if x[0] else -x)(X), "every example of a vmap.*kr.cond"),
        (lambda: kr.vmap(lambda x: x[x > 0])(X), "shape of the result depends on data"),
        (lambda: kr.vmap(lambda x: x + kr.ones(3))(X), r"\(2,\).*\(3,\)"),
        (lambda: kr.vmap(assigns)(X), "vmap: the function assigns to"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(kr.KernelryError, match=message):
        call()
