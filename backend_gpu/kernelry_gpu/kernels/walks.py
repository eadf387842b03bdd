"""How `map.cl` walks over views that broadcast: in few axes, and by vectors if they allow."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from kernelry_gpu.layout import DType, Shape, ceil_div, round_up

MAX_RANK = 8
# What one work-item covers on a CPU: along the innermost axis, and in all.
_RUN, _PATCH = 128, 1024

# A length, and each view's stride along it.
Axis = tuple[int, Shape]


class Layout(NamedTuple):
    """A view without its block."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    room: int


class Walk(NamedTuple):
    lanes: int
    # Innermost first, and strides for each view.
    sizes: Shape
    strides: tuple[Shape, ...]
    # What a work-item covers of the two innermost axes, and how many work-items that takes.
    patch: Shape
    items: int


@lru_cache(maxsize=4096)
def plan_walk(views: tuple[Layout, ...], lanes: int, coarse: bool) -> Walk:
    """The first view is the result, which is not empty."""
    lanes, axes = _traversal(views, lanes)
    axes += [(1, (0,) * len(views))] * (MAX_RANK - len(axes))
    sizes, strides = zip(*axes, strict=True)
    run = min(sizes[0], _RUN)
    patch = (run, _PATCH // run) if coarse else (1, 1)
    items = ceil_div(sizes[0], patch[0]) * ceil_div(sizes[1], patch[1]) * math.prod(sizes[2:])
    return Walk(lanes, sizes, tuple(zip(*strides, strict=True)), patch, items)


def _traversal(views: Sequence[Layout], lanes: int) -> tuple[int, list[Axis]]:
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


def _fits_vectors(views: Sequence[Layout], axes: list[Axis], rooms: list[int], lanes: int) -> bool:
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


def _stride(view: Layout, axis: int) -> int:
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
