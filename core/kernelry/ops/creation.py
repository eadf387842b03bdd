"""Making tensors, and changing their dtype."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor, borrow
from kernelry.engine.data.dims import Dim, Length, integer
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tables import places_of, table
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.engine.registry.backends import device_of
from kernelry.engine.registry.ops import register_op
from kernelry.ops.arguments import checked_shape, real_number, require_canonical, shape_from_data
from kernelry.ops.arrangement import diagonals_from, stack
from kernelry.ops.manipulation import broadcast_to
from kernelry.ops.promotion import cast, fresh, in_dtype, promote
from kernelry.ops.sample_data import Rng, values


def asarray(
    data: Any, /, dtype: Any = None, device: str | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor holding `data`. Python floats become float32, and Python ints int64.

    An array is copied, unless `copy=False`, which is a promise not to write to it again.
    Given a tensor, `copy=False` returns that very tensor.
    """
    dtype = None if dtype is None else dtypes.as_dtype("asarray", dtype)
    if copy is False:
        _require_no_copy(data, dtype)
        if type(data) is Tensor and (device is None or _is_on(data, device)):
            return data
    if copy is False and isinstance(data, np.ndarray):
        x = borrow("asarray", data)
    else:
        x = as_tensor("asarray", data, dtype)
        x = x if dtype is None else astype(x, dtype)
    # A new Tensor each time, so that disposing of one leaves the other.
    return Tensor(x._storage, x.device) if device is None else x.to_device(device)


def _is_on(x: Tensor, device: str) -> bool:
    return device == x.device or device_of(device).name == x.device  # "gpu:0" is "gpu"


def _require_no_copy(data: Any, dtype: Any) -> None:
    if not isinstance(data, Tensor | np.ndarray):
        why = f"a {type(data).__name__} is not an array"
    elif data.dtype != (dtypes.as_dtype("asarray", data.dtype) if dtype is None else dtype):
        why = f"dtype {data.dtype} must be converted"
    elif isinstance(data, np.ndarray) and not (data.flags.c_contiguous and data.flags.aligned):
        why = "the array is not C-contiguous and aligned"
    else:
        return
    raise ArgumentError(f"asarray: copy=False is impossible, because {why}. Leave copy out.")


def stack_nested(op: str, data: Any, dtype: dtypes.DType | None) -> Tensor:
    """Lists that hold tensors, joined by ops, since reading the data would lose the gradient."""
    dtype = promote(op, *_leaves(data))[0].dtype if dtype is None else dtype
    if isinstance(data, list | tuple) and data:
        return stack([stack_nested(op, item, dtype) for item in data])
    return cast(as_tensor(op, data, dtype), dtype)


def _leaves(data: Any) -> list[Any]:
    nested = isinstance(data, list | tuple)
    return [leaf for item in data for leaf in _leaves(item)] if nested else [data]


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor from any array that exports DLPack. It is copied, as by `asarray`."""
    if not hasattr(x, "__dlpack__"):
        raise DTypeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__. Use kr.asarray.")
    return asarray(x if isinstance(x, Tensor) else np.from_dlpack(x), device=device, copy=copy)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """`x` converted to `dtype`. Floats become integers by rounding toward zero."""
    y = in_dtype("astype", x, as_tensor("astype", x), dtypes.as_dtype("astype", dtype))
    if device is not None and not _is_on(y, device):
        return y.to_device(device)
    return fresh(y) if copy else y


def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: str | None = None) -> Tensor:
    """A tensor of `shape` in which every element is `fill_value`."""
    y = broadcast_to(asarray(fill_value, dtype), checked_shape("full", shape))
    return y if device is None else y.to_device(device)


def zeros(shape: Any, *, dtype: Any = None, device: str | None = None) -> Tensor:
    """A tensor of zeros, float32 unless `dtype` says otherwise."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Any, *, dtype: Any = None, device: str | None = None) -> Tensor:
    """A tensor of ones, float32 unless `dtype` says otherwise."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: Any, *, dtype: Any = None, device: str | None = None) -> Tensor:
    """A tensor to be filled by assignment. It holds zeros."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Any, /, fill_value: Any, *, dtype: Any = None, device: str | None = None
) -> Tensor:
    """`full` with the shape of `x`, and by default its dtype and device."""
    x = as_tensor("full_like", x)
    y = full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device)
    return y if device else Tensor(y._storage, x.device)


def zeros_like(x: Any, /, *, dtype: Any = None, device: str | None = None) -> Tensor:
    """`full_like` with 0."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Any, /, *, dtype: Any = None, device: str | None = None) -> Tensor:
    """`full_like` with 1."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Any, /, *, dtype: Any = None, device: str | None = None) -> Tensor:
    """`empty` with the shape of `x`, and by default its dtype and device."""
    return zeros_like(x, dtype=dtype, device=device)


def eye(
    n_rows: Length,
    n_cols: Length | None = None,
    /,
    *,
    k: Length = 0,
    dtype: Any = None,
    device: str | None = None,
) -> Tensor:
    """A matrix with ones on diagonal `k` and zeros elsewhere."""
    shape = checked_shape("eye", (n_rows, n_rows if n_cols is None else n_cols))
    on_diagonal = diagonals_from("eye", k, *shape) == 0
    return astype(on_diagonal, dtypes.float32 if dtype is None else dtype, device=device)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: str | None = None
) -> Tensor:
    """The numbers from `start` up to but without `stop`, `step` apart; from 0, given one bound."""
    given = (0, start, step) if stop is None else (start, stop, step)
    with shape_from_data("arange"):
        start, stop, step = bounds = [_python_number("arange", number) for number in given]
    if step == 0 or not all(math.isfinite(x) for x in bounds if type(x) is float):
        raise ArgumentError(
            f"arange: start, stop and step are {bounds}. "
            "Use finite numbers, and a step other than 0."
        )
    whole = float not in map(type, bounds)
    default = dtypes.int64 if whole else dtypes.float32
    dtype = default if dtype is None else dtypes.as_dtype("arange", dtype)
    count = max(0, -((start - stop) // step) if whole else math.ceil((stop - start) / step))
    if count > sys.maxsize // 8:
        raise ShapeError(f"arange: {bounds} would give {count} elements. Use a larger step.")
    y = counted(start, step, count, dtype)
    return y if device is None else y.to_device(device)


def counted(start: float | Dim, step: float | Dim, count: Length, dtype: dtypes.DType) -> Tensor:
    """`start + step * i`. Whole numbers may be free lengths."""
    return table(steps_of, (start, step, count, dtype), Spec((count,), dtype))


def steps_of(start: float, step: float, count: int, dtype: dtypes.DType) -> dtypes.Array:
    if isinstance(start, int) and isinstance(step, int) and dtype.kind in "iu" and count:
        as_tensor("arange", [start, start + (count - 1) * step], dtype)  # refuses what overflows
        # Wrapping arithmetic is exact for every result that fits.
        first, gap = np.uint64(start % 2**64), np.uint64(step % 2**64)
        return (np.arange(count, dtype=np.uint64) * gap + first).astype(dtype)
    with np.errstate(all="ignore"):
        return (np.arange(count) * float(step) + float(start)).astype(dtype)


def numbered(shape: Shape) -> Tensor:
    """Each element's place in row-major order. The lengths may be free."""
    return table(places_of, shape, Spec(shape, dtypes.int64))


def _python_number(op: str, given: Any) -> Length | float:
    if type(given) is Dim:
        return integer(given)
    is_whole = isinstance(given, int) or getattr(given, "dtype", dtypes.float32).kind in "iu"
    number = real_number(op, "a bound", given)
    return int(given) if is_whole else number


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, which is left out unless `endpoint`."""
    (count,) = checked_shape("linspace", [num])
    first, last = promote("linspace", start, stop, inexact=True)
    dtype = first.dtype if dtype is None else dtype
    if isinstance(start, Tensor) or isinstance(stop, Tensor):
        wide = np.result_type(first.dtype, dtypes.as_dtype("linspace", dtype))
        first, last = astype(start, wide), astype(stop, wide)
        share = np.linspace(0, 1, count, endpoint).reshape(-1, *[1] * max(first.ndim, last.ndim))
        y = first * asarray(1 - share, first.dtype) + last * asarray(share, first.dtype)
        return astype(y, dtype, device=device)
    with np.errstate(all="ignore"):
        return asarray(np.linspace(start * 1.0, stop * 1.0, count, endpoint), dtype, device)


def _cast_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    dtype = inputs["x"].dtype
    return {"x": cast(dy.real if dy.dtype.kind == "c" and dtype.kind != "c" else dy, dtype)}


def _infer_cast(inputs: Inputs, attrs: Attrs) -> Spec:
    x, dtype = inputs["x"], dtypes.as_dtype("Cast", attrs["dtype"])
    require_canonical("Cast", "dtype", attrs["dtype"], dtype)
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        raise DTypeError(
            f"Cast: {x.dtype} to {dtype} would drop the imaginary part. "
            "Valid choices: complex64, complex128, bool."
        )
    return Spec(x.shape, dtype)


def _cast_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    kinds = (dtypes.float32, dtypes.float64, dtypes.float16, dtypes.int32, dtypes.bool_)
    for source in kinds:
        for target in kinds:
            yield {"x": values(rng, (3, 7), source)}, {"dtype": target}
    yield {"x": values(rng, (0, 2))}, {"dtype": dtypes.int64}


register_op(
    "Cast",
    ("x",),
    {"dtype": dtypes.float32},
    infer=_infer_cast,
    grad=_cast_grad,
    samples=_cast_samples,
    doc="x converted to dtype; floats become integers by rounding toward zero.",
    kind="elementwise",
)
