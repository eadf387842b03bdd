"""Lp norms that are finite wherever their true value is, and have the gradient 0 at the origin."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.ops import reduction
from kernelry.ops.elementwise import abs, clip, sqrt, square
from kernelry.ops.gating import where_greater
from kernelry.ops.stop_gradient import held_constant


def norm(x: Tensor, p: float, *, axis: Any, keepdims: bool = True) -> Tensor:
    """`sum(abs(x) ** p) ** (1 / p)` over `axis`, of floats."""
    unit = _unit(x, p, axis)
    y = _plain_norm(x / unit, p, axis) * unit
    return y if keepdims else reduction.sum(y, axis=axis)


def root_mean_square(x: Tensor, *, axis: Any) -> Tensor:
    unit = _unit(x, 2, axis)
    return _plain_norm(x / unit, 2, axis, reduction.mean) * unit


def normalized(x: Tensor, p: float, *, axis: Any) -> Tensor:
    """`x` over its norm, or 0 where that is 0."""
    scaled = x / _unit(x, p, axis)
    size = _plain_norm(scaled, p, axis)
    return scaled / where_greater(np.finfo(x.dtype).tiny, size, math.inf, size)


def _unit(x: Tensor, p: float, axis: Any) -> Tensor | float:
    """One in which the powers neither overflow nor all vanish."""
    if not x.size:
        return 1.0
    # Any unit gives the same norm, so no gradient need pass through it.
    top = reduction.max(abs(held_constant(x)), axis=axis, keepdims=True)
    limits = np.finfo(x.dtype)
    if p > 2:
        return clip(top, float(limits.tiny), 1 / float(limits.tiny))
    # Powers of two change no digit, and these leave room for the sum and for the gradient.
    far, unit = (2.0 ** (limits.maxexp * eighths // 8) for eighths in (3, 5))
    return where_greater(top, far, unit, where_greater(1 / far, top, 1 / unit, 1))


def _plain_norm(
    x: Tensor, p: float, axis: Any, gather: Callable[..., Tensor] = reduction.sum
) -> Tensor:
    return root(gather(powers(x, p), axis=axis, keepdims=True), p)


def powers(x: Tensor, p: float) -> Tensor:
    if not p > 0:
        raise ModelError(f"p is {p}, but a norm needs a positive one.")
    return square(x) if p == 2 else abs(x) if p == 1 else abs(x) ** p


def root(total: Tensor, p: float) -> Tensor:
    """Its slope at 0 is infinite, and times the powers' slope of 0 would be NaN. Here it is not."""
    if p == 1:
        return total
    safe = where_greater(total, 0, total, 1)
    return where_greater(total, 0, sqrt(safe) if p == 2 else safe ** (1 / p), total)
