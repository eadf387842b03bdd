"""The values of generated code. Python's operators on them emit instructions."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeAlias, TypeVar

if TYPE_CHECKING:
    from kernelry_cpu.simd.function import Function

IntLike: TypeAlias = "Int | int"
VecLike: TypeAlias = "Vec | float"
Kind = TypeVar("Kind", bound="Value")


class Value:
    __slots__ = ("f", "name", "type")

    def __init__(self, f: "Function", type: str, name: str) -> None:
        self.f, self.type, self.name = f, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("Python cannot branch on a value of generated code.")

    def _apply(self: Kind, instruction: str, other: "Value") -> Kind:
        return self.f.emit(type(self), self.type, f"{instruction} {self}, {other.name}")

    def _splat(self, kind: "type[Kind]") -> Kind:
        f, vector = self.f, f"<{self.f.lanes} x {self.type}>"
        first = f.emit(kind, vector, f"insertelement {vector} poison, {self}, i32 0")
        spread = f"shufflevector {first}, {vector} poison, <{f.lanes} x i32> zeroinitializer"
        return f.emit(kind, vector, spread)


class Condition(Value):
    """One truth value, or one for each lane."""

    def __and__(self, other: "Condition") -> "Condition":
        return self._apply("and", other)

    def __or__(self, other: "Condition") -> "Condition":
        return self._apply("or", other)

    def first(self) -> "Condition":
        """The first lane's."""
        return self.f.emit(Condition, "i1", f"extractelement {self}, i32 0")

    def select(self, a: Kind, b: Kind) -> Kind:
        return self.f.emit(type(a), a.type, f"select {self}, {a}, {b}")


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
        return f.emit(
            Condition, f"<{f.lanes} x i1>", f"icmp sgt {count._splat(Int)}, <{positions}>"
        )

    def as_vec(self) -> "Vec":
        return self.f.emit(Value, "float", f"sitofp {self} to float")._splat(Vec)

    def as_pointer(self) -> "Pointer":
        return self.f.emit(Pointer, "ptr", f"inttoptr {self} to ptr")


class Pointer(Value):
    """An address. `+` counts floats; `[]` reads and writes integers."""

    def __add__(self, floats: IntLike) -> "Pointer":
        return self._offset("float", floats)

    def as_int(self) -> Int:
        return self.f.emit(Int, self.f.word, f"ptrtoint {self} to {self.f.word}")

    def words_on(self, words: IntLike) -> "Pointer":
        return self._offset(self.f.word, words)

    def _offset(self, unit: str, count: IntLike) -> "Pointer":
        if count == 0:
            return self
        # Only an offset that cannot wrap around is folded into a WebAssembly load.
        promise = "nuw " if isinstance(count, int) and count > 0 else ""
        instruction = f"getelementptr {promise}{unit}, {self}, {self.f.integer(count)}"
        return self.f.emit(Pointer, "ptr", instruction)

    def __getitem__(self, index: IntLike) -> Int:
        return self.f.emit(Int, self.f.word, f"load {self.f.word}, {self.words_on(index)}")

    def __setitem__(self, index: IntLike, value: IntLike) -> None:
        self.f.do(f"store {self.f.integer(value)}, {self.words_on(index)}")

    def load(self, mask: Condition | None = None, fill: float = 0.0) -> "Vec":
        """A vector. Lanes outside `mask` touch no memory and hold `fill`."""
        f, vector = self.f, f"<{self.f.lanes} x float>"
        if mask is None:
            return f.emit(Vec, vector, f"load {vector}, {self}, align 4")
        name = f"llvm.masked.load.v{f.lanes}f32.p0"
        return f.emit(Vec, vector, f.intrinsic(vector, name, self, "i32 4", mask, f.vec(fill)))

    def store(self, value: "Vec", mask: Condition | None = None) -> None:
        f = self.f
        if mask is None:
            f.do(f"store {value}, {self}, align 4")
        else:
            name = f"llvm.masked.store.v{f.lanes}f32.p0"
            f.do(f.intrinsic("void", name, value, self, "i32 4", mask))

    def broadcast(self) -> "Vec":
        """One float, in every lane."""
        return self.f.emit(Value, "float", f"load float, {self}, align 4")._splat(Vec)

    def broadcasts(self, count: int) -> "Iterator[Vec]":
        """`broadcast` for each of the next `count` floats, emitted as they are asked for."""
        f, vector = self.f, f"<{self.f.lanes} x float>"
        if not f.target.spreads_lanes:
            yield from ((self + i).broadcast() for i in range(count))
            return
        # Volatile, or LLVM would turn it back into broadcasting loads.
        whole = f.emit(Vec, vector, f"load volatile {vector}, {self}, align 4")
        for lane in range(count):
            order = f"<{f.lanes} x i32> splat (i32 {lane})"
            yield f.emit(Vec, vector, f"shufflevector {whole}, {vector} poison, {order}")

    def integers(self, index: Int, count: int, bits: int, signed: bool) -> "Vec":
        """Integers from this index on, as floats: a vector's worth, or one in every lane."""
        f, unit = self.f, f"i{bits}"
        source, result = (f"<{count} x {each}>" if count > 1 else each for each in (unit, "float"))
        loaded = f.emit(Value, source, f"load {source}, {self._offset(unit, index)}, align 1")
        y = f.emit(Vec, result, f"{'sitofp' if signed else 'uitofp'} {loaded} to {result}")
        return y if count > 1 else y._splat(Vec)

    def store_first(self, value: "Vec") -> None:
        first = self.f.emit(Value, "float", f"extractelement {value}, i32 0")
        self.f.do(f"store {first}, {self}, align 4")

    def opaque(self) -> "Pointer":
        """The same address, which LLVM will keep in a register and not derive from another."""
        return self.f.emit(Pointer, "ptr", f"freeze {self}")

    def prefetch(self, level: int) -> None:
        """Ask for this address in the cache of this level. It need not be valid."""
        if self.f.target.prefetches:
            hints = ("i32 0", f"i32 {4 - level}", "i32 1")
            self.f.do(self.f.intrinsic("void", "llvm.prefetch.p0", self, *hints))

    def call(self, *arguments: Value) -> None:
        self.f.do(f"call void {self.name}({', '.join(map(str, arguments))})")


class Vec(Value):
    """One float for each lane. Comparisons with NaN are false."""

    @staticmethod
    def constant(f: "Function", value: float, element: str = "float") -> "Vec":
        if element == "float":
            (value,) = struct.unpack("f", struct.pack("f", value))
        bits = struct.pack(">d", value).hex().upper()
        return Vec(f, f"<{f.lanes} x {element}>", f"splat ({element} 0x{bits})")

    @property
    def _element(self) -> str:
        return "double" if "double" in self.type else "float"

    def like(self, value: VecLike) -> "Vec":
        """`value` at this vector's precision."""
        return value if isinstance(value, Vec) else Vec.constant(self.f, value, self._element)

    def widened(self) -> "Vec":
        """As float64, for the middle of a computation."""
        wide = f"<{self.f.lanes} x double>"
        return self.f.emit(Vec, wide, f"fpext {self} to {wide}")

    def narrowed(self) -> "Vec":
        narrow = f"<{self.f.lanes} x float>"
        return self.f.emit(Vec, narrow, f"fptrunc {self} to {narrow}")

    def __add__(self, other: VecLike) -> "Vec":
        return self._apply("fadd", self.like(other))

    def __sub__(self, other: VecLike) -> "Vec":
        return self._apply("fsub", self.like(other))

    def __mul__(self, other: VecLike) -> "Vec":
        return self._apply("fmul", self.like(other))

    def __truediv__(self, other: VecLike) -> "Vec":
        return self._apply("fdiv", self.like(other))

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Vec":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Vec":
        return self.like(other) / self

    def __neg__(self) -> "Vec":
        return self.f.emit(Vec, self.type, f"fneg {self}")

    def __abs__(self) -> "Vec":
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: VecLike) -> "Vec":
        f, bits = self.f, 64 if self._element == "double" else 32
        full_name = f"llvm.{name}.v{f.lanes}f{bits}"
        return f.emit(
            Vec, self.type, f.intrinsic(self.type, full_name, self, *map(self.like, others))
        )

    def multiply_add(self, factor: VecLike, addend: VecLike) -> "Vec":
        """One instruction where the target has it."""
        return self.intrinsic("fmuladd", factor, addend)

    def _compare(self, relation: str, other: VecLike) -> Condition:
        instruction = f"fcmp {relation} {self}, {self.like(other).name}"
        return self.f.emit(Condition, f"<{self.f.lanes} x i1>", instruction)

    def __lt__(self, other: VecLike) -> Condition:
        return self._compare("olt", other)

    def __le__(self, other: VecLike) -> Condition:
        return self._compare("ole", other)

    def __gt__(self, other: VecLike) -> Condition:
        return self._compare("ogt", other)

    def equals(self, other: VecLike) -> Condition:
        return self._compare("oeq", other)

    def is_nan(self) -> Condition:
        return self._compare("uno", self)

    def at_least(self, bound: VecLike) -> "Vec":
        """Written this way round, a NaN in `self` survives. One in `bound` does not."""
        return (self < bound).select(self.like(bound), self)

    def at_most(self, bound: VecLike) -> "Vec":
        return (self > bound).select(self.like(bound), self)

    def with_bits(self, instruction: str, operand: int) -> "Vec":
        """The result of an integer instruction on each lane's bits."""
        f, integers = self.f, f"<{self.f.lanes} x i32>"
        bits = f.emit(Value, integers, f"bitcast {self} to {integers}")
        changed = f.emit(Value, integers, f"{instruction} {bits}, splat (i32 {operand})")
        return f.emit(Vec, self.type, f"bitcast {changed} to {self.type}")

    def shuffled(self, other: "Vec", order: Iterable[int]) -> "Vec":
        """Lanes picked by number from this vector and then the other."""
        lanes = f"<{self.f.lanes} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        return self.f.emit(Vec, self.type, f"shufflevector {self}, {other}, {lanes}")

    def across_lanes(self, combine: "Callable[[Vec, Vec], Vec]") -> "Vec":
        """All lanes combined, in every lane."""
        result, distance = self, self.f.lanes // 2
        while distance:
            order = (lane ^ distance for lane in range(self.f.lanes))
            result, distance = combine(result, result.shuffled(result, order)), distance // 2
        return result
