"""Attention in one launch, which reads its heads where they lie and stores no scores."""

from collections.abc import Iterator

from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import as_usual, scalar
from kernelry_gpu.kernels.table import ORDERED, Task, kernel
from kernelry_gpu.layout import FLOAT16, FLOAT32, DType, Shape, View, ceil_div, power_of_two
from kernelry_gpu.sources import c_type, source

_DEEPEST = 512
_ZERO_ROWS = ("never", "masked", "nan")
_HEADS_LAST = (0, 2, 1, 3)


def _is_shallow(task: Task) -> bool:
    return all(task.inputs[name].shape[3] <= _DEEPEST for name in ("key", "value"))


@kernel("Attention", dtypes=ORDERED, accepts=_is_shallow, replaceable=True)
def attention(encoder: Encoder, task: Task) -> View:
    inputs, attrs, (shape, stored) = task.inputs, task.attrs, (task.output.shape, task.output.dtype)
    query, key, value = (_by_rows(encoder, inputs[name]) for name in ("query", "key", "value"))
    (batch, heads, queries, columns), (keys, depth) = shape, key.shape[2:]
    if task.order == _HEADS_LAST:
        y = encoder.empty((batch, queries, heads, columns), stored, 0).permuted(_HEADS_LAST)
    else:
        y = encoder.empty(shape, stored)
    mask, kind = query, 0
    if "mask" in inputs:
        mask = encoder.strided(inputs["mask"]).broadcast((batch, heads, queries, keys))
        kind = 1 if mask.dtype.kind == "b" else 2
    lengths, sinks = (
        encoder.view(inputs[x]) if x in inputs else query for x in ("lengths", "sinks")
    )
    dtype = FLOAT32 if stored == FLOAT16 else stored
    macros: dict[str, object] = {
        "LENGTH": c_type(lengths.dtype) if "lengths" in inputs else "int",
        "DEPTH": max(128, power_of_two(max(depth, columns))),
        **({"HALF_STORAGE": 1} if stored == FLOAT16 else {}),
    }
    is_aligned = key.is_aligned(4) and value.is_aligned(4)
    window, zero_rows = attrs["window"], _ZERO_ROWS.index(attrs["zero_rows"])
    arguments = (
        *(part for x in (query, key, value, y) for part in (x.block, (*x.strides[:3], x.offset))),
        *(mask.block, mask.strides, lengths.block, sinks.block),
        (heads, heads // key.shape[1], queries, keys, depth, columns, mask.offset, is_aligned),
        (kind, "lengths" in inputs, "sinks" in inputs, attrs["causal"], window, zero_rows, 0, 0),
        *(scalar(attrs[name], dtype) for name in ("scale", "softcap")),
    )
    work = 4 * batch * heads * queries * keys * (depth + columns)
    for group, rows in _work_groups(encoder, shape, dtype, max(depth, columns)):
        own = {"TEAMS": 0, "GROUP": group, "QUERIES": rows}
        program = source(
            "team", "scoring", "attention_local", dtype=dtype, lanes=1, **macros, **own
        )
        if encoder.runtime.programs.get(program).work_group >= group:
            across = min(power_of_two(ceil_div(columns, 4)), group)
            blocks = ceil_div(columns, 4 * across)
            items = batch * heads * ceil_div(queries, rows) * blocks * group
            encoder.launch(program, items, *arguments, across, blocks, group=group, work=work)
            return y
    lanes = encoder.tuning.lanes * 4 // dtype.itemsize
    program = source("scoring", "attention_registers", dtype=dtype, lanes=lanes, **macros)
    encoder.launch(
        program, batch * heads * ceil_div(queries, lanes), *arguments, group=1, work=work
    )
    return y


def _by_rows(encoder: Encoder, operand: object) -> View:
    x = encoder.strided(operand)
    return x if x.strides[3] == 1 else as_usual(encoder, x)


def _work_groups(
    encoder: Encoder, shape: Shape, dtype: DType, depth: int
) -> Iterator[tuple[int, int]]:
    """Sizes that the device allows, largest first, each with the queries that it takes."""
    (batch, heads, queries, _), limits = shape, encoder.tuning.limits
    fills = batch * heads * (queries // 16) >= 2 * limits.compute_units and dtype.itemsize == 4
    rows = 1 if queries < 4 else 16 if fills else 8
    for group in () if encoder.tuning.coarse else (128, 64, 32, 16):
        elements = rows * (max(128, power_of_two(depth)) + group + 1) + 5 * group + 1
        if group <= limits.work_group and elements * dtype.itemsize <= limits.local_memory:
            yield group, rows
