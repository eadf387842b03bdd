"""Regions that are one formula: elementwise nodes alone, or with reductions among them."""

import math

from kernelry.graph import Node, Region
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.formula import COPY
from kernelry_cpu.kernels.reductions import choice, cumulative, rows, softmax
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.expression import Operand
from kernelry_cpu.lowering.translation import Translation
from kernelry_cpu.program.lengths import same
from kernelry_cpu.program.piecewise import Piecewise
from kernelry_cpu.program.views import Shape, View

# Enough for a stencil that reaches two elements each way in three dimensions.
_MOST_CELLS = 125


def flattened(lowering: Lowering, operand: Operand, shape: Shape) -> View:
    """An operand from either side of a reshape that keeps the last axis, made to fit `shape`."""
    view = lowering[operand]
    is_full = view.size == math.prod(shape) and (len(view.shape) > 1 or view.shape != shape[-1:])
    flat = () if view.size == 1 else shape if is_full else shape[-1:]
    return elementwise.reshaped(lowering.program, view, flat)


def _in_pieces(lowering: Lowering, operands: list[Operand], shape: Shape) -> list[View | Piecewise]:
    """A pad or a join stays in pieces unless it is broadcast, or the cells would be too many."""
    found = [lowering.in_pieces(x) for x in operands]
    found = [
        y if same(y.shape, shape) else lowering[x] for x, y in zip(operands, found, strict=True)
    ]
    is_cut = any(isinstance(x, Piecewise) for x in found)
    if is_cut and math.prod(map(len, elementwise.cells_of(shape, found))) > _MOST_CELLS:
        return [lowering[x] for x in operands]
    return found


def lower_elementwise(lowering: Lowering, region: Region) -> View:
    expression = Translation(lowering.bakes).finished(region.nodes, region.result)
    shape = region.result.shape
    operands: list[View | Piecewise]
    if region.has_reshapes:
        operands = [flattened(lowering, x, shape) for x in expression.operands]
    else:
        operands = _in_pieces(lowering, expression.operands, shape)
    out = lowering.place_for(region.result)
    elementwise.compute(lowering.program, out, expression.formula, operands)
    return out


def lower_rows(lowering: Lowering, region: Region) -> View:
    expression = Translation(lowering.bakes).finished(region.nodes, region.result)
    out, shape = lowering.new(region.result), region.main.inputs["x"].shape
    leading = shape[:-1]
    in_rows = View.whole(out.buffer, (*leading, out.size // math.prod(leading)))
    operands = [lowering[x] for x in expression.operands]
    rows.compute(lowering.program, in_rows, shape, expression.formula, operands)
    return out


def lower_norm(lowering: Lowering, node: Node) -> View:
    return lower_rows(lowering, Region("rows", (node,), node))


def lower_reduced(lowering: Lowering, region: Region) -> View:
    *before, node = region.nodes
    x, program, out = node.inputs["x"], lowering.program, lowering.new(node.output)
    expression = Translation(lowering.bakes).finished(before, x)
    formula, operands = expression.formula, _in_pieces(lowering, expression.operands, x.shape)
    views = [view for view in operands if isinstance(view, View)]
    if len(views) < len(operands):
        views = [lowering.new(x)]
        elementwise.compute(program, views[0], formula, operands)
        formula = COPY
    terms = choice.Terms(x.shape, x.dtype, views, formula)
    choice.reduce(program, node.op, out, terms, node.attrs["axes"])
    return out


def lower_softmax(lowering: Lowering, node: Node) -> View:
    x, axis, program = lowering[node.inputs["x"]], node.attrs["axis"], lowering.program
    swap = list(range(len(x.shape)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    y = softmax.softmax(program, elementwise.dense(program, x.transposed(swap))).transposed(swap)
    return y if y.dtype == x.dtype else elementwise.stored(program, y, x.dtype)


def lower_cumulative(lowering: Lowering, node: Node) -> View:
    x, axis, program = lowering[node.inputs["x"]], node.attrs["axis"], lowering.program
    sizes = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    y = cumulative.accumulate(
        program, node.op, elementwise.reshaped(program, elementwise.dense(program, x), sizes)
    )
    return View.whole(y.buffer, x.shape)
