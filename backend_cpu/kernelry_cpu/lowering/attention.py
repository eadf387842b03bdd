"""Attention, once it has been found."""

from kernelry.graph import Node
from kernelry_cpu.kernels.products.attention import Blanks, attend
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.expression import Operand
from kernelry_cpu.lowering.regions.attention import Attention
from kernelry_cpu.lowering.translation import Translation
from kernelry_cpu.program.views import Shape, View


def lower(lowering: Lowering, group: Attention) -> View:
    translation = Translation(lowering.bakes, group.is_smooth)
    scoring = [group.first, *group.scoring]
    translation.product_with_bias(group.first)
    expression = translation.finished(group.scoring, scoring[-1].output)
    # Each broadcasts to the scores as its reader sees them, since a reshape may regroup the batch.
    seen_as: dict[Operand, Shape]
    seen_as = {value: node.output.shape for node in scoring for value in node.operands()}
    operands = [lowering[x].broadcast(seen_as.get(x, (1, 1))) for x in expression.operands]
    qkv = []
    for value, swap in group.qkv:
        *batch, second_last, last = range(len(value.shape))
        view = lowering[value]
        qkv.append(view.transposed((*batch, last, second_last)) if swap else view)
    shape, layout = group.result.shape, group.layout
    out = lowering.program.new(tuple(shape[axis] for axis in layout), group.result.dtype)
    out = out.transposed([layout.index(axis) for axis in range(len(shape))])
    attend(lowering.program, out, qkv, expression.formula, operands, _blanks(lowering, group))
    return out


def _blanks(lowering: Lowering, group: Attention) -> Blanks | View:
    if isinstance(select := group.blanks, Node):
        return lowering[select.inputs["condition"]].broadcast(select.output.shape)
    return select
