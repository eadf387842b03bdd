"""Launching `map.cl`: an expression over views of any strides, on vectors wherever they allow."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.walks import Layout, plan_walk
from kernelry_gpu.layout import (
    FLOAT16,
    FLOAT32,
    DType,
    Shape,
    View,
    padding_for,
)
from kernelry_gpu.sources import C_TYPES, Source, c_type, source

# Elements are moved as bits, so that dtypes of one size share a program.
_BITS = {np.dtype(name).itemsize: np.dtype(name) for name in ("u1", "u2", "u4", "c8", "c16")}
# Each conversion among these has its own program, which is up to twice as fast as a shared one.
_COMMON = set(map(np.dtype, ("float32", "int64", "int32", "uint8", "bool")))
_NONE: Mapping[str, Any] = {}


class Choice(NamedTuple):
    """One of several expressions that share a program."""

    expressions: tuple[str, ...]
    chosen: int
    # If so, each writes its own result, and the program serves any dtype of `y`.
    stores: bool = False


def map_into(
    encoder: Encoder,
    y: View,
    expression: str | Choice,
    inputs: Mapping[str, View],
    scalars: Mapping[str, np.generic] = _NONE,
    packed: bool = True,
    lines: str = "",
) -> View:
    """Set `y` to `expression`, in which the inputs broadcast and `V` is the type computed on."""
    if 0 in y.shape:
        return y
    views = [y, *inputs.values()]
    tuning = encoder.tuning
    layouts = tuple(Layout(x.dtype, x.shape, x.strides, x.offset, x.room) for x in views)
    walk = plan_walk(layouts, tuning.lanes if packed and tuning.pack else 1, tuning.coarse)
    arguments: list[Any] = []
    for view, strides in zip(views, walk.strides, strict=True):
        arguments += (view.block, view.offset, strides)
    types = tuple((name, x.dtype) for name, x in inputs.items())
    choice = Choice((expression,), 0) if isinstance(expression, str) else expression
    result = None if choice.stores else y.dtype
    program = _source(choice.expressions, result, types, scalar_list(scalars), walk.lanes, lines)
    arguments += (*scalars.values(), walk.sizes, walk.patch, walk.items, choice.chosen)
    encoder.launch(program, walk.items, *arguments, work=y.size * lines.count("{"))
    return y


def scalar_list(scalars: Mapping[str, np.generic]) -> str:
    """The macro SCALARS of formula.cl."""
    return " ".join([f"X({name}, {c_type(x.dtype)})" for name, x in scalars.items()])


def copy_into(encoder: Encoder, y: View, x: View) -> View:
    if x.dtype != y.dtype:
        if x.dtype.kind == y.dtype.kind == "f" or {x.dtype, y.dtype} <= _COMMON:
            return map_into(encoder, y, conversion(x.dtype, y.dtype), {"x": x})
        limits = encoder.tuning.limits
        choices = _conversions(x.dtype, limits.has_int64, limits.has_float64)
        return map_into(encoder, y, choices[y.dtype], {"x": x}, packed=False)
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
    """As a whole block, packed or unpacked as asked."""
    if x.block.padding == padding and x.is_whole:
        return View.of(x.block, x.shape, x.dtype)
    return copy_into(encoder, encoder.empty(x.shape, x.dtype, padding), x)


def as_usual(encoder: Encoder, x: View) -> View:
    """As a whole block, in the usual layout for its shape."""
    return with_padding(encoder, x, padding_for(x.shape, x.dtype, encoder.tuning))


def as_whole(encoder: Encoder, x: View) -> View:
    return View.of(x.block, x.shape, x.dtype) if x.is_whole else as_usual(encoder, x)


def reshaped(encoder: Encoder, x: View, shape: Shape) -> View:
    """It moves only if it must."""
    if x.shape == shape:
        return x
    if not x.size:
        return encoder.empty(shape, x.dtype)
    return x.reshaped(shape) or View.of(with_padding(encoder, x, 0).block, shape, x.dtype)


def widened(encoder: Encoder, x: View) -> View:
    """float16 is computed on as float32."""
    return converted(encoder, x, FLOAT32) if x.dtype == FLOAT16 else x


def scalar(value: float, dtype: DType) -> np.generic:
    with np.errstate(over="ignore"):
        number: np.generic = dtype.type(value)
    return number


def as_bits(x: View) -> View:
    return View(x.block, _BITS[x.dtype.itemsize], x.shape, x.strides, x.offset, x.room)


@cache
def _conversions(given: DType, has_int64: bool, has_float64: bool) -> dict[DType, Choice]:
    """Those from one dtype share a program, since a build is slow and there are over 100 pairs."""
    lacking = ["int64", "uint64"] * (not has_int64) + ["float64"] * (not has_float64)
    kinds = "biu" if given.kind == "f" else "biuf"
    targets = [d for d in map(np.dtype, C_TYPES) if d.kind in kinds and d.name not in lacking]
    expressions = tuple(
        "WRITE_HALF(x)" if d == FLOAT16 else f"WRITE_AS({c_type(d)}, {conversion(given, d)})"
        for d in targets
    )
    return {d: Choice(expressions, i, stores=True) for i, d in enumerate(targets)}


def conversion(given: DType, wanted: DType) -> str:
    if wanted.kind == "b":
        return "x != 0"
    if given.kind != "f" or wanted.kind == "f":
        return "x"
    # C leaves a float that is out of an integer's range undefined.
    return f"convert_{c_type(wanted) if wanted.itemsize >= 4 else 'int'}_sat(x)"


@cache
def _source(
    expressions: tuple[str, ...],
    result: DType | None,
    inputs: tuple[tuple[str, DType], ...],
    scalars: str,
    lanes: int,
    lines: str,
) -> Source:
    computed = inputs[-1][1] if inputs else result
    assert computed is not None

    def access(dtype: DType) -> str:
        return "VECTOR" if lanes > 1 else "HALF" if dtype == FLOAT16 else "SCALAR"

    each = " ".join(f"X({name}, {c_type(dtype)}, {access(dtype)})" for name, dtype in inputs)
    macros = {
        "INPUTS(X)": each,
        "SCALARS(X)": scalars,
        "LINES": lines,
        "OUTPUT": "void" if result is None else c_type(result),
        "STORE": "STORE_NOTHING" if result is None else f"STORE_{access(result)}",
        "WRAPPING": "ulong" if computed.name.endswith("int64") else "uint",
        "EXPRESSIONS(X)": " ".join(f"X({i}, ({text}))" for i, text in enumerate(expressions)),
    }
    computed = FLOAT32 if computed == FLOAT16 else computed
    return source("formula", "map", dtype=computed, lanes=lanes, **macros)
