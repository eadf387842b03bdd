"""Windows that keep each channel in its lane: pooling, and convolution depthwise or nearly so."""

import math
from dataclasses import dataclass
from typing import Any

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise, long_tails
from kernelry_cpu.kernels.formulas import Finish, Tail
from kernelry_cpu.kernels.products import bias_of
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.views import View
from kernelry_cpu.simd import vector_math
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Condition, Int, Pointer, Vec

# A line of a wider window is a loop, and not written out.
_WIDEST_UNROLLED = 7
# Longer lines waste little whatever the size of a block, so one kernel serves them all.
_SHORT_LINE = 32
# The code is written out for each channel of a group.
_LARGEST_GROUP = 8


@dataclass(frozen=True)
class Window:
    """Some neighbouring pixels at a time, which share the loads of a line of the window.

    A table says where each load of a block lies, in the image or among neutral values, so the
    loop over channels knows nothing of padding. A job is some lines of the result.
    """

    # "weighted", "max" or "mean"
    combine: str
    tail: Tail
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

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        first = job * a.job_lines
        with f.loop(first, (first + a.job_lines).at_most(a.lines)) as line:
            image, y = divmod(line.index, a.out_size[0])
            self._line(f, a, line.index, y, a.x + image * a.image_size)

    def _line(self, f: Function, a: Arguments, line: Int, y: Int, image: Pointer) -> None:
        """`line` counts through all images, and `y` within one."""
        code, top = _Line(self, f, a), y * a.stride_y - a.padding[0]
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
        long_tails.finish(f, a, self.tail, pixels, a.channels, zero, zero, a.channels, self.ragged)


class _Line:
    """The code for the blocks of one line of the result."""

    def __init__(self, window: Window, f: Function, a: Arguments) -> None:
        self.window, self.f, self.a = window, f, a
        self.neutral = -math.inf if window.combine == "max" else 0.0
        self.table: Pointer = a.tables + a.thread * a.table_size
        # For a mean: how many real cells each pixel has.
        self.counts = f.stack(2 * window.pixels)

    def fill_table(self, image: Pointer, top: Int, left: Int, origin: Int) -> None:
        window, f, a = self.window, self.f, self.a
        zero, loads = f.integer(0), window.loads
        neutrals = a.neutrals + (0 - origin)
        counts = [zero] * window.pixels if window.combine == "mean" else []
        with f.loop(0, a.window[0], carry=[self.table, *counts]) as lines:
            y = top + lines.index * a.dilation_y
            width = y.within(a.size[0]).select(a.size[1], zero)
            # In a chain, the image is a ring of a few lines.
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
                turns.values = [entries.words_on(len(loads)), *counts]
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
        seed = (a.bias + channel).load(mask) if weighted else f.vec(self.neutral)
        cursors = [self.table, a.filter + channel if weighted else self.table]
        with f.loop(0, a.window[0], carry=[*cursors, *[seed] * window.pixels]) as lines:
            if window.wide:
                # Each line has a total of its own, which keeps a large window's sum accurate.
                fresh = [*lines.values[:2], *[f.vec(self.neutral)] * window.pixels]
                with f.loop(0, a.window[1], window.cells, fresh) as turns:
                    turns.values = self._turn(at, mask, *turns.values)
                join = vector_math.maximum if window.combine == "max" else Vec.__add__
                lines.values = [*turns.values[:2], *map(join, lines.values[2:], turns.values[2:])]
            else:
                lines.values = self._turn(at, mask, *lines.values)
        totals: list[Vec] = lines.values[2:]
        if window.combine == "mean":
            return [total / self.counts[p].as_vec() for p, total in enumerate(totals)]
        return totals

    def _turn(
        self, at: Int, mask: Condition | None, entries: Pointer, filter: Pointer, *so_far: Vec
    ) -> list[Any]:
        window, totals, group = self.window, list(so_far), self.window.group
        rows = [filter]
        for _ in range(window.cells * group if window.combine == "weighted" else 0):
            rows.append(rows[-1] + self.a.channels)
        for member in range(group):
            weights = [row.load(mask) for row in rows[member:-1:group]]
            for i, users in enumerate(window.loads.values()):
                x = (entries[i].as_pointer() + at).load(mask)
                if group > 1:
                    x = x.shuffled(x, (lane - lane % group + member for lane in range(x.f.lanes)))
                for p, k in users:
                    if window.combine == "weighted":
                        totals[p] = x.multiply_add(weights[k], totals[p])
                    elif window.combine == "max":
                        totals[p] = vector_math.maximum(totals[p], x)
                    else:
                        totals[p] += x
        return [entries.words_on(len(window.loads)), rows[-1], *totals]

    def _store(self, totals: list[Vec], first: Int, channel: Int, mask: Condition | None) -> None:
        a, tail = self.a, long_tails.early(self.window.tail)
        operands, pitch = a.tail[: len(tail.kinds)], a.channels + a.out_gap
        at, out = first * a.channels + channel, a.out + (first * pitch + channel)
        for total in totals:
            out.store(tail.apply(total, operands, at, channel, mask), mask)
            at, out = at + a.channels, out + pitch


def depthwise_conv2d(program: Program, node: Node, finish: Finish) -> None:
    x, filter = program[node.inputs["x"]], program[node.inputs["filter"]]
    if (multiplier := filter.shape[3]) > 1:
        repeated = View(x.buffer, (*x.shape, multiplier), (*x.strides, 0), x.offset)
        x = elementwise.reshaped(program, repeated, (*x.shape[:3], x.shape[3] * multiplier))
    weights = {"filter": elementwise.dense(program, filter), "bias": bias_of(program, node)}
    _slide(program, node, finish, "weighted", x, filter.shape[:2], weights)


def has_small_groups(program: Program, node: Node) -> bool:
    """Whether a convolution's groups keep their size, and a vector holds whole ones."""
    depth, outputs = node.inputs["filter"].shape[2:]
    groups, lanes = node.attrs["groups"], program.target.lanes
    fits = 0 < depth <= _LARGEST_GROUP and lanes % depth == 0
    return bool(groups > 1 and outputs == groups * depth and fits)


def grouped_conv2d(program: Program, node: Node, finish: Finish) -> None:
    x, filter = program[node.inputs["x"]], program[node.inputs["filter"]]
    weights = {"filter": elementwise.dense(program, filter), "bias": bias_of(program, node)}
    _slide(program, node, finish, "weighted", x, filter.shape[:2], weights, filter.shape[2])


def pool(program: Program, node: Node, finish: Finish) -> None:
    combine = "max" if node.op == "MaxPool" else "mean"
    _slide(program, node, finish, combine, program[node.inputs["x"]], node.attrs["window"], {})


def _slide(
    program: Program,
    node: Node,
    finish: Finish,
    combine: str,
    x: View,
    window: tuple[int, ...],
    weights: dict[str, View],
    group: int = 1,
) -> None:
    target, attrs = program.target, node.attrs
    batch, height, width, channels = node.output.shape
    pixels = target.pixels
    if width < _SHORT_LINE:
        # Few block sizes, since each is compiled. Fewer pixels share fewer loads.
        fitting = [n for n in (pixels, pixels - 1, pixels // 2, 1) if n <= width]
        pixels = min(fitting, key=lambda n: ceil_div(width, n) * (n + 2))
    cells = max(n for n in range(1, _WIDEST_UNROLLED + 1) if window[1] % n == 0)
    geometry = cells, attrs["strides"][1], attrs["dilations"][1]
    ragged, wide = channels % target.lanes != 0, cells < window[1]
    template = Window(combine, finish.tail, pixels, *geometry, ragged, wide, group)
    table_size = math.prod(window) // cells * len(template.loads) * target.word_bits // 32
    tables = program.per_thread(table_size)
    cost = math.prod(node.output.shape) * (2 * group * math.prod(window) + elementwise.MOVE_COST)
    job_lines = even_share(batch * height, batch * height // program.wanted_jobs(cost))
    program.launch(
        template,
        ceil_div(batch * height, job_lines),
        cost,
        x=elementwise.dense(program, x),
        out=finish.out,
        out_gap=finish.out.row_gap,
        tail=finish.operands,
        neutrals=program.filled(-math.inf if combine == "max" else 0, (channels,)),
        tables=tables,
        table_size=tables.shape[1],
        size=x.shape[1:3],
        image_size=math.prod(x.shape[1:]),
        line_mask=-1,
        out_size=(height, width),
        channels=channels,
        window=window,
        padding=(attrs["padding"][0][0], attrs["padding"][1][0]),
        stride_y=attrs["strides"][0],
        dilation_y=attrs["dilations"][0],
        lines=batch * height,
        job_lines=job_lines,
        **weights,
    )
    terms = math.prod(node.output.shape) * math.prod(window) * group
    program.describe(terms, f"{height} x {width} x {channels}, window {window[0]} x {window[1]}")
