"""Addresses in generated code, which know the type of the elements that lie there."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from typing_extensions import override

from kernelry_cpu.simd import storage
from kernelry_cpu.simd.elements import DType, in_memory, in_registers, llvm_type
from kernelry_cpu.simd.values import Condition, Int, IntLike, Value
from kernelry_cpu.simd.vectors import Vec

if TYPE_CHECKING:
    from kernelry_cpu.simd.function import Function


class Pointer(Value):
    """`+` counts elements. Where they are words, `[]` reads and writes one."""

    __slots__ = ("_element", "dtype")

    def __init__(self, f: "Function", dtype: DType, name: str) -> None:
        self.f, self.type, self.name = f, "ptr", name
        self.dtype, self._element = dtype, llvm_type(in_memory(dtype))

    @override
    def named(self, name: str) -> "Pointer":
        return Pointer(self.f, self.dtype, name)

    @staticmethod
    def at(address: Int, dtype: DType | None = None) -> "Pointer":
        """Without a `dtype`, to words."""
        f = address.f
        element = f.target.word if dtype is None else dtype
        return Pointer(f, element, f.define(f"inttoptr {address} to ptr"))

    def cast(self, dtype: DType) -> "Pointer":
        return Pointer(self.f, dtype, self.name)

    def raw(self) -> "Pointer":
        """For loads and stores that convert nothing."""
        return self.cast(in_memory(self.dtype))

    def as_int(self) -> Int:
        return self.f.emit(Int, self.f.word_type, f"ptrtoint {self} to {self.f.word_type}")

    def __add__(self, count: IntLike) -> "Pointer":
        if count == 0:
            return self
        # Only an offset that cannot wrap around is folded into a WebAssembly load.
        promise = "nuw " if isinstance(count, int) and count > 0 else ""
        return self.derived(
            f"getelementptr {promise}{self._element}, {self}, {self.f.integer(count)}"
        )

    def __getitem__(self, index: IntLike) -> Int:
        assert self.dtype == self.f.target.word
        return self.f.emit(Int, self._element, f"load {self._element}, {self + index}")

    def __setitem__(self, index: IntLike, value: IntLike) -> None:
        assert self.dtype == self.f.target.word
        self.f.do(f"store {self.f.integer(value)}, {self + index}")

    def vec(self, value: float) -> Vec:
        """A constant of the type that a load gives."""
        return Vec.constant(self.f, value, in_registers(self.dtype))

    def load(self, mask: Condition | None = None, fill: float = 0) -> Vec:
        """A vector. Lanes outside `mask` touch no memory and hold `fill`."""
        size, stored = self.dtype.itemsize, in_memory(self.dtype)
        if mask is None:
            blank = Vec(self.f, stored, "")
            return self._decoded(blank.derived(f"load {blank.type}, {self}, align {size}"))
        others = storage.encoded(self.vec(fill), self.dtype)
        name, alignment = self._masked("load"), f"i32 {size}"
        call = self.f.intrinsic(others.type, name, self, alignment, mask, others)
        return self._decoded(others.derived(call))

    def store(self, value: Vec, mask: Condition | None = None) -> None:
        f, raw, size = self.f, self._encoded(value), self.dtype.itemsize
        if mask is None:
            f.do(f"store {raw}, {self}, align {size}")
        else:
            f.do(f.intrinsic("void", self._masked("store"), raw, self, f"i32 {size}", mask))

    def _masked(self, access: str) -> str:
        kind = "f" if in_memory(self.dtype).kind == "f" else "i"
        return f"llvm.masked.{access}.v{self.f.lanes}{kind}{8 * self.dtype.itemsize}.p0"

    def _decoded(self, raw: Vec) -> Vec:
        return storage.decoded(raw, self.dtype)

    def _encoded(self, value: Vec) -> Vec:
        assert value.dtype == in_registers(self.dtype), (value.dtype, self.dtype)
        return storage.encoded(value, self.dtype)

    def scalar(self) -> Value:
        """One element, as it is stored."""
        load = f"load {self._element}, {self}, align {self.dtype.itemsize}"
        return self.f.emit(Value, self._element, load)

    def broadcast(self) -> Vec:
        """One element, in every lane."""
        return self._decoded(Vec(self.f, in_memory(self.dtype), self.scalar().splat().name))

    def broadcasts(self, count: int) -> Iterator[Vec]:
        """`broadcast` for each of the next `count` elements, emitted as they are asked for."""
        f, blank = self.f, Vec(self.f, self.dtype, "")
        if not f.target.spreads_lanes:
            yield from ((self + i).broadcast() for i in range(count))
            return
        # Volatile, or LLVM would turn it back into broadcasting loads.
        whole = blank.derived(f"load volatile {blank.type}, {self}, align {self.dtype.itemsize}")
        for lane in range(count):
            order = f"<{f.lanes} x i32> splat (i32 {lane})"
            yield whole.derived(f"shufflevector {whole}, {whole.type} poison, {order}")

    def store_lane(self, raw: Vec, lane: int) -> None:
        """One element of a vector that is `storage.encoded`."""
        element = self.f.emit(Value, self._element, f"extractelement {raw}, i32 {lane}")
        self.f.do(f"store {element}, {self}, align {self.dtype.itemsize}")

    def store_first(self, value: Vec) -> None:
        self.store_lane(self._encoded(value), 0)

    def opaque(self) -> "Pointer":
        """The same address, which LLVM will keep in a register and not derive from another."""
        return self.derived(f"freeze {self}")

    def prefetch(self, level: int) -> None:
        """Ask for this address in the cache of this level. It need not be valid."""
        if self.f.target.prefetches:
            hints = ("i32 0", f"i32 {4 - level}", "i32 1")
            self.f.do(self.f.intrinsic("void", "llvm.prefetch.p0", self, *hints))

    def call(self, *arguments: Value) -> None:
        self.f.do(f"call void {self.name}({', '.join(map(str, arguments))})")
