import re
from pathlib import Path

import numpy as np
import pytest

import kernelry as kr
from kernelry.formats.tfjs.control.structure import CONTROL_OPS
from kernelry.formats.tfjs.steps import IMPORTERS
from support.tfjs.flow_cases import ops_with_cases
from support.tfjs.graph_models import Call, call
from support.tfjs.op_cases import CASES, dilated, dilated_signal, f, w
from support.tfjs.real_tfjs import assert_close, run_in_tfjs

ONES = [1, 1, 1, 1]
X, IMAGE = f(3, 3).astype(np.float32), f(1, 2, 2, 2).astype(np.float32)
NCHW_BIAS = IMAGE + np.array([1, 2], np.float32)[:, None, None]
PAIR = np.stack([X, -X])[..., None]
IDENTITY_AND_TRANSPOSE = [[1.0, 0, 0, 0, 1, 0, 0, 0], [0, 1, 0, 1, 0, 0, 0, 0]]
# Where TF.js lacks an op or departs from TensorFlow, NumPy gives what TensorFlow defines.
BEYOND_TFJS = [
    (call("BatchMatMulV3", X, X, adj_y=True), X @ X.T),
    (call("BiasAdd", IMAGE, [1.0, 2.0], data_format="NCHW"), NCHW_BIAS),
    (call("BitwiseAnd", np.array([12, -3]), [10, 6]), np.array([8, 4])),
    (call("CheckNumerics", X), X),
    (call("Conj", call("Complex", X, X)), X - 1j * X),
    (call("Cumsum", X, -2), X.cumsum(0)),
    (
        call(
            "ImageProjectiveTransformV3",
            PAIR,
            IDENTITY_AND_TRANSPOSE,
            [3, 3],
            0.0,
            interpolation="NEAREST",
        ),
        np.stack([X, -X.T])[..., None],
    ),
    (call("MatrixBandPart", X, -1, 0), np.tril(X)),
    (call("MatrixBandPart", X, 1, -1), np.triu(X, -1)),
    (call("FloorDiv", X, 0.3), X // np.float32(0.3)),
    (call("OneHot", np.array([2, 0]), 3, 1.0, 0.0, axis=0), np.eye(3)[:, [2, 0]]),
    (call("PlaceholderWithDefault", X), X),
    (call("PreventGradient", X), X),
    (call("Print", X, X), X),
    (call("Rint", X * 9), np.rint(X * 9)),
    (call("Select", [True, False, True], X, -X), X * [[1], [-1], [1]]),
    (call("ShapeN", IMAGE, X), np.array(IMAGE.shape)),
    (call("Softsign", X), X / (1 + abs(X))),
    (call("SpaceToDepth", IMAGE, block_size=2), IMAGE.reshape(1, 1, 1, 8)),
    (
        call("DepthToSpace", np.arange(8.0).reshape(1, 8, 1, 1), block_size=2, data_format="NCHW"),
        np.array([[[[0.0, 2], [4, 6]], [[1, 3], [5, 7]]]]),
    ),
    (
        call(
            "MaxPool", IMAGE, ksize=[1, 1, 1, 2], strides=ONES, padding="VALID", data_format="NCHW"
        ),
        IMAGE.max(axis=3, keepdims=True),
    ),
    (
        call("Conv2D", IMAGE, [[[[2.0, 3.0]]]], strides=ONES, padding="SAME"),
        IMAGE * [2, 3],
    ),
    (
        call("FusedBatchNormV3", IMAGE, [1.0] * 2, [0.0] * 2, [], [], epsilon=0.0),
        (IMAGE - IMAGE.mean((0, 1, 2))) / IMAGE.std((0, 1, 2)),
    ),
    (call("_FusedMatMul", X, X, fused_ops=["Relu"]), np.maximum(X @ X, 0)),
]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    root = tmp_path_factory.mktemp("ops")
    jobs = [case.written(root / str(number)) for number, case in enumerate(CASES)]
    return list(zip(jobs, run_in_tfjs(jobs), strict=True))


@pytest.mark.parametrize("number", range(len(CASES)), ids=lambda n: f"{CASES[n].op}-{n}")
def test_op_matches_tfjs(answers, number):
    (folder, feeds, names), expected = answers[number]
    assert isinstance(expected, dict), expected
    for optimize in (False, True):
        results = kr.load(folder, optimize=optimize, backend="reference").run(feeds, names)
        for name in names:
            assert results[name].dtype == expected[name].dtype
            assert_close(results[name], expected[name])


@pytest.mark.parametrize(("case", "expected"), BEYOND_TFJS, ids=[c.op for c, _ in BEYOND_TFJS])
def test_op_matches_numpy(tmp_path, case, expected):
    folder, feeds, _ = case.written(tmp_path)
    assert_close(kr.load(folder, backend="reference").run(feeds)["y"], expected)


def test_every_importer_has_a_case():
    pending, seen = [*CASES, *(case for case, _ in BEYOND_TFJS)], set()
    while pending:
        case = pending.pop()
        seen.add(case.op)
        pending += [operand for operand in case.operands if isinstance(operand, Call)]
    assert seen | (ops_with_cases() & IMPORTERS.keys()) == set(IMPORTERS)


def test_the_docs_list_every_op():
    page = (Path(__file__).parents[4] / "docs" / "tfjs.md").read_text()
    listed = page.partition("The ops that are read:")[2].partition("##")[0]
    assert re.findall(r"`(\w+)`", listed) == sorted({*IMPORTERS, *CONTROL_OPS})


def kernels(case, folder):
    _, feeds, _ = case.written(folder)
    nodes = kr.load(folder, optimize=False).trace(feeds).nodes
    return [node for node in nodes if node.op != "Reshape"]


@pytest.mark.parametrize(
    ("op", "operands", "kernel"),
    [
        ("_FusedConv2D", (IMAGE, w(1, 1, 2, 2)), "FusedConv2D"),
        ("FusedDepthwiseConv2dNative", (IMAGE, w(1, 1, 2, 1)), "FusedDepthwiseConv2D"),
        ("_FusedMatMul", (X, w(3, 2)), "_FusedMatMul"),
    ],
)
def test_a_fused_node_is_one_fused_kernel(tmp_path, op, operands, kernel):
    attrs = {"strides": ONES, "padding": "SAME", "fused_ops": ["BiasAdd", "Prelu"], "num_args": 2}
    (node,) = kernels(call(op, *operands, w(2), w(2), **attrs), tmp_path)
    assert (node.op, node.attrs["activation"], len(node.inputs)) == (kernel, "prelu", 4)


@pytest.mark.parametrize(
    ("case", "dilations"),
    [(dilated(), (2, 3)), (dilated("DepthwiseConv2dNative"), (2, 3)), (dilated_signal(1), (1, 4))],
)
def test_space_to_batch_around_a_convolution_becomes_its_dilation(tmp_path, case, dilations):
    (node,) = kernels(case, tmp_path)
    assert node.attrs["dilations"] == dilations


def test_strides_and_dilations_are_read_from_the_spatial_entries(tmp_path):
    geometry = {"strides": ONES, "dilations": [1, 2, 2, 1], "padding": "VALID"}
    case = call("Conv2D", np.ones((1, 7, 7, 1)), np.ones((3, 3, 1, 1)).tolist(), **geometry)
    folder, feeds, _ = case.written(tmp_path)
    assert_close(kr.load(folder).run(feeds)["y"], np.full((1, 3, 3, 1), 9.0))


@pytest.mark.parametrize(
    "case",
    [
        call("GatherNd", X, np.array([[0, 3]])),
        call("GatherV2", X, np.array([[3], [0], [0]]), 1, batch_dims=1),
        call("Slice", X, [1, 0], [3, 1]),
        call("Split", 0, X, num_split=2),
        call("TopKV2", X, 4),
        call("DenseBincount", np.array([[0], [-1]]), 2, []),
        call("CropAndResize", IMAGE, [[0.0, 0, 1, 1]], np.array([-1]), [2, 2]),
        call("Conv2D", IMAGE, w(1, 1, 2, 2), strides=[2, 1, 1, 1], padding="SAME"),
        call(
            "Conv2DBackpropInput", [1, 9, 9, 2], w(2, 2, 2, 2), IMAGE, strides=ONES, padding="SAME"
        ),
    ],
    ids=lambda case: case.op,
)
def test_operands_that_do_not_fit_are_refused(tmp_path, case):
    folder, feeds, _ = case.written(tmp_path)
    with pytest.raises(kr.KernelryError):
        kr.load(folder).run(feeds)
