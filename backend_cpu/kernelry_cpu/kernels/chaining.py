"""A window and the products on either side of it as one step, which goes a line at a time.

The large images between them are never stored: a few lines of each stay in a thread's cache. The
step calls the kernels that it replaces, so it adds next to nothing to compile.
"""

from collections import Counter
from dataclasses import dataclass

from kernelry_cpu.kernels.gemm import MAX_WINDOW_ROWS, Gemm
from kernelry_cpu.kernels.program import Program, Step, ceil_div
from kernelry_cpu.kernels.views import Buffer, View
from kernelry_cpu.kernels.windows import Window
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.kernel import Arguments
from kernelry_cpu.simd.values import Int

# In floats. A smaller image stays in the cache anyway,
_LARGE_IMAGE = 96 << 10
# and more weights would not, though every line needs them all.
_MOST_WEIGHTS = 64 << 10
# Shorter lines use each weight too few times.
_SHORTEST_LINE = 24
# Fewer lines could not be shared evenly.
_LINES_A_THREAD = 4
# Neighbouring jobs both make the lines that their windows share: at most this part of all.
_MOST_REPEATED = 0.15


@dataclass(frozen=True)
class Chain:
    """A job is some lines of the window's result. One job of each kernel is one line."""

    has_before: bool
    has_after: bool

    def emit(self, f: Function, a: Arguments, job: Int) -> None:
        first, zero = job * a.job_lines, f.integer(0)
        ring = a.thread * a.ring_size if self.has_before else zero
        with f.loop(first, (first + a.job_lines).at_most(a.lines), carry=[zero]) as line:
            if self.has_before:
                line.values = [self._make_lines(f, a, line.index, ring, *line.values)]
            if self.has_after:
                shift = a.thread * a.buffer_size - line.index * a.out_line
                a.window(line.index, a.thread, x=ring, out=shift)
                a.after(line.index, a.thread, a=shift)
            else:
                a.window(line.index, a.thread, x=ring)

    def _make_lines(self, f: Function, a: Arguments, line: Int, ring: Int, made: Int) -> Int:
        """Those under the window that come after the first `made`. Returns the new count."""
        image, y = divmod(line, a.out_height)
        top, start = y * a.stride - a.padding, image * a.height
        end: Int = start + (top + a.reach).at_most(a.height).at_least(0)
        with f.loop((start + top.at_least(0)).at_least(made), end, may_skip=True) as source:
            slot = (source.index - start) & a.line_mask
            a.before(source.index, a.thread, out=ring + (slot - source.index) * a.line)
        return end


def chain_windows(program: Program) -> None:
    """Replace each window that gains by it, and its neighbours, with a chain."""
    if not any(isinstance(step.kernel.template, Window) for step in program.steps):
        return
    remaining = program.steps[::-1]
    steps: list[Step] = []
    uses = Counter(v.buffer for s in remaining for v in s.arguments if isinstance(v, View))
    uses.update(program.outputs)
    while remaining:
        step = remaining.pop()
        w = Arguments(**step.named()) if isinstance(step.kernel.template, Window) else None
        if w and w.lines >= _LINES_A_THREAD * program.threads:
            before = steps.pop() if steps and _can_precede(program, steps[-1], w, uses) else None
            after = remaining.pop() if remaining and _can_follow(remaining[-1], w, uses) else None
            if before or after:
                step = _chain(program, before, step, after)
        steps.append(step)
    program.steps = steps


def _product_by_lines(
    step: Step, image: View, width: int, uses: Counter[Buffer]
) -> Arguments | None:
    """The step's arguments, if it is one product that alone shares `image` with the window."""
    if not isinstance(step.kernel.template, Gemm) or uses[image.buffer] != 2:
        return None
    g = Arguments(**step.named())
    is_whole = step.jobs == g.row_blocks * g.panel_blocks and image.size == image.buffer.size
    gains = image.size >= _LARGE_IMAGE and g.b.size <= _MOST_WEIGHTS and width >= _SHORTEST_LINE
    return g if is_whole and gains else None


def _can_precede(program: Program, step: Step, w: Arguments, uses: Counter[Buffer]) -> bool:
    g = _product_by_lines(step, w.x, w.size[1], uses)
    if g is None or g.out.buffer is not w.x.buffer or not g.out_row == g.columns == w.channels:
        return False
    repeated = (program.threads - 1) * (_reach(w) - w.stride_y) * w.size[1]
    fits = "window_width" not in vars(g) or w.size[1] <= MAX_WINDOW_ROWS
    whole = g.row_count * w.channels == w.x.size
    small_ring = 2 * _reach(w) <= w.size[0]
    return bool(fits and whole and small_ring and repeated <= _MOST_REPEATED * g.row_count)


def _can_follow(step: Step, w: Arguments, uses: Counter[Buffer]) -> bool:
    g = _product_by_lines(step, w.out, w.out_size[1], uses)
    if g is None or g.a.buffer is not w.out.buffer or "window_width" in vars(g):
        return False
    same_rows = g.a.offset == w.out.offset and g.a_row == w.channels
    return bool(same_rows and g.row_count * w.channels == w.out.size)


def _reach(w: Arguments) -> int:
    return int((w.window[0] - 1) * w.dilation_y + 1)


def _by_lines(program: Program, product: Step, width: int, **changes: View) -> Step:
    columns = product.named()["columns"]
    blocks = {"job_rows": width, "row_blocks": product.named()["row_count"] // width}
    return program.changed(product, job_columns=columns, panel_blocks=1, **blocks, **changes)


def _chain(program: Program, before: Step | None, window: Step, after: Step | None) -> Step:
    w, parts = Arguments(**window.named()), [step for step in (before, window, after) if step]
    cost = sum(part.cost for part in parts)
    jobs = program.wanted_jobs(cost)
    arguments: dict[str, int | Step] = {}
    window = program.changed(window, job_lines=1)
    if before:
        # A power of two, so that a mask finds a line's place.
        slots, line = 1 << (_reach(w) - 1).bit_length(), w.size[1] * w.channels
        ring = program.per_thread(slots * line)
        window = program.changed(window, x=ring, image_size=0, line_mask=slots - 1)
        arguments |= {
            "before": _by_lines(program, before, w.size[1], out=ring),
            "ring_size": ring.shape[1],
            "line_mask": slots - 1,
            "line": line,
            "height": w.size[0],
            "out_height": w.out_size[0],
            "stride": w.stride_y,
            "padding": w.padding[0],
            "reach": _reach(w),
        }
        if (shared := _reach(w) - w.stride_y) > 0:
            affordable = int(_MOST_REPEATED / 3 * w.lines * w.stride_y / shared)
            jobs = min(jobs, max(1, affordable // program.threads) * program.threads)
    if after:
        out_line = w.out_size[1] * w.channels
        buffer = program.per_thread(out_line)
        window = program.changed(window, out=buffer)
        after = _by_lines(program, after, w.out_size[1], a=buffer)
        arguments |= {"after": after, "buffer_size": buffer.shape[1], "out_line": out_line}
    job_lines = ceil_div(w.lines, jobs)
    arguments |= {"window": window, "lines": w.lines, "job_lines": job_lines}
    template = Chain(bool(before), bool(after))
    step = program.step(template, ceil_div(w.lines, job_lines), cost, arguments)
    step.name = max(parts, key=lambda part: part.multiply_adds).name
    step.multiply_adds = sum(part.multiply_adds for part in parts)
    step.detail = "; ".join(part.detail.split(",")[0] for part in parts)
    return step
