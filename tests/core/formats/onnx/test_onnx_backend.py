import numpy as np
import onnx
import pytest
from onnx import helper

import kernelry as kr
from kernelry import onnx_backend
from kernelry.formats.onnx.registry import IMPORTERS
from support.onnx_models import parsed

PAIR = onnx.load_from_string(
    parsed("(float[2] a, float[2] b) => (float[2] d, float[2] n) { d = Sub(a, b) n = Neg(a) }")
)
CUSTOM = parsed("(float[2] x) => (float[] y, float[] z) { y, z = local.Both<by=3.0>(x) }")


@pytest.fixture
def register_importer():
    before = dict(IMPORTERS)
    yield onnx_backend.register_importer
    IMPORTERS.clear()
    IMPORTERS.update(before)


def test_inputs_and_outputs_go_by_position_or_name():
    assert issubclass(onnx_backend.Backend, onnx.backend.base.Backend)
    for inputs in ([[5, 7], [1, 2]], {"b": [1, 2], "a": [5, 7]}):
        outputs = onnx_backend.run_model(PAIR, inputs)
        assert (outputs[0].tolist(), outputs["n"].tolist()) == ([4, 5], [-5, -7])
    with pytest.raises(kr.ModelError, match="Got 1 inputs, but expected 2"):
        onnx_backend.prepare(PAIR).run(np.ones(2))


def test_a_node_runs_in_the_opset_given():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert onnx_backend.run_node(node, [x])[0].max() == 0.5
    assert onnx_backend.run_node(node, [x], opset_version=11)[0].max() == 0.25
    twice = helper.make_node("Clip", ["x", "", "x"], ["y"])
    assert onnx_backend.run_node(twice, [np.int8(3), np.int8(3)])[0] == 3


def test_devices():
    devices = ("CPU", "CPU:0", "reference", "CUDA")
    assert [onnx_backend.supports_device(name) for name in devices] == [True, True, True, False]
    assert onnx_backend.is_compatible(PAIR)
    assert not onnx_backend.is_compatible(onnx.load_from_string(CUSTOM))
    with pytest.raises(kr.KernelryError, match="unknown device 'CUDA'"):
        onnx_backend.prepare(PAIR, "CUDA")
    assert onnx_backend.prepare(PAIR, "reference").model([1, 1], [1, 1])[0].device == "reference"


def test_a_user_supplies_an_operator(register_importer):
    with pytest.raises(kr.ModelError, match=r"local\.Both .*register_importer"):
        kr.load(CUSTOM)
    register = register_importer("Both", domain="local")
    register(lambda x, *, by: (x * by, x + by))
    assert [y.numpy().tolist() for y in kr.load(CUSTOM)([1, 2])] == [[3, 6], [4, 5]]
    register(lambda x, **attrs: (x, np.cumsum(x.numpy()) * attrs["by"]))
    model = kr.load(CUSTOM)
    assert [model(x)[1].numpy().tolist() for x in ([1, 2], [2, 2])] == [[3, 9], [6, 12]]
    register(lambda x, *, by: x)
    with pytest.raises(kr.ModelError, match="gives nothing for its output 'z'"):
        kr.load(CUSTOM)([1, 2])
    register(lambda x: (x, x))
    with pytest.raises(kr.ModelError, match="with the attribute by"):
        kr.load(CUSTOM)


def test_a_users_importer_replaces_ours_in_every_opset(register_importer):
    register_importer("Softmax")(lambda x: x + 1)
    assert float(kr.load(parsed("(float x) => (float y) { y = Softmax(x) }"))(1)) == 2
    with pytest.raises(kr.KernelryError, match="Write @register_importer"):
        register_importer(lambda x: x)


def test_a_user_s_importer_sees_plain_shapes_however_often_they_change(register_importer):
    @register_importer("Both", domain="local")
    def both(x, *, by):
        return x * {"(5,)": by}.get(str(x.shape), 1.0), x

    model = kr.load(parsed("(float[n] x) => (float[] y) { y, z = local.Both<by=3.0>(x) }"))
    assert [float(model(np.ones(n, np.float32))[0]) for n in (3, 4, 5, 6)] == [1, 1, 3, 1]


def test_a_user_s_own_error_leaves_a_model_as_it_is(register_importer):
    class TooLong(kr.ShapeError):
        def __init__(self, have, most):
            super().__init__(f"{have} > {most}")

    @register_importer("Both", domain="local")
    def both(x, *, by):
        raise TooLong(len(x), 1)

    with pytest.raises(TooLong, match="2 > 1"):
        kr.load(CUSTOM)([1, 2])


def test_no_idiom_bypasses_a_user_s_importer(register_importer):
    register_importer("Exp")(lambda x: x * 0 + 1)
    text = "(float[3] x) => (y) { e = Exp(x) s = ReduceSum(e) y = Log(s) }"
    np.testing.assert_allclose(kr.load(parsed(text))([5, 6, 7]), np.log(3), rtol=1e-6)
