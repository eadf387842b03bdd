"""Layer norm and RMS norm, from their square root.

Multiplied out, `(x - m) / s * w + b` and Keras's `x * (w / s) + (b - m * (w / s))` are the same.
The longest such spelling is taken whose inner values nothing else reads.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.graph.analysis.operands import uniform_value
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Rewriter
from kernelry.graph.spellings.moments import Rows, means_of, moments_in, without_epsilon
from kernelry.graph.spellings.polynomials import (
    Expansion,
    Polynomial,
    Term,
    arithmetic_after,
    term,
)
from kernelry.graph.spellings.spelling import Spelling, enclosed
from kernelry.ops.arguments import with_rank
from kernelry.ops.layers.norms import LAYER_NORM, RMS_NORM
from kernelry.ops.manipulation import broadcast_to, operand_as, result_as


@dataclass(frozen=True)
class _Norm:
    kernel: str
    rows: Rows
    epsilon: float
    # Each is a number, perhaps times a value that is the same for all rows.
    parameters: tuple[tuple[str, float, Value | None], ...] = ()

    def named(self, new: Rewriter) -> Tensor:
        x, first = self.rows
        length = math.prod(x.shape[first:])
        inputs = {"x": operand_as(new[x], (*x.shape[:first], length))}
        for name, number, value in self.parameters:
            y = new.constant(np.asarray(number), x.dtype)
            if value is not None:
                flat = operand_as(new[value], (value.size,))
                y = flat if number == 1 else flat * y
            inputs[name] = y if y.shape == (length,) else broadcast_to(y, (length,))
        return result_as(dispatch(self.kernel, inputs, {"epsilon": self.epsilon}), x.shape)


def norm_around(graph: Graph, root: Node) -> Spelling | None:
    exponent = 0.5 if root.op == "Sqrt" else uniform_value(root.inputs["b"])
    if exponent not in (0.5, -0.5):
        return None
    variance, epsilon = without_epsilon(graph, next(root.operands()))
    if (moments := moments_in(graph, variance)) is None:
        return None
    rows, deviation = moments.rows, root.output
    if (reader := graph.sole_consumer(deviation)) and reader.op == "Reshape":
        deviation = reader.output
    mean = next(means_of(graph, rows), None) if moments.is_centred else None
    if not rows.has_one_each(deviation.shape) or (moments.is_centred and mean is None):
        return None
    # With no epsilon a result can be exact, and a kernel that rounds otherwise would make it jump.
    if not epsilon and deviation in graph._before_jumps:
        return None
    norm = _Norm(LAYER_NORM if mean else RMS_NORM, rows, epsilon)
    return _longest(graph, norm, mean, (deviation, -1 if exponent > 0 else 1))


def _longest(
    graph: Graph, norm: _Norm, mean: Value | None, divisor: tuple[Value, int]
) -> Spelling | None:
    x, first = norm.rows
    expansion = Expansion(graph, x, divisor[0], *([mean] if mean else []))
    longest = None
    for last in arithmetic_after(graph, divisor[0]):
        found = _with_parameters(norm, expansion.of(last.output), mean, divisor)
        if found is None or last.output.shape != x.shape:
            continue
        values = {value for _, _, value in found.parameters if value}
        # Over several axes and with no parameters of its own, it is an instance or a group norm.
        is_layer = values or x.shape[first] == math.prod(x.shape[first:])
        if is_layer and (nodes := enclosed(graph, last, {x, *values})):
            longest = Spelling(norm.kernel, last, nodes, found.named)
            if graph.sole_consumer(last.output) is None:
                break
    return longest


def _with_parameters(
    norm: _Norm, polynomial: Polynomial, mean: Value | None, divisor: tuple[Value, int]
) -> _Norm | None:
    """If `polynomial` is `(x - mean) * divisor * scale + offset`."""
    unit, rest = term((norm.rows.x, 1), divisor), dict(polynomial)
    if (main := next((key for key in rest if key >= unit), None)) is None:
        return None
    factor, scale = rest.pop(main).value, main - unit
    if mean:
        centring = rest.pop(term(*scale, (mean, 1), divisor), None)
        if centring is None or centring.value != -factor:
            return None
    if len(rest) > (1 if mean else 0):
        return None
    given = [("scale", factor, scale)] if scale or factor != 1 else []
    given += [("offset", number.value, key) for key, number in rest.items()]
    if not all(_is_parameter(key, norm.rows) for _, _, key in given):
        return None
    parameters = ((name, c, next((value for value, _ in key), None)) for name, c, key in given)
    return replace(norm, parameters=tuple(parameters))


def _is_parameter(key: Term, rows: Rows) -> bool:
    x, first = rows
    row = with_rank(x.shape[first:], x.ndim)
    return len(key) <= 1 and all(
        power == 1 and value.ndim <= x.ndim and with_rank(value.shape, x.ndim) == row
        for value, power in key
    )
