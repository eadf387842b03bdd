"""Ops that are declared twice, or under a name that kernelry has taken since its first release."""

import pickle

import numpy as np
import pytest

import kernelry as kr
from support.kernel_definitions import DEFINITIONS
from support.onnx_models import parsed

X = np.linspace(-2, 2, 5000, dtype=np.float32)
GELU = DEFINITIONS["Gelu"](X.astype(float), False)


def times(factor):
    return [kr.Decomposition(lambda inputs, attrs: inputs["x"] * factor)]


def test_a_cell_can_be_run_again(declare_op):
    f = kr.jit(lambda x: kr.run_kernel("Scale", {"x": x}) + kr.run_kernel("Scale", {"x": 1.0}))
    for factor in (2, 3):
        declare_op("Scale", decompositions=times(factor))
        np.testing.assert_array_equal(f(X), X * factor + factor)
    for factor in (4, 5):
        declare_op("Scale")
        kr.register_kernel("Scale", "reference")(lambda c, k=factor: c.inputs["x"].data * k)
        np.testing.assert_array_equal(f(X), X * factor + factor)


def test_kernels_of_another_cell_stay_while_they_fit(declare_op):
    declare_op("Scale")
    kr.register_kernel("Scale", "reference")(lambda call: call.inputs["x"].data * 2)
    declare_op("Scale", doc="Twice x.")
    assert float(kr.run_kernel("Scale", {"x": 3.0})) == 6
    declare_op("Scale", attrs={"by": 2})
    assert "Scale" not in kr.list_kernels("reference")


def test_a_released_name_is_refused():
    with pytest.raises(ValueError, match="Relu is already declared"):
        kr.register_op("Relu", ("x",), infer=lambda inputs, attrs: inputs["x"])


@pytest.mark.parametrize("name", ["Gelu", "LayerNorm", "Attention", "TopK"])
def test_a_users_op_with_a_new_name_serves_the_users_calls(backend, declare_op, name):
    declare_op(name, decompositions=times(3))

    def f(x):
        return kr.run_kernel(name, {"x": x}) + kr.nn.gelu(x)

    for run in (f, kr.jit(f)):
        np.testing.assert_allclose(run(X), 3 * X + GELU, atol=1e-5)


def test_importers_and_earlier_graphs_keep_the_built_in_op(backend, declare_op):
    graph = kr.graph.trace(kr.nn.gelu, X)
    stored = pickle.dumps(graph)
    declare_op("Gelu")
    kr.register_kernel("Gelu", "reference")(lambda call: -call.inputs["x"].data)
    model = kr.load(parsed("(float[5000] x) => (y) { y = Gelu(x) }", opset=20))
    for y in (graph(X), pickle.loads(stored)(X), model.run({"x": X})["y"]):
        np.testing.assert_allclose(y, GELU, atol=1e-5)
    own = pickle.loads(pickle.dumps(kr.graph.trace(lambda x: kr.run_kernel("Gelu", {"x": x}), X)))
    np.testing.assert_array_equal(own(X), -X)


def test_a_compiler_that_knows_the_users_op_is_not_handed_the_built_in_one(npu, declare_op):
    declare_op("Gelu")
    npu.can_compile = lambda node: node.op == "Gelu"
    npu.compile = lambda graph: lambda x: (npu.allocate(-npu.buffers[x]),)
    y = kr.jit(lambda x: kr.run_kernel("Gelu", {"x": kr.nn.gelu(x)}))(X)
    np.testing.assert_allclose(y, -GELU, atol=1e-5)


def test_a_kernels_inputs_have_a_size_and_a_rank(declare_op):
    declare_op("Count", infer=lambda inputs, attrs: ((2,), "int64"))
    kr.register_kernel("Count", "reference")(
        lambda call: np.array([call.inputs["x"].size, call.inputs["x"].ndim])
    )
    assert kr.run_kernel("Count", {"x": np.ones((3, 5))}).numpy().tolist() == [15, 2]
