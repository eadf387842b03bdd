"""Rearrangements that are built from reshaping, slicing, joining and gathering."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Dim, Length
from kernelry.engine.data.dtypes import int64
from kernelry.engine.data.spec import Shape, Spec
from kernelry.engine.data.tables import places_of, table
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.ops import arguments
from kernelry.ops.arguments import integers, normalize_axes, normalize_axis, one_of
from kernelry.ops.elementwise import where
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import (
    along,
    broadcast_to,
    concat,
    expand_dims,
    permute_dims,
    reshape,
)
from kernelry.ops.manipulation import pad as pad_with_constant
from kernelry.ops.promotion import fresh, promote

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")

# No matrix has a diagonal beyond it.
_FARTHEST = 2**62


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that arrays of these shapes broadcast to."""
    op = "broadcast_shapes"
    named = {f"shape {i}": arguments.checked_shape(op, s) for i, s in enumerate(shapes)}
    return arguments.broadcast_shapes(op, named) if named else ()


def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    """The arrays, each broadcast against all the others."""
    tensors = [as_tensor("broadcast_arrays", x) for x in arrays]
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids from vectors. With "xy" the first two axes are swapped; not with "ij"."""
    axes = list(range(len(arrays)))
    if one_of("meshgrid", "indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[:2][::-1]
    vectors = [as_tensor("meshgrid", x) for x in arrays]
    shapes = [
        [x.size if i == axis else 1 for i in sorted(axes)]
        for x, axis in zip(vectors, axes, strict=True)
    ]
    return broadcast_arrays(*map(reshape, vectors, shapes))


def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Tensor:
    """Arrays of one shape, joined along a new axis."""
    tensors = promote("stack", *arrays)
    if not tensors or any(x.shape != tensors[0].shape for x in tensors):
        shapes = dict.fromkeys(x.shape for x in tensors)
        raise ShapeError(
            f"stack: the arrays have shapes {list(shapes)}. Pass one or more arrays of one shape."
        )
    axis = normalize_axis("stack", axis, tensors[0].ndim + 1)
    return concat([expand_dims(x, axis) for x in tensors], axis=axis)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The entries of `x` along `axis`."""
    x = as_tensor("unstack", x)
    axis = normalize_axis("unstack", axis, x.ndim)
    return tuple(along(x, axis, i) for i in range(x.shape[axis]))


def flip(x: Any, /, *, axis: Any = None) -> Tensor:
    """`x` reversed along `axis`, or along all axes."""
    y = as_tensor("flip", x)
    axes = range(y.ndim) if axis is None else normalize_axes("flip", axis, y.ndim)
    return y[tuple(slice(None, None, -1 if i in axes else 1) for i in range(y.ndim))]


def moveaxis(x: Any, source: Any, destination: Any, /) -> Tensor:
    """`x` with the `source` axes moved to `destination`, and the others in their order."""
    x = as_tensor("moveaxis", x)
    old, new = (normalize_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(old) != len(new):
        raise ShapeError(f"moveaxis: source {old} and destination {new} must be equally long.")
    others = (axis for axis in range(x.ndim) if axis not in old)
    return permute_dims(x, [old[new.index(i)] if i in new else next(others) for i in range(x.ndim)])


def matrix_transpose(x: Any, /) -> Tensor:
    """`x` with its last two axes swapped."""
    return moveaxis(as_matrices("matrix_transpose", x), -1, -2)


def as_matrices(op: str, x: Any) -> Tensor:
    y = as_tensor(op, x)
    if y.ndim < 2:
        raise ShapeError(f"{op}: x has shape {y.shape}. Pass a matrix, or a stack of matrices.")
    return y


def roll(x: Any, /, shift: Any, *, axis: Any = None) -> Tensor:
    """`x` shifted along `axis`, or as if flattened. What leaves at one end enters at the other."""
    y = fresh(as_tensor("roll", x))
    if axis is None:
        return reshape(roll(reshape(y, y.size), shift, axis=0), y.shape)
    shifts, axes = integers("roll", "shift", shift), integers("roll", "axis", axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: shift {shifts} does not fit axis {axes}. Give one for each axis.")
    for amount, given in np.broadcast(np.array(shifts, object), axes):
        at = normalize_axis("roll", given, y.ndim)
        if cut := -amount % (y.shape[at] or 1):
            y = concat([along(y, at, slice(cut, None)), along(y, at, slice(cut))], axis=at)
    return y


def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Tensor:
    """Each entry along `axis`, or of the flattened `x`, repeated: all alike, or each its own."""
    x = as_tensor("repeat", x)
    if axis is None:
        x, axis = reshape(x, x.size), 0
    axis = normalize_axis("repeat", axis, x.ndim)
    with arguments.shape_from_data("repeat"):
        counts = as_tensor("repeat", repeats).numpy()
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if counts.shape not in ((), (1,), (length,)) or (
        counts.size and (counts.dtype.kind not in "iu" or counts.min() < 0)
    ):
        raise ArgumentError(
            f"repeat: repeats is {counts}. Use one int or {length} of them, none negative."
        )
    if counts.size != 1:
        return take(x, np.repeat(np.arange(length), counts.astype(np.int64)), axis=axis)
    repeated = broadcast_to(expand_dims(x, axis + 1), (*before, length, counts.item(), *after))
    return reshape(repeated, (*before, length * counts.item(), *after))


def pad(x: Any, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """`x` extended as by `numpy.pad`. `pad_width` is an int, a pair, or a pair for each axis."""
    y = fresh(as_tensor("pad", x))
    if one_of("pad", "mode", mode, _PAD_MODES) == "constant":
        if not isinstance(constant_values, Tensor) or constant_values.size != 1:
            return pad_with_constant(y, pad_width, constant_values=constant_values)
        # As an input, not an attribute, so that it can be traced and differentiated.
        inside = pad_with_constant(broadcast_to(True, y.shape), pad_width)
        fill = constant_values.astype(y.dtype).reshape(())
        return where(inside, pad_with_constant(y, pad_width), fill)
    for axis, pair in enumerate(arguments.pad_pairs("pad", pad_width, y.ndim)):
        if any(pair) and not y.shape[axis]:
            raise ShapeError(f"pad: axis {axis} of x {y.shape} is empty. Use mode 'constant'.")
        if any(pair):
            y = _with_borders(y, axis, pair, mode)
    return y


def _with_borders(x: Tensor, axis: int, widths: tuple[Length, Length], mode: Any) -> Tensor:
    """Joined from slices where that can be, since a backend may then leave `x` where it is."""
    length, skipped = x.shape[axis], int(mode == "reflect")
    if mode != "edge" and max(widths) + skipped > length:
        return take(x, np.pad(np.arange(length), widths, mode), axis=axis)

    def border(width: Length, leads: bool) -> Tensor:
        if mode == "edge":
            end = along(x, axis, slice(1) if leads else slice(-1, None))
            return broadcast_to(end, (*x.shape[:axis], width, *x.shape[axis + 1 :]))
        if mode == "wrap":
            return along(x, axis, slice(-width, None) if leads else slice(width))
        first = width + skipped - 1 - length if leads else -1 - skipped
        return along(x, axis, slice(first, first - width, -1))

    parts = [border(widths[0], leads=True), x] if widths[0] else [x]
    return concat([*parts, border(widths[1], leads=False)] if widths[1] else parts, axis=axis)


def tril(x: Any, /, *, k: Length = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes."""
    x = as_matrices("tril", x)
    return where(diagonals_from("tril", k, *x.shape[-2:]) <= 0, x, x.dtype.type(0))


def triu(x: Any, /, *, k: Length = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes."""
    x = as_matrices("triu", x)
    return where(diagonals_from("triu", k, *x.shape[-2:]) >= 0, x, x.dtype.type(0))


def diagonals_from(op: str, k: Length, rows: Length, columns: Length) -> Tensor:
    """For each place in a matrix, how far it lies to the right of diagonal `k`."""
    k = integers(op, "k", [k])[0]
    k = k if isinstance(k, Dim) else max(-_FARTHEST, min(k, _FARTHEST))
    across, down = (table(places_of, x, Spec(x, int64)) for x in ((columns,), (rows, 1)))
    return across - (down + k)
