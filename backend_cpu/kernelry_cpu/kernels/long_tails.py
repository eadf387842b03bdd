"""A long tail is a pass of its own over results that were just stored, and are still in the cache.

That writes its code once, and lets several vectors share the wait for each of its steps.
"""

from kernelry_cpu.kernels.folds import each_vector
from kernelry_cpu.kernels.formulas import Tail
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Condition, Int


def early(tail: Tail) -> Tail:
    """What to apply to results as they leave the registers."""
    return tail if tail.is_short else Tail()


def finish(
    f: Function,
    a: Arguments,
    tail: Tail,
    rows: tuple[Int, Int],
    row_size: Int,
    start: Int,
    channel: Int,
    columns: Int,
    ragged: bool,
) -> None:
    """Apply what `early` left out to some columns of `a.out`. They begin at `start` in row 0."""
    if tail.is_short:
        return
    with f.loop(*rows, tail.formula.abreast) as block:
        # Rows past the end repeat the last one, which is safe since all are read before any write.
        picked = [(block.index + i).at_most(rows[1] - 1) for i in range(tail.formula.abreast)]
        starts = [start + row * row_size for row in picked]
        outs = [a.out + (at + row * a.out_gap) for at, row in zip(starts, picked, strict=True)]

        def vectors(column: Int, mask: Condition | None) -> None:
            results = [
                tail.apply((out + column).load(mask), a.tail, at + column, channel + column, mask)
                for at, out in f.in_step(zip(starts, outs, strict=True))
            ]
            for out, y in zip(outs, results, strict=True):
                (out + column).store(y, mask)

        if ragged:
            each_vector(f, columns, vectors)
        else:
            with f.loop(0, columns, f.lanes) as loop:
                vectors(loop.index, None)
