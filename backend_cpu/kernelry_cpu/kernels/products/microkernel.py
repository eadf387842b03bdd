"""The microkernel: one tile of `a @ b`, held in registers. Products and attention share it.

    for k in range(depth):
        for r in range(tile.rows):
            for v in range(tile.vectors):
                accumulators[r][v] += broadcast(a[r, k]) * panel[k, v]

`b` is packed into panels of shape [depth, tile.vectors * lanes], so this loop reads it in order.
With AVX2 and float32 a tile is 6 by 16: twelve accumulators, two vectors of the panel and one
broadcast fill 15 of the 16 registers. In BLIS's words, that is MR = 6 and NR = 16.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import LINE_BYTES
from kernelry_cpu.simd.values import Int
from kernelry_cpu.simd.vectors import Vec


class Prefetch(NamedTuple):
    """What to ask the caches for on the way."""

    # The next panel is fetched from here on, at addresses `pace` elements apart.
    ahead: Pointer
    pace: Int
    a_turn: int
    # In bytes: how far ahead to fetch the tile's own panel, if at all.
    lead: int


def accumulate(
    accumulators: list[Vec],
    rows: Sequence[Pointer],
    panel: Pointer,
    depth: Int,
    unroll: int,
    *,
    prefetch: Prefetch | None = None,
    sets: int = 1,
    may_be_empty: bool = False,
) -> tuple[list[Vec], Prefetch | None]:
    """The accumulators, row by row, after `depth` steps, and how far the prefetch has come.

    The depth is rounded up to `unroll`. Those steps take turns with `sets` of accumulators.
    """
    f, size = panel.f, len(accumulators)
    vectors, itemsize = size // len(rows), panel.dtype.itemsize
    width, cursors = vectors * f.lanes, [panel, prefetch.ahead] if prefetch else [panel]
    rows = [row.opaque() for row in rows]
    carried = [*cursors, *accumulators, *[panel.vec(0)] * (size * (sets - 1))]
    with f.loop(0, depth, unroll, carried, may_skip=may_be_empty) as loop:
        (line, *ahead), sums = loop.values[: len(cursors)], loop.values[len(cursors) :]
        factors = [(row + loop.index).broadcasts(unroll) for row in rows]
        for u in range(unroll):
            loaded = [(line + (u * vectors + v) * f.lanes).load() for v in range(vectors)]
            if prefetch:
                for at in range(0, width if prefetch.lead else 0, LINE_BYTES // itemsize):
                    (line + (u * width + at + prefetch.lead // itemsize)).prefetch(1)
                for _ in range(u, prefetch.a_turn, unroll):
                    ahead[0].prefetch(2)
                    ahead[0] += prefetch.pace
            for r, x in enumerate(map(next, factors)):
                for i, y in enumerate(loaded, u % sets * size + r * vectors):
                    sums[i] = x.multiply_add(y, sums[i])
        loop.values = [line + unroll * width, *ahead, *sums]
    sums = loop.values[len(cursors) :]
    totals = [reduce(Vec.__add__, sums[i::size]) for i in range(size)]
    return totals, prefetch and prefetch._replace(ahead=loop.values[1])
