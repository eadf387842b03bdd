"""Reductions, global pooling among them."""

from functools import partial

import numpy as np

from kernelry.engine.data.tensor import Tensor
from kernelry.formats.norms import norm
from kernelry.formats.onnx.importers.operands import Ints, ints, wide
from kernelry.formats.onnx.registry import imports
from kernelry.formats.reductions import Reducer, extreme, running
from kernelry.ops import reduction
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.creation import astype
from kernelry.ops.cumulative import cumulative_prod, cumulative_sum
from kernelry.ops.elementwise import abs, log, square
from kernelry.ops.log_sum_exp import logsumexp

_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": reduction.sum,
    "ReduceProd": reduction.prod,
    "ReduceMean": reduction.mean,
    "ReduceMax": partial(extreme, reduction.max),
    "ReduceMin": partial(extreme, reduction.min),
    "ReduceL1": lambda x, **how: reduction.sum(abs(x), **how),
    "ReduceL2": lambda x, **how: norm(wide(x), 2, **how),
    "ReduceSumSquare": lambda x, **how: reduction.sum(square(x), **how),
    "ReduceLogSum": lambda x, **how: log(reduction.sum(wide(x), **how)),
    "ReduceLogSumExp": lambda x, **how: logsumexp(wide(x), **how),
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


@imports("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return astype(norm(wide(x), p, axis=range(2, x.ndim)), x.dtype)


def _running(
    function: Reducer, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    chosen = normalize_axis("axis", axis.numpy().item(), x.ndim)
    return astype(running(function, x, chosen, bool(exclusive), bool(reverse)), x.dtype)


imports("CumSum")(partial(_running, cumulative_sum))
imports("CumProd")(partial(_running, cumulative_prod))
