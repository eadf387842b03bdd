"""Finding a transpose that is flattened for a matmul, as the last one before a classifier is."""

import math

from kernelry.graph.analysis.products import Product
from kernelry.graph.ir import Graph, Node


def flattened_transposes(graph: Graph) -> dict[Node, Product]:
    """Each with the product whose weights can be reordered in its place."""
    found = {}
    for transpose in graph.nodes:
        if transpose.op != "Transpose" or transpose.attrs["perm"][:1] != (0,):
            continue
        node = graph.sole_consumer(transpose.output)
        while node and node.op == "Reshape":
            node = graph.sole_consumer(node.output)
        if node and (product := Product.of(node)) and _takes_flat_rows(product, transpose):
            found[transpose] = product
    return found


def _takes_flat_rows(product: Product, transpose: Node) -> bool:
    node = product.node
    if product.data != "a" or product.input_axis != 2 or node.outputs[0].spec.size == 0:
        return False
    only_data = all(value.is_constant for name, value in node.inputs.items() if name != "a")
    return only_data and product.x.shape[2] == math.prod(transpose.output.shape[1:])
