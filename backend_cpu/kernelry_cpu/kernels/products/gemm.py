"""The loops around the microkernel, for every matrix product and convolution.

    for panel in the job's columns:         # [depth, width], packed
        for tile in the job's rows:
            accumulators = bias
            for tap in window:              # a convolution only
                accumulators += microkernel(a[tile, tap], panel[tap])
            out[tile, panel] = epilogue(accumulators)

A convolution copies no patches. For each tap, each row of the tile has a pointer into the image,
or to zeros where the tap lies in the padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Generic, Literal, NamedTuple

from typing_extensions import override

from kernelry_cpu.kernels.epilogue import Epilogue, Output
from kernelry_cpu.kernels.products import microkernel
from kernelry_cpu.kernels.products.arithmetic import MULTIPLY_ADD, PLAIN, Dot, Format
from kernelry_cpu.kernels.products.microkernel import Prefetch
from kernelry_cpu.program.jobs import ceil_div
from kernelry_cpu.program.lengths import Length
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.loops import each_vector
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import LINE_BYTES, Tile
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

# The most rows in a job of a convolution: their positions are kept on the stack.
MAX_WINDOW_ROWS = 448
_POSITION_WORDS = 3
# The height of the tile for a product with no more rows than this.
FEW_ROWS = 2
# In bytes: weights up to this size stay in the second-level cache while rows stream by.
RESIDENT_WEIGHTS = 384 << 10
Range = tuple[Int, Int]
# How the rows of `a` are found.
RowKind = Literal["strided", "window", "padded window"]


class Strides(NamedTuple, Generic[Word]):
    a_batch: Word
    a_row: Word
    out_batch: Word
    out_row: Word
    # From one of the batch to the next, in the bias: a convolution's groups are its batch.
    channel_batch: Word
    # And in a table that has an entry for each column of `b`.
    column_batch: Word = 0  # type: ignore[assignment]
    # And in one that has the sum of each row of `a`.
    sums_batch: Word = 0  # type: ignore[assignment]


class Convolution(NamedTuple, Generic[Ptr, Word]):
    """Pairs are vertical and then horizontal."""

    # The pixels that a line of taps spans.
    window_width: Word
    size: Sequence[Word]
    out_size: Sequence[Word]
    strides: Sequence[Word]
    dilations: Sequence[Word]
    padding: Sequence[Word]
    zeros: Ptr


class Matrices(NamedTuple, Generic[Ptr, Word]):
    a: Ptr
    b: Ptr
    b_batch: Word
    bias: Ptr
    output: Output[Ptr, Word]
    columns: Word
    # In lines of a panel.
    depth: Word
    tap_depth: Word
    strides: Strides[Word]
    convolution: Convolution[Ptr, Word] | None = None
    # What a subclass needs to know of the weights.
    tables: Sequence[Ptr] = ()


class Arguments(NamedTuple, Generic[Ptr, Word]):
    matrices: Matrices[Ptr, Word]
    rows: Word
    job_rows: Word
    job_columns: Word
    row_blocks: Word
    column_blocks: Word


Code = Matrices[Pointer, Int]


class Place(NamedTuple):
    """Where a panel's results go."""

    # The offset of its first column in the first row, and that column's channel.
    start: Int
    channel: Int
    # The columns from that one on.
    remaining: Int
    # Its place in a table of `b`.
    column_of_batch: Int
    batch: Int


@dataclass(frozen=True)
class Gemm(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    """`out = epilogue(a @ b + bias)`. A job is some rows and some panels of one of a batch."""

    tile: Tile
    epilogue: Epilogue
    rows: RowKind
    unroll: int = 1
    # Whether the last panel is narrower than the others.
    ragged: bool = False
    # The target's `panel_lead`, or 0 for panels that stay in the first-level cache.
    lead: int = 0
    dot: Dot = MULTIPLY_ADD
    format: Format = PLAIN

    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        job, column_block = divmod(job, a.column_blocks)
        batch, row_block = divmod(job, a.row_blocks)
        first_row, first_column = row_block * a.job_rows, column_block * a.job_columns
        end_row = (first_row + a.job_rows).at_most(a.rows)
        end_column = (first_column + a.job_columns).at_most(a.matrices.columns)
        self.emit_block(f, a.matrices, batch, (first_row, end_row), (first_column, end_column))

    def emit_block(
        self, f: Function, m: Code, batch: Int, row_range: Range, columns: Range
    ) -> None:
        (first_row, end_row), width, strides = row_range, self._width(f), m.strides
        source = m.a + batch * strides.a_batch
        positions = m.convolution and self._positions(f, m, m.convolution, first_row, end_row)
        tall, short = self.tile.rows, self.tile.fewer_rows
        tiles = (end_row - first_row + (tall - 1)) // tall
        # Tall tiles and then short ones, so that few rows or none are left over: with heights of
        # 6 and 5, 16 rows are 6 + 5 + 5. Each short tile takes one row off the surplus.
        surplus = first_row + tiles * tall - end_row
        middle = first_row + (tiles - surplus // (tall - short)).at_least(0) * tall
        middle = (middle > end_row).select(middle - tall, middle)
        # The next panel comes into the cache at an even pace, which memory can keep up with. Two
        # prefetches a turn can bring it in the time of a few tiles.
        count = min(2, ceil_div(self.unroll * width * m.b.dtype.itemsize, 2 * LINE_BYTES))
        pace = (tiles + (self.unroll * width // count - 1)) // tiles
        # One tile of few rows reads a panel in order, which needs no prefetch.
        count *= f.target.prefetches and tall > FEW_ROWS
        with f.loop(*columns, width) as panels:
            column = panels.index
            panel = m.b + (batch * m.b_batch + column * m.depth)
            channel = batch * strides.channel_batch + column
            own = batch * strides.column_batch + column if m.tables else column
            start = batch * strides.out_batch + column
            place = Place(start, channel, m.columns - column, own, batch)
            seeds, ahead = self._seeds(f, m, place), panel + m.depth * width
            if f.target.panel_lead:
                # The first rows fetched resident weights, so aim at a line that is at hand.
                resident = RESIDENT_WEIGHTS // m.b.dtype.itemsize
                fetched = (first_row > 0) & (m.depth * m.columns <= resident)
                ahead, pace = (
                    fetched.select(seeds.cast(ahead.dtype), ahead),
                    fetched.select(f.integer(0), pace),
                )
            for height, span in ((tall, (first_row, middle)), (short, (middle, end_row))):
                with f.loop(*span, height, [ahead], may_skip=True) as turn:
                    rows = [turn.index + r for r in range(height)]
                    if height == short:
                        # Rows past the end repeat the last one, so there is no edge case.
                        rows[1:] = [row.at_most(end_row - 1) for row in rows[1:]]
                    sums = self._seeded(m, place, seeds, rows)
                    prefetch = Prefetch(turn.values[0], pace, count, self.lead)
                    if positions is None:
                        sources = [source + row * strides.a_row for row in rows]
                        sums, reached = self._rows(m, place, sums, sources, panel, prefetch)
                    else:
                        entries = [positions + row * _POSITION_WORDS for row in rows]
                        sums, reached = self._taps(m, sums, source, entries, panel, prefetch)
                    turn.values = [reached]
                    self._store(f, m, sums, rows, place)
                (ahead,) = turn.values
            self._finish_panel(f, m, row_range, place)

    def _width(self, f: Function) -> int:
        return self.tile.vectors * f.lanes

    def _seeds(self, f: Function, m: Code, place: Place) -> Pointer:
        """What the accumulators of each row start from."""
        bias = m.bias + place.channel
        if not self.ragged:
            return bias
        padded = f.stack(self._width(f), bias.dtype)
        with f.loop(0, self._width(f), f.lanes) as vector:
            mask = (place.remaining - vector.index).first_lanes()
            (padded + vector.index).store((bias + vector.index).load(mask))
        return padded

    def _seeded(self, m: Code, place: Place, seeds: Pointer, rows: list[Int]) -> list[Vec]:
        return [(seeds + v * seeds.f.lanes).load() for v in range(self.tile.vectors)] * len(rows)

    def _rows(
        self,
        m: Code,
        place: Place,
        sums: list[Vec],
        rows: list[Pointer],
        panel: Pointer,
        prefetch: Prefetch,
    ) -> tuple[list[Vec], Pointer]:
        """`_accumulate` over the whole depth of a plain product."""
        return self._accumulate(sums, rows, panel, m.depth, prefetch)

    def _accumulate(
        self, sums: list[Vec], rows: list[Pointer], panel: Pointer, depth: Int, prefetch: Prefetch
    ) -> tuple[list[Vec], Pointer]:
        """The new accumulators, and the next address to prefetch."""
        sets, may_be_empty = 1, self.rows == "padded window"
        if self.tile.rows <= FEW_ROWS:
            # So few accumulators would wait for their own last step.
            sets = min(self.unroll, math.prod(panel.f.target.tiles[0]) // len(sums))
        sums, reached = microkernel.accumulate(
            sums,
            rows,
            panel,
            depth,
            self.unroll,
            dot=self.dot,
            format=self.format,
            prefetch=prefetch,
            sets=sets,
            may_be_empty=may_be_empty,
        )
        return sums, (reached or prefetch).ahead

    def _positions(
        self, f: Function, m: Code, c: Convolution[Pointer, Int], first: Int, end: Int
    ) -> Pointer:
        """For each row from `first` to `end`: the offset, top and left of its window."""
        room = f.stack((MAX_WINDOW_ROWS + self.tile.rows) * _POSITION_WORDS, f.target.word)
        table, width = room + first * -_POSITION_WORDS, c.out_size[1]
        first_line = first // width
        with f.loop(first_line * width, end, width, divmod(first_line, c.out_size[0])) as line:
            image, y = line.values
            top = y * c.strides[0] - c.padding[0]
            start = (image * c.size[0] + top) * c.size[1]
            with f.loop(line.index.at_least(first), (line.index + width).at_most(end)) as row:
                left = (row.index - line.index) * c.strides[1] - c.padding[1]
                entry = table + row.index * _POSITION_WORDS
                entry[0] = (start + left) * m.strides.a_row
                if self.rows == "padded window":
                    entry[1], entry[2] = top, left
            last = (y + 1).equals(c.out_size[0])
            line.values = [last.select(image + 1, image), last.select(f.integer(0), y + 1)]
        return table

    def _taps(
        self,
        m: Code,
        sums: list[Vec],
        image: Pointer,
        positions: list[Pointer],
        panel: Pointer,
        prefetch: Prefetch,
    ) -> tuple[list[Vec], Pointer]:
        f, c, zero = image.f, m.convolution, image.f.integer(0)
        assert c is not None
        with f.loop(0, m.depth, m.tap_depth, [zero, zero, prefetch.ahead, *sums]) as taps:
            down, right, ahead, *sums = taps.values
            tap = image + (down * c.size[1] + right) * m.strides.a_row
            sources, real = [], []
            for entry in positions:
                source = tap + entry[0]
                if self.rows == "padded window":
                    inside = (entry[1] + down).within(c.size[0])
                    inside &= (entry[2] + right).within(c.size[1])
                    source = inside.select(source, c.zeros)
                    real.append(inside)
                sources.append(source)
            # A tap in the padding for every row adds nothing, unless that holds a zero point.
            depth = m.tap_depth
            if real and not m.tables:
                depth = reduce(Condition.__or__, real).select(depth, zero)
            part, prefetch = panel + taps.index * self._width(f), prefetch._replace(ahead=ahead)
            sums, ahead = self._accumulate(sums, sources, part, depth, prefetch)
            right += c.dilations[1]
            same_line = right < c.window_width
            down = same_line.select(down, down + c.dilations[0])
            taps.values = [down, same_line.select(right, zero), ahead, *sums]
        return taps.values[3:], taps.values[2]

    def _store(self, f: Function, m: Code, sums: list[Vec], rows: list[Int], place: Place) -> None:
        width, epilogue, out_row = self._width(f), self.epilogue, m.strides.out_row
        starts, (result, gap, operands) = range(0, width, f.lanes), m.output

        def store(y: Vec, row: Int, column: Int | int, mask: Condition | None) -> None:
            at = place.start + row * out_row + column
            out = result + (place.start + row * (out_row + gap) + column)
            epilogue.store(out, y, operands, at, place.channel + column, mask)

        def store_vectors(masks: dict[int, Condition | None]) -> None:
            for i, total in enumerate(sums):
                row, column = divmod(i * f.lanes, width)
                store(total, rows[row], column, masks[column])

        def store_by_columns() -> None:
            """Masks only the vector that needs it."""
            spilled = f.stack(len(sums) * f.lanes, sums[0].dtype)
            for i, total in enumerate(sums):
                (spilled + i * f.lanes).store(total)

            def store_column(column: Int, mask: Condition | None) -> None:
                with f.loop(rows[0], rows[-1] + 1) as row:
                    y = (spilled + ((row.index - rows[0]) * width + column)).load()
                    store(y, row.index, column, mask)

            each_vector(f, place.remaining, store_column)

        if not self.ragged:
            store_vectors(dict.fromkeys(starts))
        elif f.target.free_masks:
            store_vectors({start: (place.remaining - start).first_lanes() for start in starts})
        else:
            f.either(
                place.remaining >= width,
                lambda whole: store_vectors(dict.fromkeys(starts)) if whole else store_by_columns(),
            )

    def _finish_panel(self, f: Function, m: Code, rows: Range, place: Place) -> None:
        columns = place.remaining.at_most(self._width(f))
        self.epilogue.second_pass(
            m.output, rows, m.strides.out_row, place.start, place.channel, columns, self.ragged
        )
