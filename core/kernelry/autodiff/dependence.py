"""Which operands each result of a loop or a branch depends on, as the bits of an int.

    def body(a, b, w): return a * w, a + b      # two carries and a capture

Here the last `a` depends on 0b101, and the last `b` on 0b111: `w` reaches it in the second step.
A gradient follows only floats, and ends at StopGradient. A batch follows everything.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

from kernelry.engine.data.spec import Attrs, Inputs
from kernelry.graph.ir import Graph
from kernelry.graph.nested.nodes import COND, CUSTOM_GRAD, WHILE, is_nested
from kernelry.ops.stop_gradient import STOP_GRADIENT


def bits(places: Iterable[int]) -> int:
    return union(1 << i for i in places)


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def reached(masks: Sequence[int], places: Iterable[int]) -> list[int]:
    """The places of the results that depend on an operand at one of `places`."""
    given = bits(places)
    return [i for i, mask in enumerate(masks) if mask & given]


def of_graph(graph: Graph, *, gradient: bool) -> list[int]:
    masks = {x: 1 << i for i, x in enumerate(graph.inputs)}
    for node in graph.nodes:
        given = [masks.get(x, 0) for x in node.operands()]
        if not any(given) or (gradient and node.op == STOP_GRADIENT):
            continue
        if is_nested(node):
            own = of_call(node.op, node.inputs, node.attrs, gradient=gradient)
            found = [_through(mask, given) for mask in own]
        else:
            found = [union(given)] * len(node.outputs)
        for y, mask in zip(node.outputs, found, strict=True):
            masks[y] = mask if not gradient or y.dtype.kind in "fc" else 0
    return [masks.get(y, 0) for y in graph.outputs]


def of_call(op: str, inputs: Inputs, attrs: Attrs, *, gradient: bool) -> list[int]:
    """For a kernel that holds graphs. A carry's mask also holds for it at the start of any step."""
    if op == CUSTOM_GRAD:
        # Its rule may tie any result to any operand.
        everything = bits(range(len(attrs["forward"].inputs)))
        ruled = bits(attrs["gives"]) if gradient else everything
        captures = everything & ~bits(range(len(inputs["arguments"])))
        return [ruled | mask & captures for mask in of_graph(attrs["forward"], gradient=gradient)]
    if op == COND:
        sides = (of_graph(attrs[name], gradient=gradient) for name in ("if_true", "if_false"))
        return [(a | b) << 1 | (not gradient) for a, b in zip(*sides, strict=True)]
    step, count = of_graph(attrs["body"], gradient=gradient), len(inputs["carries"])
    if op == WHILE and not gradient:
        (condition,) = of_graph(attrs["condition"], gradient=False)
        step = [mask | condition for mask in step]
    given = [1 << i for i in range(len(attrs["body"].inputs))]
    while given[:count] != (wider := [1 << i | _through(step[i], given) for i in range(count)]):
        given[:count] = wider
    return [*wider, *(_through(mask, given) for mask in step[count:])]


def _through(mask: int, given: Sequence[int]) -> int:
    return union(each for i, each in enumerate(given) if mask >> i & 1)
