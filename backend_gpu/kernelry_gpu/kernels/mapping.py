"""Launching `map.cl`: an expression over views of any strides, on vectors wherever they allow."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from kernelry_gpu.encoder import Encoder
from kernelry_gpu.layout import (
    FLOAT16,
    FLOAT32,
    DType,
    Shape,
    View,
    ceil_div,
    padding_for,
    round_up,
    row_length,
)
from kernelry_gpu.sources import Source, c_type, source

MAX_RANK = 8
# What one work-item covers on a CPU: along the innermost axis, and in all.
_RUN, _PATCH = 128, 1024
# Elements are moved as bits, so that dtypes of one size share a program.
_BITS = {np.dtype(name).itemsize: np.dtype(name) for name in ("u1", "u2", "u4", "c8", "c16")}
_NONE: Mapping[str, Any] = {}

# A length, and each view's stride along it.
Axis = tuple[int, Shape]


class Choice(NamedTuple):
    """One of several expressions that share a program."""

    expressions: tuple[str, ...]
    chosen: int


def map_into(
    encoder: Encoder,
    y: View,
    expression: str | Choice,
    inputs: Mapping[str, View],
    scalars: Mapping[str, np.generic] = _NONE,
    packed: bool = True,
) -> View:
    """Set `y` to `expression`, in which the inputs broadcast and `V` is the type computed on."""
    if 0 in y.shape:
        return y
    views = [y, *inputs.values()]
    lanes, axes = _traversal(views, encoder.tuning.lanes if packed and encoder.tuning.pack else 1)
    axes += [(1, (0,) * len(views))] * (MAX_RANK - len(axes))
    sizes = tuple(length for length, _ in axes)
    patch = (1, 1)
    if encoder.tuning.coarse:
        patch = (min(sizes[0], _RUN), _PATCH // min(sizes[0], _RUN))
    count = ceil_div(sizes[0], patch[0]) * ceil_div(sizes[1], patch[1]) * math.prod(sizes[2:])
    arguments: list[Any] = []
    for view, strides in zip(views, zip(*(s for _, s in axes), strict=True), strict=True):
        arguments += (view.block, view.offset, strides)
    types = tuple((name, x.dtype) for name, x in inputs.items())
    expressions, chosen = ((expression,), 0) if isinstance(expression, str) else expression
    program = _source(expressions, y.dtype, types, tuple(scalars), lanes)
    encoder.launch(program, count, *arguments, *scalars.values(), sizes, patch, count, chosen)
    return y


def copy_into(encoder: Encoder, y: View, x: View) -> View:
    if x.dtype != y.dtype:
        return map_into(encoder, y, _conversion(x.dtype, y.dtype), {"x": x})
    map_into(encoder, as_bits(y), "x", {"x": as_bits(x)})
    return y


def fill(encoder: Encoder, y: View, value: Any) -> View:
    with np.errstate(all="ignore"):
        bits = np.full(1, value, y.dtype).view(_BITS[y.dtype.itemsize])[0]
    map_into(encoder, as_bits(y), "(V)(value)", {}, {"value": bits})
    return y


def converted(encoder: Encoder, x: View, dtype: DType) -> View:
    return x if x.dtype == dtype else copy_into(encoder, encoder.empty(x.shape, dtype), x)


def with_padding(encoder: Encoder, x: View, padding: int) -> View:
    """A whole block, packed or unpacked as asked."""
    if x.block.padding == padding:
        return x
    return copy_into(encoder, encoder.empty(x.shape, x.dtype, padding), x)


def reshaped(encoder: Encoder, x: View, shape: Shape) -> View:
    """A whole block under another shape, in the usual layout. It moves only if it must."""
    if row_length(x.shape) != row_length(shape):
        x = with_padding(encoder, x, 0)
    y = View.of(x.block, shape, x.dtype)
    return with_padding(encoder, y, padding_for(shape, x.dtype, encoder.tuning))


def scalar(value: float, dtype: DType) -> np.generic:
    with np.errstate(over="ignore"):
        number: np.generic = dtype.type(value)
    return number


def as_bits(x: View) -> View:
    return replace(x, dtype=_BITS[x.dtype.itemsize])


def _conversion(given: DType, wanted: DType) -> str:
    if wanted.kind == "b":
        return "x != 0"
    if given.kind != "f" or wanted.kind == "f":
        return "x"
    # C leaves a float that is out of an integer's range undefined.
    return f"convert_{c_type(wanted) if wanted.itemsize >= 4 else 'int'}_sat(x)"


def _traversal(views: list[View], lanes: int) -> tuple[int, list[Axis]]:
    """The vector width, and as few axes as cover the first view, innermost first."""
    shape = views[0].shape or (1,)
    axes: list[Axis] = [
        (shape[i], tuple(_stride(view, i) for view in views))
        for i in range(-1, -len(shape) - 1, -1)
    ]
    longer = [axis for axis in axes if axis[0] > 1] or axes[:1]
    if lanes > 1 and all(x.dtype == views[0].dtype and x.dtype.itemsize == 4 for x in views):
        # Either rows end in padding, or once merged they happen to be whole vectors.
        by_rows = [(shape[-1], (views[0].strides[-1:] or (1,)) + axes[0][1][1:]), *axes[1:]]
        for tried, rooms in ((by_rows, [x.room for x in views]), (_merged(longer), None)):
            (length, inner), *outer = tried
            if _fits_vectors(views, tried, rooms or [length] * len(views), lanes):
                vectors = (ceil_div(length, lanes), tuple(step * lanes for step in inner))
                return lanes, _merged([vectors, *outer])
    return 1, _merged(longer)


def _fits_vectors(views: list[View], axes: list[Axis], rooms: list[int], lanes: int) -> bool:
    (length, inner), *outer = axes
    if inner[0] != 1 or len(axes) > MAX_RANK:
        return False
    for i, view in enumerate(views):
        if inner[i] == 0:
            continue
        starts = [view.offset, *(strides[i] for _, strides in outer)]
        if inner[i] != 1 or rooms[i] < round_up(length, lanes) or any(s % lanes for s in starts):
            return False
    return True


def _stride(view: View, axis: int) -> int:
    return view.strides[axis] if len(view.shape) >= -axis and view.shape[axis] > 1 else 0


def _merged(axes: list[Axis]) -> list[Axis]:
    # The innermost stays even at length 1: its strides tell vectors from repeated scalars.
    merged = axes[:1]
    for length, strides in axes[1:]:
        if length == 1:
            continue
        if strides == tuple(step * merged[-1][0] for step in merged[-1][1]):
            merged[-1] = (merged[-1][0] * length, merged[-1][1])
        else:
            merged.append((length, strides))
    return merged


@cache
def _source(
    expressions: tuple[str, ...],
    result: DType,
    inputs: tuple[tuple[str, DType], ...],
    scalars: tuple[str, ...],
    lanes: int,
) -> Source:
    computed = inputs[-1][1] if inputs else result

    def access(dtype: DType) -> str:
        return "VECTOR" if lanes > 1 else "HALF" if dtype == FLOAT16 else "SCALAR"

    each = " ".join(f"X({name}, {c_type(dtype)}, {access(dtype)})" for name, dtype in inputs)
    macros = {
        "INPUTS(X)": each,
        "SCALARS": " ".join(f"T {name}," for name in scalars),
        "OUTPUT": c_type(result),
        "STORE": f"STORE_{access(result)}",
        "WRAPPING": "ulong" if computed.name.endswith("int64") else "uint",
        "EXPRESSIONS(X)": " ".join(f"X({i}, ({text}))" for i, text in enumerate(expressions)),
    }
    return source("map", dtype=FLOAT32 if computed == FLOAT16 else computed, lanes=lanes, **macros)
