"""Batches of matmuls and convolutions, each as one product that copies no shared weight.

x[i] @ w        the batch is more rows
w @ x[i]        the same, of the transposed product
x[i] @ y[i]     the batch joins the kernel's own; with a depth of 1 it is a broadcast multiply
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from kernelry.batching.operands import BatchCall, Operand, Rule, merged, parted, permuted, shaped
from kernelry.engine.data.dims import Dim
from kernelry.engine.data.dtypes import float32, float64
from kernelry.engine.data.tensor import Tensor
from kernelry.ops.manipulation import broadcast_to
from kernelry.ops.quantized.blocks import MATMUL_NBITS
from kernelry.ops.quantized.integer_matmul import INTEGER_MATMUL
from kernelry.ops.quantized.products import QUANTIZED_CONV, QUANTIZED_DEPTHWISE, QUANTIZED_MATMUL


def as_more_rows(names: Sequence[str], call: BatchCall) -> Any:
    """For an op that treats each entry along the first axis of these inputs alone."""
    if not call.varies_only_in(*names):
        return None
    rows = {name: merged(call.inputs[name].whole(call.size)) for name in names}
    return call.batch_of(call.again(**rows))


def _left_varies(call: BatchCall) -> Any:
    if not call.varies_only_in("a"):
        return None
    rows = merged(_oriented(call, "a"), 1)
    return parted(call.again({"transpose_a": False}, a=rows), call.size, call.outputs[0].shape, 1)


def _matmul(call: BatchCall) -> Any:
    a, b = call.inputs["a"], call.inputs["b"]
    (count, rows, columns), dtype = call.outputs[0]
    depth = a.shape[1 if call.attrs["transpose_a"] else 2]
    if dtype == a.data.dtype and Dim.same(depth, 1):
        left = shaped(a.data, (*a.data.shape[:-2], rows, 1))
        return left * shaped(b.data, (*b.data.shape[:-2], 1, columns))
    if not b.varies:
        return _left_varies(call)
    if not a.varies and (Dim.same(columns, 1) or not Dim.same(a.shape[0], 1)):
        flips = {"transpose_a": False, "transpose_b": not call.attrs["transpose_a"]}
        y = call.again(flips, a=merged(_swapped(_oriented(call, "b")), 1), b=a.data)
        return _swapped(parted(y, call.size, (count, columns, rows), 1))
    if dtype in (float32, float64) and Dim.same(rows, 1) and Dim.same(columns, 1):
        left, right = (shaped(x.data, (*x.data.shape[:-2], 1, depth)) for x in (a, b))
        return (left * right).sum(-1, keepdims=True)

    def joined(x: Operand) -> Tensor:
        if not x.varies:
            return x.data
        is_short = not Dim.same(x.shape[0], count)
        return merged(
            broadcast_to(x.data, (call.size, count, *x.shape[1:])) if is_short else x.data
        )

    return call.batch_of(call.again(a=joined(a), b=joined(b)))


def _oriented(call: BatchCall, name: str) -> Tensor:
    x: Tensor = call.inputs[name].data
    return _swapped(x) if call.attrs[f"transpose_{name}"] else x


def _swapped(x: Tensor) -> Tensor:
    return permuted(x, (0, 1, 3, 2))


def _convolution(call: BatchCall) -> Any:
    """With a filter for each example, the batch is more channels."""
    x, filter, groups = call.inputs["x"], call.inputs["filter"], call.attrs.get("groups")
    if not filter.varies:
        return as_more_rows(["x"], call)
    if groups is None:
        y = call.again(x=merged(x.whole(call.size), 3), filter=merged(filter.data, 2))
    elif groups == 1 and not x.varies:
        y = call.again(filter=merged(filter.data, 3))
    elif call.size == 0:
        return None
    else:
        attrs = {"groups": groups * int(call.size)}  # the kernel takes no free length there
        y = call.again(attrs, x=merged(x.whole(call.size), 3), filter=merged(filter.data, 3))
    return parted(y, call.size, call.outputs[0].shape, 3)


# With other operands that vary, a fused or a quantized product goes by its pieces.
RULES: dict[str, Rule] = {
    **dict.fromkeys(("BatchMatMul", INTEGER_MATMUL), _matmul),
    **dict.fromkeys(("_FusedMatMul", QUANTIZED_MATMUL), _left_varies),
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative"), _convolution),
    **dict.fromkeys(("FusedConv2D", "FusedDepthwiseConv2D"), partial(as_more_rows, ["x"])),
    **dict.fromkeys((QUANTIZED_CONV, QUANTIZED_DEPTHWISE), partial(as_more_rows, ["x"])),
    MATMUL_NBITS: partial(as_more_rows, ["a"]),
}
