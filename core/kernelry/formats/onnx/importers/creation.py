"""Constants, shapes as values, and casts."""

import math

from kernelry.engine.data.dims import has_dims
from kernelry.engine.data.dtypes import float32, int64
from kernelry.engine.data.tables import listed, shape_tensor
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.operands import Ints, ints
from kernelry.formats.onnx.registry import imports
from kernelry.formats.onnx.tensors import BFLOAT16, DTYPES
from kernelry.ops.creation import asarray, astype, counted, eye, full
from kernelry.ops.elementwise import clip, floor
from kernelry.ops.rounding import round
from kernelry.ops.transcendental import log2


@imports("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@imports("Constant")
def constant(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    numbers = (
        (value_float, float32),
        (value_floats, float32),
        (value_int, int64),
        (value_ints, int64),
    )
    for given, dtype in ((value, None), *numbers):
        if given is not None:
            return asarray(given, dtype)
    raise ModelError("it has no value.")


@imports("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return full(ints(shape), 0.0 if value is None else value.numpy().reshape(()))


@imports("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return shape_tensor(x.shape[start:end], int64)


@imports("Size")
def size(x: Tensor) -> Tensor:
    return shape_tensor((x.size,), int64).reshape(())


@imports("Range", only={"stash_type": (1, 11)})  # float32 or float64: the sums are in float64
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    (first,), (last,), (step,) = map(listed, (start, limit, delta))
    whole = start.dtype.kind != "f"
    if has_dims(bounds := (first, last, step)) and not whole:
        whole = not any(isinstance(n, float) and not n.is_integer() for n in bounds)
        first, last, step = (int(n) if whole and isinstance(n, float) else n for n in bounds)
    count = max(-((first - last) // step) if whole else math.ceil((last - first) / step), 0)
    return counted(first, step, count, start.dtype)


# saturate and round_mode concern the 8-bit floats only, which are refused.
@imports("Cast", only={"to": {*DTYPES, BFLOAT16}})
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _like_bfloat16(astype(x, float32)) if to == BFLOAT16 else astype(x, DTYPES[to][0])


def _like_bfloat16(x: Tensor) -> Tensor:
    """Rounded to 8 significant bits, and still float32."""
    step = 2.0 ** (clip(floor(log2(abs(x))), -119, 127) - 7)
    return round(x / step) * step


@imports("CastLike")
def cast_like(x: Tensor, target: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return astype(x, target.dtype)


@imports("EyeLike", only={"dtype": DTYPES})
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return eye(rows, columns, k=k, dtype=x.dtype if dtype is None else DTYPES[dtype][0])
