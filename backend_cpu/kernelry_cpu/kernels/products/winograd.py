"""3 by 3 convolution with 2.25 or 4 times fewer multiplications.

With F(4, 3), a patch of 6 by 6 pixels gives 4 by 4 results from 36 products, in place of 144:

    patches[36, count, channels] = the input transform of each of the job's patches
    for panel in the job's columns:
        for position in range(36):
            sums[position] = patches[position] @ filters[panel, position]     # a Gemm
        out[patch, panel] = epilogue(the output transform of sums[:, patch] + bias)

All of it stays in the cache. In float32, a NaN or an infinity spreads over its patch. Levels take
F(2, 3) in 16-bit integers, which is exact.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, cast

import numpy as np
from typing_extensions import override

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.epilogue import Destination, Epilogue, Output
from kernelry_cpu.kernels.products import gemm, tiling
from kernelry_cpu.kernels.products.arithmetic import MULTIPLY_ADD, Dot, Format, ShortDot, fitted
from kernelry_cpu.kernels.products.toom_cook import TRANSFORMS, Transform, WholeTransform
from kernelry_cpu.program.alignment import aligned_empty
from kernelry_cpu.program.jobs import ceil_div, even_share, round_up
from kernelry_cpu.program.lengths import Length, Numbers, hint, larger, smaller, typical
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import Array, Shape, View
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import FLOAT32, INT16, INT32
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import Tile
from kernelry_cpu.simd.values import Int

# In elements: the transformed patches of a job and one panel's products.
_BLOCK = 176 << 10
# Weights of about this size stay in the cache beside a block of the same size.
_SMALL_BLOCK = 64 << 10
# Keeps the positions of a patch, which are a power of two apart, out of one set of the cache.
_SKEW = 16
# A patch touches too many lines of the image at once for the processor to foresee the next.
_PATCHES_AHEAD = 2
# In multiply-adds: what transforming a float costs.
_TRANSFORM_COST = 12
# A choice is kept for images with so many times more or fewer pixels.
_SPREAD = 6
_LONGEST_RUN = 512


class Arguments(NamedTuple, Generic[Ptr, Word]):
    """Pairs are vertical and then horizontal."""

    x: Ptr
    x_gap: Word
    b: Ptr
    bias: Ptr
    output: Output[Ptr, Word]
    zeros: Ptr
    # What the padding holds: 0, or the zero point of levels.
    neutrals: Ptr
    scratch: Ptr
    scratch_size: Word
    # From one position to the next, in the scratch.
    patch_step: Word
    sum_step: Word
    size: Sequence[Word]
    out_size: Sequence[Word]
    padding: Sequence[Word]
    dilations: Sequence[Word]
    # In patches.
    grid: Sequence[Word]
    patches: Word
    channels: Word
    columns: Word
    job_patches: Word
    job_columns: Word
    column_blocks: Word


_Code = Arguments[Pointer, Int]


@dataclass(frozen=True)
class Winograd(Template[Arguments[View, Length], _Code]):
    transform: Transform | WholeTransform
    tile: Tile
    unroll: int
    lead: int
    epilogue: Epilogue
    dilated: bool

    @override
    def emit(self, f: Function, a: _Code, job: Int, thread: Int) -> None:
        if not self.dilated:
            a = a._replace(dilations=[f.integer(1)] * 2)
        positions, width = self.transform.inputs**2, self.tile.vectors * f.lanes
        block, column_block = divmod(job, a.column_blocks)
        first = block * a.job_patches
        count = (a.patches - first).at_most(a.job_patches)
        patches = a.scratch + thread * a.scratch_size
        sums, dot = (patches + a.patch_step * positions).cast(a.bias.dtype), _dot(self.transform)
        patches, lines = patches.cast(INT16) if dot.depth > 1 else patches, a.channels // dot.depth
        with f.loop(0, count) as patch:
            self._read(f, a, first + patch.index, patches + patch.index * a.channels)
        start = column_block * a.job_columns
        with f.loop(start, (start + a.job_columns).at_most(a.columns), width) as panel:
            zero, wide = f.integer(0), f.integer(width)
            matrices = gemm.Matrices(
                a=patches,
                b=a.b + panel.index * lines * positions,
                b_batch=lines * width,
                bias=a.zeros,
                output=Output(sums, zero, ()),
                columns=wide,
                depth=lines,
                tap_depth=lines,
                strides=gemm.Strides(a.patch_step, a.channels, a.sum_step, wide, zero),
            )
            product = gemm.Gemm(
                self.tile, Epilogue(), "strided", self.unroll, False, self.lead, dot
            )
            with f.loop(0, positions) as position:
                product.emit_block(f, matrices, position.index, (zero, count), (zero, wide))
            with f.loop(0, count) as patch:
                self._write(f, a, first + patch.index, sums + patch.index * width, panel.index)

    def _corner(self, a: _Code, patch: Int) -> tuple[Int, Int, Int]:
        """The image, and the top and left of the patch's result."""
        line, x = divmod(patch, a.grid[1])
        image, y = divmod(line, a.grid[0])
        if not self.dilated:
            return image, y * self.transform.outputs, x * self.transform.outputs
        top, left = (
            at + at // step * step * (self.transform.outputs - 1)
            for at, step in zip((y, x), a.dilations, strict=True)
        )
        return image, top, left

    def _read(self, f: Function, a: _Code, patch: Int, out: Pointer) -> None:
        n = self.transform.inputs
        image, top, left = self._corner(a, patch)
        pixels, halfway = f.stack(n * n, f.target.word), f.stack(n * n * f.lanes, a.bias.dtype)
        zero = a.neutrals.broadcast().astype(INT32) if a.x.dtype.kind in "iu" else None
        pitch = a.channels + a.x_gap
        ys = [top - a.padding[0] + a.dilations[0] * k for k in range(n)]
        lines = [a.x + (image * a.size[0] + y) * (a.size[1] * pitch) for y in ys]
        widths = [y.within(a.size[0]).select(a.size[1], f.integer(0)) for y in ys]
        with f.loop(0, n) as j:
            x, column = left - a.padding[1] + j.index * a.dilations[1], pixels + j.index * n
            for k, (start, width) in enumerate(zip(lines, widths, strict=True)):
                column[k] = x.within(width).select(start + x * pitch, a.neutrals).as_int()
        with f.loop(0, a.channels, f.lanes) as channel:
            with f.loop(0, n) as j:
                starts, into = pixels + j.index * n, halfway + j.index * f.lanes
                sources = [Pointer.at(starts[k], a.x.dtype) + channel.index for k in range(n)]
                for source in sources:
                    (source + pitch * (_PATCHES_AHEAD * self.transform.outputs)).prefetch(2)
                line = [
                    p.load() if zero is None else p.load().astype(INT32) - zero for p in sources
                ]
                for k, value in enumerate(self.transform.of_input(line)):
                    (into + k * n * f.lanes).store(value)
            with f.loop(0, n) as i:
                source = halfway + i.index * (n * f.lanes)
                into = out + (i.index * n * a.patch_step + channel.index)
                line = [(source + k * f.lanes).load() for k in range(n)]
                for k, value in enumerate(self.transform.of_input(line)):
                    (into + a.patch_step * k).store(value.astype(out.dtype))

    def _write(self, f: Function, a: _Code, patch: Int, sums: Pointer, first: Int) -> None:
        n, m = self.transform.inputs, self.transform.outputs
        image, top, left = self._corner(a, patch)
        corner = (image * a.out_size[0] + top) * a.out_size[1] + left
        result, gap, operands = a.output
        halfway, pitch = f.stack(m * n * f.lanes, sums.dtype), a.columns + gap
        down, across = a.dilations
        last_line, last = (a.out_size[0] - 1 - top) // down, (a.out_size[1] - 1 - left) // across
        places = [last.at_most(k) * across for k in range(m)]
        end = (first + self.tile.vectors * f.lanes).at_most(a.columns)
        with f.loop(first, end, f.lanes) as loop:
            channel = loop.index
            with f.loop(0, n) as j:
                source = sums + (j.index * a.sum_step + (channel - first))
                into = halfway + j.index * f.lanes
                column = [(source + a.sum_step * (k * n)).load() for k in range(n)]
                for k, value in enumerate(self.transform.of_product(column)):
                    (into + k * n * f.lanes).store(value)
            bias = (a.bias + channel).load()
            with f.loop(0, (last_line + 1).at_most(m)) as i:
                source = halfway + i.index * (n * f.lanes)
                pixel = corner + i.index * down * a.out_size[1]
                start, out = pixel * a.columns + channel, result + (pixel * pitch + channel)
                line = [(source + k * f.lanes).load() for k in range(n)]
                for k in range(_PATCHES_AHEAD * m, (_PATCHES_AHEAD + 1) * m):
                    (out + pitch * k).prefetch(2)
                    for kind, operand in zip(self.epilogue.kinds, operands, strict=True):
                        if kind == "full":
                            (operand + start + a.columns * k).prefetch(2)
                totals = self.transform.of_product(line)
                pairs = zip(
                    places, (y >> 2 if y.dtype == INT32 else y for y in totals), strict=True
                )
                results = [
                    self.epilogue.apply(y + bias, operands, start + a.columns * x, channel, None)
                    for x, y in f.interleaved(pairs)
                ]
                # Pixels past the edge land on the last one, which is then written over them.
                for x, y in reversed([*zip(places, results, strict=True)]):
                    (out + pitch * x).store(y)


def _dot(transform: Transform | WholeTransform) -> Dot:
    return ShortDot() if isinstance(transform, WholeTransform) else MULTIPLY_ADD


class Choice(NamedTuple):
    cost: Length
    transform: Transform | WholeTransform
    tile: Tile
    grid: tuple[Length, Length]
    job_patches: Length


def choose(
    program: Program, shape: Shape, filter: View, dilations: Shape, in_integers: bool = False
) -> Choice | None:
    """For a result of this shape, if Winograd's way applies and should beat the direct one."""
    channels = filter.shape[2]
    if channels % program.target.lanes + shape[3] % program.target.lanes or 0 in shape:
        return None
    transforms = (WholeTransform(),) if in_integers else TRANSFORMS
    estimates = (_estimate(program, shape, channels, dilations, each) for each in transforms)
    best = min(estimates, key=lambda each: hint(each.cost))
    bound = 0.8 * typical(math.prod(shape), _SPREAD) * 9 * hint(channels)
    chosen = best.transform if hint(best.cost) < bound else None
    if program.settled is not None:
        chosen = program.settled.setdefault(filter.buffer.value, chosen)
    if chosen is None or chosen is best.transform:
        return chosen and best
    return _estimate(program, shape, channels, dilations, chosen)


def _patches_along(length: Length, outputs: int, dilation: Length) -> Length:
    """A dilated patch takes every so many pixels, and the next patches take those between."""
    whole, rest = divmod(length, outputs * dilation)
    return whole * dilation + smaller(rest, dilation)


def _estimate(
    program: Program,
    shape: Shape,
    channels: Length,
    dilations: Shape,
    transform: Transform | WholeTransform,
) -> Choice:
    target, positions = program.target, transform.inputs**2
    batch, *size, columns = shape
    down, across = map(_patches_along, size, [transform.outputs] * 2, dilations)
    grid = down, across
    patches = batch * grid[0] * grid[1]
    tallest = tiling.choose_tile(target, FLOAT32, 1 << 20, columns)
    block = _SMALL_BLOCK if positions * channels * columns <= 1.2 * _SMALL_BLOCK else _BLOCK
    most = block // (positions * (channels + tallest.vectors * target.lanes))
    blocks = ceil_div(patches, max(most, 16))
    # More than one go to all threads evenly.
    blocks = smaller(round_up(blocks, program.threads), 1 + (blocks - 1) * program.threads)
    job_patches = ceil_div(patches, smaller(blocks, ceil_div(patches, 2 * tallest.rows)))
    tile = tiling.choose_tile(target, FLOAT32, job_patches, columns)
    if isinstance(transform, WholeTransform):
        tile = fitted(tile, target, ShortDot(), Format())
    # Every block streams all the weights, which wide vectors can use up faster than they come.
    rows = ceil_div(patches, job_patches) * larger(job_patches, target.lanes * 5 // 4)
    cost = positions * (
        rows * channels * columns + patches * (channels + columns) * _TRANSFORM_COST
    )
    return Choice(cost, transform, tile, grid, job_patches)


def convolve(
    program: Program,
    choice: Choice,
    x: View,
    filter: View,
    bias: View,
    padding: Shape,
    dilations: Shape,
    shape: Shape,
    destination: Destination,
    neutrals: View | None = None,
    filter_zeros: tuple[int, ...] = (),
) -> None:
    """`filter` is a weight, `padding` the top and the left, and `shape` the result's.

    The last two are for levels: the zero point of `x` for each channel, and those of `filter`.
    """
    cost, transform, tile, grid, job_patches = choice
    x = elementwise.in_even_rows(program, x)
    (channels, columns), positions = filter.shape[2:], transform.inputs**2
    width, patches = tile.vectors * program.target.lanes, x.shape[0] * grid[0] * grid[1]
    blocks = ceil_div(patches, job_patches)
    # Few blocks are also cut by columns, though each part must then transform the image itself.
    job_columns = even_share(columns, ceil_div(columns, ceil_div(program.threads, blocks)), width)
    patch_step, sum_step = (job_patches * n + _SKEW for n in (channels, width))
    scratch = program.per_thread(positions * (patch_step + sum_step), FLOAT32)
    lines = channels // _dot(transform).depth
    panels = (ceil_div(columns, width), positions, lines, width)
    key = ("winograd", transform, width, filter_zeros)
    # A weight has no free lengths.
    convert = partial(_transformed, transform, cast(Numbers, panels), filter_zeros)
    zeros = program.filled(0, bias.dtype, (max(channels, width),))
    arguments = Arguments(
        x=x,
        x_gap=x.row_gap,
        b=program.laid_out(filter, panels, bias.dtype, key, convert),
        bias=bias,
        output=destination.output,
        zeros=zeros,
        neutrals=neutrals or zeros,
        scratch=scratch,
        scratch_size=scratch.shape[1],
        patch_step=patch_step,
        sum_step=sum_step,
        size=x.shape[1:3],
        out_size=shape[1:3],
        padding=padding,
        dilations=dilations,
        grid=grid,
        patches=patches,
        channels=channels,
        columns=columns,
        job_patches=job_patches,
        job_columns=job_columns,
        column_blocks=ceil_div(columns, job_columns),
    )
    target, jobs = program.target, blocks * arguments.column_blocks
    lead = tiling.lead_for(target, lines * width * FLOAT32.itemsize)
    dilated = dilations != (1, 1)
    template = Winograd(
        transform, tile, math.gcd(target.unroll, lines), lead, destination.epilogue, dilated
    )
    step = program.launch(template, arguments, lanes=target.lanes, jobs=jobs, cost=cost)
    step.multiply_adds = positions * patches * channels * columns
    size = f"{positions} x {patches} x {channels} x {columns}"
    step.detail = f"{size}, Winograd, tile {tile.rows} x {tile.vectors}"


def _transformed(
    transform: Transform | WholeTransform, shape: Numbers, zeros: Numbers, filter: Array
) -> Array:
    """[panels, positions, lines, width]. A line of levels has the shorts of two channels."""
    is_whole, channels = isinstance(transform, WholeTransform), filter.shape[2]
    _, positions, _, width = shape
    result = aligned_empty(shape, INT32 if is_whole else FLOAT32)[0]
    both_axes = np.kron(transform.of_filter(), transform.of_filter()).astype(np.float32)
    for i, panel in enumerate(result):
        taps = np.zeros((3, 3, channels, width), np.float32)
        columns = slice(i * width, (i + 1) * width)
        own = filter[..., columns]
        taps[..., : own.shape[3]] = own - np.array(zeros[columns]) if zeros else own
        if is_whole:
            pairs = (both_axes @ taps.reshape(9, -1)).reshape(positions, -1, 2, width)
            panel.view(INT16).reshape(positions, -1, width, 2)[...] = pairs.mT
            continue
        # In products too small for BLAS's threads, which on a busy machine spin for seconds.
        run = math.gcd(channels * width, _LONGEST_RUN)
        given, made = (
            x.reshape(n, -1, run).swapaxes(0, 1) for x, n in ((taps, 9), (panel, positions))
        )
        with np.errstate(all="ignore"):
            np.matmul(both_axes, given, out=made)
    return result
