"""Matrix products and convolutions: the choice among their kernels."""

import math
from collections.abc import Iterator, Sequence

from kernelry.graph import Graph, Node
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.epilogue import Destination
from kernelry_cpu.kernels.products import few_rows, gemm, tiling, winograd
from kernelry_cpu.kernels.products.packing import RightSide
from kernelry_cpu.kernels.products.product import LeftSide, Product, in_parts
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.support import CONVOLUTIONS, accumulator_of
from kernelry_cpu.program.lengths import may_pad, same
from kernelry_cpu.program.views import Shape, View
from kernelry_cpu.simd.elements import FLOAT32, in_registers

# With fewer input channels, padding the image once beats looking for it at every tap.
_FEW_CHANNELS = 8
_SWAPPED = (0, 2, 1)


def bias_of(lowering: Lowering, node: Node) -> View:
    if "bias" in node.inputs:
        return elementwise.dense(lowering.program, lowering.widened(node.inputs["bias"]))
    return elementwise.zeros(lowering.program, node.output.shape[-1], accumulator_of(node))


def matmul(lowering: Lowering, node: Node, destination: Destination) -> None:
    program, a, b = lowering.program, lowering.widened(node.inputs["a"]), node.inputs["b"]
    a = a.transposed(_SWAPPED) if node.attrs["transpose_a"] else a
    (batch, rows, columns), depth, bias = node.output.shape, a.shape[2], bias_of(lowering, node)

    def right() -> View:
        view = lowering.widened(b)
        return view.transposed(_SWAPPED) if node.attrs["transpose_b"] else view

    if a.strides[2] != 1 and columns == 1 and few_rows.suits(1, a.transposed(_SWAPPED)):
        # `x.T @ v` is `v @ x`, which reads `x` as it lies.
        vector = elementwise.dense(program, right().transposed(_SWAPPED)).broadcast(
            (batch, 1, depth)
        )
        bias = elementwise.dense(program, bias.broadcast((rows,)))
        few_rows.multiply(program, vector, a.transposed(_SWAPPED), bias, destination)
        return
    a = a if a.strides[2] == 1 else elementwise.dense(program, a)
    left = rows_of(node, a)
    if not lowering.is_weight(b) and b.dtype == a.dtype and few_rows.suits(left.rows, right()):
        few_rows.multiply(program, left.start, right(), bias, destination)
        return
    for part in in_parts(program, left, matrices_of(lowering, node), bias, destination):
        part.launch(program)


def rows_of(node: Node, a: View) -> LeftSide:
    """`a` is a matmul's first operand, with contiguous rows."""
    (batch, rows, columns), depth = node.output.shape, a.shape[2]
    if node.inputs["b"].shape[0] == 1 and (stacked := a.reshaped((1, batch * rows, depth))):
        a, batch, rows = stacked, 1, batch * rows
    a = a.broadcast((batch, rows, depth))
    strides = gemm.Strides(a.strides[0], a.strides[1], rows * columns, columns, 0)
    return LeftSide(a, batch, rows, strides)


def matrices_of(lowering: Lowering, node: Node) -> RightSide:
    b, perm = node.inputs["b"], (0, 1, 3, 2) if node.attrs["transpose_b"] else (0, 1, 2, 3)
    shape = (b.shape[0], 1, *b.shape[1:])
    return RightSide(lowering[b], lowering.is_weight(b), shape, perm, b.encoding)


def winograd_candidates(graph: Graph) -> set[Node]:
    """Only those with trained weights, since the transforms would blur a count or a zero.

    On levels they are exact.
    """
    return {
        node
        for node in graph.nodes
        if (node.op in CONVOLUTIONS and node.output.dtype == FLOAT32)
        or node.op == "QuantizedConv2D"
        if (node.attrs["strides"], node.attrs["groups"]) == ((1, 1), 1)
        and node.inputs["filter"].shape[:2] == (3, 3)
        and (node.op not in CONVOLUTIONS or graph.may_round(node))
    }


def winograd_choice(lowering: Lowering, node: Node) -> winograd.Choice | None:
    if node not in lowering.winograd:
        return None
    filter, dilations = lowering[node.inputs["filter"]], node.attrs["dilations"]
    return winograd.choose(lowering.program, node.output.shape, filter, dilations)


def conv2d(lowering: Lowering, node: Node, destination: Destination) -> None:
    if choice := winograd_choice(lowering, node):
        x = lowering[node.inputs["x"]]
        filter = lowering[node.inputs["filter"]]
        bias = bias_of(lowering, node)
        padding = tuple(before for before, _ in node.attrs["padding"])
        geometry = padding, node.attrs["dilations"], node.output.shape
        winograd.convolve(lowering.program, choice, x, filter, bias, *geometry, destination)
    else:
        for part in conv2d_parts(lowering, node, destination):
            part.launch(lowering.program)


def is_pointwise(node: Node) -> bool:
    """Whether a convolution is a plain product of its pixels."""
    same_size = same(node.output.shape[1:3], node.inputs["x"].shape[1:3])
    is_padded = may_pad(node.attrs["padding"])
    return node.inputs["filter"].shape[:2] == (1, 1) and same_size and not is_padded


def is_in_one_part(lowering: Lowering, node: Node) -> bool:
    height, width, depth, outputs = node.inputs["filter"].shape
    target, dtype = lowering.program.target, in_registers(node.output.dtype)
    columns = outputs // node.attrs["groups"]
    return bool(tiling.part_depth(target, dtype, columns, height * width, depth) >= depth)


def conv2d_parts(lowering: Lowering, node: Node, destination: Destination) -> Iterator[Product]:
    """A convolution's groups are the product's batch, and its pixels the rows."""
    program, filter, attrs = lowering.program, node.inputs["filter"], node.attrs
    x, (height, width, depth, outputs) = lowering.widened(node.inputs["x"]), filter.shape
    groups, padding, dilations = attrs["groups"], attrs["padding"], attrs["dilations"]
    # Then a line of the window is contiguous in the image, and counts as one tap.
    joinable = is_in_one_part(lowering, node) and groups == dilations[1] == 1
    if joinable and depth <= _FEW_CHANNELS and may_pad(padding):
        whole = elementwise.padded(
            program, x, ((0, 0), *padding, (0, 0)), program.filled(0, x.dtype)
        )
        x, padding = elementwise.dense(program, whole), ((0, 0),) * 2
    is_padded = may_pad(padding)
    joined = joinable and not is_padded and width > 1
    x = (elementwise.dense if joined else elementwise.in_even_rows)(program, x)
    left = windows_of(node, x, padding, joined, program.filled(0, x.dtype, (depth,)))
    shape, is_weight = (
        (height * width, depth, groups, outputs // groups),
        lowering.is_weight(filter),
    )
    right = RightSide(lowering[filter], is_weight, shape, (2, 0, 1, 3), filter.encoding)
    return in_parts(program, left, right, bias_of(lowering, node), destination)


def windows_of(
    node: Node, x: View, padding: Sequence[Shape], joined: bool, zeros: View
) -> LeftSide:
    """If `joined`, a line of the window is one tap. `zeros` is a tap's worth of padding."""
    (height, width, depth, outputs), attrs = node.inputs["filter"].shape, node.attrs
    groups, rows = attrs["groups"], math.prod(node.output.shape[:3])
    strides = gemm.Strides(
        depth, x.shape[3] + x.row_gap, outputs // groups, outputs, outputs // groups
    )
    if is_pointwise(node):
        return LeftSide(x, groups, rows, strides)
    convolution = gemm.Convolution(
        window_width=1 if joined else width * attrs["dilations"][1],
        size=x.shape[1:3],
        out_size=node.output.shape[1:3],
        strides=attrs["strides"],
        dilations=attrs["dilations"],
        padding=(padding[0][0], padding[1][0]),
        zeros=zeros,
    )
    footprint = math.prod(map(min, attrs["strides"], (height, width)))
    kind: gemm.RowKind = "padded window" if may_pad(padding) else "window"
    return LeftSide(x, groups, rows, strides, kind, convolution, footprint, width if joined else 1)
