"""Where a difference in rounding would become a whole step: `floor(2.9999998)` is not 3."""

from kernelry.graph.analysis.products import Product
from kernelry.graph.ir import Graph, Node, Value

# Steps whose results are floats. Comparisons and casts are known by their dtypes.
STEPS = ("Floor", "Ceil", "Round", "Trunc", "Sign", "SelectGreater")
_JUMPS = frozenset({*STEPS, "FloorDiv", "Mod", "CopySign", "Atan2"})


def before_steps(graph: Graph) -> set[Value]:
    """The values that a step depends on, other than through a product with trained weights."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if _is_step(node) or (not found.isdisjoint(node.outputs) and not is_trained(node)):
            found.update(node.operands())
    return found


def is_trained(node: Node) -> bool:
    """Whether `node` is a product whose results are rounded however it is computed."""
    product = Product.of(node)
    return product is not None and product.w.looks_trained


def _is_step(node: Node) -> bool:
    if node.op == "Cast" and node.output.dtype.itemsize < node.inputs["x"].dtype.itemsize:
        return True
    return node.op in _JUMPS or any(value.dtype.kind not in "fc" for value in node.outputs)
