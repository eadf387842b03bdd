"""Move a shift into the bias after it: `(x + c) @ w` is `x @ w + c @ w`.

It is part of `fold_scale_axis_forward`, and finds its way in the same manner.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from kernelry.engine.dtypes import Array
from kernelry.engine.tensor import Tensor
from kernelry.graph.analysis.axes import POOLS, VIEWS, axis_map
from kernelry.graph.analysis.operands import as_scale, as_shift, varying_axes
from kernelry.graph.analysis.products import PRODUCTS, Product, activation_of
from kernelry.graph.analysis.scaling import REACH, absorbing_product
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.ops import reduction
from kernelry.ops.manipulation import reshape
from kernelry.ops.windows import NO_PADDING

# A larger shift probably centres data that lies far from zero, and the product of the data as it
# is would lose its digits. This much admits the mean of 8-bit pixels.
_MAX_SHIFT = 256.0
_COMMUTING = (*VIEWS, *POOLS, "Mean", "Max", "Min")


class _Room(NamedTuple):
    """The shifts that can be absorbed at a value."""

    axes: frozenset[int]
    limit: float


def fold_shifts(graph: Graph) -> Graph:
    biases = _biases(graph)
    shifts = {n: found for n in graph.nodes if n.output not in biases and (found := as_shift(n))}
    if not shifts:
        return graph
    rooms = _rooms(graph)
    lacking: dict[Value, Array] = {}
    matches: dict[Node, Replacement] = {}
    for node in graph.nodes:
        shift = None
        if x := next((value for value in node.operands() if value in lacking), None):
            if product := Product.of(node):
                matches[node] = partial(_with_bias, product, lacking[x])
                continue
            shift, scale = axis_map(node, x).carry(lacking[x]), as_scale(node)
            shift = lacking[node.output] = shift if scale is None else shift * scale[1]
        if node in shifts and (room := rooms.get(node.output)):
            x, own = shifts[node]
            total = own if shift is None else own + shift
            if varying_axes(total.shape) <= room.axes and np.abs(total).max() <= room.limit:
                lacking[node.output] = total
                matches[node] = partial(Rewriter.renamed, old=x)
    return replace_matches(graph, matches)


def _biases(graph: Graph) -> set[Value]:
    """Products, and what follows them at no cost, since `fuse` will make it their bias."""
    found = set()
    for node in graph.nodes:
        if node.op in (*VIEWS, "Add", "Sub"):
            flowing = [value for value in node.operands() if not value.is_constant]
            if len(flowing) == 1 and flowing[0] in found and graph.sole_consumer(flowing[0]):
                found.add(node.output)
        elif node.op in PRODUCTS and activation_of(node) == "linear":
            found.add(node.output)
    return found


def _rooms(graph: Graph) -> dict[Value, _Room | None]:
    rooms: dict[Value, _Room | None] = dict.fromkeys(graph.outputs)
    for node in reversed(graph.nodes):
        x, room = _room_before(node, rooms.get(node.output))
        for value in node.operands():
            so_far = rooms.get(value, room)
            rooms[value] = None
            if value is x and so_far and room:
                rooms[value] = _Room(so_far.axes & room.axes, min(so_far.limit, room.limit))
    return rooms


def _room_before(node: Node, after: _Room | None) -> tuple[Value, _Room] | tuple[None, None]:
    if product := absorbing_product(node):
        # Padding stands for zeros after the shift, so the border would need a bias of its own.
        padded = node.attrs.get("padding", NO_PADDING) != NO_PADDING
        by_column = product.weights == "filter" or (product.data, product.w.shape[0]) == ("a", 1)
        bias = node.inputs.get("bias")
        if by_column and not padded and (bias is None or bias.is_constant):
            return product.x, _Room(frozenset([product.input_axis]), _MAX_SHIFT)
    elif after is None:
        pass
    elif node.op in _COMMUTING and 0 not in (x := node.inputs["x"]).shape:
        return x, _Room(axis_map(node, x).reversed().covered(after.axes), after.limit)
    elif found := as_shift(node):
        return found[0], after
    elif (found := as_scale(node)) and varying_axes(found[1].shape) <= after.axes:
        largest = float(np.abs(found[1]).max())
        if largest <= REACH:
            return found[0], _Room(after.axes, after.limit / max(largest, 1 / REACH))
    return None, None


def _with_bias(product: Product, shift: Array, new: Rewriter) -> Tensor:
    node = product.node
    terms = new[product.w] * new.constant(product.along_inputs(shift), product.w.dtype)
    bias = reshape(reduction.sum(terms, axis=product.summed_axes), -1)
    if "bias" in node.inputs:
        return new.repeat(node, bias=new[node.inputs["bias"]] + bias)
    return new.repeat(node, bias=bias) if "activation" in node.attrs else new.repeat(node) + bias
