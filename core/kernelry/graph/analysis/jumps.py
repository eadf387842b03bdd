"""Where a difference in rounding would become a jump: `floor(2.9999998)` is not 3."""

from collections.abc import Container

from kernelry.graph.analysis.products import Product
from kernelry.graph.digits import Origin, origin_of
from kernelry.graph.ir import Graph, Node, Value

# Jumps whose results are floats. Comparisons and casts are known by their dtypes.
STAIRS = ("Floor", "Ceil", "Round", "Trunc", "Sign", "SelectGreater")
_JUMPS = frozenset({*STAIRS, "FloorDiv", "Mod", "CopySign", "Atan2"})


def before_jumps(graph: Graph) -> set[Value]:
    """The values that a jump depends on, other than through a product with trained weights."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if is_jump(node) or not (found.isdisjoint(node.outputs) or is_trained(node, found)):
            found.update(node.operands())
    return found


def is_trained(node: Node, before_jumps: Container[Value]) -> bool:
    """Whether `node` is a product whose results are rounded however it is computed."""
    if (product := Product.of(node)) is None:
        return False
    origin = origin_of(product.w._constant_storage())
    return origin is Origin.TRAINED or (
        origin is Origin.UNCLEAR and node.output not in before_jumps
    )


def is_jump(node: Node) -> bool:
    """Whether a small change in an operand can make the result jump."""
    if node.op == "Cast" and node.output.dtype.itemsize < node.inputs["x"].dtype.itemsize:
        return True
    return node.op in _JUMPS or any(value.dtype.kind not in "fc" for value in node.outputs)
