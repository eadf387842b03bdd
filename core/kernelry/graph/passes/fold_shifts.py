"""Move a shift into the bias after it: `(x + c) @ w` is `x @ w + c @ w`.

Only where `x + c` cannot cancel: for x = 15.001 and c = -15, the two products would round away
the digits that the sum keeps. It finds its way as `fold_scale_axis_forward` does.
"""

from functools import partial

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.registry.ops import op_named
from kernelry.graph.analysis.axes import axis_map
from kernelry.graph.analysis.operands import as_shift, varying_axes
from kernelry.graph.analysis.products import Product, activation_of
from kernelry.graph.analysis.scaling import REACH, Rounding, absorbing_product
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.ops import reduction
from kernelry.ops.epilogue import ACTIVATIONS
from kernelry.ops.manipulation import reshape
from kernelry.ops.windows import NO_PADDING

# The axes along which a shift that can be absorbed at a value may vary.
_Room = frozenset[int]


def fold_shifts(graph: Graph) -> Graph:
    shifts = _growing_shifts(graph)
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
            if varying_axes(total.shape) <= room:
                lacking[node.output] = total
                matches[node] = partial(Rewriter.renamed, old=x)
    return replace_matches(graph, matches)


def _growing_shifts(graph: Graph) -> dict[Node, tuple[Value, Array]]:
    """Each `x + c` in which neither is ever negative."""
    nonnegative: set[Value] = set()
    shifts = {}
    for node in graph.nodes:
        last = op_named(ACTIVATIONS[activation_of(node)] or node.op)
        if "nonnegative" in last.traits.properties:
            nonnegative.add(node.output)
        elif nonnegative.isdisjoint(node.operands()):
            continue
        elif "shifts" in node.traits.properties:
            nonnegative.add(node.output)
        elif (found := as_shift(node)) and found[1].min() >= 0 and found[1].max() <= REACH:
            nonnegative.add(node.output)
            shifts[node] = found
    return shifts


def _rooms(graph: Graph) -> dict[Value, _Room | None]:
    rooms: dict[Value, _Room | None] = dict.fromkeys(graph.outputs)
    for node in reversed(graph.nodes):
        x, room = _room_before(graph, node, rooms.get(node.output))
        for value in node.operands():
            so_far = rooms.get(value, room)
            rooms[value] = None
            if value is x and so_far is not None and room is not None:
                rooms[value] = so_far & room
    return rooms


def _room_before(
    graph: Graph, node: Node, after: _Room | None
) -> tuple[Value, _Room] | tuple[None, None]:
    if product := absorbing_product(node):
        # Padding stands for zeros after the shift, so the border would need a bias of its own.
        padded = node.attrs.get("padding", NO_PADDING) != NO_PADDING
        by_column = product.weights == "filter" or (product.data, product.w.shape[0]) == ("a", 1)
        bias = node.inputs.get("bias")
        may_round = Rounding.of(product, graph) is not Rounding.NONE
        if by_column and may_round and not padded and (bias is None or bias.is_constant):
            return product.x, frozenset([product.input_axis])
    elif after is None:
        pass
    elif _passes_shifts(node) and 0 not in (x := next(node.operands())).shape:
        return x, axis_map(node, x).reversed().covered(after)
    elif found := as_shift(node):
        return found[0], after
    return None, None


def _passes_shifts(node: Node) -> bool:
    return "shifts" in node.traits.properties and len(node.outputs) == 1


def _with_bias(product: Product, shift: Array, new: Rewriter) -> Tensor:
    node = product.node
    terms = new[product.w] * new.constant(product.along_inputs(shift), product.w.dtype)
    bias = reshape(reduction.sum(terms, axis=product.summed_axes), -1)
    if "bias" in node.inputs:
        return new.repeat(node, bias=new[node.inputs["bias"]] + bias)
    return new.repeat(node, bias=bias) if "activation" in node.attrs else new.repeat(node) + bias
