"""Where a difference in rounding would become a jump: `floor(2.9999998)` is not 3."""

from collections.abc import Container

from kernelry.graph.analysis.products import weights_of
from kernelry.graph.digits import Origin, origin_of
from kernelry.graph.ir import Graph, Node, Value


def before_jumps(graph: Graph) -> set[Value]:
    """The values that a jump depends on, other than through a product with trained weights."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if is_jump(node) or not (found.isdisjoint(node.outputs) or is_trained(node, found)):
            found.update(node.operands())
    return found


def is_trained(node: Node, before_jumps: Container[Value]) -> bool:
    """Whether `node` is a product whose results are rounded however it is computed."""
    origins = [origin_of(w._constant_storage()) for w in weights_of(node)]
    return Origin.TRAINED in origins or (
        Origin.UNCLEAR in origins and node.output not in before_jumps
    )


def is_jump(node: Node) -> bool:
    """Whether a small change in an operand can make the result jump."""
    if node.op == "Cast" and node.output.dtype.itemsize < node.inputs["x"].dtype.itemsize:
        return True
    is_discrete = any(value.dtype.kind not in "fc" for value in node.outputs)
    return is_discrete or "jumps" in node.traits.properties
