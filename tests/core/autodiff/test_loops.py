"""Gradients through scan, cond and while_loop. `batching/test_nesting.py` combines them."""

import numpy as np
import pytest

import kernelry as kr

X = np.array([0.5, -1.0, 2.0])


@pytest.fixture(autouse=True)
def on_reference():
    with kr.use_backend("reference"):
        yield


def doubled_until(x):
    return kr.while_loop(lambda s: s[1].sum() < 5, lambda s: (s[0] + 1, s[1] * 2), (0.0, x))


@pytest.mark.parametrize(("length", "expected"), [(0, 0), (1, 0), (2, 0), (3, 1), (4, 3)])
def test_a_value_may_take_several_steps_to_reach_a_carry(length, expected):
    def f(w):
        def step(s, _):
            return (s[1], s[2], s[2] * 2 + w), None

        return kr.scan(step, (0.0, 0.0, 0.0), length=length)[0][0]

    assert kr.grad(f)(1.0) == expected
    assert kr.jvp(f, (1.0,), (1.0,))[1] == expected


def test_a_linear_loop_saves_no_carries():
    def f(x):
        return (kr.scan(lambda x, _: (x + 0.1 * kr.roll(x, 1), None), x, length=1000)[0] ** 2).sum()

    graph = kr.graph.optimize(kr.graph.trace(kr.grad(f), X))
    loops = [node for node in graph.nodes if node.op == "Scan"]
    assert [[y.shape for y in node.outputs] for node in loops] == [[(3,)], [(3,)]]


def test_a_while_loop_has_no_reverse_gradient():
    with pytest.raises(NotImplementedError, match=r"carry 1 of a while_loop, a float64\[3\].*scan"):
        kr.grad(lambda x: doubled_until(x)[1].sum())(X)


def test_a_while_loop_whose_gradient_is_not_needed_is_no_error():
    def in_a_scan(x):
        return kr.scan(lambda s, _: ((s[0] * 2, doubled_until(s[0])[1]), None), (x, x), length=1)[0]

    for f in (
        lambda x: x * doubled_until(x)[0],
        lambda x: x * 2 + kr.stop_gradient(doubled_until(x)[1]),
        lambda x: in_a_scan(x)[0],
    ):
        assert kr.grad(lambda x, f=f: f(x).sum())(X).tolist() == [2, 2, 2]


def test_a_jacobian_through_a_while_loop_goes_forwards():
    np.testing.assert_array_equal(kr.jacobian(lambda x: doubled_until(x)[1])(X), 4 * np.eye(3))


@pytest.mark.parametrize(
    "around",
    [lambda f: kr.scan(lambda _, x: (None, f(x)), None, X)[1], lambda f: kr.vmap(f)(X)],
    ids=["scan", "vmap"],
)
def test_a_custom_rule_cannot_answer_for_what_it_closes_over(around):
    def f(w):
        return around(kr.custom_grad(lambda x: (x * w, lambda dy: dy))).sum()

    with pytest.raises(ValueError, match="not among its positional arguments"):
        kr.grad(f)(1.0)


def test_a_custom_rule_in_a_loop_takes_trees_and_python_floats():
    @kr.custom_grad
    def scaled(p, rate):
        return {"y": p[0] * rate}, lambda dy: ([dy["y"] * 3, None], dy["y"].sum())

    def f(x, rate):
        return kr.scan(lambda x, i: (scaled([x, i], rate)["y"], None), x, kr.arange(2))[0].sum()

    value, (dx, drate) = kr.value_and_grad(f, (0, 1))(X, 0.1)
    assert (value.item(), dx.tolist(), drate.item()) == ((X * 0.1 * 0.1).sum(), [9, 9, 9], 12)
