"""Operators that select elements, or add some around the edges."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from kernelry.engine.data.dims import Length
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.operands import Ints, ints, per_axis
from kernelry.formats.onnx.registry import imports
from kernelry.ops import arrangement, manipulation
from kernelry.ops.arguments import normalize_axes, normalize_axis
from kernelry.ops.indexing import take

_PAD_MODES = {"mode": ("constant", "reflect", "edge", "wrap")}


def _sliced(x: Tensor, slices: dict[int, slice]) -> Tensor:
    return x[tuple(slices.get(axis, slice(None)) for axis in range(x.ndim))]


@imports("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return take(x, indices, axis=axis)


@imports("Slice")
def slice_by_attributes(x: Tensor, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Tensor:
    return strided_slice(x, starts, ends, axes)


@imports("Slice", since=10)
def strided_slice(
    x: Tensor,
    starts: Tensor | Ints,
    ends: Tensor | Ints,
    axes: Tensor | Ints | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = ints(starts)
    chosen = normalize_axes("Slice", range(len(firsts)) if axes is None else ints(axes), x.ndim)
    strides = per_axis("steps", () if steps is None else ints(steps), len(firsts), 1)
    slices = {
        # Going backwards from before the start, ONNX takes the first element and Python none.
        axis: slice(max(first, -x.shape[axis]), last, stride)
        for axis, first, last, stride in zip(chosen, firsts, ints(ends), strides, strict=True)
    }
    return _sliced(x, slices)


@imports("Split", since=2, max_outputs=None)
def split_by_attribute(
    x: Tensor, *, output_count: int, axis: int = 0, split: Sequence[Length] = ()
) -> list[Tensor]:
    axis = normalize_axis("Split", axis, x.ndim)
    sizes = split or [x.shape[axis] // output_count] * output_count
    if len(sizes) != output_count or sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ModelError(
            f"axis {axis} of x {x.shape} does not split into {output_count} parts of {sizes}."
        )
    return [_sliced(x, {axis: slice(*ends)}) for ends in pairwise(accumulate(sizes, initial=0))]


@imports("Split", since=13, max_outputs=None)
def split(
    x: Tensor,
    split: Tensor | None = None,
    *,
    output_count: int,
    axis: int = 0,
    num_outputs: int = 0,
) -> list[Tensor]:
    sizes = [] if split is None else ints(split)
    if num_outputs and not sizes:
        if num_outputs != output_count:
            raise ModelError(f"num_outputs is {num_outputs}, but it has {output_count} outputs.")
        length = x.shape[normalize_axis("Split", axis, x.ndim)]
        most = -(-length // num_outputs)
        sizes = [min(most, max(0, length - i * most)) for i in range(num_outputs)]
    return split_by_attribute(x, output_count=output_count, axis=axis, split=sizes)


@imports("Pad", since=2, only=_PAD_MODES)
def pad_by_attributes(
    x: Tensor, *, pads: Ints, mode: str = "constant", value: float = 0.0
) -> Tensor:
    return pad(x, pads, value, mode=mode)


@imports("Pad", since=11, only=_PAD_MODES)
def pad(
    x: Tensor,
    pads: Tensor | Ints,
    constant_value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: Any = "constant",
) -> Tensor:
    chosen = normalize_axes("Pad", range(x.ndim) if axes is None else ints(axes), x.ndim)
    amounts = per_axis("pads", ints(pads), 2 * len(chosen), 0)
    crops = {}
    widths: list[tuple[Length, Length]] = [(0, 0)] * x.ndim
    for i, axis in enumerate(chosen):
        before, after = amounts[i :: len(chosen)]
        if x.shape[axis] + before + after < 0:
            raise ModelError(f"pads {amounts} remove more than axis {axis} of {x.shape} has.")
        widths[axis] = max(before, 0), max(after, 0)
        if min(before, after) < 0:
            crops[axis] = slice(max(-before, 0), min(after, 0) or None)
    # A crop may reach into constant padding. The other modes repeat only what it leaves.
    if mode == "constant":
        fill = 0 if constant_value is None else constant_value
        x = manipulation.pad(x, widths, constant_values=fill)
    x = _sliced(x, crops) if crops else x
    return x if mode == "constant" else arrangement.pad(x, widths, mode)
