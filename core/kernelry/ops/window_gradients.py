"""The backward passes of convolution and pooling, made of forward kernels and data movement.

Pixels that are a stride apart form a phase. All pixels of a phase meet the same cells of the
window, so its gradient is a window sliding with stride 1, and no zeros are inserted or multiplied.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from kernelry.engine.data.dims import Length
from kernelry.engine.data.spec import Attrs, Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.ops import reduction
from kernelry.ops.creation import zeros
from kernelry.ops.manipulation import along, concat, pad, permute_dims, reshape
from kernelry.ops.windows import NO_PADDING

# A depthwise kernel passes over its image many times, so large batches go in cache-sized parts.
_PART_SIZE = 1 << 18
_MOST_PARTS = 16
# With so few channels, a phase alone leaves much of a register tile empty.
_FEW_CHANNELS = 16


class Phase(NamedTuple):
    """Its pixel `j` is what `cells[i]` sees from output `first + j + i * dilation`."""

    cells: range
    first: int
    dilation: int
    length: Length

    @property
    def stop(self) -> Length:
        return self.first + self.length + (len(self.cells) - 1) * self.dilation


def _phases(axis: int, length: Length, window: Length, attrs: Attrs) -> list[Phase]:
    stride, dilation = attrs["strides"][axis - 1], attrs["dilations"][axis - 1]
    before, common = attrs["padding"][axis - 1][0], math.gcd(stride, dilation)
    phases = []
    for start in range(before, before + min(stride, length)):
        last = max((k for k in range(window) if (start - k * dilation) % stride == 0), default=-1)
        cells, first = range(last, -1, -(stride // common)), (start - last * dilation) // stride
        phases.append(Phase(cells, first, dilation // common, -(-length // stride)))
    return phases


def _picked(x: Tensor, axis: int, wanted: range) -> Tensor:
    if wanted == range(x.shape[axis]):
        return x
    stop = wanted.stop if wanted.stop >= 0 else None
    return along(x, axis, slice(wanted.start, stop, wanted.step))


def _between(x: Tensor, axis: int, start: Length, stop: Length) -> Tensor:
    """Not by a range, which would need the number behind a free length."""
    return x if (start, stop) == (0, x.shape[axis]) else along(x, axis, slice(start, stop))


def _cropped(
    x: Tensor, axis: int, start: Length, stop: Length
) -> tuple[Tensor, tuple[Length, Length]]:
    """What `x` has of a range along `axis`, and how much of the range lies before and after it."""
    inside = _between(x, axis, max(start, 0), max(min(stop, x.shape[axis]), 0))
    before = min(max(-start, 0), stop - start)
    return inside, (before, stop - start - before - inside.shape[axis])


def _interleaved(parts: Sequence[Tensor], axis: int, length: Length) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    head, tail = parts[0].shape[: axis + 1], parts[0].shape[axis + 1 :]
    stacked = concat([reshape(part, (*head, 1, *tail)) for part in parts], axis=axis + 1)
    return _between(reshape(stacked, (*head[:-1], head[-1] * len(parts), *tail)), axis, 0, length)


def _transposed_convolution(
    kernel: str, dy: Tensor, filter: Tensor, size: Shape, attrs: Attrs
) -> Tensor:
    """`filter` leads from dy's channels to those of the result, an image of `size`."""

    def part(row: Phase, column: Phase) -> Tensor:
        seen, above_below = _cropped(dy, 1, row.first, row.stop)
        seen, left_right = _cropped(seen, 2, column.first, column.stop)
        if not (row.cells and column.cells and seen.size):
            channels = filter.shape[3 if kernel == "Conv2D" else 2]
            return zeros((dy.shape[0], row.length, column.length, channels), dtype=dy.dtype)
        weights = _picked(_picked(filter, 0, row.cells), 1, column.cells)
        geometry = {
            "strides": (1, 1),
            "padding": (above_below, left_right),
            "dilations": (row.dilation, column.dilation),
        }
        return dispatch(kernel, {"x": seen, "filter": weights}, {**attrs, **geometry})

    rows, columns = (_phases(i + 1, size[i], filter.shape[i], attrs) for i in (0, 1))
    lines = [_interleaved([part(row, column) for column in columns], 2, size[1]) for row in rows]
    return _interleaved(lines, 1, size[0])


def _suits_one_convolution(filter: Shape, attrs: Attrs) -> bool:
    """Whether all phases have windows of one size, and gain by being computed together."""
    strides, starts = attrs["strides"], [before for before, _ in attrs["padding"]]
    if attrs["groups"] > 1 or max(strides) == 1 or max(attrs["dilations"]) > 1:
        return False
    if any(window % stride for window, stride in zip(filter, strides, strict=False)):
        return False
    # Otherwise a line of pixels is computed to be cropped, and then copied either way.
    aligned = not any(start % stride for start, stride in zip(starts, strides, strict=True))
    return aligned or min(strides) == 1 or filter[3] <= _FEW_CHANNELS


def _phases_as_channels(dy: Tensor, filter: Tensor, size: Shape, attrs: Attrs) -> Tensor:
    """A transposed convolution as one convolution, whose channels are spread over a block."""
    (height, width, depth, channels), (down, across) = filter.shape, attrs["strides"]
    window, padding, starts = (height // down, width // across), [], []
    for axis, stride in enumerate(attrs["strides"]):
        first, start = divmod(attrs["padding"][axis][0], stride)
        stop = first + (start + size[axis] + stride - 1) // stride
        dy, missing = _cropped(dy, axis + 1, first - window[axis] + 1, stop)
        padding.append(missing)
        starts.append(start)
    if not dy.size:
        return zeros((dy.shape[0], *size, channels), dtype=dy.dtype)
    cells = reshape(filter, (window[0], down, window[1], across, depth, channels))[::-1, :, ::-1]
    weights = reshape(permute_dims(cells, (0, 2, 4, 1, 3, 5)), (*window, depth, -1))
    geometry = {"strides": (1, 1), "padding": tuple(padding)}
    y: Any = dispatch("Conv2D", {"x": dy, "filter": weights}, {**attrs, **geometry})
    batch, rows, columns, _ = y.shape
    if down > 1:
        y = permute_dims(reshape(y, (batch, rows, columns, down, -1)), (0, 1, 3, 2, 4))
    y = reshape(y, (batch, rows * down, columns * across, channels))
    y = _between(y, 1, starts[0], starts[0] + size[0])
    return _between(y, 2, starts[1], starts[1] + size[1])


def _correlation(kernel: str, x: Tensor, dy: Tensor, window: Shape, attrs: Attrs) -> Tensor:
    """`dy` as a filter over `x`. Strides and dilations change places."""
    geometry = {**attrs, "strides": attrs["dilations"], "dilations": attrs["strides"]}
    y = dispatch(kernel, {"x": x, "filter": dy}, geometry)
    return _picked(_picked(y, 1, range(window[0])), 2, range(window[1]))


def conv_input_gradient(dy: Tensor, x: Tensor, filter: Tensor, attrs: Attrs) -> Tensor:
    height, width, depth, outputs = filter.shape
    groups = attrs["groups"]
    by_group = reshape(filter, (height, width, depth, groups, outputs // groups))
    back = reshape(permute_dims(by_group, (0, 1, 4, 3, 2)), (height, width, -1, x.shape[3]))
    if dy.size and back.size and _suits_one_convolution(back.shape, attrs):
        return _phases_as_channels(dy, back, x.shape[1:3], attrs)
    return _transposed_convolution("Conv2D", dy, back, x.shape[1:3], attrs)


def conv_filter_gradient(dy: Tensor, x: Tensor, filter: Tensor, attrs: Attrs) -> Tensor:
    """The batch is what is summed over, so it takes the place of the channels."""
    (batch, height, width, _), depth, groups = x.shape, filter.shape[2], attrs["groups"]
    if filter.shape[:2] == (1, 1) and groups == 1 and attrs["padding"] == NO_PADDING:
        seen = x[:, :: attrs["strides"][0], :: attrs["strides"][1]]
        rows = {"a": reshape(seen, (1, -1, depth)), "b": reshape(dy, (1, -1, dy.shape[3]))}
        y = dispatch("BatchMatMul", rows, {"transpose_a": True, "transpose_b": False})
        return reshape(y, filter.shape)
    by_group = permute_dims(reshape(x, (batch, height, width, groups, depth)), (4, 1, 2, 3, 0))
    images = reshape(by_group, (depth, height, width, groups * batch))
    y = _correlation("Conv2D", images, permute_dims(dy, (1, 2, 0, 3)), filter.shape[:2], attrs)
    return permute_dims(y, (1, 2, 0, 3))


def depthwise_input_gradient(dy: Tensor, x: Tensor, filter: Tensor, attrs: Attrs) -> Tensor:
    back = reshape(filter, (*filter.shape[:2], -1, 1))
    dx = _transposed_convolution("DepthwiseConv2dNative", dy, back, x.shape[1:3], attrs)
    return dx if dx.shape == x.shape else reduction.sum(reshape(dx, (*x.shape, -1)), axis=4)


def depthwise_filter_gradient(dy: Tensor, x: Tensor, filter: Tensor, attrs: Attrs) -> Tensor:
    count = max(_PART_SIZE * len(x) // x.size, -(-len(x) // _MOST_PARTS))
    parts = (range(len(x))[start : start + count] for start in range(0, len(x), count))
    terms = (_depthwise_term(_picked(dy, 0, p), _picked(x, 0, p), filter, attrs) for p in parts)
    return reduce(operator.add, terms)


def _depthwise_term(dy: Tensor, x: Tensor, filter: Tensor, attrs: Attrs) -> Tensor:
    """The batch goes side by side with the channels, and is summed over afterwards."""
    window, batch = filter.shape[:2], len(x)
    image = reshape(permute_dims(x, (1, 2, 0, 3)), (1, *x.shape[1:3], -1))
    weights = reshape(permute_dims(dy, (1, 2, 0, 3)), (*dy.shape[1:3], -1, filter.shape[3]))
    y = _correlation("DepthwiseConv2dNative", image, weights, window, attrs)
    return reduction.sum(reshape(y, (*window, batch, *filter.shape[2:])), axis=2)


def _padded(x: Tensor, axis: int, amounts: tuple[Length, Length], fill: float) -> Tensor:
    paddings = [amounts if i == axis else (0, 0) for i in range(x.ndim)]
    return pad(x, paddings, constant_values=fill) if any(amounts) else x


def pool_cells(x: Tensor, axis: int, outputs: Length, attrs: Attrs, fill: float) -> list[Tensor]:
    """For each cell of the window along `axis`, what it sees at all `outputs` positions."""
    stride, dilation = attrs["strides"][axis - 1], attrs["dilations"][axis - 1]
    x = _padded(x, axis, attrs["padding"][axis - 1], fill)
    starts = range(0, attrs["window"][axis - 1] * dilation, dilation)
    return [_picked(x, axis, range(start, start + outputs * stride, stride)) for start in starts]


def spread(shares: Sequence[Tensor], axis: int, length: Length, attrs: Attrs) -> Tensor:
    """The reverse of `pool_cells`: each pixel's sum of the shares of the cells that see it."""

    def term(cell: int, start: Length, count: Length) -> Tensor:
        inside, missing = _cropped(shares[cell], axis, start, start + count)
        return _padded(inside, axis, missing, 0)

    def part(phase: Phase) -> Tensor:
        if not phase.cells:
            return term(0, -phase.length, phase.length)  # all padding
        starts = range(phase.first, phase.stop, phase.dilation)
        pairs = zip(phase.cells, starts, strict=False)
        return reduce(operator.add, (term(cell, start, phase.length) for cell, start in pairs))

    phases = _phases(axis, length, len(shares), attrs)
    return _interleaved(list(map(part, phases)), axis, length)
