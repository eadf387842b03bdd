"""Compute a group norm on the image itself, with statistics for each channel.

Exporters flatten each group's channels with its pixels, which pins the image to NCHW. This is
part of `sink_transposes`.
"""

from functools import partial

from kernelry.engine.data.dtypes import float32, float64
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.ops.arguments import with_rank
from kernelry.ops.elementwise import ELEMENTWISE
from kernelry.ops.manipulation import broadcast_to, reshape

# Taken for each channel and then for each group, these give the same as in one step.
_STATISTICS = ("Mean", "Sum", "Max", "Min")


def unflatten_groups(graph: Graph) -> Graph:
    matches: dict[Node, Replacement] = {}
    for start in graph.nodes:
        if start.op != "Reshape" or not any(map(_is_statistic, graph.consumers(start.output))):
            continue
        nodes = _region(graph, start)
        images = [node.output.shape for node in nodes if node.op == "Reshape"]
        if images and all(image == images[0] for image in images) and _has_groups(images[0], start):
            groups = _Groups(start, images[0])
            matches |= {node: partial(groups.replacement, node) for node in (start, *nodes)}
    return replace_matches(graph, matches)


def _is_statistic(node: Node | None) -> bool:
    if node is None or node.op not in _STATISTICS or node.output.dtype not in (float32, float64):
        return False
    rank = len(node.inputs["x"].shape)
    return rank > 2 and node.attrs["axes"] == tuple(range(2, rank))


def _has_groups(image: Shape, start: Node) -> bool:
    batch, count, *_ = start.output.shape
    if len(image) < 3 or image[0] != batch or 0 in image:
        return False
    return count < image[1] and image[1] % count == 0


def _region(graph: Graph, start: Node) -> set[Node]:
    """All that is done with the groups until they are reshaped; nothing if that is not a norm."""
    shape, nodes = start.output.shape, set[Node]()
    waiting, inside = [start.output], {start.output}
    while waiting:
        for node in set(graph.consumers(waiting.pop())) - nodes:
            if node and node.op in ELEMENTWISE and node.output.shape == shape:
                waiting.append(node.output)
                inside.add(node.output)
            elif node is None or not (node.op == "Reshape" or _is_statistic(node)):
                return set()
            nodes.add(node)
    others = (value for node in nodes for value in node.operands() if value not in inside)
    by_group = all(n == 1 for value in others for n in with_rank(value.shape, len(shape))[2:])
    return nodes if by_group else set()


class _Groups:
    """Rewrites one region. Its values go on as images; the flat ones end up unused."""

    def __init__(self, start: Node, image: Shape) -> None:
        self._start, self._images = start, dict[Value, Tensor]()
        self._shape, self._count = image, start.output.shape[1]

    def replacement(self, node: Node, new: Rewriter) -> Tensor:
        if node is self._start:
            y = self._images[node.output] = reshape(new[node.inputs["x"]], self._shape)
        elif node.op == "Reshape":
            y = self._images[node.inputs["x"]]
        elif node.op in _STATISTICS:
            y = _reduced(node.op, self._images[node.inputs["x"]])
            y = _reduced(
                node.op, reshape(y, (self._shape[0], self._count, y.shape[1] // self._count))
            )
        else:
            inputs = {name: self._as_image(value, new) for name, value in node.inputs.items()}
            y = self._images[node.output] = new.repeat(node, **inputs)
        return y if y.shape == node.output.shape else reshape(y, node.output.shape)

    def _as_image(self, value: Value, new: Rewriter) -> Tensor:
        if value in self._images:
            return self._images[value]
        batch, count = with_rank(value.shape, len(self._start.output.shape))[:2]
        share = 1 if count == 1 else self._shape[1] // count
        y = broadcast_to(reshape(new[value], (batch, count, 1)), (batch, count, share))
        return reshape(y, (batch, count * share, *[1] * (len(self._shape) - 2)))


def _reduced(op: str, x: Tensor) -> Tensor:
    y: Tensor = dispatch(op, {"x": x}, {"axes": tuple(range(2, x.ndim)), "keep_dims": False})
    return y
