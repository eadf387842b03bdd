"""Vectors of generated code. Python's operators on them emit the instruction for their type.

    (x < 0).select(x * 2, x)        # in float32: fcmp olt, fmul, select
                                    # in int8:    icmp slt, mul, select

A Python number beside a vector becomes a constant of that vector's type.
"""

import struct
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from typing_extensions import override

from kernelry_cpu.simd.elements import BOOL, FLOAT32, DType, llvm_type
from kernelry_cpu.simd.values import Condition, Int, Value

if TYPE_CHECKING:
    from kernelry_cpu.simd.function import Function

VecLike: TypeAlias = "Vec | float"
# By the kind of dtype: LLVM's comparison, and the letter before its relation.
_COMPARISONS = {"f": "fcmp o", "i": "icmp s", "u": "icmp u", "b": "icmp u"}


class Vec(Value):
    """One element for each lane. Integers wrap around, and comparisons with NaN are false."""

    __slots__ = ("dtype",)

    def __init__(self, f: "Function", dtype: DType, name: str) -> None:
        self.f, self.type, self.name = f, f"<{f.lanes} x {llvm_type(dtype)}>", name
        self.dtype = dtype

    @override
    def named(self, name: str) -> "Vec":
        return Vec(self.f, self.dtype, name)

    @staticmethod
    def constant(f: "Function", value: float, dtype: DType) -> "Vec":
        if dtype.kind == "f":
            number = float(np.float32(value)) if dtype == FLOAT32 else value
            text = "0x" + struct.pack(">d", number).hex().upper()
        elif dtype.kind == "b":
            text = "true" if value else "false"
        else:
            half = 1 << (8 * dtype.itemsize - 1)
            text = str((int(value) + half) % (2 * half) - half)
        return Vec(f, dtype, f"splat ({llvm_type(dtype)} {text})")

    @staticmethod
    def of_int(number: Int, dtype: DType) -> "Vec":
        """A count or an index, in every lane."""
        f = number.f
        if dtype.kind != "f":
            return Vec(f, f.target.word, number.splat().name).astype(dtype)
        scalar = llvm_type(dtype)
        return Vec(f, dtype, f.emit(Value, scalar, f"sitofp {number} to {scalar}").splat().name)

    @staticmethod
    def of_condition(mask: Condition) -> "Vec":
        return Vec(mask.f, BOOL, mask.name)

    @staticmethod
    def lane_numbers(f: "Function", dtype: DType) -> "Vec":
        """0, 1, 2 and so on, as integers."""
        lanes = ", ".join(f"{llvm_type(dtype)} {lane}" for lane in range(f.lanes))
        return Vec(f, dtype, f"<{lanes}>")

    def like(self, value: VecLike) -> "Vec":
        """`value` in this vector's type."""
        return value if isinstance(value, Vec) else Vec.constant(self.f, value, self.dtype)

    def astype(self, dtype: DType) -> "Vec":
        """LLVM's conversion: a float that the integer cannot hold gives garbage. See `casts`."""
        source = self.dtype
        if dtype.kind == "b":
            return Vec.of_condition(self.is_true())
        if llvm_type(source) == llvm_type(dtype):
            return Vec(self.f, dtype, self.name)
        widens = source.itemsize < dtype.itemsize or source.kind == "b"
        if source.kind == dtype.kind == "f":
            return self._converted("fpext" if widens else "fptrunc", dtype)
        if dtype.kind == "f":
            return self._converted("sitofp" if source.kind == "i" else "uitofp", dtype)
        if source.kind == "f":
            return self._converted("fptosi" if dtype.kind == "i" else "fptoui", dtype)
        extension = "sext" if source.kind == "i" else "zext"
        return self._converted(extension if widens else "trunc", dtype)

    def bitcast(self, dtype: DType) -> "Vec":
        """The same bits as another type of the same size."""
        return self._converted("bitcast", dtype)

    def _converted(self, instruction: str, dtype: DType) -> "Vec":
        f = self.f
        return Vec(f, dtype, f.define(f"{instruction} {self} to <{f.lanes} x {llvm_type(dtype)}>"))

    def _arithmetic(self, instruction: str, other: VecLike) -> "Vec":
        return self._apply("f" * (self.dtype.kind == "f") + instruction, self.like(other))

    def __add__(self, other: VecLike) -> "Vec":
        return self._arithmetic("add", other)

    def __sub__(self, other: VecLike) -> "Vec":
        return self._arithmetic("sub", other)

    def __mul__(self, other: VecLike) -> "Vec":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: VecLike) -> "Vec":
        return self._apply("fdiv", self.like(other))

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Vec":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Vec":
        return self.like(other) / self

    def __neg__(self) -> "Vec":
        return self.derived(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> "Vec":
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self) if self.dtype.kind == "i" else self

    def quotient(self, divisor: VecLike) -> "Vec":
        """Of integers, rounded towards 0. Some divisors trap: see `integers`."""
        return self._apply("sdiv" if self.dtype.kind == "i" else "udiv", self.like(divisor))

    def __and__(self, other: VecLike) -> "Vec":
        return self._apply("and", self.like(other))

    def __or__(self, other: VecLike) -> "Vec":
        return self._apply("or", self.like(other))

    def __xor__(self, other: VecLike) -> "Vec":
        return self._apply("xor", self.like(other))

    def __invert__(self) -> "Vec":
        return self ^ -1

    def __lshift__(self, count: VecLike) -> "Vec":
        """A count that is not less than the width gives garbage, in both directions."""
        return self._apply("shl", self.like(count))

    def __rshift__(self, count: VecLike) -> "Vec":
        return self._apply("ashr" if self.dtype.kind == "i" else "lshr", self.like(count))

    def intrinsic(self, name: str, *others: VecLike) -> "Vec":
        f, kind = self.f, "f" if self.dtype.kind == "f" else "i"
        full_name = f"llvm.{name}.v{f.lanes}{kind}{8 * self.dtype.itemsize}"
        return self.derived(f.intrinsic(self.type, full_name, self, *map(self.like, others)))

    def multiply_add(self, factor: VecLike, addend: VecLike) -> "Vec":
        """Of floats. It rounds once if the target has `full_floats`, and else once or twice."""
        return self.intrinsic("fmuladd", factor, addend)

    def _compare(self, comparison: str, other: VecLike) -> Condition:
        instruction = f"{comparison} {self}, {self.like(other).name}"
        return self.f.emit(Condition, f"<{self.f.lanes} x i1>", instruction)

    def __lt__(self, other: VecLike) -> Condition:
        return self._compare(_COMPARISONS[self.dtype.kind] + "lt", other)

    def __le__(self, other: VecLike) -> Condition:
        return self._compare(_COMPARISONS[self.dtype.kind] + "le", other)

    def __gt__(self, other: VecLike) -> Condition:
        return self._compare(_COMPARISONS[self.dtype.kind] + "gt", other)

    def __ge__(self, other: VecLike) -> Condition:
        return self._compare(_COMPARISONS[self.dtype.kind] + "ge", other)

    def equals(self, other: VecLike) -> Condition:
        return self._compare("fcmp oeq" if self.dtype.kind == "f" else "icmp eq", other)

    def differs(self, other: VecLike) -> Condition:
        """True for NaN."""
        return self._compare("fcmp une" if self.dtype.kind == "f" else "icmp ne", other)

    def is_true(self) -> Condition:
        return Condition(self.f, self.type, self.name) if self.dtype == BOOL else self.differs(0)

    def is_nan(self) -> Condition:
        return self._compare("fcmp uno", self) if self.dtype.kind == "f" else self.differs(self)

    def at_least(self, bound: VecLike) -> "Vec":
        """Written this way round, a NaN in `self` survives. One in `bound` does not."""
        return (self < bound).select(self.like(bound), self)

    def at_most(self, bound: VecLike) -> "Vec":
        return (self > bound).select(self.like(bound), self)

    def maximum(self, other: "Vec") -> "Vec":
        """A NaN on either side survives."""
        if self.dtype.kind == "f":
            return other.is_nan().select(other, self.at_least(other))
        return self | other if self.dtype == BOOL else self.at_least(other)

    def minimum(self, other: "Vec") -> "Vec":
        if self.dtype.kind == "f":
            return other.is_nan().select(other, self.at_most(other))
        return self & other if self.dtype == BOOL else self.at_most(other)

    def shuffled(self, other: "Vec", order: Iterable[int]) -> "Vec":
        """Lanes picked by number from this vector and then the other."""
        lanes = f"<{self.f.lanes} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        return self.derived(f"shufflevector {self}, {other}, {lanes}")

    def across_lanes(self, combine: "Callable[[Vec, Vec], Vec]") -> "Vec":
        """All lanes combined, in every lane."""
        result, distance = self, self.f.lanes // 2
        while distance:
            order = (lane ^ distance for lane in range(self.f.lanes))
            result, distance = combine(result, result.shuffled(result, order)), distance // 2
        return result
