"""Cheaper lines for a formula, where a constant operand allows them. Only rounding changes."""

from collections.abc import Callable

from kernelry.graph import Graph
from kernelry_cpu.kernels.formula import Reference
from kernelry_cpu.lowering.expression import Expression
from kernelry_cpu.simd.elements import FLOAT32, FLOAT64, DType

_ONE_PLUS = {"Erf": "OnePlusErf", "Tanh": "OnePlusTanh"}
# Within this range a reciprocal has all its digits.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**100
# With integers, these are much cheaper if the right operand is baked into the code.
_TAKE_IMMEDIATES = ("FloorDiv", "Mod", "LeftShift", "RightShift", "Pow")
# Each number that is baked in may cost a kernel, and an unrolled loop can bring hundreds.
_MOST_IMMEDIATES = 32


def may_bake(graph: Graph) -> bool:
    operands = {
        node.inputs["b"]
        for node in graph.nodes
        if node.op in _TAKE_IMMEDIATES and node.output.dtype.kind in "iu"
    }
    constants = (x.constant for x in operands if x.spec.size == 1)
    return len({x.item() for x in constants if x is not None}) <= _MOST_IMMEDIATES


def apply(expression: Expression, op: str, dtype: DType, *reads: Reference) -> Reference:
    """`expression.apply`, by a peephole if there is one."""
    bakes = expression.bakes and dtype.kind in "iu" and op in _TAKE_IMMEDIATES
    if bakes and (number := expression.number(reads[1])) is not None:
        reads = reads[0], ("immediate", int(number))
    peephole = _PEEPHOLES.get(op) if dtype in (FLOAT32, FLOAT64) else None
    return (peephole and peephole(expression, dtype, *reads)) or expression.apply(op, dtype, *reads)


def quotient(expression: Expression, dtype: DType, a: Reference, b: Reference) -> Reference:
    """`a / b` for a place where it need not be rounded exactly."""
    divisor = expression.number(b)
    if divisor is None or not _SMALLEST < abs(divisor) < _LARGEST:
        return expression.apply("RealDiv", dtype, a, b)
    return expression.apply("Multiply", dtype, a, expression.literal(1 / divisor, dtype))


def _one_plus(
    expression: Expression, dtype: DType, y: Reference, one: Reference, sign: int
) -> Reference | None:
    """What every spelling of GELU has: 1 + erf(x), or 1 + tanh(x)."""
    line = expression.line(y)
    if dtype != FLOAT32 or not line or line.op not in _ONE_PLUS or expression.number(one) != sign:
        return None
    (x,), before = line.reads, expression.line(line.reads[0])
    if before and before.op == "RealDiv":
        x = quotient(expression, dtype, *before.reads)
    return expression.apply(_ONE_PLUS[line.op], dtype, x)


def _add(expression: Expression, dtype: DType, a: Reference, b: Reference) -> Reference | None:
    return _one_plus(expression, dtype, a, b, 1) or _one_plus(expression, dtype, b, a, 1)


def _subtract(expression: Expression, dtype: DType, a: Reference, b: Reference) -> Reference | None:
    return _one_plus(expression, dtype, a, b, -1)


def _power(expression: Expression, dtype: DType, a: Reference, b: Reference) -> Reference | None:
    def line(op: str, *reads: Reference) -> Reference:
        return expression.apply(op, dtype, *reads)

    powers: dict[float | None, Callable[[], Reference]] = {
        -1: lambda: line("RealDiv", expression.literal(1, dtype), a),
        -0.5: lambda: line("RealDiv", expression.literal(1, dtype), line("HalfPower", a)),
        0.5: lambda: line("HalfPower", a),
        1.5: lambda: line("Multiply", line("HalfPower", a), line("Abs", a)),
        3: lambda: line("Multiply", line("Square", a), a),
        4: lambda: line("Square", line("Square", a)),
    }
    cheaper = powers.get(expression.number(b))
    return cheaper() if cheaper else None


_PEEPHOLES: dict[str, Callable[..., Reference | None]] = {
    "Add": _add,
    "Sub": _subtract,
    "Pow": _power,
}
