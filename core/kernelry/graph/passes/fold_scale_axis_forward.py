"""Move a scale into the weights after it: `conv2d(x * s, w)` is `conv2d(x, w * s)`.

A sweep back finds what all the consumers of each value could absorb, so that a scale leaves only
if it will be consumed. The rewrite then carries each value with the scale that it still lacks.
"""

from functools import partial

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.tensor import Tensor
from kernelry.graph.analysis.axes import axis_map
from kernelry.graph.analysis.operands import as_scale
from kernelry.graph.analysis.products import Product
from kernelry.graph.analysis.scaling import (
    Capacity,
    Rounding,
    absorbing_product,
    can_rescale,
    passage_of,
)
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches


def fold_scale_axis_forward(graph: Graph) -> Graph:
    if not any(node.op in ("Multiply", "RealDiv") for node in graph.nodes):
        return graph
    demand = _demands(graph)
    lacking: dict[Value, Array] = {}
    matches: dict[Node, Replacement] = {}
    for node in graph.nodes:
        scale = None
        if x := next((value for value in node.operands() if value in lacking), None):
            if product := Product.of(node):
                matches[node] = partial(_scaled_product, product, lacking[x])
                continue
            scale = lacking[node.output] = axis_map(node, x).carry(lacking[x])
            if (passage := passage_of(node)) and passage.constants:
                matches[node] = partial(_with_divided_constants, node, scale)
        if (found := as_scale(node)) and (capacity := demand.get(node.output)):
            with np.errstate(all="ignore"):
                total = found[1] if scale is None else found[1] * scale
            if capacity.accepts(total):
                lacking[node.output] = total
                matches[node] = partial(Rewriter.renamed, old=found[0])
    return replace_matches(graph, matches)


def _demands(graph: Graph) -> dict[Value, Capacity | None]:
    """For each value, the scales that every one of its consumers would absorb or pass on."""
    demand: dict[Value, Capacity | None] = dict.fromkeys(graph.outputs)
    for node in reversed(graph.nodes):
        x, capacity = _demand_of(graph, node, demand)
        for value in node.operands():
            so_far = demand.get(value, capacity)
            demand[value] = so_far & capacity if value is x and so_far and capacity else None
    return demand


def _demand_of(
    graph: Graph, node: Node, demand: dict[Value, Capacity | None]
) -> tuple[Value, Capacity] | tuple[None, None]:
    if product := absorbing_product(node):
        return product.x, Capacity(frozenset([product.input_axis]), Rounding.of(product, graph))
    if (after := demand.get(node.output)) and (passage := passage_of(node)):
        x, *others = passage.operands
        if not others and node.op != "Concat" and can_rescale(passage.constants):
            axes = axis_map(node, x).reversed()
            return x, after.across(axes, passage.positive, nonzero=bool(passage.constants))
    return None, None


def _scaled_product(product: Product, scale: Array, new: Rewriter) -> Tensor:
    weights = new[product.w] * new.constant(product.along_inputs(scale), product.w.dtype)
    return new.repeat(product.node, **{product.weights: weights})


def _with_divided_constants(node: Node, scale: Array, new: Rewriter) -> Tensor:
    """`x * s + c` is `(x + c / s) * s`."""
    divisor = new.constant(scale, node.output.dtype)
    divided = {name: new[c] / divisor for name, c in node.inputs.items() if c.is_constant}
    return new.repeat(node, **divided)
