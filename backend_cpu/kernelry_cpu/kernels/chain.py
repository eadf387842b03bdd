"""A window and the products on either side of it as one step, which goes a line at a time.

    for line in the job's lines of the window's result:
        for source in the lines under the window that are not yet made:
            ring[source % slots] = before(source)
        buffer = window(ring)
        out[line] = after(buffer)

The large images between them are never stored: a few lines of each stay in a thread's cache. The
step calls the kernels that it replaces, so it adds next to nothing to compile.
"""

import math
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from typing_extensions import override

from kernelry_cpu.kernels import windows
from kernelry_cpu.kernels.products import gemm
from kernelry_cpu.kernels.products.product import Product
from kernelry_cpu.program.jobs import ceil_div
from kernelry_cpu.program.lengths import Length, hint, larger, smaller
from kernelry_cpu.program.program import Program, Step
from kernelry_cpu.simd.abi import Callee, Slot, Template, Word
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.values import Int

# Neighbouring jobs both make the lines that their windows share: at most this part of all.
MOST_REPEATED = 0.15

ProductCall = TypeVar("ProductCall", covariant=True)
WindowCall = TypeVar("WindowCall", covariant=True)


class Before(NamedTuple, Generic[ProductCall, Word]):
    product: ProductCall
    ring_size: Word
    line_mask: Word
    line_size: Word
    # Vertically: the window's input and result, and its geometry.
    height: Word
    out_height: Word
    stride: Word
    padding: Word
    reach: Word


class After(NamedTuple, Generic[ProductCall, Word]):
    product: ProductCall
    buffer_size: Word
    line_size: Word


class Arguments(NamedTuple, Generic[ProductCall, WindowCall, Word]):
    before: Before[ProductCall, Word] | None
    after: After[ProductCall, Word] | None
    window: WindowCall
    lines: Word
    job_lines: Word


_Gemm = Callee[gemm.Arguments[Slot, Slot]]
_Code = Arguments[_Gemm, Callee[windows.Arguments[Slot, Slot]], Int]


@dataclass(frozen=True)
class Chain(Template[Arguments[Step, Step, Length], _Code]):
    """A job is some lines of the window's result. One job of each kernel is one line."""

    @override
    def emit(self, f: Function, a: _Code, job: Int, thread: Int) -> None:
        first, zero, slots = job * a.job_lines, f.integer(0), a.window.slots
        ring = thread * a.before.ring_size if a.before else zero
        with f.loop(first, (first + a.job_lines).at_most(a.lines), carry=[zero]) as line:
            if a.before:
                line.values = [_make_lines(a.before, line.index, thread, ring, *line.values)]
            if a.after:
                shift = thread * a.after.buffer_size - line.index * a.after.line_size
                a.window(line.index, thread, {slots.x: ring, slots.output.start: shift})
                a.after.product(line.index, thread, {a.after.product.slots.matrices.a: shift})
            else:
                a.window(line.index, thread, {slots.x: ring})


def _make_lines(a: Before[_Gemm, Int], line: Int, thread: Int, ring: Int, made: Int) -> Int:
    """Those under the window that come after the first `made`. Returns the new count."""
    image, y = divmod(line, a.out_height)
    top, start = y * a.stride - a.padding, image * a.height
    end = start + (top + a.reach).at_most(a.height).at_least(0)
    with line.f.loop((start + top.at_least(0)).at_least(made), end, may_skip=True) as source:
        slot = (source.index - start) & a.line_mask
        shift = ring + (slot - source.index) * a.line_size
        a.product(source.index, thread, {a.product.slots.matrices.output.start: shift})
    return end


def launch(
    program: Program, before: Product | None, slide: windows.Slide, after: Product | None
) -> int:
    """Nothing else reads the images between them. Returns which of them does the most work."""
    (_, height, width, channels), (_, out_height, out_width, _) = slide.x.shape, slide.shape
    reach, stride = (slide.window[0] - 1) * slide.dilations[0] + 1, slide.strides[0]
    first, last, ring = None, None, None
    if before:
        # A power of two, so that a mask finds a line's place.
        slots, line = 1 << (reach - 1).bit_length(), width * channels
        ring = program.per_thread(slots * line, slide.x.dtype), slots
        before = replace(before, destination=before.destination._replace(out=ring[0]))
        geometry = height, out_height, stride, slide.padding[0], reach
        step = before.step(program, width, before.columns)
        first = Before(step, ring[0].shape[1], slots - 1, line, *geometry)
    if after:
        buffer = program.per_thread(out_width * channels, slide.destination.out.dtype)
        slide = replace(slide, destination=slide.destination._replace(out=buffer))
        after = replace(after, left=replace(after.left, start=buffer))
        step = after.step(program, out_width, after.columns)
        last = After(step, buffer.shape[1], out_width * channels)
    window = slide.step(program, 1, ring)
    parts = [step for step in (first and first.product, window, last and last.product) if step]

    cost = sum(part.cost for part in parts)
    jobs = program.wanted_jobs(cost)
    if before and reach > stride:
        least_lines = math.ceil(3 / MOST_REPEATED) * (reach - stride)
        affordable = slide.lines * stride // least_lines
        jobs = smaller(jobs, larger(1, affordable // program.threads) * program.threads)
    job_lines = ceil_div(slide.lines, jobs)
    arguments = Arguments(first, last, window, slide.lines, job_lines)
    step = program.launch(
        Chain(), arguments, lanes=1, jobs=ceil_div(slide.lines, job_lines), cost=cost
    )
    step.multiply_adds = sum(part.multiply_adds for part in parts)
    step.detail = "; ".join(each.sizes for each in (before, slide, after) if each)
    return max(range(len(parts)), key=lambda i: hint(parts[i].multiply_adds))
