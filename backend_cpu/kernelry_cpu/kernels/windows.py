"""Windows that keep each channel in its lane: pooling, and convolution depthwise or nearly so.

    for block in a line of the result:      # some neighbouring pixels
        table = where each column of the block's windows lies: in the image, or among neutrals
        for channel in range(0, channels, lanes):
            for line in window, for column in table[line]:
                x = load(column + channel)
                accumulators[pixel] += x * filter[line, cell], for each pixel whose window has x

Eight pixels under a window 3 wide share 10 loads a line, and the inner loops know no padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple

import numpy as np
from typing_extensions import override

from kernelry_cpu.kernels.epilogue import Destination, Epilogue, Output
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length, divides, is_free, reaches, typical
from kernelry_cpu.program.program import Program, Step
from kernelry_cpu.program.views import Shape, View
from kernelry_cpu.simd import dots
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import INT32, DType
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int
from kernelry_cpu.simd.vectors import Vec

# A line of a wider window is a loop, and not written out.
_WIDEST_UNROLLED = 7
# Longer lines waste little whatever the size of a block, so one kernel serves them all.
_SHORT_LINE = 32
# The code is written out for each channel of a group.
LARGEST_GROUP = 8
Combine = Literal["weighted", "max", "mean"]


class Arguments(NamedTuple, Generic[Ptr, Word]):
    """Pairs are vertical and then horizontal."""

    x: Ptr
    output: Output[Ptr, Word]
    neutrals: Ptr
    tables: Ptr
    table_size: Word
    size: Sequence[Word]
    image_size: Word
    # In a chain, the image is a ring of a few lines, and this finds a line's place there.
    line_mask: Word
    out_size: Sequence[Word]
    channels: Word
    window: Sequence[Word]
    padding: Sequence[Word]
    stride_y: Word
    dilation_y: Word
    lines: Word
    job_lines: Word
    # The filter and the bias, if it has them.
    weights: Sequence[Ptr]
    # For a filter of levels: the zero points of the image, and of each channel's filter.
    x_zero: Ptr | None
    filter_zeros: Ptr | None


_Code = Arguments[Pointer, Int]


@dataclass(frozen=True)
class Window(Template[Arguments[View, Length], _Code]):
    """A job is some lines of the result."""

    combine: Combine
    epilogue: Epilogue
    pixels: int
    # The cells of a line of the window that are written out, and the horizontal geometry.
    cells: int
    stride: int
    dilation: int
    # Whether the channels end in part of a vector.
    ragged: bool
    # Whether a line of the window takes several turns of `cells`.
    wide: bool
    # How many neighbouring channels are mixed. It divides the lanes.
    group: int = 1

    @property
    def loads(self) -> dict[int, list[tuple[int, int]]]:
        """For each column that a turn reads, the pixels that use it and in which cell."""
        users: dict[int, list[tuple[int, int]]] = {}
        for p in range(self.pixels):
            for k in range(self.cells):
                users.setdefault(p * self.stride + k * self.dilation, []).append((p, k))
        return dict(sorted(users.items()))

    @override
    def emit(self, f: Function, a: _Code, job: Int, thread: Int) -> None:
        first = job * a.job_lines
        with f.loop(first, (first + a.job_lines).at_most(a.lines)) as line:
            image, y = divmod(line.index, a.out_size[0])
            self._line(f, a, line.index, y, a.x + image * a.image_size, thread)

    def _line(self, f: Function, a: _Code, line: Int, y: Int, image: Pointer, thread: Int) -> None:
        """`line` counts through all images, and `y` within one."""
        code, top = _Line(self, f, a, thread), y * a.stride_y - a.padding[0]
        reach = (self.pixels - 1) * self.stride + (a.window[1] - 1) * self.dilation
        zero = f.integer(0)
        unpadded = (top >= 0) & (top + (a.window[0] - 1) * a.dilation_y < a.size[0])
        with f.loop(0, a.out_size[1], self.pixels, [zero]) as block:
            # The last block steps back, and repeats some pixels.
            x = block.index.at_most(a.out_size[1] - self.pixels)
            left = x * self.stride - a.padding[1]
            inside = unpadded & (left >= 0) & (left + reach < a.size[1])
            # Blocks away from the edges have the same table, relative to their `origin`.
            origin = left * a.channels
            with f.when(inside.select(block.values[0], zero).equals(0)):
                code.fill_table(image, top, left, origin)
            code.compute(origin, line * a.out_size[1] + x)
            block.values = [inside.select(f.integer(1), zero)]
        pixels = line * a.out_size[1], (line + 1) * a.out_size[1]
        self.epilogue.second_pass(a.output, pixels, a.channels, zero, zero, a.channels, self.ragged)


def _neutral(combine: Combine, dtype: DType) -> float:
    if combine != "max":
        return 0
    return -math.inf if dtype.kind == "f" else int(np.iinfo(dtype).min)


def _centred(levels: Vec, zero: Vec | None) -> Vec:
    return levels.astype(INT32) if zero is None else levels.astype(INT32) - zero.astype(INT32)


class _Line:
    """The code for the blocks of one line of the result."""

    def __init__(self, window: Window, f: Function, a: _Code, thread: Int) -> None:
        self.window, self.f, self.a = window, f, a
        self.neutral = _neutral(window.combine, a.x.dtype)
        self.has_levels = window.combine == "weighted" and a.x.dtype.kind != "f"
        self.table = a.tables + thread * a.table_size
        # For a mean: how many real cells each pixel has.
        self.counts = f.stack(window.pixels, f.target.word)

    def fill_table(self, image: Pointer, top: Int, left: Int, origin: Int) -> None:
        window, f, a = self.window, self.f, self.a
        zero, loads = f.integer(0), window.loads
        neutrals = a.neutrals + (0 - origin)
        counts = [zero] * window.pixels if window.combine == "mean" else []
        with f.loop(0, a.window[0], carry=[self.table, *counts]) as lines:
            y = top + lines.index * a.dilation_y
            width = y.within(a.size[0]).select(a.size[1], zero)
            start = image + (y & a.line_mask) * a.size[1] * a.channels
            with f.loop(0, a.window[1], window.cells, lines.values) as turns:
                entries, *counts = turns.values
                first = turns.index * window.dilation
                for i, (offset, users) in enumerate(loads.items()):
                    real = (left + first + offset).within(width)
                    entries[i] = real.select(
                        start + (first + offset) * a.channels, neutrals
                    ).as_int()
                    for p, _ in users if counts else ():
                        counts[p] += real.select(f.integer(1), zero)
                turns.values = [entries + len(loads), *counts]
            lines.values = turns.values
        for p, count in enumerate(lines.values[1:]):
            self.counts[p] = count

    def compute(self, origin: Int, pixel: Int) -> None:
        f, channels = self.f, self.a.channels
        with f.loop(0, channels, f.lanes) as loop:
            remaining = channels - loop.index

            def vector(whole: bool) -> None:
                mask = None if whole else remaining.first_lanes()
                self._store(self._totals(origin, loop.index, mask), pixel, loop.index, mask)

            if self.window.ragged and not f.target.free_masks:
                f.either(remaining >= f.lanes, vector)
            else:
                vector(not self.window.ragged)

    def _totals(self, origin: Int, channel: Int, mask: Condition | None) -> list[Vec]:
        window, f, a = self.window, self.f, self.a
        weighted, at = window.combine == "weighted", origin + channel
        seed = (a.weights[1] + channel).load(mask) if weighted else a.x.vec(self.neutral)
        cursors = [self.table, a.weights[0] + channel if weighted else self.table]
        with f.loop(0, a.window[0], carry=[*cursors, *[seed] * window.pixels]) as lines:
            if window.wide:
                # Each line has a total of its own, which keeps a large window's sum accurate.
                fresh = [*lines.values[:2], *[seed.like(self.neutral)] * window.pixels]
                with f.loop(0, a.window[1], window.cells, fresh) as turns:
                    turns.values = self._turn(at, channel, mask, *turns.values)
                join = Vec.maximum if window.combine == "max" else Vec.__add__
                lines.values = [*turns.values[:2], *map(join, lines.values[2:], turns.values[2:])]
            else:
                lines.values = self._turn(at, channel, mask, *lines.values)
        totals: list[Vec] = lines.values[2:]
        if window.combine == "mean":
            return [
                total / Vec.of_int(self.counts[p], total.dtype) for p, total in enumerate(totals)
            ]
        return totals

    def _turn(
        self,
        at: Int,
        channel: Int,
        mask: Condition | None,
        entries: Pointer,
        filter: Pointer,
        *so_far: Vec,
    ) -> list[Any]:
        window, totals, group = self.window, list(so_far), self.window.group
        rows = [filter]
        for _ in range(window.cells * group if window.combine == "weighted" else 0):
            rows.append(rows[-1] + self.a.channels)
        for member in range(group):
            weights = [row.load(mask) for row in rows[member:-1:group]]
            if self.has_levels:
                zeros = (
                    None if (given := self.a.filter_zeros) is None else (given + channel).load(mask)
                )
                # A short in the low half of its lane, with 0 in the other.
                weights = [_centred(w, zeros) & 0xFFFF for w in weights]
            for i, users in enumerate(window.loads.values()):
                x = (Pointer.at(entries[i], self.a.x.dtype) + at).load(mask)
                if group > 1:
                    x = x.shuffled(x, (lane - lane % group + member for lane in range(x.f.lanes)))
                if self.has_levels:
                    x = _centred(x, None if self.a.x_zero is None else self.a.x_zero.broadcast())
                for p, k in users:
                    if self.has_levels:
                        totals[p] = dots.shorts(totals[p], x, weights[k])
                    elif window.combine == "weighted":
                        totals[p] = x.multiply_add(weights[k], totals[p])
                    elif window.combine == "max":
                        totals[p] = totals[p].maximum(x)
                    else:
                        totals[p] += x
        return [entries + len(window.loads), rows[-1], *totals]

    def _store(self, totals: list[Vec], first: Int, channel: Int, mask: Condition | None) -> None:
        a, epilogue = self.a, self.window.epilogue
        pitch = a.channels + a.output.gap
        at, out = first * a.channels + channel, a.output.start + (first * pitch + channel)
        for total in totals:
            epilogue.store(out, total, a.output.operands, at, channel, mask)
            at, out = at + a.channels, out + pitch


@dataclass(frozen=True)
class Slide:
    """A window over the dense images `x`, ready to launch. `shape` is the result's."""

    combine: Combine
    x: View
    shape: Shape
    window: Shape
    strides: Shape
    dilations: Shape
    # The top and the left.
    padding: Shape
    destination: Destination
    weights: tuple[View, ...] = ()
    group: int = 1
    x_zero: View | None = None
    filter_zeros: View | None = None
    # What padding holds, for each channel, if that is not the usual neutral.
    neutrals: View | None = None

    @property
    def lines(self) -> Length:
        return self.shape[0] * self.shape[1]

    @property
    def sizes(self) -> str:
        return " x ".join(map(str, self.shape[1:]))

    @property
    def cost(self) -> Length:
        return math.prod(self.shape) * (2 * self.group * math.prod(self.window) + MOVE_COST)

    def launch(self, program: Program) -> None:
        job_lines = even_share(self.lines, self.lines // program.wanted_jobs(self.cost))
        program.steps.append(self.step(program, job_lines))

    def step(
        self, program: Program, job_lines: Length, ring: tuple[View, int] | None = None
    ) -> Step:
        """A `ring` takes the place of `x`: a buffer, and its count of lines, a power of two."""
        (_, height, width, channels), dtype = self.shape, self.x.dtype
        lanes, pixels = program.target.lanes_for(dtype.itemsize), program.target.pixels
        if is_free(width):
            # With room to spare, for a plan that serves narrower images too.
            half = typical(width, 3) // 2
            pixels = next(
                n for n in (pixels, pixels // 2, 1) if n == 1 or (n <= half and reaches(width, n))
            )
        elif width < _SHORT_LINE:
            # Few block sizes, since each is compiled. Fewer pixels share fewer loads.
            fitting = [n for n in (pixels, pixels - 1, pixels // 2, 1) if n <= width]
            pixels = min(fitting, key=lambda n: ceil_div(width, n) * (n + 2))
        cells = max(n for n in range(1, _WIDEST_UNROLLED + 1) if self.window[1] % n == 0)
        # The code is written for these, so free ones are fixed.
        geometry = pixels, cells, int(self.strides[1]), int(self.dilations[1])
        ragged, wide = not divides(lanes, channels), cells < self.window[1]
        template = Window(
            self.combine, self.destination.epilogue, *geometry, ragged, wide, self.group
        )
        table_size = math.prod(self.window) // cells * len(template.loads)
        tables = program.per_thread(table_size, program.target.word)
        arguments = Arguments(
            x=ring[0] if ring else self.x,
            output=self.destination.output,
            neutrals=self.neutrals
            or program.filled(_neutral(self.combine, dtype), dtype, (channels,)),
            tables=tables,
            table_size=tables.shape[1],
            size=self.x.shape[1:3],
            image_size=0 if ring else math.prod(self.x.shape[1:]),
            line_mask=ring[1] - 1 if ring else -1,
            out_size=(height, width),
            channels=channels,
            window=self.window,
            padding=self.padding,
            stride_y=self.strides[0],
            dilation_y=self.dilations[0],
            lines=self.lines,
            job_lines=job_lines,
            weights=self.weights,
            x_zero=self.x_zero,
            filter_zeros=self.filter_zeros,
        )
        jobs = ceil_div(self.lines, job_lines)
        step = program.step(template, arguments, lanes=lanes, jobs=jobs, cost=self.cost)
        step.multiply_adds = math.prod(self.shape) * math.prod(self.window) * self.group
        step.detail = f"{self.sizes}, window {self.window[0]} x {self.window[1]}"
        return step
