"""Weighted sums of entries along one axis."""

import math

from kernelry_cpu.impl.movement import check_indices
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import with_padding
from kernelry_gpu.kernels.table import NUMBERS, Task, kernel
from kernelry_gpu.layout import FLOAT16, FLOAT32, View
from kernelry_gpu.sources import c_type, source


@kernel("Resample", dtypes=tuple(t for t in NUMBERS if t != FLOAT16), checks="indices", reads=True)
def resample(encoder: Encoder, task: Task) -> View:
    axis, shape = task.attrs["axis"], task.inputs["x"].shape
    known = encoder.read(task.inputs["indices"])
    assert known is not None
    check_indices(known, shape, axis, task.name)
    x, indices, weights = (encoder.view(task.inputs[name]) for name in ("x", "indices", "weights"))
    y, (taps, count) = encoder.empty(task.output.shape, x.dtype), indices.shape
    if y.size == 0:
        return y
    inner, x_pitch, y_pitch = 1, x.room, y.room
    if axis < len(shape) - 1:
        x = with_padding(encoder, x, y.block.padding)
        inner = y.strides[axis]
        x_pitch, y_pitch = shape[axis] * inner, count * inner
    tuning = encoder.tuning
    lanes = tuning.lanes if tuning.pack and x.dtype == FLOAT32 and inner % tuning.lanes == 0 else 1
    items = math.prod(shape[:axis]) * count * inner // lanes
    encoder.launch(
        source("resample", dtype=x.dtype, lanes=lanes, INDEX=c_type(indices.dtype)),
        items,
        *(view.block for view in (x, indices, weights, y)),
        (items, count, shape[axis], inner),
        (x_pitch, y_pitch, indices.room, weights.room),
        taps,
    )
    return y
