"""Resizing and cropping images."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.dims import Length, fixed_range
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.resampling import blend_along, pick_along, within_axis
from kernelry.formats.tfjs.importers.operands import ints, within
from kernelry.formats.tfjs.registry import imports
from kernelry.ops.creation import arange, asarray
from kernelry.ops.elementwise import add, clip, floor, minimum, where
from kernelry.ops.gating import where_greater
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import reshape
from kernelry.ops.promotion import cast
from kernelry.ops.rounding import trunc

# Along one axis: the indices of pixels, each with its weight.
Taps = list[tuple[Tensor, Tensor]]


def _complementary(share: Any) -> tuple[Any, Any]:
    """Weights that add up to exactly 1, so that a blend of equal whole numbers is that number."""
    rest = 1 - share
    return rest, 1 - rest


def _places(
    aligned: bool, centred: bool, xp: Any, length: Length, count: Length
) -> tuple[Any, Any, Any]:
    """The outputs' own places, and the old and the new extent."""
    ends = int(aligned and count > 1)
    old, new = (xp.asarray(n - ends, dtype=np.float64) for n in (length, count))
    return xp.arange(count, dtype=np.float64) + 0.5 * centred, old, new


def _bilinear(aligned: bool, centred: bool, xp: Any, length: Length, count: Length) -> Any:
    places, old, new = _places(aligned, centred, xp, length, count)
    # Divided last, so that a place which is a whole number comes out as one.
    places = within_axis(xp, places * old / new - 0.5 * centred, length)
    # A place on a pixel takes half of it twice: a weight of 0 makes NaN of an infinity.
    share = places - xp.floor(places)
    weights = _complementary(xp.astype(xp.where(share == 0, 0.5, share), np.float32))
    return xp.stack([xp.floor(places), xp.ceil(places)]), xp.stack(weights)


def _nearest(aligned: bool, centred: bool, xp: Any, length: Length, count: Length) -> Any:
    places, old, new = _places(aligned, centred, xp, length, count)
    # The ratio is rounded first, as in TF.js, so that the same pixels are chosen.
    return within_axis(xp, xp.floor(places * (old / new) + 0.5 * aligned), length)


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
    first_pixel = reshape(within(owners, count, count), (len(boxes), 1, 1)) * (height * width)
    down, across = ints(size)
    rows = _crop_places(boxes[:, ::2], height, down)[:, :, None]
    columns = _crop_places(boxes[:, 1::2], width, across)[:, None, :]
    in_rows, in_columns = (
        (rows >= 0) & (rows <= height - 1),
        (columns >= 0) & (columns <= width - 1),
    )
    up = _taps(where(in_rows, rows, 0), height, method)
    left = _taps(where(in_columns, columns, 0), width, method)
    y = _blended(lambda i, j: take(pixels, first_pixel + i * width + j, axis=0), up, left)
    return where((in_rows & in_columns)[..., None], y, extrapolation_value)


def _crop_places(ends: Tensor, length: Length, count: Length) -> Tensor:
    """For each box, where its `count` pixels lie along an axis of the image."""
    gaps, steps = (count - 1, fixed_range(count)) if count > 1 else (2, np.ones(1))
    ends, later = ends * (length - 1), asarray(steps, dtypes.float32)
    # Divided last, so that a place which is a whole number comes out as one.
    places: Tensor = (ends[:, :1] * (gaps - later) + ends[:, 1:] * later) / gaps
    return places


def _taps(places: Tensor, length: Length, method: str) -> Taps:
    """The pixels around each place, with their weights."""
    if method == "NEAREST" or length == 1:
        return [(cast(floor(places + 0.5), dtypes.int32), asarray(1.0))]
    below = minimum(floor(places), length - 2)
    index = cast(below, dtypes.int32)
    return list(zip((index, index + 1), _complementary(places - below), strict=True))


def _blended(pixels_at: Callable[[Tensor, Tensor], Tensor], rows: Taps, columns: Taps) -> Tensor:
    """One axis after the other, since products of weights would not add up to 1."""

    def line(row: Tensor) -> Tensor:
        return reduce(add, (_weighted(pixels_at(row, at), weight) for at, weight in columns))

    return reduce(add, (_weighted(line(at), weight) for at, weight in rows))


def _weighted(pixels: Tensor, weights: Tensor) -> Tensor:
    """A pixel of no weight adds nothing, even if it is not finite."""
    weights, finite = weights[..., None], where_greater(math.inf, abs(pixels), pixels, 0)
    y: Tensor = where_greater(weights, 0, pixels, finite) * weights
    return y


def _reflected(places: Tensor, length: Length) -> Tensor:
    cycle = places % (2 * length)
    return where(cycle >= length, 2 * length - 1 - cycle, cycle)


def _wrapped(places: Tensor, length: Length) -> Tensor:
    turns = trunc(places / max(length - 1, 1))
    return places - length * where(places < 0, turns - 1, where(places > length - 1, turns, 0))


_EDGES: dict[str, Callable[[Tensor, Length], Tensor]] = {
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

    def taps(first: int, length: Length) -> Taps:
        """The pixels around each place, with their weights. One outside the image is at -1."""
        places = (a[first] * x + a[first + 1] * y[:, None] + a[first + 2]) / where(
            depth == 0, 1, depth
        )
        if fill_mode != "CONSTANT":
            places = clip(_EDGES[fill_mode](places, length), 0, length - 1)
        below = floor(places + 0.5 * (interpolation == "NEAREST"))
        both = zip((below, below + 1), _complementary(places - below), strict=True)
        return [
            (cast(where((at >= 0) & (at < length), at, -1), dtypes.int32), weight)
            for at, weight in ([(below, asarray(1.0))] if interpolation == "NEAREST" else both)
        ]

    pixels = reshape(cast(images, dtypes.float32), (count * height * width, channels))
    first_pixel = reshape(arange(count, dtype=dtypes.int32), (count, 1, 1)) * (height * width)

    def pixels_at(row: Tensor, column: Tensor) -> Tensor:
        inside = (row >= 0) & (column >= 0) & (depth != 0)
        seen = take(pixels, first_pixel + where(inside, row * width + column, 0), axis=0)
        return where(inside[..., None], seen, fill)

    return _blended(pixels_at, taps(3, height), taps(0, width))
