"""Cheaper lines for a formula, where a constant operand allows them. Only rounding changes."""

from collections.abc import Callable

import numpy as np

from kernelry_cpu.kernels.formulas import Expression, Reference
from kernelry_cpu.kernels.views import Buffer, View

_ONE_PLUS = {"Erf": "OnePlusErf", "Tanh": "OnePlusTanh"}
# Within this range a reciprocal has all its digits.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**100


def apply(expression: Expression, name: str, *reads: Reference) -> Reference:
    """`expression.apply`, by a shortcut if there is one."""
    shortcut = _SHORTCUTS.get(name)
    return (shortcut and shortcut(expression, *reads)) or expression.apply(name, *reads)


def quotient(expression: Expression, a: Reference, b: Reference) -> Reference:
    """`a / b` for a place where it need not be rounded exactly."""
    divisor = _number(expression, b)
    if divisor is None or not _SMALLEST < abs(divisor) < _LARGEST:
        return expression.apply("RealDiv", a, b)
    reciprocal = Buffer(1, literal=np.full((), 1 / divisor, np.float32))
    return expression.apply("Multiply", a, expression.operand(View.whole(reciprocal, ())))


def _number(expression: Expression, reference: Reference) -> float | None:
    if reference[0] != "operand":
        return None
    buffer = expression.operands[reference[1]].buffer
    if buffer.size != 1 or buffer.value is None:
        return None
    constant = buffer.value.constant
    return None if constant is None else float(constant.item())


def _line(expression: Expression, reference: Reference) -> tuple[str, tuple[Reference, ...]]:
    return expression.lines[reference[1]] if reference[0] == "line" else ("", ())


def _one_plus(expression: Expression, y: Reference, one: Reference, sign: int) -> Reference | None:
    """What every spelling of GELU has: 1 + erf(x), or 1 + tanh(x)."""
    name, reads = _line(expression, y)
    if name not in _ONE_PLUS or _number(expression, one) != sign:
        return None
    before, terms = _line(expression, reads[0])
    x = quotient(expression, *terms) if before == "RealDiv" else reads[0]
    return expression.apply(_ONE_PLUS[name], x)


def _add(expression: Expression, a: Reference, b: Reference) -> Reference | None:
    return _one_plus(expression, a, b, 1) or _one_plus(expression, b, a, 1)


def _subtract(expression: Expression, a: Reference, b: Reference) -> Reference | None:
    return _one_plus(expression, a, b, -1)


def _power(expression: Expression, a: Reference, b: Reference) -> Reference | None:
    if _number(expression, b) != 3:
        return None
    return expression.apply("Multiply", expression.apply("Square", a), a)


_SHORTCUTS: dict[str, Callable[..., Reference | None]] = {
    "Add": _add,
    "Sub": _subtract,
    "Pow": _power,
}
