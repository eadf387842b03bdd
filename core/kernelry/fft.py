"""Fourier transforms: the Array API standard's `fft` extension.

Each first cuts its input, or pads it with zeros, to `n` points along an axis (`s` for several).
"""

from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Length, fixed_range
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ShapeError
from kernelry.ops.arguments import integers, normalize_axes, normalize_axis
from kernelry.ops.arrangement import roll
from kernelry.ops.creation import asarray, astype
from kernelry.ops.elementwise import conj
from kernelry.ops.fourier import transform
from kernelry.ops.manipulation import along, concat, pad_along
from kernelry.ops.promotion import promote

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]


def fft(x: Any, /, *, n: Length | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The transform along `axis`."""
    return _whole("fft", x, n, axis, False, norm)


def ifft(x: Any, /, *, n: Length | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _whole("ifft", x, n, axis, True, norm)


def rfft(x: Any, /, *, n: Length | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The transform of a real `x`, without the negative frequencies."""
    return _from_real("rfft", x, n, axis, False, norm)


def irfft(x: Any, /, *, n: Length | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `rfft`, of even length unless `n` is given."""
    return _to_real("irfft", x, n, axis, True, norm)


def hfft(x: Any, /, *, n: Length | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The real transform of a Hermitian signal, given by its first half."""
    return _to_real("hfft", x, n, axis, False, norm)


def ihfft(x: Any, /, *, n: Length | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return _from_real("ihfft", x, n, axis, True, norm)


def fftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: str = "backward") -> Tensor:
    """The transform along `axes`, or along all axes."""
    return _each("fftn", x, _plan("fftn", x, s, axes), False, norm)


def ifftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: str = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _each("ifftn", x, _plan("ifftn", x, s, axes), True, norm)


def rfftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: str = "backward") -> Tensor:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    *others, last = _plan("rfftn", x, s, axes)
    return _each("rfftn", _from_real("rfftn", x, *last, False, norm), others, False, norm)


def irfftn(x: Any, /, *, s: Any = None, axes: Any = None, norm: str = "backward") -> Tensor:
    """The inverse of `rfftn`."""
    *others, last = _plan("irfftn", x, s, axes)
    return _to_real("irfftn", _each("irfftn", x, others, True, norm), *last, True, norm)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: str | None = None) -> Tensor:
    """The frequencies of the results of `fft`, for `n` samples that lie `d` apart."""
    cycles = np.roll(fixed_range(_points("fftfreq", n)) - n // 2, -(n // 2))
    return _frequencies(cycles, n * d, dtype, device)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: str | None = None) -> Tensor:
    """The frequencies of the results of `rfft`."""
    return _frequencies(fixed_range(_points("rfftfreq", n) // 2 + 1), n * d, dtype, device)


def fftshift(x: Any, /, *, axes: Any = None) -> Tensor:
    """`x` rolled so that frequency zero is in the middle."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: Any, /, *, axes: Any = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)


def _frequencies(cycles: Array, duration: Any, dtype: Any, device: str | None) -> Tensor:
    y = asarray(cycles, dtypes.float32 if dtype is None else dtype) / duration
    return astype(y, dtypes.float32 if dtype is None else dtype, device=device)


def _shifted(op: str, x: Any, axes: Any, direction: int) -> Tensor:
    x = as_tensor(op, x)
    axes = range(x.ndim) if axes is None else normalize_axes(op, axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axis=axes)


def _points(op: str, n: Any) -> Length:
    (count,) = integers(op, "n", [n])
    if count < 1:
        raise ShapeError(f"{op}: the transform would have {count} points. Use 1 or more.")
    return count


def _resized(x: Tensor, axis: int, length: Length) -> Tensor:
    missing = length - x.shape[axis]
    if missing < 0:
        return along(x, axis, slice(length))
    return pad_along(x, axis, 0, missing) if missing else x


def _whole(op: str, x: Any, n: Length | None, axis: int, inverse: bool, norm: str) -> Tensor:
    x = as_tensor(op, x)
    axis = normalize_axis(op, axis, x.ndim)
    return transform(x if n is None else _resized(x, axis, _points(op, n)), axis, inverse, norm)


def _from_real(op: str, x: Any, n: Length | None, axis: int, inverse: bool, norm: str) -> Tensor:
    x = as_tensor(op, x)
    dtypes.require_dtype(op, x.dtype, dtypes.ORDERED)
    y = _whole(op, x, n, axis, inverse, norm)
    return _resized(y, axis % y.ndim, y.shape[axis] // 2 + 1)


def _to_real(op: str, x: Any, n: Length | None, axis: int, inverse: bool, norm: str) -> Tensor:
    x = as_tensor(op, x)
    axis = normalize_axis(op, axis, x.ndim)
    n = _points(op, 2 * (x.shape[axis] - 1) if n is None else n)
    half = _resized(promote(op, x, inexact=True)[0], axis, n // 2 + 1)
    mirrored = conj(along(half, axis, slice((n - 1) // 2, 0, -1)))
    return transform(concat([half, mirrored], axis=axis), axis, inverse, norm).real


def _plan(op: str, x: Any, s: Any, axes: Any) -> list[tuple[Length | None, int]]:
    """The number of points and the axis for each transform."""
    shape = np.shape(x)
    sizes = None if s is None else integers(op, "s", s)
    axes = normalize_axes(op, range(-len(sizes or shape), 0) if axes is None else axes, len(shape))
    if not axes or (sizes is not None and len(sizes) != len(axes)):
        raise ShapeError(
            f"{op}: s is {s} and the axes are {axes}. Give one or more axes, and a length for each."
        )
    if sizes is None:
        return [(None, axis) for axis in axes]
    return [(shape[axis] if n == -1 else n, axis) for n, axis in zip(sizes, axes, strict=True)]


def _each(
    op: str, x: Any, plan: list[tuple[Length | None, int]], inverse: bool, norm: str
) -> Tensor:
    y = as_tensor(op, x)
    for n, axis in plan:
        y = _whole(op, y, n, axis, inverse, norm)
    return y
