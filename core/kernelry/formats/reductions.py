"""Reductions at the edges where model formats define more than NumPy does."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from kernelry.engine.data.tensor import Tensor
from kernelry.ops import reduction
from kernelry.ops.arrangement import flip
from kernelry.ops.creation import full
from kernelry.ops.manipulation import along

# Takes x, and `axis` and `keepdims` by keyword.
Reducer: TypeAlias = Callable[..., Tensor]


def extreme(function: Reducer, x: Tensor, **how: Any) -> Tensor:
    """`max` or `min`. The largest of nothing is the dtype's lowest value, and the reverse."""
    if x.size:
        return function(x, **how)
    is_min = function is reduction.min
    if x.dtype.kind in "iu":
        neutral: float = np.iinfo(x.dtype).max if is_min else np.iinfo(x.dtype).min
    else:
        neutral = is_min if x.dtype.kind == "b" else math.inf if is_min else -math.inf
    return full(reduction.sum(x, **how).shape, neutral, dtype=x.dtype)


def running(function: Reducer, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """A cumulative sum or product, from either end, with or without the element itself."""
    y = flip(x, axis=axis) if reverse else x
    if exclusive and x.shape[axis]:  # the last is in no result, so nor may it be in a gradient
        y = function(along(y, axis, slice(-1)), axis=axis, include_initial=True)
    else:
        y = function(y, axis=axis)
    return flip(y, axis=axis) if reverse else y
