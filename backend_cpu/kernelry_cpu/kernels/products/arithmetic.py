"""The microkernel's two parameters: how weights are stored, and how they are multiplied.

A panel is lines of one element for each column. A `Format` makes vectors of a line, and a `Dot`
adds their products with the next elements of a row to the accumulators.

| Product | A panel's element | Format | Dot |
|---|---|---|---|
| Floats | A float32, float64 or float16 | plain | multiply-add |
| bfloat16 weights | Its 16 bits | `BFloat16` | multiply-add |
| Bytes | An int32 of 4 bytes | plain | `ByteDot`, or else `WideDot` |
| Winograd on levels | An int32 of 2 shorts | plain | `ShortDot` |
| Blocks by floats | An int32 of 8 or 4 levels | `LevelsAsFloats` | multiply-add |
| Blocks by bytes | The same | `Nibbles`, or plain | `ByteDot` |
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

from typing_extensions import override

from kernelry_cpu.simd import dots
from kernelry_cpu.simd.elements import FLOAT32, INT32
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import Target, Tile
from kernelry_cpu.simd.vectors import Vec


@dataclass(frozen=True)
class Format:
    @property
    def steps(self) -> int:
        """How many steps of the dot a line serves."""
        return 1

    def decoded(self, line: Vec, step: int) -> Vec:
        return line


@dataclass(frozen=True)
class BFloat16(Format):
    @override
    def decoded(self, line: Vec, step: int) -> Vec:
        return (line.astype(INT32) << 16).bitcast(FLOAT32)


@dataclass(frozen=True)
class Nibbles(Format):
    """The low ones of four bytes, and then the high ones."""

    @property
    @override
    def steps(self) -> int:
        return 2

    @override
    def decoded(self, line: Vec, step: int) -> Vec:
        return (line >> 4 if step else line) & 0x0F0F0F0F


@dataclass(frozen=True)
class LevelsAsFloats(Format):
    bits: int

    @property
    @override
    def steps(self) -> int:
        return 32 // self.bits

    @override
    def decoded(self, line: Vec, step: int) -> Vec:
        moved = line >> step * self.bits if step else line
        return (moved & (1 << self.bits) - 1).astype(FLOAT32)


@dataclass(frozen=True)
class Dot:
    # The elements of a row that one step takes.
    depth: ClassVar[int] = 1

    def factors(self, row: Pointer, count: int) -> Iterator[Any]:
        """For the next `count` steps, emitted as they are asked for."""
        runs = range(0, count, row.f.lanes)
        return chain.from_iterable((row + i).broadcasts(min(count - i, row.f.lanes)) for i in runs)

    def weights(self, decoded: Vec) -> Any:
        return decoded

    def step(self, x: Any, y: Any, total: Vec) -> Vec:
        result: Vec = x.multiply_add(y, total)
        return result


@dataclass(frozen=True)
class ByteDot(Dot):
    """One instruction for four bytes. If it `flips`, the rows' bytes are moved by 128 for that."""

    depth: ClassVar[int] = 4
    signed_weights: bool
    flips: bool = False

    @override
    def factors(self, row: Pointer, count: int) -> Iterator[Any]:
        return (
            x ^ 0x80808080 if self.flips else x for x in super().factors(row.cast(INT32), count)
        )

    @override
    def step(self, x: Any, y: Any, total: Vec) -> Vec:
        return dots.bytes_(total, x, y, self.signed_weights)


@dataclass(frozen=True)
class WideDot(Dot):
    """Bytes as shorts, which is exact at full range on every target."""

    depth: ClassVar[int] = 4
    signed_weights: bool
    signed_rows: bool

    @override
    def factors(self, row: Pointer, count: int) -> Iterator[Any]:
        return (dots.split(x, self.signed_rows) for x in super().factors(row.cast(INT32), count))

    @override
    def weights(self, decoded: Vec) -> Any:
        return dots.split(decoded, self.signed_weights)

    @override
    def step(self, x: Any, y: Any, total: Vec) -> Vec:
        return dots.shorts(dots.shorts(total, x[0], y[0]), x[1], y[1])


@dataclass(frozen=True)
class ShortDot(Dot):
    depth: ClassVar[int] = 2

    @override
    def factors(self, row: Pointer, count: int) -> Iterator[Any]:
        return super().factors(row.cast(INT32), count)

    @override
    def step(self, x: Any, y: Any, total: Vec) -> Vec:
        return dots.shorts(total, x, y)


PLAIN, MULTIPLY_ADD = Format(), Dot()


def fitted(tile: Tile, target: Target, dot: Dot, format: Format) -> Tile:
    """With no more rows than leave registers for the factors, and for what decoding them takes."""
    spare = tile.vectors + 1 + (tile.vectors + 1 if format.steps > 1 else 0)
    if isinstance(dot, WideDot):
        spare += tile.vectors + 3
    elif isinstance(dot, ShortDot):
        spare += 1
    elif isinstance(dot, ByteDot):
        spare += dot.flips + 2 * (target.dot in ("maddubs", "relaxed"))
    return tile._replace(rows=min(tile.rows, max(3, (target.registers - spare) // tile.vectors)))
