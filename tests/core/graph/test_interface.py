import re
from functools import reduce

import numpy as np
import pytest

import kernelry as kr
from kernelry.graph import Node, Value
from support.rewrites import floats, kernels, normal, optimized

X, M = normal(2, 2), floats([[1, 2], [3, 4]])


@pytest.fixture
def graph():
    return kr.graph.trace(lambda x: kr.exp(kr.tanh(x)), X)


def test_a_function_is_a_pass():
    def rule(node, new):
        return new[node.inputs["x"]] * new[node.inputs["x"]] if node.op == "Square" else None

    passes = [lambda graph: kr.graph.rewrite(graph, rule), "simplify"]
    assert kernels(optimized(kr.square, X, passes=passes, expected=X * X)) == "Multiply"


def retyped(graph):
    first, second = graph.nodes
    return graph.replace([Node("Cast", first.inputs, {"dtype": kr.int32}, first.outputs), second])


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda graph: None, "returned NoneType, not a Graph"),
        (lambda graph: graph.replace(graph.nodes[::-1]), "not made before it"),
        (lambda graph: graph.replace(graph.nodes * 2), "already exists"),
        (lambda graph: graph.replace(graph.nodes, []), "its outputs were"),
        (lambda graph: graph.replace(graph.nodes, [Value(graph.inputs[0].spec)]), "no node makes"),
        (retyped, "'retyped'.*shape rule gives .int32"),
        (lambda graph: kr.graph.rewrite(graph, lambda *_: kr.zeros(3)), "replaced a Tanh"),
        ("fold_constant", "Did you mean 'fold_constants'"),
    ],
)
def test_a_broken_pass_is_reported(graph, broken, message):
    with pytest.raises(kr.KernelryError, match=message):
        kr.graph.optimize(graph, [broken])


def test_wrong_arguments_are_reported(graph):
    with pytest.raises(ValueError, match="Use a list"):
        kr.graph.optimize(graph, "fuse")
    with pytest.raises(ValueError, match="Make a Graph"):
        kr.graph.optimize(kr.exp)


def test_text_and_drawing():
    graph = kr.graph.trace(lambda x: kr.nn.leaky_relu(x * M + 2, 0.5), X)
    assert str(graph).splitlines() == [
        "graph(in0: float32[2, 2]):",
        "  %0: float32[2, 2] = Multiply(a=in0, b=const float32[2, 2])",
        "  %1: float32[2, 2] = Add(a=%0, b=2.0)",
        "  %2: float32[2, 2] = LeakyRelu(x=%1, alpha=0.5)",
        "  return %2",
    ]
    edges = re.findall(r"(\w+) -> (\w+)", graph.to_dot())
    assert edges == [("in0", "n0"), ("n0", "n1"), ("n1", "n2"), ("n2", "out0")]


def chain(x, step, times):
    return reduce(lambda y, _: step(y), range(times), x)


def turn(y):
    return kr.abs(kr.permute_dims(y, (1, 0)))


@pytest.mark.parametrize(
    ("f", "expected", "unwanted"),
    [
        (lambda x: chain(x * 2, kr.abs, 10_000) @ M, abs(2 * X) @ M, "Multiply"),
        (lambda x: chain(x @ M, lambda y: abs(-y), 5_000) * 2, abs(X @ M) * 2, "Multiply"),
        (lambda x: chain(x, turn, 5_000), abs(X), "Transpose"),
        (lambda x: x + chain(kr.asarray(M), kr.negative, 10_000), X + M, "Neg"),
    ],
    ids=["forward", "backward", "transposes", "constants"],
)
def test_long_chains_need_no_recursion(f, expected, unwanted):
    with kr.flags.override(strict=False), kr.use_backend("reference"):
        graph = kr.graph.optimize(kr.graph.trace(f, X))
        np.testing.assert_allclose(graph(X).numpy(), expected, rtol=1e-5)
    assert unwanted not in kernels(graph)
