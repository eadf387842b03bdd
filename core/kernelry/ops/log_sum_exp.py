"""`log(sum(exp(x)))`, in which exp cannot overflow and a result near 0 keeps its digits."""

import math
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import FLOATING, require_dtype
from kernelry.engine.data.tensor import Tensor
from kernelry.ops import reduction
from kernelry.ops.arguments import normalize_axes
from kernelry.ops.elementwise import clip, exp, floor, log1p, minimum
from kernelry.ops.manipulation import result_as
from kernelry.ops.promotion import cast, promote
from kernelry.ops.stop_gradient import held_constant


def logsumexp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over `axis`, or over all axes. It overflows only if the result does."""
    op = "logsumexp"
    (x,) = promote(op, x, inexact=True)
    require_dtype(op, x.dtype, FLOATING)
    axes = range(x.ndim) if axis is None else normalize_axes(op, axis, x.ndim)
    if not x.size:
        return reduction.sum(x, axis=axes, keepdims=keepdims) - math.inf
    wide = reduction.widened(x)
    most = float(np.finfo(wide.dtype).max)
    top = clip(held_maximum(wide, axes), -most, most)
    y = cast(top + shifted_log_sum_exp(wide - top, axes), x.dtype)
    kept = tuple(length for i, length in enumerate(x.shape) if i not in axes)
    return y if keepdims else result_as(y, kept)


def held_maximum(x: Tensor, axis: Any) -> Tensor:
    """A shift that keeps exp from overflowing. Any would do, so no gradient passes through it."""
    return held_constant(reduction.max(x, axis=axis, keepdims=True))


def shifted_log_sum_exp(shifted: Tensor, axis: Any) -> Tensor:
    """`log(sum(exp(shifted)))` with all its digits, where the largest of `shifted` is 0."""
    powers = exp(shifted)
    # Each largest element adds exactly 1, which would swallow small terms if summed with them.
    largest = minimum(floor(held_constant(powers)), 1)
    small = reduction.sum(powers - largest, axis=axis, keepdims=True)
    beyond_one = small + (reduction.sum(largest, axis=axis, keepdims=True) - 1)
    # Where all is -inf, the bound stops the logarithm's infinite slope from making NaN.
    return log1p(clip(beyond_one, -1, None))
