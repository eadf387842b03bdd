"""Reductions, as passes that each shorten one run of axes: on a GPU, up to 16,384 times."""

import math
from itertools import groupby

import numpy as np

from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import copy_into, fill, reshaped, scalar
from kernelry_gpu.kernels.table import FLOATS, NUMBERS, ORDERED, Task, kernel
from kernelry_gpu.kernels.teams import team_source, teams_for
from kernelry_gpu.layout import DType, Shape, View, ceil_div

# What one work-item adds up. Short chains keep a GPU busy, and rounding errors from piling up.
_CHAIN = 64
_COMBINE = {"Sum": "SUMMED", "Mean": "SUMMED", "Prod": "MULTIPLIED"}
_COMBINE |= {"Max": "LARGER", "Any": "LARGER", "Min": "SMALLER", "All": "SMALLER"}
# The result over no elements.
_OF_NOTHING = {"Sum": 0, "Mean": math.nan, "Prod": 1, "Any": 0, "All": 1}


def extreme(dtype: DType, sign: int) -> np.generic:
    """The highest value of `dtype` for a sign of 1, and the lowest for -1."""
    if dtype.kind == "f":
        return scalar(sign * math.inf, dtype)
    if dtype.kind == "b":
        return np.uint8(sign > 0)
    return scalar(np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min, dtype)


def reduce(encoder: Encoder, name: str, x: View, axes: Shape) -> View:
    """`x`, which is a whole block and not empty, with length 1 along `axes`."""
    runs = [[*run] for reduced, run in groupby(range(len(x.shape)), axes.__contains__) if reduced]
    count = math.prod(x.shape[axis] for axis in axes)
    for run in runs:
        # Padding lanes part the last axis from the one before it.
        apart = run[-1] == len(x.shape) - 1 and x.block.padding and len(run) > 1
        for part in (run[-1:], run[:-1]) if apart else (run,):
            while math.prod(x.shape[axis] for axis in part) > 1:
                left = math.prod(x.shape[axis] for axis in axes)
                x = _shorten(encoder, name, x, part, left, count if name == "Mean" else 1)
    return x


def _shorten(encoder: Encoder, name: str, x: View, run: list[int], left: int, divisor: int) -> View:
    """One pass over adjacent axes. The pass that ends the whole reduction divides."""
    before, after = x.shape[: run[0]], x.shape[run[-1] + 1 :]
    length, lines = math.prod(x.shape[axis] for axis in run), math.prod(before)
    tuning, dtype, combine = encoder.tuning, x.dtype, _COMBINE[name]
    # The elements from one index of the run to the next, or if it ends the shape, in all of it.
    span = x.strides[run[-1]] if after else length + x.block.padding
    packed = tuning.pack and dtype == np.float32 and span % tuning.lanes == 0
    lanes = tuning.lanes if packed else 1
    if combine in ("LARGER", "SMALLER"):
        start = extreme(dtype, 1 if combine == "SMALLER" else -1)
    else:
        start = scalar(int(name == "Prod"), dtype)
        if dtype.kind == "i":
            dtype = np.dtype(f"u{dtype.itemsize}")  # signed overflow is undefined in C
    program = team_source(encoder, "reduce", dtype=dtype, lanes=lanes, COMBINE=combine)
    steps = length if after else ceil_div(length, lanes)
    teams = teams_for(encoder, program, steps, span // lanes if after else 1)
    pieces = ceil_div(steps, _CHAIN * teams.size)
    if pieces > 1 and not tuning.coarse:
        # There is another pass anyway, so this one may as well fill the device.
        wanted = 2 * tuning.limits.compute_units * encoder.group_for(program) // teams.items(lines)
        pieces = max(pieces, min(wanted, steps // (8 * teams.size)))
    pieces = ceil_div(steps, share := ceil_div(steps, pieces))
    shape = (*before, *[1] * (len(run) - 1), pieces, *after)
    y = encoder.empty(shape, x.dtype, x.block.padding if after else 0)
    encoder.launch(
        program,
        teams.items(lines * pieces),
        x.block,
        y.block,
        teams.argument(lines * pieces),
        (pieces, share, steps, 0 if after else length),
        (span * length, span) if after else (span, lanes),
        start,
        scalar(divisor if left // length * pieces == 1 else 1, dtype),
    )
    return y


def _reduction(encoder: Encoder, task: Task) -> View:
    x, (shape, dtype) = encoder.view(task.inputs["x"]), (task.output.shape, task.output.dtype)
    if x.size == 0:
        return fill(encoder, encoder.empty(shape, dtype), _OF_NOTHING.get(task.name, 0))
    y = reduce(encoder, task.name, x, task.attrs["axes"])
    if y.block is x.block:  # no axis was longer than 1, but a result owns its memory
        y = copy_into(encoder, encoder.empty(y.shape, dtype), y)
    return reshaped(encoder, y, shape)


kernel("Sum", dtypes=NUMBERS, widens=True)(_reduction)
kernel("Mean", "Prod", dtypes=FLOATS, widens=True)(_reduction)
kernel("Max", "Min", "All", "Any", dtypes=ORDERED, widens=True)(_reduction)
