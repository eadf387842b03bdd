"""Products of levels. Their kernels give int32 sums, and the epilogue does the rest."""

from dataclasses import replace

from kernelry.graph import Node
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.kernels.epilogue import Destination
from kernelry_cpu.kernels.products import blocks, integers, winograd
from kernelry_cpu.kernels.products.integers import QUAD
from kernelry_cpu.kernels.products.packing import RightSide
from kernelry_cpu.lowering import products, windows
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.program.lengths import Length, may_pad
from kernelry_cpu.program.views import View

# With fewer input channels, a line of the window is read as one tap.
_FEW_CHANNELS = 16
_FAST_DOTS = ("vnni", "sdot")
# Its filters take 3.6 times the memory. Fourfold sums would pass int32 from 918 channels on.
_MOST_WINOGRAD_CHANNELS = 256


def _optional(lowering: Lowering, node: Node, name: str) -> View | None:
    given = node.inputs.get(name)
    return given and elementwise.dense(lowering.program, lowering[given])


def _zeros(lowering: Lowering, node: Node, count: Length) -> View:
    """What the padding holds."""
    x, zero, program = node.inputs["x"], node.inputs.get("x_zero"), lowering.program
    if zero is None or zero.is_constant:
        return program.filled(0 if zero is None else zero.constant.item(), x.dtype, (count,))
    return elementwise.stored(program, lowering[zero].broadcast((count,)))


def matmul(lowering: Lowering, node: Node, destination: Destination) -> None:
    program, a, b = lowering.program, lowering[node.inputs["a"]], node.inputs["b"]
    a = a.transposed((0, 2, 1)) if node.attrs["transpose_a"] else a
    if a.shape[2] % QUAD or a.strides[2] != 1:
        a = integers.with_room_behind(program, a)
    integers.multiply(
        program,
        products.rows_of(node, a),
        _optional(lowering, node, "a_zero"),
        products.matrices_of(lowering, node),
        _optional(lowering, node, "b_zero"),
        b.peak,
        products.bias_of(lowering, node),
        destination,
    )


def _winograd_choice(lowering: Lowering, node: Node) -> winograd.Choice | None:
    """An instruction for four bytes does better without it."""
    filter, zeros = node.inputs["filter"], node.inputs.get("filter_zero")
    is_known = lowering.is_weight(filter) and (zeros is None or zeros.is_constant)
    if node not in lowering.winograd or not is_known or lowering.program.target.dot in _FAST_DOTS:
        return None
    if max(filter.shape[2:]) > _MOST_WINOGRAD_CHANNELS:
        return None
    shape, dilations = node.output.shape, node.attrs["dilations"]
    return winograd.choose(lowering.program, shape, lowering[filter], dilations, in_integers=True)


def conv2d(lowering: Lowering, node: Node, destination: Destination) -> None:
    if (choice := _winograd_choice(lowering, node)) is None:
        return _direct_conv2d(lowering, node, destination)
    zeros = node.inputs.get("filter_zero")
    return winograd.convolve(
        lowering.program,
        choice,
        lowering[node.inputs["x"]],
        lowering[node.inputs["filter"]],
        products.bias_of(lowering, node),
        tuple(before for before, _ in node.attrs["padding"]),
        node.attrs["dilations"],
        node.output.shape,
        destination,
        _zeros(lowering, node, node.inputs["x"].shape[3]),
        () if zeros is None else tuple(zeros.constant.tolist()),
    )


def _direct_conv2d(lowering: Lowering, node: Node, destination: Destination) -> None:
    program, filter, attrs = lowering.program, node.inputs["filter"], node.attrs
    x, (height, width, depth, outputs) = lowering[node.inputs["x"]], filter.shape
    groups, padding = attrs["groups"], attrs["padding"]
    is_padded, joinable = may_pad(padding), groups == attrs["dilations"][1] == 1 and width > 1
    joined = joinable and (depth < _FEW_CHANNELS or not is_padded)
    run = depth * width if joined else depth
    if joined and is_padded:
        whole = elementwise.padded(
            program, x, ((0, 0), *padding, (0, 0)), _zeros(lowering, node, 1).strided((), ())
        )
        x, padding = integers.with_room_behind(program, whole), ((0, 0),) * 2
    elif run % QUAD:
        x = integers.with_room_behind(program, x)
    x = (elementwise.dense if joined else elementwise.in_even_rows)(program, x)
    left = products.windows_of(node, x, padding, joined, _zeros(lowering, node, depth + QUAD))
    shape = (height * width * depth // run, run, groups, outputs // groups)
    integers.multiply(
        program,
        replace(left, joined_taps=1),
        _optional(lowering, node, "x_zero"),
        RightSide(lowering[filter], lowering.is_weight(filter), shape, (2, 0, 1, 3)),
        _optional(lowering, node, "filter_zero"),
        filter.peak,
        products.bias_of(lowering, node),
        destination,
    )


def depthwise(lowering: Lowering, node: Node, destination: Destination) -> None:
    replace(
        windows.slide_of(lowering, node, destination),
        x_zero=_optional(lowering, node, "x_zero"),
        filter_zeros=_optional(lowering, node, "filter_zero"),
        neutrals=_zeros(lowering, node, node.output.shape[3]),
    ).launch(lowering.program)


def block_matmul(lowering: Lowering, node: Node, destination: Destination) -> None:
    program, given, b = lowering.program, node.inputs["a"], node.inputs["b"]
    layout = blocks.Blocks(node.attrs["bits"], node.attrs["block_size"], "zeros" in node.inputs)
    rounds = node.attrs["rounds_a"] and blocks.gains_by_rounding(program, layout)

    def rows() -> View:
        a = lowering[given]
        if missing := b.shape[1] * layout.size - a.shape[1]:
            a = elementwise.stored(
                program,
                elementwise.padded(program, a, ((0, 0), (0, missing)), program.filled(0, a.dtype)),
            )
        a = a if a.strides[1] == 1 else elementwise.dense(program, a)
        return blocks.rounded(program, a, layout) if rounds else a

    # Queries, keys and values share theirs.
    a = lowering.shared((given, layout, rounds), rows)
    operands = [node.inputs[name] for name in ("b", "scales", "zeros") if name in node.inputs]
    views = [(lowering[value], lowering.is_weight(value), value.encoding) for value in operands]
    blocks.multiply(program, a, layout, views, products.bias_of(lowering, node), destination)


LAUNCHES = {
    "IntegerMatMul": matmul,
    "QuantizedMatMul": matmul,
    "QuantizedConv2D": conv2d,
    "QuantizedDepthwiseConv2D": depthwise,
    "MatMulNBits": block_matmul,
}
