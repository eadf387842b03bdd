"""Graphs as `kr.graph.trace` makes them."""

import numpy as np
import pytest

import kernelry as kr

X, WEIGHT = np.float32([[-1, 2]]), np.float32([3, 4])


def layer(x):
    return kr.nn.leaky_relu(x * WEIGHT, 0.5)


def test_a_trace_lists_typed_nodes_and_runs_nothing():
    with kr.profile() as profile:
        graph = kr.graph.trace(layer, X)
    product, activation = graph.nodes
    assert (product.op, activation.op, activation.attrs) == (
        "Multiply",
        "LeakyRelu",
        {"alpha": 0.5},
    )
    assert product.inputs["a"] is graph.inputs[0] and graph.inputs[0].constant is None
    np.testing.assert_array_equal(product.inputs["b"].constant, WEIGHT)
    assert [(y.shape, y.dtype) for y in graph.outputs] == [((1, 2), kr.float32)]
    assert not profile.records


def test_a_graph_runs_and_can_be_traced_again():
    graph = kr.graph.trace(layer, X)
    assert graph(-X).numpy().tolist() == [[3, -4]]
    assert kr.jit(lambda x: -graph(x))(X).numpy().tolist() == [[1.5, -8]]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((X[0],), kr.ShapeError), ((X.astype(int),), kr.DTypeError), ((X, X), ValueError)],
)
def test_a_graph_refuses_other_arguments(arguments, error):
    with pytest.raises(error, match=r"float32"):
        kr.graph.trace(layer, X)(*arguments)


def test_a_graph_drops_each_tensor_after_its_last_use(npu):
    alive = []
    npu.implement("Exp", lambda x: alive.append(len(npu.buffers)) or x)
    kr.graph.trace(lambda x: kr.exp(kr.exp(kr.exp(kr.exp(x)))), X)(X)
    assert alive == [1, 2, 2, 2]
