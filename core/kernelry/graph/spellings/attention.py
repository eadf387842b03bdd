"""Attention, from its softmax: back to the product of queries and keys, and on to the values'.

Products have rank 3, so the heads are found again from the shapes around the softmax. Either
product may be spelt as its transpose. A spelling stays as it is if the kernel's layout would take
more transposes than it has.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelry.engine.data.dims import Length
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.rewriting import Rewriter
from kernelry.graph.spellings.masks import Masking, masking_of
from kernelry.graph.spellings.scores import Scores, Weights, scores_in, weights_in
from kernelry.graph.spellings.spelling import Spelling, enclosed
from kernelry.graph.spellings.views import MOVES, SCALES, View, view_of
from kernelry.ops.layers.attention import ATTENTION


class _Operand(NamedTuple):
    """An input of a product, and whether its depth comes before its length."""

    value: Value
    is_flipped: bool

    @property
    def matrix(self) -> Shape:
        return self.value.shape[:0:-1] if self.is_flipped else self.value.shape[1:]

    def view(self, graph: Graph, ops: tuple[str, ...], count: Length) -> View | None:
        """As `count` matrices of length by depth."""
        shape = self.value.shape
        # Those who share a transposed key will mostly all want it as it was.
        view: View | None = view_of(graph, self.value, ops, shared=self.is_flipped)
        if view and self.is_flipped:
            view = view.swapped(shape)
        return view and view.broadcast((shape[0], *self.matrix), (count, *self.matrix))


@dataclass(frozen=True)
class _Attention:
    operands: dict[str, tuple[View, Shape]]
    masking: Masking
    attrs: dict[str, Any]
    # How the kernel's result becomes the spelling's, which has this shape.
    result: tuple[View, Shape]

    def named(self, new: Rewriter) -> Tensor:
        inputs = {k: view.made(new[view.source], s) for k, (view, s) in self.operands.items()}
        query, (batch, heads, *_) = self.operands["query"]
        if (mask := self.masking.made(new, batch, heads, query.source)) is not None:
            inputs["mask"] = mask
        return self.result[0].made(dispatch(ATTENTION, inputs, self.attrs), self.result[1])


def attention_around(graph: Graph, node: Node) -> Spelling | None:
    """`node` is a softmax, or the exponential in one."""
    if (softmax := _softmax(graph, node)) is None:
        return None
    x, axis, y, nodes = softmax
    if x.ndim < 2 or axis < x.ndim - 2 or 0 in x.shape or not nodes.issuperset(graph.consumers(x)):
        return None
    is_flipped = axis != x.ndim - 1
    scores, weights = scores_in(graph, x, is_flipped), weights_in(graph, y, is_flipped)
    return _between(graph, scores, weights, nodes) if scores and weights else None


def _softmax(graph: Graph, node: Node) -> tuple[Value, int, Value, frozenset[Node]] | None:
    """Its input, axis, result and nodes."""
    if node.op == "Softmax":
        return node.inputs["x"], node.attrs["axis"], node.output, frozenset([node])
    shift, readers = graph.producer(node.inputs["x"]), graph.consumers(node.output)
    if shift is None or shift.op != "Sub" or len(readers) != 2:
        return None
    x, top, (total, ratio) = shift.inputs["a"], graph.producer(shift.inputs["b"]), readers
    if not (top and total and ratio) or (top.op, total.op, ratio.op) != ("Max", "Sum", "RealDiv"):
        return None
    is_softmax = top.inputs["x"] is x and ratio.inputs["b"] is total.output
    is_softmax &= top.attrs == total.attrs and top.attrs["keep_dims"]
    if is_softmax and len(top.attrs["axes"]) == 1 and (nodes := enclosed(graph, ratio, {x})):
        return x, top.attrs["axes"][0], ratio.output, nodes
    return None


def _between(
    graph: Graph, scores: Scores, weights: Weights, softmax: frozenset[Node]
) -> Spelling | None:
    first, second = scores.nodes[0], weights.nodes[-1]
    a, b = _factors(first)
    query, key = (b, a) if scores.is_flipped else (a, b)
    a, b = _factors(second)
    mixing, value = (a, b) if a.value is weights.value else (b, a)
    value, count = value._replace(is_flipped=not value.is_flipped), second.output.shape[0]
    if mixing.is_flipped != weights.is_flipped or query.value.shape[0] != count:
        return None
    # With constant keys or values it is a dense layer, whose weights are better packed.
    if any(each.value.is_constant or 0 in each.value.shape for each in (key, value)):
        return None
    operands = _operands(graph, query, key, value, _heads(scores, (key, value), count))
    result = _result(graph, second, is_flipped=mixing is b)
    if operands is None or result is None:
        return None
    views = [view for view, _ in operands.values()]
    if (masking := masking_of(graph, scores.masks, [view.source for view in views])) is None:
        return None
    scale = scores.scale * math.prod(view.factor.value for view in views)
    views += [result, *(view for _, view, _ in masking.parts)]
    nodes = softmax.union(scores.nodes, weights.nodes, *(view.nodes for view in views))
    added = sum(view.moves and not view.source.is_constant for view in views)
    if added > sum(node.op == "Transpose" for node in nodes):
        return None
    attrs = {"scale": scale, "causal": masking.causal, "window": 0, "softcap": scores.softcap}
    attrs["zero_rows"] = weights.zero_rows  # type: ignore[assignment]
    last = (second, *result.nodes)[-1]
    found = _Attention(operands, masking, attrs, (result, last.output.shape))
    return Spelling(ATTENTION, last, nodes, found.named)


def _factors(product: Node) -> tuple[_Operand, _Operand]:
    """Here the depth is the axis that is summed over."""
    a = _Operand(product.inputs["a"], product.attrs["transpose_a"])
    return a, _Operand(product.inputs["b"], not product.attrs["transpose_b"])


def _heads(scores: Scores, operands: tuple[_Operand, ...], count: Length) -> Length:
    """Any divisor of `count` would be right. This one spares repeating a mask or the keys."""
    if any(each.value.shape[0] != count for each in operands):
        return count
    frames = [mask.frame for mask in scores.masks] + [n.output.shape for n in scores.nodes]
    return next((frame[-3] for frame in frames if len(frame) > 3), 0)


def _operands(
    graph: Graph, query: _Operand, key: _Operand, value: _Operand, heads: Length
) -> dict[str, tuple[View, Shape]] | None:
    count, copies = query.value.shape[0], (*MOVES, "BroadcastTo")
    queries = query.view(graph, (*MOVES, *SCALES), count)
    keys, values = key.view(graph, (*copies, *SCALES), count), value.view(graph, copies, count)
    if queries is None or keys is None or values is None:
        return None
    if not heads:
        groups = queries.cut((count, *query.matrix))
        heads = groups[0][-1].length if groups and groups[0] else count
    batch, repeats = count // heads, _repeats(keys, (count // heads, heads, *key.matrix))
    if repeats != _repeats(values, (batch, heads, *value.matrix)):
        repeats = 1
    found = {"query": (queries, (batch, heads, *query.matrix))}
    for name, view, matrix in (("key", keys, key.matrix), ("value", values, value.matrix)):
        once = view if repeats == 1 else view.first_along((count // repeats, repeats, *matrix), 1)
        if once is None:
            return None
        found[name] = once, (batch, heads // repeats, *matrix)
    return found


def _repeats(view: View, shape: Shape) -> Length:
    """How many neighbouring heads are the same."""
    groups = view.cut(shape)
    return groups[1][-1].length if groups and groups[1] and not groups[1][-1].stride else 1


def _result(graph: Graph, product: Node, is_flipped: bool) -> View | None:
    """A result that is spelt transposed joins the transposes after it."""
    y = product.output
    view: View | None = View.whole(y)
    if view and is_flipped:
        view = view.swapped((y.shape[0], y.shape[2], y.shape[1]))
        while view and (node := graph.sole_consumer(y)) and node.op in MOVES:
            if (later := view.after(node)) is None:
                break
            view, y = later, node.output
    return view
