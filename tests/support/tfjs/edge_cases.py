"""A call of every op that is read, with its definition in NumPy, for the sweep to fill with edges.

A definition takes the arrays among the call's operands, with floats in float64. Lists and numbers
are weights. An array of integers or booleans is fed as it is, and its first axis is the batch.
Where TensorFlow's kernels drop a NaN, or spread one from a cell of no weight, the formula holds.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial

import numpy as np

from support.tfjs import definitions as define
from support.tfjs.graph_models import Call, call


@dataclass(frozen=True)
class Floats:
    """An input that the sweep fills. With `batch`, its first axis may be empty."""

    shape: tuple
    batch: bool


def x(*shape):
    return Floats(shape, batch=True)


def p(*shape):
    return Floats(shape, batch=False)


@dataclass(frozen=True)
class Row:
    call: Call
    definition: Callable
    # Then it meets every pair of edges, and its error is relative to each result alone.
    elementwise: bool = False
    # Of an elementwise op, by each input, where finite differences cannot tell them.
    slopes: Callable | None = None
    # Kinds of input at which it has no one value, or no one gradient.
    no_value: tuple = ()
    no_gradient: tuple = ()


def row(op, definition, *operands, **attrs):
    own = {field.name: attrs.pop(field.name) for field in fields(Row) if field.name in attrs}
    return Row(call(op, *operands, **attrs), definition, **own)


each = partial(row, elementwise=True)


def flat(*operands):
    return [np.zeros_like(a) for a in operands]


def same(a, *ignored):
    return a


EDGES = [0, 0.5, -0.5, 1, -1, 2, -2, 2.5, 6, 0.1, -3.7, 1e-20, 30, -30, 200, -200]
EDGES += [1e20, -1e20, 1e38, np.inf, -np.inf, np.nan]
X = x(1)
# Its shape or its value comes from floats that it reads, so `kr.grad` refuses it.
READS = {"no_gradient": ("any",)}
# The chain rule meets 0 times an infinity, or a ratio of two.
FINITE = {"no_gradient": ("infinite",)}
AS_IN_NUMPY = """
    Abs Ceil Cos Cosh Exp Expm1 Floor IsFinite IsInf IsNan Log Log1p Reciprocal Rint Round Sign Sin
    Sinh Sqrt Square Tan Tanh
"""
UNARY = {
    **{op: getattr(np, op.lower()) for op in AS_IN_NUMPY.split()},
    **{f"A{f}": getattr(np, f"arc{f}") for f in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **dict.fromkeys(
        ["CheckNumerics", "EnsureShape", "Identity", "IdentityN", "Print", "Snapshot"], same
    ),
    **dict.fromkeys(("FakeQuantWithMinMaxVars", "PlaceholderWithDefault", "PreventGradient"), same),
    "Elu": define.elu,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "LeakyRelu": lambda a: define.prelu(a, 0.2),
    "Neg": np.negative,
    "OnesLike": np.ones_like,
    "Relu": lambda a: np.maximum(a, 0),
    "Relu6": lambda a: np.clip(a, 0, 6),
    "Rsqrt": lambda a: 1 / np.sqrt(a),
    "Selu": lambda a: 1.0507009873554805 * define.prelu(define.elu(a), 1.6732632423543772),
    "Sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "Softplus": lambda a: np.logaddexp(a, 0),
    "Softsign": lambda a: a / (1 + abs(a)),
    "ZerosLike": np.zeros_like,
}
BINARY = {
    **dict.fromkeys(("Add", "AddN", "AddV2", "BiasAdd"), np.add),
    **dict.fromkeys(("Div", "RealDiv"), np.divide),
    **dict.fromkeys(("FloorMod", "Mod"), np.mod),
    "Atan2": np.arctan2,
    "Complex": define.complex_of,
    "DivNoNan": lambda a, b: np.where(b == 0, 0, a / b),
    "Equal": np.equal,
    "FloorDiv": lambda a, b: np.floor(a / b),
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "NotEqual": np.not_equal,
    "Pow": np.power,
    "Prelu": define.prelu,
    "SquaredDifference": lambda a, b: (a - b) ** 2,
    "Sub": np.subtract,
}
OPTIONS = {
    **{op: {"slopes": flat} for op in ("Ceil", "Floor", "FloorDiv", "Rint", "Round")},
    **{op: {"slopes": define.remainder_slopes} for op in ("FloorMod", "Mod")},
    "Atan2": {"slopes": lambda a, b: [b / (a * a + b * b), -a / (a * a + b * b)], **FINITE},
    "Complex": FINITE,
    "Pow": {"slopes": define.power_slopes, **FINITE},
    "Prelu": {"slopes": lambda a, b: [np.where(a > 0, 1, b), np.minimum(a, 0)]},
    "Cos": {"slopes": lambda a: [-np.sin(a)]},
    "Sin": {"slopes": lambda a: [np.cos(a)]},
    "Tan": {"slopes": lambda a: [np.cos(a) ** -2]},
}
INTS = np.array([0, 1, -1, 7, -7, 2**31 - 1, -(2**31) + 1, 2**24 + 1])
FLAGS = np.array([True, False])


def _elementwise():
    yield from (each(op, definition, X, **OPTIONS.get(op, {})) for op, definition in UNARY.items())
    yield from (
        each(op, definition, X, X, **OPTIONS.get(op, {})) for op, definition in BINARY.items()
    )
    yield each("StopGradient", same, X, slopes=flat)
    yield each("ClipByValue", lambda a: np.clip(a, -1, 6), X, -1.0, 6.0)
    yield each("LeakyRelu", lambda a: define.prelu(a, 3), X, alpha=3.0)
    yield each("Cast", lambda a: a != 0, X, DstT="DT_BOOL")
    yield each("Cast", same, X, DstT="DT_FLOAT")
    yield each("Pow", np.square, X, 2.0)
    yield each("RealDiv", lambda a: a / 3, X, 3.0)
    yield each("Real", same, call("Complex", X, X))
    yield each("Imag", lambda a, b: b, call("Complex", X, X), **FINITE)
    yield each("Conj", lambda a, b: define.complex_of(a, -b), call("Complex", X, X), **FINITE)
    yield each("ComplexAbs", np.hypot, call("Complex", X, X), **FINITE)
    yield row("ClipByValue", lambda a, b: np.clip(a, -1, b), x(2, 3), -1.0, p())
    yield row("SelectV2", lambda c, a, b: np.where(c, a, b), FLAGS[:, None], x(2, 3), p(3))
    yield row("Select", lambda c, a, b: np.where(c[:, None], a, b), FLAGS, x(2, 3), x(2, 3))
    yield row("LogicalNot", np.logical_not, FLAGS)
    for op, definition in (("LogicalAnd", operator.and_), ("LogicalOr", operator.or_)):
        yield row(op, definition, FLAGS[:, None], np.array([[True, False]] * 2))
    yield row("BitwiseAnd", operator.and_, INTS, INTS[::-1])
    yield row("FloorDiv", lambda a: a // [3, -3, 1], INTS[:, None], [3, -3, 1])
    yield row("FloorMod", lambda a: a % [3, -3, 1], INTS[:, None], [3, -3, 1])
    yield row("Cast", lambda a: a.astype(np.float32), INTS, DstT="DT_FLOAT")


def _products():
    valid = {"strides": [1] * 4, "padding": "VALID", **FINITE}
    image, filter, relu = x(2, 2, 3, 2), p(2, 2, 2, 1), {"fused_ops": ["BiasAdd", "Relu"]}

    def depthwise(a, b):
        return define.convolve(a, b, multiplier=True)

    def matmul(a, b):
        return (a[..., None] * b[..., None, :, :]).sum(-2)

    yield row("Conv2D", define.convolve, image, filter, **valid)
    yield row(
        "Conv1D", define.convolve, x(2, 3, 2), p(2, 2, 2), stride=1, padding="VALID", **FINITE
    )
    volume = {"strides": [1] * 5, "padding": "VALID", **FINITE}
    yield row("Conv3D", define.convolve, x(1, 3, 2, 2, 1), p(2, 1, 2, 1, 2), **volume)
    for op in ("DepthwiseConv2d", "DepthwiseConv2dNative"):
        yield row(op, depthwise, image, filter, **valid)
    for op, plain, operands, attrs in (
        ("_FusedConv2D", define.convolve, (image, filter, p(1)), valid),
        ("FusedDepthwiseConv2dNative", depthwise, (image, filter, p(2)), valid),
        ("_FusedMatMul", matmul, (x(2, 3), p(3, 2), p(2)), FINITE),
    ):
        yield row(
            op, lambda a, b, c, f=plain: np.maximum(f(a, b) + c, 0), *operands, **attrs, **relu
        )
    for name in ("Relu6", "Elu", "Sigmoid", "LeakyRelu"):
        fused = lambda a, b, f=UNARY[name]: f(matmul(a, b))  # noqa: E731
        yield row("_FusedMatMul", fused, x(2, 3), p(3, 2), fused_ops=["NoOp", name], **FINITE)
    operands = [2, 2, 4, 2], p(2, 2, 2, 1), x(2, 1, 2, 1)
    doubled = {**valid, "strides": [1, 2, 2, 1]}
    yield row("Conv2DBackpropInput", lambda w, a: define.spread(a, w), *operands, **doubled)
    yield row("MatMul", lambda a, b: matmul(a, b.T), x(2, 3), p(2, 3), transpose_b=True)
    yield row("MatMul", lambda a, b: matmul(a.T, b), x(2, 3), x(2, 2), transpose_a=True)
    for op in ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"):
        yield row(op, matmul, x(2, 2, 3), x(2, 3, 1))
    yield row("Einsum", matmul, x(2, 2, 3), p(3, 2), equation="abc,cd->abd")


def _windows():
    image, volume = x(2, 2, 3, 1), x(2, 2, 2, 2, 1)
    plane = {"ksize": [1, 2, 2, 1], "strides": [1] * 4, "padding": "SAME"}
    deep = {"ksize": [1, 2, 1, 2, 1], "strides": [1] * 5, "padding": "SAME"}
    for op, pool in (("MaxPool", define.max_pool), ("AvgPool", define.avg_pool)):
        yield row(op, lambda a, pool=pool: pool(a, (2, 2)), image, **plane)
        yield row(f"{op}3D", lambda a, pool=pool: pool(a, (2, 1, 2)), volume, **deep)
    both = (define.max_pool, define.max_pool_positions)
    yield row(
        "MaxPoolWithArgmax", lambda a: tuple(f(a, (2, 2)) for f in both), image, outputs=2, **plane
    )
    grey = {"strides": [1] * 4, "rates": [1] * 4, "padding": "SAME"}
    yield row("Dilation2D", define.grey_dilation, image, p(2, 2, 1), **grey)


def _images():
    image, rows, columns = x(2, 2, 3, 1), np.array([0, 0.5, 1]), np.arange(5) / 2

    def stretched(a):
        return define.at_places(a, rows, columns)

    yield row("ResizeBilinear", stretched, image, [3, 5], align_corners=True)
    yield row("ResizeNearestNeighbor", lambda a: a.repeat(2, 1), image, [4, 3])
    boxes, owners = [[0.0, 0, 1, 1]], [0]
    yield row("CropAndResize", stretched, p(1, 2, 3, 1), boxes, owners, [3, 5])
    corners = call("Add", call("Mul", call("Tanh", x(1, 4)), 0.25), [0.5] * 4)

    def cropped(a, b, owners):
        crops = [define.crop(a, np.tanh(box) / 4 + 0.5, (2, 2)) for box in b]
        return np.reshape(crops, (len(b), 2, 2, 1))

    operands = p(1, 3, 3, 1), corners, np.array([0]), [2, 2]
    yield row("CropAndResize", cropped, *operands, no_value=("nan", "infinite"))
    halved = [[0.5, 0, 0, 0, 0.5, 0, 0, 0]]
    yield row(
        "ImageProjectiveTransformV3",
        stretched,
        image,
        halved,
        [3, 5],
        9.0,
        interpolation="BILINEAR",
    )
    boxes = call(
        "GatherV2", [[0.0, 0, 1, 1], [2, 2, 2, 2], [4, 4, 4, 4]], np.array([0, 0, 1, 2]), 0
    )
    yield row("NonMaxSuppressionV2", lambda _, s: define.suppress(s), boxes, x(4), 9, 0.5, **READS)
    for op, sigma in (("V3", ()), ("V4", ()), ("V5", (0.0,))):
        operands = boxes, x(4), 9, 0.5, 0.0, *sigma
        yield row(f"NonMaxSuppression{op}", lambda _, s: define.suppress(s, 0), *operands, **READS)


def _reductions():
    for op, definition in {
        "Sum": np.sum,
        "Prod": np.prod,
        "Mean": lambda a, axis: a.sum(axis) / a.shape[axis],
        "Max": lambda a, axis: a.max(axis, initial=-np.inf),
        "Min": lambda a, axis: a.min(axis, initial=np.inf),
        "EuclideanNorm": lambda a, axis: np.sqrt((a * a).sum(axis)),
    }.items():
        for axis in (0, 1):
            yield row(
                op,
                lambda a, f=definition, axis=axis: f(a, axis),
                x(2, 3),
                axis,
                **(FINITE if op == "EuclideanNorm" else {}),
            )
    yield row("Max", lambda a: a.max(initial=-(2**31)), INTS, 0)
    yield row("Min", lambda a: a.min(initial=2**31 - 1), INTS, 0)
    yield from (row("All", np.all, FLAGS, 0), row("Any", np.any, FLAGS, 0))
    yield row("ArgMax", lambda a: a.argmax(1), x(2, 3), 1)
    yield row("ArgMin", lambda a: a.argmin(1), x(2, 3), 1)
    yield row("Softmax", define.softmax, x(2, 3))
    yield row("LogSoftmax", define.log_softmax, x(2, 3))
    for op, f, start in (("Cumsum", np.cumsum, 0), ("Cumprod", np.cumprod, 1)):
        yield row(op, lambda a, f=f: f(a, 0), x(3, 2), 0)
        backward = {"exclusive": True, "reverse": True}
        yield row(op, lambda a, f=f, s=start: define.running(f, s, a), x(2, 3), 1, **backward)
    bins = np.array([[0, 2, 2], [1, 9, 0]])
    yield row("DenseBincount", lambda a, b: define.counted(a, 3, b), bins, 3, x(2, 3))
    yield row("Bincount", lambda a, b: define.counted(a, 3, b).sum(0), bins, 3, x(2, 3))
    operands = x(2, 1, 2, 2), p(2), p(2), p(2), call("Abs", p(2))
    for op in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
        normal = lambda *a: define.batch_norm(*a[:4], abs(a[4]))  # noqa: E731
        yield row(op, normal, *operands, epsilon=0.25, is_training=False)
    lrn = {"depth_radius": 1, "bias": 2.0, "alpha": 0.5, "beta": 0.75}
    yield row("LRN", lambda a: define.local_response_norm(a, *lrn.values()), x(2, 1, 1, 4), **lrn)
    waves = call("Complex", x(2, 4), x(2, 4))
    # Which results an infinity or a NaN reaches, and as what, depends on the algorithm.
    spectral = {"no_value": ("infinite", "nan")}
    for op, f in (("FFT", np.fft.fft), ("IFFT", np.fft.ifft)):
        yield row(op, lambda a, b, f=f: f(a + 1j * b), waves, **spectral)
    yield row("RFFT", np.fft.rfft, x(2, 4), [4], **spectral)
    yield row("IRFFT", lambda a, b: np.fft.irfft(a + 1j * b), waves, [6], **spectral)


def _searches():
    yield row("TopKV2", lambda a: define.top(a, 2), x(2, 4), 2, outputs=2)
    steps = [-math.inf, -1, 0, 0, 1, math.inf]
    sequence = call("GatherV2", [steps], np.array([0, 0]), 0)
    for op, side in (("LowerBound", "left"), ("UpperBound", "right")):
        found = lambda _, a, side=side: np.searchsorted(steps, a, side)  # noqa: E731
        yield row(op, found, sequence, x(2, 3), no_value=("nan",))
    yield row("Where", np.argwhere, x(2, 3), **READS)
    yield row("Unique", define.unique, x(6), outputs=2, **READS)

    def difference(a, b):
        return a[~np.isin(a, b)], np.flatnonzero(~np.isin(a, b))

    yield row("ListDiff", difference, x(6), p(2), outputs=2, **READS)


def _movement():
    a, picks = x(2, 4), np.array([[3, 0, 3], [1, 1, 2]])
    yield row("Reshape", lambda a: a.reshape(-1, 2), a, [-1, 2])
    matrix = call(
        "Pack", call("StridedSlice", call("Shape", a), [0], [1], [1], shrink_axis_mask=1), -1
    )
    yield row("Reshape", lambda a, _: a.reshape(len(a), 4), x(2, 2, 2), matrix)
    yield row("Transpose", np.transpose, a, [1, 0])
    yield row("ExpandDims", lambda a: a[:, None], a, 1)
    yield row("Squeeze", lambda a: a[:, 0], x(2, 1, 3))
    yield row("BroadcastTo", lambda a: np.broadcast_to(a, (2, 3)), p(3), [2, 3])
    yield row("Tile", lambda a: np.tile(a, (2, 2)), a, [2, 2])
    yield row("ReverseV2", np.flip, a, [0, 1])
    yield row("Reverse", np.flipud, a, [True, False])
    sides = [[0, 0], [2, 1]]
    yield row("Pad", lambda a: np.pad(a, 1), a, [[1, 1], [1, 1]])
    yield row("PadV2", lambda a: np.pad(a, sides, constant_values=-np.inf), a, sides, -math.inf)
    for mode in ("reflect", "symmetric"):
        yield row("MirrorPad", lambda a, mode=mode: np.pad(a, sides, mode), a, sides, mode=mode)
    none = [[0, 0]]
    yield row("SpaceToBatchND", lambda a: np.concatenate([a[:, ::2], a[:, 1::2]]), a, [2], none)
    yield row("BatchToSpaceND", lambda a: a.T.reshape(-1, 8), a, [2], none)
    yield row("DepthToSpace", lambda a: a.reshape(-1, 2, 2, 1), x(2, 1, 1, 4), block_size=2)
    yield row("SpaceToDepth", lambda a: a.reshape(-1, 1, 1, 4), x(2, 2, 2, 1), block_size=2)
    yield row("MatrixBandPart", np.tril, x(2, 2, 3), -1, 0)
    yield row("ConcatV2", lambda *a: np.concatenate(a), a, p(1, 4), 0)
    yield row("Concat", lambda *a: np.concatenate(a, 1), 1, a, x(2, 1))
    yield row("Pack", lambda *a: np.stack(a, 1), a, a, axis=1)
    yield row("Unpack", lambda a: tuple(a.T), a, axis=1, num=4, outputs=4)
    yield row("Split", lambda a: tuple(np.split(a, 2)), 0, a, num_split=2, outputs=2)
    yield row("SplitV", lambda a: (a[:, :1], a[:, 1:]), a, [1, -1], 1, num_split=2, outputs=2)
    yield row("Slice", lambda a: a[:, 1:3], a, [0, 1], [-1, 2])
    yield row(
        "StridedSlice",
        lambda a: a[::-1, 3::-2],
        a,
        [0, 3],
        [0, -9],
        [-1, -2],
        begin_mask=1,
        end_mask=1,
    )
    yield row("Gather", operator.getitem, p(4, 2), picks)
    yield row("GatherV2", lambda a: a[:, [3, 0, 3]], a, [3, 0, 3], 1)
    yield row("GatherV2", lambda a, i: np.take_along_axis(a, i, 1), a, picks, 1, batch_dims=1)
    yield row("GatherNd", lambda a, i: a[i[..., 0]], p(4, 2), picks[..., None])
    points = np.array([[2], [0]])
    yield row("ScatterNd", lambda i, b: define.counted(i[:, 0], 3, b), points, x(2), [3])
    yield row(
        "TensorScatterUpdate", lambda a, i, b: define.scattered(a, i[:, 0], b), p(3), points, x(2)
    )
    yield row(
        "SparseToDense",
        lambda i, b, c: define.scattered(np.full(3, c), i[:, 0], b),
        points[::-1],
        [3],
        x(2),
        p(),
    )


def _creation():
    a = x(2, 3)
    yield from (row(op, lambda a: np.array(a.shape), a) for op in ("Shape", "ShapeN"))
    yield from (row("Size", np.size, a), row("Rank", np.ndim, a))
    yield row("BroadcastArgs", lambda a: np.array(a.shape), call("Shape", a), [1])
    yield row("Fill", lambda a, b: np.full(a.shape, b), call("Shape", a), p())
    yield row("Ones", np.ones_like, call("Shape", a))
    yield row("Zeros", np.zeros_like, call("Shape", a))
    hot = np.array([2, -1, 0, 3])
    yield row("OneHot", lambda i, a, b: np.where(i[:, None] == range(3), a, b), hot, 3, p(), p())
    yield row("Range", lambda a: np.arange(a.size), 0, call("Size", a), 1)
    yield row("Range", lambda: np.arange(4) * 2.0**100, 0.0, 2.0**102, 2.0**100)
    ends = {"no_value": ("infinite", "nan"), **READS}
    yield row("LinSpace", lambda a, b: np.linspace(a, b, 3), p(), p(), 3, **ends)


_FAMILIES = (
    _elementwise,
    _products,
    _windows,
    _images,
    _reductions,
    _searches,
    _movement,
    _creation,
)
ROWS = [each_row for family in _FAMILIES for each_row in family()]
