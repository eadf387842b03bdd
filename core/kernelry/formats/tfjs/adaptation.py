"""Rewriting the calls that TF.js lacks, or gets wrong, into calls that it has."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.spec import Attrs, Inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import op_named
from kernelry.formats.tfjs.spelling import SPELLINGS, padding_name
from kernelry.graph.ir import Graph, Node
from kernelry.graph.passes.inline import inline
from kernelry.graph.passes.simplify import simplify
from kernelry.graph.rewriting import Rewriter, rewrite
from kernelry.ops import activations, elementwise, rounding, windows
from kernelry.ops.arrangement import moveaxis
from kernelry.ops.convolution import depthwise_conv2d
from kernelry.ops.creation import zeros
from kernelry.ops.elementwise import log, maximum, minimum, where
from kernelry.ops.epilogue import FUSED_KERNELS
from kernelry.ops.manipulation import broadcast_to, concat, pad, permute_dims, reshape

# Decompositions may lead in a circle. What is left after so many rounds is refused.
_MAX_ROUNDS = 8
_DEPTHWISE = {"Conv2D": "DepthwiseConv2dNative", "FusedConv2D": "FusedDepthwiseConv2D"}


def adapted(graph: Graph) -> Graph:
    # Layers share their masks, and neighbours undo each other's reshapes.
    if any(map(_is_missing_layer, graph.nodes)):
        graph = simplify(inline(graph, _is_missing_layer))
    for _ in range(_MAX_ROUNDS):
        before, graph = graph, rewrite(graph, _replacement)
        if graph.nodes == before.nodes:
            break
    return graph


def _is_missing_layer(node: Node) -> bool:
    is_known = node.op in SPELLINGS or node.op in _RULES
    return node.traits.layer and node.traits.built_in and not is_known


def _replacement(node: Node, new: Rewriter) -> Any:
    if not any(value.spec.size for value in node.outputs):
        return tuple(new.constant(np.zeros(value.shape), value.dtype) for value in node.outputs)
    if any(value.dtype.kind == "c" for value in (*node.operands(), *node.outputs)):
        return None
    inputs = new.inputs_of(node)
    if len(inputs) == 1 and "x" in inputs and not inputs["x"].size:
        # TF.js gives 0 for every reduction of nothing. As a constant, it is folded here.
        return new.repeat(node, x=new.constant(np.zeros(inputs["x"].shape), inputs["x"].dtype))
    if node.op in _RULES:
        return _RULES[node.op](node.op, inputs, node.attrs)
    if node.op in _FORMULAS:
        return _FORMULAS[node.op](*inputs.values())
    return None if node.op in SPELLINGS else _decomposed(node.op, inputs, node.attrs)


def _decomposed(op: str, inputs: Inputs, attrs: Attrs) -> Any:
    ways = op_named(op).decompositions
    ways = tuple(sorted(ways, key=lambda way: not SPELLINGS.keys() >= set(way.needs)))
    return ways[0].fn(inputs, attrs) if ways else None


def _product(op: str, inputs: Inputs, attrs: Attrs) -> Any:
    activation = attrs.get("activation")
    if activation == "linear" and "bias" not in inputs:
        return _decomposed(op, inputs, attrs)
    if op == "_FusedMatMul":
        return _fused_matmul(op, inputs, attrs)
    if op == "FusedDepthwiseConv2D" and activation == "leakyrelu":
        y = dispatch(op, inputs, {**attrs, "activation": "linear"})
        return activations.leaky_relu(y, attrs["leakyrelu_alpha"])
    if attrs.get("groups", 1) > 1:
        return _by_groups(op, inputs, attrs)
    if "strides" in attrs and max(attrs["strides"]) > 1 and max(attrs["dilations"]) > 1:
        rows, columns = attrs["strides"]
        return dispatch(op, inputs, {**attrs, "strides": (1, 1)})[:, ::rows, ::columns]
    return None


def _fused_matmul(op: str, inputs: Inputs, attrs: Attrs) -> Any:
    """TF.js's WebAssembly kernel is right only for one matrix times another, with no transposes."""
    a, b = inputs["a"], inputs["b"]
    if len(b) != 1:
        return _decomposed(op, inputs, attrs)
    if len(a) != 1 or attrs["transpose_a"] or attrs["transpose_b"]:
        a, b = a.mT if attrs["transpose_a"] else a, b.mT if attrs["transpose_b"] else b
        rows = reshape(a, (1, len(a) * a.shape[1], a.shape[2])) if len(a) != 1 else a
        plain = {**attrs, "transpose_a": False, "transpose_b": False}
        y: Any = dispatch(op, {**inputs, "a": rows, "b": b}, plain)
        return reshape(y, (*a.shape[:2], b.shape[2])) if len(a) != 1 else y
    if "prelu_weights" in inputs and "bias" not in inputs:  # the first extra input must be a bias
        slopes = inputs["prelu_weights"]
        bias = zeros(slopes.shape, dtype=slopes.dtype)
        return dispatch(op, {"a": a, "b": b, "bias": bias, "prelu_weights": slopes}, attrs)
    return None


def _by_groups(op: str, inputs: Inputs, attrs: Attrs) -> Any:
    groups, filter = attrs["groups"], inputs["filter"]
    if filter.shape[2] == 1:
        own = {name: value for name, value in attrs.items() if name != "groups"}
        filter = reshape(filter, (*filter.shape[:2], groups, -1))
        return dispatch(_DEPTHWISE[op], {**inputs, "filter": filter}, own)

    def share(x: Tensor, group: int) -> Tensor:
        width = x.shape[-1] // groups
        return x[..., group * width : (group + 1) * width]

    parts = [{name: share(x, group) for name, x in inputs.items()} for group in range(groups)]
    return concat([dispatch(op, part, {**attrs, "groups": 1}) for part in parts], axis=3)


def _pool(op: str, inputs: Inputs, attrs: Attrs) -> Any:
    """TF.js pools with no dilation, and with no padding but "same"."""
    x, window = inputs["x"], attrs["window"]
    dense = attrs["dilations"] == (1, 1)
    if dense and padding_name(x.shape, window, attrs) != "EXPLICIT":
        return None
    if op == "AvgPool":
        return _window_means(x, attrs)
    lowest = -math.inf if x.dtype.kind == "f" else max(np.iinfo(x.dtype).min, -(2**31))
    padded = pad(x, ((0, 0), *attrs["padding"], (0, 0)), constant_values=lowest)
    inner = {**attrs, "padding": windows.NO_PADDING}
    if dense:
        return dispatch(op, {"x": padded}, inner)
    size = windows.output_size(op, x.shape, window, attrs)
    return reduce(maximum, windows.window_cells(padded, window, size, inner))


def _window_means(x: Tensor, attrs: Attrs) -> Tensor:
    """A sum over a count, so that a mean which is a whole number comes out as one."""

    def sums(images: Any) -> Tensor:
        geometry = {name: attrs[name] for name in ("strides", "padding", "dilations")}
        filter = np.ones((*attrs["window"], images.shape[3], 1), x.dtype)
        return depthwise_conv2d(images, filter, **geometry)

    return sums(x) / sums(np.ones((1, *x.shape[1:3], 1), x.dtype))


def _on_axis(end: int, op: str, inputs: Inputs, attrs: Attrs) -> Any:
    """For a kernel that TF.js has only along the first axis, or only along the last."""
    axis, target = attrs["axis"], end % inputs["x"].ndim
    if axis == target:
        return None
    moved = {**inputs, "x": moveaxis(inputs["x"], axis, target)}
    if "updates" in inputs:
        indexed = range(inputs["indices"].ndim)
        moved["updates"] = moveaxis(inputs["updates"], [axis + i for i in indexed], list(indexed))
    return moveaxis(dispatch(op, moved, {**attrs, "axis": target}), target, axis)


def _reduction(op: str, inputs: Inputs, attrs: Attrs) -> Any:
    x = inputs["x"]
    if not attrs["axes"]:
        return x
    if x.dtype is dtypes.bool_ and op in ("Max", "Min"):
        return dispatch("Any" if op == "Max" else "All", inputs, attrs)
    return None


def _position(op: str, inputs: Inputs, attrs: Attrs) -> Any:
    x, axes = inputs["x"], attrs["axes"]
    if len(axes) == 1 and not attrs["keep_dims"]:
        return None
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = reshape(permute_dims(x, (*kept, *axes)), (*(x.shape[axis] for axis in kept), -1))
    y = dispatch(op, {"x": rows}, {"axes": (len(kept),), "keep_dims": False})
    ones = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return reshape(y, ones) if attrs["keep_dims"] else y


def _prelu(op: str, inputs: Inputs, attrs: Attrs) -> Any:
    """TF.js's WebAssembly kernel takes one slope for each entry of the last axis."""
    x, slopes = inputs.values()
    if x.ndim and slopes.shape == x.shape[-1:]:
        return None
    if (
        x.ndim >= max(slopes.ndim, 1)
        and math.prod(slopes.shape[:-1]) == 1
        and slopes.size in (1, x.shape[-1])
    ):
        return activations.prelu(x, broadcast_to(reshape(slopes, -1), x.shape[-1:]))
    return _decomposed(op, inputs, attrs)


def _clip(op: str, inputs: Inputs, attrs: Attrs) -> Any:
    crossed = attrs["min"] > attrs["max"]
    return minimum(maximum(inputs["x"], attrs["min"]), attrs["max"]) if crossed else None


_RULES: dict[str, Callable[[str, Inputs, Attrs], Any]] = {
    **dict.fromkeys([*FUSED_KERNELS, *FUSED_KERNELS.values()], _product),
    **dict.fromkeys(("MaxPool", "AvgPool"), _pool),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "Prod", "All", "Any"), _reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), _position),
    **dict.fromkeys(("Softmax", "Sort", "ArgSort"), partial(_on_axis, -1)),
    "Scatter": partial(_on_axis, 0),
    # On WebAssembly, TF.js would take 0.5 for false.
    "Cast": lambda op, inputs, attrs: inputs["x"] != 0 if attrs["dtype"].kind == "b" else None,
    "Prelu": _prelu,
    "ClipByValue": _clip,
    "PadV2": lambda op, inputs, attrs: None if inputs["x"].ndim else inputs["x"],
}


def _for_kinds(kinds: str, formula: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    return lambda x, *others: formula(x, *others) if x.dtype.kind in kinds else None


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    distance = where(a == b, 0, abs(a - b))  # not NaN for equal infinities
    return maximum(a, b) + elementwise.log1p(elementwise.exp(-distance))


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """`a / b` may round up to a whole number, as 1 / 0.1 does, and `floor` would keep that."""
    whole = rounding.round((a - a % b) / b)
    return where(rounding.isfinite(whole), whole, elementwise.floor(a / b))


def _logarithm(base: float, x: Tensor) -> Tensor:
    """Whole at the powers of the base."""
    y = log(x) / math.log(base)
    whole = rounding.round(y)
    return where(base**whole == x, whole, y)


_FORMULAS: dict[str, Callable[..., Tensor | None]] = {
    **dict.fromkeys(("Floor", "Ceil", "Round"), _for_kinds("iu", lambda x: x)),
    **dict.fromkeys(("Real", "Conj"), lambda x: x),
    "Imag": lambda x: zeros(x.shape, dtype=x.dtype),
    "Trunc": lambda x: where(x < 0, rounding.ceil(x), elementwise.floor(x)),
    "FloorDiv": _for_kinds("f", _floor_divide),
    "IsFinite": _for_kinds("biu", lambda x: broadcast_to(True, x.shape)),
    "IsInf": _for_kinds("biu", lambda x: broadcast_to(False, x.shape)),
    "SearchSorted": lambda x, queries: None if x.size else zeros(queries.shape, dtype=dtypes.int64),
    "Log2": partial(_logarithm, 2.0),
    "Log10": partial(_logarithm, 10.0),
    "LogAddExp": _log_add_exp,
    "Maximum": _for_kinds("b", operator.or_),
    "Minimum": _for_kinds("b", operator.and_),
    "BitwiseNot": _for_kinds("i", lambda x: -1 - x),
    "BitwiseXor": _for_kinds("b", operator.ne),
}
