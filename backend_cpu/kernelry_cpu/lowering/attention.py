"""Attention, once it has been found."""

from kernelry.graph import Node, Region, Value
from kernelry_cpu.kernels.products.attention import Blanks, attend
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.expression import Operand
from kernelry_cpu.lowering.translation import Translation
from kernelry_cpu.program.views import Shape, View
from kernelry_cpu.simd.elements import FLOAT32

# Through these, a last digit of a score changes only the last digits of the result.
_SMOOTH = {"Add", "Sub", "Multiply", "RealDiv", "Maximum", "Minimum", "Tanh", "Select", "Reshape"}


def lower(lowering: Lowering, region: Region) -> View:
    parts = region.attention
    assert parts
    translation = Translation(lowering.bakes, all(node.op in _SMOOTH for node in parts.scoring))
    scoring = [parts.first, *parts.scoring]
    translation.product_with_bias(parts.first)
    expression = translation.finished(parts.scoring, scoring[-1].output)
    # Each broadcasts to the scores as its reader sees them, since a reshape may regroup the batch.
    seen_as: dict[Operand, Shape]
    seen_as = {value: node.output.shape for node in scoring for value in node.operands()}
    operands = [lowering[x].broadcast(seen_as.get(x, (1, 1))) for x in expression.operands]
    qkv = []
    for value, swap in parts.qkv:
        *batch, second_last, last = range(len(value.shape))
        view = lowering[value]
        qkv.append(view.transposed((*batch, last, second_last)) if swap else view)
    blanks: Blanks | View
    if isinstance(select := parts.blanks, Node):
        blanks = lowering[select.inputs["condition"]].broadcast(select.output.shape)
    else:
        blanks = select
    out = _new_result(lowering, region.result)
    attend(lowering.program, out, qkv, expression.formula, operands, blanks)
    return out


def _new_result(lowering: Lowering, result: Value) -> View:
    """Laid out for the transposition that joins the heads again, which then moves nothing."""
    node, rank = lowering.graph.sole_consumer(result), result.ndim
    joins = node and node.op == "Transpose" and node.attrs["perm"][-1] == rank - 1 and rank <= 5
    layout = node.attrs["perm"] if node and joins else range(rank)
    out = lowering.program.new(tuple(result.shape[axis] for axis in layout), FLOAT32)
    return out.transposed([layout.index(axis) for axis in range(rank)])
