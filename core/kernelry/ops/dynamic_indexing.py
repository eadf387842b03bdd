"""Reading and writing at places that are data, so that one plan serves all of them."""

from typing import Any

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Dim, Length, integer
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.ops.arguments import normalize_axis, require_broadcasts_to, shape_from_data
from kernelry.ops.creation import astype, numbered
from kernelry.ops.elementwise import clip, where
from kernelry.ops.indexing import scatter, take
from kernelry.ops.manipulation import along, broadcast_to, operand_as
from kernelry.ops.promotion import cast, fresh
from kernelry.ops.subscripts import with_item

# A dtype holds the values of those whose kinds rank no higher.
_RANK_OF_KIND = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def one_hot(x: Any, num_classes: Length, *, dtype: Any = None, axis: int = -1) -> Tensor:
    """1 where a new `axis` has the index in `x`, else 0. An index out of range has no class."""
    op = "one_hot"
    x, count = _indices(op, "x", x), _count(op, "num_classes", num_classes)
    axis = normalize_axis(op, axis, x.ndim + 1)
    chosen = operand_as(cast(x, dtypes.int64), (*x.shape[:axis], 1, *x.shape[axis:]))
    hits = chosen == numbered((count, *[1] * (x.ndim - axis)))
    return cast(hits, dtypes.float32 if dtype is None else dtypes.as_dtype(op, dtype))


def scatter_add(x: Any, indices: Any, updates: Any, *, axis: int = 0) -> Tensor:
    """`x` with `updates` added to the entries that `take(x, indices, axis=axis)` selects.

    `updates` broadcasts to those. An index that repeats gets all of its updates.
    """
    op = "scatter_add"
    x, indices = as_tensor(op, x), _indices(op, "indices", indices)
    axis, updates = normalize_axis(op, axis, x.ndim), _in_dtype_of(op, "updates", updates, x)
    selected = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    require_broadcasts_to(op, "updates", updates.shape, "the selected entries", selected)
    if updates.shape != selected:
        updates = broadcast_to(updates, selected)
    return scatter(x, indices, updates, axis, add=True)


def dynamic_slice(x: Any, start: Any, length: Length, *, axis: int = 0) -> Tensor:
    """`length` entries of `x` along `axis`, from `start` on, which may be traced.

    A negative `start` counts from the end. It is then moved until the slice fits.
    """
    op = "dynamic_slice"
    x, length = as_tensor(op, x), _count(op, "length", length)
    axis = normalize_axis(op, axis, x.ndim)
    first = _clamped(op, start, length, x.shape, axis)
    if isinstance(first, Tensor):
        return take(x, first + numbered((length,)), axis=axis)
    return along(x, axis, slice(first, first + length))


def dynamic_update(x: Any, update: Any, start: Any, *, axis: int = 0) -> Tensor:
    """`x` with `update` in place of the entries that `dynamic_slice` gives for its length."""
    op = "dynamic_update"
    x = as_tensor(op, x)
    axis, update = normalize_axis(op, axis, x.ndim), _in_dtype_of(op, "update", update, x)
    shape = x.shape
    if update.ndim == x.ndim:
        shape = (*x.shape[:axis], update.shape[axis], *x.shape[axis + 1 :])
    if update.shape != shape:
        raise ShapeError(
            f"{op}: update {update.shape} does not fit x {x.shape}. "
            f"They may differ along axis {axis} only."
        )
    length = shape[axis]
    first = _clamped(op, start, length, x.shape, axis)
    if isinstance(first, Tensor):
        return scatter(x, first + numbered((length,)), update, axis)
    return fresh(with_item(x, (*[slice(None)] * axis, slice(first, first + length)), update))


def _clamped(op: str, start: Any, length: Length, shape: Shape, axis: int) -> Tensor | Length:
    whole = shape[axis]
    if length > whole:
        raise ShapeError(
            f"{op}: {length} entries do not fit axis {axis} of x {shape}. Use at most {whole}."
        )
    if isinstance(start, int | Dim):
        return max(0, min(start + whole if start < 0 else start, whole - length))
    start = _indices(op, "start", start)
    if start.ndim:
        raise ShapeError(f"{op}: start has shape {start.shape}. Pass one integer, of shape ().")
    first = cast(start, dtypes.int64)
    # The largest uint64s have become negative.
    wrapped = whole if start.dtype.kind == "u" else first + whole
    return clip(where(first < 0, wrapped, first), 0, whole - length)


def _indices(op: str, name: str, given: Any) -> Tensor:
    x = as_tensor(op, given)
    if isinstance(given, list | tuple) and not x.size:
        return cast(x, dtypes.int64)
    dtypes.require_dtype(f"{op} ({name})", x.dtype, dtypes.INTEGER)
    return x


def _count(op: str, name: str, given: Any) -> Length:
    is_whole = isinstance(given, int | Dim) or getattr(given, "dtype", dtypes.float32).kind in "iu"
    with shape_from_data(op):
        if not is_whole or getattr(given, "ndim", 0) != 0 or integer(given) < 0:
            raise ArgumentError(f"{op}: {name} is {given!r}. Use an int of 0 or more.")
    return integer(given)


def _in_dtype_of(op: str, name: str, given: Any, x: Tensor) -> Tensor:
    own = as_tensor(op, given)
    if own.size and _RANK_OF_KIND[own.dtype.kind] > _RANK_OF_KIND[x.dtype.kind]:
        raise DTypeError(
            f"{op}: x is {x.dtype}, which cannot hold the {own.dtype} of {name}. "
            "Convert one of them with kr.astype."
        )
    # Python's numbers are read again, so that a float keeps its digits and an int must fit.
    return astype(own if hasattr(given, "dtype") else as_tensor(op, given, x.dtype), x.dtype)
