"""A product with its operands ready, and the step that computes it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.epilogue import Destination
from kernelry_cpu.kernels.products import few_columns, gemm, tiling
from kernelry_cpu.kernels.products.arithmetic import MULTIPLY_ADD, PLAIN, BFloat16, Dot, Format
from kernelry_cpu.kernels.products.packing import RightSide, packed
from kernelry_cpu.program.jobs import MOVE_COST, ceil_div, even_share
from kernelry_cpu.program.lengths import Length, divides, hint, larger, smaller
from kernelry_cpu.program.program import Program, Step
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.elements import FLOAT16, FLOAT32, UINT16, DType
from kernelry_cpu.simd.targets import Target, Tile

# In bytes: rows stream past resident weights in blocks of this size.
_SMALL_ROW_BLOCK = 32 << 10
# Larger weights stream past blocks of rows that fill this part of the second-level cache.
_LARGE_ROW_BLOCK = 3 / 8


@dataclass(frozen=True)
class LeftSide:
    start: View
    batch: Length
    rows: Length
    strides: gemm.Strides[Length]
    kind: gemm.RowKind = "strided"
    convolution: gemm.Convolution[View, Length] | None = None
    # How many elements a row brings into the cache, as a multiple of the depth.
    footprint: int = 1
    # How many neighbouring taps of a window are read as one.
    joined_taps: int = 1


@dataclass(frozen=True)
class Product:
    left: LeftSide
    # [batch, panels, taps, depth, width]
    panels: View
    columns: Length
    tile: Tile
    bias: View
    destination: Destination
    dot: Dot = MULTIPLY_ADD
    format: Format = PLAIN
    template: Callable[..., gemm.Gemm] = gemm.Gemm
    tables: tuple[View, ...] = ()
    # In place of the target's `panel_lead`.
    lead: int = 0

    @property
    def depth(self) -> Length:
        """In lines of a panel."""
        return self.panels.shape[2] * self.panels.shape[3]

    @property
    def line_terms(self) -> int:
        return self.dot.depth * self.format.steps

    @property
    def multiply_adds(self) -> Length:
        return self.left.batch * self.left.rows * self.depth * self.line_terms * self.columns

    @property
    def cost(self) -> Length:
        """With few rows, most of it is reading the weights."""
        moves = self.left.batch * self.depth * self.columns
        return self.multiply_adds // self.dot.depth + moves * MOVE_COST

    @property
    def sizes(self) -> str:
        terms = self.depth * self.line_terms
        return f"{self.left.batch} x {self.left.rows} x {terms} x {self.columns}"

    def launch(self, program: Program) -> None:
        """In blocks that suit the caches."""
        left, (_, panel_count, _, tap_depth, width) = self.left, self.panels.shape
        jobs = ceil_div(program.wanted_jobs(self.cost), left.batch)
        itemsize, height = self.panels.dtype.itemsize, self.tile.rows
        if hint(self.depth * self.columns) * itemsize <= gemm.RESIDENT_WEIGHTS:
            block, shares = _SMALL_ROW_BLOCK, jobs
        else:
            block = int(_LARGE_ROW_BLOCK * program.target.cache)
            shares = ceil_div(jobs, 2 * panel_count)
        row_bytes = tap_depth * self.line_terms * left.footprint * left.start.dtype.itemsize
        most = larger(block // row_bytes, 8 * height)
        most = smaller(most, gemm.MAX_WINDOW_ROWS) if left.convolution else most
        job_rows = even_share(left.rows, smaller(most, ceil_div(left.rows, shares)), height)
        column_shares = ceil_div(jobs, ceil_div(left.rows, job_rows))
        job_columns = even_share(self.columns, ceil_div(self.columns, column_shares), width)
        program.steps.append(self.step(program, job_rows, job_columns))

    def step(self, program: Program, job_rows: Length, job_columns: Length) -> Step:
        target = program.target
        left = self.left
        panels = self.panels
        epilogue = self.destination.epilogue
        lanes, width = target.lanes_for(panels.dtype.itemsize), panels.shape[4]
        run = panels.shape[3] * left.joined_taps
        template: gemm.Gemm
        if width == 1:
            ragged = not divides(lanes, run)
            template = few_columns.FewColumns(self.tile, epilogue, left.kind, ragged_depth=ragged)
        else:
            unroll = next(
                n for n in (target.unroll, 3, 1) if n <= target.unroll and divides(n, run)
            )
            lead = self.lead or tiling.lead_for(target, self.depth * width * panels.dtype.itemsize)
            ragged = not divides(width, self.columns)
            template = self.template(
                self.tile, epilogue, left.kind, unroll, ragged, lead, self.dot, self.format
            )
        matrices = gemm.Matrices(
            a=left.start,
            b=panels,
            b_batch=panels.strides[0] if panels.shape[0] > 1 else 0,
            bias=self.bias,
            output=self.destination.output,
            columns=self.columns,
            depth=self.depth,
            tap_depth=run,
            strides=left.strides,
            convolution=left.convolution,
            tables=self.tables,
        )
        blocks = ceil_div(left.rows, job_rows), ceil_div(self.columns, job_columns)
        step = program.step(
            template,
            gemm.Arguments(matrices, left.rows, job_rows, job_columns, *blocks),
            lanes=lanes,
            jobs=left.batch * blocks[0] * blocks[1],
            cost=self.cost,
        )
        step.multiply_adds = self.multiply_adds
        step.detail = f"{self.sizes}, {left.kind}, tile {self.tile.rows} x {self.tile.vectors}"
        return step


def narrowest(
    target: Target, right: RightSide, dtype: DType, may_narrow: bool = True
) -> tuple[RightSide, DType, Format]:
    """How to keep weights that are computed with as `dtype`."""
    if may_narrow and dtype == FLOAT32 and right.encoding == "bfloat16":
        return right, UINT16, BFloat16()
    if may_narrow and dtype == FLOAT32 and right.encoding == "float16" and target.full_floats:
        return right, FLOAT16, PLAIN
    return right._replace(encoding=""), dtype, PLAIN


def in_parts(
    program: Program, left: LeftSide, right: RightSide, bias: View, destination: Destination
) -> Iterator[Product]:
    """One for each part of the depth, which adds to the result of the part before."""
    target, dtype = program.target, left.start.dtype
    _, taps, depth, columns = (right.shape[axis] for axis in right.perm)
    decodes = narrowest(target, right, dtype)[2] != PLAIN
    tile = tiling.choose_tile(target, dtype, left.rows, columns, decodes)
    lanes = target.lanes_for(dtype.itemsize)
    width, part_depth = tile.vectors * lanes, tiling.part_depth(target, dtype, columns, taps, depth)
    if tiling.has_few_columns(lanes, part_depth * left.joined_taps, columns):
        tile, width = few_columns.TILE, 1
    right, stored, format = narrowest(target, right, dtype, width > 1)
    so_far = None
    for panels in packed(program, right, stored, width, part_depth):
        depth -= panels.shape[3]
        stage = Destination(program.new(destination.out.shape, dtype)) if depth else destination
        yield Product(
            left, panels, columns, tile, bias, stage.after_adding(so_far, dtype), format=format
        )
        if depth:
            left = replace(left, start=left.start._replace(offset=left.start.offset + part_depth))
            bias, so_far = elementwise.zeros(program, bias.size, dtype), stage.out
