"""Single operators against ONNX Runtime, at older opsets and with odd attributes."""

import itertools

import numpy as np
import pytest

import kernelry as kr
from support.onnx_models import assert_matches, floats, one_node
from tools.operator_table import MANUAL, updated_manual

INT64 = np.iinfo(np.int64)


X = floats(2, 3, 4, 5)
CASES = [
    *(("Softmax", [X], {"opset": n, "axis": a}) for n in (11, 13) for a in (0, 1, -2, 3)),
    *(("LogSoftmax", [X * 90], {"opset": n}) for n in (9, 13)),
    ("Clip", [X], {"opset": 9, "min": -0.5}),
    ("Clip", [X, None, 0.5], {}),
    ("Clip", [X, 1.0, -1.0], {}),
    ("Clip", [X, -0.5, 0.25], {"fed": 3}),
    ("Clip", [[-5, 2**60 + 1, INT64.max], 0, 2**60 + 3], {}),
    ("Squeeze", [floats(1, 3, 1, 2)], {"opset": 11, "axes": [-2]}),
    ("Squeeze", [floats(1, 3, 1, 2)], {}),
    ("Unsqueeze", [X], {"opset": 11, "axes": [5, 0]}),
    ("Slice", [X], {"opset": 9, "starts": [1, -3], "ends": [99, -1], "axes": [3, 2]}),
    ("Slice", [X, [-1], [INT64.min], [3], [-2]], {}),
    ("Slice", [X, [-99], [INT64.min], [3], [-1]], {}),
    ("Slice", [X, [3, 1], [1, INT64.max]], {"fed": 3}),
    ("Split", [X], {"opset": 11, "axis": -1, "split": [2, 0, 3], "outputs": 3}),
    ("Split", [X], {"opset": 13, "axis": 2, "outputs": 2}),
    ("Split", [X], {"opset": 18, "axis": 3, "num_outputs": 3, "outputs": 3}),
    ("Pad", [X], {"opset": 10, "pads": [0, 1, 0, 2, 1, 0, 3, 0], "value": 1.5}),
    *(
        ("Pad", [X, [0, 0, -1, 2, 0, 1, 2, -1]], {"opset": 19, "mode": mode})
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    ("Pad", [X, [1, 2], 7.0, [-2]], {"opset": 18, "fed": 4}),
    ("Reshape", [X, [0, -1, 0]], {}),
    ("Flatten", [X], {"axis": 4}),
    ("Expand", [floats(3, 1), [2, 1, 4]], {}),
    ("Tile", [X, [1, 2, 0, 3]], {}),
    ("Gather", [X, [[0, -1], [2, 2]]], {"axis": -2}),
    ("Dropout", [X], {"opset": 9, "ratio": 0.3}),
    *(
        (f"Reduce{kind}", [np.abs(X)], {"opset": 11, "axes": [-1, 1], "keepdims": 0})
        for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
    ),
    ("ReduceMean", [np.int32([[1, 2], [-3, -4]])], {"axes": [1]}),
    ("ReduceSum", [np.int32([[1, 2], [-3, -4]])], {}),
    ("GlobalAveragePool", [floats(2, 3, 7)], {}),
    ("GlobalMaxPool", [floats(2, 3, 2, 3, 4)], {}),
    ("BatchNormalization", [floats(4, 3), *np.abs(floats(4, 3))], {"opset": 9, "epsilon": 0.01}),
    ("BatchNormalization", [floats(2, 3, 3), *np.abs(floats(4, 3))], {}),
    ("PRelu", [X, floats(3, 1, 1)], {}),
    ("PRelu", [floats(1, 2, 2, 2), floats(2)], {}),
    ("Gemm", [floats(3, 3), floats(3, 3), floats(3, 1)], {"transA": 1}),
    ("Gemm", [floats(2, 3), floats(4, 3), floats(4)], {"transB": 1, "alpha": 0.5, "beta": -2.0}),
    ("Gemm", [floats(2, 3), floats(3, 2), [np.nan, 1.0]], {"beta": 0.0}),
    ("MatMul", [floats(2, 1, 3, 4), floats(5, 4, 2)], {"fed": 2}),
    ("MatMul", [floats(4), floats(2, 4, 3)], {}),
    ("Div", [np.int32([7, -7, 7, -7, 0]), np.int32([2, 2, -2, -2, 3])], {}),
    ("Softplus", [[-100.0, 0.0, 100.0]], {}),
    ("Sign", [[-2.0, 0.0, 3.0]], {}),
    ("Cast", [[-1.7, 0.0, 2.9]], {"to": 6}),
    ("Range", [10, 3, -3], {"fed": 3}),
]


@pytest.mark.parametrize(("op", "operands", "settings"), CASES, ids=[case[0] for case in CASES])
def test_operator_matches_onnx_runtime(op, operands, settings):
    assert_matches(op, *operands, **settings)


def test_int64_division_is_exact(rng):
    a, b = (rng.integers(INT64.min, INT64.max, 5000) >> rng.integers(0, 63, 5000) for _ in "ab")
    edges = [INT64.max, INT64.min, INT64.max - 1, 2**53 + 1, 1, 3, -7]
    pairs = np.array(list(itertools.product(edges, edges)))
    a, b = np.append(a, pairs[:, 0]), np.append(b, pairs[:, 1])
    assert_matches("Div", a, np.where(b == 0, 1, b), fed=2)


def geometry(rng, rank):
    window, strides = rng.integers(1, 4, (2, rank)).tolist()
    attrs = {"kernel_shape": window, "strides": strides}
    if rng.random() < 0.35:
        attrs["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        # With longer strides, ONNX Runtime pads by negative amounts, and the standard by none.
        attrs["strides"] = np.minimum(strides, window).tolist()
    else:
        attrs["pads"] = rng.integers(0, window * 2).tolist()
        attrs["dilations"] = rng.integers(1, 3, rank).tolist()
    return attrs


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("group", "inputs", "outputs"), [(1, 3, 4), (1, 1, 2), (2, 2, 3), (3, 1, 1), (3, 1, 2)]
)
def test_convolutions_match_onnx_runtime(rng, rank, group, inputs, outputs):
    for i in range(8 if rank < 3 else 3):
        attrs = geometry(rng, rank)
        x = floats(2, group * inputs, *rng.integers(5, 10, rank))
        w = floats(group * outputs, inputs, *attrs["kernel_shape"])
        assert_matches("Conv", x, w, *[floats(len(w))][: i % 2], group=group, **attrs)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    ("op", "extra"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"outputs": 2, "storage_order": 1}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
def test_pools_match_onnx_runtime(rng, rank, ceil_mode, op, extra):
    for _ in range(25 if rank < 3 else 8):
        x = floats(2, 3, *rng.integers(5, 10, rank))
        attrs = geometry(rng, rank) | extra
        if ceil_mode and "count_include_pad" in extra:
            attrs.pop("dilations", None)  # refused where such a window overhangs
        assert_matches(op, x, opset=22, ceil_mode=ceil_mode, **attrs)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("group", "inputs", "outputs"), [(1, 3, 4), (2, 2, 3), (3, 2, 1)])
def test_transposed_convolutions_match_onnx_runtime(rng, rank, group, inputs, outputs):
    for i in range(12 if rank < 3 else 3):
        attrs = geometry(rng, rank)
        x = floats(2, group * inputs, *rng.integers(4, 7, rank))
        w = floats(group * inputs, outputs, *attrs["kernel_shape"])
        if i % 3 == 0:
            attrs["output_padding"] = rng.integers(0, attrs["strides"]).tolist()
        if i % 3 == 1 and attrs.pop("pads", None):
            attrs["output_shape"] = ((np.array(x.shape[2:]) - 1) * attrs["strides"] + 1).tolist()
        bias = [floats(group * outputs)][: i % 2]
        assert_matches("ConvTranspose", x, w, *bias, group=group, **attrs)


@pytest.mark.parametrize(
    ("op", "operands", "settings", "words"),
    [
        ("Relu", [X], {"slope": 1.0}, "Relu with the attribute slope"),
        ("Add", [X, X], {"opset": 6, "broadcast": 1}, "Add with the attribute broadcast"),
        ("Squeeze", [X], {"opset": 13, "axes": [0]}, "Squeeze with the attribute axes"),
        ("Concat", [X], {}, "Concat without the attribute axis"),
        ("Conv", [X, None], {}, "Conv with an input missing"),
        ("Relu", [X, X], {}, "Relu with 2 inputs"),
        ("Conv", [X, X], {"auto_pad": "SAME"}, "Conv with auto_pad='SAME'"),
        ("Relu", [X], {"outputs": 2}, "Relu with 2 outputs"),
        ("LSTM", [X] * 3, {"direction": "up"}, "LSTM with direction='up'"),
        ("GRU", [X] * 3, {"speed": 1}, "GRU with the attribute speed"),
        ("Attention", [X] * 3, {"opset": 23, "speed": 1}, "Attention with the attribute speed"),
        ("Attention", [X] * 2, {"opset": 23}, "Attention with an input missing"),
        ("Attention", [X] * 3, {}, "Attention of opset 17"),
        ("PRelu", [X, X], {"opset": 6}, "PRelu of opset 6"),
        ("Relu", [X], {"opset": 999}, "opset 999"),
    ],
)
def test_what_is_not_implemented_is_refused_at_load(op, operands, settings, words):
    with pytest.raises(kr.ModelError, match=words):
        kr.load(one_node(op, *operands, **settings)[0])


@pytest.mark.parametrize(
    ("op", "operands", "settings", "error", "words"),
    [
        ("Reshape", [X, [7]], {}, kr.ShapeError, "Reshape node 'y0'.*120 elements"),
        ("Reshape", [X, [0] * 5], {}, kr.ModelError, "Reshape node 'y0' is not valid"),
        ("Conv", [X, floats(2, 3, 1, 1)], {"strides": [1]}, kr.ModelError, "needs 2 entries"),
        ("Conv", [X, floats(2, 3, 1)], {}, kr.ModelError, "one axis for each of the window's"),
        ("TopK", [X, [6]], {"outputs": 2}, kr.ModelError, "k is 6"),
        ("Resize", [X, None, [2.0]], {}, kr.ModelError, "4 positive numbers"),
        ("GatherND", [X, [[2]]], {}, kr.ShapeError, "GatherND node 'y0'|out of range"),
        ("ScatterND", [X, [[0]], X], {}, kr.ModelError, "the indices need"),
        ("Split", [X], {"axis": 3, "outputs": 2}, kr.ModelError, "does not split into 2"),
        ("Dropout", [X, 0.5, True], {}, kr.ModelError, "training mode"),
    ],
)
def test_an_invalid_node_is_named(op, operands, settings, error, words):
    data, feeds = one_node(op, *operands, **settings)
    with pytest.raises(error, match=words):
        kr.load(data).run(feeds)


def test_the_manual_lists_exactly_the_operators_that_load():
    assert MANUAL.read_text() == updated_manual(), "run in tests/: python -m tools.operator_table"
