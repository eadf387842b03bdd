"""3 by 3 convolution with 2.25 or 4 times fewer multiplications.

A job transforms a block of patches of the image, multiplies each position of a patch by its own
matrix, and transforms back, all within the cache. A NaN or an infinity spreads over its patch.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from kernelry.graph import Graph, Node
from kernelry_cpu.aligned import aligned_empty
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.kernels import elementwise, products
from kernelry_cpu.kernels.formulas import Finish, Tail
from kernelry_cpu.kernels.gemm import Gemm
from kernelry_cpu.kernels.program import Program, ceil_div, even_share
from kernelry_cpu.kernels.toom_cook import TRANSFORMS, Transform
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.targets import Tile
from kernelry_cpu.simd.values import Int, Pointer

# In floats: the transformed patches of a job and one panel's products.
_BLOCK = 176 << 10
# Weights of about this size stay in the cache beside a block of the same size.
_SMALL_BLOCK = 64 << 10
# Keeps the positions of a patch, which are a power of two apart, out of one set of the cache.
_SKEW = 16
# A patch touches too many lines of the image at once for the processor to foresee the next.
_PATCHES_AHEAD = 2
# In multiply-adds: what transforming a float costs.
_TRANSFORM_COST = 12


@dataclass(frozen=True)
class Winograd:
    transform: Transform
    tile: Tile
    unroll: int
    lead: int
    tail: Tail
    dilated: bool

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        if not self.dilated:
            a.dilations = [f.integer(1)] * 2
        positions, width = self.transform.inputs**2, self.tile.vectors * f.lanes
        block, column_block = divmod(job, a.column_blocks)
        first = block * a.job_patches
        count = (a.patches - first).at_most(a.job_patches)
        patches = a.scratch + a.thread * a.scratch_size
        sums = patches + a.patch_step * positions
        with f.loop(0, count) as patch:
            self._read(f, a, first + patch.index, patches + patch.index * a.channels)
        start = column_block * a.job_columns
        with f.loop(start, (start + a.job_columns).at_most(a.columns), width) as panel:
            zero, wide = f.integer(0), f.integer(width)
            product = Arguments(
                a=patches,
                a_batch=a.patch_step,
                a_row=a.channels,
                b=a.b + panel.index * a.channels * positions,
                b_batch=a.channels * width,
                total_depth=a.channels,
                bias=a.zeros,
                channel_batch=zero,
                columns=wide,
                out=sums,
                out_batch=a.sum_step,
                out_row=wide,
                out_gap=zero,
                tail=[],
            )
            gemm = Gemm(
                self.tile, Tail(), self.unroll, ragged=False, rows="strided", lead=self.lead
            )
            with f.loop(0, positions) as position:
                gemm.emit_block(f, product, position.index, (zero, count), (zero, wide))
            with f.loop(0, count) as patch:
                self._write(f, a, first + patch.index, sums + patch.index * width, panel.index)

    def _corner(self, a: Arguments, patch: Int) -> tuple[Int, Int, Int]:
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

    def _read(self, f: Function, a: Arguments, patch: Int, out: Pointer) -> None:
        n = self.transform.inputs
        image, top, left = self._corner(a, patch)
        pixels, halfway = f.stack(2 * n * n), f.stack(n * n * f.lanes)
        pitch = a.channels + a.x_gap
        ys = [top - a.padding[0] + a.dilations[0] * k for k in range(n)]
        lines = [a.x + (image * a.size[0] + y) * (a.size[1] * pitch) for y in ys]
        widths = [y.within(a.size[0]).select(a.size[1], f.integer(0)) for y in ys]
        with f.loop(0, n) as j:
            x, column = left - a.padding[1] + j.index * a.dilations[1], pixels.words_on(j.index * n)
            for k, (start, width) in enumerate(zip(lines, widths, strict=True)):
                column[k] = x.within(width).select(start + x * pitch, a.zeros).as_int()
        with f.loop(0, a.channels, f.lanes) as channel:
            with f.loop(0, n) as j:
                starts, into = pixels.words_on(j.index * n), halfway + j.index * f.lanes
                sources = [starts[k].as_pointer() + channel.index for k in range(n)]
                for source in sources:
                    (source + pitch * (_PATCHES_AHEAD * self.transform.outputs)).prefetch(2)
                for k, value in enumerate(self.transform.of_input([p.load() for p in sources])):
                    (into + k * n * f.lanes).store(value)
            with f.loop(0, n) as i:
                source = halfway + i.index * (n * f.lanes)
                into = out + (i.index * n * a.patch_step + channel.index)
                line = [(source + k * f.lanes).load() for k in range(n)]
                for k, value in enumerate(self.transform.of_input(line)):
                    (into + a.patch_step * k).store(value)

    def _write(self, f: Function, a: Arguments, patch: Int, sums: Pointer, first: Int) -> None:
        n, m = self.transform.inputs, self.transform.outputs
        image, top, left = self._corner(a, patch)
        corner = (image * a.out_size[0] + top) * a.out_size[1] + left
        halfway, pitch = f.stack(m * n * f.lanes), a.columns + a.out_gap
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
                start, out = pixel * a.columns + channel, a.out + (pixel * pitch + channel)
                line = [(source + k * f.lanes).load() for k in range(n)]
                for k in range(_PATCHES_AHEAD * m, (_PATCHES_AHEAD + 1) * m):
                    (out + pitch * k).prefetch(2)
                    for kind, operand in zip(self.tail.kinds, a.tail, strict=True):
                        if kind == "full":
                            (operand + start + a.columns * k).prefetch(2)
                results = [
                    self.tail.apply(y + bias, a.tail, start + a.columns * x, channel, None)
                    for x, y in f.in_step(zip(places, self.transform.of_product(line), strict=True))
                ]
                # Pixels past the edge land on the last one, which is then written over them.
                for x, y in reversed([*zip(places, results, strict=True)]):
                    (out + pitch * x).store(y)


class _Choice(NamedTuple):
    cost: int
    transform: Transform
    tile: Tile
    grid: tuple[int, int]
    job_patches: int


def candidates(graph: Graph) -> set[Node]:
    """Only those with trained weights, since the transforms would blur a count or a zero."""
    return {
        node
        for node in graph.nodes
        if node.op in ("Conv2D", "FusedConv2D")
        and (node.attrs["strides"], node.attrs["groups"]) == ((1, 1), 1)
        and node.inputs["filter"].shape[:2] == (3, 3)
        and graph.may_round(node)
    }


def try_conv2d(program: Program, node: Node, finish: Finish) -> bool:
    """Launch the convolution, if Winograd's way applies and should beat the direct one."""
    (channels, columns), lanes = node.inputs["filter"].shape[2:], program.target.lanes
    if node not in program.winograd or channels % lanes + columns % lanes:
        return False
    best = min(_estimate(program, node, transform) for transform in TRANSFORMS)
    if best.cost >= 0.8 * node.output.spec.size * 9 * channels:
        return False
    _launch(program, node, finish, best)
    return True


def _patches_along(length: int, outputs: int, dilation: int) -> int:
    """A dilated patch takes every so many pixels, and the next patches take those between."""
    whole, rest = divmod(length, outputs * dilation)
    return whole * dilation + min(rest, dilation)


def _estimate(program: Program, node: Node, transform: Transform) -> _Choice:
    target, positions = program.target, transform.inputs**2
    (batch, *size, columns), channels = node.output.shape, node.inputs["x"].shape[3]
    down, across = map(_patches_along, size, [transform.outputs] * 2, node.attrs["dilations"])
    grid = down, across
    patches = batch * grid[0] * grid[1]
    tallest = products.choose_tile(target, 1 << 20, columns)
    block = _SMALL_BLOCK if positions * channels * columns <= 1.2 * _SMALL_BLOCK else _BLOCK
    most = block // (positions * (channels + tallest.vectors * target.lanes))
    blocks = ceil_div(patches, max(most, 16))
    if blocks > 1:
        blocks = ceil_div(blocks, program.threads) * program.threads
    job_patches = ceil_div(patches, min(blocks, ceil_div(patches, 2 * tallest.rows)))
    tile = products.choose_tile(target, job_patches, columns)
    # Every block streams all the weights, which wide vectors can use up faster than they come.
    rows = ceil_div(patches, job_patches) * max(job_patches, target.lanes * 5 // 4)
    cost = positions * (
        rows * channels * columns + patches * (channels + columns) * _TRANSFORM_COST
    )
    return _Choice(cost, transform, tile, grid, job_patches)


def _launch(program: Program, node: Node, finish: Finish, choice: _Choice) -> None:
    x, filter, padding = program[node.inputs["x"]], node.inputs["filter"], node.attrs["padding"]
    cost, transform, tile, grid, job_patches = choice
    x, dilations = elementwise.in_even_rows(program, x), node.attrs["dilations"]
    (channels, columns), positions = filter.shape[2:], transform.inputs**2
    width, patches = tile.vectors * program.target.lanes, x.shape[0] * grid[0] * grid[1]
    blocks = ceil_div(patches, job_patches)
    # Few blocks are also cut by columns, though each part must then transform the image itself.
    job_columns = even_share(columns, ceil_div(columns, ceil_div(program.threads, blocks)), width)
    patch_step, sum_step = (job_patches * n + _SKEW for n in (channels, width))
    scratch = program.per_thread(positions * (patch_step + sum_step))
    shape = (ceil_div(columns, width), positions, channels, width)
    convert = partial(_transformed, transform, shape)
    unroll, lead = program.target.unroll, products.lead_for(program.target, channels * width)
    program.launch(
        Winograd(transform, tile, unroll, lead, finish.tail, dilations != (1, 1)),
        blocks * ceil_div(columns, job_columns),
        cost,
        x=x,
        x_gap=x.row_gap,
        b=program.laid_out(filter, shape, ("winograd", transform, width), convert),
        bias=products.bias_of(program, node),
        out=finish.out,
        out_gap=finish.out.row_gap,
        tail=finish.operands,
        zeros=program.filled(0, (max(channels, width),)),
        scratch=scratch,
        scratch_size=scratch.shape[1],
        patch_step=patch_step,
        sum_step=sum_step,
        size=x.shape[1:3],
        out_size=node.output.shape[1:3],
        padding=(padding[0][0], padding[1][0]),
        dilations=dilations,
        grid=grid,
        patches=patches,
        channels=channels,
        columns=columns,
        job_patches=job_patches,
        job_columns=job_columns,
        column_blocks=ceil_div(columns, job_columns),
    )
    size = f"{positions} x {patches} x {channels} x {columns}"
    detail = f"{size}, Winograd, tile {tile.rows} x {tile.vectors}"
    program.describe(positions * patches * channels * columns, detail)


def _transformed(transform: Transform, shape: tuple[int, ...], filter: Array) -> Array:
    """[panels, positions, channels, width]"""
    (_, positions, channels, width), result = shape, aligned_empty(shape)
    both_axes = np.kron(transform.of_filter(), transform.of_filter()).astype(np.float32)
    for i, panel in enumerate(result):
        taps = np.zeros((3, 3, channels, width), np.float32)
        own = filter[..., i * width : (i + 1) * width]
        taps[..., : own.shape[3]] = own
        with np.errstate(all="ignore"):
            np.matmul(both_axes, taps.reshape(9, -1), out=panel.reshape(positions, -1))
    return result
