"""Kernels that move elements without changing them. Most are a strided view, or a copy of one."""

import math

import kernelry as kr
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import as_bits, copy_into, fill, map_into, reshaped
from kernelry_gpu.kernels.table import ALL, Task, kernel
from kernelry_gpu.layout import View, row_length
from kernelry_gpu.sources import c_type, source


def _result(encoder: Encoder, task: Task) -> View:
    return encoder.empty(task.output.shape, task.output.dtype)


@kernel("Reshape", dtypes=ALL)
def reshape(encoder: Encoder, task: Task) -> View:
    return reshaped(encoder, encoder.strided(task.inputs["x"]), task.output.shape)


@kernel("Transpose", dtypes=ALL, views=True)
def transpose(encoder: Encoder, task: Task) -> View:
    return encoder.strided(task.inputs["x"]).permuted(task.attrs["perm"])


@kernel("BroadcastTo", dtypes=ALL, views=True)
def broadcast_to(encoder: Encoder, task: Task) -> View:
    return encoder.strided(task.inputs["x"]).broadcast(task.output.shape)


@kernel("Slice", dtypes=ALL, views=True)
def strided_slice(encoder: Encoder, task: Task) -> View:
    attrs = task.attrs
    return encoder.strided(task.inputs["x"]).part(attrs["begin"], attrs["size"], attrs["strides"])


def _keeps_its_length(task: Task) -> bool:
    return "starts" not in task.inputs and bool(task.attrs["length"] < 0)


@kernel("UpdateCache", dtypes=ALL, accepts=_keeps_its_length, replaceable=True)
def update_cache(encoder: Encoder, task: Task) -> View:
    y, update = (encoder.strided(task.inputs[name]) for name in ("cache", "update"))
    if not (task.attrs["donated"] and y.is_whole):
        y = copy_into(encoder, _result(encoder, task), y)
    begin = [task.attrs["start"] * (i == task.attrs["axis"]) for i in range(len(y.shape))]
    copy_into(encoder, y.part((*begin,), update.shape), update)
    return y


@kernel("Concat", dtypes=ALL)
def concat(encoder: Encoder, task: Task) -> View:
    y, begin = _result(encoder, task), [0] * len(task.output.shape)
    for x in task.inputs["tensors"]:
        copy_into(encoder, y.part(tuple(begin), x.shape), encoder.strided(x))
        begin[task.attrs["axis"]] += x.shape[task.attrs["axis"]]
    return y


@kernel("PadV2", dtypes=ALL)
def pad(encoder: Encoder, task: Task) -> View:
    x = encoder.strided(task.inputs["x"])
    y = fill(encoder, _result(encoder, task), task.attrs["constant_value"])
    copy_into(encoder, y.part(tuple(before for before, _ in task.attrs["paddings"]), x.shape), x)
    return y


@kernel("Select", dtypes=ALL)
def select(encoder: Encoder, task: Task) -> View:
    inputs = {name: as_bits(encoder.strided(task.inputs[name])) for name in ("condition", "a", "b")}
    y = _result(encoder, task)
    map_into(encoder, as_bits(y), "condition ? a : b", inputs)
    return y


@kernel("GatherV2", dtypes=ALL, checks="indices")
def gather(encoder: Encoder, task: Task) -> View:
    shape, axis = task.inputs["x"].shape, task.attrs["axis"]
    length, known = shape[axis], encoder.read(task.inputs["indices"])

    def complaint(index: int) -> Exception:
        return kr.IndexingError(
            f"GatherV2: index {index} is out of range for axis {axis} of x {shape}. "
            f"Use {-length} to {length - 1}."
        )

    for index in (int(known.min()), int(known.max())) if known is not None and known.size else ():
        if not -length <= index < length:
            raise complaint(index)
    x, indices = encoder.view(task.inputs["x"]), encoder.view(task.inputs["indices"])
    y = _result(encoder, task)
    fault = encoder.fault(indices.dtype, complaint) if known is None else (y.block, 0)
    program = source("gather", dtype=as_bits(x).dtype, INDEX=c_type(indices.dtype))
    sizes = (y.size, indices.size, length, math.prod(shape[axis + 1 :]))
    rows = (row_length(x.shape), x.room, row_length(y.shape), y.room)
    encoder.launch(program, y.size, x.block, indices.block, y.block, sizes, rows, *fault)
    return y
