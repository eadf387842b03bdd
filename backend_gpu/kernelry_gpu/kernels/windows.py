"""Kernels that slide a window over each channel alone: depthwise convolution and pooling."""

import math
from typing import Any

from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.epilogue import plain, sum_type
from kernelry_gpu.kernels.factors import Weights, factors_of, plain_factors
from kernelry_gpu.kernels.mapping import reshaped, scalar, widened
from kernelry_gpu.kernels.parts import finished, first_epilogue, part_length
from kernelry_gpu.kernels.reduction import extreme, reduce
from kernelry_gpu.kernels.table import FLOATS, LEVELS, NUMBERS, Task, kernel
from kernelry_gpu.layout import FLOAT32, UINT32, Shape, View, ceil_div, round_up
from kernelry_gpu.sources import source

# Adjacent output pixels that a work-item computes, sharing each weight that it loads.
_PIXELS = 4
_MAX_STEP = 1 << 24


def geometry_fits(task: Task) -> bool:
    """Whether coordinates stay within the kernels' 32-bit ints."""
    attrs, window = task.attrs, task.attrs.get("window", ())
    numbers = (*attrs["strides"], *attrs["dilations"], *sum(attrs["padding"], ()), *window)
    is_near = all(n < _MAX_STEP for n in (*numbers, *task.inputs["x"].shape[1:3]))
    return is_near and math.prod(window) < 1 << 30


def geometry_arguments(task: Task, window: Shape) -> tuple[Shape, ...]:
    """The GEOMETRY parameters of prelude.cl."""
    attrs = task.attrs
    before = tuple(pair[0] for pair in attrs["padding"])
    sizes = (task.inputs["x"].shape[1:3], task.output.shape[1:3], window)
    return *sizes, attrs["strides"], attrs["dilations"], before


def _slide(
    encoder: Encoder, task: Task, mode: str, window: Shape, weights: Weights | None = None
) -> View:
    x, tuning = widened(encoder, encoder.view(task.inputs["x"])), encoder.tuning
    (batch, height, width, channels), cells = task.output.shape, math.prod(window)
    dtype, multiplier = sum_type(task) if weights else x.dtype, channels // x.shape[3]
    packed = tuning.pack and multiplier == 1 and (dtype == FLOAT32 or (weights and dtype == UINT32))
    lanes = tuning.lanes if packed and x.room % tuning.lanes == 0 else 1
    vectors, rows = ceil_div(channels, lanes), batch * height * width
    run = vectors if tuning.coarse else 1
    count = batch * height * ceil_div(width, _PIXELS) * ceil_div(vectors, run)
    wanted = tuning.limits.compute_units * (1 if tuning.coarse else 256) // count
    share = part_length(cells, 1, wanted, least=32)
    parts = max(ceil_div(cells, share), 1)
    if weights:
        factors = factors_of(encoder, task, x, weights, round_up(channels, tuning.lanes), cells)
        epilogue = first_epilogue(encoder, task, parts, lanes)
    else:
        shape = task.output.shape if parts == 1 else (parts, *task.output.shape)
        factors = plain_factors(x)
        epilogue = plain(encoder, encoder.empty(shape, dtype), lanes, activates=False)
    start: Any = extreme(dtype, -1) if mode == "MAXIMUM" else scalar(0, dtype)
    macros = {"ROWS": _PIXELS, "VECTORS": 1, mode: 1, **factors.macros, **epilogue.macros}
    encoder.launch(
        source("formula", "epilogue", "factors", "slide", dtype=dtype, lanes=lanes, **macros),
        parts * count,
        *factors.arguments,
        *geometry_arguments(task, window),
        (count, channels, run, multiplier),
        (parts, share, rows, x.room),
        start,
        *epilogue.arguments,
        work=4 * rows * channels * cells,
    )
    if weights or parts == 1:
        return finished(encoder, task, epilogue, parts, lanes)
    y = reduce(encoder, "Max" if mode == "MAXIMUM" else "Sum", epilogue.y, (0,))
    return reshaped(encoder, y, task.output.shape)


@kernel("MaxPool", dtypes=NUMBERS, widens=True, accepts=geometry_fits)
@kernel("AvgPool", dtypes=FLOATS, widens=True, accepts=geometry_fits)
def pool(encoder: Encoder, task: Task) -> View:
    mode = "MAXIMUM" if task.name == "MaxPool" else "AVERAGE"
    return _slide(encoder, task, mode, task.attrs["window"])


@kernel("DepthwiseConv2dNative", "FusedDepthwiseConv2D", dtypes=FLOATS, accepts=geometry_fits)
@kernel("QuantizedDepthwiseConv2D", dtypes=LEVELS, accepts=geometry_fits, replaceable=True)
def depthwise_conv2d(encoder: Encoder, task: Task) -> View:
    filter = task.inputs["filter"]
    shape = (1, 1, math.prod(filter.shape[:2]), task.output.shape[3])
    weights = Weights(filter, "depthwise", shape, lambda own, given: reshaped(own, given, shape))
    return _slide(encoder, task, "DEPTHWISE", filter.shape[:2], weights)
