"""Move a scale into the weights and bias before it: `conv2d(x, w) * s` is `conv2d(x, w * s)`.

One sweep finds what the makers of each value could absorb, a sweep back hands out the scales
that fit, and the rewrite applies them.
"""

from dataclasses import replace
from functools import partial, reduce
from operator import and_

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import map_inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import op_named
from kernelry.graph.analysis.axes import axis_map
from kernelry.graph.analysis.operands import as_scale
from kernelry.graph.analysis.products import Product, activation_of
from kernelry.graph.analysis.scaling import (
    Capacity,
    Passage,
    Rounding,
    absorbing_product,
    can_rescale,
    passage_of,
)
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.ops.epilogue import ACTIVATIONS


def fold_scale_axis_backward(graph: Graph) -> Graph:
    if not any(node.op in ("Multiply", "RealDiv") for node in graph.nodes):
        return graph
    routes, leaving = _survey(graph)
    owed: dict[Value, Array] = {}
    matches: dict[Node, Replacement] = {}
    for node, route in reversed(routes.items()):
        scale = owed.get(node.output)
        if node in leaving:
            x, own = leaving[node]
            owed[x] = own if scale is None else own * scale
            matches[node] = partial(Rewriter.renamed, old=x)
        elif scale is None:
            continue
        elif isinstance(route, Product):
            matches[node] = partial(_scaled_product, route, scale)
        else:
            owed.update(_shares(node, route, scale))
            if route.constants:
                matches[node] = partial(_with_scaled_constants, node, scale)
    return replace_matches(graph, matches)


def _survey(graph: Graph) -> tuple[dict[Node, Product | Passage], dict[Node, tuple[Value, Array]]]:
    """The nodes that can absorb a scale or hand it back, and the scales that are to leave."""
    supply: dict[Value, Capacity] = {}
    routes: dict[Node, Product | Passage] = {}
    leaving = {}
    for node in graph.nodes:
        capacity = None
        if product := absorbing_product(node):
            routes[node], capacity = product, _product_capacity(product, graph)
        elif not supply.keys().isdisjoint(node.operands()) and (passage := passage_of(node)):
            routes[node], capacity = passage, _passage_capacity(node, passage, supply)
            if capacity and (found := as_scale(node)) and capacity.accepts(found[1]):
                leaving[node], capacity = found, capacity.after(found[1])
        if capacity and graph.sole_consumer(node.output):
            supply[node.output] = capacity
    return routes, leaving


def _product_capacity(product: Product, graph: Graph) -> Capacity | None:
    kernel, bias = ACTIVATIONS[activation_of(product.node)], product.node.inputs.get("bias")
    scaling = "linear" if kernel is None else op_named(kernel).scaling
    if scaling is None or (bias is not None and not can_rescale([bias])):
        return None
    # A bias lies along the columns, so it cannot follow a scale of the rows.
    axes = [] if bias is not None and product.weights == "a" else [product.output_axis]
    capacity = Capacity(
        frozenset(axes), Rounding.of(product, graph), positive=scaling == "positive"
    )
    return capacity if bias is None else capacity.shifted()


def _passage_capacity(
    node: Node, passage: Passage, supply: dict[Value, Capacity]
) -> Capacity | None:
    if not all(x in supply for x in passage.operands):
        return None
    if passage.constants and (node.op == "Concat" or not can_rescale(passage.constants)):
        return None
    each = [supply[x].across(axis_map(node, x), passage.positive) for x in passage.operands]
    capacity = reduce(and_, each)
    if node.op == "Concat" and all(node.attrs["axis"] in supply[x].axes for x in passage.operands):
        return replace(capacity, axes=capacity.axes | {node.attrs["axis"]})
    return capacity.shifted() if passage.constants else capacity


def _shares(node: Node, passage: Passage, scale: Array) -> list[tuple[Value, Array]]:
    """The scale that each operand must take for the result to take `scale`."""
    if node.op == "Concat" and scale.shape[axis := node.attrs["axis"]] > 1:
        ends = np.cumsum([x.shape[axis] for x in passage.operands])
        return list(zip(passage.operands, np.split(scale, ends[:-1], axis), strict=True))
    return [(x, axis_map(node, x).reversed().carry(scale)) for x in passage.operands]


def _scaled_product(product: Product, scale: Array, new: Rewriter) -> Tensor:
    node, dtype = product.node, product.w.dtype
    inputs = {product.weights: new[product.w] * new.constant(product.along_outputs(scale), dtype)}
    if "bias" in node.inputs:
        inputs["bias"] = new[node.inputs["bias"]] * new.constant(scale.reshape(-1), dtype)
    return new.repeat(node, **inputs)


def _with_scaled_constants(node: Node, scale: Array, new: Rewriter) -> Tensor:
    factor = new.constant(scale, node.output.dtype)
    inputs = map_inputs(lambda v: new[v] * factor if v.is_constant else new[v], node.inputs)
    return dispatch(node.op, inputs, node.attrs)
