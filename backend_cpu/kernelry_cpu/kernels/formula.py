"""A formula: elementwise ops computed in registers, alone or as another kernel's epilogue.

`where(x > 0, x * y, x)`, with the operands `x`, `0` and `y`, is three lines:

    Line("Greater", (("operand", 0), ("operand", 1)), bool)
    Line("Multiply", (("operand", 0), ("operand", 2)), float32)
    Line("Select", (("line", 0), ("line", 1), ("operand", 0)), float32)

It names no buffer and no size, so it can be part of a template.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from kernelry_cpu.kernels.operations import LONG, OPERATIONS, branches
from kernelry_cpu.program.views import View
from kernelry_cpu.simd import casts, storage
from kernelry_cpu.simd.elements import FLOAT16, DType, in_registers
from kernelry_cpu.simd.values import Condition
from kernelry_cpu.simd.vectors import Vec

# For how many vectors code is written out, so that their chains of instructions overlap.
INTERLEAVE = 4
# In instructions. Copies of a longer formula take too long to compile.
_LONGEST_REPEATED = 80

# An operand or an earlier line by number, an integer baked into the code, or `ANCHOR`.
Reference = tuple[Literal["operand", "line", "immediate", "anchor"], int]
# The result of the kernel that a formula is the epilogue of.
ANCHOR: Reference = ("anchor", 0)


class Line(NamedTuple):
    op: str
    reads: tuple[Reference, ...]
    # Of its result.
    dtype: DType

    def apply(self, inputs: Sequence[Vec | int]) -> Vec:
        if self.op == "Cast":
            assert isinstance(inputs[0], Vec)
            return storage.rounded(casts.cast(inputs[0], self.dtype), self.dtype)
        y = OPERATIONS[self.op](*inputs)
        return Vec.of_condition(y) if isinstance(y, Condition) else storage.rounded(y, self.dtype)


class Formula(NamedTuple):
    lines: tuple[Line, ...] = ()
    result: Reference = ANCHOR

    @property
    def length(self) -> int:
        """Roughly, in instructions."""
        return sum((20 if x.op in LONG else 2) + 4 * (x.dtype == FLOAT16) for x in self.lines)

    @property
    def interleave(self) -> int:
        return INTERLEAVE if self.length <= _LONGEST_REPEATED else 1

    @property
    def branches(self) -> bool:
        return any(branches(line.op, line.dtype) for line in self.lines)

    def widest(self, views: Iterable[View]) -> int:
        """The bytes that a lane takes in the widest of its vectors."""
        dtypes = {*(line.dtype for line in self.lines), *(view.dtype for view in views)}
        return max(in_registers(dtype).itemsize for dtype in dtypes)

    def then(self, op: str, dtype: DType, *others: Reference) -> "Formula":
        """With one more line, which reads the result."""
        line = Line(op, (self.result, *others), dtype)
        return Formula((*self.lines, line), ("line", len(self.lines)))

    def fed_by(self, first: "Formula") -> "Formula":
        """With the result of `first` in place of the anchor. The two share their operands."""

        def moved(reference: Reference) -> Reference:
            kind, i = reference
            if kind == "anchor":
                return first.result
            return (kind, i + len(first.lines)) if kind == "line" else reference

        lines = (Line(op, tuple(map(moved, reads)), dtype) for op, reads, dtype in self.lines)
        return Formula((*first.lines, *lines), moved(self.result))

    def apply(self, operands: Sequence[Vec], anchor: Vec | None = None) -> Vec:
        known = {
            "operand": list(operands),
            "line": [],
            "anchor": [] if anchor is None else [anchor],
        }
        for line in self.lines:
            inputs = [i if kind == "immediate" else known[kind][i] for kind, i in line.reads]
            known["line"].append(line.apply(inputs))
        return known[self.result[0]][self.result[1]]


COPY = Formula(result=("operand", 0))
