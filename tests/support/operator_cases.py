"""A small node for each importer and each of its attributes, with what says its right result.

Operands that are float arrays get swept over hard values. Lists and Python numbers stay as given.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.parser import parse_graph

# Oracles that compute in float32.
RUNTIME, ROUNDED = "ONNX Runtime", "onnx.reference"
_rng = np.random.default_rng(14)
_FIRST_STATE = _rng.bit_generator.state


@dataclass(frozen=True)
class Case:
    op: str
    operands: tuple
    attrs: dict
    opset: int
    domain: str
    outputs: int
    # A NumPy function of the operands, RUNTIME or ROUNDED. By default onnx.reference, in float64.
    by: Callable | str | None
    # The axis that is the batch, for each operand that has one.
    batch: dict
    elementwise: bool
    kinks: tuple
    # The largest finite input to try.
    large: float
    # How many of the operands, from the first, have a defined result at infinities and NaN.
    nonfinite: int
    # Whether the operands are such that the gradient is checked.
    differentiable: Callable

    @property
    def name(self):
        return "-".join([self.op, str(self.opset), *self.attrs])


def is_swept(operand):
    return isinstance(operand, np.ndarray) and operand.dtype == np.float32 and operand.size > 0


def hard_operands(case):
    """Sets of operands, all of the same shapes."""
    farthest = [case.large, -case.large, np.inf, -np.inf, np.nan]
    if case.elementwise:
        near = [0, 0.5, -0.5, 1, -1, 2.5, -2.5, 100, -100, *case.kinks]
        grids = np.meshgrid(*[np.float32(near + farthest)] * len(case.operands))
        yield "all combinations", [grid.ravel() for grid in grids]
        return
    given = list(case.operands)
    yield "ordinary", given
    for i, x in enumerate(given):
        if not is_swept(x):
            continue
        far = farthest if i < case.nonfinite else farthest[:2]
        first = np.arange(x.size).reshape(x.shape) == 0
        variants = {"zeros": 0 * x + 0, "scaled up": x * case.large}
        variants |= {f"one {n}": np.where(first, n, x) for n in [0, *case.kinks, *far]}
        if i == 0:
            variants |= {f"all {n}": np.full_like(x, n) for n in (1, *far[2:4])}
        for name, variant in variants.items():
            yield (
                f"operand {i}: {name}",
                [*given[:i], np.asarray(variant, np.float32), *given[i + 1 :]],
            )


CASES = []


def case(op, *operands, opset=29, domain="", outputs=1, by=None, batch=(0,), **attrs):
    batch = batch if isinstance(batch, dict) else dict.fromkeys(batch, 0)
    traits = {
        "elementwise": False,
        "kinks": (),
        "large": 1e30,
        "nonfinite": len(operands),
        "differentiable": lambda *_: True,
    }
    traits = {name: attrs.pop(name, default) for name, default in traits.items()}
    batch = batch if operands else {}
    CASES.append(Case(op, operands, attrs, opset, domain, outputs, by, batch, **traits))
    _rng.bit_generator.state = _FIRST_STATE  # so that a new case leaves the others' numbers alone


def each(op, by, arity=1, **settings):
    """An elementwise operator, which is tried at every combination of hard values."""
    operands = [f(3) for _ in range(arity)]
    case(op, *operands, by=by, batch=range(arity), elementwise=True, **settings)


def f(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def positive(*shape):
    return np.abs(f(*shape)) + np.float32(0.5)


def octets(*shape):
    return np.resize(np.uint8([0, 255, 7, 128, 254, 1, 90]), shape)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softplus(x):
    return np.logaddexp(0, x)


def elu(x, alpha=1.0):
    return np.where(x < 0, alpha * np.expm1(x), x)


def gelu(x):
    return x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def log_sum_exp(x, axis, keepdims=True):
    return np.logaddexp.reduce(x, axis, keepdims=keepdims, initial=-np.inf)


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(x, axis):
    return np.exp(log_softmax(x, axis))


def hardmax(x, axis):
    return np.moveaxis(np.eye(x.shape[axis])[x.argmax(axis)], -1, axis)


def lp(x, p, axis, keepdims=True):
    return (np.abs(x) ** p).sum(axis, keepdims=keepdims) ** (1 / p)


def standardized(x, axis, epsilon):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)


def windows(x, fill, size, step=1, dilation=1, pads=(0, 0)):
    """Along the last axis, which becomes two."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [pads], constant_values=fill)
    extent = (size - 1) * dilation + 1
    view = np.lib.stride_tricks.sliding_window_view(padded, extent, axis=-1)
    return view[..., ::step, ::dilation]


# Elementwise
for op, function in {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sign": np.sign,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Reciprocal": np.reciprocal,
    "IsNaN": np.isnan,
    "IsInf": np.isinf,
    "Identity": np.positive,
    "OptionalGetElement": np.positive,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Elu": elu,
    "Gelu": gelu,
    "Swish": lambda x: x * sigmoid(x),
    "Mish": lambda x: x * np.tanh(softplus(x)),
}.items():
    each(op, function)
for op, function in {
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
}.items():
    each(op, function, large=100)  # further out, a finite difference would span many periods
for op, function in {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Sum": np.add,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
}.items():
    each(op, function, 2)
each("Pow", np.power, 2, differentiable=lambda a, b: np.isfinite(a) & (np.abs(b) <= 100))
each("Mean", lambda *terms: reduce(np.add, terms) / 2, 2, large=3e38)
each("Mod", np.mod, 2, large=100)
each("Mod", np.fmod, 2, fmod=1, large=100)
each("IsInf", np.isposinf, detect_negative=0)
each("IsInf", np.isneginf, detect_positive=0)
each("LeakyRelu", lambda x: np.where(x < 0, -0.5 * x, x), alpha=-0.5)
for alpha in (2.0, -0.5):
    each("Elu", partial(elu, alpha=alpha), alpha=alpha)
each("Selu", lambda x: 3 * elu(x, 2), alpha=2.0, gamma=3.0)
each("Celu", lambda x: np.maximum(x, 0) + np.minimum(2 * np.expm1(x / 2), 0), alpha=2.0)
each("ThresholdedRelu", lambda x: np.where(x > 2, x, 0), alpha=2.0, kinks=(2,))
each("HardSigmoid", lambda x: np.clip(x / 4 + 0.75, 0, 1), alpha=0.25, beta=0.75, kinks=(-3,))
each("HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), kinks=(-3, 3))
each("Swish", lambda x: x * sigmoid(2 * x), alpha=2.0)
each("Gelu", tanh_gelu, approximate="tanh")
each("Shrink", lambda x: np.where(np.abs(x) > 1, x - np.sign(x) / 4, 0), bias=0.25, lambd=1.0)
each("Clip", lambda x: np.clip(x, -1, 0.5), opset=6, min=-1.0, max=0.5)
each("Clip", np.maximum, 2)
case("Clip", f(4), np.array(-0.5, np.float32), np.array(0.75, np.float32))
each("Cast", lambda x: x != 0, to=TensorProto.BOOL)
each("CastLike", lambda x, _: x, 2)
each("Dropout", np.positive, opset=7, ratio=0.25)
each("Dropout", np.positive, opset=10, ratio=0.25)
each("Dropout", np.positive, seed=3)
case("SwiGLU", f(2), f(2), alpha=2.0, by=lambda a, b: a * sigmoid(2 * a) * b, batch=(0, 1))
case("GeGLU", f(2), f(2), approximate="tanh", by=lambda a, b: tanh_gelu(a) * b, batch=(0, 1))
case("Where", [True, False, True], f(3), f(3), batch=(0, 1, 2))

WHOLE = np.int32([0, -1, 7, -7, 2**31 - 1, -(2**31)])
TRUTHS = np.array([True, True, False, False]), np.array([True, False, True, False])
case("Not", TRUTHS[0])
case("BitwiseNot", WHOLE)
for kind in ("And", "Or", "Xor"):
    case(kind, *TRUTHS, batch=(0, 1))
    case(f"Bitwise{kind}", WHOLE, WHOLE[::-1], batch=(0, 1))
for direction in ("LEFT", "RIGHT"):
    case("BitShift", octets(4), np.uint8([0, 7, 8, 1]), direction=direction, batch=(0, 1))
for fmod in (0, 1):
    case("Mod", WHOLE, np.int32([3, 2, -2, -2, -5, 7]), fmod=fmod, batch=(0, 1))
case("Shrink", np.int8([-128, -2, 0, 1, 127]), bias=1.0, lambd=1.5, by=RUNTIME)

# Reductions
for op, function in {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceMean": np.mean,
    "ReduceMax": partial(np.max, initial=-np.inf),
    "ReduceMin": partial(np.min, initial=np.inf),
    "ReduceL1": lambda x, axis, keepdims: lp(x, 1, axis, keepdims),
    "ReduceL2": lambda x, axis, keepdims: lp(x, 2, axis, keepdims),
    "ReduceSumSquare": lambda x, axis, keepdims: np.sum(x * x, axis, keepdims=keepdims),
    "ReduceLogSum": lambda x, axis, keepdims: np.log(np.sum(x, axis, keepdims=keepdims)),
    "ReduceLogSumExp": log_sum_exp,
}.items():
    x, over = positive(2, 3), partial(function, keepdims=False)
    case(op, x, opset=11, axes=[1], keepdims=0, by=partial(over, axis=1))
    case(op, x, [0], keepdims=0, by=lambda x, _, over=over: over(x, axis=0))
    case(op, x[0], noop_with_empty_axes=1, by=partial(over, axis=()))
for op, function in {"ArgMax": np.argmax, "ArgMin": np.argmin}.items():
    case(op, f(2, 3), axis=1, keepdims=0, by=partial(function, axis=1))
    case(op, np.int32([[1, 1, 0, 0]]), axis=1, select_last_index=1)
case("CumSum", f(2, 3), 1, exclusive=1, reverse=1, by=RUNTIME)
case("CumProd", f(2, 3), 1, exclusive=1, reverse=1, large=1e10)
case("LogCumSumExp", f(2, 3), axis=1, by=partial(np.logaddexp.accumulate, axis=1))
case("GlobalAveragePool", f(1, 2, 3), by=partial(np.mean, axis=2, keepdims=True))
case("GlobalMaxPool", f(1, 2, 3), by=partial(np.max, axis=2, keepdims=True))
for p in (1, 3):
    case("GlobalLpPool", f(1, 2, 3), p=p, by=partial(lp, p=p, axis=2))
for op, function in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    case(op, f(2, 3, 1), axis=1, by=partial(function, axis=1))
    case(
        op,
        f(1, 2, 2, 2),
        opset=11,
        axis=2,
        by=lambda x, function=function: function(x.reshape(-1, 4), 1).reshape(x.shape),
    )

# Normalizations. The standard takes their sums of squares in float32.
normalization = partial(case, large=1e15, epsilon=0.25)


def batch_norm(x, *parameters):
    scale, offset, mean, variance = (p[:, None] if p.ndim == 1 else p for p in parameters)
    return (x - mean) / np.sqrt(variance + 0.25) * scale + offset


def group_norm(x, scale, offset):
    y = standardized(x.reshape(len(x), 2, 4), 2, 0.25).reshape(x.shape)
    return y * scale.repeat(4 // len(scale))[:, None] + offset.repeat(4 // len(scale))[:, None]


def rms_norm(x, scale):
    return x / np.sqrt((x * x).mean((1, 2), keepdims=True) + 0.25) * scale


def mean_variance_norm(x):
    return (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 0.25)


def unit_vectors(x, p):
    size = lp(x, p, 1)
    return np.where(size == 0, 0, x / size)


def response_norm(x):
    squares = windows(np.moveaxis(x * x, 1, -1), 0, 2, pads=(0, 1)).sum(-1)
    return x / (2 + 0.5 / 2 * np.moveaxis(squares, -1, 1)) ** 0.5


STATISTICS = f(2), f(2), f(2), positive(2)
for opset in (9, 15):
    normalization("BatchNormalization", f(1, 2, 2), *STATISTICS, opset=opset, by=batch_norm)
normalization(
    "BatchNormalization", f(1, 2, 2), *positive(4, 2, 2), opset=7, spatial=0, by=batch_norm
)
normalization(
    "BatchNormalization", f(2, 2, 2), *STATISTICS, training_mode=1, momentum=0.75, outputs=3
)
normalization(
    "LayerNormalization",
    *(f(2, 2, 2), f(2, 2), f(2)),
    axis=1,
    by=lambda x, scale, offset: standardized(x, (1, 2), 0.25) * scale + offset,
)
normalization("LayerNormalization", f(2, 3), f(3), outputs=3, by=ROUNDED)
normalization("RMSNormalization", f(2, 2, 2), f(2, 2), axis=1, by=rms_norm)
normalization("SimplifiedLayerNormalization", f(2, 2, 2), f(2, 2), axis=1, by=rms_norm, opset=17)
normalization("InstanceNormalization", f(1, 2, 3), f(2), f(2))
normalization("GroupNormalization", f(1, 4, 2), f(2), f(2), num_groups=2, opset=18, by=group_norm)
normalization("GroupNormalization", f(1, 4, 2), f(4), f(4), num_groups=2, by=group_norm)
case("MeanVarianceNormalization", f(2, 3), axes=[1], epsilon=0.25, by=mean_variance_norm)
for p in (1, 2):
    case("LpNormalization", f(2, 3, 1), axis=1, p=p, by=partial(unit_vectors, p=p))
case("LRN", f(1, 3, 1, 2), size=2, alpha=0.5, beta=0.5, bias=2.0, by=response_norm, large=1e15)

# Products and windows
case("MatMul", f(2, 3), f(3, 2))
case("Gemm", f(2, 3), f(2, 3), f(2), transB=1)
case("Gemm", f(3, 2), f(3, 2), f(2), transA=1, alpha=2.0, beta=0.5, batch={0: 1})
case("Einsum", f(2, 2, 2), f(2), equation="bii,j->bj")
case(
    "Det",
    f(2, 2, 2),
    by=np.linalg.det,
    large=1e15,
    nonfinite=0,
    differentiable=lambda x: np.linalg.det(x).all(),
)
case("GroupedMatMul", f(2, 2), f(2, 2, 2), [[1], [0]], f(2, 2), transB=1, batch=(0, 2))
GEOMETRY = {"strides": [2], "dilations": [2], "pads": [1, 0]}
case("Conv", f(1, 2, 5), f(2, 1, 2), f(2), group=2, by=RUNTIME, **GEOMETRY)
case("Conv", f(1, 1, 2, 3), f(2, 1, 2, 2), auto_pad="SAME_LOWER", by=RUNTIME)
case("Conv", f(1, 1, 2, 2, 2), f(1, 1, 2, 1, 2), by=RUNTIME)
transposed = partial(case, "ConvTranspose", by=RUNTIME, nonfinite=1)
transposed(f(1, 2, 2), f(2, 1, 2), group=2, output_padding=[1], **GEOMETRY)
transposed(f(1, 1, 3), f(1, 2, 2), f(2), auto_pad="SAME_UPPER")
transposed(f(1, 1, 2, 1, 2), f(1, 1, 2, 1, 2), output_shape=[2, 1, 3])
POOLED = {"kernel_shape": [2], "ceil_mode": 1, **GEOMETRY}
cells = partial(windows, size=2, step=2, dilation=2, pads=(1, 1))
case("MaxPool", f(1, 1, 5), by=lambda x: cells(x, -np.inf).max(-1), **POOLED)
case("AveragePool", f(1, 1, 5), by=lambda x: cells(x, 0).sum(-1) / [1, 2, 1], **POOLED)
# It sums plain powers, as ONNX Runtime does.
lp_pool = partial(case, "LpPool", large=1e10, differentiable=lambda x: np.isfinite(x).all())
lp_pool(f(1, 1, 5), p=3, by=lambda x: lp(cells(x, 0), 3, -1, False), **POOLED)
SAME = {"kernel_shape": [2], "auto_pad": "SAME_LOWER"}
pairs = partial(windows, size=2, pads=(1, 0))
case("MaxPool", f(1, 1, 3), by=lambda x: pairs(x, -np.inf).max(-1), **SAME)
case("AveragePool", f(1, 1, 3), count_include_pad=1, by=lambda x: pairs(x, 0).mean(-1), **SAME)
lp_pool(f(1, 1, 3), by=lambda x: lp(pairs(x, 0), 2, -1, False), **SAME)
case("AveragePool", f(1, 1, 2, 2, 2), kernel_shape=[2, 1, 2], pads=[1, 0, 0, 0, 0, 1], by=RUNTIME)
case(
    "MaxPool",
    f(1, 1, 2, 3),
    kernel_shape=[1, 2],
    storage_order=1,
    outputs=2,
    by=RUNTIME,
    nonfinite=0,
)
case("MaxUnpool", f(1, 1, 2), [[[0, 3]]], kernel_shape=[3], strides=[2], pads=[1, 0], batch=(0, 1))
case("Col2Im", f(1, 2, 2), [4], [2], by=RUNTIME, **GEOMETRY)

# Resampling


def reflected_cubic(x, grid):
    """Keys' kernel over the image mirrored at the centres of its outer pixels."""

    def weights(unit, length):
        span, at = length - 1, (unit[..., None] + 1) / 2 * (length - 1)
        taps = np.floor(at) + np.arange(-1, 3)
        d = np.abs(at - taps)
        near, far = 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * d**3 + 3.75 * d**2 - 6 * d + 3
        pixels = np.eye(length)[(span - np.abs(taps % (2 * span) - span)).astype(int)]
        return (np.where(d <= 1, near, far)[..., None] * pixels).sum(-2)

    rows, columns = weights(grid[..., 1], x.shape[2]), weights(grid[..., 0], x.shape[3])
    return np.einsum("nchw,nijh,nijw->ncij", x, rows, columns)


IMAGE = f(1, 1, 2, 3)
resize = partial(case, "Resize", IMAGE, by=RUNTIME)
smooth = partial(resize, nonfinite=0)
resize(None, [1.0, 1.0, 1.5, 2.0], nearest_mode="ceil", coordinate_transformation_mode="asymmetric")
resize(None, None, [4, 4], axes=[2, 3], keep_aspect_ratio_policy="not_larger")
smooth(None, None, [3, 5], axes=[2, 3], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1)
smooth(None, None, [1, 1, 2, 2], mode="linear", antialias=1, batch=())
smooth(
    *([0.0, 0.0, 0.0, 0.25, 1.0, 1.0, 1.0, 1.5], None, [1, 1, 3, 4]),
    mode="linear",
    coordinate_transformation_mode="tf_crop_and_resize",
    extrapolation_value=9.0,
    batch=(),
)
smooth([1.0, 1.0, 2.0, 2.0], mode="linear", opset=10)
case("Upsample", IMAGE, [1.0, 1.0, 2.0, 2.0], mode="linear", opset=9, by=RUNTIME, nonfinite=0)
case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 2.0], opset=7, by=RUNTIME)
case(
    "Upsample",
    IMAGE,
    scales=[1.0, 1.0, 1.0, 2.0],
    mode="linear",
    opset=7,
    by=RUNTIME,
    nonfinite=0,
)
GRID = np.float32([[[[0.3, -0.4], [1.2, 0.1]]]])
sample = partial(
    case, "GridSample", IMAGE, GRID, batch=(0, 1), kinks=(-1, 1), nonfinite=0, by=ROUNDED
)
sample(large=100)
sample(mode="nearest", padding_mode="border", large=100)
sample(mode="cubic", padding_mode="reflection", align_corners=1, large=100, by=reflected_cubic)
case("AffineGrid", f(1, 2, 3), [1, 1, 2, 3], align_corners=1, batch=(), by=RUNTIME)
case("AffineGrid", f(1, 3, 4), [1, 1, 1, 2, 3], batch=(), by=RUNTIME)
REGIONS = [[0.5, 0.25, 3.0, 1.75]]
roi = partial(case, "RoiAlign", IMAGE, REGIONS, [0], by=RUNTIME, batch=(1, 2), nonfinite=0)
for opset in (10, 16):
    roi(opset=opset, output_height=2, output_width=2, sampling_ratio=2, spatial_scale=0.5)
    roi(opset=opset, mode="max")
roi(coordinate_transformation_mode="output_half_pixel")

# Recurrent layers
recurrent = partial(case, by=RUNTIME, batch={0: 1}, hidden_size=1, large=100, nonfinite=0)
for op, gates, functions, own in (
    ("RNN", 1, [], {}),
    ("GRU", 3, ["Softsign"], {"linear_before_reset": 1}),
    ("LSTM", 4, ["Softsign", "Softplus"], {"input_forget": 1}),
):
    weights = positive(1, gates, 1) / 4, positive(1, gates, 1) / 2, f(1, 2 * gates) / 16
    steps, outputs = np.float32([[[0.25]], [[-3]]]), 2 + (op == "LSTM")
    recurrent(op, steps, *weights, direction="reverse", clip=0.25, outputs=outputs, **own)
    recurrent(
        *(op, f(2, 2, 1), *weights, np.int32([2, 1])),
        activations=["HardSigmoid", *functions],
        activation_alpha=[0.125],
        activation_beta=[0.375],
        batch={0: 1, 4: 0},
    )
    case(op, f(1, 2, 1), *weights[:2], layout=1, hidden_size=1, large=100, nonfinite=0)

# Attention and losses
attention = partial(case, large=100, nonfinite=0, batch=(0, 1, 2), by=ROUNDED)
HEADS = f(1, 1, 2, 2), f(1, 1, 3, 2), f(1, 1, 3, 2)
PACKED = f(1, 2, 4), f(1, 2, 2), f(1, 2, 2)
for opset in (23, 24, 25):
    attention("Attention", *HEADS, [[True, False, True], [False] * 3], opset=opset)
for opset in (23, 29):
    standard = partial(attention, "Attention", opset=opset)
    standard(*HEADS, [[0.0, -np.inf, 1.0], [-np.inf] * 3], scale=0.25, softcap=0.5)
    standard(*HEADS, f(2, 3), qk_matmul_output_mode=2, outputs=4)
    standard(*PACKED, q_num_heads=2, kv_num_heads=1, is_causal=1)
attention("Attention", *HEADS, left_window_size=0, right_window_size=1)
SAME_SCORES = parse_graph("g (float[] s) => (float[] t) { t = Add(s, s) }")
attention(
    *("FlexAttention", *HEADS),
    domain="ai.onnx.preview",
    scale=0.25,
    score_mod=SAME_SCORES,
    prob_mod=SAME_SCORES,
)
attention(
    *("LinearAttention", *PACKED),
    q_num_heads=2,
    kv_num_heads=1,
    update_rule="linear",
    scale=0.25,
    outputs=2,
)
attention(
    *("LinearAttention", f(1, 2, 2), f(1, 2, 2), f(1, 2, 2), None, -positive(1, 2, 2), f(1, 2, 2)),
    q_num_heads=1,
    kv_num_heads=1,
    v_num_heads=2,
    outputs=2,
    batch=(0, 1, 2, 4, 5),
    large=3,
)
case(
    "CausalConvWithState",
    f(1, 1, 3),
    f(1, 1, 2),
    activation="silu",
    dilation=2,
    outputs=2,
    by=ROUNDED,
)
case(
    *("RotaryEmbedding", f(1, 1, 6), f(1, 1, 2), f(1, 1, 2)),
    num_heads=1,
    rotary_embedding_dim=4,
    interleaved=1,
    batch=(0, 1, 2),
)
for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
    case(op, f(2, 3), [2, 0], reduction="none", batch=(0, 1), by=RUNTIME)
    case(
        op,
        f(3, 2),
        [1, -5, 0],
        [0.5, 2.0],
        ignore_index=-5,
        batch=(),
        by=RUNTIME,
        differentiable=lambda x, *_: np.isfinite(x[1]).all(),
    )

# Rearranging and selecting
case("Reshape", f(2, 3), [3, -1], batch=())
case("Reshape", f(2, 3), [0, 3, 1])
case("Reshape", f(2, 0), [0, 5], allowzero=1)
case("Flatten", f(2, 3, 2), axis=2)
case("Squeeze", f(2, 1, 1), axes=[1], opset=11)
case("Squeeze", f(2, 1, 1), [1])
case("Unsqueeze", f(2), axes=[1], opset=11)
case("Unsqueeze", f(2), [1])
case("Transpose", f(2, 1, 3), perm=[1, 0, 2])
case("Concat", f(2, 1), f(2, 2), axis=1, batch=(0, 1))
case("Expand", f(2, 1), [2, 1, 3])
case("Tile", f(2, 1), [2, 2])
case("Trilu", f(1, 2, 3), 1, upper=0)
case("DepthToSpace", f(1, 8, 1, 1), blocksize=2, mode="CRD")
case("SpaceToDepth", f(1, 2, 2, 2), blocksize=2, mode="CRD")
case("Gather", f(2, 3), [-1, 0, 0], axis=1)
case("GatherElements", f(2, 3), [[-1, 2], [0, 1]], axis=1, batch=(0, 1), by=RUNTIME)
case("GatherND", f(2, 3), [[-1], [0]], batch_dims=1, batch=(0, 1))
case("Slice", f(2, 3), starts=[1], ends=[9], axes=[1], opset=9)
case("Slice", f(2, 3), [-1], [-9], [1], [-2])
case("Split", f(2, 3), axis=1, split=[1, 2], outputs=2, opset=11)
case("Split", f(2, 3), axis=1, num_outputs=2, outputs=2)
case("Pad", f(1, 3), pads=[0, 1, 0, 2], value=2.0, opset=10)
case("Pad", f(1, 3), pads=[0, 1, 0, 2], mode="reflect", opset=10)
case("Pad", f(1, 3), [0, 1, 0, 2], 2.0)
case("Pad", f(1, 3), [0, 1, 0, 2], mode="wrap")
case("CenterCropPad", f(1, 3, 1), [2, 3], axes=[1, 2])
case("ReverseSequence", f(2, 3), [2, 3], batch_axis=0, time_axis=1, batch=(0, 1))
case("Compress", f(2, 3), [True, False, True], axis=1)
case("NonZero", f(2, 2))
case("Unique", [[2, 1], [0, 5], [2, 1]], axis=0, sorted=0, outputs=4, by=RUNTIME, batch=())
case("Unique", np.int32([2, 0, 2]), outputs=4)
ranking = partial(case, "TopK", f(1, 3, 2), axis=1, outputs=2, by=RUNTIME, nonfinite=0)
# Of three that tie, the second changes its rank whichever way it moves.
ranking = partial(ranking, differentiable=lambda x, *_: np.ptp(x) > 0)
ranking(k=2, opset=9)
ranking([2], largest=0)
one_hot = partial(case, "OneHot", [[0, -1, 5, 1]], 3, f(2), axis=1)
one_hot(opset=9, by=lambda i, _, values: values[1 * (i[:, None] == np.arange(3)[:, None])])
one_hot(by=RUNTIME)
PLACES = [[1, 1], [0, -1]]
case("Scatter", f(2, 3), [[1], [0]], f(2, 1), axis=1, opset=9, batch=(0, 1, 2), by=RUNTIME)
for reduction in ("add", "mul", "mean"):
    case(
        "ScatterElements",
        f(2, 2),
        PLACES,
        f(2, 2),
        axis=1,
        reduction=reduction,
        batch=(0, 1, 2),
        large=1e10,
    )
for reduction in ("max", "min"):
    case("ScatterND", f(3), [[1], [0], [1]], f(3), reduction=reduction, batch=(1, 2))
case("TensorScatter", f(1, 3, 1, 1), f(1, 2, 1, 1), [2], axis=1, mode="circular", batch=(0, 1, 2))
case(
    *("NonMaxSuppression", [[[1.0, 1.0, 2.0, 2.0], [2.0, 2.0, 2.0, 2.0]]], f(1, 1, 2), [5], [0.1]),
    center_point_box=1,
    by=RUNTIME,
    batch=(0, 1),
    nonfinite=0,
)

# Creation
SEVEN = numpy_helper.from_array(np.int32([7]))
for name, value in {
    "value": SEVEN,
    "value_int": 7,
    "value_ints": [7],
    "value_float": 0.5,
    "value_floats": [0.5],
}.items():
    case("Constant", **{name: value})
case("ConstantOfShape", [2, 0], value=SEVEN)
case("Shape", f(2, 1, 3), start=1, end=-1)
case("Size", f(2, 1))
case("Range", 0.5, 2.0, 0.5, batch=())
case("EyeLike", f(2, 3), k=1, dtype=TensorProto.INT32)
case("OptionalHasElement", f(2))
# With no spread, a random operator has one right result.
DOUBLE = {"dtype": TensorProto.DOUBLE}
for op, flat in (
    ("RandomNormal", {"mean": 2.0, "scale": 0.0}),
    ("RandomUniform", {"low": 2.0, "high": 2.0}),
):
    case(op, shape=[3], by=lambda: np.full(3, 2.0), **flat, **DOUBLE)
    case(f"{op}Like", f(3), by=lambda x: np.full(x.shape, 2.0), **flat, **DOUBLE)
case("Bernoulli", [0.0, 1.0], dtype=TensorProto.INT32, by=lambda p: p.astype(np.int32))

# Signals
fourier = partial(case, nonfinite=0)
fourier("DFT", f(1, 1, 4, 1), axis=2, onesided=1, opset=17)
fourier("DFT", f(1, 3, 2), inverse=1, opset=17)
fourier("DFT", f(1, 4, 1), 3, onesided=1)
fourier("DFT", f(1, 3, 2), inverse=1)
fourier("STFT", f(1, 5, 1), 2, f(3), onesided=0)
for op in ("BlackmanWindow", "HannWindow", "HammingWindow"):
    case(op, 5, periodic=0, output_datatype=TensorProto.DOUBLE, batch=())
case("HammingWindow", 5, alpha=0.75, beta=0.25, batch=())
case("HammingWindow", 5, opset=17, batch=())
case("MelWeightMatrix", 3, 16, 8000, 0.0, 4000.0, output_datatype=TensorProto.DOUBLE, batch=())

# Quantization
ZERO, MICROSOFT = np.uint8(3), {"domain": "com.microsoft", "opset": 17}


def quantized(x, scale, zero=ZERO):
    return np.clip(np.rint(x / scale) + zero, 0, 255).astype(np.uint8)


rounding = partial(case, kinks=(0.25, 0.75), nonfinite=0)
for settings in ({}, MICROSOFT):
    rounding("QuantizeLinear", f(2, 1, 2), [0.5, 0.25], octets(2), axis=2, by=quantized, **settings)
    case("DequantizeLinear", octets(2, 1, 2), f(2), octets(2), axis=2, by=RUNTIME, **settings)
rounding(
    "QuantizeLinear", f(1, 4), [[0.5, 0.25]], block_size=2, output_dtype=TensorProto.INT8, large=100
)
case(
    "QuantizeLinear",
    [2.5001],
    1.0,
    ZERO,
    precision=TensorProto.FLOAT16,
    by=lambda x, *_: quantized(x.astype(np.float16), 1),
)
case(
    "DequantizeLinear", octets(1, 4), [[0.5, 0.25]], block_size=2, output_dtype=TensorProto.FLOAT16
)
rounding("DynamicQuantizeLinear", f(2, 2), outputs=3, by=RUNTIME)
case("MatMulInteger", octets(2, 3), octets(3, 2), ZERO, ZERO)
case("QLinearMatMul", octets(2, 3), 0.5, ZERO, octets(3, 2), 0.25, ZERO, 64.0, ZERO, by=RUNTIME)
for settings in ({"group": 2, **GEOMETRY}, {"group": 2, "auto_pad": "SAME_LOWER"}):
    x, w = octets(1, 2, 5), octets(2, 1, 2)
    case("ConvInteger", x, w, ZERO, ZERO, by=RUNTIME, **settings)
    case("QLinearConv", x, 0.5, ZERO, w, 0.25, ZERO, 64.0, ZERO, by=RUNTIME, **settings)
case("Pack", octets(5, 2) % 8, axis=0, bits=3, output_type=TensorProto.UINT32)
case("Pack", octets(2, 5) % 3, radix=3, group_size=5)
case("Unpack", octets(2, 2), 5, axis=0, bits=3, batch={0: 1})
case("Unpack", octets(2, 1) % 243, 5, radix=3, group_size=5)

# ONNX Runtime's own
each("Gelu", gelu, **MICROSOFT)
each("BiasGelu", lambda x, bias: gelu(x + bias), 2, **MICROSOFT)
each("FastGelu", lambda x, bias: tanh_gelu(x + bias), 2, **MICROSOFT)
each("QuickGelu", lambda x: x * sigmoid(2 * x), alpha=2.0, **MICROSOFT)
normalization(
    *("SkipLayerNormalization", f(1, 2, 3), f(1, 2, 3), f(3), f(3), f(3)),
    by=lambda x, skip, scale, offset, bias: standardized(x + skip + bias, 2, 0.25) * scale + offset,
    batch=(0, 1),
    **MICROSOFT,
)
normalization(
    *("SkipSimplifiedLayerNormalization", f(1, 1, 3), f(1, 1, 3), f(3), f(3)),
    by=lambda x, skip, scale, bias: rms_norm(x + skip + bias, scale),
    batch=(0, 1),
    **MICROSOFT,
)
normalization(
    *("EmbedLayerNormalization", np.int32([[2, 0]]), None, f(3, 3), f(2, 3), None, f(3), f(3)),
    by=lambda ids, _, words, places, __, w, b: standardized(words[ids] + places, 2, 0.25) * w + b,
    **MICROSOFT,
)
product = partial(case, large=100, nonfinite=0, **MICROSOFT)
for op in ("FusedMatMul", "TransposeMatMul"):
    product(op, f(2, 3), f(2, 3), alpha=0.5, transB=1, by=lambda a, b: a @ b.T / 2)
product("GemmFastGelu", f(2, 3), f(3, 2), f(2), by=lambda a, b, c: tanh_gelu(a @ b + c))
product("FusedGemm", f(2, 3), f(3, 2), activation="Tanh", by=lambda a, b: np.tanh(a @ b))
product(
    *("FusedConv", f(1, 1, 3), f(1, 1, 1), f(1), f(1, 1, 3)),
    activation="Sigmoid",
    by=lambda x, w, bias, residual: sigmoid(x * w + bias + residual),
    batch=(0, 3),
)


def one_head(query, key, value):
    return softmax(query @ key.mT / 4, -1) @ value


heads = partial(product, num_heads=1, scale=0.25)
heads("MultiHeadAttention", f(1, 2, 2), f(1, 3, 2), f(1, 3, 2), by=one_head, batch=(0, 1, 2))
heads(
    *("Attention", f(1, 2, 2), f(2, 6), f(6)),
    by=lambda x, w, bias: one_head(*np.split(x @ w + bias, 3, axis=2)),
    large=5,
)
product(
    *("GroupQueryAttention", f(1, 2, 16), f(1, 2, 8), f(1, 2, 8), None, None),
    *(np.int32([1]), np.int32(2)),
    num_heads=2,
    kv_num_heads=1,
    outputs=3,
    by=RUNTIME,
    batch=(0, 1, 2, 5),
    large=5,
)
product("RotaryEmbedding", f(1, 2, 4), [1], f(4, 2), f(4, 2), by=RUNTIME)
case(
    "MatMulIntegerToFloat",
    octets(2, 3),
    octets(3, 2),
    f(1),
    f(2),
    ZERO,
    by=RUNTIME,
    large=1e15,
    **MICROSOFT,
)
case("DynamicQuantizeMatMul", f(2, 3).tolist(), octets(3, 2), f(2), by=RUNTIME, **MICROSOFT)


def levels(*shape):
    """With a scale and a zero point that leave no tie."""
    return octets(*shape), 0.0371, np.uint8(120)


on_levels = partial(case, by=RUNTIME, **MICROSOFT)
RESULT, IMAGE = (0.0613, np.uint8(99)), levels(1, 3, 4, 5)
for op in ("QLinearAdd", "QLinearMul"):
    on_levels(op, *levels(2, 3), *levels(3), *RESULT, batch=())
on_levels("QLinearWhere", np.array([True, False]), *levels(2, 2), *levels(2), *RESULT, batch=())
on_levels("QLinearConcat", *RESULT, *levels(2, 3), *levels(2, 1), axis=1, batch=())
on_levels("QLinearSigmoid", *levels(2, 4), 1 / 256, np.uint8(0))
on_levels("QLinearLeakyRelu", *levels(2, 4), *RESULT, alpha=0.25)
on_levels("QLinearSoftmax", *levels(2, 4), 1 / 256, np.uint8(0), axis=0, opset_=13, batch=())
case(
    *("QLinearReduceMean", *levels(2, 4), *RESULT),
    axes=[1],
    keepdims=0,
    by=lambda x, scale, zero, *result: quantized((x.mean(1) - zero) * scale, *result),
    batch=(),
    **MICROSOFT,
)
on_levels("QLinearGlobalAveragePool", *IMAGE, *RESULT, channels_last=1, batch=())
WINDOW = {"kernel_shape": [2, 3], "strides": [1, 2], "batch": ()}
on_levels(
    *("QLinearAveragePool", *IMAGE, *RESULT),
    pads=[1, 0, 0, 1],
    count_include_pad=1,
    channels_last=1,
    **WINDOW,
)
on_levels("QLinearAveragePool", *IMAGE, *RESULT, ceil_mode=1, auto_pad="SAME_UPPER", **WINDOW)
on_levels("NhwcMaxPool", IMAGE[0], pads=[1, 0, 0, 1], **WINDOW)
on_levels("QLinearConv", *IMAGE, *levels(2, 5, 2, 2), 0.9, ZERO, channels_last=1, batch=())
on_levels(
    *("QGemm", *levels(3, 2), *levels(4, 3), np.int32([5, -900, 70, 0]), 0.31, ZERO),
    alpha=0.5,
    transA=1,
    transB=1,
    batch=(),
)
on_levels(
    *("MatMulNBits", f(2, 20).tolist(), octets(3, 2, 8), (f(3, 2) / 9).tolist(), octets(3, 1)),
    K=20,
    N=3,
    block_size=16,
    bits=4,
    accuracy_level=1,
)
on_levels(
    *("GatherBlockQuantized", octets(3, 32), np.int64([2, 0]), f(3, 2).tolist()),
    bits=8,
    block_size=16,
    gather_axis=0,
    quantize_axis=1,
    batch=(1,),
)
on_levels(
    *("QAttention", octets(1, 3, 4), octets(4, 12), f(12).tolist(), 0.01, 0.005, None, ZERO, ZERO),
    num_heads=2,
    scale=0.25,
    unidirectional=1,
    batch=(),
)
on_levels(
    *("QEmbedLayerNormalization", np.int32([[2, 0]]), np.int32([[0, 1]])),
    *(octets(3, 4), octets(2, 4), octets(2, 4), octets(4), octets(4), None),
    *(*[0.01] * 5, *[ZERO] * 5),
    epsilon=0.25,
    outputs=2,
    batch=(),
)
# ONNX Runtime rounds x, which these levels survive, and the state, which starts as zeros.
on_levels(
    *("DynamicQuantizeLSTM", [[[0.0, 2.55, 1.0]]], octets(1, 3, 8), octets(1, 2, 8), *[None] * 5),
    *([0.004], np.uint8([120]), [0.01], np.uint8([3])),
    hidden_size=2,
    outputs=3,
    batch=(),
)

# Control flow
for truth in (True, False):
    case(
        "If",
        truth,
        then_branch=parse_graph("g () => (int64 t) { t = Constant<value_int=1>() }"),
        else_branch=parse_graph("g () => (int64 e) { e = Constant<value_int=2>() }"),
        batch=(),
    )
DOUBLING = """g (int64 i, bool go, float[] s) => (bool on, float[] t) {
    on = Identity(go) t = Add(s, s)
}"""
case("Loop", 2, True, f(2), body=parse_graph(DOUBLING), by=lambda _, __, x: 4 * x, batch=(2,))
SUMMING = "g (float[] s, float[] x) => (float[] t, float[] y) { t = Add(s, x) y = Identity(t) }"
case(
    *("Scan", f(2), f(2, 3)),
    body=parse_graph(SUMMING),
    num_scan_inputs=1,
    scan_input_axes=[1],
    scan_input_directions=[1],
    scan_output_axes=[1],
    scan_output_directions=[1],
    outputs=2,
    by=lambda s, x: (s + x.sum(1), s[:, None] + x[:, ::-1].cumsum(1)[:, ::-1]),
    batch=(0, 1),
)
