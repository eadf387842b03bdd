"""Normalizations."""

import math
from functools import partial

from kernelry.engine.data.dtypes import float32
from kernelry.engine.data.tensor import Tensor
from kernelry.formats.limits import count_steps
from kernelry.formats.norms import normalized, root_mean_square
from kernelry.formats.onnx.importers.operands import Ints, per_channel, wide
from kernelry.formats.onnx.registry import imports
from kernelry.ops import reduction
from kernelry.ops.arguments import normalize_axes, normalize_axis
from kernelry.ops.creation import astype, zeros_like
from kernelry.ops.elementwise import sqrt, square
from kernelry.ops.layers.norms import layer_norm, rms_norm
from kernelry.ops.manipulation import pad_along, reshape
from kernelry.ops.normalization import batch_norm

# Statistics are taken in float32, or in float64 for such an input.
STASH = {"stash_type": (1,)}


@imports("BatchNormalization", since=7, only={"spatial": (0, 1)})
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # acts in training only
    spatial: int = 1,
) -> Tensor:
    """Without `spatial`, the parameters may have an entry for each activation of a sample."""
    given, sample = [mean, variance, offset, scale], x.shape[1:]
    if not spatial:
        given = [reshape(p, sample) if p.size == math.prod(sample) else p for p in given]
    return astype(batch_norm(x, *given, epsilon=epsilon, axis=min(1, x.ndim - 1)), x.dtype)


@imports("BatchNormalization", since=14, max_outputs=3)
def batch_normalization_with_modes(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Tensor]:
    if not training_mode:
        return [batch_normalization(x, scale, offset, mean, variance, epsilon=epsilon)]
    axes = (0, *range(2, x.ndim))
    own = reduction.mean(wide(x), axis=axes), reduction.var(wide(x), axis=axes)
    running = [
        astype(old * momentum + new * (1 - momentum), old.dtype)
        for old, new in zip((mean, variance), own, strict=True)
    ]
    return [batch_normalization(x, scale, offset, *own, epsilon=epsilon), *running]


def _trailing_axes(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis("normalization", axis, x.ndim), x.ndim))


# ONNX Runtime's exporters wrote it before the standard had it, in opset 17.
@imports("LayerNormalization", only=STASH, max_outputs=3)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    *,
    output_count: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    y = layer_norm(x, scale, offset, epsilon=epsilon, axis=_trailing_axes(x, axis))
    y = astype(y, scale.dtype)
    return [y] if output_count == 1 else [y, *statistics(x, axis, epsilon, centers=True)]


def statistics(x: Tensor, axis: int, epsilon: float, *, centers: bool) -> list[Tensor]:
    """What a normalization subtracts from `x`, and what it then multiplies by."""
    x, average = wide(x), partial(reduction.mean, axis=_trailing_axes(x, axis), keepdims=True)
    center = average(x) if centers else zeros_like(average(x))
    factor = 1 / sqrt(average(square(x - center)) + epsilon)
    return [astype(center, float32), astype(factor, float32)]


@imports("RMSNormalization", only=STASH)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return astype(rms_norm(x, scale, epsilon=epsilon, axis=_trailing_axes(x, axis)), scale.dtype)


@imports("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, offset: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    y = layer_norm(x, epsilon=epsilon, axis=tuple(range(2, x.ndim)))
    return y * per_channel(scale, x) + per_channel(offset, x)


def _groups(x: Tensor, count: int) -> Tensor:
    return reshape(x, (x.shape[0], count, x.shape[1] // count * math.prod(x.shape[2:])))


@imports("GroupNormalization", since=18)
def normalization_scaled_by_group(
    x: Tensor, scale: Tensor, offset: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    y = instance_normalization(_groups(x, num_groups), scale, offset, epsilon=epsilon)
    return reshape(y, x.shape)


@imports("GroupNormalization", since=21, only=STASH)
def group_normalization(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    y = reshape(layer_norm(_groups(x, num_groups), epsilon=epsilon), x.shape)
    return y * per_channel(scale, x) + per_channel(offset, x)


@imports("LpNormalization", only={"p": (1, 2)})
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return astype(normalized(wide(x), p, axis=axis), x.dtype)


@imports("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    """Not by the standard's function, whose `mean(x * x) - mean(x) ** 2` cancels far from 0."""
    chosen = normalize_axes("MeanVarianceNormalization", axes or range(x.ndim), x.ndim)
    centered = wide(x) - reduction.mean(wide(x), axis=chosen, keepdims=True)
    return astype(centered / (root_mean_square(centered, axis=chosen) + epsilon), x.dtype)


@imports("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    count_steps(size)
    y, channels = wide(x), x.shape[1]
    squares = pad_along(y * y, 1, (size - 1) // 2, size // 2)
    total = sum((squares[:, i : i + channels] for i in range(1, size)), squares[:, :channels])
    return astype(y / (total * (alpha / size) + bias) ** beta, x.dtype)
