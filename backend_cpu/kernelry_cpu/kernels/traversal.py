"""How an elementwise loop walks its views: in tiles of a few rows, one vector wide."""

from typing import Literal, NamedTuple

from kernelry_cpu.kernels.views import Shape
from kernelry_cpu.simd import shuffles
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.values import Int, Pointer, Vec

# How a tile lies in a view: each row is one float, or a vector; the columns are packed in whole
# vectors; or the floats are apart.
Access = Literal["fixed", "rows", "columns", "scattered"]
# A length, and each view's stride.
Axis = tuple[int, Shape]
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
    *outer, inner = sorted(axes, key=lambda axis: -abs(axis[1][0]))
    longest = max(outer, default=nothing)
    if inner[0] <= _FEW and inner[0] < lanes <= longest[0]:
        columns = outer[-1] if outer[-1][0] >= lanes else longest
        outer.remove(columns)
        return Traversal([*outer, inner, columns], inner[0], _accesses(inner, columns, lanes))
    if inner[1][0] == 1 and set(inner[1]) <= {0, 1}:
        # Out of order only if the innermost loop but one would be too short to pay for a job.
        rows = longest if not outer or outer[-1][0] * inner[0] < 1024 else outer[-1]
        others = [axis for axis in outer if axis is not rows]
        return Traversal([*others, rows, inner], 1, tuple([_ALONG[s] for s in inner[1]]))
    if inner[0] < min(lanes, longest[0]):
        outer[outer.index(longest)], inner = inner, longest
    # The rows come from the axis along which a strided view is contiguous, else the longest.
    strided = [i for i, stride in enumerate(inner[1]) if stride not in (0, 1)]
    outer.sort(key=lambda axis: (any(axis[1][i] == 1 for i in strided), axis[0]))
    rows = outer[-1] if outer else nothing
    height = min(rows[0], lanes)
    accesses = _accesses((height, rows[1]), inner, lanes)
    if "scattered" in accesses or _FEW < height < lanes:
        height, accesses = 1, _accesses(nothing, inner, lanes)
    return Traversal([*outer[:-1], rows, inner], height, accesses)


_ALONG: dict[int, Access] = {0: "fixed", 1: "rows"}


def _accesses(rows: Axis, columns: Axis, lanes: int) -> tuple[Access, ...]:
    def access(row_stride: int, stride: int) -> Access:
        if columns[0] < lanes:
            return "scattered"
        packed = row_stride == 1 and rows[0] in (lanes, stride)
        return _ALONG.get(stride, "columns" if packed else "scattered")

    return tuple(map(access, rows[1], columns[1]))


class TileCursor:
    """The code that reads or writes tiles of one view."""

    def __init__(
        self, f: Function, access: Access, height: int, strides: tuple[Int, Int], width: Int
    ) -> None:
        """`strides` are those of the rows and of the columns, of which there are `width`."""
        self._access, self._height, self._lanes = access, height, f.lanes
        self._row_stride, self._stride = strides
        if access == "scattered":
            # In a row that is shorter than a vector, the spare lanes repeat its last float.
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
