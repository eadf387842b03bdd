"""How a loop walks its views: in tiles of a few rows, one vector wide.

`traversal_of` picks the two axes of the tiles, and says how a tile lies in each view:

    out = x + bias      1 row of a vector each; `x` is read as "rows", and a scalar is "fixed"
    out = x.T           as many rows as lanes; `x` is read as "columns", and turned in registers
    out = rgb[..., ::-1]  3 rows, along the pixels; `out` is interleaved, which is "columns" too
    out = x[::3]        `x` is "scattered", and read one element at a time
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, Literal, NamedTuple

from kernelry_cpu.program.jobs import ceil_div
from kernelry_cpu.program.lengths import Length, hint, is_free, reaches, same
from kernelry_cpu.program.views import Axis, View
from kernelry_cpu.simd import shuffles
from kernelry_cpu.simd.abi import Ptr, Word
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Int
from kernelry_cpu.simd.vectors import Vec

Access = Literal["fixed", "rows", "columns", "scattered"]
# The most rows that are worth interleaving, short of a square tile.
_FEW = 4


class Traversal(NamedTuple):
    """The last two axes are the tiles' rows and columns. The first view is the result."""

    axes: list[Axis]
    height: int
    accesses: tuple[Access, ...]


def traversal_of(axes: list[Axis], lanes: int) -> Traversal:
    """`axes` has at least one axis."""
    nothing = (1, (0,) * len(axes[0][1]))
    *outer, inner = sorted(axes, key=lambda axis: -abs(hint(axis[1][0])))
    longest = max(outer, key=lambda axis: (hint(axis[0]), *map(hint, axis[1])), default=nothing)
    # A few channels become the rows of a tile, and a long axis fills the lanes.
    if (
        not is_free(inner[0])
        and inner[0] <= _FEW
        and inner[0] < lanes
        and reaches(longest[0], lanes)
    ):
        columns = outer[-1] if hint(outer[-1][0]) >= lanes else longest
        others = [axis for axis in outer if axis is not columns]
        return Traversal([*others, inner, columns], inner[0], _accesses(inner, columns, lanes))
    # Every view is contiguous or constant along the innermost axis.
    if same(inner[1][0], 1) and set(inner[1]) <= {0, 1}:
        # Out of order only if the innermost loop but one would be too short to pay for a job.
        rows = longest if not outer or hint(outer[-1][0] * inner[0]) < 1024 else outer[-1]
        others = [axis for axis in outer if axis is not rows]
        return Traversal([*others, rows, inner], 1, tuple([ALONG[s] for s in inner[1]]))
    # Some view is strided, and a longer axis would fill the lanes better.
    if hint(inner[0]) < min(lanes, hint(longest[0])):
        outer, inner = [inner if axis is longest else axis for axis in outer], longest
    # The rows come from the axis along which a strided view is contiguous, else the longest.
    strided = [i for i, stride in enumerate(inner[1]) if stride not in ALONG]
    outer.sort(key=lambda axis: (any(same(axis[1][i], 1) for i in strided), hint(axis[0])))
    rows = outer[-1] if outer else nothing
    height = lanes if reaches(rows[0], lanes) else 1 if is_free(rows[0]) else rows[0]
    accesses = _accesses((height, rows[1]), inner, lanes)
    if "scattered" in accesses or _FEW < height < lanes:
        height, accesses = 1, _accesses(nothing, inner, lanes)
    return Traversal([*outer[:-1], rows, inner], height, accesses)


ALONG: dict[Length, Access] = {0: "fixed", 1: "rows"}


def _accesses(rows: Axis, columns: Axis, lanes: int) -> tuple[Access, ...]:
    def access(row_stride: Length, stride: Length) -> Access:
        if not reaches(columns[0], lanes):
            return "scattered"
        packed = same(row_stride, 1) and rows[0] in {lanes, stride}
        return ALONG.get(stride, "columns" if packed else "scattered")

    return tuple(map(access, rows[1], columns[1]))


class Grid(NamedTuple, Generic[Ptr, Word]):
    """Views walked in step, the result first. A job is a block of the last two axes."""

    views: Sequence[Ptr]
    lengths: Sequence[Word]
    # For each axis, each view's.
    strides: Sequence[Sequence[Word]]
    job_rows: Word
    job_columns: Word
    row_blocks: Word
    column_blocks: Word


def grid_of(
    views: Sequence[View], axes: Sequence[Axis], job_rows: Length, job_columns: Length
) -> tuple[Grid[View, Length], Length]:
    """With its number of jobs."""
    lengths, strides = zip(*axes, strict=True)
    blocks = ceil_div(lengths[-2], job_rows), ceil_div(lengths[-1], job_columns)
    jobs = math.prod(lengths[:-2]) * math.prod(blocks)
    return Grid(views, lengths, strides, job_rows, job_columns, *blocks), jobs


class Block:
    """The code that finds a job's part of a grid, and walks down its rows."""

    def __init__(self, grid: Grid[Pointer, Int], job: Int) -> None:
        job, column_block = divmod(job, grid.column_blocks)
        job, row_block = divmod(job, grid.row_blocks)
        starts, self._grid, self.width = grid.views, grid, grid.lengths[-1]
        for length, strides in zip(grid.lengths[-3::-1], grid.strides[-3::-1], strict=True):
            job, index = divmod(job, length)
            starts = [start + index * s for start, s in zip(starts, strides, strict=True)]
        self._starts, self._first_row = starts, row_block * grid.job_rows
        self.first = column_block * grid.job_columns
        self.end = (self.first + grid.job_columns).at_most(self.width)
        # The last tile of a row steps back to this column, and repeats some elements.
        self.last_tile = (self.width - job.f.lanes).at_least(0)

    def cursors(self, accesses: Sequence[Access], height: int) -> list["TileCursor"]:
        return [
            TileCursor(self.width.f, access, height, (row_stride, stride), self.width)
            for access, row_stride, stride in zip(accesses, *self._grid.strides[-2:], strict=True)
        ]

    @contextmanager
    def rows(self, height: int) -> Iterator[list[Pointer]]:
        """A loop that gives the start of a row of tiles in each view."""
        grid, first, count = self._grid, self._first_row, self._grid.lengths[-2]
        with first.f.loop(first, (first + grid.job_rows).at_most(count), height) as row:
            top = row.index.at_most(count - height)
            yield [start + top * s for start, s in zip(self._starts, grid.strides[-2], strict=True)]


class TileCursor:
    """The code that reads or writes tiles of one view."""

    def __init__(
        self, f: Function, access: Access, height: int, strides: tuple[Int, Int], width: Int
    ) -> None:
        """`strides` are those of the rows and of the columns, of which there are `width`."""
        self._access, self._height, self._lanes = access, height, f.lanes
        self._row_stride, self._stride = strides
        if access == "scattered":
            # In a row that is shorter than a vector, the spare lanes repeat its last element.
            self._apart = [(width - 1).at_most(lane) * self._stride for lane in range(f.lanes)]

    def load(self, row: Pointer, column: Int) -> list[Vec]:
        starts = self._starts(row, column)
        if self._access == "fixed":
            return [start.broadcast() for start in starts]
        if self._access == "scattered":
            return [shuffles.gathered([start + at for at in self._apart]) for start in starts]
        vectors = [start.load() for start in starts]
        return shuffles.transposed(vectors, self._lanes) if self._access == "columns" else vectors

    def store(self, row: Pointer, column: Int, tile: list[Vec]) -> None:
        if self._access == "columns":
            tile = shuffles.transposed(tile, self._height)
        for start, vector in zip(self._starts(row, column), tile, strict=True):
            if self._access == "scattered":
                shuffles.scatter(vector, [start + at for at in self._apart])
            else:
                start.store(vector)

    def _starts(self, row: Pointer, column: Int) -> list[Pointer]:
        step: Int | int = self._row_stride
        if self._access == "columns":
            step = self._stride if self._height == self._lanes else self._lanes
        if self._access != "fixed":
            row += column if self._access == "rows" else column * self._stride
        starts = [row]
        while len(starts) < self._height:
            starts.append(starts[-1] + step)
        return starts
