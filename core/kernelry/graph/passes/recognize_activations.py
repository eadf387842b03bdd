"""Replace a spelt-out relu, relu6 or PReLU by its kernel."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from kernelry.engine.data.dtypes import FLOATING, REAL
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.graph.analysis.operands import either_order, peak, small_constant, uniform_value
from kernelry.graph.digits import are_powers_of_two
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.ops.activations import prelu

_BOUNDS = {"Relu": (0, math.inf), "Relu6": (0, 6)}
_KERNELS: dict[tuple[float, float], str] = {bounds: op for op, bounds in _BOUNDS.items()}
# For each comparison, whether it holds where its first operand is the larger.
_COMPARISONS = {"Greater": True, "GreaterEqual": True, "Less": False, "LessEqual": False}
_MAX_FACTORS = 4


class _Slope(NamedTuple):
    """A number times some values."""

    number: float
    factors: tuple[Value, ...] = ()


def recognize_activations(graph: Graph) -> Graph:
    matches: dict[Node, Replacement] = {}
    for node in graph.nodes:
        if node.op in ("Relu", "ClipByValue", "Maximum", "Minimum") and (
            found := _as_relu(graph, node)
        ):
            matches[node] = found
        elif node.op in _PRELU_FORMS and node.output.dtype in FLOATING:
            x, slope = _PRELU_FORMS[node.op](graph, node) or (None, None)
            if x and slope and x.shape == node.output.shape and _may_be_finite(slope):
                matches[node] = partial(_prelu, x, slope)
    return replace_matches(graph, matches)


def as_clamp(node: Node | None) -> tuple[Value, float, float] | None:
    """`(x, low, high)` if `node` limits `x` to constant bounds."""
    if node is None:
        return None
    if node.op in _BOUNDS:
        return node.inputs["x"], *_BOUNDS[node.op]
    if node.op == "ClipByValue":
        return node.inputs["x"], node.attrs["min"], node.attrs["max"]
    if node.op in ("Maximum", "Minimum") and node.output.dtype in REAL:
        for x, other in either_order(node):
            if x.shape == node.output.shape and (bound := uniform_value(other)) is not None:
                return (x, bound, math.inf) if node.op == "Maximum" else (x, -math.inf, bound)
    return None


def _clamped(graph: Graph, value: Value, low: float, high: float) -> Value | None:
    """What `value` limits to just these bounds."""
    found = as_clamp(graph.producer(value))
    return found[0] if found and found[1:] == (low, high) else None


def _as_relu(graph: Graph, node: Node) -> Replacement | None:
    if (outer := as_clamp(node)) is None:
        return None
    x, low, high = outer
    if inner := as_clamp(graph.producer(x)):
        both = max(low, inner[1]), min(high, inner[2])
        if both in _KERNELS:
            return partial(_unary, _KERNELS[both], inner[0])
    kernel = _KERNELS.get((low, high), node.op)
    return None if kernel == node.op else partial(_unary, kernel, x)


def _as_sum_of_parts(graph: Graph, node: Node) -> tuple[Value, _Slope] | None:
    """`relu(x) + slope * minimum(x, 0)`, however the second term is spelt."""
    for first, second in either_order(node):
        x = _clamped(graph, first, 0, math.inf)
        if x and (slope := _negative_part(graph, second, x, _MAX_FACTORS)):
            return x, slope if node.op == "Add" else _Slope(-slope.number, slope.factors)
        if node.op == "Sub":
            break
    return None


def _negative_part(graph: Graph, value: Value, x: Value, depth: int) -> _Slope | None:
    """The slope for which `value` is `slope * minimum(x, 0)`."""
    node = graph.producer(value)
    if node is None or depth < 0:
        return None
    if _clamped(graph, value, -math.inf, 0) is x:
        return _Slope(1)
    if (inner := _clamped(graph, value, 0, math.inf)) and _negated(graph, inner) is x:
        return _Slope(-1)
    if (inner := _negated(graph, value)) and (slope := _negative_part(graph, inner, x, depth - 1)):
        return _Slope(-slope.number, slope.factors)
    if node.op == "Sub":
        for sign, (first, second) in zip((1, -1), either_order(node), strict=True):
            if first is x and _argument(graph, second, "Abs") is x:
                return _Slope(2 * sign)
            if first is x and _clamped(graph, second, 0, math.inf) is x:
                return _Slope(sign)
    if node.op == "Multiply":
        for part, factor in either_order(node):
            if slope := _negative_part(graph, part, x, depth - 1):
                if positive := _argument(graph, factor, "Neg"):
                    return _Slope(-slope.number, (*slope.factors, positive))
                return _Slope(slope.number, (*slope.factors, factor))
    divisor = uniform_value(node.inputs["b"]) if node.op == "RealDiv" else None
    if divisor and are_powers_of_two(divisor):  # any other's reciprocal would round
        slope = _negative_part(graph, node.inputs["a"], x, depth - 1)
        return slope and _Slope(slope.number / divisor, slope.factors)
    return None


def _as_selection(graph: Graph, node: Node) -> tuple[Value, _Slope] | None:
    """`where(x > 0, x, slope * x)`, with any of the comparisons."""
    test = graph.producer(node.inputs["condition"])
    if test is None or test.op not in _COMPARISONS:
        return None
    for is_first, (x, zero) in zip((True, False), either_order(test), strict=True):
        above, below = ("a", "b") if _COMPARISONS[test.op] == is_first else ("b", "a")
        if node.inputs[above] is x and uniform_value(zero) == 0:
            factor = _multiplier(graph, node.inputs[below], x)
            return (x, _Slope(1, (factor,))) if factor else None
    return None


def _as_maximum(graph: Graph, node: Node) -> tuple[Value, _Slope] | None:
    """`maximum(x, slope * x)`, which is a PReLU for slopes up to 1."""
    for x, other in either_order(node):
        if factor := _multiplier(graph, other, x):
            slopes = small_constant(factor)
            if slopes is not None and np.all(slopes <= 1):
                return x, _Slope(1, (factor,))
    return None


_PRELU_FORMS = {
    "Add": _as_sum_of_parts,
    "Sub": _as_sum_of_parts,
    "Select": _as_selection,
    "Maximum": _as_maximum,
}


def _argument(graph: Graph, value: Value, op: str) -> Value | None:
    node = graph.producer(value)
    return node.inputs["x"] if node and node.op == op else None


def _multiplier(graph: Graph, value: Value, x: Value) -> Value | None:
    node = graph.producer(value)
    if node and node.op == "Multiply":
        return next((factor for first, factor in either_order(node) if first is x), None)
    return None


def _negated(graph: Graph, value: Value) -> Value | None:
    node = graph.producer(value)
    if node and node.op == "Multiply":
        return next((x for x, c in either_order(node) if uniform_value(c) == -1), None)
    if node and node.op == "Sub" and uniform_value(node.inputs["a"]) == 0:
        subtracted: Value = node.inputs["b"]
        return subtracted
    return _argument(graph, value, "Neg")


def _may_be_finite(slope: _Slope) -> bool:
    """Spelt out, an infinite slope gives NaN for positive inputs too."""
    known = [peak(factor) for factor in slope.factors if factor.is_constant]
    return math.isfinite(math.prod(known, start=slope.number))


def _unary(kernel: str, x: Value, new: Rewriter) -> Tensor:
    return dispatch(kernel, {"x": new[x]}, {})


def _prelu(x: Value, slope: _Slope, new: Rewriter) -> Tensor:
    factors = [new[factor] for factor in slope.factors]
    if slope.number != 1 or not factors:
        factors.append(new.constant(np.asarray(slope.number), x.dtype))
    return prelu(new[x], math.prod(factors[1:], start=factors[0]))
