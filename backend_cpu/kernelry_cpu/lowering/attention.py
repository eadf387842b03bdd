"""Attention, whether it is one node or a region that spells it out."""

import math

from kernelry.graph import Node, Region, Value
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.formula import COPY
from kernelry_cpu.kernels.products import few_queries
from kernelry_cpu.kernels.products.attention import Blanks, attend, in_rows, spread
from kernelry_cpu.kernels.products.reach import Reach
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.expression import Expression, Operand
from kernelry_cpu.lowering.support import has_few_queries
from kernelry_cpu.lowering.translation import Translation
from kernelry_cpu.program.lengths import Length
from kernelry_cpu.program.views import Shape, View
from kernelry_cpu.simd.elements import FLOAT32

# Through these, a last digit of a score changes only the last digits of the result.
_SMOOTH = {"Add", "Sub", "Multiply", "RealDiv", "Maximum", "Minimum", "Tanh", "Select", "Reshape"}


def lower_named(lowering: Lowering, node: Node) -> View:
    program, inputs, attrs, result = lowering.program, node.inputs, node.attrs, node.output
    is_few = has_few_queries(result.shape[2])
    read = lowering.__getitem__ if is_few else lowering.widened
    q, k, v = (in_rows(program, read(inputs[name])) for name in ("query", "key", "value"))
    expression, scores = _scoring(node), (*q.shape[:3], k.shape[2])
    operands = [spread(program, lowering[x], scores) for x in expression.operands]
    may_see_none = (
        "mask" in inputs or "lengths" in inputs or (attrs["causal"] and scores[2] > scores[3])
    )
    blanks: Blanks = "nan" if attrs["zero_rows"] == "nan" else "none"
    if may_see_none and attrs["zero_rows"] == "masked":
        blanks = "masked"
    out = _new_result(lowering, result)
    if not is_few:
        k, v = (_for_each_head(x, q.shape[1]) for x in (k, v))
    (few_queries.attend if is_few else attend)(
        program,
        out,
        [q, k, v],
        expression.formula,
        operands,
        blanks,
        attrs["causal"],
        _reach(lowering, node),
        "mask" in inputs,
    )
    return out if result.dtype == FLOAT32 else elementwise.stored(program, out, result.dtype)


def _reach(lowering: Lowering, node: Node) -> Reach[View, Length]:
    program, lengths, sinks = lowering.program, node.inputs.get("lengths"), node.inputs.get("sinks")

    def as_words() -> View:
        words = program.new(node.output.shape[:1], program.target.word)
        elementwise.compute(
            program, words, COPY.then("Cast", words.dtype), [lowering[node.inputs["lengths"]]]
        )
        return words

    return Reach(
        lengths and lowering.shared((lengths, "words"), as_words),
        node.attrs["window"] or None,
        sinks and elementwise.dense(program, lowering.widened(sinks)),
    )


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


def _for_each_head(x: View, heads: Length) -> View:
    """Keys or values as [batch, groups, the heads of a group, keys, depth], without repeats."""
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
