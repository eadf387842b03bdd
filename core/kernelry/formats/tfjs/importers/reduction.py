"""Reductions and normalizations."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import count_steps
from kernelry.formats.norms import norm
from kernelry.formats.reductions import extreme, running
from kernelry.formats.tfjs.importers.operands import LAYOUTS, along_channels, ints, matched, number
from kernelry.formats.tfjs.registry import imports
from kernelry.ops import normalization, reduction
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.arrangement import pad
from kernelry.ops.contraction import einsum
from kernelry.ops.creation import arange, zeros
from kernelry.ops.cumulative import cumulative_prod, cumulative_sum
from kernelry.ops.elementwise import add, minimum, square, where
from kernelry.ops.gating import where_greater
from kernelry.ops.indexing import scatter
from kernelry.ops.manipulation import broadcast_to
from kernelry.ops.promotion import cast

# A magnitude beyond the limit is shrunk before it is squared. Powers of two cost no digits.
_LIMIT, _SHRINK = 2.0**50, 2.0**-80


def _norm(x: Tensor, *, axis: list[int], keepdims: bool) -> Tensor:
    sizes = cast(abs(x) if x.dtype.kind == "c" else x, dtypes.float32)
    return norm(sizes, 2, axis=axis, keepdims=keepdims)


def _import_reduction(op: str, function: Callable[..., Tensor]) -> None:
    @imports(op)
    def reduced(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
        return function(x, axis=list(dict.fromkeys(ints(axes))), keepdims=keep_dims)


for _op in ("All", "Any", "Mean", "Prod", "Sum"):
    _import_reduction(_op, getattr(reduction, _op.lower()))
_import_reduction("Max", partial(extreme, reduction.max))
_import_reduction("Min", partial(extreme, reduction.min))
_import_reduction("EuclideanNorm", _norm)
imports("ArgMax")(lambda x, axis: reduction.argmax(x, axis=int(number(axis))))
imports("ArgMin")(lambda x, axis: reduction.argmin(x, axis=int(number(axis))))
imports("Softmax")(lambda x: normalization.softmax(x))
imports("LogSoftmax")(lambda x: normalization.log_softmax(x))


def _import_running(op: str, function: Callable[..., Tensor]) -> None:
    @imports(op)
    def cumulative(
        x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
    ) -> Tensor:
        at = normalize_axis(op, int(number(axis)), x.ndim)
        return running(function, x, at, exclusive, reverse)


_import_running("Cumsum", cumulative_sum)
_import_running("Cumprod", cumulative_prod)


@imports("Einsum")
def contracted(first: Tensor, *rest: Tensor, equation: str) -> Tensor:
    return einsum(equation, *matched(first, *rest))


@imports("DenseBincount")
def count_bins(x: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False) -> Tensor:
    bins, rows = int(number(size)), x.shape[:-1]
    weighted = weights.size and not binary_output
    amounts = weights if weighted else broadcast_to(weights.dtype.type(1), x.shape)
    # One more bin in each row takes the values that are too large.
    totals = zeros((*rows, bins + 1), dtype=weights.dtype)
    starts = arange(0, totals.size, bins + 1).reshape(*rows, 1)
    # A negative value is an error, and must not land in the row before.
    places = where(x < 0, totals.size, minimum(cast(x, dtypes.int64), bins)) + starts
    y = scatter(totals.reshape(-1), places, amounts, add=True).reshape(totals.shape)[..., :bins]
    return minimum(y, 1) if binary_output else y


@imports("Bincount")
def count_all(x: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False) -> Tensor:
    x, weights = (each.reshape(each.size) for each in (x, weights))
    return count_bins(x, size, weights, binary_output=binary_output)


@imports("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", only={"data_format": LAYOUTS})
def batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-3,
    data_format: str = "NHWC",
    is_training: bool | None = None,
) -> Tensor:
    if not x.size:
        return x
    if is_training is False and not mean.size:
        raise ModelError("it has no mean, yet is_training is false. Convert the model again.")
    if is_training or not mean.size:
        channels = 1 if data_format.startswith("NC") else x.ndim - 1
        axes = [axis for axis in range(x.ndim) if axis != channels]
        mean, variance = (f(x, axis=axes, keepdims=True) for f in (reduction.mean, reduction.var))
    parameters = (along_channels(each, x, data_format) for each in (mean, variance, offset, scale))
    return normalization.batch_norm(x, *parameters, epsilon=epsilon)


@imports("LRN")
def local_response_norm(
    x: Tensor, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Tensor:
    channels = x.shape[-1]
    radius = min(depth_radius, channels)
    count_steps(2 * radius)
    padded = pad(x, [*[(0, 0)] * (x.ndim - 1), (radius, radius)])
    cells = [padded[..., i : i + channels] for i in range(2 * radius + 1)]
    # Where the sum of squares would overflow, the window is shrunk and the result makes up for it.
    plain = reduce(add, map(square, cells)) * alpha
    scale = where_greater(plain, _LIMIT**2, _SHRINK, 1.0)
    amends = where_greater(plain, _LIMIT**2, float(np.power(_SHRINK, 2 * beta - 1)), 1.0)
    total = reduce(add, (square(cell * scale) for cell in cells))
    y: Tensor = x * scale / (bias * scale * scale + alpha * total) ** beta * amends
    return y
