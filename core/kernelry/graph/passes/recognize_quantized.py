"""Replace a float product of dequantized operands by a product of their levels.

    Quantize(Relu(Conv2D(Dequantize(x), Dequantize(w)) + bias))    becomes    QuantizedConv2D

With no Quantize after it, the kernel gives its int32 sums, and those are scaled.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from kernelry.engine.data.dims import fixed_range
from kernelry.engine.data.dtypes import Array, float32, int32
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.routing import may_reach_override
from kernelry.engine.registry.backends import current_device
from kernelry.graph.analysis.axes import VIEWS, axis_map
from kernelry.graph.analysis.operands import either_order, small_constant
from kernelry.graph.analysis.products import PRODUCTS, activation_of
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.passes.fuse import is_per_channel
from kernelry.graph.passes.recognize_activations import as_clamp
from kernelry.graph.rewriting import Rewriter, replace_matches
from kernelry.graph.spellings.levels import (
    Levels,
    computes_levels,
    levels_of,
    may_overflow,
    plain_scales,
    scalar_parameters,
)
from kernelry.ops.epilogue import FUSED_KERNELS
from kernelry.ops.promotion import cast
from kernelry.ops.quantized.levels import BYTES, DEQUANTIZE, QUANTIZE
from kernelry.ops.quantized.products import QUANTIZED_PRODUCTS, QuantizedProduct

_KERNELS = {op.plain: op for op in QUANTIZED_PRODUCTS}
_MOST_BIAS = 1 << 30


def recognize_quantized(graph: Graph) -> Graph:
    if not any(node.op is DEQUANTIZE for node in graph.nodes) or not computes_levels():
        return graph
    found = (_match(graph, node) for node in graph.nodes if node.op in PRODUCTS)
    return replace_matches(graph, {each.last: each.made for each in found if each})


@dataclass
class _Match:
    op: QuantizedProduct
    product: Node
    data: Levels
    weights: Levels
    # What one unit of the sums is worth, in each channel.
    scales: Array
    # The kernel's inputs that are computed here, and its bounds.
    given: dict[str, Array]
    last: Node
    bounds: dict[str, int] = field(default_factory=dict)
    views: list[Node] = field(default_factory=list)

    def made(self, new: Rewriter) -> Tensor:
        inputs = {name: new.constant(x, x.dtype) for name, x in self.given.items()}
        inputs |= {self.op.data: self.data.made(new), self.op.weights: self.weights.made(new)}
        geometry = {name: self.product.attrs[name] for name in self.op.geometry}
        y = self.op(inputs, geometry | self.bounds)
        if self.last is self.product:
            y = cast(y, float32) * new.constant(self.scales, float32)
            return y + new[bias] if (bias := self.product.inputs.get("bias")) else y
        for view in self.views:
            y = new.repeat(view, x=y)
        return y


def _match(graph: Graph, node: Node) -> _Match | None:
    op = _KERNELS[PRODUCTS[node.op]]
    data, weights = (levels_of(graph, node.inputs[name]) for name in (op.data, op.weights))
    if not (data and weights and node.output.size) or activation_of(node) != "linear":
        return None
    if any(each.source.dtype not in BYTES or not each.source.size for each in (data, weights)):
        return None
    if may_overflow(op, node) or may_reach_override(FUSED_KERNELS[op.plain], current_device()):
        return None
    own, (scale, zero) = scalar_parameters(data.dequantize), weights.parameters
    scales = _by_channel(op, node, weights, scale, plain_scales(scale))
    zeros = _by_channel(op, node, weights, zero, small_constant(zero))
    if own is None or scales is None or zeros is None:
        return None
    given = {f"{op.data}_zero": own[1], f"{op.weights}_zero": zeros}
    match = _Match(op, node, data, weights, own[0] * scales, given, last=node)
    _extend_to_quantize(graph, match)
    return match


def _by_channel(
    op: QuantizedProduct, node: Node, weights: Levels, value: Value, array: Array | None
) -> Array | None:
    """A parameter of the weights, if it is the same for all the terms of each channel."""
    shape, channels = node.inputs[op.weights].shape, node.output.shape[-1]
    if array is None or array.size == 1:
        return None if array is None else np.full(channels, array.flat[0])
    if node.attrs.get("transpose_b"):
        view = weights.spread(value, shape, (0, 2, 1))
    else:
        view = weights.spread(value, shape, tuple(range(len(shape))))
    groups = view and view.cut((math.prod(shape) // channels, channels))
    if not groups or any(digit.stride for digit in groups[0]):
        return None
    places = np.zeros(1, int)
    for length, stride in groups[1]:
        places = (places[:, None] + fixed_range(length) * stride).ravel()
    return array.ravel()[places]


def _extend_to_quantize(graph: Graph, match: _Match) -> None:
    """Through views, a bias and a clip, in that order. It stays as it is unless it gets there."""
    y, views, limits = match.product.output, [], None
    axis: int | None = y.ndim - 1
    biases = [match.product.inputs["bias"]] if "bias" in match.product.inputs else []
    while (node := graph.sole_consumer(y)) and node.op is not QUANTIZE:
        if node.op in VIEWS:
            views.append(node)
            axis = axis_map(node, y).counterpart(axis)
        elif limits is None and node.op == "Add" and node.output.shape == y.shape:
            biases.append(next(other for first, other in either_order(node) if first is y))
            if not is_per_channel(biases[-1], y, axis):
                return
        elif limits is None and (clamp := as_clamp(node)) and clamp[1] <= clamp[2]:
            limits = clamp[1:]
        else:
            return
        y = node.output
    parameters = node and scalar_parameters(node)
    if not node or not parameters or node.output.shape != y.shape or node.output.dtype not in BYTES:
        return
    (scale, zero), terms = parameters, [_in_sums(graph, x, match.scales) for x in biases]
    multiplier, total = match.scales / scale, sum(terms, np.zeros(match.scales.shape))
    whole = np.rint(total)
    # Rounding a float bias must not move the result by much of a level.
    if not ((abs(whole) < _MOST_BIAS) & (abs(whole - total) * multiplier < 0.25)).all():
        return
    match.given |= {"bias": whole.astype(int32), "multiplier": multiplier, "y_zero": zero}
    if limits:
        with np.errstate(over="ignore"):
            levels = np.rint(np.array(limits, float32) / scale) + zero
        match.bounds = dict(zip(("low", "high"), map(int, levels.clip(-128, 255)), strict=True))
    match.last, match.views = node, views


def _in_sums(graph: Graph, bias: Value, scales: Array) -> Array:
    """A constant bias in units of `scales`, or NaN. It has one axis that is longer than 1."""
    levels = levels_of(graph, bias)
    parts = [small_constant(x) for x in (levels.dequantize.operands() if levels else [bias])]
    known = [x.astype(np.float64) for x in parts if x is not None]
    if len(known) < len(parts) or (levels and any(x.op != "Reshape" for x in levels.moves)):
        return np.full(scales.shape, np.nan)
    arrays = [x.ravel() for x in np.broadcast_arrays(*known)]
    sums = (arrays[0] - arrays[2]) * (arrays[1] / scales) if levels else arrays[0] / scales
    return np.asarray(sums)
