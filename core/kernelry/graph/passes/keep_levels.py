"""Move and pick levels, and not the floats that they stand for.

Quantize(MaxPool(Dequantize(x)))     becomes    MaxPool(x), if both have the same parameters
GatherV2(Dequantize(table), rows)    becomes    Dequantize(GatherV2(table, rows))
"""

from functools import partial

from kernelry.engine.data.tensor import Tensor
from kernelry.graph.ir import Graph, Node
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.graph.spellings.levels import PICKS, computes_levels, levels_of, scalar_parameters
from kernelry.graph.spellings.views import MOVES
from kernelry.ops.arguments import with_rank
from kernelry.ops.manipulation import operand_as
from kernelry.ops.quantized.levels import BYTES, DEQUANTIZE, QUANTIZE, dequantize


def keep_levels(graph: Graph) -> Graph:
    if not any(node.op is DEQUANTIZE for node in graph.nodes) or not computes_levels():
        return graph
    matches: dict[Node, Replacement] = {}
    for node in graph.nodes:
        through = PICKS if node.output.dtype in BYTES else MOVES
        if node.op is QUANTIZE and (levels := levels_of(graph, node.inputs["x"], through)):
            own, other = scalar_parameters(node), scalar_parameters(levels.dequantize)
            is_alike = node.output.spec == (node.inputs["x"].shape, levels.source.dtype)
            if own and own == other and is_alike:
                matches[node] = levels.made
        elif node.op == "GatherV2":
            table = levels_of(graph, node.inputs["x"], ())
            if table and table.source.is_constant:
                matches[node] = partial(_gathered_first, node, table.dequantize)
    return replace_matches(graph, matches)


def _gathered_first(gather: Node, table: Node, new: Rewriter) -> Tensor:
    axis, count, operands = gather.attrs["axis"], gather.inputs["indices"].ndim, []
    for value in table.operands():
        shape = with_rank(value.shape, table.output.ndim)
        if value.size == 1 and value is not table.inputs["x"]:
            operands.append(operand_as(new[value], ()))
        elif shape[axis] == table.output.shape[axis]:
            operands.append(new.repeat(gather, x=operand_as(new[value], shape)))
        else:
            operands.append(
                operand_as(new[value], (*shape[:axis], *[1] * count, *shape[axis + 1 :]))
            )
    return dequantize(*operands)
