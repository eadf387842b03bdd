"""Reorder a matmul's weights in place of the transpose before a flatten.

It is part of `sink_transposes`, and removes the last transpose before a classifier.
"""

import math
from functools import partial

from kernelry.engine.data.tensor import Tensor
from kernelry.graph.analysis.products import Product
from kernelry.graph.ir import Graph, Node
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.ops.manipulation import permute_dims, reshape


def fold_flattening(graph: Graph) -> Graph:
    matches: dict[Node, Replacement] = {}
    for transpose in graph.nodes:
        if transpose.op != "Transpose" or transpose.attrs["perm"][:1] != (0,):
            continue
        node = graph.sole_consumer(transpose.output)
        while node and node.op == "Reshape":
            node = graph.sole_consumer(node.output)
        if node and (product := Product.of(node)) and _takes_flat_rows(product, transpose):
            matches[node] = partial(_reordered, product, transpose)
    return replace_matches(graph, matches)


def _takes_flat_rows(product: Product, transpose: Node) -> bool:
    node = product.node
    if product.data != "a" or product.input_axis != 2 or node.outputs[0].spec.size == 0:
        return False
    only_data = all(value.is_constant for name, value in node.inputs.items() if name != "a")
    return only_data and product.x.shape[2] == math.prod(transpose.output.shape[1:])


def _reordered(product: Product, transpose: Node, new: Rewriter) -> Tensor:
    (depth,), shape, perm = product.summed_axes, product.w.shape, transpose.attrs["perm"]
    before, after = math.prod(shape[:depth]), math.prod(shape[depth + 1 :])
    spread = reshape(new[product.w], (before, *transpose.output.shape[1:], after))
    weights = permute_dims(spread, [*map(perm.index, range(len(perm))), len(perm)])
    rows = reshape(new[transpose.inputs["x"]], product.x.shape)
    return new.repeat(product.node, a=rows, b=reshape(weights, shape))
