"""A formula under construction, with the values of the graph that it reads."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kernelry.graph import Value
from kernelry_cpu.kernels.formula import ANCHOR, Formula, Line, Reference
from kernelry_cpu.simd.elements import DType

_COMMUTATIVE = ("Add", "Multiply")


class Literal(NamedTuple):
    """A number that is not in the graph, such as an attribute."""

    number: float
    dtype: DType
    # Tells -0.0 from 0.0.
    text: str


Operand = Value | Literal


@dataclass
class Expression:
    # Whether integer constants may become immediates.
    bakes: bool
    lines: list[Line] = field(default_factory=list)
    operands: list[Operand] = field(default_factory=list)
    result: Reference = ANCHOR

    def operand(self, given: Operand) -> Reference:
        if given not in self.operands:
            self.operands.append(given)
        return "operand", self.operands.index(given)

    def literal(self, number: float, dtype: DType) -> Reference:
        return self.operand(Literal(number, dtype, repr(number)))

    def number(self, reference: Reference) -> float | None:
        """The value of an operand that is one constant."""
        x = self.operands[reference[1]] if reference[0] == "operand" else None
        if isinstance(x, Value) and x.spec.size == 1 and (constant := x.constant) is not None:
            number: float = constant.item()
            return number
        return None

    def line(self, reference: Reference) -> Line | None:
        return self.lines[reference[1]] if reference[0] == "line" else None

    def apply(self, op: str, dtype: DType, *reads: Reference) -> Reference:
        # One order, so that `a + b` and `b + a` share a compiled kernel.
        self.lines.append(Line(op, tuple(sorted(reads)) if op in _COMMUTATIVE else reads, dtype))
        self.result = "line", len(self.lines) - 1
        return self.result

    def prune(self) -> None:
        """Drop the lines and operands that the result does not depend on."""
        needed = {self.result}
        for i in reversed(range(len(self.lines))):
            if ("line", i) in needed:
                needed.update(self.lines[i].reads)
        lines = [i for i in range(len(self.lines)) if ("line", i) in needed]
        operands = [i for i in range(len(self.operands)) if ("operand", i) in needed]
        if (len(lines), len(operands)) == (len(self.lines), len(self.operands)):
            return
        moved: dict[Reference, Reference] = {("line", i): ("line", k) for k, i in enumerate(lines)}
        moved |= {("operand", i): ("operand", k) for k, i in enumerate(operands)}
        self.lines = [
            Line(op, tuple([moved.get(read, read) for read in reads]), dtype)
            for op, reads, dtype in (self.lines[i] for i in lines)
        ]
        self.operands = [self.operands[i] for i in operands]
        self.result = moved.get(self.result, self.result)

    @property
    def formula(self) -> Formula:
        return Formula(tuple(self.lines), self.result)
