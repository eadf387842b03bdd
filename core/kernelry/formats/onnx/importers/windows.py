"""Convolution and pooling, over one or two spatial axes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelry.engine.errors import ModelError
from kernelry.engine.spec import Shape
from kernelry.engine.tensor import Tensor
from kernelry.formats.onnx.importers.operands import Ints, per_axis
from kernelry.formats.onnx.registry import imports
from kernelry.ops.convolution import conv2d, depthwise_conv2d
from kernelry.ops.manipulation import expand_dims, pad, permute_dims, reshape, squeeze
from kernelry.ops.pooling import avg_pool, max_pool
from kernelry.ops.windows import extent, same_padding

_AUTO_PAD = {"auto_pad": ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")}


@dataclass(frozen=True)
class _Axis:
    """How a window moves along one axis."""

    length: int = 1
    window: int = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)

    @property
    def overhang(self) -> int:
        """How far past the padding the extra window of `ceil_mode` reaches."""
        room = self.length + sum(self.padding) - extent(self.window, self.dilation)
        last_start = -(-room // self.stride) * self.stride
        return last_start - room if last_start < self.padding[0] + self.length else 0


def _axes(
    x: Shape, window: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> list[_Axis]:
    """The height and the width. A 1-D signal is an image of one row."""
    rank = len(x) - 2
    if rank not in (1, 2) or len(window) != rank:
        raise ModelError(
            f"x has shape {x} and the window is {tuple(window)}. "
            "Only 1-D and 2-D windows are supported, on [batch, channels, ...] inputs."
        )
    strides, dilations = (
        per_axis("strides", strides, rank, 1),
        per_axis("dilations", dilations, rank, 1),
    )
    pads, axes = per_axis("pads", pads, 2 * rank, 0), [_Axis()]
    if any(pads) and auto_pad not in ("NOTSET", ""):
        raise ModelError(f"auto_pad={auto_pad!r} contradicts pads={pads}.")
    for i, geometry in enumerate(zip(x[2:], window, strides, dilations, strict=True)):
        before, after = same_padding(*geometry) if "SAME" in auto_pad else pads[i::rank]
        axes.append(
            _Axis(*geometry, (after, before) if auto_pad == "SAME_LOWER" else (before, after))
        )
    return axes[-2:]


def _geometry(axes: list[_Axis]) -> dict[str, Any]:
    return {
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "padding": [axis.padding for axis in axes],
    }


def _as_image(x: Tensor) -> Tensor:
    return expand_dims(x, 2) if x.ndim == 3 else x


def _to_nhwc(x: Tensor) -> Tensor:
    return permute_dims(_as_image(x), (0, 2, 3, 1))


def _from_nhwc(y: Tensor, rank: int) -> Tensor:
    y = permute_dims(y, (0, 3, 1, 2))
    return squeeze(y, 2) if rank == 3 else y


@imports("Conv", only=_AUTO_PAD)
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ModelError(f"kernel_shape is {kernel_shape}, but the weights have shape {w.shape}.")
    geometry = _geometry(_axes(x.shape, w.shape[2:], strides, dilations, pads, auto_pad))
    filter = permute_dims(_as_image(w), (2, 3, 1, 0))
    if group > 1 and w.shape[1] == 1:
        filter = reshape(filter, (*filter.shape[:2], group, -1))
        y = depthwise_conv2d(_to_nhwc(x), filter, **geometry)
    else:
        y = conv2d(_to_nhwc(x), filter, groups=group, **geometry)
    return _from_nhwc(y if b is None else y + b, x.ndim)


def _pool(
    function: Callable[..., Tensor], x: Tensor, axes: list[_Axis], ceil: int, count_padding: int = 0
) -> Tensor:
    images, geometry = _to_nhwc(x), _geometry(axes)
    padding = geometry.pop("padding")
    if count_padding and any(map(any, padding)):
        images, padding = pad(images, [(0, 0), *padding, (0, 0)]), [(0, 0), (0, 0)]
    if ceil:
        padding = [(a, b + axis.overhang) for (a, b), axis in zip(padding, axes, strict=True)]
    y = function(images, [axis.window for axis in axes], padding=padding, **geometry)
    return _from_nhwc(y, x.ndim)


@imports("MaxPool", only=_AUTO_PAD)
def maximum_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,  # orders the indices output, which is refused
    strides: Ints = (),
) -> Tensor:
    axes = _axes(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    return _pool(max_pool, x, axes, ceil_mode)


@imports("AveragePool", only=_AUTO_PAD)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = _axes(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    return _pool(avg_pool, x, axes, ceil_mode, count_include_pad)
