"""The manual's examples of results on which ONNX Runtime and the standard differ."""

import re

import numpy as np
import pytest
from onnx.parser import parse_graph

import kernelry as kr
from support.onnx_models import one_node, onnx_runtime
from tools.operator_table import MANUAL

ONE = [[[1.0]]]
COUNTING = """g (int64 i, bool go, float n) => (bool on, float m) <bool no = {0}, float one = {1}> {
    on = Identity(no) m = Add(n, one)
}"""


def up_to(last):
    return np.arange(1, last + 1, dtype=np.float32)[None, None]


def linear(row, scale, roi=None, **attrs):
    return one_node("Resize", [[[row]]], roi, [1.0, 1.0, 1.0, scale], mode="linear", **attrs)


def slice_back_to(end):
    return one_node("Slice", [1, 2, 3, 4], [2], [end], [0], [-1])


# The text of the column "Example" -> the models that it stands for
EXAMPLES = {
    "`[1, 2, 3, 4]` from 2 by -1": [slice_back_to(2**31 - 1), slice_back_to(2**63 - 1)],
    "`[0, 3]`, linear, scale 2": [linear(kind([0, 3]), 2.0) for kind in (np.uint8, np.int32)],
    "`[0, 3]`, linear, asymmetric, scale 1.25": [
        linear([0.0, 3.0], 1.25, coordinate_transformation_mode="asymmetric")
    ],
    "`Conv` of 1 to 8 with `[1]`, stride 4": [
        one_node("Conv", up_to(8), ONE, strides=[4], auto_pad="SAME_UPPER")
    ],
    "`MaxPool` of 1 to 5, window 2, dilation 2": [
        one_node("MaxPool", up_to(5), kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER")
    ],
    "-1 of 3 classes": [one_node("OneHot", [-1], 3, [0.0, 1.0], opset=9)],
    "`[0, 1]`": [one_node("Bernoulli", [0.0, 1.0])],
    "Two elements, opset 7": [one_node("Dropout", [5.0, 6.0], opset=7, outputs=2)],
    "`ThresholdedRelu` of 0.5": [
        one_node("RNN", [[[0.5]]], ONE, ONE, hidden_size=1, activations=["ThresholdedRelu"])
    ],
    "`ReduceSum` of 2^53 and 1": [one_node("ReduceSum", [2**53, 1])],
    "3 trips that add 1 and return false": [
        one_node("Loop", 3, None, 0.0, body=parse_graph(COUNTING))
    ],
    "`ReduceMax` of `[1, nan, 2]`": [one_node("ReduceMax", [1, np.nan, 2])],
    "`MaxPool` of `[-inf, -inf]`": [one_node("MaxPool", [[[-np.inf] * 2]], kernel_shape=[2])],
    "`[inf]` with no bounds": [one_node("Clip", [np.inf])],
    "`ReduceMean` of `[]`": [one_node("ReduceMean", np.float32([]))],
    "Identity, 1 by 1": [
        one_node("AffineGrid", [np.eye(2, 3).tolist()], [1] * 4, align_corners=1, opset=20)
    ],
    "`MaxPool` of 1 to 5, window and stride 2": [
        one_node("MaxPool", up_to(5), kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1)
    ],
    "`[1, 2]` with `[1]`, stride 2": [
        one_node("ConvTranspose", up_to(2), ONE, strides=[2], auto_pad="SAME_UPPER")
    ],
    "The first half of `[0, 6]`, linear, scale 2": [
        linear(
            *([0.0, 6.0], 2.0, [0, 0, 0, 0, 1, 1, 1, 0.5]),
            coordinate_transformation_mode="tf_crop_and_resize",
        )
    ],
}
SECTION = (
    MANUAL.read_text(encoding="utf-8").split("## Where ONNX Runtime differs")[1].split("##")[0]
)
ROWS = re.findall(r"^\| .+ \| (.+) \| (`\[.*\]`) \| (.+) \|$", SECTION, re.MULTILINE)


def assert_is(result, cell):
    listed = np.array(re.findall(r"[^`\[\], ]+", cell), str).astype(result.dtype)
    if result.dtype.kind == "f":
        np.testing.assert_allclose(result.ravel(), listed, rtol=2e-7, strict=True)
    else:
        np.testing.assert_array_equal(result.ravel(), listed, strict=True)


def test_every_example_is_in_the_manual():
    assert [example for example, *_ in ROWS] == list(EXAMPLES)


@pytest.mark.parametrize(("example", "own", "other"), ROWS, ids=[row[0] for row in ROWS])
def test_kernelry_gives_what_the_manual_says(example, own, other):
    for data, feeds in EXAMPLES[example]:
        for optimize in (False, True):
            assert_is([*kr.load(data, optimize=optimize).run(feeds).values()][-1], own)


@pytest.mark.parametrize(("example", "own", "other"), ROWS, ids=[row[0] for row in ROWS])
def test_onnx_runtime_gives_what_the_manual_says(example, own, other):
    runtime = pytest.importorskip("onnxruntime")
    if not runtime.__version__.startswith(re.search(r"ONNX Runtime (\d+\.\d+)", SECTION)[1]):
        pytest.skip("the manual describes another version")
    for data, feeds in EXAMPLES[example]:
        assert_is(onnx_runtime(data, feeds)[-1], other if other.startswith("`") else own)
