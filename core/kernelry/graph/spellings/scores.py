"""The nodes between attention's two products: scales, a cap, masks, the softmax, a NaN guard."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from kernelry.engine.data.spec import Shape
from kernelry.graph.analysis.operands import uniform_value
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.spellings.numbers import as_multiple

_MAX_STEPS = 12


class Mask(NamedTuple):
    """Adds `value` times `factor`; or, with a `fill`, puts that where `value` is not `keeps`."""

    value: Value
    # The shape of the scores that it broadcasts against, and whether that has the keys first.
    frame: Shape
    is_flipped: bool
    factor: float = 1.0
    fill: float | None = None
    keeps: bool = True


@dataclass
class Scores:
    """From the product of queries and keys to the softmax."""

    nodes: list[Node]
    # Whether the product has a row for each key.
    is_flipped: bool = False
    scale: float = 1.0
    softcap: float = 0.0
    masks: list[Mask] = field(default_factory=list)


class Weights(NamedTuple):
    """From the softmax to the product with the values."""

    nodes: list[Node]
    # As that product reads them, and whether they have a row for each key there.
    value: Value
    is_flipped: bool
    zero_rows: str


def scores_in(graph: Graph, value: Value, is_flipped: bool) -> Scores | None:
    if (path := _path_from_product(graph, value, _MAX_STEPS)) is None:
        return None
    for node in path[1:]:
        is_flipped ^= bool(_flips(node))
    scores = Scores(path, is_flipped)
    for before, node in pairwise(path):
        is_flipped ^= bool(_flips(node))
        if not _take(scores, node, before.output, is_flipped):
            return None
    return scores


def weights_in(graph: Graph, value: Value, is_flipped: bool) -> Weights | None:
    nodes, zero_rows = [], "never"
    while True:
        if guard := _nan_guard(graph, value):
            nodes += guard
            zero_rows = "nan"
        elif (node := graph.sole_consumer(value)) and (flips := _flips(node)) is not None:
            nodes.append(node)
            is_flipped ^= flips
        elif node and node.op == "BatchMatMul":
            return Weights([*nodes, node], value, is_flipped, zero_rows)
        else:
            return None
        value = nodes[-1].output


def _flips(node: Node) -> bool | None:
    """Whether it exchanges the last two axes; None unless it leaves the matrices in their order."""
    if node.op == "Transpose":
        last = node.output.ndim - 1
        return True if node.attrs["perm"] == (*range(last - 1), last, last - 1) else None
    if node.op != "Reshape" or node.output.ndim < 2:
        return None
    before, after = node.inputs["x"].shape[-2:], node.output.shape[-2:]
    if before == after:
        return False
    return True if 1 in before and before == after[::-1] else None


def _path_from_product(graph: Graph, value: Value, steps: int) -> list[Node] | None:
    node = graph.producer(value)
    if node is None or not steps:
        return None
    if node.op == "BatchMatMul":
        return [node]
    if _flips(node) is not None or node.op == "Tanh":
        sources = [node.inputs["x"]]
    elif node.op in ("Add", "Sub", "Multiply", "RealDiv", "Select"):
        operands = (node.inputs["a"], node.inputs["b"])
        sources = [x for x in operands if not x.is_constant and x.shape == value.shape]
    else:
        return None
    for x in sources:
        if graph.sole_consumer(x) and (path := _path_from_product(graph, x, steps - 1)):
            return [*path, node]
    return None


def _take(scores: Scores, node: Node, x: Value, is_flipped: bool) -> bool:
    """Whether the kernel can do what `node` does to the scores `x`."""
    if node.op in ("Reshape", "Transpose"):
        return True
    if node.op == "Tanh":
        is_first = not (scores.softcap or scores.masks)
        scores.softcap = 1.0
        return is_first
    if multiple := as_multiple(node):
        c = multiple[1].value
        scores.scale *= c
        scores.softcap *= c
        scores.masks = [m._replace(factor=m.factor * c) for m in scores.masks]
        return True
    is_first = node.inputs["a"] is x
    other = node.inputs["b" if is_first else "a"]
    if node.op == "Select" and (fill := uniform_value(other)) is not None:
        mask = Mask(node.inputs["condition"], x.shape, is_flipped, fill=fill, keeps=is_first)
    elif node.op == "Add" or (node.op == "Sub" and is_first):
        mask = Mask(other, x.shape, is_flipped, 1.0 if node.op == "Add" else -1.0)
    else:
        return False
    scores.masks.append(mask)
    return True


def _nan_guard(graph: Graph, weights: Value) -> list[Node]:
    """`where(weights != weights, 0, weights)`. If one weight of a row is NaN, all are."""
    *others, select = graph.consumers(weights) or [None]
    if not select or select.op != "Select" or select.output.shape != weights.shape:
        return []
    test = graph.producer(select.inputs["condition"])
    if not test or test.op != "NotEqual" or others != [test, test]:
        return []
    is_guard = select.inputs["b"] is weights and uniform_value(select.inputs["a"]) == 0
    return [test, select] if is_guard and graph.sole_consumer(test.output) else []
