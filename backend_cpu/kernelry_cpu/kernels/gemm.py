"""The register tile behind every matrix product and convolution.

The right-hand matrix is packed into panels as wide as the tile. A convolution is the same tile
with a pointer for each row and tap of the window, or to zeros where the tap lies in the padding.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelry_cpu.kernels.formulas import Tail
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.targets import LINE_FLOATS, Tile
from kernelry_cpu.simd.values import Condition, Int, Pointer, Value, Vec

# The most rows in a job of a convolution: their positions are kept on the stack.
MAX_WINDOW_ROWS = 448
_POSITION_WORDS = 3
Range = tuple[Int, Int]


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
        (first_row, end_row), width = row_range, self.tile.vectors * f.lanes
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
            seed = a.bias + channel
            if self.ragged:
                whole_seed = f.stack(width)
                for v, mask in enumerate(self._masks(f, a.columns - column)):
                    (whole_seed + v * f.lanes).store((seed + v * f.lanes).load(mask))
                seed = whole_seed
            ahead = panel + a.total_depth * width
            start = batch * a.out_batch + column
            for height, span in ((tall, (first_row, middle)), (short, (middle, end_row))):
                with f.loop(*span, height, [ahead], may_skip=True) as rows:
                    indices = [rows.index + r for r in range(height)]
                    if height == short:
                        # Rows past the end repeat the last one, so there is no edge case.
                        indices[1:] = [index.at_most(end_row - 1) for index in indices[1:]]
                    sums = [(seed + v * f.lanes).load() for v in range(self.tile.vectors)] * height
                    state = _Sums(panel, rows.values[0], sums)
                    if positions is None:
                        sources = [source + index * a.a_row for index in indices]
                        state = self._accumulate(f, a.total_depth, sources, pace, state)
                    else:
                        here = positions.words_on((rows.index - first_row) * _POSITION_WORDS)
                        state = self._taps(f, a, source, here, pace, state)
                    rows.values = [state.ahead]
                    self._finish(f, a, state.sums, indices, start, channel, a.columns - column)
                (ahead,) = rows.values

    def _prefetches(self, f: Function) -> int:
        """In a turn of the inner loop. They can bring a panel in the time of two tiles."""
        return -(-self.unroll * self.tile.vectors * f.lanes // (2 * LINE_FLOATS))

    def _masks(self, f: Function, remaining: Int | None) -> list[Condition | None]:
        starts = range(0, self.tile.vectors * f.lanes, f.lanes)
        return [None if remaining is None else (remaining - s).first_lanes() for s in starts]

    def _accumulate(
        self, f: Function, depth: Int, sources: list[Pointer], pace: Int, state: "_Sums"
    ) -> "_Sums":
        vectors, prefetches = self.tile.vectors, self._prefetches(f) * f.target.prefetches
        with f.loop(0, depth, self.unroll, state.flat()) as loop:
            panel, ahead, *sums = loop.values
            rows = [(source + loop.index).broadcasts(self.unroll) for source in sources]
            for u in range(self.unroll):
                weights = [(panel + (u * vectors + v) * f.lanes).load() for v in range(vectors)]
                for _ in range(u, prefetches, self.unroll):
                    ahead.prefetch(2)
                    ahead += pace
                for r, x in enumerate(map(next, rows)):
                    for v, weight in enumerate(weights):
                        sums[r * vectors + v] = x.multiply_add(weight, sums[r * vectors + v])
            loop.values = [panel + self.unroll * vectors * f.lanes, ahead, *sums]
        return _Sums.of(loop.values)

    def _positions(self, f: Function, a: Arguments, first: Int, end: Int) -> Pointer:
        """For each row of the job: the offset, top and left of its window in the image."""
        table = f.stack((MAX_WINDOW_ROWS + 2 * self.tile.rows) * _POSITION_WORDS * 2)
        line, x = divmod(first, a.out_size[1])
        image, y = divmod(line, a.out_size[0])
        zero = f.integer(0)
        with f.loop(0, end - first + self.tile.rows - 1, carry=[image, y, x]) as loop:
            image, y, x = loop.values
            top, left = y * a.strides[0] - a.padding[0], x * a.strides[1] - a.padding[1]
            entry = table.words_on(loop.index * _POSITION_WORDS)
            entry[0] = ((image * a.size[0] + top) * a.size[1] + left) * a.a_row
            if self.rows == "padded window":
                entry[1], entry[2] = top, left
            # Rows past the end stay on the last one.
            x += (first + loop.index + 1 < end).select(f.integer(1), zero)
            new_line = x.equals(a.out_size[1])
            y = new_line.select(y + 1, y)
            new_image = y.equals(a.out_size[0])
            image = new_image.select(image + 1, image)
            loop.values = [image, new_image.select(zero, y), new_line.select(zero, x)]
        return table

    def _taps(
        self,
        f: Function,
        a: Arguments,
        image: Pointer,
        positions: Pointer,
        pace: Int,
        state: "_Sums",
    ) -> "_Sums":
        zero, height = f.integer(0), len(state.sums) // self.tile.vectors
        with f.loop(0, a.total_depth, a.depth, [zero, zero, *state.flat()]) as taps:
            down, right, *carried = taps.values
            tap = image + (down * a.size[1] + right) * a.a_row
            sources = []
            for entry in range(0, height * _POSITION_WORDS, _POSITION_WORDS):
                source = tap + positions[entry]
                if self.rows == "padded window":
                    inside = (positions[entry + 1] + down).within(a.size[0])
                    inside &= (positions[entry + 2] + right).within(a.size[1])
                    source = inside.select(source, a.zeros)
                sources.append(source)
            state = self._accumulate(f, a.depth, sources, pace, _Sums.of(carried))
            right += a.dilations[1]
            same_line = right < a.window_width
            down = same_line.select(down, down + a.dilations[0])
            taps.values = [down, same_line.select(right, zero), *state.flat()]
        return _Sums.of(taps.values[2:])

    def _finish(
        self,
        f: Function,
        a: Arguments,
        sums: list[Vec],
        rows: list[Int],
        start: Int,
        channel: Int,
        remaining: Int,
    ) -> None:
        vectors, width = self.tile.vectors, self.tile.vectors * f.lanes

        def store_row(row: Int, values: list[Vec], masks: list[Condition | None]) -> None:
            offset = start + row * a.out_row
            for v, (y, mask) in enumerate(zip(values, masks, strict=True)):
                at = offset + v * f.lanes
                (a.out + at).store(
                    self.tail.apply(y, a.tail, at, channel + v * f.lanes, mask), mask
                )

        def store_tile(whole: bool) -> None:
            masks = self._masks(f, None if whole else remaining)
            if self.tail.is_short and (whole or f.target.free_masks):
                for r, row in enumerate(rows):
                    store_row(row, sums[r * vectors : (r + 1) * vectors], masks)
                return
            spilled = f.stack(len(sums) * f.lanes)
            for i, total in enumerate(sums):
                (spilled + i * f.lanes).store(total)
            with f.loop(rows[0], rows[-1] + 1) as turn:
                line = spilled + (turn.index - rows[0]) * width
                store_row(turn.index, [(line + v * f.lanes).load() for v in range(vectors)], masks)

        if self.ragged and not f.target.free_masks:
            f.either(remaining >= width, store_tile)
        else:
            store_tile(not self.ragged)


class _Sums(NamedTuple):
    """A tile on its way down a panel."""

    panel: Pointer
    # The next address to prefetch.
    ahead: Pointer
    sums: list[Vec]

    def flat(self) -> list[Value]:
        return [self.panel, self.ahead, *self.sums]

    @staticmethod
    def of(flat: list[Any]) -> "_Sums":
        return _Sums(flat[0], flat[1], flat[2:])
