"""The constants of a spelling, which are known only as well as their dtype holds them."""

import math
from typing import NamedTuple

import numpy as np

from kernelry.engine.data.dtypes import float16
from kernelry.graph.analysis.operands import either_order, uniform_value
from kernelry.graph.constants import Folded
from kernelry.graph.ir import Node, Value

# A factor or a term beyond this may be there to overflow or to round, as in `y + 2**23`.
_REACH = 2.0**16


class Number(NamedTuple):
    value: float
    # A bound on its relative error.
    error: float = 0.0

    def times(self, other: "Number") -> "Number":
        return Number(self.value * other.value, self.error + other.error)

    def inverse(self) -> "Number":
        return Number(1 / self.value, self.error)

    def stands_for(self, exact: float) -> bool:
        return math.isclose(self.value, exact, rel_tol=self.error + 1e-15)


ONE = Number(1.0)


def number_in(value: Value) -> Number | None:
    """The ordinary number, other than 0, that fills `value`."""
    if not value.is_constant or value.dtype.kind != "f":
        return None
    number = uniform_value(value)
    if number is None or not 1 / _REACH <= abs(number) <= _REACH:
        return None
    if math.frexp(number)[0] in (0.5, -0.5):
        return Number(number)
    source = value._storage
    while isinstance(source, Folded) and source.op in ("Cast", "Reshape"):
        source = source.inputs["x"]
    if source is not None and source.spec.dtype == float16:
        return Number(number, 2.0**-11)
    # Constants are often typed with a digit less than would fit, as in 0.797885.
    return Number(number, 6 * float(np.finfo(value.dtype).eps))


def as_multiple(node: Node | None) -> tuple[Value, Number] | None:
    """`(x, c)` if `node` is `x * c` for a positive number that does not stretch `x`."""
    if node is None or node.op not in ("Multiply", "RealDiv"):
        return None
    for x, other in either_order(node):
        if (c := number_in(other)) and c.value > 0 and x.shape == node.output.shape:
            return x, c if node.op == "Multiply" else c.inverse()
        if node.op == "RealDiv":
            break
    return None
