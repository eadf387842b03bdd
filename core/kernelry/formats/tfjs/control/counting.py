"""Reading from a loop's nodes how often it runs, and which lists it goes through row by row.

while i < n:                            n - i steps, known while tracing
    x = TensorListGetItem(xs, i)        a row of a Scan's xs
    ys = TensorListSetItem(ys, i, y)    a row of its ys
    i = i + 1
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from kernelry.engine.data.dims import Dim, Length
from kernelry.formats.tfjs.control.blocks import maker, uses
from kernelry.formats.tfjs.control.bodies import Body, Values
from kernelry.formats.tfjs.importers.operands import known_integer
from kernelry.formats.tfjs.importers.tensor_list import TensorList

# For `counter OP limit`: the way that the counter must go, and whether it may equal the limit.
_COMPARISONS = {"Less": (1, 0), "LessEqual": (1, 1), "Greater": (-1, 0), "GreaterEqual": (-1, 1)}
_STRIDES = {"Add": 1, "AddV2": 1, "Sub": -1}
# The places of an op's inputs: the list, the index, and what is written.
_READS = {"TensorListGetItem": (0, 1), "TensorArrayReadV3": (2, 1)}
_WRITES = {"TensorListSetItem": (0, 1, 2), "TensorArrayWriteV3": (3, 1, 2)}


class Progression(NamedTuple):
    """A variable whose value at step `i` is `start + i * stride`."""

    start: Length
    stride: Length


def counters(body: Body, fixed: Values, state: Sequence[Any]) -> dict[int, Progression]:
    """By their places among the variables. `fixed` has the values that stay the same."""
    block, found = body.block, {}
    for place, (name, result) in enumerate(zip(block.inputs, block.outputs, strict=True)):
        node = maker(block.nodes, result)
        if node.op in _STRIDES and name in node.inputs[: 1 if node.op == "Sub" else 2]:
            amount = node.inputs[node.inputs[0] == name]
            start, stride = known_integer(state[place]), known_integer(fixed.get(amount))
            if start is not None and stride is not None:
                found[place] = Progression(start, stride * _STRIDES[node.op])
    return found


def trip_count(
    condition: Body, given: Values, varying: Collection[str], counted: Mapping[int, Progression]
) -> Length | None:
    """None unless the condition only compares counters with limits that are known by now."""
    block, counts = condition.block, []
    by_name = {block.inputs[place]: each for place, each in counted.items()}
    pending, seen = [*block.outputs], set()
    while pending:
        if (node := maker(block.nodes, pending.pop())).name in seen:
            continue
        seen.add(node.name)
        if node.op == "LogicalAnd":
            pending += node.inputs
            continue
        if node.op not in _COMPARISONS:
            return None
        (way, inclusive), (name, bound) = _COMPARISONS[node.op], node.inputs
        if name not in by_name:
            way, name, bound = -way, bound, name
        if name not in by_name or bound in varying:
            return None
        (start, stride), limit = by_name[name], known_integer(*condition.evaluate(given, [bound]))
        if limit is None or stride * way <= 0:
            return None
        distance, pace = (limit - start) * way + inclusive, stride * way
        counts.append(Dim.max((distance + pace - 1) // pace, 0))
    return reduce(Dim.min, counts)


def rows_read(
    body: Body, fixed: Values, indices: Collection[str], count: Length
) -> Iterator[tuple[str, TensorList]]:
    """The values that are row `i` of a list at step `i`, which is what `indices` hold."""
    for node in body.block.nodes.values():
        if node.op in _READS:
            source, index = (node.inputs[i] for i in _READS[node.op])
            rows = fixed.get(source)
            is_whole = isinstance(rows, TensorList) and rows.rows is not None and not rows.written
            if is_whole and index in indices and fixed[source].size == count:
                yield node.name, fixed[source]


def rows_written(
    body: Body, state: Sequence[Any], indices: Collection[str], count: Length
) -> Iterator[tuple[int, str]]:
    """The places of the lists that the loop fills and does not read, with their rows' names."""
    block = body.block
    users = Counter([*(x for node in block.nodes.values() for x in uses(node)), *block.outputs])
    for place, (name, result) in enumerate(zip(block.inputs, block.outputs, strict=True)):
        node, first = maker(block.nodes, result), state[place]
        if not isinstance(first, TensorList) or users[name] != 1 or users[result] != 1:
            continue
        if node.op == "TensorListPushBack" and node.inputs[0] == name and first.size == 0:
            yield place, node.inputs[1]
        elif node.op in _WRITES:
            target, index, row = (node.inputs[i] for i in _WRITES[node.op])
            if target == name and index in indices and first.size <= count:
                yield place, row
