"""For a backend that multiplies only floats, run a dynamically quantized layer as one product.

Exact int32 sums would take it several, and the Cast to float32 after them rounds anyway.
"""

from functools import partial

from kernelry.engine.data.dtypes import float32
from kernelry.engine.data.tensor import Tensor
from kernelry.graph.analysis.axes import VIEWS
from kernelry.graph.ir import Graph, Node
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.graph.spellings.levels import computes_levels, may_overflow
from kernelry.ops.quantized.levels import QUANTIZE
from kernelry.ops.quantized.products import BY_NAME, float_sums


def multiply_levels_as_floats(graph: Graph) -> Graph:
    if not any(node.op is QUANTIZE for node in graph.nodes) or computes_levels():
        return graph
    matches: dict[Node, Replacement] = {}
    for product in graph.nodes:
        if product.op in BY_NAME and product.traits.built_in:
            is_bare = product.inputs.keys().isdisjoint(("bias", "multiplier"))
            if not is_bare or may_overflow(BY_NAME[product.op], product):
                continue
            views, node = [], graph.sole_consumer(product.output)
            while node and node.op in VIEWS:
                views.append(node)
                node = graph.sole_consumer(node.output)
            if node and node.op == "Cast" and node.output.dtype == float32:
                matches[node] = partial(_made, product, views)
    return replace_matches(graph, matches)


def _made(product: Node, views: list[Node], new: Rewriter) -> Tensor:
    y = float_sums(BY_NAME[product.op], new.inputs_of(product), product.attrs)
    for view in views:
        y = new.repeat(view, x=y)
    return y
