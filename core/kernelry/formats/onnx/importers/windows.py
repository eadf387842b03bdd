"""How the windows of convolution and pooling move, and the layout that their kernels take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Length, fixed_range
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.operands import Ints, per_axis
from kernelry.ops.arrangement import moveaxis
from kernelry.ops.manipulation import expand_dims, permute_dims, squeeze
from kernelry.ops.windows import extent, same_padding

AUTO_PAD = {"auto_pad": ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")}


@dataclass(frozen=True)
class Axis:
    """How a window moves along one axis."""

    length: Length = 1
    window: int = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[Length, Length] = (0, 0)

    @property
    def overhang(self) -> Length:
        """How far past the padding the extra window of `ceil_mode` reaches."""
        room = self.length + sum(self.padding) - extent(self.window, self.dilation)
        last_start = -(-room // self.stride) * self.stride
        return last_start - room if last_start < self.padding[0] + self.length else 0

    def cells(self, ceil_mode: int = 0) -> Array:
        """[window, outputs]: where each cell of each window lies. Padding is out of range."""
        room = self.length + sum(self.padding) - extent(self.window, self.dilation)
        starts = fixed_range(0, room + (self.overhang if ceil_mode else 0) + 1, self.stride)
        reach = np.arange(self.window)[:, None] * self.dilation
        cells: Array = starts - self.padding[0] + reach
        return cells


def require_one_padding(auto_pad: str, pads: Ints) -> None:
    if any(pads) and auto_pad not in ("NOTSET", ""):
        raise ModelError(f"auto_pad={auto_pad!r} contradicts pads={list(pads)}. Remove one.")


def window_axes(
    x: Shape, window: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> list[Axis]:
    """One for each spatial axis, and at least two: a 1-D signal is an image of one row."""
    rank = len(x) - 2
    if rank < 1 or len(window) != rank:
        raise ModelError(
            f"x has shape {x} and the window is {tuple(window)}. "
            "x needs a batch axis, a channel axis, and one axis for each of the window's."
        )
    strides, dilations = (
        per_axis("strides", strides, rank, 1),
        per_axis("dilations", dilations, rank, 1),
    )
    pads, axes = per_axis("pads", pads, 2 * rank, 0), [Axis()]
    require_one_padding(auto_pad, pads)
    for i, geometry in enumerate(zip(x[2:], window, strides, dilations, strict=True)):
        before, after = same_padding(*geometry) if "SAME" in auto_pad else pads[i::rank]
        axes.append(
            Axis(*geometry, (after, before) if auto_pad == "SAME_LOWER" else (before, after))
        )
    return axes if rank == 1 else axes[1:]


def geometry_of(axes: list[Axis]) -> dict[str, Any]:
    return {
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "padding": [axis.padding for axis in axes],
    }


def as_image(x: Tensor) -> Tensor:
    return expand_dims(x, 2) if x.ndim == 3 else x


def to_nhwc(x: Tensor) -> Tensor:
    return permute_dims(as_image(x), (0, 2, 3, 1))


def from_nhwc(y: Tensor, rank: int) -> Tensor:
    y = permute_dims(y, (0, 3, 1, 2))
    return squeeze(y, 2) if rank == 3 else y


def channels_last_form(is_wanted: int, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function` takes and gives channels first. The optimizer cancels the transposes."""
    return moveaxis(function(moveaxis(x, -1, 1)), 1, -1) if is_wanted else function(x)
