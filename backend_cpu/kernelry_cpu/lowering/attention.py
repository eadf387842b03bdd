"""Attention, whether it is one node or a region that spells it out."""

import math

from kernelry.graph import Node, Region, Value
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.products.attention import Blanks, attend, in_rows, spread
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.expression import Expression, Operand
from kernelry_cpu.lowering.translation import Translation
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import Shape, View
from kernelry_cpu.simd.elements import FLOAT32

# Through these, a last digit of a score changes only the last digits of the result.
_SMOOTH = {"Add", "Sub", "Multiply", "RealDiv", "Maximum", "Minimum", "Tanh", "Select", "Reshape"}


def lower_named(lowering: Lowering, node: Node) -> View:
    program, mask, result = lowering.program, node.inputs.get("mask"), node.output
    q, k, v = (lowering.widened(node.inputs[name]) for name in ("query", "key", "value"))
    expression, scores = _scoring(node), (*q.shape[:3], k.shape[2])
    operands = [lowering[x] for x in expression.operands]
    zero_rows = node.attrs["zero_rows"]
    blanks: Blanks = "nan" if zero_rows == "nan" else "none"
    if mask and zero_rows == "masked":
        blanks = "masked"
    out = _new_result(lowering, result)
    attend(
        program,
        out,
        [q, *(_for_each_head(program, x, q.shape[1]) for x in (k, v))],
        expression.formula,
        [spread(program, view, scores) for view in operands],
        blanks,
        node.attrs["causal"],
    )
    return out if result.dtype == FLOAT32 else elementwise.stored(program, out, result.dtype)


def _scoring(node: Node) -> Expression:
    """From a product of a query and a key to its score. The mask is the last operand."""
    expression, mask = Expression(bakes=False), node.inputs.get("mask")
    scale, softcap = node.attrs["scale"], node.attrs["softcap"]

    def times(factor: float) -> None:
        if factor != 1:
            number = expression.literal(factor, FLOAT32)
            expression.apply("Multiply", FLOAT32, expression.result, number)

    if softcap:
        times(scale / softcap)
        expression.apply("Tanh", FLOAT32, expression.result)
    times(softcap or scale)
    if mask and mask.dtype.kind == "b":
        hidden = expression.literal(-math.inf, FLOAT32)
        expression.apply("Select", FLOAT32, expression.operand(mask), expression.result, hidden)
    elif mask:
        expression.apply("Add", FLOAT32, expression.result, expression.operand(mask))
    return expression


def _for_each_head(program: Program, x: View, heads: int) -> View:
    """Keys or values as [batch, groups, the heads of a group, keys, depth], without repeats."""
    x = in_rows(program, x)
    shape, strides = x.shape, x.strides
    return x.strided((*shape[:2], heads // shape[1], *shape[2:]), (*strides[:2], 0, *strides[2:]))


def lower_spelt_out(lowering: Lowering, region: Region) -> View:
    parts = region.attention
    assert parts
    translation = Translation(lowering.bakes, all(node.op in _SMOOTH for node in parts.scoring))
    scoring = [parts.first, *parts.scoring]
    translation.product_with_bias(parts.first)
    expression = translation.finished(parts.scoring, scoring[-1].output)
    # Each broadcasts to the scores as its reader sees them, since a reshape may regroup the batch.
    seen_as: dict[Operand, Shape]
    seen_as = {value: node.output.shape for node in scoring for value in node.operands()}
    operands = [
        spread(lowering.program, lowering[x], seen_as.get(x, (1, 1))) for x in expression.operands
    ]
    qkv = []
    for value, swap in parts.qkv:
        *batch, second_last, last = range(len(value.shape))
        view = lowering[value]
        qkv.append(view.transposed((*batch, last, second_last)) if swap else view)
    blanks: Blanks | View
    if isinstance(select := parts.blanks, Node):
        blanks = spread(lowering.program, lowering[select.inputs["condition"]], select.output.shape)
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
