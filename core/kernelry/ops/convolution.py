"""Two-dimensional convolution: ordinary, grouped and depthwise."""

import math
import numbers
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import FLOATING
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import Decomposition
from kernelry.ops import window_gradients, windows
from kernelry.ops.arguments import MAX_STEP, require_canonical
from kernelry.ops.epilogue import Epilogue, declare_product
from kernelry.ops.manipulation import concat, operand_as, permute_dims, reshape, result_as
from kernelry.ops.matmul import matmul
from kernelry.ops.promotion import promote_named, shared_dtype
from kernelry.ops.sample_data import Rng, values, with_one


def conv2d(
    x: Any,
    filter: Any,
    *,
    strides: Any = 1,
    padding: Any = "valid",
    dilations: Any = 1,
    groups: int = 1,
    data_format: str = "NHWC",
) -> Tensor:
    """Correlate images with a filter of shape [height, width, in / groups, out].

    `padding` is "same", "valid", an int, or ((top, bottom), (left, right)).
    """
    inputs = promote_named("Conv2D", {"x": x, "filter": filter})
    return _convolve("Conv2D", inputs, (strides, padding, dilations), data_format, groups=groups)


def depthwise_conv2d(
    x: Any,
    filter: Any,
    *,
    strides: Any = 1,
    padding: Any = "valid",
    dilations: Any = 1,
    data_format: str = "NHWC",
) -> Tensor:
    """Filter each channel alone, with a filter of shape [height, width, in, multiplier].

    Output channel `c * multiplier + m` comes from input channel `c`.
    """
    op = "DepthwiseConv2dNative"
    inputs = promote_named(op, {"x": x, "filter": filter})
    return _convolve(op, inputs, (strides, padding, dilations), data_format)


def fused_conv2d(
    x: Any,
    filter: Any,
    bias: Any = None,
    *,
    strides: Any = 1,
    padding: Any = "valid",
    dilations: Any = 1,
    groups: int = 1,
    data_format: str = "NHWC",
    activation: str = "linear",
    prelu_weights: Any = None,
    leakyrelu_alpha: float = 0.2,
) -> Tensor:
    """`activation(kr.nn.conv2d(x, filter) + bias)`.

    A 1-D bias or `prelu_weights` is per channel; any other shape broadcasts against the result.
    """
    op, geometry = "FusedConv2D", (strides, padding, dilations)
    weights = prelu_weights if activation == "prelu" else None
    inputs = promote_named(op, {"x": x, "filter": filter}, bias=bias, prelu_weights=weights)
    epilogue = Epilogue.checked(op, inputs, activation, leakyrelu_alpha)
    return _convolve(op, inputs, geometry, data_format, epilogue, groups=groups)


def fused_depthwise_conv2d(
    x: Any,
    filter: Any,
    bias: Any = None,
    *,
    strides: Any = 1,
    padding: Any = "valid",
    dilations: Any = 1,
    data_format: str = "NHWC",
    activation: str = "linear",
    prelu_weights: Any = None,
    leakyrelu_alpha: float = 0.2,
) -> Tensor:
    """`activation(kr.nn.depthwise_conv2d(x, filter) + bias)`, with `kr.fused.conv2d`'s rules."""
    op, geometry = "FusedDepthwiseConv2D", (strides, padding, dilations)
    weights = prelu_weights if activation == "prelu" else None
    inputs = promote_named(op, {"x": x, "filter": filter}, bias=bias, prelu_weights=weights)
    epilogue = Epilogue.checked(op, inputs, activation, leakyrelu_alpha)
    return _convolve(op, inputs, geometry, data_format, epilogue)


def _convolve(
    op: str,
    given: Inputs,
    geometry: tuple[Any, Any, Any],
    data_format: str,
    epilogue: Epilogue | None = None,
    **grouping: int,
) -> Tensor:
    layout = windows.ImageLayout(op, given["x"], data_format)
    inputs = {"x": layout.nhwc, "filter": given["filter"]}
    window = _window(op, given["filter"].shape)
    attrs = windows.window_attrs(op, layout.nhwc.shape[1:3], window, *geometry)
    attrs |= {name: _groups(op, count) for name, count in grouping.items()}
    result = _infer(op, inputs, attrs, layout.channels_first)
    if epilogue is None:
        return layout.restore(dispatch(op, inputs, attrs))
    inside, rest = epilogue.split(op, layout.restored_shape(result.shape), layout.channel_axis)
    y = dispatch(op, inputs | inside.inputs, {**attrs, **inside.attrs})
    return rest.apply(layout.restore(y))


def _groups(op: str, given: Any) -> int:
    if not isinstance(given, numbers.Integral) or not 1 <= int(given) <= MAX_STEP:
        raise ArgumentError(f"{op}: groups is {given!r}. Use an int from 1 to {MAX_STEP}.")
    return operator.index(given)


def _is_depthwise(op: str) -> bool:
    return "Depthwise" in op


def _window(op: str, filter: Shape) -> Shape:
    if len(filter) != 4 or 0 in filter[:2]:
        last = "multiplier" if _is_depthwise(op) else "out"
        raise ShapeError(
            f"{op}: filter {filter} is not [height, width, in, {last}] with a height and width "
            "of at least 1."
        )
    return filter[:2]


def _infer(op: str, inputs: Inputs, attrs: Attrs, was_nchw: bool = False) -> Spec:
    return Spec(convolved_shape(op, inputs, attrs, was_nchw), shared_dtype(op, inputs, FLOATING))


def convolved_shape(op: str, inputs: Inputs, attrs: Attrs, was_nchw: bool = False) -> Shape:
    x, filter = inputs["x"].shape, inputs["filter"].shape
    size = windows.output_size(op, x, _window(op, filter), attrs)
    groups = 1 if _is_depthwise(op) else _groups(op, attrs["groups"])
    require_canonical(op, "groups", attrs.get("groups", 1), groups)
    need = filter[2] * groups
    if x[3] != need:
        fix = f"Use an input with {need} channels, or a filter laid out [height, width, in, out]."
        if x[1] == need and not was_nchw:
            fix = "If x is NCHW, pass data_format='NCHW'."
        shown = (x[0], x[3], x[1], x[2]) if was_nchw else x
        grouped = f" with groups={groups}" if groups > 1 else ""
        raise ShapeError(
            f"{op}: x {shown} has {x[3]} channels, but filter {filter}{grouped} needs {need}. {fix}"
        )
    if filter[3] % groups:
        raise ShapeError(
            f"{op}: the {filter[3]} outputs of filter {filter} do not divide into "
            f"groups={groups}. Use a multiple of {groups}."
        )
    channels = filter[2] * filter[3] if _is_depthwise(op) else filter[3]
    return (x[0], *size, channels)


def grouped_patches(x: Tensor, filter: Shape, result: Shape, attrs: Attrs, groups: int) -> Tensor:
    """[groups, pixels, depth]: each window gathered into a row."""
    rows, depth = math.prod(result[:3]), math.prod(filter[:3])
    cells = list(windows.window_cells(x, filter[:2], result[1:3], attrs))
    patches = cells[0] if len(cells) == 1 else concat(cells, axis=3)
    if groups == 1:
        return operand_as(patches, (1, rows, depth))
    patches = reshape(patches, (rows, len(cells), groups, filter[2]))
    return reshape(permute_dims(patches, (2, 0, 1, 3)), (groups, rows, depth))


def grouped_weights(filter: Tensor, groups: int) -> Tensor:
    """[groups, depth, outputs / groups]"""
    depth, outputs = math.prod(filter.shape[:3]), filter.shape[3]
    if groups == 1:
        return operand_as(filter, (1, depth, outputs))
    return permute_dims(reshape(filter, (depth, groups, outputs // groups)), (1, 0, 2))


def _conv_by_matmul(inputs: Inputs, attrs: Attrs) -> Tensor:
    x, filter, groups = inputs["x"], inputs["filter"], attrs["groups"]
    shape = _infer("Conv2D", inputs, attrs).shape
    patches = grouped_patches(x, filter.shape, shape, attrs, groups)
    y = matmul(patches, grouped_weights(filter, groups))
    return result_as(y, shape) if groups == 1 else reshape(permute_dims(y, (1, 0, 2)), shape)


def _depthwise_by_groups(inputs: Inputs, attrs: Attrs) -> Any:
    height, width, channels, multiplier = inputs["filter"].shape
    shape = (height, width, min(channels, 1), channels * multiplier)
    grouped = {"x": inputs["x"], "filter": operand_as(inputs["filter"], shape)}
    return dispatch("Conv2D", grouped, {**attrs, "groups": max(channels, 1)})


def _depthwise_by_cells(inputs: Inputs, attrs: Attrs) -> Tensor:
    shape, filter = _infer("DepthwiseConv2dNative", inputs, attrs).shape, inputs["filter"]
    cells = windows.window_cells(inputs["x"], filter.shape[:2], shape[1:3], attrs)
    terms = (
        reshape(cell, (*cell.shape, 1)) * filter[divmod(i, filter.shape[1])]
        for i, cell in enumerate(cells)
    )
    return reshape(reduce(operator.add, terms), shape)


# x's [batch, height, width], the window, and the attributes
_GEOMETRIES: list[tuple[Shape, Shape, Attrs]] = [
    ((1, 4, 4), (1, 1), {}),
    ((2, 5, 6), (3, 3), {}),
    ((1, 7, 19), (3, 3), {"padding": ((1, 1), (1, 1))}),
    ((2, 8, 9), (3, 3), {"strides": (2, 2), "padding": ((0, 1), (1, 1))}),
    ((1, 7, 8), (1, 1), {"strides": (2, 3)}),
    ((1, 5, 11), (1, 4), {"strides": (1, 2), "padding": ((0, 0), (2, 1))}),
    ((1, 9, 3), (5, 1), {"padding": ((3, 0), (0, 2))}),
    ((1, 9, 10), (3, 2), {"dilations": (2, 3)}),
    ((1, 9, 9), (2, 3), {"strides": (2, 1), "dilations": (3, 2), "padding": ((2, 4), (2, 2))}),
    ((1, 1, 1), (3, 3), {"padding": ((1, 1), (1, 1))}),
    ((0, 4, 4), (2, 2), {}),
]
# Past a tile's edge in rows, columns, channels and the window, and small in all else.
# x's shape, the window, and the attributes
_PAST_A_TILE: list[tuple[Shape, Shape, Attrs]] = [
    ((1, 35, 2, 2), (3, 3), {"padding": ((1, 1), (1, 1))}),
    ((1, 2, 35, 2), (3, 3), {"padding": ((1, 1), (1, 1))}),
    ((1, 2, 2, 67), (2, 1), {}),
    ((1, 8, 7, 3), (7, 7), {"strides": (2, 2), "padding": ((3, 3), (3, 3))}),
]


def _samples_past_a_tile(rng: Rng, last: int) -> Iterator[tuple[Inputs, Attrs]]:
    for shape, window, attrs in _PAST_A_TILE:
        filter = values(rng, (*window, shape[3], last)) / 9
        yield {"x": values(rng, shape), "filter": filter}, attrs


def _conv_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    def sample(
        geometry: int, channels: int, outputs: int, groups: int = 1, dtype: Any = np.float32
    ) -> tuple[dict[str, Any], Attrs]:
        size, window, attrs = _GEOMETRIES[geometry]
        filter = values(rng, (*window, channels, outputs * groups), dtype) / 9
        x = values(rng, (*size, channels * groups), dtype)
        return {"x": x, "filter": filter}, {**attrs, "groups": groups}

    for i in range(len(_GEOMETRIES)):
        yield sample(i, (3, 17, 1)[i % 3], (5, 16, 67, 2)[i % 4])
    yield from (sample(2, 2, 3, groups=2), sample(3, 5, 17, groups=3), sample(0, 1, 2, groups=4))
    yield from (sample(1, 0, 3), sample(2, 33, 20))
    yield from (sample(2, 2, 3, dtype=dtype) for dtype in (np.float16, np.float64))
    for special in (np.nan, np.inf):
        inputs, attrs = sample(2, 3, 4)
        yield inputs | {"x": with_one(rng, inputs["x"].shape, special)}, attrs
    yield from _samples_past_a_tile(rng, 3)


def _depthwise_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
    for i, (size, window, attrs) in enumerate(_GEOMETRIES):
        channels, multiplier = (3, 16, 1, 37)[i % 4], (1, 2, 1, 1, 3)[i % 5]
        filter = values(rng, (*window, channels, multiplier)) / 3
        yield {"x": values(rng, (*size, channels)), "filter": filter}, attrs
    size, window, attrs = _GEOMETRIES[2]
    for x in (*(with_one(rng, (*size, 5), v) for v in (np.nan, np.inf)), rng.random((*size, 5))):
        yield {"x": x, "filter": values(rng, (*window, 5, 1), x.dtype)}, attrs
    yield from _samples_past_a_tile(rng, 1)


declare_product(
    "Conv2D",
    "FusedConv2D",
    ("x", "filter"),
    {**windows.DEFAULT_ATTRS, "groups": 1},
    infer=_infer,
    gradients=(window_gradients.conv_input_gradient, window_gradients.conv_filter_gradient),
    decompositions=[Decomposition(_conv_by_matmul, needs=("BatchMatMul",))],
    samples=_conv_samples,
    doc="The correlation of NHWC x, padded with zeros, with filter [h, w, in / groups, out].",
)
declare_product(
    "DepthwiseConv2dNative",
    "FusedDepthwiseConv2D",
    ("x", "filter"),
    windows.DEFAULT_ATTRS,
    infer=_infer,
    gradients=(
        window_gradients.depthwise_input_gradient,
        window_gradients.depthwise_filter_gradient,
    ),
    decompositions=[
        Decomposition(_depthwise_by_groups, needs=("Conv2D",)),
        Decomposition(_depthwise_by_cells, needs=("Slice", "Multiply", "Add")),
    ],
    samples=_depthwise_samples,
    doc="Output channel c * multiplier + m is channel c of NHWC x under filter[:, :, c, m].",
)
