"""ONNX Runtime as a second opinion on what groups, dilation and padding mean."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import kernelry as kr
from support.oracles import assert_close
from support.routes import run

GEOMETRIES = [
    ({"padding": "same", "strides": (2, 3)}, {"auto_pad": "SAME_UPPER", "strides": (2, 3)}),
    (
        {"padding": ((2, 0), (0, 1)), "strides": 1, "dilations": (2, 3)},
        {"pads": (2, 0, 0, 1), "dilations": (2, 3)},
    ),
]


def onnx_result(op, x, *weights, **attributes):
    """One node on an NHWC image."""
    feeds = dict(zip("xw", (x.transpose(0, 3, 1, 2), *weights), strict=False))
    *inputs, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in (*feeds, "y"))
    graph = helper.make_graph([helper.make_node(op, feeds, ["y"], **attributes)], op, inputs, [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, feeds)[0].transpose(0, 2, 3, 1)


@pytest.mark.parametrize(("ours", "theirs"), GEOMETRIES, ids=["same", "dilated"])
def test_windows(backend, rng, ours, theirs):
    x = rng.standard_normal((2, 8, 10, 6), np.float32)
    grouped, depthwise = (rng.standard_normal((3, 2, *s), np.float32) for s in ((2, 9), (6, 2)))
    want = onnx_result("Conv", x, grouped.transpose(3, 2, 0, 1), group=3, **theirs)
    assert_close(run("Conv2D", kr.nn.conv2d, x, grouped, groups=3, **ours), want)
    per_output = depthwise.reshape(3, 2, 1, 12).transpose(3, 2, 0, 1)
    want = onnx_result("Conv", x, per_output, group=6, **theirs)
    assert_close(run("DepthwiseConv2dNative", kr.nn.depthwise_conv2d, x, depthwise, **ours), want)
    for kernel, op, pool in (
        ("MaxPool", "MaxPool", kr.nn.max_pool),
        ("AvgPool", "AveragePool", kr.nn.avg_pool),
    ):
        want = onnx_result(op, x, kernel_shape=(3, 2), **theirs)
        assert_close(run(kernel, pool, x, (3, 2), **ours), want)
