"""Kernels that move elements without changing them. Most are a copy between strided views."""

import math

import kernelry as kr
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import as_bits, copy_into, fill, map_into, reshaped
from kernelry_gpu.kernels.table import ALL, Task, kernel
from kernelry_gpu.layout import View, row_length
from kernelry_gpu.sources import c_type, source


def _result(encoder: Encoder, task: Task) -> View:
    return encoder.empty(task.output.shape, task.output.dtype)


@kernel("Reshape", dtypes=ALL, computes=False)
def reshape(encoder: Encoder, task: Task) -> View:
    return reshaped(encoder, encoder.view(task.inputs["x"]), task.output.shape)


@kernel("Transpose", dtypes=ALL, computes=False)
def transpose(encoder: Encoder, task: Task) -> View:
    x = encoder.view(task.inputs["x"]).permuted(task.attrs["perm"])
    return copy_into(encoder, _result(encoder, task), x)


@kernel("BroadcastTo", dtypes=ALL, computes=False)
def broadcast_to(encoder: Encoder, task: Task) -> View:
    return copy_into(encoder, _result(encoder, task), encoder.view(task.inputs["x"]))


@kernel("Slice", dtypes=ALL, computes=False)
def strided_slice(encoder: Encoder, task: Task) -> View:
    attrs = task.attrs
    x = encoder.view(task.inputs["x"]).part(attrs["begin"], attrs["size"], attrs["strides"])
    return copy_into(encoder, _result(encoder, task), x)


@kernel("Concat", dtypes=ALL, computes=False)
def concat(encoder: Encoder, task: Task) -> View:
    y, begin = _result(encoder, task), [0] * len(task.output.shape)
    for x in task.inputs["tensors"]:
        copy_into(encoder, y.part(tuple(begin), x.shape), encoder.view(x))
        begin[task.attrs["axis"]] += x.shape[task.attrs["axis"]]
    return y


@kernel("PadV2", dtypes=ALL, computes=False)
def pad(encoder: Encoder, task: Task) -> View:
    x = encoder.view(task.inputs["x"])
    y = fill(encoder, _result(encoder, task), task.attrs["constant_value"])
    copy_into(encoder, y.part(tuple(before for before, _ in task.attrs["paddings"]), x.shape), x)
    return y


@kernel("Select", dtypes=ALL, computes=False)
def select(encoder: Encoder, task: Task) -> View:
    inputs = {name: as_bits(encoder.view(task.inputs[name])) for name in ("condition", "a", "b")}
    y = _result(encoder, task)
    map_into(encoder, as_bits(y), "condition ? a : b", inputs)
    return y


@kernel("GatherV2", dtypes=ALL, computes=False, reads="indices")
def gather(encoder: Encoder, task: Task) -> View:
    shape, axis = task.inputs["x"].shape, task.attrs["axis"]
    length = shape[axis]
    # A kernel cannot raise, so the host checks, even if that means waiting for the indices.
    known = encoder.read(task.inputs["indices"])
    for index in (int(known.min()), int(known.max())) if known.size else ():
        if not -length <= index < length:
            raise kr.IndexingError(
                f"GatherV2: index {index} is out of range for axis {axis} of x {shape}. "
                f"Use {-length} to {length - 1}."
            )
    x, indices = (encoder.view(task.inputs[name]) for name in ("x", "indices"))
    y = _result(encoder, task)
    program = source("gather", dtype=as_bits(x).dtype, INDEX=c_type(indices.dtype))
    sizes = (y.size, indices.size, length, math.prod(shape[axis + 1 :]))
    rows = (row_length(x.shape), x.room, row_length(y.shape), y.room)
    encoder.launch(program, y.size, x.block, indices.block, y.block, sizes, rows)
    return y
