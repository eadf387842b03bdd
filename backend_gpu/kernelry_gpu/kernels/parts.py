"""Cutting a long sum into parts, to keep it accurate and fill the device, and adding them up."""

import math

from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.epilogue import Epilogue, epilogue_of, plain, sum_type
from kernelry_gpu.kernels.reduction import reduce
from kernelry_gpu.kernels.table import Task
from kernelry_gpu.layout import View, ceil_div
from kernelry_gpu.sources import source

# The most terms that are added to one accumulator. ResNet's longest sums have 4,608.
LONGEST_CHAIN = 5120
# A part starts at a whole step of every kernel.
_GRAIN = 32
_MOST_PARTS = 64


def part_length(terms: int, chains: int, wanted: int = 1, least: int = 128) -> int:
    """For a sum that has this many `chains`, in `wanted` parts if each keeps `least` terms."""
    parts = max(ceil_div(terms, LONGEST_CHAIN * chains), min(wanted, terms // least))
    return max(terms, 1) if parts <= 1 else max(terms // parts // _GRAIN, 1) * _GRAIN


def first_epilogue(
    encoder: Encoder, task: Task, parts: int, lanes: int, groups: int = 1
) -> Epilogue:
    """That of the kernel which sums. If there are several parts, it only stores them."""
    if parts == 1:
        return epilogue_of(encoder, task, lanes, groups)
    *rows, channels = task.output.shape
    y = encoder.empty((parts, math.prod(rows), channels), sum_type(task), -channels % lanes)
    return plain(encoder, y, lanes * (groups == 1 or channels // groups % lanes == 0))


def finished(encoder: Encoder, task: Task, first: Epilogue, parts: int, lanes: int) -> View:
    if parts == 1:
        return first.y
    x = reduce(encoder, "Sum", first.y, (0,)) if parts > _MOST_PARTS else first.y
    last = epilogue_of(encoder, task, lanes)
    program = source("formula", "epilogue", "sum_parts", dtype=x.dtype, lanes=lanes, **last.macros)
    encoder.launch(
        program, x.shape[1] * x.room // lanes, x.block, (*x.shape, x.room), *last.arguments
    )
    return last.y
