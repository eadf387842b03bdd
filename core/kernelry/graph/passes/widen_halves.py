"""Compute float16 nodes in float32 where the backend does better so, and round on the way out.

    y = exp(x) * w    becomes    y = float16(exp(float32(x)) * float32(w))

Comparisons, roundings and nodes that stay in float16 still read rounded values.
"""

from kernelry.engine.data.dtypes import bool_, float16, float32
from kernelry.engine.data.spec import Spec, map_inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.registry.backends import current_device
from kernelry.graph.analysis.jumps import is_jump
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.passes.inline import inline
from kernelry.graph.rewriting import Rewriter, rewrite
from kernelry.graph.support import can_compile, is_users
from kernelry.ops.creation import astype
from kernelry.ops.layers.attention import ATTENTION
from kernelry.ops.layers.cache import UPDATE_CACHE


def widen_halves(graph: Graph) -> Graph:
    nodes = {node for node in graph.nodes if _has_halves(node) and _gains(node)}
    nodes -= {node for node in nodes if _uses_a_cache(graph, node)}
    if not nodes:
        return graph
    rounded = _rounded_values(graph, nodes)
    # What widened nodes read in place of each float16 value.
    floats: dict[Value, Tensor] = {}

    def rule(node: Node, new: Rewriter) -> Tensor | None:
        def wide(value: Value) -> Tensor:
            if value.dtype == float16 and value not in floats:
                floats[value] = astype(new[value], float32)
            return floats.get(value, new[value])

        if node not in nodes:
            return None
        if node.op == "Cast":
            y = astype(wide(node.inputs["x"]), _widened(node.output).dtype)
        else:
            inputs = map_inputs(lambda value: new.value_of(wide(value)), node.inputs)
            y = new.tensor_of(new.add(node.op, inputs, node.attrs)[0])
        if node.output.dtype == float16 and node.output not in rounded:
            floats[node.output] = y
        return astype(y, node.output.dtype)

    return rewrite(graph, rule)


def _uses_a_cache(graph: Graph, node: Node) -> bool:
    """To widen one would copy it for each token."""
    maker = graph.producer(node.inputs["key"]) if node.op is ATTENTION else node
    if maker is None or maker.op not in ("Concat", UPDATE_CACHE):
        return False
    is_passed_on = None in graph.consumers(maker.output) and next(maker.operands()) in graph.inputs
    return is_passed_on and can_compile(node, current_device())


def _rounded_values(graph: Graph, widened: set[Node]) -> set[Value]:
    """A cast is meant to round. And if one reader sees a value rounded, all must, to agree."""
    rounded: set[Value] = set()
    for node in reversed(graph.nodes):
        if node not in widened or is_jump(node) or (_picks(node) and node.output in rounded):
            rounded.update(node.operands())
    casts = (n for n in widened if n.op == "Cast" and n.inputs["x"].dtype != bool_)
    return rounded | {node.output for node in casts}


def _picks(node: Node) -> bool:
    return node.traits.kind == "movement" or "picks" in node.traits.properties


def _has_halves(node: Node) -> bool:
    return any(value.dtype == float16 for value in (*node.operands(), *node.outputs))


def _widened(value: Value) -> Value:
    return Value(Spec(value.shape, float32)) if value.dtype == float16 else value


def _gains(node: Node) -> bool:
    device = current_device()
    # The float32 after a number rounds back to that number.
    if len(node.outputs) > 1 or node.output.dtype == bool_ or node.op == "NextAfter":
        return False
    # A table stays narrow, and the rows that are picked from it are widened.
    if is_users(node, device) or (node.op == "GatherV2" and node.inputs["x"].is_constant):
        return False
    # A step reads rounded values in any case, so all that it can gain is a place in a plan.
    if (device.backend.computes_float16 or is_jump(node)) and can_compile(node, device):
        return False
    attrs = {"dtype": _widened(node.output).dtype} if node.op == "Cast" else node.attrs
    wide = Node(node.op, map_inputs(_widened, node.inputs), attrs, (_widened(node.output),))
    if can_compile(wide, device):
        return True
    if not node.traits.layer or can_compile(node, device):
        return False
    # The plan will inline it, by when it is too late to widen its pieces.
    pieces = inline(Graph((), [node], node.outputs), lambda each: each.traits.layer).nodes
    return any(not each.traits.layer and _has_halves(each) and _gains(each) for each in pieces)
