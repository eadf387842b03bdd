"""What a norm divides by: the root of a mean of squares along the last axes, plus epsilon."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from kernelry.engine.data.dims import Dim, has_dims
from kernelry.engine.data.spec import Shape
from kernelry.graph.analysis.operands import either_order, uniform_value
from kernelry.graph.ir import Graph, Value
from kernelry.graph.spellings.numbers import ONE, as_multiple
from kernelry.ops.arguments import with_rank


class Rows(NamedTuple):
    """The axes of `x` from `first` on."""

    x: Value
    first: int

    def has_one_each(self, shape: Shape) -> bool:
        """Whether an array of this shape broadcasts one number along each row."""
        rank = self.x.ndim
        kept = self.x.shape[: self.first] + (1,) * (rank - self.first)
        return len(shape) <= rank and with_rank(shape, rank) == kept


class Moments(NamedTuple):
    rows: Rows
    # Whether it is the variance of the rows, and not their mean square.
    is_centred: bool


def without_epsilon(graph: Graph, value: Value) -> tuple[Value, float]:
    node = graph.producer(_unshaped(graph, value))
    for rest, other in either_order(node) if node and node.op == "Add" else ():
        epsilon = uniform_value(other)
        if epsilon is not None and 0 <= epsilon < math.inf and other.size == 1:
            return rest, epsilon
    return value, 0.0


def moments_in(graph: Graph, value: Value) -> Moments | None:
    """`value` has a number for each row, in the rows' order but in any shape."""
    if (squares := averaged(graph, value)) is None:
        return _by_raw_moments(graph, value)
    node = graph.producer(squares.x)
    if node and node.op == "SquaredDifference":
        pairs, base = list(either_order(node)), None
    elif base := _base_of_square(graph, squares.x):
        node = graph.producer(base)
        pairs = list(either_order(node)) if node and node.op == "Sub" else []
    else:
        return None
    for x, mean in pairs:
        rows = Rows(x, squares.first)
        if averaged(graph, mean) == rows and rows.has_one_each(mean.shape):
            return Moments(rows, True) if x.shape == squares.x.shape else None
    return Moments(Rows(base, squares.first), False) if base else None


def means_of(graph: Graph, rows: Rows) -> Iterator[Value]:
    """The values that can be subtracted to centre `rows`."""
    for node in graph.consumers(rows.x):
        values = [node.output] if node and node.op in ("Mean", "Sum") else []
        for value in values:
            if rows.has_one_each(value.shape) and averaged(graph, value) == rows:
                yield value
            else:
                readers = filter(None, graph.consumers(value))
                values += [n.output for n in readers if n.op == "Reshape" or as_multiple(n)]


def averaged(graph: Graph, value: Value) -> Rows | None:
    """The rows whose means `value` holds."""
    factor, node = ONE, graph.producer(_unshaped(graph, value))
    if multiple := as_multiple(node):
        factor, node = multiple[1], graph.producer(_unshaped(graph, multiple[0]))
    if node is None or node.op not in ("Mean", "Sum"):
        return None
    x = node.inputs["x"]
    # An axis of length 1 may as well be reduced, or not.
    long = [axis for axis, length in enumerate(x.shape) if not Dim.is_one(length)]
    first = next((axis for axis in node.attrs["axes"] if axis in long), x.ndim)
    if any(axis not in node.attrs["axes"] for axis in long if axis >= first):
        return None
    count = math.prod(x.shape[first:]) if node.op == "Sum" else 1
    if first == x.ndim or has_dims(count) or 0 in x.shape:
        return None
    return Rows(x, first) if factor.stands_for(1 / count) else None


def _by_raw_moments(graph: Graph, value: Value) -> Moments | None:
    """`mean(x * x) - mean(x) ** 2`, perhaps kept from going negative."""
    node = graph.producer(_unshaped(graph, value))
    if node and node.op == "Relu":
        node = graph.producer(node.inputs["x"])
    if node is None or node.op != "Sub" or node.inputs["a"].shape != node.inputs["b"].shape:
        return None
    squares, mean = averaged(graph, node.inputs["a"]), _base_of_square(graph, node.inputs["b"])
    rows = averaged(graph, mean) if mean else None
    if rows and squares and (_base_of_square(graph, squares.x), squares.first) == rows:
        return Moments(rows, True)
    return None


def _base_of_square(graph: Graph, value: Value) -> Value | None:
    node = graph.producer(value)
    if node is None or node.op not in ("Square", "Multiply"):
        return None
    base, *others = node.operands()
    return base if all(other is base for other in others) else None


def _unshaped(graph: Graph, value: Value) -> Value:
    while (node := graph.producer(value)) and node.op == "Reshape":
        value = node.inputs["x"]
    return value
