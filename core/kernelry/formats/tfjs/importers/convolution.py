"""Convolutions and matrix products, fused or not, and pooling."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from kernelry.engine.data.dtypes import DType, float32
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import count_steps
from kernelry.formats.tfjs.importers.operands import as_declared, ints, matched
from kernelry.formats.tfjs.registry import imports
from kernelry.ops import convolution, pooling, windows
from kernelry.ops.arrangement import moveaxis
from kernelry.ops.creation import arange, ones, zeros
from kernelry.ops.elementwise import conj, minimum, where
from kernelry.ops.epilogue import ACTIVATIONS
from kernelry.ops.manipulation import expand_dims, squeeze
from kernelry.ops.matmul import fused_matmul, matmul
from kernelry.ops.promotion import cast
from kernelry.ops.window_gradients import conv_input_gradient

Ints = Sequence[int]

CONVOLUTIONS = {
    "Conv2D": convolution.conv2d,
    "_FusedConv2D": convolution.fused_conv2d,
    "DepthwiseConv2d": convolution.depthwise_conv2d,
    "DepthwiseConv2dNative": convolution.depthwise_conv2d,
    "FusedDepthwiseConv2dNative": convolution.fused_depthwise_conv2d,
}
_ENDINGS = [(), *((name.upper(),) for name in ACTIVATIONS)]
_FUSED_OPS = {(*head, *tail) for head in ((), ("BIASADD",), ("NOOP",)) for tail in _ENDINGS}
_ONLY: dict[str, Any] = {
    "padding": ("SAME", "VALID", "EXPLICIT"),
    "data_format": ("NHWC", "NCHW"),
    "filter_format": ("HWIO",),
    "fused_ops": _FUSED_OPS,
}


def _spatial(name: str, given: Ints, data_format: str) -> Ints:
    """The height and the width, out of one entry for each axis."""
    if not given:
        return (1, 1)
    # TF.js reads entries 1 and 2 in either layout, so a file made for it may have them there.
    first = 2 if data_format == "NCHW" and given[1:2] == (1,) else 1
    others = (*given[:first], *given[first + 2 :])
    if len(given) != 4 or others != (1, 1):
        raise ModelError(f"{name} is {list(given)}. It needs four entries, and 1 for all but two.")
    return given[first : first + 2]


def _geometry(
    strides: Ints, padding: str, explicit: Ints, dilations: Ints, data_format: str
) -> dict[str, Any]:
    amounts: Any = padding.lower()
    if padding == "EXPLICIT":
        first = 4 if data_format == "NCHW" else 2
        if len(explicit) != 8 or any((*explicit[:first], *explicit[first + 4 :])):
            raise ModelError(
                f"explicit_paddings is {list(explicit)}. It needs eight entries, "
                "and 0 for the batch and the channels."
            )
        amounts = (explicit[first : first + 2], explicit[first + 2 : first + 4])
    return {
        "strides": _spatial("strides", strides, data_format),
        "padding": amounts,
        "dilations": _spatial("dilations", dilations, data_format),
    }


def _epilogue(fused_ops: Sequence[str], args: Sequence[Tensor], alpha: float) -> dict[str, Any]:
    activation = next((op.lower() for op in fused_ops if op.lower() in ACTIVATIONS), "linear")
    names = ["bias"] * ("BIASADD" in fused_ops) + ["prelu_weights"] * (activation == "prelu")
    if len(args) != len(names):
        raise ModelError(
            f"fused_ops {list(fused_ops)} takes {len(names)} extra inputs, but has {len(args)}."
        )
    return dict(zip(names, args, strict=True), activation=activation, leakyrelu_alpha=alpha)


def _import_convolution(op: str, function: Callable[..., Tensor]) -> None:
    @imports(op, only=_ONLY if "Fused" in op else {**_ONLY, "fused_ops": ((), ("NOOP",))})
    def convolve(
        x: Tensor,
        filter: Tensor,
        *args: Tensor,
        strides: Ints,
        padding: str,
        explicit_paddings: Ints = (),
        dilations: Ints = (),
        data_format: str = "NHWC",
        filter_format: str = "HWIO",
        fused_ops: Sequence[str] = (),
        leakyrelu_alpha: float = 0.2,
    ) -> Tensor:
        options = _geometry(strides, padding, explicit_paddings, dilations, data_format)
        epilogue = _epilogue(fused_ops, args, leakyrelu_alpha)
        if "Fused" in op:
            options |= epilogue
        channels = x.shape[-1 if data_format == "NHWC" else -3]
        if "Depthwise" not in op and filter.shape[2] and channels % filter.shape[2] == 0:
            options["groups"] = max(channels // filter.shape[2], 1)
        return function(*matched(x, filter), data_format=data_format, **options)


for _op, _function in CONVOLUTIONS.items():
    _import_convolution(_op, _function)


@imports("Conv1D", only={"padding": ("SAME", "VALID"), "data_format": ("NWC",)})
def conv1d(
    x: Tensor,
    filter: Tensor,
    *,
    stride: int,
    padding: str,
    dilation: int = 1,
    data_format: str = "NWC",
) -> Tensor:
    geometry = _geometry((1, 1, stride, 1), padding, (), (1, 1, dilation, 1), "NHWC")
    return squeeze(convolution.conv2d(expand_dims(x, -3), expand_dims(filter, 0), **geometry), -3)


def _on_nhwc(function: Callable[[Tensor], Tensor], x: Tensor, data_format: str) -> Tensor:
    return function(x) if data_format == "NHWC" else moveaxis(function(moveaxis(x, 1, 3)), 3, 1)


@imports("Conv2DBackpropInput", only=_ONLY)
def transposed_convolution(
    output_shape: Tensor,
    filter: Tensor,
    x: Tensor,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    dilations: Ints = (),
    data_format: str = "NHWC",
) -> Tensor:
    lengths = ints(output_shape)
    size = tuple(lengths[1:3] if len(lengths) == 4 and data_format == "NHWC" else lengths[-2:])
    geometry = _geometry(strides, padding, explicit_paddings, dilations, data_format)
    attrs = windows.window_attrs("Conv2D", size, filter.shape[:2], *geometry.values())

    depth = filter.shape[2]
    channels = lengths[3 if data_format == "NHWC" else 1] if len(lengths) == 4 else depth
    groups, spare = (1, 0) if channels == depth else divmod(channels, max(depth, 1))
    if spare or groups < 1 or filter.shape[3] % groups:
        raise ModelError(f"filter {filter.shape} cannot give an output of {channels} channels.")

    def spread(images: Tensor) -> Tensor:
        result = (images.shape[0], *size, channels)
        needed = (*windows.output_size("Conv2D", result, filter.shape[:2], attrs), filter.shape[3])
        if images.shape[1:] != needed:
            raise ModelError(
                f"an output of {result} under filter {filter.shape} comes from images of "
                f"{needed}, not {images.shape[1:]}."
            )
        count_steps(math.prod(map(min, attrs["strides"], size)))
        return conv_input_gradient(images, zeros(result), filter, {**attrs, "groups": groups})

    return _on_nhwc(spread, x, data_format)


def _import_pool(op: str, function: Callable[..., Tensor]) -> None:
    @imports(op, only=_ONLY)
    def pool(
        x: Tensor,
        *,
        ksize: Ints,
        strides: Ints,
        padding: str,
        explicit_paddings: Ints = (),
        data_format: str = "NHWC",
    ) -> Tensor:
        window = _spatial("ksize", ksize, data_format)
        geometry = _geometry(strides, padding, explicit_paddings, (), data_format)
        return _on_nhwc(lambda images: function(images, window, **geometry), x, data_format)


_import_pool("MaxPool", pooling.max_pool)
_import_pool("AvgPool", pooling.avg_pool)


def _cells(x: Tensor, window: Ints, geometry: dict[str, Any], fill: float) -> list[Tensor]:
    attrs = windows.window_attrs("window", x.shape[1:3], tuple(window), *geometry.values())
    size = windows.output_size("window", x.shape, tuple(window), attrs)
    count_steps(math.prod(window))
    return list(windows.window_cells(x, tuple(window), size, attrs, fill))


@imports("MaxPoolWithArgmax", only={"padding": ("SAME", "VALID")}, max_outputs=2)
def pool_with_positions(
    x: Tensor, *, ksize: Ints, strides: Ints, padding: str, include_batch_in_index: bool = False
) -> tuple[Tensor, Tensor]:
    window, geometry = _spatial("ksize", ksize, "NHWC"), _geometry(strides, padding, (), (), "NHWC")
    numbered = x.shape if include_batch_in_index else (1, *x.shape[1:])
    places = _cells(arange(math.prod(numbered)).reshape(numbered), window, geometry, x.size)
    y = pooling.max_pool(x, window, **geometry)
    pairs = zip(_cells(x, window, geometry, 0), places, strict=True)
    hits = (where((cell == y) | (cell != cell), place, x.size) for cell, place in pairs)
    return y, reduce(minimum, hits)


@imports("Dilation2D", only={"padding": ("SAME", "VALID")})
def grey_dilation(x: Tensor, filter: Tensor, *, strides: Ints, rates: Ints, padding: str) -> Tensor:
    window, geometry = filter.shape[:2], _geometry(strides, padding, (), rates, "NHWC")
    x, filter = matched(x, filter)
    lowest = -math.inf if x.dtype.kind == "f" else -(2**31)
    real = _cells(ones((1, *x.shape[1:3], 1), dtype=x.dtype), window, geometry, 0)
    cells = enumerate(zip(real, _cells(x, window, geometry, 0), strict=True))
    sums = (where(on > 0, cell + filter[divmod(i, window[1])], lowest) for i, (on, cell) in cells)
    # As in a max pool, the first of the largest takes the gradient, and NaN wins.
    return reduce(lambda best, new: where((new > best) | (new != new), new, best), sums)


def _window_sums(x: Tensor, window: Ints, **geometry: Any) -> Tensor:
    return convolution.depthwise_conv2d(
        x, ones((*window, x.shape[3], 1), dtype=x.dtype), **geometry
    )


def _import_volume(op: str, per_slice: Callable[..., Tensor], mean: bool = False) -> None:
    """A 3-D window is a 2-D one on each slice of its depth."""

    @imports(op, only={"padding": ("SAME", "VALID"), "data_format": ("NDHWC", "NHWC")})
    def slide(
        x: Tensor,
        filter: Tensor | None = None,
        *,
        strides: Ints,
        padding: str,
        ksize: Ints = (),
        dilations: Ints = (1,) * 5,
        data_format: str = "NDHWC",
    ) -> Tensor:
        for name, given in (("strides", strides), ("ksize", ksize), ("dilations", dilations)):
            if given and (len(given) != 5 or given[0] != 1 or given[4] != 1):
                raise ModelError(
                    f"{name} is {list(given)}. It needs five entries, and 1 at each end."
                )
        batch, depth, *image = x.shape
        dilations = dilations or (1,) * 5
        plane = {"strides": strides[2:4], "padding": padding.lower(), "dilations": dilations[2:4]}
        along = {**plane, "strides": (strides[1], 1), "dilations": (dilations[1], 1)}

        def pooled(volumes: Tensor) -> Tensor:
            count = volumes.shape[0]
            y = per_slice(volumes.reshape(count * depth, *volumes.shape[2:]), ksize[2:4], **plane)
            slices = y.reshape(count, depth, y.shape[1] * y.shape[2], y.shape[3])
            both = per_slice(slices, (ksize[1], 1), **along)
            return both.reshape(*both.shape[:2], *y.shape[1:])

        if filter is None and mean:
            # A sum over a count, since a mean of means may miss a whole number.
            counts = pooled(ones((1, *x.shape[1:4], 1), dtype=float32))
            return pooled(cast(x, float32)) / counts
        if filter is None:
            return pooled(x)
        rows, window = x.reshape(batch, depth, image[0] * image[1], image[2]), (filter.shape[0], 1)
        attrs = windows.window_attrs(op, rows.shape[1:3], window, *along.values())
        size = windows.output_size(op, rows.shape, window, attrs)
        count_steps(math.prod(window))
        cells = enumerate(windows.window_cells(rows, window, size, attrs))
        flat = (batch * size[0], *image)
        terms = (per_slice(cell.reshape(flat), filter[i], **plane) for i, cell in cells)
        y = reduce(operator.add, terms)
        return y.reshape(batch, size[0], *y.shape[1:])


_import_volume("Conv3D", convolution.conv2d)
_import_volume("MaxPool3D", pooling.max_pool)
_import_volume("AvgPool3D", _window_sums, mean=True)


@imports("_FusedMatMul", only=_ONLY)
def fused_product(
    a: Tensor,
    b: Tensor,
    *args: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fused_ops: Sequence[str] = (),
    leakyrelu_alpha: float = 0.2,
) -> Tensor:
    # TF.js takes the first extra input for the bias, whatever fused_ops says.
    if len(args) > ("PRELU" in fused_ops):
        fused_ops = ("BIASADD", *fused_ops)
    epilogue = _epilogue(fused_ops, args, leakyrelu_alpha)
    a, b = matched(a, b)
    return fused_matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b, **epilogue)


@imports("MatMul")
def product(
    a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    a, b = matched(a, b)
    return matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)


@imports("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_product(
    a: Tensor, b: Tensor, *, adj_x: bool = False, adj_y: bool = False, Tout: DType | None = None
) -> Tensor:
    a, b = (conj(x) if on and x.dtype.kind == "c" else x for x, on in ((a, adj_x), (b, adj_y)))
    a, b = (as_declared(x, Tout) for x in (a, b))
    return product(a, b, transpose_a=adj_x, transpose_b=adj_y)
