"""An attribute that changes the result is obeyed or refused. One that does not is let through."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.formats.tfjs.steps import IMPORTERS
from support.tfjs.graph_models import array, call, node, placeholder, write
from support.tfjs.real_tfjs import assert_close

X = np.arange(8.0).reshape(1, 2, 2, 2)
PLAIN = {"strides": [1] * 4, "padding": "VALID"}
POOL = {"ksize": [1] * 4, **PLAIN}
EYE = np.eye(2)[None, None].tolist()
STATISTICS = [1.0] * 2, [0.0] * 2, [5.0] * 2, [4.0] * 2


def result(case, folder):
    _, feeds, _ = case.written(folder)
    return kr.load(folder, backend="reference").run(feeds)["y"]


def named(value):
    return getattr(value, "op", "")


def test_every_op_refuses_an_attribute_that_it_does_not_know(tmp_path):
    ops = sorted(IMPORTERS.keys() - {"Identity", "Snapshot", "Merge", "Switch"})
    for op in ops:
        write(tmp_path, [placeholder("x", [1]), node("y", op, "x", novel=1)])
        with pytest.raises(kr.ModelError, match=f"{op} with the attribute novel"):
            kr.load(tmp_path)


REFUSED = [
    (call("Softmax", X, axis=1), "axis"),
    (call("Elu", X, alpha=2.0), "alpha"),
    (call("MaxPool", X, dilations=[1, 2, 2, 1], **POOL), "dilations"),
    (call("MaxPoolWithArgmax", X, data_format="NCHW", **POOL), "data_format"),
    (call("Conv2D", X, EYE, fused_ops=["Relu"], **PLAIN), "fused_ops"),
    (call("Conv2DBackpropInput", [1, 2, 2, 2], EYE, X, fused_ops=["Relu"], **PLAIN), "fused_ops"),
    (call("BiasAdd", X, [1.0, 2.0], data_format="NCHW_VECT_C"), "data_format"),
    (call("BiasAdd", np.ones((1, 3, 3, 2)), [1.0, 2.0], data_format="NCHW"), "data_format"),
    (call("Shape", X, out_type="DT_FLOAT"), "out_type"),
    (call("FusedBatchNormV3", X, *STATISTICS[:2], [], [], is_training=False), "is_training"),
    (call("MaxPool3D", X[None], ksize=[1, 1, 1, 1, 2], strides=[1] * 5, padding="SAME"), "ksize"),
    (call("MaxPool3D", X[None], ksize=[1] * 5, strides=[2, 1, 1, 1, 1], padding="SAME"), "strides"),
]


@pytest.mark.parametrize(("case", "name"), REFUSED, ids=named)
def test_what_is_not_obeyed_is_refused(tmp_path, case, name):
    with pytest.raises(kr.ModelError, match=name):
        result(case, tmp_path)


def test_a_convolution_is_checked_when_it_is_read_as_a_dilated_one(tmp_path):
    batches = call("ExpandDims", call("SpaceToBatchND", X[0], [2], [[0, 0]]), 1)
    y = call("Squeeze", call("Conv2D", batches, EYE, **PLAIN), squeeze_dims=[1], novel=1)
    with pytest.raises(kr.ModelError, match="Squeeze with the attribute novel"):
        result(call("BatchToSpaceND", y, [2], [[0, 0]]), tmp_path)


OBEYED = [
    (
        call("FusedBatchNormV3", X, *STATISTICS, epsilon=0.0, is_training=True),
        (X - X.mean((0, 1, 2))) / X.std((0, 1, 2)),
    ),
    (call("FusedBatchNormV3", X, *STATISTICS, epsilon=0.0, is_training=False), (X - 5) / 2),
    (call("Fill", [2], np.array(3), T="DT_FLOAT"), [3.0, 3.0]),
    (call("OneHot", np.array([1]), 2, 1, 0, T="DT_FLOAT"), [[0.0, 1.0]]),
    (call("Range", np.array(0), 3, 1, Tidx="DT_FLOAT"), [0.0, 1.0, 2.0]),
    (call("BatchMatMulV3", np.array([[2**20]]), [[2**20]], Tout="DT_FLOAT"), [[2.0**40]]),
    (call("Conv2DBackpropInput", [1, 2, 2, 2], [[[[2.0, 3.0]]]], X, **PLAIN), X * [2, 3]),
]
# TensorFlow 2.22 writes these, and a converter leaves those of a node that it has folded away.
CONV = {"T": "DT_FLOAT", "use_cudnn_on_gpu": True, "explicit_paddings": [], "data_format": "NHWC"}
FUSED = {"TArgs": [], "num_args": 0, "num_host_args": 0, "epsilon": 0.0, "filter_format": "HWIO"}
BOOKKEEPING = [
    (call("Conv2D", X, EYE, _output_shapes=[], **CONV, **PLAIN), X),
    (call("_FusedConv2D", X, EYE, fused_ops=["Relu"], **CONV, **FUSED, **PLAIN), X),
    (call("MatMul", X[0, 0], EYE[0][0], grad_a=False, grad_b=False), X[0, 0]),
    (call("Identity", X, T="DT_FLOAT", data_format="NCHW", alpha=0.1), X),
    (call("Cast", X, SrcT="DT_FLOAT", DstT="DT_INT64", Truncate=False), X.astype(int)),
    (call("ArgMax", X, 3, Tidx="DT_INT32", output_type="DT_INT64"), X.argmax(3)),
    (call("TopKV2", X, 1, sorted=False, Tk="DT_INT32", index_type="DT_INT32"), X[..., 1:]),
    (call("Equal", X, 1.0, incompatible_shape_error=True), X == 1),
    (
        call("GatherNd", X, [0], Tindices="DT_INT64", Tparams="DT_FLOAT", bad_indices_policy=""),
        X[0],
    ),
    (
        call(
            "FusedBatchNormV3",
            X,
            *STATISTICS,
            epsilon=0.0,
            U="DT_FLOAT",
            exponential_avg_factor=1.0,
        ),
        (X - 5) / 2,
    ),
]


@pytest.mark.parametrize(("case", "expected"), [*OBEYED, *BOOKKEEPING], ids=named)
def test_the_result_is_the_one_that_the_attributes_ask_for(tmp_path, case, expected):
    got = result(case, tmp_path)
    assert got.dtype == array(expected).dtype
    assert_close(got, array(expected))
