"""Reductions and normalizations."""

from collections.abc import Callable

from kernelry.engine import dtypes
from kernelry.engine.tensor import Tensor
from kernelry.formats.limits import count_steps
from kernelry.formats.tfjs.importers.operands import along_channels, ints, matched, number
from kernelry.formats.tfjs.registry import imports
from kernelry.ops import normalization, reduction
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.arrangement import flip, pad
from kernelry.ops.contraction import einsum
from kernelry.ops.creation import arange, zeros
from kernelry.ops.cumulative import cumulative_prod, cumulative_sum
from kernelry.ops.elementwise import minimum, sqrt, square
from kernelry.ops.indexing import scatter
from kernelry.ops.manipulation import along, broadcast_to
from kernelry.ops.promotion import cast


def _norm(x: Tensor, *, axis: list[int], keepdims: bool) -> Tensor:
    return sqrt(reduction.sum(square(abs(x)), axis=axis, keepdims=keepdims))


def _import_reduction(op: str, function: Callable[..., Tensor]) -> None:
    @imports(op)
    def reduced(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
        return function(x, axis=list(dict.fromkeys(ints(axes))), keepdims=keep_dims)


for _op in ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum"):
    _import_reduction(_op, getattr(reduction, _op.lower()))
_import_reduction("EuclideanNorm", _norm)
imports("ArgMax")(lambda x, axis: reduction.argmax(x, axis=int(number(axis))))
imports("ArgMin")(lambda x, axis: reduction.argmin(x, axis=int(number(axis))))
imports("Softmax")(lambda x: normalization.softmax(x))
imports("LogSoftmax")(lambda x: normalization.log_softmax(x))


def _import_running(op: str, function: Callable[..., Tensor]) -> None:
    @imports(op)
    def running(
        x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
    ) -> Tensor:
        at = normalize_axis(op, int(number(axis)), x.ndim)
        y = function(flip(x, axis=at) if reverse else x, axis=at, include_initial=exclusive)
        y = along(y, at, slice(-1)) if exclusive else y
        return flip(y, axis=at) if reverse else y


_import_running("Cumsum", cumulative_sum)
_import_running("Cumprod", cumulative_prod)


@imports("Einsum")
def contracted(first: Tensor, *rest: Tensor, equation: str) -> Tensor:
    return einsum(equation, *matched(first, *rest))


@imports("Bincount", "DenseBincount")
def count_bins(x: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False) -> Tensor:
    bins, rows = int(number(size)), x.shape[:-1]
    weighted = weights.size and not binary_output
    amounts = weights if weighted else broadcast_to(weights.dtype.type(1), x.shape)
    # One more bin in each row takes the values that are too large.
    totals = zeros((*rows, bins + 1), dtype=weights.dtype)
    starts = arange(0, totals.size, bins + 1).reshape(*rows, 1)
    places = minimum(cast(x, dtypes.int64), bins) + starts
    y = scatter(totals.reshape(-1), places, amounts, add=True).reshape(totals.shape)[..., :bins]
    return minimum(y, 1) if binary_output else y


@imports("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-3,
    data_format: str = "NHWC",
) -> Tensor:
    parameters = [along_channels(each, x, data_format) for each in (mean, variance, offset, scale)]
    if x.size and not mean.size:  # exported for training, so it uses the batch's own statistics
        channels = 1 if data_format.startswith("NC") else x.ndim - 1
        axes = [axis for axis in range(x.ndim) if axis != channels]
        parameters[:2] = (f(x, axis=axes, keepdims=True) for f in (reduction.mean, reduction.var))
    return normalization.batch_norm(x, *parameters, epsilon=epsilon)


@imports("LRN")
def local_response_norm(
    x: Tensor, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Tensor:
    channels = x.shape[-1]
    radius = min(depth_radius, channels)
    count_steps(2 * radius)
    squares = pad(square(x), [*[(0, 0)] * (x.ndim - 1), (radius, radius)])
    total = sum(
        (squares[..., i : i + channels] for i in range(1, 2 * radius + 1)), squares[..., :channels]
    )
    y: Tensor = x / (bias + alpha * total) ** beta
    return y
