"""A backend that compiles runs of nodes."""

import numpy as np
import pytest

import kernelry as kr
from support.mock_backend import routes_of
from support.onnx_models import parsed

FUNCTIONS = {"Exp": np.exp, "Tanh": np.tanh, "Maximum": np.maximum}
X = np.float32([-1, 0, 1])


@pytest.fixture
def compiled(npu):
    """The kernel names of each graph that `npu` has compiled."""
    graphs = []

    def compile(graph):
        graphs.append([node.op for node in graph.nodes])
        constants = {v: v.data for n in graph.nodes for v in n.inputs.values() if v.is_constant}

        def run(*handles):
            given = constants | dict(zip(graph.inputs, handles, strict=True))
            arrays = {value: npu.buffers[handle] for value, handle in given.items()}
            for node in graph.nodes:
                arrays[node.output] = FUNCTIONS[node.op](*map(arrays.get, node.inputs.values()))
            return tuple(npu.allocate(arrays[value]) for value in graph.outputs)

        return run

    npu.can_compile, npu.compile = lambda node: node.op in FUNCTIONS, compile
    return graphs


def test_each_longest_run_is_compiled_once(compiled):
    def chain(xp, x):
        shared = xp.exp(x)
        return xp.maximum(xp.floor(xp.tanh(shared) * 9), shared)

    f = kr.jit(lambda x: chain(kr, x))
    for x in (X, 2 * X):
        y, routes = routes_of(f, x)
        np.testing.assert_allclose(y, chain(np, x))
    assert compiled == [["Exp", "Tanh"], ["Maximum"]]
    assert [route for *_, route in routes] == ["native", "forwarded", "forwarded", "native"]


def test_a_weight_is_uploaded_once_for_all_shapes_and_freed_with_the_plans(npu, compiled):
    weight = kr.asarray(X)
    f = kr.jit(lambda x: kr.maximum(x, weight))
    for rows in (1, 2, 3):
        assert f(np.zeros((rows, 1), np.float32)).numpy().tolist() == [[0, 0, 1]] * rows
    assert (len(compiled), npu.uploads) == (3, 4)
    kr.dispose([f, weight])
    assert not npu.buffers


def test_an_override_takes_its_node_out_of_a_plan_already_made(npu, compiled):
    f = kr.jit(lambda x: kr.tanh(kr.exp(x)))
    f(X)
    npu.implement("Exp", np.negative, override=True)
    np.testing.assert_allclose(f(X), np.tanh(-X))
    assert compiled == [["Exp", "Tanh"], ["Tanh"]]


def test_check_numerics_sees_inside_compiled_runs(compiled):
    with kr.flags.override(check_numerics=True):
        kr.jit(kr.exp)(X)
    assert compiled == []


def test_a_compiled_function_must_return_each_output(npu, compiled):
    npu.compile = lambda graph: lambda x: x
    with pytest.raises(kr.BackendError, match="tuple of 1 handles"):
        kr.jit(kr.exp)(X)


class Doubling(kr.CompiledGraph[np.ndarray]):
    def __call__(self, x):
        self.result = x * 2
        return (self.result,)


class Members:
    gives_new_arrays = True

    def timed(self, x):
        return self(x), [("First", 1.0), ("Second", 2.0)]


class Declared(Members, Doubling):
    pass


class Undeclared(Members):
    __call__ = Doubling.__call__


@pytest.mark.parametrize("kind", [Doubling, Declared, Undeclared])
def test_a_compiled_graph_reports_its_steps_and_hands_over_its_arrays(make_backend, kind):
    made = kind()
    make_backend(host_memory=True, can_compile=lambda node: True, compile=lambda graph: made)
    model = kr.load(parsed("(float[3] x) => (y) { y = Add(x, x) }"), backend="npu")
    y = model.run({"x": X})["y"]
    assert y.tolist() == [-2, 0, 2]
    assert np.shares_memory(y, made.result) == (kind is not Doubling)
    with kr.profile() as profile:
        model.run({"x": X})
    names = ["Add"] if kind is Doubling else ["First", "Second"]
    assert [(r.name, r.reason) for r in profile.records] == [(n, "compiled") for n in names]


def test_a_compiled_graph_must_be_callable(npu):
    npu.can_compile, npu.compile = lambda node: True, lambda graph: kr.graph.CompiledGraph()
    with pytest.raises(NotImplementedError, match="must define __call__"):
        kr.jit(kr.exp)(X)
