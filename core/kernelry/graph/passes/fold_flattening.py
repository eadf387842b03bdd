"""Reorder a matmul's weights in place of the transpose before a flatten."""

import math
from functools import partial

from kernelry.engine.data.tensor import Tensor
from kernelry.graph.analysis.flattening import flattened_transposes
from kernelry.graph.analysis.products import Product
from kernelry.graph.ir import Graph, Node
from kernelry.graph.rewriting import Rewriter, replace_matches
from kernelry.ops.manipulation import permute_dims, reshape


def fold_flattening(graph: Graph) -> Graph:
    found = flattened_transposes(graph).items()
    matches = {product.node: partial(_reordered, product, node) for node, product in found}
    return replace_matches(graph, matches)


def _reordered(product: Product, transpose: Node, new: Rewriter) -> Tensor:
    (depth,), shape, perm = product.summed_axes, product.w.shape, transpose.attrs["perm"]
    before, after = math.prod(shape[:depth]), math.prod(shape[depth + 1 :])
    spread = reshape(new[product.w], (before, *transpose.output.shape[1:], after))
    weights = permute_dims(spread, [*map(perm.index, range(len(perm))), len(perm)])
    rows = reshape(new[transpose.inputs["x"]], product.x.shape)
    return new.repeat(product.node, a=rows, b=reshape(weights, shape))
