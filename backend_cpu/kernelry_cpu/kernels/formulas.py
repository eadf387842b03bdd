"""Chains of elementwise ops, computed in registers: alone, or as the tail of another kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelry_cpu.kernels.views import View
from kernelry_cpu.simd import vector_math
from kernelry_cpu.simd.values import Condition, Int, Pointer, Vec


def _prelu(x: Vec, slope: Vec) -> Vec:
    return (x < 0.0).select(x * slope, x)


def _elu(x: Vec) -> Vec:
    return (x < 0.0).select(vector_math.expm1(x), x)


def _truth(holds: Condition) -> Vec:
    return holds.select(holds.f.vec(1.0), holds.f.vec(0.0))


# Each takes the kernel's inputs and then its attributes.
OPERATIONS: dict[str, Callable[..., Vec]] = {
    "Add": Vec.__add__,
    "Sub": Vec.__sub__,
    "Multiply": Vec.__mul__,
    "RealDiv": Vec.__truediv__,
    "Maximum": vector_math.maximum,
    "Minimum": vector_math.minimum,
    "Neg": Vec.__neg__,
    "Abs": Vec.__abs__,
    "Square": lambda x: x * x,
    "Sqrt": lambda x: x.intrinsic("sqrt"),
    "Exp": vector_math.exp,
    "Expm1": vector_math.expm1,
    "Log": vector_math.log,
    "Log1p": vector_math.log1p,
    "Pow": vector_math.power,
    "Floor": vector_math.floor,
    "Ceil": lambda x: -vector_math.floor(-x),
    "Trunc": lambda x: vector_math.floor(abs(x)).intrinsic("copysign", x),
    "Round": vector_math.nearest,
    "Sign": vector_math.sign,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Erf": vector_math.erf,
    "Tanh": vector_math.tanh,
    "Relu": lambda x: x.at_least(0.0),
    "Relu6": lambda x: x.at_least(0.0).at_most(6.0),
    "ClipByValue": lambda x, low, high: vector_math.minimum(vector_math.maximum(x, low), high),
    "Prelu": _prelu,
    "LeakyRelu": _prelu,
    "Elu": _elu,
    "Sigmoid": vector_math.sigmoid,
    "SelectGreater": lambda a, b, then, otherwise: (a > b).select(then, otherwise),
    "StopGradient": lambda x: x,
}
# Kernels that take or give truth values, which a program holds as the floats 0 and 1.
LOGIC: dict[str, Callable[..., Vec]] = {
    "Equal": lambda a, b: _truth(a.equals(b)),
    "NotEqual": lambda a, b: 1.0 - _truth(a.equals(b)),
    "Less": lambda a, b: _truth(a < b),
    "LessEqual": lambda a, b: _truth(a <= b),
    "Greater": lambda a, b: _truth(a > b),
    "GreaterEqual": lambda a, b: _truth(b <= a),
    "BitwiseAnd": Vec.__mul__,
    "BitwiseOr": Vec.at_least,
    "BitwiseXor": lambda a, b: abs(a - b),
    "BitwiseNot": lambda x: 1.0 - x,
    "Select": lambda condition, a, b: (condition > 0.0).select(a, b),
}
# Whatever a line of a formula can do.
LINES = {
    **OPERATIONS,
    **LOGIC,
    "OnePlusErf": vector_math.one_plus_erf,
    "OnePlusTanh": vector_math.one_plus_tanh,
}
LONG = {
    *("Exp", "Expm1", "Log", "Log1p", "Pow", "Erf", "Tanh", "Elu", "Sigmoid"),
    *("OnePlusErf", "OnePlusTanh"),
}

_SYMMETRIC = ("Add", "Multiply")
ABREAST = 4
# In instructions. Copies of a longer formula take too long to compile.
_LONGEST_REPEATED = 80

# The result of the kernel that a formula is the tail of.
HEAD = ("head", 0)
Reference = tuple[str, int]


class Formula(NamedTuple):
    """Each line is an operation and what it reads: `HEAD`, an operand, or an earlier line."""

    lines: tuple[tuple[str, tuple[Reference, ...]], ...] = ()
    result: Reference = HEAD

    @property
    def length(self) -> int:
        """Roughly, in instructions."""
        return sum(20 if name in LONG else 2 for name, _ in self.lines)

    @property
    def abreast(self) -> int:
        """For how many vectors to write it out, so that their chains of instructions overlap."""
        return ABREAST if self.length <= _LONGEST_REPEATED else 1

    def apply(self, operands: Sequence[Vec], head: Vec | None = None) -> Vec:
        known: dict[str, list[Vec]] = {"operand": list(operands), "line": []}
        known["head"] = [] if head is None else [head]
        for name, references in self.lines:
            known["line"].append(LINES[name](*(known[kind][i] for kind, i in references)))
        return known[self.result[0]][self.result[1]]


COPY = Formula(result=("operand", 0))


@dataclass
class Expression:
    """A formula under construction, with the views that it reads."""

    lines: list[tuple[str, tuple[Reference, ...]]] = field(default_factory=list)
    operands: list[View] = field(default_factory=list)
    result: Reference = HEAD

    def operand(self, view: View) -> Reference:
        if view not in self.operands:
            self.operands.append(view)
        return "operand", self.operands.index(view)

    def apply(self, name: str, *references: Reference) -> Reference:
        # One order, so that both spellings share a compiled kernel.
        self.lines.append((name, tuple(sorted(references)) if name in _SYMMETRIC else references))
        self.result = "line", len(self.lines) - 1
        return self.result

    def prune(self) -> None:
        """Drop the lines and operands that the result does not depend on."""
        needed = {self.result}
        for i in reversed(range(len(self.lines))):
            if ("line", i) in needed:
                needed.update(self.lines[i][1])
        if len(needed - {HEAD}) == len(self.lines) + len(self.operands):
            return
        lines = [i for i in range(len(self.lines)) if ("line", i) in needed]
        operands = [i for i in range(len(self.operands)) if ("operand", i) in needed]
        moved = {HEAD: HEAD}
        for kind, kept in (("line", lines), ("operand", operands)):
            moved |= {(kind, old): (kind, new) for new, old in enumerate(kept)}
        kept_lines = (self.lines[i] for i in lines)
        self.lines = [(name, tuple([moved[r] for r in reads])) for name, reads in kept_lines]
        self.operands, self.result = [self.operands[i] for i in operands], moved[self.result]

    @property
    def formula(self) -> Formula:
        return Formula(tuple(self.lines), self.result)


class Tail(NamedTuple):
    """A formula applied to a kernel's result, seen as [rows, channels].

    Each operand is one "scalar", one value for each "channel", or "full" like the result.
    """

    formula: Formula = Formula()
    kinds: tuple[str, ...] = ()

    @property
    def is_short(self) -> bool:
        """Whether to write it out for each accumulator. A loop keeps a long one's code small."""
        return self.formula.length <= 8

    def apply(
        self, y: Vec, operands: Sequence[Pointer], at: Int, channel: Int, mask: Condition | None
    ) -> Vec:
        """`at` is the offset of `y` in the result."""
        loaded = [
            p.broadcast()
            if kind == "scalar"
            else (p + (at if kind == "full" else channel)).load(mask)
            for kind, p in zip(self.kinds, operands, strict=True)
        ]
        return self.formula.apply(loaded, y)


class Finish(NamedTuple):
    """Where a kernel's result goes, and what happens to it on the way."""

    out: View
    tail: Tail
    operands: list[View]

    def after_adding(self, earlier: View | None) -> "Finish":
        """The same, for a kernel whose result must first be added to `earlier`."""
        if earlier is None:
            return self

        def moved(reference: Reference) -> Reference:
            kind, i = reference
            return {"head": ("line", 0), "line": ("line", i + 1)}.get(kind, reference)

        formula = self.tail.formula
        first = ("Add", (HEAD, ("operand", len(self.operands))))
        lines = (first, *((name, tuple(map(moved, reads))) for name, reads in formula.lines))
        tail = Tail(Formula(lines, moved(formula.result)), (*self.tail.kinds, "full"))
        return Finish(self.out, tail, [*self.operands, earlier])
