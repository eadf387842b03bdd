"""Move a shift into the bias after it: `(x + c) @ w` is `x @ w + c @ w`.

It is part of `fold_scale_axis_forward`, and finds its way in the same manner.
"""

from functools import partial

import numpy as np

from kernelry.engine.dtypes import Array
from kernelry.engine.tensor import Tensor
from kernelry.graph.analysis.axes import POOLS, VIEWS, axis_map
from kernelry.graph.analysis.operands import as_shift, varying_axes
from kernelry.graph.analysis.products import PRODUCTS, Product, activation_of
from kernelry.graph.analysis.scaling import MAX_CANCELLATION, absorbing_product
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.ops import reduction
from kernelry.ops.manipulation import reshape
from kernelry.ops.windows import NO_PADDING

# A scale is not among these: `(x - c) * s` is how data far from zero is centred.
_COMMUTING = (*VIEWS, *POOLS, "Mean", "Max", "Min")
# The axes along which a shift that can be absorbed at a value may vary.
_Room = frozenset[int]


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
            shift = lacking[node.output] = axis_map(node, x).carry(lacking[x])
        if node in shifts and (room := rooms.get(node.output)) is not None:
            x, own = shifts[node]
            total = own if shift is None else own + shift
            if varying_axes(total.shape) <= room and np.abs(total).max() <= MAX_CANCELLATION:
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
            if value is x and so_far is not None and room is not None:
                rooms[value] = so_far & room
    return rooms


def _room_before(node: Node, after: _Room | None) -> tuple[Value, _Room] | tuple[None, None]:
    if product := absorbing_product(node):
        # Padding stands for zeros after the shift, so the border would need a bias of its own.
        padded = node.attrs.get("padding", NO_PADDING) != NO_PADDING
        by_column = product.weights == "filter" or (product.data, product.w.shape[0]) == ("a", 1)
        bias = node.inputs.get("bias")
        if by_column and not padded and (bias is None or bias.is_constant):
            return product.x, frozenset([product.input_axis])
    elif after is None:
        pass
    elif node.op in _COMMUTING and 0 not in (x := node.inputs["x"]).shape:
        return x, axis_map(node, x).reversed().covered(after)
    elif found := as_shift(node):
        return found[0], after
    return None, None


def _with_bias(product: Product, shift: Array, new: Rewriter) -> Tensor:
    node = product.node
    terms = new[product.w] * new.constant(product.along_inputs(shift), product.w.dtype)
    bias = reshape(reduction.sum(terms, axis=product.summed_axes), -1)
    if "bias" in node.inputs:
        return new.repeat(node, bias=new[node.inputs["bias"]] + bias)
    return new.repeat(node, bias=bias) if "activation" in node.attrs else new.repeat(node) + bias
