"""The register tile behind every matrix product and convolution.

The right-hand matrix is packed into panels as wide as the tile. A convolution is the same tile
with a pointer for each row and tap of the window, or to zeros where the tap lies in the padding.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from kernelry_cpu.kernels import long_tails
from kernelry_cpu.kernels.folds import each_vector
from kernelry_cpu.kernels.formulas import Tail
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.targets import LINE_FLOATS, Tile
from kernelry_cpu.simd.values import Condition, Int, Pointer, Value, Vec

# The most rows in a job of a convolution: their positions are kept on the stack.
MAX_WINDOW_ROWS = 448
_POSITION_WORDS = 3
# The height of the tile for a product with no more rows than this.
FEW_ROWS = 2
# In floats: weights up to this size stay in the second-level cache while rows stream by.
RESIDENT_WEIGHTS = 96 << 10
Range = tuple[Int, Int]


class Descent(NamedTuple):
    """A tile on its way down a panel."""

    panel: Pointer
    # The next address to prefetch.
    ahead: Pointer
    sums: list[Vec]

    def flat(self) -> list[Value]:
        return [self.panel, self.ahead, *self.sums]

    @staticmethod
    def of(flat: list[Any]) -> "Descent":
        return Descent(flat[0], flat[1], flat[2:])


class Place(NamedTuple):
    """Where a panel's results go."""

    # The offset of its first column in the first row, and that column's channel.
    start: Int
    channel: Int
    # The columns from that one on.
    remaining: Int


@dataclass(frozen=True)
class Gemm:
    """`out = tail(a @ b + bias)`. A job is some rows and some panels of one of a batch."""

    tile: Tile
    tail: Tail
    unroll: int
    # Whether the last panel is narrower than the others.
    ragged: bool
    # How rows of `a` are found: "strided", by a "window", or by a "padded window".
    rows: str
    # The target's `panel_lead`, or 0 for panels that stay in the first-level cache.
    lead: int = 0

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        job, panel_block = divmod(job, a.panel_blocks)
        batch, row_block = divmod(job, a.row_blocks)
        first_row, first_column = row_block * a.job_rows, panel_block * a.job_columns
        end_row = (first_row + a.job_rows).at_most(a.row_count)
        end_column = (first_column + a.job_columns).at_most(a.columns)
        self.emit_block(f, a, batch, (first_row, end_row), (first_column, end_column))

    def emit_block(
        self, f: Function, a: Arguments, batch: Int, row_range: Range, column_range: Range
    ) -> None:
        (first_row, end_row), width = row_range, self._width(f)
        source = a.a + batch * a.a_batch
        positions = None if self.rows == "strided" else self._positions(f, a, first_row, end_row)
        tall, short = self.tile.rows, self.tile.fewer_rows
        tiles = (end_row - first_row + (tall - 1)) // tall
        # Tall tiles and then short ones, so that few rows or none are left over.
        surplus = first_row + tiles * tall - end_row
        middle = first_row + (tiles - surplus // (tall - short)).at_least(0) * tall
        middle = (middle > end_row).select(middle - tall, middle)
        # The next panel comes into the cache at an even pace, which memory can keep up with.
        pace = (tiles + (self.unroll * width // self._prefetches(f) - 1)) // tiles
        with f.loop(*column_range, width) as columns:
            column = columns.index
            panel = a.b + (batch * a.b_batch + column * a.total_depth)
            channel = batch * a.channel_batch + column
            place = Place(batch * a.out_batch + column, channel, a.columns - column)
            seeds, ahead = self._seeds(f, a, place), panel + a.total_depth * width
            if f.target.panel_lead:
                # The first rows fetched resident weights, so aim at a line that is at hand.
                fetched = (first_row > 0) & (a.total_depth * a.columns <= RESIDENT_WEIGHTS)
                ahead, pace = fetched.select(seeds, ahead), fetched.select(f.integer(0), pace)
            for height, span in ((tall, (first_row, middle)), (short, (middle, end_row))):
                with f.loop(*span, height, [ahead], may_skip=True) as turn:
                    rows = [turn.index + r for r in range(height)]
                    if height == short:
                        # Rows past the end repeat the last one, so there is no edge case.
                        rows[1:] = [row.at_most(end_row - 1) for row in rows[1:]]
                    sums = [(seeds + v * f.lanes).load() for v in range(self.tile.vectors)]
                    tile = Descent(panel, turn.values[0], sums * height)
                    if positions is None:
                        sources = [source + row * a.a_row for row in rows]
                        tile = self._accumulate(f, a.total_depth, sources, pace, tile)
                    else:
                        entries = [positions.words_on(row * _POSITION_WORDS) for row in rows]
                        tile = self._taps(f, a, source, entries, pace, tile)
                    turn.values = [tile.ahead]
                    self._finish(f, a, tile.sums, rows, place)
                (ahead,) = turn.values
            self._finish_panel(f, a, row_range, place)

    def _width(self, f: Function) -> int:
        return self.tile.vectors * f.lanes

    def _prefetches(self, f: Function) -> int:
        """In a turn of the inner loop. They can bring a panel in the time of a few tiles."""
        return min(2, -(-self.unroll * self._width(f) // (2 * LINE_FLOATS)))

    def _seeds(self, f: Function, a: Arguments, place: Place) -> Pointer:
        """What the sums of each row start from."""
        bias: Pointer = a.bias + place.channel
        if not self.ragged:
            return bias
        padded = f.stack(self._width(f))
        with f.loop(0, self._width(f), f.lanes) as vector:
            mask = (place.remaining - vector.index).first_lanes()
            (padded + vector.index).store((bias + vector.index).load(mask))
        return padded

    def _accumulate(
        self, f: Function, depth: Int, sources: list[Pointer], pace: Int, tile: Descent
    ) -> Descent:
        vectors, size, sets = self.tile.vectors, len(tile.sums), 1
        prefetches = self._prefetches(f) if f.target.prefetches else 0
        if self.tile.rows <= FEW_ROWS:
            # So few sums would wait for their own last step, so the steps of a turn take turns
            # with several sets. One tile reads a panel in order, which needs no prefetch.
            sets, prefetches = min(self.unroll, math.prod(f.target.tiles[0]) // size), 0
        sources = [source.opaque() for source in sources]
        carried = [*tile.flat(), *[f.vec(0.0)] * (size * (sets - 1))]
        with f.loop(0, depth, self.unroll, carried, may_skip=self.rows == "padded window") as loop:
            panel, ahead, *sums = loop.values
            rows = [(source + loop.index).broadcasts(self.unroll) for source in sources]
            for u in range(self.unroll):
                weights = [(panel + (u * vectors + v) * f.lanes).load() for v in range(vectors)]
                for at in range(0, self._width(f) if self.lead else 0, LINE_FLOATS):
                    (panel + (u * self._width(f) + at + self.lead)).prefetch(1)
                for _ in range(u, prefetches, self.unroll):
                    ahead.prefetch(2)
                    ahead += pace
                for r, x in enumerate(map(next, rows)):
                    for i, weight in enumerate(weights, u % sets * size + r * vectors):
                        sums[i] = x.multiply_add(weight, sums[i])
            loop.values = [panel + self.unroll * vectors * f.lanes, ahead, *sums]
        panel, ahead, sums = Descent.of(loop.values)
        return Descent(panel, ahead, [reduce(Vec.__add__, sums[i::size]) for i in range(size)])

    def _positions(self, f: Function, a: Arguments, first: Int, end: Int) -> Pointer:
        """For each row from `first` to `end`: the offset, top and left of its window."""
        room = f.stack((MAX_WINDOW_ROWS + self.tile.rows) * _POSITION_WORDS * 2)
        table, width = room.words_on(first * -_POSITION_WORDS), a.out_size[1]
        first_line = first // width
        with f.loop(first_line * width, end, width, divmod(first_line, a.out_size[0])) as line:
            image, y = line.values
            top = y * a.strides[0] - a.padding[0]
            start = (image * a.size[0] + top) * a.size[1]
            with f.loop(line.index.at_least(first), (line.index + width).at_most(end)) as row:
                left = (row.index - line.index) * a.strides[1] - a.padding[1]
                entry = table.words_on(row.index * _POSITION_WORDS)
                entry[0] = (start + left) * a.a_row
                if self.rows == "padded window":
                    entry[1], entry[2] = top, left
            last = (y + 1).equals(a.out_size[0])
            line.values = [last.select(image + 1, image), last.select(f.integer(0), y + 1)]
        return table

    def _taps(
        self,
        f: Function,
        a: Arguments,
        image: Pointer,
        positions: list[Pointer],
        pace: Int,
        tile: Descent,
    ) -> Descent:
        zero = f.integer(0)
        with f.loop(0, a.total_depth, a.depth, [zero, zero, tile.ahead, *tile.sums]) as taps:
            down, right, ahead, *sums = taps.values
            tap = image + (down * a.size[1] + right) * a.a_row
            sources, real = [], []
            for entry in positions:
                source = tap + entry[0]
                if self.rows == "padded window":
                    inside = (entry[1] + down).within(a.size[0])
                    inside &= (entry[2] + right).within(a.size[1])
                    source = inside.select(source, a.zeros)
                    real.append(inside)
                sources.append(source)
            # A tap that lies in the padding for every row adds nothing.
            depth = reduce(Condition.__or__, real).select(a.depth, zero) if real else a.depth
            panel = tile.panel + taps.index * self._width(f)
            _, ahead, sums = self._accumulate(f, depth, sources, pace, Descent(panel, ahead, sums))
            right += a.dilations[1]
            same_line = right < a.window_width
            down = same_line.select(down, down + a.dilations[0])
            taps.values = [down, same_line.select(right, zero), ahead, *sums]
        return Descent(tile.panel, taps.values[2], taps.values[3:])

    def _finish(
        self, f: Function, a: Arguments, sums: list[Vec], rows: list[Int], place: Place
    ) -> None:
        width, tail = self._width(f), long_tails.early(self.tail)
        starts, operands = range(0, width, f.lanes), a.tail[: len(tail.kinds)]

        def store(y: Vec, row: Int, column: Int | int, mask: Condition | None) -> None:
            at = place.start + row * a.out_row + column
            out = a.out + (place.start + row * (a.out_row + a.out_gap) + column)
            out.store(tail.apply(y, operands, at, place.channel + column, mask), mask)

        def store_vectors(masks: dict[int, Condition | None]) -> None:
            for i, total in enumerate(sums):
                row, column = divmod(i * f.lanes, width)
                store(total, rows[row], column, masks[column])

        def store_by_columns() -> None:
            """Masks only the vector that needs it."""
            spilled = f.stack(len(sums) * f.lanes)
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

    def _finish_panel(self, f: Function, a: Arguments, rows: Range, place: Place) -> None:
        columns = place.remaining.at_most(self._width(f))
        long_tails.finish(f, a, self.tail, rows, a.out_row, *place[:2], columns, self.ragged)
