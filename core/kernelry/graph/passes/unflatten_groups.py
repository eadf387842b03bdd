"""Compute a group norm on the image itself, with statistics for each channel.

Exporters flatten each group's channels with its pixels, which pins the image to NCHW.
"""

from collections.abc import Iterator
from functools import partial

from kernelry.engine.data.dtypes import float32, float64
from kernelry.engine.data.spec import Shape, map_inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.registry.backends import current_device
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.passes.inline import inline
from kernelry.graph.rewriting import Replacement, Rewriter, replace_matches
from kernelry.graph.support import is_users
from kernelry.ops.arguments import with_rank
from kernelry.ops.manipulation import broadcast_to, reshape


def unflatten_groups(graph: Graph) -> Graph:
    if not any(node.op == "Transpose" for node in graph.nodes):
        return graph  # no other layout is wanted
    found = list(_group_norms(graph))
    if layers := {node for _, nodes in found for node in nodes if _is_norm(node)}:
        graph = inline(graph, layers.__contains__)
        found = [each for each in _group_norms(graph) if not any(map(_is_norm, each[1]))]
    matches: dict[Node, Replacement] = {}
    for groups, nodes in found:
        matches |= {node: partial(groups.replacement, node) for node in nodes}
    return replace_matches(graph, matches)


def _group_norms(graph: Graph) -> Iterator[tuple["_Groups", set[Node]]]:
    for start in graph.nodes:
        readers = graph.consumers(start.output) if start.op == "Reshape" else ()
        if not any(_is_statistic(node) or _is_norm(node) for node in readers):
            continue
        nodes = _region(graph, start)
        images = [node.output.shape for node in nodes if node.op == "Reshape"]
        if images and all(image == images[0] for image in images) and _has_groups(images[0], start):
            yield _Groups(start, images[0]), {start, *nodes}


def _is_statistic(node: Node | None) -> bool:
    """Taken for each channel and then for each group, it gives the same as in one step."""
    if node is None or "stepwise" not in node.traits.properties:
        return False
    rank = next(node.operands()).ndim
    is_precise = node.output.dtype in (float32, float64)
    return is_precise and rank > 2 and node.attrs["axes"] == tuple(range(2, rank))


def _is_norm(node: Node | None) -> bool:
    """Whether it is a layer whose rows are the groups, and so whose pieces may be statistics."""
    if node is None or not node.traits.layer or "rowwise" not in node.traits.properties:
        return False
    is_precise = node.output.dtype in (float32, float64)
    return is_precise and node.output.ndim == 3 and not is_users(node, current_device())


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
            is_inner = node and (node.traits.kind == "elementwise" or _is_norm(node))
            if node and is_inner and node.output.shape == shape:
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
        elif node.traits.kind == "reduction":
            y = _reduced(node, self._images[next(node.operands())], new)
            by_group = (self._shape[0], self._count, y.shape[1] // self._count)
            y = _reduced(node, reshape(y, by_group), new)
        else:
            inputs = map_inputs(lambda value: self._as_image(value, new), node.inputs)
            y = self._images[node.output] = new.repeat(node, **inputs)
        return y if y.shape == node.output.shape else reshape(y, node.output.shape)

    def _as_image(self, value: Value, new: Rewriter) -> Tensor:
        if value in self._images:
            return self._images[value]
        batch, count = with_rank(value.shape, len(self._start.output.shape))[:2]
        share = 1 if count == 1 else self._shape[1] // count
        y = broadcast_to(reshape(new[value], (batch, count, 1)), (batch, count, share))
        return reshape(y, (batch, count * share, *[1] * (len(self._shape) - 2)))


def _reduced(node: Node, x: Tensor, new: Rewriter) -> Tensor:
    attrs = {"axes": tuple(range(2, x.ndim)), "keep_dims": False}
    return new.repeat(node, attrs, **dict.fromkeys(node.inputs, x))
