"""Scan, While and Cond. A body's steps lie among the program's own, between jumps.

A carry has two buffers, which change places after each turn, so the body writes its result where
the next turn reads it. One that the body updates in place stays in the first.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from kernelry.graph import Graph, Node, Value
from kernelry_cpu.kernels import elementwise, jumps
from kernelry_cpu.kernels.jumps import Move
from kernelry_cpu.lowering.context import Lowering
from kernelry_cpu.lowering.placement import places_of
from kernelry_cpu.program.piecewise import Piecewise
from kernelry_cpu.program.program import Label, Step
from kernelry_cpu.program.views import Buffer, View

LowerNodes: TypeAlias = Callable[[Lowering], None]


class _Carry(NamedTuple):
    """Both are moving buffers."""

    now: View
    next: View


def _moving(value: Value) -> View:
    return View.whole(Buffer(value.size, value.dtype, targets=[]), value.shape)


def _results(
    outer: Lowering,
    lower_nodes: LowerNodes,
    body: Graph,
    inputs: Sequence[View],
    places: Sequence[View] = (),
    writable: Iterable[View] = (),
) -> list[View | Piecewise]:
    """Where the body leaves its outputs, which it is asked to write to `places`."""
    asked = dict([*zip(body.outputs, places, strict=False)][::-1])
    own = {y: place for y, place in asked.items() if body.producer(y)}
    inner = Lowering(body, outer.program, (), places_of(body, own), ())
    inner.borrowed = {x.buffer for x in inputs} - {x.buffer for x in writable}
    for value, view in zip(body.inputs, inputs, strict=True):
        inner[value] = view
    lower_nodes(inner)
    return [*map(inner.in_pieces, body.outputs)]


def lower_branch(lower_nodes: LowerNodes, lowering: Lowering, node: Node) -> list[View]:
    program, predicate = lowering.program, lowering[node.inputs["predicate"]]
    captures = [lowering[x] for x in node.inputs["captures"]]
    outs, otherwise, end = [*map(lowering.new, node.outputs)], Label(), Label()
    jumps.jump(program, "Cond", otherwise, unless=predicate)
    for name, label in (("if_true", otherwise), ("if_false", end)):
        results = _results(lowering, lower_nodes, node.attrs[name], captures, outs)
        for out, y in zip(outs, results, strict=True):
            elementwise.copy(program, out, y)
        label.after = jumps.jump(program, "Cond", end)
    return outs


def lower_loop(lower_nodes: LowerNodes, lowering: Lowering, node: Node) -> list[View]:
    program, body, name = lowering.program, node.attrs["body"], str(node.op)
    firsts, end = node.inputs["carries"], Label()
    xs, captures = ([lowering[x] for x in node.inputs.get(key, ())] for key in ("xs", "captures"))
    owned = [_own(lowering, node, x) for x in firsts]
    carries = [_Carry(_moving(x), _moving(x)) for x in firsts]
    ys = [*map(lowering.new, node.outputs[len(firsts) :])]
    rows = [x._replace(buffer=Buffer(x.size, x.dtype), offset=0) for x in (*xs, *ys)]
    rows = [row.strided(row.shape[1:], row.strides[1:]) for row in rows]
    moves = [Move(row.buffer, x, x, x.strides[0]) for row, x in zip(rows, (*xs, *ys), strict=True)]
    now = [carry.now for carry in carries]
    inputs, places = (
        [*now, *rows[: len(xs)], *captures],
        [c.next for c in carries] + rows[len(xs) :],
    )
    with program.in_loop({x.buffer for x in captures}) as steps:
        if condition := node.attrs.get("condition"):
            (holds,) = _results(lowering, lower_nodes, condition, inputs)
            jumps.jump(program, name, end, unless=elementwise.dense(program, holds))
        results = _results(lowering, lower_nodes, body, inputs, places, now)
        stays = [_stays(*pair) for pair in zip(carries, results, strict=False)]
        for place, y, is_kept in zip(places, results, stays + [False] * len(ys), strict=True):
            if not is_kept:
                elementwise.copy(program, place, y)
    for carry, first, is_kept in zip(carries, owned, stays, strict=True):
        # A carry that stays may still have had its update computed in the second buffer.
        needs_two = not is_kept or _uses(steps, carry.next.buffer)
        other = program.new(first.shape, first.dtype) if needs_two else first
        then = (first, other) if is_kept else (other, first)
        moves += [Move(carry.now.buffer, first, then[0]), Move(carry.next.buffer, other, then[1])]
    length, reverse = node.attrs.get("length", jumps.ENDLESS), node.attrs.get("reverse", False)
    start, turn = jumps.loop_head(program, name, length, reverse, end, moves)
    program.steps += [start, turn, *steps]
    end.after = jumps.jump(program, name, Label(start))
    return [
        first if is_kept else elementwise.copy(program, lowering.place_for(y), carry.now)
        for y, carry, first, is_kept in zip(node.outputs, carries, owned, stays, strict=False)
    ] + ys


def _own(lowering: Lowering, node: Node, first: Value) -> View:
    """A first carry, in memory that the loop may write to."""
    others = [*node.operands()]
    others.remove(first)
    if lowering.may_overwrite(first, others):
        return lowering[first]
    return elementwise.stored(lowering.program, lowering.in_pieces(first))


def _stays(carry: _Carry, result: View | Piecewise) -> bool:
    return isinstance(result, View) and result.coincides_with(carry.now)


def _uses(steps: Iterable[Step], buffer: Buffer) -> bool:
    return any(isinstance(x, View) and x.buffer is buffer for step in steps for x in step.arguments)
