"""Resize, one axis at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.operands import Ints, ints, wide
from kernelry.formats.onnx.registry import imports
from kernelry.formats.resampling import blend_along, pick_along, within_axis
from kernelry.ops.arguments import normalize_axes
from kernelry.ops.creation import asarray, astype
from kernelry.ops.elementwise import clip, where
from kernelry.ops.rounding import round

# A coordinate this close to halfway is a tie that rounding has moved.
_TIE = 1e-6
_NEAREST: dict[str, Callable[[Any, Any], Any]] = {
    "round_prefer_floor": lambda xp, at: xp.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda xp, at: xp.floor(at + 0.5 + _TIE),
    "floor": lambda xp, at: xp.floor(at),
    "ceil": lambda xp, at: xp.ceil(at),
}
_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": _NEAREST,
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ),
}
_EARLY_MODES = {"mode": ("nearest", "linear")}


def cubic_near(distance: Any, a: float) -> Any:
    """Keys' kernel for distances from 0 to 1, in an array or a Tensor."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Any, a: float) -> Any:
    """The same from 1 to 2."""
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def _cubic_weight(xp: Any, distance: Any, a: float) -> Any:
    return cubic_near(xp.clip(distance, 0, 1), a) + cubic_far(xp.clip(distance, 1, 2), a)


@dataclass(frozen=True)
class _Axis:
    """How one axis is resized. The methods take its old and its new length."""

    coordinates: str
    # None if it follows from the lengths.
    scale: float | None
    region: Array

    def factor(self, length: Length, count: Length) -> float:
        return self.scale if self.scale is not None else count / length if length else 1.0

    def sources(self, xp: Any, length: Length, count: Length) -> Any:
        """Where each output lies in the input. In float32, whose rounding decides ties."""
        old, new, last, gaps = (
            xp.asarray(n, dtype=np.float32) for n in (length, count, length - 1, count - 1)
        )
        at, mode = xp.arange(count, dtype=np.float32), self.coordinates
        factor = new / xp.maximum(old, 1) if self.scale is None else np.float32(self.scale)
        if mode == "asymmetric":
            return at / factor
        if mode == "tf_half_pixel_for_nn":
            return (at + 0.5) / factor
        if mode == "tf_crop_and_resize":
            start, end = self.region
            if count == 1:
                return at + last * (0.5 * (start + end))
            return last * start + at * (end - start) * last / gaps
        if mode == "align_corners":
            return at * last / xp.maximum(gaps, 1)
        if mode == "half_pixel_symmetric":
            shift = old / 2 * (1 - new / (old * factor))
            return xp.astype((xp.astype(at, np.float64) + 0.5) / factor + shift - 0.5, np.float32)
        centred = (at + 0.5) / factor - 0.5
        return xp.where(gaps == 0, at, centred) if mode == "pytorch_half_pixel" else centred

    def nearest(self, rounding: str | None, xp: Any, length: Length, count: Length) -> Any:
        rounding = rounding or ("ceil" if self.factor(length, count) < 1 else "floor")
        at = xp.astype(self.sources(xp, length, count), np.float64)
        return within_axis(xp, _NEAREST[rounding](xp, at), length)

    def taps(
        self, cubic: float | None, stretch: float, exclude_outside: int, xp: Any, *lengths: Length
    ) -> tuple[Any, Any]:
        at, reach = xp.astype(self.sources(xp, *lengths), np.float64), _reach(cubic, stretch)
        indices = xp.floor(at) + np.arange(1.0 - reach, reach + 1)[:, None]
        distance = xp.abs(indices - at) / stretch
        weights = (
            xp.maximum(1 - distance, 0) if cubic is None else _cubic_weight(xp, distance, cubic)
        )
        inside = within_axis(xp, indices, lengths[0])
        weights = xp.where(inside == indices, weights, 0) if exclude_outside else weights
        total = xp.sum(weights, axis=0)
        return _without_idle_taps(xp, inside, weights / xp.where(total == 0, 1, total))


def _without_idle_taps(xp: Any, indices: Any, weights: Any) -> tuple[Any, Any]:
    """Taps of weight 0 share the work of the heaviest, since 0 times an infinite pixel is NaN."""
    heaviest = xp.argmax(weights, axis=0) == np.arange(weights.shape[0])[:, None]
    index, idle = xp.sum(xp.where(heaviest, indices, 0), axis=0), heaviest | (weights == 0)
    share = xp.max(weights, axis=0) / xp.sum(xp.astype(idle, np.float64), axis=0)
    return xp.where(idle, index, indices), xp.where(idle, share, weights)


def _reach(cubic: float | None, stretch: float) -> int:
    return math.ceil((1 if cubic is None else 2) * stretch)


def _scaled(length: Length, scale: Any) -> Length:
    """In integers where that is the same, which a free length allows."""
    times, over = float(scale).as_integer_ratio()
    return length * times // over if length * times < 1 << 24 else int(scale * length)


def _targets(
    lengths: Sequence[Length], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[tuple[Length, float | None]]:
    """Each axis's new length, and its scale unless that is the ratio of the lengths."""
    given = [x for x in (scales, sizes) if x is not None and x.size]
    if len(given) != 1 or given[0].shape != (len(lengths),) or min(ints(given[0])) < 0:
        raise ModelError(f"it needs either scales or sizes: {len(lengths)} positive numbers.")
    if given[0] is scales:
        return [(_scaled(n, s), float(s)) for s, n in zip(scales.numpy(), lengths, strict=True)]
    if policy == "stretch":
        return [(size, None) for size in ints(given[0])]
    ratios = [size / n if n else 1.0 for size, n in zip(ints(given[0]), lengths, strict=True)]
    scale = (min if policy == "not_larger" else max)(ratios)
    return [(int(scale * n + 0.5), scale) for n in lengths]


@imports("Upsample", since=7, only=_EARLY_MODES)
def upsample(x: Tensor, *, scales: tuple[float, ...], mode: str = "nearest") -> Tensor:
    return resize_by_scales(x, asarray(scales), mode=mode)


@imports("Upsample", since=9, only=_EARLY_MODES)
@imports("Resize", since=10, only=_EARLY_MODES)
def resize_by_scales(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    how: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    return resize(x, None, scales, nearest_mode=None, **how)


@imports("Resize", since=11, only=_CHOICES)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str | None = "round_prefer_floor",
) -> Tensor:
    chosen = normalize_axes("Resize", axes or range(x.ndim), x.ndim)
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = np.tile(np.array([0, 1], np.float32), (len(chosen), 1))
    if crops and roi is not None and roi.size:
        regions = roi.numpy().reshape(2, len(chosen)).T
    y, outside = x if mode == "nearest" else wide(x), np.zeros((1,) * x.ndim, bool)
    # The last axis first: gathering along it is the slowest, so it should see the least data.
    for axis, (count, scale), region in [*zip(chosen, targets, regions, strict=True)][::-1]:
        length, how = x.shape[axis], _Axis(coordinate_transformation_mode, scale, region)
        if count == length and scale in (1, None) and tuple(region) == (0, 1):
            continue
        if count and not length:
            raise ModelError(
                f"axis {axis} of x {x.shape} is empty, so it cannot get {count} entries. "
                "Leave it out of axes, or give it the size 0."
            )
        if crops:
            at = how.sources(np, int(length), int(count))
            beyond = (at < 0) | (at > length - 1)
            outside = outside | beyond.reshape(-1, *[1] * (x.ndim - axis - 1))
        if mode == "nearest":
            y = pick_along(y, axis, count, partial(how.nearest, nearest_mode))
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            shrink = how.factor(length, count) if antialias else 1
            stretch = 1 / shrink if 0 < shrink < 1 else 1
            tables = partial(how.taps, cubic, stretch, exclude_outside)
            y = blend_along(y, axis, count, 2 * _reach(cubic, stretch), tables)
    if y.dtype != x.dtype and x.dtype.kind in "iu":
        y = clip(round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return astype(where(outside, extrapolation_value, y) if outside.any() else y, x.dtype)
