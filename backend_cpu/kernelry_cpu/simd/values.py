"""The scalars and masks of generated code. Python's operators on them emit instructions."""

from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar

from typing_extensions import override

if TYPE_CHECKING:
    from kernelry_cpu.simd.function import Function

IntLike: TypeAlias = "Int | int"
Kind = TypeVar("Kind", bound="Value")


class Value:
    __slots__ = ("f", "name", "type")

    def __init__(self, f: "Function", type: str, name: str) -> None:
        self.f, self.type, self.name = f, type, name

    @override
    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("Python cannot branch on a value of generated code.")

    def named(self, name: str) -> Self:
        """Another value of this type."""
        return type(self)(self.f, self.type, name)

    def derived(self, instruction: str) -> Self:
        """The result of an instruction that gives this type."""
        return self.named(self.f.define(instruction))

    def _apply(self, instruction: str, other: "Value") -> Self:
        return self.derived(f"{instruction} {self}, {other.name}")

    def splat(self) -> "Value":
        """This scalar in every lane."""
        f, vector = self.f, f"<{self.f.lanes} x {self.type}>"
        first = f.emit(Value, vector, f"insertelement {vector} poison, {self}, i32 0")
        return first.derived(
            f"shufflevector {first}, {vector} poison, <{f.lanes} x i32> zeroinitializer"
        )


class Condition(Value):
    """One truth value, or one for each lane."""

    def __and__(self, other: "Condition") -> "Condition":
        return self._apply("and", other)

    def __or__(self, other: "Condition") -> "Condition":
        return self._apply("or", other)

    def __xor__(self, other: "Condition") -> "Condition":
        return self._apply("xor", other)

    def __invert__(self) -> "Condition":
        return self.derived(f"xor {self}, {'true' if self.type == 'i1' else 'splat (i1 true)'}")

    def any(self) -> "Condition":
        """Whether it holds in some lane."""
        f = self.f
        return f.emit(
            Condition, "i1", f.intrinsic("i1", f"llvm.vector.reduce.or.v{f.lanes}i1", self)
        )

    def first(self) -> "Condition":
        """The first lane's."""
        return self.f.emit(Condition, "i1", f"extractelement {self}, i32 0")

    def select(self, a: Kind, b: Kind) -> Kind:
        return a.derived(f"select {self}, {a}, {b}")


class Int(Value):
    """A signed integer as wide as a pointer. Division is for non-negative values."""

    def __add__(self, other: IntLike) -> "Int":
        return self if other == 0 else self._apply("add", self.f.integer(other))

    def __sub__(self, other: IntLike) -> "Int":
        return self._apply("sub", self.f.integer(other))

    def __rsub__(self, other: int) -> "Int":
        return self.f.integer(other) - self

    def __mul__(self, other: IntLike) -> "Int":
        return self if other == 1 else self._apply("mul", self.f.integer(other))

    def __floordiv__(self, other: IntLike) -> "Int":
        return self._apply("udiv", self.f.integer(other))

    def __and__(self, other: IntLike) -> "Int":
        return self._apply("and", self.f.integer(other))

    def __divmod__(self, other: IntLike) -> tuple["Int", "Int"]:
        quotient = self // other
        return quotient, self - quotient * other

    __radd__, __rmul__ = __add__, __mul__

    def _compare(self, relation: str, other: IntLike) -> Condition:
        return self.f.emit(Condition, "i1", f"icmp {relation} {self}, {self.f.integer(other).name}")

    def __lt__(self, other: IntLike) -> Condition:
        return self._compare("slt", other)

    def __le__(self, other: IntLike) -> Condition:
        return self._compare("sle", other)

    def __gt__(self, other: IntLike) -> Condition:
        return self._compare("sgt", other)

    def __ge__(self, other: IntLike) -> Condition:
        return self._compare("sge", other)

    def equals(self, other: IntLike) -> Condition:
        return self._compare("eq", other)

    def within(self, length: IntLike) -> Condition:
        """0 <= self < length."""
        return self._compare("ult", length)

    def at_most(self, other: IntLike) -> "Int":
        return (self < other).select(self, self.f.integer(other))

    def at_least(self, other: IntLike) -> "Int":
        return (self > other).select(self, self.f.integer(other))

    def first_lanes(self) -> Condition:
        """True in the first `self` lanes."""
        f, count = self.f, self
        if self.type != "i32":
            count = f.emit(Int, "i32", f"trunc {self.at_most(f.lanes)} to i32")
        positions = ", ".join(f"i32 {lane}" for lane in range(f.lanes))
        return f.emit(Condition, f"<{f.lanes} x i1>", f"icmp sgt {count.splat()}, <{positions}>")
