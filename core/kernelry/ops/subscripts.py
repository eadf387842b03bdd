"""`x[index]` and `x[index] = value`, by NumPy's rules."""

import math
from typing import Any, NamedTuple

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Dim, Length, fixed_range, integer
from kernelry.engine.data.drafts import write
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.storage import Absent
from kernelry.engine.data.tensor import Tensor, assignments
from kernelry.engine.errors import IndexingError, ShapeError, TraceError
from kernelry.ops.arguments import broadcast_shapes, require_broadcasts_to
from kernelry.ops.arrangement import moveaxis
from kernelry.ops.creation import counted, numbered
from kernelry.ops.elementwise import where
from kernelry.ops.host_indexing import (
    REFUSALS,
    access,
    is_being_filled,
    is_plain,
    numpy_value,
    read,
)
from kernelry.ops.indexing import Pick, scatter, sliced, take
from kernelry.ops.manipulation import broadcast_to, concat, reshape, result_as
from kernelry.ops.promotion import cast
from kernelry.ops.sorting import true_positions

# Eagerly, Scatter copies x once and then pays for each element. Joining makes more calls and
# more copies, so it wins only for a block of this many elements for each axis, and this share of x.
_MIN_JOINED, _MIN_JOINED_SHARE = 16384, 0.75


class _Part(NamedTuple):
    """An item of an index, and the axes of x that it applies to: several for a mask."""

    item: Any
    axis: int
    lengths: Shape

    @property
    def pick(self) -> Pick:
        """The positions that slicing keeps. An array chooses among them afterwards."""
        length = math.prod(self.lengths)
        if self.item is None or isinstance(self.item, Tensor):
            return Pick(0, length)
        if isinstance(self.item, int | Dim) and not -length <= self.item < length:
            raise IndexingError(
                f"Slice: index {self.item} is out of range for axis {self.axis} of length "
                f"{length}. Use {-length} to {length - 1}."
            )
        if isinstance(self.item, int | Dim):
            return Pick(self.item + length if self.item < 0 else self.item, 1)
        try:
            return _picked(self.item, length)
        except TraceError:
            raise
        except (TypeError, ZeroDivisionError):
            raise _invalid(self.item) from None


def _picked(item: slice, length: Length) -> Pick:
    """Python's rules for a slice."""
    step = 1 if item.step is None else integer(item.step)
    lowest, highest = (-1, length - 1) if step < 0 else (0, length)

    def place(given: Any, default: Length) -> Length:
        if given is None:
            return default
        at = integer(given)
        return max(at + length, lowest) if at < 0 else highest if at > highest else at

    first, last = (highest, lowest) if step < 0 else (lowest, highest)
    start, stop = place(item.start, first), place(item.stop, last)
    return Pick(start, max(0, -((start - stop) // step)), step)


def getitem(x: Tensor, index: Any) -> Tensor:
    allowed = access()
    if allowed.reads and is_plain(index) and (y := read(x, index, allowed)) is not None:
        return y
    items = _items(index)
    parts = _parts(x, items)
    if any(isinstance(item, Tensor) for item in items):
        # A device would need all of x again after each assignment.
        on_host = allowed.reads and is_being_filled(x)
        y = read(x, _numpy_index(x, items), allowed) if on_host else None
        return _gathered(x, items, parts) if y is None else y
    y = sliced(x, [part.pick for part in parts if part.lengths])
    return result_as(y, _sliced_shape(parts))


def setitem(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`: on the host and if possible in place, or else by kernels."""
    allowed = access()
    try:
        if (
            allowed.writes
            and assignments.get() is None
            and (not allowed.on_device or is_being_filled(x) or not _suits_device(x, index))
        ):
            plain = index if is_plain(index) else _numpy_index(x, _items(index))
            write(x, plain, numpy_value(value, x._storage.spec.dtype))
            return
    except REFUSALS:
        pass  # the kernels say what is wrong
    x._update("setitem", with_item(x, index, value))


def _suits_device(x: Tensor, index: Any) -> bool:
    """Whether the assignment costs about as much as all of `x` wherever it runs."""
    items = _items(index)
    if any(isinstance(item, Tensor) for item in items):
        return any(map(_is_mask, items))
    return _is_most_of(x, [part.pick for part in _parts(x, items) if part.lengths])


def _numpy_index(x: Tensor, items: list[Any]) -> tuple[Any, ...]:
    _parts(x, items)  # NumPy lets an empty mask fit any axis

    def array(item: Tensor) -> dtypes.Array:
        data = item._storage.read()
        # NumPy would wrap a huge index around to a negative one, which may be in range.
        return np.minimum(data, 2**63 - 1) if data.dtype is dtypes.uint64 else data

    return tuple(array(item) if isinstance(item, Tensor) else item for item in items)


def with_item(x: Tensor, index: Any, value: Any) -> Tensor:
    """What `x` becomes by `x[index] = value`."""
    items, value = _items(index), cast(as_tensor("setitem", value, x.dtype), x.dtype)
    parts = _parts(x, items)
    masks = [part for part in parts if not _is_whole(part.item)]
    if len(masks) == 1 and _is_mask(masks[0].item):
        # One value for all that a mask selects needs no count, so it can be traced.
        mask, axis, lengths = masks[0]
        before, after = x.shape[:axis], x.shape[axis + len(lengths) :]
        if value.ndim <= len(after) or value.shape[-len(after) - 1] == 1:
            value = _fitted(value, (*before, 1, *after))
            value = reshape(value, (*before, *[1] * mask.ndim, *after))
            return where(reshape(mask, (*lengths, *[1] * len(after))), value, x)
    if not any(isinstance(item, Tensor) for item in items):
        block = [part.pick for part in parts if part.lengths]
        if all(pick.step == 1 or pick.size < 2 for pick in block) and _joins(x, block, value):
            return _with_block(x, block, _fitted(value, _sliced_shape(parts)))
    positions = _positions(x, items, parts)
    return reshape(scatter(x.flatten(), positions, _fitted(value, positions.shape)), x.shape)


def _joins(x: Tensor, block: list[Pick], value: Tensor) -> bool:
    """Always in a trace, since plans compile Slice and Concat, and not Scatter."""
    if isinstance(x._storage, Absent) or isinstance(value._storage, Absent):
        return True
    return _is_most_of(x, block)


def _is_most_of(x: Tensor, block: list[Pick]) -> bool:
    least = max(_MIN_JOINED * len(block), _MIN_JOINED_SHARE * x.size)
    return math.prod(pick.size for pick in block) >= least


def _with_block(x: Tensor, block: list[Pick], value: Tensor) -> Tensor:
    """`value` grows to the shape of `x` axis by axis, from the last, between slices of `x`."""
    if value.size == 0:
        return x
    y = result_as(value, tuple(pick.size for pick in block))
    for axis in reversed(range(x.ndim)):
        start, stop = block[axis].start, block[axis].start + block[axis].size
        whole = [Pick(0, length) for length in x.shape[axis + 1 :]]
        before, after = (
            [sliced(x, [*block[:axis], side, *whole])] if side.size else []
            for side in (Pick(0, start), Pick(stop, x.shape[axis] - stop))
        )
        if before or after:
            y = concat([*before, y, *after], axis=axis)
    return y


def _positions(x: Tensor, items: list[Any], parts: list[_Part]) -> Tensor:
    """Where the selected elements lie in the flattened `x`."""
    if any(isinstance(item, Tensor) for item in items):
        return _gathered(numbered(x.shape), items, parts)
    positions = np.zeros((), np.int64)
    for part in parts:
        start, size, step = part.pick
        steps = fixed_range(size) * (step if size > 1 else 1)
        positions = positions[..., None] * math.prod(part.lengths) + (steps + start)
    return as_tensor("setitem", positions.reshape(_sliced_shape(parts)))


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    surplus = max(value.ndim - len(shape), 0)
    if surplus and value.shape[:surplus] == (1,) * surplus:
        value = reshape(value, value.shape[surplus:])
    require_broadcasts_to("setitem", "the value", value.shape, "the selection", shape)
    return broadcast_to(value, shape)


def _sliced_shape(parts: list[_Part]) -> Shape:
    return tuple(part.pick.size for part in parts if not isinstance(part.item, int | Dim))


def _items(index: Any) -> list[Any]:
    return [_item(item) for item in (index if isinstance(index, tuple) else (index,))]


def _item(given: Any) -> Any:
    """An int, a slice, None, an ellipsis, or a tensor of integers or booleans."""
    if given is None or given is Ellipsis or type(given) in (int, slice):
        return given
    if isinstance(given, Tensor | np.ndarray | list | tuple | range | bool | np.bool_):
        array = as_tensor("Slice", given)
        if array.size == 0 and not hasattr(given, "dtype"):
            return cast(array, dtypes.int64)
        if array.dtype.kind in "biu":
            return array
    elif hasattr(given, "__index__"):
        return integer(given)
    raise _invalid(given)


def _invalid(item: Any) -> IndexingError:
    return IndexingError(
        f"Slice: {item!r} is not a valid index. Use ints, slices with a step other than 0, None, "
        "an ellipsis, and arrays of integers or booleans."
    )


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype.kind == "b"


def _is_whole(item: Any) -> bool:
    return type(item) is slice and item.start is item.stop is item.step is None


def _parts(x: Tensor, items: list[Any]) -> list[_Part]:
    def width(item: Any) -> int:
        return item.ndim if _is_mask(item) else int(item is not None and item is not Ellipsis)

    dots = [i for i, item in enumerate(items) if item is Ellipsis]
    unnamed = x.ndim - sum(map(width, items))
    if unnamed < 0 or len(dots) > 1:
        raise IndexingError(
            f"Slice: index {tuple(items)!r} does not fit shape {x.shape}. "
            f"Index at most {x.ndim} axes, with at most one ellipsis."
        )
    at = dots[0] if dots else len(items)
    parts, axis = [], 0
    for item in items[:at] + [slice(None)] * unnamed + items[at + 1 :]:
        lengths = x.shape[axis : axis + width(item)]
        if _is_mask(item) and item.shape != lengths:
            raise IndexingError(
                f"Slice: a mask of shape {item.shape} does not fit x {x.shape} from axis {axis} "
                f"on. Use a mask of shape {lengths}."
            )
        parts.append(_Part(item, axis, lengths))
        axis += len(lengths)
    return parts


def _gathered(x: Tensor, items: list[Any], parts: list[_Part]) -> Tensor:
    """Slice, merge the axes that arrays and ints index into one, and gather along that."""
    x = result_as(x, tuple(math.prod(part.lengths) for part in parts))
    if any(part.pick != Pick(0, length) for part, length in zip(parts, x.shape, strict=True)):
        x = sliced(x, [part.pick for part in parts])
    axes = [i for i, part in enumerate(parts) if isinstance(part.item, Tensor | int | Dim)]
    places = [i for i, item in enumerate(items) if isinstance(item, Tensor | int | Dim)]
    # The gathered axes stay where they are if they are neighbours, and else come first.
    first = axes[0] if places[-1] - places[0] < len(places) else 0
    if axes != list(range(first, first + len(axes))):
        x = moveaxis(x, axes, range(len(axes)))
    before, lengths, after = (
        x.shape[:first],
        x.shape[first : first + len(axes)],
        x.shape[first + len(axes) :],
    )
    merged = result_as(x, (*before, math.prod(lengths), *after))
    return take(merged, _merged_indices([parts[i] for i in axes], lengths), axis=first)


def _multiples(count: Length, step: Length) -> Tensor:
    return counted(0, step, count, dtypes.int64)


def _merged_indices(parts: list[_Part], lengths: Shape) -> Tensor:
    arrays = {
        i: true_positions("Indexing with a mask", part.item) if _is_mask(part.item) else part.item
        for i, part in enumerate(parts)
        if isinstance(part.item, Tensor)
    }
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    try:
        broadcast_shapes("Slice", {f"index {i}": array.shape for i, array in arrays.items()})
    except ShapeError as error:
        raise IndexingError(*error.args) from None
    # Looking the offsets up checks each index against its own axis, and wraps negative ones.
    offsets = [
        take(_multiples(lengths[i], math.prod(lengths[i + 1 :])), array)
        for i, array in arrays.items()
    ]
    return sum(offsets[1:], offsets[0])
