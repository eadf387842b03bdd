"""The geometry of a window that slides over an image, for convolution and pooling."""

from collections.abc import Iterator
from typing import Any

from kernelry.engine.data.dims import Length
from kernelry.engine.data.spec import Attrs, Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.ops.arguments import MAX_STEP, integers, one_of, pairs, require_canonical
from kernelry.ops.manipulation import operand_as, pad, permute_dims, result_as

NO_PADDING = ((0, 0), (0, 0))
DEFAULT_ATTRS: Attrs = {"strides": (1, 1), "padding": NO_PADDING, "dilations": (1, 1)}


def size_pair(op: str, name: str, given: Any) -> Shape:
    sizes = integers(op, name, given)
    if len(sizes) not in (1, 2) or min(sizes) < 1:
        raise ArgumentError(f"{op}: {name} is {given!r}. Use an int or (height, width), each >= 1.")
    return sizes if len(sizes) == 2 else sizes * 2


def extent(window: Length, dilation: Length) -> Length:
    return (window - 1) * dilation + 1


def same_padding(
    length: Length, window: Length, stride: Length, dilation: Length
) -> tuple[Length, Length]:
    """Enough for `ceil(length / stride)` outputs, with the odd element at the end."""
    outputs = -(-length // stride)
    total = max(0, (outputs - 1) * stride + extent(window, dilation) - length) if length else 0
    return total // 2, total - total // 2


def window_attrs(
    op: str, size: Shape, window: Shape, strides: Any, padding: Any, dilations: Any
) -> dict[str, Any]:
    """The canonical attributes, for an image of (height, width) `size`."""
    strides, dilations = size_pair(op, "strides", strides), size_pair(op, "dilations", dilations)
    if not isinstance(padding, str):
        padding = pairs(op, "padding", padding, 2)
    elif one_of(op, "padding", padding, ("same", "valid")) == "same":
        padding = tuple(map(same_padding, size, window, strides, dilations))
    else:
        padding = NO_PADDING
    return {"strides": strides, "padding": padding, "dilations": dilations}


def output_size(op: str, x: Shape, window: Shape, attrs: Attrs) -> Shape:
    """For shape rules: check the geometry, and return the result's (height, width)."""
    if len(x) != 4:
        raise ShapeError(f"{op}: the kernel takes x as [batch, height, width, channels], not {x}.")
    for name, canonical in window_attrs(op, x[1:3], window, *map(attrs.get, DEFAULT_ATTRS)).items():
        require_canonical(op, name, attrs[name], canonical)
    padded = tuple(n + sum(pair) for n, pair in zip(x[1:3], attrs["padding"], strict=True))
    extents = tuple(map(extent, window, attrs["dilations"]))
    if any(n > MAX_STEP for n in (*padded, *extents, *attrs["strides"], *attrs["dilations"])):
        raise ShapeError(
            f"{op}: x {x} with {', '.join(f'{name} {attrs[name]}' for name in DEFAULT_ATTRS)} "
            f"and a window of {window} reaches too far. Keep sizes and steps within {MAX_STEP}."
        )
    if any(0 < have < need for have, need in zip(padded, extents, strict=True)):
        raise ShapeError(
            f"{op}: the window covers {extents} pixels, but x {x} has only {padded} with its "
            "padding. Use a smaller window, a larger image, or padding='same'."
        )
    return tuple(
        max(0, (have - need) // stride + 1)
        for have, need, stride in zip(padded, extents, attrs["strides"], strict=True)
    )


def window_cells(
    x: Tensor, window: Shape, size: Shape, attrs: Attrs, fill: Any = 0
) -> Iterator[Tensor]:
    """For each cell of the window, row by row, what it sees at all `size` output pixels."""
    if attrs["padding"] != NO_PADDING:
        x = pad(x, ((0, 0), *attrs["padding"], (0, 0)), constant_values=fill)
    (stride_y, stride_x), (dilation_y, dilation_x) = attrs["strides"], attrs["dilations"]
    for top in range(0, window[0] * dilation_y, dilation_y):
        for left in range(0, window[1] * dilation_x, dilation_x):
            rows = slice(top, top + size[0] * stride_y, stride_y)
            columns = slice(left, left + size[1] * stride_x, stride_x)
            yield x if x.shape[1:3] == size and window == (1, 1) else x[:, rows, columns]


class ImageLayout:
    """Takes an image to the kernels' rank-4 NHWC, and their result back to the caller's form."""

    def __init__(self, op: str, x: Tensor, data_format: Any = "NHWC") -> None:
        self.channels_first = one_of(op, "data_format", data_format, ("NHWC", "NCHW")) == "NCHW"
        if x.ndim not in (3, 4):
            raise ShapeError(
                f"{op}: x {x.shape} has rank {x.ndim}. Use rank 4 ({data_format}), "
                f"or rank 3 ({data_format[1:]}) for one image."
            )
        self.rank = x.ndim
        self.channel_axis = x.ndim - (3 if self.channels_first else 1)
        batched = operand_as(x, x.shape if x.ndim == 4 else (1, *x.shape))
        self.nhwc = permute_dims(batched, (0, 2, 3, 1)) if self.channels_first else batched

    def restored_shape(self, shape: Shape) -> Shape:
        n, h, w, c = shape
        return ((n, c, h, w) if self.channels_first else shape)[-self.rank :]

    def restore(self, y: Tensor) -> Tensor:
        shape = self.restored_shape(y.shape)
        return result_as(permute_dims(y, (0, 3, 1, 2)) if self.channels_first else y, shape)
