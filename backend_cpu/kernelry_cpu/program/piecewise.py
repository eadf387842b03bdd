"""A padded or joined array that is not stored: boxes, each of which is a view of something else.

`pad(x, 1)` for `x` of length 4 has three pieces: a zero at 0, `x` at 1 and a zero at 5. Its slice
`[:-2]` keeps the first zero and `x[:3]`. A formula over such arrays runs once for each cell of the
grid that their borders draw, and within a cell it reads plain views.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelry_cpu.program.jobs import ceil_div
from kernelry_cpu.program.lengths import Length, larger, smaller
from kernelry_cpu.program.views import Shape, View
from kernelry_cpu.simd.elements import DType


class Piece(NamedTuple):
    start: Shape
    view: View


class Piecewise(NamedTuple):
    """The pieces cover the shape once, and none is empty."""

    shape: Shape
    pieces: tuple[Piece, ...]

    @property
    def dtype(self) -> DType:
        return self.pieces[0].view.dtype

    @property
    def size(self) -> Length:
        return math.prod(self.shape)

    def borders(self, axis: int) -> set[Length]:
        return {piece.start[axis] for piece in self.pieces}

    def places_in(self, out: View) -> Iterator[tuple[View, View]]:
        """Each piece's part of `out`, which has the same shape, and the piece."""
        return ((out.sliced(start, view.shape), view) for start, view in self.pieces)

    def transposed(self, perm: Sequence[int]) -> "Piecewise":
        def moved(shape: Shape) -> Shape:
            return tuple(shape[axis] for axis in perm)

        pieces = (Piece(moved(start), view.transposed(perm)) for start, view in self.pieces)
        return Piecewise(moved(self.shape), tuple(pieces))

    def sliced(self, begin: Shape, size: Shape, steps: Shape | None = None) -> "View | Piecewise":
        """`size` has elements. A slice that lies within one piece is a view."""
        steps, pieces = steps or (1,) * len(size), []
        for start, view in self.pieces:
            spans = list(map(_span, start, view.shape, begin, size, steps))
            if all(count > 0 for _, _, count in spans):
                at, own, counts = zip(*spans, strict=True)
                pieces.append(Piece(at, view.sliced(own, counts, steps)))
        return pieces[0].view if len(pieces) == 1 else Piecewise(size, tuple(pieces))


def _span(
    start: Length, length: Length, begin: Length, size: Length, step: Length
) -> tuple[Length, Length, Length]:
    """Where a slice first meets a piece, counted in each of them, and for how many elements."""
    near, far = (start, start + length - 1)[:: 1 if step > 0 else -1]
    first, last = larger(0, ceil_div(near - begin, step)), smaller(size - 1, (far - begin) // step)
    return first, begin + first * step - start, last - first + 1


def pieces_of(part: View | Piecewise, start: Shape) -> list[Piece]:
    """Those of `part`, when it lies at `start` within something larger."""
    if isinstance(part, View):
        return [Piece(start, part)] if part.size else []
    return [Piece(tuple(map(operator.add, start, at)), view) for at, view in part.pieces]


def padded(x: View | Piecewise, paddings: Sequence[tuple[Length, Length]], fill: View) -> Piecewise:
    """`fill` is one element."""
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, paddings, strict=True))
    inside, pieces = tuple(before for before, _ in paddings), []
    for axis, (before, after) in enumerate(paddings):
        for at, length in ((0, before), (before + x.shape[axis], after)):
            start = (*inside[:axis], at, *[0] * (len(shape) - axis - 1))
            border = fill.broadcast((*x.shape[:axis], length, *shape[axis + 1 :]))
            pieces += pieces_of(border, start)
    return Piecewise(shape, (*pieces, *pieces_of(x, inside)))
