"""Where a difference in rounding would become a whole step: `floor(2.9999998)` is not 3."""

from collections.abc import Container

from kernelry.graph.analysis.products import Product
from kernelry.graph.digits import Origin, origin_of
from kernelry.graph.ir import Graph, Node, Value

# Steps whose results are floats. Comparisons and casts are known by their dtypes.
STEPS = ("Floor", "Ceil", "Round", "Trunc", "Sign", "SelectGreater")
_JUMPS = frozenset({*STEPS, "FloorDiv", "Mod", "CopySign", "Atan2"})


def before_steps(graph: Graph) -> set[Value]:
    """The values that a step depends on, other than through a product with trained weights."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if is_step(node) or not (found.isdisjoint(node.outputs) or is_trained(node, found)):
            found.update(node.operands())
    return found


def is_trained(node: Node, before_steps: Container[Value]) -> bool:
    """Whether `node` is a product whose results are rounded however it is computed."""
    if (product := Product.of(node)) is None:
        return False
    origin = origin_of(product.w._constant_storage())
    return origin is Origin.TRAINED or (
        origin is Origin.UNCLEAR and node.output not in before_steps
    )


def is_step(node: Node) -> bool:
    """Whether a small change in an operand can make the result jump."""
    if node.op == "Cast" and node.output.dtype.itemsize < node.inputs["x"].dtype.itemsize:
        return True
    return node.op in _JUMPS or any(value.dtype.kind not in "fc" for value in node.outputs)
