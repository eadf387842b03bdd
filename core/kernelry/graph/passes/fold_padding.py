"""Make a pad with zeros the padding of the convolution after it."""

from functools import partial

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.graph.analysis.products import CONVOLUTIONS
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.ops.arguments import with_rank
from kernelry.ops.manipulation import operand_as

Paddings = tuple[tuple[int, int], ...]
# Many convolutions may follow one long run of pads, and each looks back along it.
_MAX_PADS = 4


def fold_padding(graph: Graph) -> Graph:
    convolutions = (node for node in graph.nodes if node.op in CONVOLUTIONS)
    return replace_matches(graph, {n: each for n in convolutions if (each := _match(graph, n))})


def _match(graph: Graph, convolution: Node) -> Replacement | None:
    # An NCHW image reaches the kernel through a transpose, and one of rank 3 through a reshape.
    node, perm = graph.producer(convolution.inputs["x"]), None
    if node and node.op == "Transpose":
        perm, node = node.attrs["perm"], graph.producer(node.inputs["x"])
    if node and node.op == "Reshape" and node.output.shape == (1, *node.inputs["x"].shape):
        node = graph.producer(node.inputs["x"])
    pads: list[Paddings] = []
    source = None
    while (
        node and node.op == "PadV2" and node.attrs["constant_value"] == 0 and len(pads) < _MAX_PADS
    ):
        given = (((0, 0),) + node.attrs["paddings"])[-4:]
        batch, height, width, channels = given if perm is None else (given[i] for i in perm)
        if batch != (0, 0) or channels != (0, 0) or 0 in node.inputs["x"].shape:
            break
        pads.append((height, width))
        source = node.inputs["x"]
        node = graph.producer(source)
    if source is None:
        return None
    pads.append(convolution.attrs["padding"])
    padding = tuple((sum(p[i][0] for p in pads), sum(p[i][1] for p in pads)) for i in (0, 1))
    return partial(_padded, convolution, source, perm, padding)


def _padded(
    convolution: Node, source: Value, perm: tuple[int, ...] | None, padding: Paddings, new: Rewriter
) -> Tensor:
    x = operand_as(new[source], with_rank(source.shape, 4))
    x = x if perm is None else dispatch("Transpose", {"x": x}, {"perm": perm})
    return new.repeat(convolution, {"padding": padding}, x=x)
