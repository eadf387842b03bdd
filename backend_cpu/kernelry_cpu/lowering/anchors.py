"""A product or a window, with the elementwise nodes after it as its epilogue."""

from kernelry.graph import Node, Region
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.epilogue import Destination, Epilogue, OperandKind
from kernelry_cpu.kernels.formula import Formula
from kernelry_cpu.kernels.operations import LONG
from kernelry_cpu.lowering import products, quantized, windows
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.formulas import flattened
from kernelry_cpu.lowering.support import INTEGER_PRODUCTS, MATMULS, accumulator_of
from kernelry_cpu.lowering.translation import Translation
from kernelry_cpu.program.views import Shape, View
from kernelry_cpu.simd.elements import FLOAT32, INT32

# Sums are narrowed on their way out, so even a residual's lines beat a second pass.
_LONGEST_ON_SUMS = 48


def destination_of(lowering: Lowering, region: Region) -> Destination:
    anchor, shape, translation = region.main, region.result.shape, Translation(lowering.bakes)
    translation.anchor(anchor, has_empty_input(anchor))
    expression = translation.finished(region.nodes[1:], region.result)
    views = [flattened(lowering, operand, shape) for operand in expression.operands]
    epilogue = Epilogue(expression.formula, tuple(_kind(view.shape, shape) for view in views))
    out = lowering.place_for(region.result)
    if anchor.op in INTEGER_PRODUCTS:
        is_long = expression.formula.length > _LONGEST_ON_SUMS
        is_long |= any(line.op in LONG for line in expression.lines)
        epilogue = epilogue._replace(may_wait=is_long, raw=INT32)
    # Convolutions and windows can skip a gap after each pixel.
    if not (out.is_dense or (len(anchor.output.shape) == 4 and out.has_even_rows)):
        out = lowering.new(region.result)
    return Destination(out, epilogue, tuple(elementwise.dense(lowering.program, x) for x in views))


def lower(lowering: Lowering, region: Region) -> View:
    anchor, program = region.main, lowering.program
    out, epilogue, operands = destination = destination_of(lowering, region)
    dtype = accumulator_of(anchor)
    if has_empty_input(anchor):
        elementwise.compute(program, out, epilogue.formula, operands)
    elif epilogue.is_short or out.dtype == dtype or (epilogue.raw and out.dtype == FLOAT32):
        _launch(lowering, anchor, destination)
    else:
        # A long epilogue works in place, for which the result has the wrong type.
        plain = program.new(out.shape, dtype)
        _launch(lowering, anchor, Destination(plain))
        formula = epilogue.formula.fed_by(Formula(result=("operand", len(operands))))
        elementwise.compute(program, out, formula, [*operands, plain])
    return out


def _launch(lowering: Lowering, anchor: Node, destination: Destination) -> None:
    if anchor.op in quantized.LAUNCHES:
        quantized.LAUNCHES[anchor.op](lowering, anchor, destination)
    elif windows.is_window(lowering, anchor):
        windows.slide_of(lowering, anchor, destination).launch(lowering.program)
    else:
        (products.matmul if anchor.op in MATMULS else products.conv2d)(
            lowering, anchor, destination
        )


def _kind(operand: Shape, result: Shape) -> OperandKind:
    is_full = len(operand) == len(result) and operand == result
    return "scalar" if not operand else "full" if is_full else "channel"


def has_empty_input(anchor: Node) -> bool:
    """Then a result that has elements is all padding, or a sum of no terms."""
    return next(anchor.operands()).spec.size == 0
