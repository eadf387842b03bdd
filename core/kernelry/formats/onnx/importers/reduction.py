"""Reductions, global pooling among them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelry.engine.dtypes import float16, float32, float64
from kernelry.engine.tensor import Tensor
from kernelry.formats.onnx.importers.operands import Ints, ints
from kernelry.formats.onnx.registry import imports
from kernelry.ops import reduction
from kernelry.ops.creation import astype, full
from kernelry.ops.elementwise import abs, exp, log, sqrt, square, where

# Takes x, and `axis` and `keepdims` by keyword.
Reducer = Callable[..., Tensor]


def _extreme(function: Reducer, sign: int, x: Tensor, **how: Any) -> Tensor:
    """ONNX gives the largest of nothing the dtype's lowest value, and the reverse."""
    if x.size:
        return function(x, **how)
    if x.dtype.kind in "iu":
        neutral: float = np.iinfo(x.dtype).min if sign > 0 else np.iinfo(x.dtype).max
    else:
        neutral = sign < 0 if x.dtype.kind == "b" else -sign * math.inf
    return full(reduction.sum(x, **how).shape, neutral, dtype=x.dtype)


def _wide(x: Tensor) -> Tensor:
    return astype(x, float32 if x.dtype == float16 else x.dtype if x.dtype.kind == "f" else float64)


def _log_sum_exp(x: Tensor, *, axis: Any, keepdims: bool) -> Tensor:
    x = _wide(x)
    top = _extreme(reduction.max, 1, x, axis=axis, keepdims=True)
    top = where(abs(top) < math.inf, top, 0)
    y = log(reduction.sum(exp(x - top), axis=axis, keepdims=True)) + top
    return y if keepdims else reduction.sum(y, axis=axis)


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": reduction.sum,
    "ReduceMean": reduction.mean,
    "ReduceMax": partial(_extreme, reduction.max, 1),
    "ReduceMin": partial(_extreme, reduction.min, -1),
    "ReduceL1": lambda x, **how: reduction.sum(abs(x), **how),
    "ReduceL2": lambda x, **how: sqrt(reduction.sum(square(_wide(x)), **how)),
    "ReduceSumSquare": lambda x, **how: reduction.sum(square(x), **how),
    "ReduceLogSum": lambda x, **how: log(reduction.sum(_wide(x), **how)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _by_attribute(reducer: Reducer, x: Tensor, *, axes: Ints = (), keepdims: int = 1) -> Tensor:
    return _by_input(reducer, x, axes, keepdims=keepdims)


def _by_input(
    reducer: Reducer,
    x: Tensor,
    axes: Tensor | Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = () if axes is None or 0 in np.shape(axes) else ints(axes)
    axis = chosen if chosen or noop_with_empty_axes else None
    return astype(reducer(x, axis=axis, keepdims=bool(keepdims)), x.dtype)


def _global_pool(reducer: Reducer, x: Tensor) -> Tensor:
    return reducer(x, axis=range(2, x.ndim), keepdims=True)


for _op, _reducer in _REDUCERS.items():
    imports(_op)(partial(_by_attribute, _reducer))
    imports(_op, since=13 if _op == "ReduceSum" else 18)(partial(_by_input, _reducer))
imports("GlobalAveragePool")(partial(_global_pool, reduction.mean))
imports("GlobalMaxPool")(partial(_global_pool, reduction.max))
