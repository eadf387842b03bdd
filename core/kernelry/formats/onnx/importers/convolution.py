"""Convolution and its transpose, over any number of spatial axes."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kernelry.engine.data.dims import fixed_range
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import count_steps
from kernelry.formats.onnx.importers.operands import Ints, per_axis, per_channel
from kernelry.formats.onnx.importers.windows import (
    AUTO_PAD,
    Axis,
    as_image,
    from_nhwc,
    geometry_of,
    require_one_padding,
    to_nhwc,
    window_axes,
)
from kernelry.formats.onnx.registry import imports
from kernelry.ops.arrangement import moveaxis
from kernelry.ops.convolution import conv2d, depthwise_conv2d
from kernelry.ops.creation import zeros
from kernelry.ops.indexing import take
from kernelry.ops.manipulation import pad_along, permute_dims, reshape
from kernelry.ops.window_gradients import conv_input_gradient, depthwise_input_gradient
from kernelry.ops.windows import extent


def _window(w: Tensor, kernel_shape: Ints) -> Ints:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ModelError(f"kernel_shape is {kernel_shape}, but the weights have shape {w.shape}.")
    return w.shape[2:]


def conv_axes(
    x: Tensor,
    w: Tensor,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> list[Axis]:
    return window_axes(x.shape, _window(w, kernel_shape), strides, dilations, pads, auto_pad)


def filter_of(w: Tensor, group: int) -> tuple[Tensor, bool]:
    """In the kernels' layout, and whether it is a depthwise one."""
    filter, is_depthwise = permute_dims(as_image(w), (2, 3, 1, 0)), group > 1 and w.shape[1] == 1
    return reshape(filter, (*filter.shape[:2], group, -1)) if is_depthwise else filter, is_depthwise


def _by_planes(
    x: Tensor, w: Tensor, b: Tensor | None, planes: Array, inner: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """One more spatial axis than `inner` has: output j sums over taps t of plane `planes[t, j]`."""
    depth, outputs = x.shape[2], planes.shape[1]
    padded = pad_along(moveaxis(x, 2, 1), 1, 0, 1)
    count_steps(len(planes))
    terms = []
    for tap, sources in enumerate(np.where((planes >= 0) & (planes < depth), planes, depth)):
        batch = reshape(take(padded, sources, axis=1), (len(x) * outputs, *padded.shape[2:]))
        terms.append(inner(batch, w[:, :, tap]))
    y = sum(terms[1:], terms[0])
    y = moveaxis(reshape(y, (len(x), outputs, *y.shape[1:])), 1, 2)
    return y if b is None else y + per_channel(b, y)


def _convolve(x: Tensor, w: Tensor, b: Tensor | None, axes: list[Axis], group: int) -> Tensor:
    if len(axes) > 2:
        return _by_planes(
            x, w, b, axes[0].cells(), lambda x, w: _convolve(x, w, None, axes[1:], group)
        )
    filter, is_depthwise = filter_of(w, group)
    if is_depthwise:
        y = depthwise_conv2d(to_nhwc(x), filter, **geometry_of(axes))
    else:
        y = conv2d(to_nhwc(x), filter, groups=group, **geometry_of(axes))
    return from_nhwc(y if b is None else y + b, x.ndim)


@imports("Conv", only=AUTO_PAD)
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
    axes = conv_axes(x, w, auto_pad, dilations, kernel_shape, pads, strides)
    return _convolve(x, w, b, axes, group)


def _spread(x: Tensor, w: Tensor, b: Tensor | None, axes: list[Axis], group: int) -> Tensor:
    """The gradient of the convolution along `axes` that would lead from the result to `x`."""
    first = axes[0]
    if len(axes) > 2:
        reach = np.arange(first.window)[:, None] * first.dilation
        planes, between = np.divmod(
            fixed_range(first.length) + first.padding[0] - reach, first.stride
        )
        planes = np.where(between, -1, planes)
        return _by_planes(x, w, b, planes, lambda x, w: _spread(x, w, None, axes[1:], group))
    like = zeros((x.shape[0], first.length, axes[1].length, w.shape[1] * group), dtype=x.dtype)
    filter, is_depthwise = filter_of(w, group)
    attrs = {name: tuple(value) for name, value in geometry_of(axes).items()}
    if is_depthwise:
        y = depthwise_input_gradient(to_nhwc(x), like, filter, attrs)
    else:
        y = conv_input_gradient(to_nhwc(x), like, filter, {**attrs, "groups": group})
    return from_nhwc(y if b is None else y + b, x.ndim)


@imports("ConvTranspose", only=AUTO_PAD)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = x.ndim - 2
    if not output_shape:  # which overrides pads
        require_one_padding(auto_pad, pads)
    axes = window_axes(x.shape, _window(w, kernel_shape), strides, dilations, pads, "NOTSET")
    if x.shape[1] != len(w):
        raise ModelError(f"x {x.shape} has {x.shape[1]} channels, but w {w.shape} needs {len(w)}.")
    extra = per_axis("output_padding", output_padding, rank, 0)
    wanted = per_axis("output_shape", output_shape[-rank:], rank, 0)
    for i in range(-rank, 0):
        axis, before = axes[i], axes[i].padding[0]
        full = axis.stride * (axis.length - 1) + extent(axis.window, axis.dilation) + extra[i]
        length = full - sum(axis.padding)
        if output_shape or "SAME" in auto_pad:
            length = wanted[i] if output_shape else min(axis.length * axis.stride, full)
            before = max(full - length + (auto_pad != "SAME_UPPER"), 0) // 2
        if min(length, axis.stride, axis.dilation) < 1 or before < 0:
            raise ModelError(f"pads {pads} and strides {strides} leave nothing of x {x.shape}.")
        axes[i] = replace(axis, length=length, padding=(before, 0))
    count_steps(math.prod(min(axis.stride, axis.length) for axis in axes))
    return _spread(x, w, b, axes, group)
