"""Checking a rewrite: the graph that it gives, and that graph's numbers."""

import numpy as np

import kernelry as kr
from support.oracles import assert_close


def floats(data, shape=None):
    return np.float32(data).reshape(np.shape(data) if shape is None else shape)


def normal(*shape):
    """The same numbers for the same shape."""
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def positive(*shape):
    return np.abs(normal(*shape)) + np.float32(0.5)


def kernels(graph):
    """The kernels that do work, as in "FusedConv2D:relu Add"."""
    names = (
        f"{n.op}:{n.attrs.get('activation', 'linear')}" for n in graph.nodes if n.op != "Reshape"
    )
    return " ".join(names).replace(":linear", "")


def optimized(f, *inputs, passes=None, expected=None):
    """The optimized graph of `f`, after checking it and the traced one against `expected`.

    That defaults to what `f` gives when the reference backend runs it op by op.
    """
    graph = kr.graph.trace(f, *inputs)
    text = str(graph)
    result = kr.graph.optimize(graph, passes)
    assert result is not graph
    assert str(graph) == text
    with kr.use_backend("reference"):
        expected = f(*map(kr.asarray, inputs)) if expected is None else expected
        for got in (graph(*inputs), result(*inputs)):
            pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
            for y, want in pairs:
                assert_close(y.numpy(), np.reshape(np.asarray(want, np.float64), y.shape))
    return result
