"""Calls of every op that is read, for which TF.js gives the expected results."""

from itertools import product

import numpy as np

from support.tfjs.graph_models import call

_rng = np.random.default_rng(0)


def f(*shape):
    return _rng.standard_normal(shape)


def w(*shape):
    return f(*shape).tolist()


def i(*shape, low=-9, high=10):
    return _rng.integers(low, high, shape)


def _elementwise():
    for op in [
        "Abs",
        "Asinh",
        "Atan",
        "Ceil",
        "Cos",
        "Cosh",
        "Elu",
        "Erf",
        "Exp",
        "Expm1",
        "Floor",
        "Identity",
        "LeakyRelu",
        "Neg",
        "OnesLike",
        "Reciprocal",
        "Relu",
        "Relu6",
        "Selu",
        "Sigmoid",
        "Sign",
        "Sin",
        "Sinh",
        "Snapshot",
        "Softplus",
        "Square",
        "StopGradient",
        "Tan",
        "Tanh",
        "ZerosLike",
        "Softmax",
        "LogSoftmax",
        "Shape",
        "Size",
        "Rank",
    ]:
        yield call(op, f(3, 7) * 4)
    for op in ("Acos", "Asin", "Atanh", "Log", "Log1p", "Rsqrt", "Sqrt"):
        yield call(op, _rng.uniform(0.05, 0.95, (3, 7)))
    for op in ("IsNan", "IsInf", "IsFinite", "Round", "Softplus"):
        yield call(op, np.array([np.nan, np.inf, -np.inf, 0.5, 1.5, -2.5, 200, -200]))
    for op in [
        "Add",
        "AddV2",
        "Sub",
        "Mul",
        "Div",
        "RealDiv",
        "Maximum",
        "Minimum",
        "SquaredDifference",
        "Mod",
        "FloorMod",
        "Equal",
        "NotEqual",
        "Less",
        "LessEqual",
        "Greater",
        "GreaterEqual",
    ]:
        yield call(op, f(2, 1, 5), f(3, 1))
        yield call(op, i(4, 5), np.array([-3, 2, 7, -1, 4]))
        yield call(op, i(4, 5), f(5))
    for op in ("LogicalAnd", "LogicalOr"):
        yield call(op, f(4, 5) > 0, call("LogicalNot", f(5) > 0))
    complex_x = call("Complex", f(2, 8), f(2, 8))
    yield from (call(op, complex_x) for op in ("Real", "Imag", "ComplexAbs", "FFT", "IFFT"))
    yield call("IRFFT", call("RFFT", f(2, 16), [16]), [16])
    yield call("Acosh", abs(f(5)) + 1)
    yield call("Atan2", f(4, 5), f(5))
    yield call("Pow", abs(f(4, 5)), f(5))
    yield call("FloorDiv", i(4, 5), [-3, 2, 7, -1, 4])
    yield call("DivNoNan", f(3, 4), np.array([0, 2, -0.0, -3]))
    yield call("Prelu", f(1, 3, 4, 5), w(1, 1, 5))
    yield call("LeakyRelu", f(9), alpha=0.01)
    yield call("AddN", f(2, 3), f(2, 3), f(2, 3), N=3)
    yield call("BiasAdd", f(1, 3, 3, 3), w(3), data_format="NHWC")
    yield call("ClipByValue", f(19), -0.5, 0.25)
    yield call("ClipByValue", i(19), np.array(-2), np.array(3))
    yield call("SelectV2", f(4) > 0, f(3, 4), f(3, 1))
    yield call("Select", f(3, 4) > 0, f(3, 4), f(3, 4))
    for x, target in product((f(9) * 3, i(9, low=-1, high=2)), ("DT_INT64", "DT_BOOL", "DT_FLOAT")):
        yield call("Cast", x, DstT=target)


def _windows():
    ones, x = [1, 1, 1, 1], f(2, 9, 8, 3)
    explicit = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 2, 0, 1, 3, 0, 0]}
    paddings = [{"padding": "SAME"}, {"padding": "valid"}, explicit]
    steps = [([1, 2, 3, 1], ones), (ones, [1, 2, 3, 1])]
    for padding, (strides, dilations) in product(paddings, steps):
        for op in ("Conv2D", "DepthwiseConv2dNative"):
            yield call(op, x, w(3, 2, 3, 2), strides=strides, dilations=dilations, **padding)
    same = {"strides": ones, "dilations": ones, "padding": "SAME"}
    yield call("DepthwiseConv2d", x, w(3, 3, 3, 1), **same)
    yield call("Conv2D", f(1, 3, 6, 5), w(3, 3, 3, 4), data_format="NCHW", **same)
    products = [
        ("_FusedConv2D", x, w(3, 3, 3, 6), same),
        ("FusedDepthwiseConv2dNative", x, w(3, 3, 3, 2), same),
        ("_FusedMatMul", f(4, 5), w(6, 4), {"transpose_a": True, "transpose_b": True}),
    ]
    activations = ([], ["Relu"], ["Relu6"], ["Elu"], ["Sigmoid"], ["Prelu"], ["LeakyRelu"])
    for (op, a, b, attrs), head, tail in product(products, ("BiasAdd", "NoOp"), activations):
        args = [w(6) for step in (head, *tail) if step in ("BiasAdd", "Prelu")]
        broken_in_tfjs = [
            ("FusedDepthwiseConv2dNative", head, "LeakyRelu"),
            ("_FusedMatMul", "NoOp", "Prelu"),
        ]
        if (op, head, *tail) not in broken_in_tfjs:
            fusion = {"fused_ops": [head, *tail], "num_args": len(args), "leakyrelu_alpha": 0.3}
            yield call(op, a, b, *args, **attrs, **fusion)
    for padding in ("SAME", "VALID"):
        for op in ("MaxPool", "AvgPool"):
            yield call(op, x, ksize=[1, 3, 4, 1], strides=[1, 2, 3, 1], padding=padding)
            volume = {"ksize": [1, 3, 2, 3, 1], "strides": [1, 2, 1, 2, 1], "padding": padding}
            yield call(f"{op}3D", f(2, 6, 4, 5, 2), **volume)
        window = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 2, 1], "padding": padding, "outputs": 2}
        for batched in (False, True):
            ties = i(2, 5, 5, 2, low=-3, high=1) * 1.0
            yield call("MaxPoolWithArgmax", ties, include_batch_in_index=batched, **window)
        volume = {"strides": [1, 2, 1, 2, 1], "dilations": [1] * 5, "padding": padding}
        yield call("Conv3D", f(2, 6, 4, 5, 2), w(3, 2, 3, 2, 4), data_format="NDHWC", **volume)
        yield call("Conv1D", f(2, 9, 3), w(4, 3, 2), stride=2, padding=padding)
        grey = {"strides": [1, 2, 1, 1], "rates": ones, "padding": padding}
        yield call("Dilation2D", x, w(3, 2, 3), **grey)
    for size, window, padding in ((8, 2, "SAME"), (7, 3, "SAME"), (8, 4, "SAME"), (9, 3, "VALID")):
        geometry = {"strides": [1, 2, 2, 1], "padding": padding}
        filter = w(window, window, 5, 3)
        yield call("Conv2DBackpropInput", [2, size, size, 5], filter, f(2, 4, 4, 3), **geometry)
    for flips in product((False, True), repeat=2):
        yield call("MatMul", f(4, 4), f(4, 4), transpose_a=flips[0], transpose_b=flips[1])
        yield call("BatchMatMulV2", f(2, 3, 4, 4), f(4, 4), adj_x=flips[0], adj_y=flips[1])
    yield call("BatchMatMul", f(2, 3, 4), f(2, 4, 5))
    yield call("Einsum", f(2, 3, 4), f(4, 5, 2), equation="abc,cde->abde", N=2)


def dilated(op="Conv2D", *args, crops=((0, 1), (0, 1)), **fusion):
    """A 3 by 3 filter with dilations of 2 and 3, in TensorFlow's old spelling."""
    plain = {"strides": [1] * 4, "dilations": [1] * 4, "padding": "VALID"}
    batches = call("SpaceToBatchND", f(2, 9, 8, 3), [2, 3], [[2, 3], [3, 4]])
    y = call(op, batches, w(3, 3, 3, 2), *args, **plain, **fusion)
    return call("BatchToSpaceND", y, [2, 3], crops)


def dilated_signal(axis):
    batches = call("ExpandDims", call("SpaceToBatchND", f(2, 11, 3), [4], [[4, 5]]), axis)
    filter = w(3, 1, 3, 2) if axis == 2 else w(1, 3, 3, 2)
    y = call("Conv2D", batches, filter, strides=[1] * 4, dilations=[1] * 4, padding="VALID")
    return call("BatchToSpaceND", call("Squeeze", y, squeeze_dims=[axis]), [4], [[0, 1]])


def _images():
    yield from (dilated(), dilated("DepthwiseConv2dNative"), dilated(crops=((3, 0), (1, 5))))
    yield dilated("_FusedConv2D", w(2), fused_ops=["BiasAdd", "Relu"], num_args=1)
    yield from (dilated_signal(-3), dilated_signal(2))
    flags = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    sizes = ([10, 12], [3, 4], [1, 13], [5, 9])
    for op, flag, size in product(("ResizeBilinear", "ResizeNearestNeighbor"), flags, sizes):
        yield call(op, f(2, 5, 6, 3), size, **flag)
    boxes = np.array([[0, 0, 1, 1], [0.13, 0.71, 0.62, 0.2], [-0.3, 0.45, 0.8, 1.2]])
    for method, size in product(("bilinear", "nearest"), ([4, 6], [1, 4])):
        options = {"method": method, "extrapolation_value": 7.0}
        yield call("CropAndResize", f(2, 7, 8, 3), boxes, np.array([1, 0, 1]), size, **options)
    warps = np.array(
        [[1.3, 0.41, -2.2, -0.33, 1.7, -1.13, 0.01, 0.02], [2.1, 0, -9.3, 0, -1.9, 3.23, 0, 0]]
    )
    for method, mode in product(
        ("BILINEAR", "NEAREST"), ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
    ):
        options = {"interpolation": method, "fill_mode": mode}
        for warp in warps[:, None]:
            yield call("ImageProjectiveTransformV3", f(1, 5, 6, 2), warp, [5, 6], 3.0, **options)
    corners = np.tile(_rng.random((40, 2)), 2) + np.array([0, 0, 0.4, 0.4])
    scores = _rng.random(40)
    yield call("NonMaxSuppressionV2", corners, scores, 30, 0.3)
    yield call("NonMaxSuppressionV3", corners[:, [2, 1, 0, 3]], scores, 5, 0.3, 0.2)
    padded = {"pad_to_max_output_size": True, "outputs": 2}
    yield call("NonMaxSuppressionV4", corners, scores, 30, 0.3, 0.5, **padded)
    yield call("NonMaxSuppressionV5", corners, scores, 30, 0.6, 0.3, 0.5, outputs=2)


def _reductions():
    for op, x in product(("Max", "Min", "Sum", "Prod", "Mean"), (f(2, 3, 4), i(2, 3, 4))):
        yield from (call(op, x, [0, -1], keep_dims=True), call(op, x, 1))
    yield from (call(op, f(5, 2) > 0, [1]) for op in ("All", "Any"))
    yield from (call(op, i(4, 19, low=0, high=3), -1) for op in ("ArgMax", "ArgMin"))
    yield call("EuclideanNorm", f(3, 4), [1])
    for op, exclusive, reverse in product(("Cumsum", "Cumprod"), (False, True), (False, True)):
        yield call(op, f(3, 4, 2), 1, exclusive=exclusive, reverse=reverse)
    yield call("Bincount", i(20, low=0), 7, f(20))
    yield call("Bincount", i(20, low=0), 7, [])
    yield call("DenseBincount", i(3, 9, low=0), 7, [], binary_output=True)
    for op in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
        yield call(op, f(2, 3, 3, 3), w(3), w(3), w(3), [0.0, 1.0, 2.0], epsilon=0.01)
    yield call("LRN", f(1, 2, 3, 7), depth_radius=2, bias=2.0, alpha=0.3, beta=0.75)
    yield call("LRN", f(1, 2, 3, 4))
    for x, k in ((f(2, 3, 9), 4), (i(3, 9, high=0), 9), (i(2, 1003) * 1.0, 5), (f(2000), 20)):
        yield call("TopKV2", x, k, sorted=True, outputs=2)
    yield from (call(op, np.sort(i(2, 9)), i(2, 5)) for op in ("LowerBound", "UpperBound"))
    yield call("Unique", i(30), outputs=2)
    yield call("ListDiff", i(30), i(9), outputs=2)
    yield call("Where", f(3, 4) > 0)


def _movement():
    x = f(3, 4, 5)
    yield call("Reshape", x, [-1, 2, 3])
    yield call("Reshape", x, np.array([6, 10]))
    yield call("Transpose", x, [2, 0, 1])
    yield call("ExpandDims", x, -1)
    yield from (call("Squeeze", f(1, 3, 1), squeeze_dims=axes) for axes in ([], [-1]))
    yield call("BroadcastTo", f(3, 1), [2, 3, 4])
    yield call("BroadcastArgs", np.array([3, 1]), [2, 1, 4])
    yield call("Tile", x, [2, 1, 3])
    yield call("ReverseV2", x, [0, -1])
    yield call("Reverse", x, [False, True, False])
    yield call("Pad", x, [[0, 1], [2, 0], [1, 1]])
    yield call("PadV2", x, [[0, 1], [2, 0], [1, 1]], -3.5)
    for mode in ("REFLECT", "SYMMETRIC"):
        yield call("MirrorPad", x, [[0, 2], [3, 0], [1, 1]], mode=mode)
    yield call("SpaceToBatchND", f(2, 3, 4, 2), [2, 3], [[1, 0], [0, 2]])
    yield call("BatchToSpaceND", f(12, 2, 3, 2), [2, 3], [[1, 0], [0, 2]])
    yield call("DepthToSpace", f(2, 2, 3, 12), block_size=2, data_format="NHWC")
    yield call("MatrixBandPart", x, 1, 1)
    yield call("ConcatV2", x, f(3, 1, 5), x, -2, N=3)
    yield call("Concat", 2, x, x, N=2)
    yield call("Pack", x, f(3, 4, 5), axis=-1)
    yield call("Pack", f(3), f(1, 3))
    yield call("Unpack", x, axis=1, num=4, outputs=4)
    yield call("Split", 1, x, num_split=2, outputs=2)
    yield call("SplitV", x, [1, -1, 2], -1, num_split=3, outputs=3)
    yield call("Slice", x, [1, 0, 2], [2, -1, 1])
    yield call("StridedSlice", x, [2, -1, 0], [-9, 0, 99], [-1, -2, 2])
    yield call("StridedSlice", x, [1, 2], [2, 3], [1, -1], begin_mask=1, end_mask=2)
    yield call("StridedSlice", x, [0, -1], [0, 0], [1, 1], ellipsis_mask=1, shrink_axis_mask=2)
    yield call("StridedSlice", x, [0, 1], [0, 2], [1, 1], new_axis_mask=1, shrink_axis_mask=2)
    yield call("Gather", x, [2, 0])
    yield call("GatherV2", x, i(2, 3, low=0, high=4), -2)
    yield from (call("GatherV2", x, i(3, 2, low=0, high=4), axis, batch_dims=1) for axis in (1, 2))
    yield call("GatherNd", x, i(2, 6, 2, low=0, high=3))
    yield call("ScatterNd", i(9, 2, low=0, high=3), f(9, 5), [3, 4, 5])
    yield call("TensorScatterUpdate", x, np.array([[2, 1], [0, 3]]), f(2, 5))
    yield call("SparseToDense", np.array([[0, 1], [2, 3]]), [3, 4], f(2), -1.0)
    yield call("OneHot", np.array([[0, 3], [-1, 2]]), 4, 5, 1, T="DT_INT32")
    yield call("Fill", [2, 3], np.array(1.5), T="DT_FLOAT")
    yield call("Range", np.array(9), 1, -3, Tidx="DT_INT32")
    yield call("LinSpace", np.array(1.0), 2.0, 5)
    yield from (call(op, np.array([2, 3]), T="DT_INT32") for op in ("Ones", "Zeros"))
    yield call("IdentityN", x, f(2), outputs=2)
    yield call("EnsureShape", x, [3, 4, 5])
    yield call("FakeQuantWithMinMaxVars", x, -1.0, 1.0)


CASES = [*_elementwise(), *_windows(), *_images(), *_reductions(), *_movement()]
