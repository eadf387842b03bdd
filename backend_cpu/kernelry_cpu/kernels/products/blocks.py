"""Products with weights of 4 or 8 bits that have a scale for each block of the depth.

    for block in the depth:
        part = microkernel(a[tile, block], levels[block])       # in int32, or in floats
        totals += (part - zero * sum(a[tile, block])) * scale of a * scale of the weights

No float weight is ever in memory. The bytes of the file are only transposed into panels, four at
a time. For integers, a step before rounds each row of `a` to this layout:

    levels of all blocks | scale, sum of block 0 | scale, sum of block 1 | ...

With 4 bits, each eight levels go in the order 0 2 4 6 1 3 5 7, which is that of `Nibbles`.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.epilogue import Destination
from kernelry_cpu.kernels.products import gemm, microkernel, tiling
from kernelry_cpu.kernels.products.arithmetic import (
    BFloat16,
    ByteDot,
    Dot,
    Format,
    LevelsAsFloats,
    Nibbles,
    fitted,
)
from kernelry_cpu.kernels.products.microkernel import Prefetch
from kernelry_cpu.kernels.products.packing import RightSide, packed
from kernelry_cpu.kernels.products.product import LeftSide, Product, narrowest
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd import dots, levels
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import FLOAT32, INT8, INT32, UINT16
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.loops import combined
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import LINE_BYTES
from kernelry_cpu.simd.values import Int
from kernelry_cpu.simd.vectors import Vec

# In bytes: a block's scale and sum.
_RECORD = 8
_EVEN_THEN_ODD = (0, 2, 4, 6, 1, 3, 5, 7)
# The vectors of a block that are written out.
_MOST_VECTORS = 4
# In bytes: how far ahead few rows ask for their weights. Unpacking them leaves the processor too
# few loads in flight to keep memory busy.
_STREAM_LEAD = 6144


class Blocks(NamedTuple):
    bits: int
    size: int
    has_zeros: bool

    @property
    def lines(self) -> int:
        return self.size * self.bits // 32


@dataclass(frozen=True)
class BlockGemm(gemm.Gemm):
    """Its tables are the scales and perhaps the zero points, in panels of their own."""

    blocks: Blocks = field(kw_only=True)

    @override
    def _rows(
        self,
        m: gemm.Code,
        place: gemm.Place,
        sums: list[Vec],
        rows: list[Pointer],
        panel: Pointer,
        prefetch: Prefetch,
    ) -> tuple[list[Vec], Pointer]:
        f, (bits, size, has_zeros), lines = panel.f, self.blocks, self.blocks.lines
        width, vectors, count = self._width(f), self.tile.vectors, m.depth // lines
        # With many rows, the registers are for the parts.
        totals = f.stack(len(sums) * f.lanes, FLOAT32)
        for i, total in enumerate(sums):
            (totals + i * f.lanes).store(total)
        with f.loop(0, count, carry=[prefetch.ahead]) as block:
            scales, *zeros = (x + (place.channel * count + block.index * width) for x in m.tables)
            if self.tile.rows <= gemm.FEW_ROWS and prefetch.lead:
                for table in (scales, *zeros):
                    for at in range(0, width, LINE_BYTES // table.dtype.itemsize):
                        (table + (at + prefetch.lead // (4 * lines))).prefetch(1)
            records = [row + (count * size + block.index * _RECORD) for row in rows]

            def zero_of(v: int) -> Vec:
                return _entries(zeros[0], v) if zeros else f.vec(2 ** (bits - 1), FLOAT32)

            if not (in_integers := isinstance(self.dot, ByteDot)):
                seeds = [f.vec(0, FLOAT32)] * len(rows)
            elif has_zeros:
                seeds = [f.vec(0, INT32)] * len(rows)
            else:
                seeds = [(record.cast(INT32) + 1).broadcast() for record in records]
            parts, reached = microkernel.accumulate(
                [seed for seed in seeds for _ in range(vectors)],
                [row + block.index * size for row in rows],
                panel + block.index * (lines * width),
                f.integer(lines),
                max(
                    n
                    for n in range(1, 9)
                    if lines % n == 0 and (n == 1 or n * self.format.steps <= 8)
                ),
                dot=self.dot,
                format=self.format,
                zero_of=None if in_integers else zero_of,
                prefetch=prefetch._replace(ahead=block.values[0]),
            )
            for i, part in enumerate(parts):
                record, v = records[i // vectors].cast(FLOAT32), i % vectors
                factor, slot = _entries(scales, v), totals + i * f.lanes
                if in_integers:
                    part, factor = part.astype(FLOAT32), factor * record.broadcast()
                    if has_zeros:
                        part = zero_of(v).multiply_add((record + 1).broadcast(), part)
                slot.store(part.multiply_add(factor, slot.load()))
            block.values = [(reached or prefetch).ahead]
        return [(totals + i * f.lanes).load() for i in range(len(sums))], block.values[0]


def _entries(table: Pointer, vector: int) -> Vec:
    y = (table + vector * table.f.lanes).load()
    return BFloat16().decoded(y, 0) if table.dtype == UINT16 else y


class Arguments(NamedTuple, Generic[Ptr, Word]):
    a: Ptr
    a_row: Word
    out: Ptr
    rows: Word
    blocks: Word
    job_rows: Word


@dataclass(frozen=True)
class RoundBlocks(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    """A block's sum is negated: as a float, or with no zero points times the weights' middle."""

    blocks: Blocks

    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        first, size = job * a.job_rows, self.blocks.size
        with f.loop(first, (first + a.job_rows).at_most(a.rows)) as row:
            source, out = a.a + row.index * a.a_row, a.out + row.index * a.blocks * (size + _RECORD)
            with f.loop(0, a.blocks) as block:
                at, record = block.index * size, out + (a.blocks * size + block.index * _RECORD)
                self._block(f, source + at, out + at, record.cast(FLOAT32))

    def _block(self, f: Function, x: Pointer, out: Pointer, record: Pointer) -> None:
        bits, size, has_zeros = self.blocks
        turn = math.gcd(size, _MOST_VECTORS * f.lanes)
        with f.loop(0, size, turn, [x.vec(0).bitcast(INT32)]) as loop:
            # As integers, magnitudes keep their order and NaN is the largest.
            sizes = [
                abs((x + loop.index + at).load()).bitcast(INT32) for at in range(0, turn, f.lanes)
            ]
            loop.values = [combined(Vec.maximum, [*sizes, *loop.values])]
        peak = loop.values[0].across_lanes(Vec.maximum).bitcast(FLOAT32)
        factor = (peak > 2.0**-120).select(127.0 / peak, x.vec(0))
        with f.loop(0, size, turn, [f.vec(0, INT32)]) as loop:
            for at in range(0, turn, f.lanes):
                whole = levels.nearest((x + loop.index + at).load() * factor)
                order = (i - i % 8 + _EVEN_THEN_ODD[i % 8] for i in range(f.lanes))
                stored = whole.shuffled(whole, order) if bits == 4 else whole
                (out + loop.index + at).store(stored.astype(INT8))
                loop.values = [loop.values[0] - whole]
        total = loop.values[0].across_lanes(Vec.__add__)
        record.store_first(peak * (1 / 127))
        (record + 1).store_first(
            total.astype(FLOAT32) if has_zeros else (total << bits - 1).bitcast(FLOAT32)
        )


def gains_by_rounding(program: Program, blocks: Blocks) -> bool:
    """Whether the target has a dot for the levels and signed bytes."""
    return dots.sign_of_partner(program.target, *_as_factor(program, blocks)) is True


def _as_factor(program: Program, blocks: Blocks) -> tuple[bool, int]:
    """Whether the levels count as signed, which nibbles may, and the largest."""
    return blocks.bits == 4 and program.target.dot == "sdot", 2**blocks.bits - 1


def rounded(program: Program, a: View, blocks: Blocks) -> View:
    """`a` is a matrix of whole blocks, with contiguous rows."""
    rows, count = a.shape[0], a.shape[1] // blocks.size
    out, cost = program.new((rows, count * (blocks.size + _RECORD)), INT8), a.size * MOVE_COST
    job_rows = even_share(rows, ceil_div(rows, program.wanted_jobs(cost)))
    arguments = Arguments(a, a.strides[0], out, rows, count, job_rows)
    lanes = math.gcd(blocks.size, max(program.target.lanes, len(_EVEN_THEN_ODD)))
    program.launch(
        RoundBlocks(blocks), arguments, lanes=lanes, jobs=ceil_div(rows, job_rows), cost=cost
    )
    return out


def multiply(
    program: Program,
    a: View,
    blocks: Blocks,
    operands: list[tuple[View, bool, str]],
    bias: View,
    destination: Destination,
) -> None:
    """`a` is floats, or `rounded`. `operands` are the levels and tables, each with whether
    it is a weight, and its encoding."""
    target, rows, ((b, is_weight, _), *tables) = program.target, a.shape[0], operands
    columns, count = b.shape[:2]
    dot, format = Dot(), Format()
    if a.dtype == INT8:
        dot = ByteDot(_as_factor(program, blocks)[0])
    if a.dtype != INT8 or blocks.bits == 4:
        format = Nibbles() if a.dtype == INT8 else LevelsAsFloats(blocks.bits)
    tile = fitted(tiling.choose_tile(target, FLOAT32, rows, columns), target, dot, format)
    width, lines, order = tile.vectors * target.lanes, count * blocks.lines, (0, 1, 3, 2)
    if not is_weight:
        b = View.whole(elementwise.stored(program, b).buffer, (columns, lines))._replace(
            dtype=INT32
        )
    words = RightSide(b, is_weight, (1, 1, columns, lines), order, "int32")
    (panels,) = packed(program, words, INT32, width, lines)
    sides = (
        narrowest(target, RightSide(x, is_known, (1, 1, columns, count), order, encoding), FLOAT32)
        for x, is_known, encoding in tables
    )
    Product(
        LeftSide(a, 1, rows, gemm.Strides(0, a.strides[0], 0, columns, 0)),
        panels,
        columns,
        tile,
        bias,
        destination,
        dot,
        format,
        partial(BlockGemm, blocks=blocks),
        tuple(part for side, own, _ in sides for part in packed(program, side, own, width, count)),
        _STREAM_LEAD if tile.rows <= gemm.FEW_ROWS and target.prefetches else 0,
    ).launch(program)
