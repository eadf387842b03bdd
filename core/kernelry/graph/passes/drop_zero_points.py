"""Drop a quantized product's zero points where they are 0, which spares a kernel work.

Unsigned weights that are centred on 128 become signed ones first.
"""

from functools import partial

from kernelry.engine.data.dtypes import int8, uint8
from kernelry.engine.data.tensor import Tensor
from kernelry.graph.analysis.operands import uniform_value
from kernelry.graph.ir import Graph, Node
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.ops.quantized.levels import flipped
from kernelry.ops.quantized.products import BY_NAME, QuantizedProduct


def drop_zero_points(graph: Graph) -> Graph:
    matches: dict[Node, Replacement] = {}
    for node in graph.nodes:
        if op := BY_NAME.get(node.op) if node.traits.built_in else None:
            _, w, *given = op.operands(node.inputs)
            x_zero, w_zero = (zero and uniform_value(zero) for zero in given)
            flips = w.dtype == uint8 and w_zero == 128 and w.is_constant
            if flips or 0 in (x_zero, w_zero):
                matches[node] = partial(_without, op, node, x_zero == 0, w_zero == 0, flips)
    return replace_matches(graph, matches)


def _without(
    op: QuantizedProduct, node: Node, of_data: bool, of_weights: bool, flips: bool, new: Rewriter
) -> Tensor:
    inputs = new.inputs_of(node)
    if of_data:
        del inputs[f"{op.data}_zero"]
    if of_weights or flips:
        del inputs[f"{op.weights}_zero"]
    if flips:
        inputs[op.weights] = flipped(inputs[op.weights], int8)
    return op(inputs, node.attrs)
