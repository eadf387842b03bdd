"""Resizing and cropping images."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from kernelry.engine import dtypes
from kernelry.engine.dtypes import Array
from kernelry.engine.errors import ModelError
from kernelry.engine.tensor import Tensor
from kernelry.formats.resampling import blend_along, pick_along
from kernelry.formats.tfjs.importers.operands import ints
from kernelry.formats.tfjs.registry import imports
from kernelry.ops.creation import arange, asarray
from kernelry.ops.elementwise import clip, floor, where
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import reshape
from kernelry.ops.promotion import cast
from kernelry.ops.rounding import trunc


def _places(aligned: bool, centred: bool, length: int, count: int) -> Array:
    ends = aligned and count > 1
    return (np.arange(count) + 0.5 * centred) * ((length - ends) / (count - ends))


def _bilinear(aligned: bool, centred: bool, length: int, count: int) -> tuple[Array, Array]:
    places = np.clip(_places(aligned, centred, length, count) - 0.5 * centred, 0, length - 1)
    below = np.floor(places).astype(np.int64)
    share = places - below
    return np.stack([below, np.minimum(below + 1, length - 1)]), np.stack([1 - share, share])


def _nearest(aligned: bool, centred: bool, length: int, count: int) -> Array:
    return np.minimum(
        np.floor(_places(aligned, centred, length, count) + 0.5 * aligned), length - 1
    )


def _import_resize(op: str, smooth: bool) -> None:
    @imports(op)
    def resize(
        x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
    ) -> Tensor:
        lengths, how = ints(size), (align_corners, half_pixel_centers)
        empty = any(n < 1 for n in (*lengths, *x.shape[-3:-1]))
        if x.ndim not in (3, 4) or len(lengths) != 2 or empty:
            raise ModelError(f"images {x.shape} cannot be resized to {lengths}.")
        y = cast(x, dtypes.float32) if smooth else x
        for axis, count in ((x.ndim - 2, lengths[1]), (x.ndim - 3, lengths[0])):
            if count == x.shape[axis] and not all(how):
                continue
            if smooth:
                y = blend_along(y, axis, count, 2, partial(_bilinear, *how))
            else:
                y = pick_along(y, axis, count, partial(_nearest, *how))
        return y


_import_resize("ResizeBilinear", smooth=True)
_import_resize("ResizeNearestNeighbor", smooth=False)


@imports("CropAndResize", only={"method": ("BILINEAR", "NEAREST")})
def crop_and_resize(
    images: Tensor,
    boxes: Tensor,
    owners: Tensor,
    size: Tensor,
    *,
    method: str = "BILINEAR",
    extrapolation_value: float = 0.0,
) -> Tensor:
    count, height, width, channels = images.shape
    pixels = reshape(cast(images, dtypes.float32), (count * height * width, channels))
    first_pixel = reshape(cast(owners, dtypes.int32), (len(boxes), 1, 1)) * (height * width)
    rows, columns = (_crop_places(boxes, i, n) for i, n in enumerate(ints(size)))
    rows, columns = rows[:, :, None], columns[:, None, :]
    inside = (rows >= 0) & (rows <= 1) & (columns >= 0) & (columns <= 1)
    terms = [
        take(pixels, first_pixel + row * width + column, axis=0) * (up * across)[..., None]
        for row, up in _taps(rows, height, method)
        for column, across in _taps(columns, width, method)
    ]
    return where(inside[..., None], sum(terms[1:], terms[0]), extrapolation_value)


def _crop_places(boxes: Tensor, axis: int, length: int) -> Tensor:
    """For each box, where its pixels lie along an axis of the image, from 0 to 1."""
    share = asarray(np.linspace(0, 1, length) if length > 1 else [0.5], dtypes.float32)
    places: Tensor = boxes[:, axis, None] * (1 - share) + boxes[:, axis + 2, None] * share
    return places


def _taps(places: Tensor, length: int, method: str) -> list[tuple[Tensor, Tensor]]:
    """The pixels around each place, with their weights."""
    places = where(places > 0, clip(places, 0, 1), 0) * (length - 1)
    if method == "NEAREST":
        return [(cast(floor(places + 0.5), dtypes.int32), asarray(1.0))]
    below, share = cast(floor(places), dtypes.int32), places - floor(places)
    return [(below, 1 - share), (clip(below + 1, 0, length - 1), share)]


def _reflected(places: Tensor, length: int) -> Tensor:
    cycle = places % (2 * length)
    return where(cycle >= length, 2 * length - 1 - cycle, cycle)


def _wrapped(places: Tensor, length: int) -> Tensor:
    turns = trunc(places / max(length - 1, 1))
    return places - length * where(places < 0, turns - 1, where(places > length - 1, turns, 0))


_EDGES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "REFLECT": _reflected,
    "WRAP": _wrapped,
    "NEAREST": lambda places, length: places,
}


@imports(
    "ImageProjectiveTransformV3",
    only={"interpolation": ("BILINEAR", "NEAREST"), "fill_mode": (*_EDGES, "CONSTANT")},
)
def warp(
    images: Tensor,
    transforms: Tensor,
    size: Tensor,
    fill: Tensor,
    *,
    interpolation: str,
    fill_mode: str = "CONSTANT",
) -> Tensor:
    """Each transform has the eight numbers that take a result's pixel to a place in the image."""
    count, height, width, channels = images.shape
    y, x = (arange(n, dtype=dtypes.float32) for n in ints(size))
    a = [transforms[:, i, None, None] for i in range(8)]
    depth = a[6] * x + a[7] * y[:, None] + 1

    def taps(first: int, length: int) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The pixels around each place, their weights, and whether they are in the image."""
        places = (a[first] * x + a[first + 1] * y[:, None] + a[first + 2]) / where(
            depth == 0, 1, depth
        )
        if fill_mode != "CONSTANT":
            places = clip(_EDGES[fill_mode](places, length), 0, length - 1)
        below = floor(places + 0.5 * (interpolation == "NEAREST"))
        share = places - below
        both = [(below, 1 - share), (below + 1, share)]
        return [
            (cast(clip(at, 0, length - 1), dtypes.int32), weight, (at >= 0) & (at < length))
            for at, weight in ([(below, asarray(1.0))] if interpolation == "NEAREST" else both)
        ]

    pixels = reshape(cast(images, dtypes.float32), (count * height * width, channels))
    first_pixel = reshape(arange(count, dtype=dtypes.int32), (count, 1, 1)) * (height * width)
    terms = []
    for (row, up, in_rows), (column, across, in_columns) in product(
        taps(3, height), taps(0, width)
    ):
        seen = take(pixels, first_pixel + row * width + column, axis=0)
        inside = in_rows & in_columns & (depth != 0)
        terms.append(where(inside[..., None], seen, fill) * (up * across)[..., None])
    return sum(terms[1:], terms[0])
