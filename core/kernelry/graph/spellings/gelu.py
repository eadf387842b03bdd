"""GELU, from its erf, its tanh, or the sigmoid of twice that tanh's argument."""

import math
from collections.abc import Iterator
from functools import partial

from kernelry.engine.data.tensor import Tensor
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Rewriter
from kernelry.graph.spellings.polynomials import (
    ARITHMETIC,
    Expansion,
    arithmetic_after,
    equals,
    term,
)
from kernelry.graph.spellings.spelling import Spelling, enclosed
from kernelry.ops.layers.gelu import CUBIC, GELU, SLOPE, gelu

# For each gate, the factors of the powers of x in its argument.
GATES = {
    "Erf": {1: math.sqrt(0.5)},
    "Tanh": {1: SLOPE, 3: SLOPE * CUBIC},
    "Sigmoid": {1: 2 * SLOPE, 3: 2 * SLOPE * CUBIC},
}
_MAX_STEPS = 6


def gelu_around(graph: Graph, gate: Node) -> Spelling | None:
    for x in _shared_sources(graph, gate.inputs["x"]):
        expansion = Expansion(graph, x, gate.output)
        argument = expansion.of(gate.inputs["x"])
        # erf and tanh are odd, so `1 - erf(-u)`, which spells erfc, is `1 + erf(u)`.
        for sign in (1,) if gate.op == "Sigmoid" else (1, -1):
            if equals(argument, {term((x, n)): sign * c for n, c in GATES[gate.op].items()}):
                return _gated(graph, expansion, x, gate, sign)
    return None


def _shared_sources(graph: Graph, value: Value) -> Iterator[Value]:
    """What `x` may be: every path back from the argument leads to it, and it is read twice."""
    for _ in range(_MAX_STEPS):
        node = graph.producer(value)
        if node is None or node.op not in ARITHMETIC:
            return
        value = next((each for each in node.operands() if not each.is_constant), value)
        if len(graph.consumers(value)) > 1:
            yield value


def _gated(graph: Graph, expansion: Expansion, x: Value, gate: Node, sign: int) -> Spelling | None:
    both = term((x, 1), (gate.output, 1))
    exact = {both: 1.0} if gate.op == "Sigmoid" else {term((x, 1)): 0.5, both: sign * 0.5}
    for last in arithmetic_after(graph, gate.output):
        if equals(expansion.of(last.output), exact) and last.output.shape == x.shape:
            nodes = enclosed(graph, last, {x})
            named = partial(_named, x, gate.op != "Erf")
            return Spelling(GELU, last, nodes, named) if nodes else None
    return None


def _named(x: Value, approximate: bool, new: Rewriter) -> Tensor:
    return gelu(new[x], approximate)
