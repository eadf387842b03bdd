"""Loops along a row of elements, for kernels that reduce it or rewrite it."""

from collections.abc import Callable

from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.values import Condition, Int, IntLike
from kernelry_cpu.simd.vectors import Vec

Combine = Callable[[Vec, Vec], Vec]
# A function of a vector's offset in the row, and of its mask if it is not whole.
Term = Callable[[Int, Condition | None], Vec]
# Sums are taken in blocks of blocks of this many terms, to keep rounding errors small.
_BLOCK = 64


def combined(combine: Combine, terms: list[Vec]) -> Vec:
    """In pairs, so that few steps wait for another."""
    half = len(terms) // 2
    if not half:
        return terms[0]
    return combine(combined(combine, terms[:half]), combined(combine, terms[half:]))


def fold_row(
    length: Int, term: Term, combine: Combine, neutral: Vec, ways: int = 1, levels: int = 0
) -> Vec:
    """The terms of a row combined, in every lane.

    A turn takes `ways` vectors, and there are `levels` of blocks above the innermost loop.
    """
    f = length.f
    turn = ways * f.lanes

    def blocks(start: IntLike, stop: Int, level: int) -> Vec:
        step = turn * _BLOCK**level
        with f.loop(start, stop, step, [neutral], may_skip=level == levels) as loop:
            if level:
                part = blocks(loop.index, (loop.index + step).at_most(stop), level - 1)
            else:
                offsets = f.interleaved(range(0, turn, f.lanes))
                part = combined(combine, [term(loop.index + at, None) for at in offsets])
            loop.values = [combine(loop.values[0], part)]
        total: Vec = loop.values[0]
        return total

    done, whole = length // turn * turn, length // f.lanes * f.lanes
    totals = [blocks(0, done, levels)]
    if ways > 1:
        with f.loop(done, whole, f.lanes, totals, may_skip=True) as rest:
            rest.values = [combine(rest.values[0], term(rest.index, None))]
        totals = rest.values
    with f.loop(whole, length, f.lanes, totals, may_skip=True) as last:
        mask = (length - whole).first_lanes()
        last.values = [combine(last.values[0], mask.select(term(whole, mask), neutral))]
    total: Vec = last.values[0]
    return total.across_lanes(combine)


def each_vector(f: Function, length: Int, body: Callable[[Int, Condition | None], object]) -> None:
    whole = length // f.lanes * f.lanes
    with f.loop(0, whole, f.lanes, may_skip=True) as loop:
        body(loop.index, None)
    with f.when(whole < length):
        body(whole, (length - whole).first_lanes())
