"""From a graph to a program."""

import math
from collections.abc import Callable, Iterable

import kernelry as kr
from kernelry.graph import Graph, Node, Value
from kernelry_cpu.kernels import (
    attention,
    elementwise,
    products,
    reduction,
    rows,
    windows,
    winograd,
)
from kernelry_cpu.kernels.chaining import chain_windows
from kernelry_cpu.kernels.folds import REDUCTIONS
from kernelry_cpu.kernels.formulas import LOGIC, OPERATIONS, Finish, Tail
from kernelry_cpu.kernels.grouping import Group, groups_of, operand_kind
from kernelry_cpu.kernels.movement import MOVEMENTS
from kernelry_cpu.kernels.placement import places_of, result_place
from kernelry_cpu.kernels.positions import POSITIONS, positions
from kernelry_cpu.kernels.program import Program
from kernelry_cpu.kernels.reduced_groups import with_terms_joined
from kernelry_cpu.kernels.row_groups import with_rows_joined
from kernelry_cpu.kernels.softmax import softmax
from kernelry_cpu.kernels.spelling import Spelling
from kernelry_cpu.kernels.views import Shape, View
from kernelry_cpu.kernels.widening import as_floats
from kernelry_cpu.simd.targets import Target

kr.flags.define(
    "winograd", True, "Faster 3 by 3 convolution in plans; a NaN spreads to a few more pixels."
)


def _conv2d(program: Program, node: Node, finish: Finish) -> None:
    if windows.has_small_groups(program, node):
        windows.grouped_conv2d(program, node, finish)
    elif not winograd.try_conv2d(program, node, finish):
        products.conv2d(program, node, finish)


# Kernels that can apply a tail to their result.
HEADS: dict[str, Callable[[Program, Node, Finish], None]] = {
    "BatchMatMul": products.matmul,
    "_FusedMatMul": products.matmul,
    "Conv2D": _conv2d,
    "FusedConv2D": _conv2d,
    "DepthwiseConv2dNative": windows.depthwise_conv2d,
    "FusedDepthwiseConv2D": windows.depthwise_conv2d,
    "MaxPool": windows.pool,
    "AvgPool": windows.pool,
}
_ALONE: dict[str, Callable[[Program, Node], View]] = {
    **MOVEMENTS,
    **dict.fromkeys(REDUCTIONS, reduction.reduce),
    "Softmax": softmax,
    **dict.fromkeys(POSITIONS, positions),
}
# The kernels that can be lowered if all their values are float32.
KERNELS = frozenset({*HEADS, *_ALONE, *OPERATIONS, "FusedBatchNorm"} - {*POSITIONS})
_ELEMENTWISE = {*OPERATIONS, *LOGIC, "FusedBatchNorm", "Cast"}
_HELD = (kr.float32, kr.bool)
# Indices that come at run time are checked on every call, which pays only for long rows.
_SHORTEST_LOOKUP = 16
# Moving more truth values as floats costs more than splitting the plan.
_LARGEST_MOVED_MASK = 1 << 14


def can_lower(node: Node) -> bool:
    if node.output.dtype == kr.bool and node.op in MOVEMENTS:
        sizes = (value.spec.size for value in (*node.operands(), node.output))
        if max(sizes) > _LARGEST_MOVED_MASK:
            return False
    if node.op == "GatherV2":
        row = math.prod(node.inputs["x"].shape[node.attrs["axis"] + 1 :])
        pays = row >= _SHORTEST_LOOKUP or node.inputs["indices"].is_constant
        # An empty result has no step, in which its indices would be checked.
        unchecked = 0 in node.output.shape and node.inputs["indices"].spec.size > 0
        return node.output.dtype in _HELD and pays and not unchecked
    if node.op == "Resample":
        return node.output.dtype == kr.float32
    if node.op == "Cast":
        source = node.inputs["x"].dtype
        return node.output.dtype in _HELD and (source in _HELD or source.kind in "iu")
    values = (*node.operands(), *node.outputs)
    if node.op in LOGIC or node.op in MOVEMENTS:
        return all(value.dtype in _HELD for value in values)
    return node.op in KERNELS and all(value.dtype == kr.float32 for value in values)


def lower(
    graph: Graph, target: Target, threads: int, weights: Iterable[Value] = (), exact: bool = False
) -> Program:
    """If `exact`, the program must not depend on NumPy's arithmetic, which varies by machine."""
    candidates = winograd.candidates(graph) if kr.flags.winograd and not exact else ()
    program = Program(target, threads, weights, winograd=candidates)
    program.places = places_of(graph)
    _convert_sources(program, graph)
    groups = with_rows_joined(graph, groups_of(graph, _ELEMENTWISE, HEADS), _ELEMENTWISE)
    for group in with_terms_joined(graph, groups, _ELEMENTWISE):
        last = group.nodes[-1]
        program.label = (group.head or last).op
        if math.prod(last.output.shape) == 0:
            program[last.output] = program.new(last.output.shape)
        elif group.attention:
            program[last.output] = attention.lower(program, group.attention)
        elif group.rows:
            program[last.output] = _lower_rows(program, group, group.rows)
        elif len(group.nodes) == 1 and last.op in _ALONE:
            program[last.output] = _ALONE[last.op](program, last)
        elif len(group.nodes) == 1 and last.op == "Cast" and last.output.dtype == kr.float32:
            program[last.output] = program[last.inputs["x"]]
        elif last.op in REDUCTIONS:
            program[last.output] = _lower_reduced(program, group)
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


def _convert_sources(program: Program, graph: Graph) -> None:
    """Truth values and integers from outside arrive as floats."""
    sources = dict.fromkeys(
        value
        for node in graph.nodes
        if node.op in LOGIC or node.op == "Cast" or node.output.dtype == kr.bool
        for value in node.operands()
        if value.dtype != kr.float32 and graph.producer(value) is None
        if node.op != "GatherV2" or value is node.inputs["x"]
    )
    program.label = "Cast"
    for value in sources:
        program[value] = as_floats(program, value)


def _lower_rows(program: Program, group: Group, shape: Shape) -> View:
    spelling, result = Spelling(program), group.nodes[-1].output
    for node in group.nodes:
        spelling.node(node)
    expression, out = spelling.finished(result), program.new(result.shape)
    program.label = next(node.op for node in group.nodes if node.op in REDUCTIONS)
    rows.compute(program, out, shape, expression.formula, expression.operands)
    return out


def _lower_reduced(program: Program, group: Group) -> View:
    spelling, (*terms, last) = Spelling(program), group.nodes
    for node in terms:
        spelling.node(node)
    expression = spelling.finished(last.inputs["x"])
    return reduction.reduce_formula(program, last, expression.formula, expression.operands)


def _lower_group(program: Program, group: Group) -> View:
    head, shape = group.head, group.nodes[-1].output.shape

    def flattened(view: View, reader: Node) -> View:
        kind = operand_kind(view.shape, reader.output.shape) if reader.op != "Reshape" else "full"
        flat = {"scalar": (), "channel": shape[-1:]}.get(kind or "", shape)
        return elementwise.reshaped(program, view, flat)

    spelling = Spelling(program, flattened if group.must_stay_flat else None)
    for node in group.nodes:
        if node is head:
            spelling.head(node, is_empty=_has_empty_input(node))
        else:
            spelling.node(node)
    expression = spelling.finished(group.nodes[-1].output)
    out = result_place(program, group.nodes[-1].output, head)
    if head is None or _has_empty_input(head):
        elementwise.compute(program, out, expression.formula, expression.operands)
    else:
        kinds = tuple(_stored_kind(view.shape, shape) for view in expression.operands)
        operands = [elementwise.dense(program, view) for view in expression.operands]
        HEADS[head.op](program, head, Finish(out, Tail(expression.formula, kinds), operands))
    return out


def _stored_kind(operand: Shape, result: Shape) -> str:
    return "scalar" if operand == () else "full" if operand == result else "channel"


def _has_empty_input(head: Node) -> bool:
    """Then a result that has elements is all padding, or a sum of no terms."""
    return math.prod(next(head.operands()).shape) == 0
