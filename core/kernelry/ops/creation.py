"""Making tensors, and changing their dtype."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelry.engine import dtypes
from kernelry.engine.conversion import as_tensor, borrow
from kernelry.engine.errors import ArgumentError, DTypeError
from kernelry.engine.op_registry import register_op
from kernelry.engine.spec import Attrs, Inputs, Spec
from kernelry.engine.tensor import Tensor
from kernelry.ops.arguments import checked_shape, require_canonical
from kernelry.ops.manipulation import broadcast_to
from kernelry.ops.promotion import cast
from kernelry.ops.sample_data import Rng, values


def asarray(
    data: Any, /, dtype: Any = None, device: str | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor holding `data`. Python floats become float32, and Python ints int64.

    An array is copied, unless `copy=False`, which is a promise not to write to it again.
    """
    dtype = None if dtype is None else dtypes.as_dtype("asarray", dtype)
    if copy is False:
        _require_no_copy(data, dtype)
    if copy is False and isinstance(data, np.ndarray):
        x = borrow("asarray", data)
    else:
        x = as_tensor("asarray", data, dtype)
        x = x if dtype is None else astype(x, dtype)
    # A new Tensor each time, so that disposing of one leaves the other.
    return Tensor(x._storage, x.device) if device is None else x.to_device(device)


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


def astype(x: Any, dtype: Any, /) -> Tensor:
    """`x` converted to `dtype`. Floats become integers by rounding toward zero."""
    y = cast(as_tensor("astype", x), dtypes.as_dtype("astype", dtype))
    return Tensor(y._storage, y.device)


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
    samples=_cast_samples,
    doc="x converted to dtype; floats become integers by rounding toward zero.",
)
