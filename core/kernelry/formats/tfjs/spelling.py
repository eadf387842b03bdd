"""How each kernel call is written as nodes of TF.js."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Attrs, Shape
from kernelry.engine.errors import ModelError
from kernelry.formats.tfjs.nodes import FileNode, narrowed
from kernelry.graph.ir import Node, Value
from kernelry.ops import windows
from kernelry.ops.epilogue import ACTIVATIONS

# A value of the graph, a node's name, or numbers that become a constant.
Operand: TypeAlias = Any


class Draft:
    """The nodes and the weights of a file, as they are added."""

    def __init__(self, reserved: Collection[str]) -> None:
        self.nodes: list[FileNode] = []
        self.weights: dict[str, Array] = {}
        self.names: dict[Value, str] = {}
        self._reserved, self._numbers = reserved, count()
        self._literals: dict[object, str] = {}

    def add(self, op: str, /, *inputs: Operand, **attrs: Any) -> str:
        references = tuple(map(self.reference, inputs))
        names = (f"{op.strip('_')}_{number}" for number in self._numbers)
        name = next(name for name in names if name not in self._reserved)
        self.nodes.append(FileNode(name, op, references, attrs))
        return name

    def reference(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Value):
            if operand not in self.names:
                self.names[operand] = self._constant(np.asarray(operand.constant))
            return self.names[operand]
        array = np.asarray(operand, np.int32 if np.size(operand) == 0 else None)
        key = (array.shape, array.dtype, array.tobytes())
        if key not in self._literals:
            self._literals[key] = self._constant(array)
        return self._literals[key]

    def _constant(self, array: Array) -> str:
        with np.errstate(over="ignore"):
            stored = array.astype(narrowed(array.dtype), copy=False)
        if stored.dtype.kind == "i" and not np.array_equal(stored, array):
            example = array[stored != array].flat[0]
            raise ModelError(f"it holds the integer {example}, and those of TF.js have 32 bits.")
        name = self.add("Const", dtype=stored.dtype)
        self.weights[name] = stored
        return name


# Gives the name of the call's result, or None if TF.js cannot compute it.
Spelling: TypeAlias = Callable[[Draft, Node], str | None]


def padding_name(x: Shape, window: Shape, attrs: Attrs) -> str:
    same = tuple(map(windows.same_padding, x[1:3], window, attrs["strides"], attrs["dilations"]))
    return {same: "SAME", windows.NO_PADDING: "VALID"}.get(attrs["padding"], "EXPLICIT")


def _geometry(node: Node, window: Shape) -> dict[str, Any]:
    padding = padding_name(node.inputs["x"].shape, window, node.attrs)
    attrs = {"strides": (1, *node.attrs["strides"], 1), "padding": padding, "data_format": "NHWC"}
    if padding == "EXPLICIT":
        attrs["explicit_paddings"] = (0, 0, *sum(node.attrs["padding"], ()), 0, 0)
    return attrs


def _epilogue(node: Node) -> dict[str, Any]:
    if "activation" not in node.attrs:
        return {}
    activation = ACTIVATIONS[node.attrs["activation"]]
    fused_ops = ["BiasAdd" if "bias" in node.inputs else "NoOp", *filter(None, [activation])]
    attrs = {"fused_ops": fused_ops, "num_args": len(node.inputs) - 2}
    if activation == "LeakyRelu":
        attrs["leakyrelu_alpha"] = node.attrs["leakyrelu_alpha"]
    return attrs


def _convolution(op: str, draft: Draft, node: Node) -> str:
    attrs = _geometry(node, node.inputs["filter"].shape[:2]) | _epilogue(node)
    return draft.add(op, *node.operands(), dilations=(1, *node.attrs["dilations"], 1), **attrs)


def _pool(draft: Draft, node: Node) -> str:
    window = node.attrs["window"]
    return draft.add(node.op, *node.operands(), ksize=(1, *window, 1), **_geometry(node, window))


def _matmul(draft: Draft, node: Node) -> str:
    a, b = node.attrs["transpose_a"], node.attrs["transpose_b"]
    if node.op == "BatchMatMul":
        return draft.add("BatchMatMulV2", *node.operands(), adj_x=a, adj_y=b)
    return draft.add(node.op, *node.operands(), transpose_a=a, transpose_b=b, **_epilogue(node))


def _plain(op: str, *as_inputs: str, **renamed: str) -> Spelling:
    """`as_inputs` are the attributes that TF.js takes as further inputs."""

    def spell(draft: Draft, node: Node) -> str:
        attrs = {theirs: node.attrs[ours] for theirs, ours in renamed.items()}
        return draft.add(op, *node.operands(), *(node.attrs[name] for name in as_inputs), **attrs)

    return spell


def _logical(op: str, draft: Draft, node: Node) -> str | None:
    """TF.js lists BitwiseAnd for integers, but fails to run it."""
    return draft.add(op, *node.operands()) if node.output.dtype.kind == "b" else None


def _concat(draft: Draft, node: Node) -> str:
    parts = [value for value in node.operands() if value.spec.size]
    return draft.add("ConcatV2", *parts, node.attrs["axis"], N=len(parts))


def _pad(draft: Draft, node: Node) -> str:
    x, paddings, fill = node.inputs["x"], node.attrs["paddings"], node.attrs["constant_value"]
    if fill == 0:
        return draft.add("Pad", x, paddings)
    return draft.add("PadV2", x, paddings, np.asarray(fill, x.dtype))


def _slice(draft: Draft, node: Node) -> str:
    x, (begin, size, strides) = node.inputs["x"], map(np.array, node.attrs.values())
    reach = (size - 1) * strides
    first = np.minimum(begin, begin + reach)
    if x.spec.ndim == 0:
        return draft.reference(x)
    if (abs(strides) == 1).all():
        y = draft.add("Slice", x, first, size) if node.output.shape != x.shape else x
    else:
        y = draft.add("StridedSlice", x, first, first + abs(reach) + 1, abs(strides))
    backward = np.flatnonzero(strides < 0)
    return draft.add("ReverseV2", y, backward) if backward.size else draft.reference(y)


def _indices(draft: Draft, node: Node) -> Operand:
    """TF.js does not count from the end."""
    indices, length = node.inputs["indices"], node.inputs["x"].shape[node.attrs["axis"]]
    if indices.is_constant:
        known = indices.constant.astype(np.int64)
        return np.where(known < 0, known + length, known)
    negative = draft.add("Less", indices, 0)
    return draft.add("SelectV2", negative, draft.add("AddV2", indices, length), indices)


def _gather(draft: Draft, node: Node) -> str:
    return draft.add("GatherV2", node.inputs["x"], _indices(draft, node), node.attrs["axis"])


def _scatter(draft: Draft, node: Node) -> str:
    x, indices, updates = node.operands()
    if not indices.spec.size:
        return draft.reference(x)
    points = draft.add("Reshape", _indices(draft, node), (indices.spec.size, 1))
    rows = draft.add("Reshape", updates, (indices.spec.size, *x.shape[1:]))
    if node.attrs["add"]:
        return draft.add("AddV2", x, draft.add("ScatterNd", points, rows, x.shape))
    return draft.add("TensorScatterUpdate", x, points, rows)


def _sort(draft: Draft, node: Node) -> str:
    x = node.inputs["x"]
    keys = draft.add("Cast", x, DstT=dtypes.int32) if x.dtype.kind == "b" else x
    if x.dtype.kind == "f":  # TF.js cannot rank NaN, so that takes the place of infinity
        finite = draft.add("Minimum", x, np.finfo(np.float32).max)
        keys = draft.add("SelectV2", draft.add("Equal", x, x), finite, np.inf)
    order = draft.add("TopKV2", draft.add("Neg", keys), x.shape[-1], sorted=True) + ":1"
    if node.op == "ArgSort":
        return order
    # Flat, since TF.js's WebAssembly kernel fails on a gather with batch_dims.
    starts = np.arange(0, x.spec.size, x.shape[-1]).reshape(*x.shape[:-1], 1)
    flat = draft.add("Reshape", x, (x.spec.size,))
    return draft.add("GatherV2", flat, draft.add("AddV2", order, starts), 0)


def _remainder(draft: Draft, node: Node) -> str:
    """Of floats with unlike signs, TF.js gives 0 or NaN where the divisor dwarfs the dividend."""
    a, b = node.operands()
    if a.dtype.kind != "f":
        return draft.add("FloorMod", a, b)
    size = draft.add("FloorMod", draft.add("Abs", a), draft.add("Abs", b))
    below, flipped = (draft.add("Less", x, 0.0) for x in (a, b))
    rest = draft.add("SelectV2", below, draft.add("Neg", size), size)
    unlike = draft.add("NotEqual", below, flipped)
    wraps = draft.add("LogicalAnd", unlike, draft.add("Greater", size, 0.0))
    return draft.add("SelectV2", wraps, draft.add("AddV2", rest, b), rest)


def _sign(draft: Draft, node: Node) -> str:
    """TF.js gives 0 for NaN."""
    x = node.inputs["x"]
    y = draft.add("Sign", x)
    return draft.add("SelectV2", draft.add("Equal", x, x), y, x) if x.dtype.kind == "f" else y


def _search(draft: Draft, node: Node) -> str:
    rows = (draft.add("Reshape", value, (1, value.spec.size)) for value in node.operands())
    found = draft.add("LowerBound" if node.attrs["side"] == "left" else "UpperBound", *rows)
    return draft.add("Reshape", found, node.output.shape)


def _cast(draft: Draft, node: Node) -> str:
    x, dtype = node.inputs["x"], node.output.dtype
    if narrowed(x.dtype) == narrowed(dtype):
        return draft.reference(x)
    return draft.add("Cast", x, SrcT=x.dtype, DstT=dtype)


_SAME_NAME = """
    Abs Acos Acosh Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh Elu Equal Erf Exp Expm1 Floor FloorDiv
    Greater GreaterEqual IsFinite IsInf Less LessEqual Log Log1p Maximum Minimum Neg NotEqual Pow
    Prelu RealDiv Relu Relu6 Round Sigmoid Sin Sinh Softmax Sqrt Square Sub Tan Tanh
"""
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "All", "Any")

# For calls as `adaptation` leaves them.
SPELLINGS: dict[str, Spelling] = {
    **{op: _plain(op) for op in _SAME_NAME.split()},
    **{op: _plain(op, "axes", keep_dims="keep_dims") for op in _REDUCTIONS},
    **{op: _plain(op, "axes") for op in ("ArgMax", "ArgMin")},
    **{op: _plain(op, "axis") for op in ("Cumsum", "Cumprod")},
    **{op: _plain(op, "shape") for op in ("Reshape", "BroadcastTo")},
    **dict.fromkeys(("BatchMatMul", "_FusedMatMul"), _matmul),
    **dict.fromkeys(("MaxPool", "AvgPool"), _pool),
    **dict.fromkeys(("Sort", "ArgSort"), _sort),
    "Add": _plain("AddV2"),
    **{f"Bitwise{op}": partial(_logical, f"Logical{op}") for op in ("And", "Not", "Or")},
    "Cast": _cast,
    "ClipByValue": _plain("ClipByValue", "min", "max"),
    "Concat": _concat,
    "Conv2D": partial(_convolution, "Conv2D"),
    "DepthwiseConv2dNative": partial(_convolution, "DepthwiseConv2dNative"),
    "FusedConv2D": partial(_convolution, "_FusedConv2D"),
    "FusedDepthwiseConv2D": partial(_convolution, "FusedDepthwiseConv2dNative"),
    "GatherV2": _gather,
    "LeakyRelu": _plain("LeakyRelu", alpha="alpha"),
    "Mod": _remainder,
    "Multiply": _plain("Mul"),
    "PadV2": _pad,
    "Scatter": _scatter,
    "SearchSorted": _search,
    "Select": _plain("SelectV2"),
    "Sign": _sign,
    "Slice": _slice,
    "Transpose": _plain("Transpose", "perm"),
}
_MAY_OVERFLOW = (
    "Abs Add BatchMatMul Cast Cumprod Cumsum Multiply Neg Pow Prod Scatter Square Sub Sum"
)


def spelt(draft: Draft, node: Node) -> str | None:
    if node.op not in SPELLINGS or any(
        v.dtype.kind == "c" for v in (*node.operands(), node.output)
    ):
        return None
    name, dtype = SPELLINGS[node.op](draft, node), node.output.dtype
    if name and dtype.kind in "iu" and dtype.itemsize < 4 and node.op in _MAY_OVERFLOW.split():
        # Narrow integers are held in 32 bits, where they would not wrap around.
        least, span = int(np.iinfo(dtype).min), 256**dtype.itemsize
        return draft.add("AddV2", draft.add("FloorMod", draft.add("Sub", name, least), span), least)
    return name
