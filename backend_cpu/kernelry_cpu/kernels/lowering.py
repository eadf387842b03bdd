"""From a graph to a program."""

import math
from collections.abc import Callable, Iterable

import kernelry as kr
from kernelry.graph import Graph, Node, Value
from kernelry_cpu.kernels import elementwise, products, reduction, windows, winograd
from kernelry_cpu.kernels.chaining import chain_windows
from kernelry_cpu.kernels.formulas import HEAD, OPERATIONS, Expression, Finish, Reference, Tail
from kernelry_cpu.kernels.grouping import Group, groups_of, operand_kind
from kernelry_cpu.kernels.movement import MOVEMENTS
from kernelry_cpu.kernels.placement import places_of, result_place
from kernelry_cpu.kernels.program import Program
from kernelry_cpu.kernels.views import Shape, View
from kernelry_cpu.simd.targets import Target

kr.flags.define(
    "winograd", True, "Faster 3 by 3 convolution in plans; a NaN spreads to a few more pixels."
)

# Kernels that can apply a tail to their result.
HEADS: dict[str, Callable[[Program, Node, Finish], None]] = {
    "BatchMatMul": products.matmul,
    "_FusedMatMul": products.matmul,
    "Conv2D": winograd.conv2d,
    "FusedConv2D": winograd.conv2d,
    "DepthwiseConv2dNative": windows.depthwise_conv2d,
    "FusedDepthwiseConv2D": windows.depthwise_conv2d,
    "MaxPool": windows.pool,
    "AvgPool": windows.pool,
}
_ALONE: dict[str, Callable[[Program, Node], View]] = {
    **MOVEMENTS,
    **dict.fromkeys(reduction.REDUCTIONS, reduction.reduce),
    "Softmax": reduction.softmax,
}
_ELEMENTWISE = {*OPERATIONS, "FusedBatchNorm"}
KERNELS = frozenset({*HEADS, *_ALONE, *_ELEMENTWISE})
_ACTIVATIONS = {"relu": "Relu", "relu6": "Relu6", "elu": "Elu", "sigmoid": "Sigmoid"}


def can_lower(node: Node) -> bool:
    values = (*node.operands(), *node.outputs)
    if node.op == "GatherV2":
        return node.inputs["indices"].is_constant and node.output.dtype == kr.float32
    return node.op in KERNELS and all(value.dtype == kr.float32 for value in values)


def lower(
    graph: Graph, target: Target, threads: int, weights: Iterable[Value] = (), exact: bool = False
) -> Program:
    """If `exact`, the program must not depend on NumPy's arithmetic, which varies by machine."""
    program = Program(target, threads, weights, winograd=kr.flags.winograd and not exact)
    program.places = places_of(graph)
    for group in groups_of(graph, _ELEMENTWISE, HEADS):
        last = group.nodes[-1]
        program.label = (group.head or last).op
        if math.prod(last.output.shape) == 0:
            program[last.output] = program.new(last.output.shape)
        elif len(group.nodes) == 1 and last.op in _ALONE:
            program[last.output] = _ALONE[last.op](program, last)
        else:
            program[last.output] = _lower_group(program, group)
    for value in graph.outputs:
        view, producer = program[value], graph.producer(value)
        own = not view.buffer.is_given and view.buffer not in program.outputs
        if not (own and view.is_dense and view.size == view.buffer.size):
            program.label = producer.op if producer else "Reshape"
            view = elementwise.copy(program, program.new(view.shape), view)
        program.outputs.append(view.buffer)
    chain_windows(program)
    return program


def _lower_group(program: Program, group: Group) -> View:
    head, shape = group.head, group.nodes[-1].output.shape
    expression = Expression()
    known: dict[Value, Reference] = {}

    def operand(view: View, reader: Node) -> Reference:
        if not group.must_stay_flat:
            return expression.operand(view)
        kind = operand_kind(view.shape, reader.output.shape) if reader.op != "Reshape" else "full"
        flat = {"scalar": (), "channel": shape[-1:]}.get(kind or "", shape)
        return expression.operand(elementwise.reshaped(program, view, flat))

    for node in group.nodes:

        def read(given: Value | float, node: Node = node) -> Reference:
            if isinstance(given, Value):
                return known.get(given) or operand(program[given], node)
            return expression.operand(program.filled(given))

        if node is head:
            known[node.output] = _head_result(program, node, expression, read)
        else:
            known[node.output] = _apply(node, expression, read)
    expression.result = known[group.nodes[-1].output]
    out = result_place(program, group.nodes[-1].output, head)
    if head is None or _has_empty_input(head):
        elementwise.compute(program, out, expression.formula, expression.operands)
    else:
        kinds = tuple(_stored_kind(view.shape, shape) for view in expression.operands)
        operands = [elementwise.dense(program, view) for view in expression.operands]
        HEADS[head.op](program, head, Finish(out, Tail(expression.formula, kinds), operands))
    return out


Reader = Callable[[Value | float], Reference]


def _stored_kind(operand: Shape, result: Shape) -> str:
    return "scalar" if operand == () else "full" if operand == result else "channel"


def _has_empty_input(head: Node) -> bool:
    """Then a result that has elements is all padding, or a sum of no terms."""
    return math.prod(next(head.operands()).shape) == 0


def _head_result(program: Program, node: Node, expression: Expression, read: Reader) -> Reference:
    y = HEAD
    if _has_empty_input(node):
        y = read(node.inputs.get("bias", 0.0))
    activation = node.attrs.get("activation", "linear")
    if activation in ("prelu", "leakyrelu"):
        slopes = node.inputs.get("prelu_weights", node.attrs["leakyrelu_alpha"])
        return expression.apply("Prelu", y, read(slopes))
    return y if activation == "linear" else expression.apply(_ACTIVATIONS[activation], y)


def _apply(node: Node, expression: Expression, read: Reader) -> Reference:
    inputs, apply = node.inputs, expression.apply
    if node.op == "Reshape":
        return read(inputs["x"])
    if node.op != "FusedBatchNorm":
        return apply(node.op, *map(read, (*inputs.values(), *node.attrs.values())))
    deviation = apply("Sqrt", apply("Add", read(inputs["variance"]), read(node.attrs["epsilon"])))
    factor = apply("RealDiv", read(inputs.get("scale", 1.0)), deviation)
    y = apply("Multiply", apply("Sub", read(inputs["x"]), read(inputs["mean"])), factor)
    return apply("Add", y, read(inputs["offset"])) if "offset" in inputs else y
