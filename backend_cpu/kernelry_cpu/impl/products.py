"""Matrix products and convolutions, fused or not."""

from functools import reduce
from typing import Any

import numpy as np

from kernelry.graph import ACTIVATIONS
from kernelry_cpu.impl import elementwise
from kernelry_cpu.impl.backend import Array, implements, widened
from kernelry_cpu.impl.windows import window_cells

_GEOMETRY = ("strides", "padding", "dilations")


def with_epilogue(
    y: Array,
    dtype: np.dtype[Any],
    bias: Array | None = None,
    activation: str = "linear",
    prelu_weights: Array | None = None,
    leakyrelu_alpha: float = 0.2,
) -> Any:
    """Add the bias to a fresh product, apply the activation, and round once."""
    if bias is not None:
        y += bias
    if (op := ACTIVATIONS[activation]) in elementwise.UNARY:
        y = elementwise.UNARY[op](y)
    elif op:
        y = elementwise.prelu(y, prelu_weights if activation == "prelu" else leakyrelu_alpha)
    return y.astype(dtype, copy=False)


@implements("BatchMatMul", "_FusedMatMul")
def matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool, **epilogue: Any) -> Any:
    y = widened(a.mT if transpose_a else a) @ widened(b.mT if transpose_b else b)
    return with_epilogue(y, a.dtype, **epilogue)


@implements("Conv2D", "FusedConv2D")
def conv2d(x: Array, filter: Array, groups: int, **rest: Any) -> Any:
    height, width, depth, outputs = filter.shape
    cells = window_cells(widened(x), (height, width), 0, *map(rest.pop, _GEOMETRY))
    weights = widened(filter).reshape(height * width, depth, groups, outputs // groups)

    def product(cell: Array, matrices: Array) -> Array:
        rows = cell.reshape(np.prod(cell.shape[:3]), groups, depth)
        y: Array = rows.transpose(1, 0, 2) @ matrices.transpose(1, 0, 2)
        return y.transpose(1, 0, 2).reshape(*cell.shape[:3], outputs)

    return with_epilogue(reduce(_accumulate, map(product, cells, weights)), x.dtype, **rest)


@implements("DepthwiseConv2dNative", "FusedDepthwiseConv2D")
def depthwise_conv2d(x: Array, filter: Array, **rest: Any) -> Any:
    height, width, channels, multiplier = filter.shape
    repeated = widened(x) if multiplier == 1 else np.repeat(widened(x), multiplier, axis=3)
    cells = window_cells(repeated, (height, width), 0, *map(rest.pop, _GEOMETRY))
    weights = filter.reshape(height * width, channels * multiplier)
    return with_epilogue(reduce(_accumulate, map(np.multiply, cells, weights)), x.dtype, **rest)


def _accumulate(total: Array, term: Array) -> Array:
    total += term
    return total
