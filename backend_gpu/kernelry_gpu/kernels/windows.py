"""Kernels that slide a window over each channel alone: depthwise convolution and pooling."""

from typing import Any

from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.epilogue import EPILOGUE_MACROS, epilogue_arguments
from kernelry_gpu.kernels.mapping import copy_into, fill, scalar
from kernelry_gpu.kernels.reduction import extreme
from kernelry_gpu.kernels.table import FLOATS, NUMBERS, Task, kernel
from kernelry_gpu.layout import FLOAT32, Shape, View, ceil_div, round_up
from kernelry_gpu.sources import source

# Adjacent output pixels that a work-item computes, sharing each weight that it loads.
_PIXELS = 4
_MAX_STEP = 1 << 24


def geometry_fits(task: Task) -> bool:
    """Whether coordinates stay within the kernels' 32-bit ints."""
    attrs = task.attrs
    numbers = (*attrs["strides"], *attrs["dilations"], *sum(attrs["padding"], ()))
    return bool(max(*numbers, *attrs.get("window", ()), *task.inputs["x"].shape[1:3]) < _MAX_STEP)


def geometry_arguments(task: Task, window: Shape) -> tuple[Shape, ...]:
    """The GEOMETRY parameters of prelude.cl."""
    attrs = task.attrs
    before = tuple(pair[0] for pair in attrs["padding"])
    sizes = (task.inputs["x"].shape[1:3], task.output.shape[1:3], window)
    return *sizes, attrs["strides"], attrs["dilations"], before


def _slide(
    encoder: Encoder, task: Task, mode: str, window: Shape, start: Any, weights: Any = None
) -> View:
    x, y = encoder.view(task.inputs["x"]), encoder.empty(task.output.shape, task.output.dtype)
    tuning, (batch, height, width, channels) = encoder.tuning, y.shape
    multiplier = channels // x.shape[3]
    packed = tuning.pack and y.dtype == FLOAT32 and multiplier == 1
    lanes = tuning.lanes if packed and x.room % tuning.lanes == 0 else 1
    vectors = ceil_div(channels, lanes)
    run = vectors if tuning.coarse else 1
    count = batch * height * ceil_div(width, _PIXELS) * ceil_div(vectors, run)
    macros = {"ROWS": _PIXELS, "VECTORS": 1, mode: 1, **EPILOGUE_MACROS}
    encoder.launch(
        source("epilogue", "slide", dtype=y.dtype, lanes=lanes, **macros),
        count,
        x.block,
        weights or x.block,
        *geometry_arguments(task, window),
        (count, vectors, run, multiplier),
        (x.room, round_up(channels, tuning.lanes)),
        start,
        *epilogue_arguments(encoder, task, y, lanes),
        work=y.size * window[0] * window[1],
    )
    return y


@kernel("MaxPool", dtypes=NUMBERS, accepts=geometry_fits)
def max_pool(encoder: Encoder, task: Task) -> View:
    return _slide(encoder, task, "MAXIMUM", task.attrs["window"], extreme(task.output.dtype, -1))


@kernel("AvgPool", dtypes=FLOATS, accepts=geometry_fits)
def avg_pool(encoder: Encoder, task: Task) -> View:
    return _slide(encoder, task, "AVERAGE", task.attrs["window"], scalar(0, task.output.dtype))


@kernel(
    "DepthwiseConv2dNative",
    "FusedDepthwiseConv2D",
    dtypes=FLOATS,
    accepts=geometry_fits,
    weights="filter",
)
def depthwise_conv2d(encoder: Encoder, task: Task) -> View:
    filter, dtype = task.inputs["filter"], task.output.dtype
    height, width, inputs, multiplier = filter.shape
    pitch = round_up(inputs * multiplier, encoder.tuning.lanes)

    def by_output_channel(encoder: Encoder, given: View) -> View:
        rows = fill(encoder, encoder.empty((height, width, pitch), dtype, 0), 0)
        copy_into(
            encoder, rows.restrided(given.shape, (width * pitch, pitch, multiplier, 1)), given
        )
        return rows

    weights = encoder.rearranged(filter, "depthwise", by_output_channel)
    return _slide(encoder, task, "DEPTHWISE", (height, width), scalar(0, dtype), weights)
