"""Windows that treat each channel alone: depthwise convolution and pooling."""

import math
from dataclasses import dataclass

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise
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


@dataclass(frozen=True)
class Window:
    """Some neighbouring pixels at a time, which share the loads of a line of the window.

    A job is some lines of the result.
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

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        first = job * a.job_lines
        image, y = divmod(first, a.out_size[0])
        with f.loop(first, (first + a.job_lines).at_most(a.lines), carry=[image, y]) as lines:
            image, y = lines.values
            with f.loop(0, a.out_size[1], self.pixels) as block:
                # The last block steps back, and repeats some pixels.
                x = block.index.at_most(a.out_size[1] - self.pixels)
                _Block(self, f, a, image, y, x, lines.index).emit()
            new_image = (y + 1).equals(a.out_size[0])
            lines.values = [
                new_image.select(image + 1, image),
                new_image.select(f.integer(0), y + 1),
            ]


class _Block:
    """The code for all channels of one block of pixels."""

    def __init__(
        self, window: Window, f: Function, a: Arguments, image: Int, y: Int, x: Int, line: Int
    ) -> None:
        self.window, self.f, self.a = window, f, a
        self.image = a.x + image * a.size[0] * a.size[1] * a.channels
        self.top = y * a.stride_y - a.padding[0]
        self.left = x * window.stride - a.padding[1]
        self.start = (line * a.out_size[1] + x) * a.channels
        self.neutral = -math.inf if window.combine == "max" else 0.0

    def emit(self) -> None:
        window, a = self.window, self.a
        reach = (window.pixels - 1) * window.stride + (a.window[1] - 1) * window.dilation
        self.f.either((self.left >= 0) & (self.left + reach < a.size[1]), self._channels)

    def _channels(self, interior: bool) -> None:
        f, channels = self.f, self.a.channels
        with f.loop(0, channels, f.lanes) as loop:
            remaining = channels - loop.index
            if not self.window.ragged:
                self._vector(loop.index, interior, None)
            elif f.target.free_masks:
                self._vector(loop.index, interior, remaining.first_lanes())
            else:
                f.either(
                    remaining >= f.lanes,
                    lambda whole: self._vector(
                        loop.index, interior, None if whole else remaining.first_lanes()
                    ),
                )

    def _vector(self, channel: Int, interior: bool, mask: Condition | None) -> None:
        window, f, a = self.window, self.f, self.a
        weighted = window.combine == "weighted"
        seed = (a.bias + channel).load(mask) if weighted else f.vec(self.neutral)
        # A mean carries the number of real cells after the sums.
        totals = [seed] * window.pixels * (2 if window.combine == "mean" else 1)
        with f.loop(0, a.window[0], carry=totals) as lines:
            y = self.top + lines.index * a.dilation_y
            real = y.within(a.size[0])
            # A line in the padding is read from a line of neutral values.
            source = real.select(self.image + y * a.size[1] * a.channels + channel, a.neutrals)
            line = _Line(source, real.select(a.channels, f.integer(0)), real, lines.index)
            if window.wide:
                # Each line has a total of its own, which keeps a large window's sum accurate.
                fresh = [f.vec(self.neutral)] * len(totals)
                with f.loop(0, a.window[1], carry=fresh) as cells:
                    cells.values = self._cells(
                        line, cells.index, cells.values, channel, False, mask
                    )
                join = vector_math.maximum if window.combine == "max" else Vec.__add__
                lines.values = list(map(join, lines.values, cells.values))
            else:
                lines.values = self._cells(
                    line, f.integer(0), lines.values, channel, interior, mask
                )
        totals = lines.values
        if window.combine == "mean":
            totals = [totals[p] / totals[window.pixels + p] for p in range(window.pixels)]
        self._store(totals, channel, mask)

    def _cells(
        self,
        line: "_Line",
        first: Int,
        totals: list[Vec],
        channel: Int,
        interior: bool,
        mask: Condition | None,
    ) -> list[Vec]:
        window, f, a = self.window, self.f, self.a
        totals, left = list(totals), self.left + first * window.dilation
        weights = []
        if window.combine == "weighted":
            start = a.filter + ((line.index * a.window[1] + first) * a.channels + channel)
            weights = [(start + a.channels * k).load(mask) for k in range(window.cells)]
        users: dict[int, list[tuple[int, int]]] = {}
        for p in range(window.pixels):
            for k in range(window.cells):
                users.setdefault(p * window.stride + k * window.dilation, []).append((p, k))
        for offset in sorted(users):
            column = left + offset
            source, real = line.source + column * line.step, line.real
            if not interior:
                inside = column.within(a.size[1])
                source, real = inside.select(source, a.neutrals), real & inside
            x = source.load(mask)
            for p, k in users[offset]:
                if window.combine == "weighted":
                    totals[p] = x.multiply_add(weights[k], totals[p])
                elif window.combine == "max":
                    totals[p] = vector_math.maximum(totals[p], x)
                else:
                    totals[p] += x
                    totals[window.pixels + p] += real.select(f.vec(1.0), f.vec(0.0))
        return totals

    def _store(self, totals: list[Vec], channel: Int, mask: Condition | None) -> None:
        f, a, tail = self.f, self.a, self.window.tail

        def store(y: Vec, pixel: Int | int) -> None:
            at = self.start + channel + a.channels * pixel
            (a.out + at).store(tail.apply(y, a.tail, at, channel, mask), mask)

        if tail.is_short:
            for pixel, total in enumerate(totals):
                store(total, pixel)
            return
        spilled = f.stack(len(totals) * f.lanes)
        for pixel, total in enumerate(totals):
            (spilled + pixel * f.lanes).store(total)
        with f.loop(0, len(totals)) as loop:
            store((spilled + loop.index * f.lanes).load(), loop.index)


@dataclass
class _Line:
    """One line of the image under the window."""

    source: Pointer
    step: Int
    real: Condition
    index: Int


def depthwise_conv2d(program: Program, node: Node, finish: Finish) -> None:
    x, filter = program[node.inputs["x"]], program[node.inputs["filter"]]
    if (multiplier := filter.shape[3]) > 1:
        repeated = View(x.buffer, (*x.shape, multiplier), (*x.strides, 0), x.offset)
        x = elementwise.reshaped(program, repeated, (*x.shape[:3], x.shape[3] * multiplier))
    weights = {"filter": elementwise.dense(program, filter), "bias": bias_of(program, node)}
    _slide(program, node, finish, "weighted", x, filter.shape[:2], weights)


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
) -> None:
    target, attrs = program.target, node.attrs
    batch, height, width, channels = node.output.shape
    most = target.pixels // 2 if combine == "mean" else target.pixels
    # Few block sizes, since each is compiled. Fewer pixels share fewer loads.
    fitting = [pixels for pixels in (most, most - 1, most // 2, 1) if pixels <= width]
    pixels = min(fitting, key=lambda pixels: ceil_div(width, pixels) * (pixels + 2))
    wide = window[1] > _WIDEST_UNROLLED
    geometry = 1 if wide else window[1], attrs["strides"][1], attrs["dilations"][1]
    cost = math.prod(node.output.shape) * (2 * math.prod(window) + elementwise.MOVE_COST)
    job_lines = even_share(batch * height, batch * height // program.wanted_jobs(cost))
    program.launch(
        Window(combine, finish.tail, pixels, *geometry, channels % target.lanes != 0, wide),
        ceil_div(batch * height, job_lines),
        cost,
        x=elementwise.dense(program, x),
        out=finish.out,
        tail=finish.operands,
        neutrals=program.filled(-math.inf if combine == "max" else 0, (target.lanes,)),
        size=x.shape[1:3],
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
