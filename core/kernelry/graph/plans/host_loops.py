"""Loops and branches that Python drives, over the plans of their bodies."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.profile import Record, report
from kernelry.engine.registry.backends import get_backend
from kernelry.graph.ir import Graph, Node
from kernelry.graph.nested.nodes import COND, CUSTOM_GRAD, SCAN, WHILE, bodies_of, split
from kernelry.graph.plans.piece_records import Runner

_Plans = Mapping[str, Runner]


def host_loop(node: Node, plan_of: Callable[[Graph], Runner]) -> Runner:
    """A function of the node's operands."""
    plans = {name: plan_of(body) for name, body in bodies_of(node).items() if name != "backward"}
    return partial(_run, node, plans)


def _run(node: Node, plans: _Plans, tensors: Sequence[Tensor]) -> list[Tensor]:
    report(Record(node.op, get_backend(), "decomposed", "the host runs its body's plan"))
    return _DRIVERS[node.op](node, plans, tensors)


def _scan(node: Node, plans: _Plans, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Rows are cut and joined on the host, which needs no kernel of the device's."""
    count, length = len(node.inputs["carries"]), int(node.attrs["length"])
    carries, xs, captures = split(tensors, count, len(node.inputs["xs"]))
    arrays = [x._storage.read() for x in xs]
    ys = [np.empty([*map(int, y.shape)], y.dtype) for y in node.outputs[count:]]
    for i in reversed(range(length)) if node.attrs["reverse"] else range(length):
        results = plans["body"]([*carries, *(borrow(SCAN, x[i, ...]) for x in arrays), *captures])
        carries, rows = split(results, count)
        for y, row in zip(ys, rows, strict=True):
            y[i] = row._storage.peek()
    return [*carries, *(borrow(SCAN, y) for y in ys)]


def _while(node: Node, plans: _Plans, tensors: Sequence[Tensor]) -> list[Tensor]:
    carries, captures = split(tensors, len(node.outputs))
    while plans["condition"]([*carries, *captures])[0]._storage.peek():
        carries = plans["body"]([*carries, *captures])
    return carries


def _cond(node: Node, plans: _Plans, tensors: Sequence[Tensor]) -> list[Tensor]:
    return plans["if_true" if tensors[0]._storage.peek() else "if_false"](tensors[1:])


_DRIVERS: dict[str, Callable[[Node, _Plans, Sequence[Tensor]], list[Tensor]]] = {
    SCAN: _scan,
    WHILE: _while,
    COND: _cond,
    CUSTOM_GRAD: lambda node, plans, tensors: plans["forward"](tensors),
}
