"""The microkernel: one tile of `a @ b`, held in registers. Products and attention share it.

    for k in range(0, depth, dot.depth):        # 1 for floats, 4 for bytes
        for r in range(tile.rows):
            for v in range(tile.vectors):
                accumulators[r][v] += dot(broadcast(a[r, k]), format.decoded(panel[k, v]))

`b` is packed into panels of shape [lines, tile.vectors * lanes], so this loop reads it in order.
With AVX2 and float32 a tile is 6 by 16: twelve accumulators, two vectors of the panel and one
broadcast fill 15 of the 16 registers. In BLIS's words, that is MR = 6 and NR = 16.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from kernelry_cpu.kernels.products.arithmetic import MULTIPLY_ADD, PLAIN, Dot, Format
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
    lines: Int,
    unroll: int,
    *,
    dot: Dot = MULTIPLY_ADD,
    format: Format = PLAIN,
    zero_of: Callable[[int], Vec] | None = None,
    prefetch: Prefetch | None = None,
    sets: int = 1,
    may_be_empty: bool = False,
) -> tuple[list[Vec], Prefetch | None]:
    """The accumulators, row by row, after `lines` of the panel, and how far the prefetch has come.

    The lines are rounded up to `unroll`, and take turns with `sets` of accumulators. `zero_of`
    gives what to subtract from each vector of a line.
    """
    f, size = panel.f, len(accumulators)
    vectors, itemsize = size // len(rows), panel.dtype.itemsize
    width, cursors = vectors * f.lanes, [panel, prefetch.ahead] if prefetch else [panel]
    rows = [row.opaque() for row in rows]
    carried = [*cursors, *accumulators, *[accumulators[0].like(0)] * (size * (sets - 1))]
    with f.loop(0, lines, unroll, carried, may_skip=may_be_empty) as loop:
        (line, *ahead), sums = loop.values[: len(cursors)], loop.values[len(cursors) :]
        done = loop.index * (dot.depth * format.steps)
        factors = [dot.factors(row + done, unroll * format.steps) for row in rows]
        for u, step in product(range(unroll), range(format.steps)):
            if not step:
                stored = [(line + (u * vectors + v) * f.lanes).load() for v in range(vectors)]
            decoded = (format.decoded(y, step) for y in stored)
            loaded = [dot.weights(y - zero_of(v) if zero_of else y) for v, y in enumerate(decoded)]
            if prefetch and not step:
                for at in range(0, width if prefetch.lead else 0, LINE_BYTES // itemsize):
                    (line + (u * width + at + prefetch.lead // itemsize)).prefetch(1)
                for _ in range(u, prefetch.a_turn, unroll):
                    ahead[0].prefetch(2)
                    ahead[0] += prefetch.pace
            for r, x in enumerate(map(next, factors)):
                for i, y in enumerate(loaded, u % sets * size + r * vectors):
                    sums[i] = dot.step(x, y, sums[i])
        loop.values = [line + unroll * width, *ahead, *sums]
    sums = loop.values[len(cursors) :]
    totals = [reduce(Vec.__add__, sums[i::size]) for i in range(size)]
    return totals, prefetch and prefetch._replace(ahead=loop.values[1])
