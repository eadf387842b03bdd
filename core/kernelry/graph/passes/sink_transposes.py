"""Put off each transpose for as long as possible, so that it meets its inverse.

A value is carried as another value and the permutation that is still to be applied to it.
"""

from kernelry.engine.data.spec import Attrs, Inputs, Shape, each_input, map_inputs
from kernelry.graph.analysis.axes import VIEWS, Axes, axis_map
from kernelry.graph.analysis.regrouping import regrouping
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.passes.fold_constants import fold_constants
from kernelry.graph.passes.fold_flattening import fold_flattening
from kernelry.graph.passes.unflatten_groups import unflatten_groups
from kernelry.graph.rewriting import Rewriter, rewrite
from kernelry.ops.arguments import with_rank
from kernelry.ops.elementwise import ELEMENTWISE
from kernelry.ops.reduction import REDUCTIONS

# The ops that work in any layout, besides the elementwise ones, and their attributes that hold
# an entry for each axis.
_LISTS_BY_AXIS = {
    "PadV2": ("paddings",),
    "Slice": ("begin", "size", "strides"),
    "BroadcastTo": ("shape",),
    **dict.fromkeys(("Concat", "Softmax", "Resample", *REDUCTIONS), ()),
}
# The inputs that say what to pick along an axis, and have no layout of their own.
_TABLES = ("indices", "weights")


def sink_transposes(graph: Graph) -> Graph:
    graph = fold_constants(graph)
    if not (before := _count(graph)):
        return graph
    graph = unflatten_groups(graph)
    sunk = fold_flattening(rewrite(graph, _Sinker(graph, _values_before_transposes(graph)).visit))
    if _count(sunk) <= before:
        return sunk
    # Without hopes of a later transpose, each one moves along a single path and cannot multiply.
    return fold_flattening(rewrite(graph, _Sinker(graph, set()).visit))


def _count(graph: Graph) -> int:
    return sum(node.op == "Transpose" for node in graph.nodes)


def _works_in_any_layout(node: Node) -> bool:
    if node.op == "GatherV2":
        return len(node.inputs["indices"].shape) == 1
    if node.op == "BroadcastTo":
        return len(node.inputs["x"].shape) == len(node.output.shape)
    return node.op in ELEMENTWISE or node.op in _LISTS_BY_AXIS


def _data(node: Node) -> Inputs:
    return {name: x for name, x in node.inputs.items() if name not in _TABLES}


def _values_before_transposes(graph: Graph) -> set[Value]:
    """The values from which a permutation can travel to a transpose, or to a reduction."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if (
            node.op == "Transpose"
            or node.op in REDUCTIONS
            or (node.output in found and (node.op == "Reshape" or _works_in_any_layout(node)))
        ):
            found.update(node.operands())
    return found


class _Sinker:
    def __init__(self, graph: Graph, hopeful: set[Value]) -> None:
        self._graph, self._hopeful = graph, hopeful
        # An old value is this new value, transposed by this permutation.
        self._carried: dict[Value, tuple[Value, Axes]] = {}
        self._transposed: dict[tuple[Value, Axes], Value] = {}
        self._needed = set(graph.outputs)
        for node in graph.nodes:
            if node.op not in VIEWS and not _works_in_any_layout(node):
                self._needed.update(node.operands())
            elif "indices" in node.inputs:
                self._needed.update(x for name, x in node.inputs.items() if name in _TABLES)

    def visit(self, node: Node, new: Rewriter) -> Value | None:
        if node.op == "Transpose":
            source, perm = self._source(node.inputs["x"], node.attrs["perm"], new)
            return self._carry(node, source, perm, new)
        if node.op == "Reshape" and node.inputs["x"] in self._carried:
            return self._reshape(node, node.inputs["x"], new)
        if not _works_in_any_layout(node) or self._carried.keys().isdisjoint(node.operands()):
            return None
        chosen = self._layout_for(node, new)
        if chosen is None:
            inputs = map_inputs(lambda x: self._view(x, _identity(len(x.shape)), new), node.inputs)
            return new.add(node.op, inputs, node.attrs)[0]
        inverse = _inverse(chosen)
        inputs = map_inputs(new.renamed, node.inputs)
        inputs |= map_inputs(lambda x: self._view(x, inverse, new), _data(node))
        (result,) = new.add(node.op, inputs, _permuted_attrs(node, chosen))
        if node.op in REDUCTIONS and not node.attrs["keep_dims"]:
            kept = [axis for i, axis in enumerate(chosen) if i not in node.attrs["axes"]]
            chosen = tuple(map(sorted(kept).index, kept))
        return self._carry(node, result, chosen, new)

    def _reshape(self, node: Node, x: Value, new: Rewriter) -> Value:
        source, perm = self._carried[x]
        if node.output in self._hopeful and x.spec.size:
            gather, shape, later = regrouping(perm, axis_map(node, x))
            # Of two transposes in a row, as in a channel shuffle, one may as well happen here.
            before = self._graph.producer(x)
            twice = before and before.op == "Transpose" and before.inputs["x"] in self._carried
            if (free := _keeps_order(source.shape, gather)) or twice:
                y = source if free else self._transpose(source, gather, new)
                return self._carry(node, _reshaped(y, shape, new), later, new)
        return _reshaped(self._transpose(source, perm, new), node.output.shape, new)

    def _carry(self, node: Node, source: Value, perm: Axes, new: Rewriter) -> Value:
        if perm == _identity(len(perm)):
            return source
        self._carried[node.output] = source, perm
        if node.output in self._needed:
            return self._transpose(source, perm, new)
        # Every consumer looks in `_carried`, so nothing uses this.
        return Value(node.output.spec)

    def _layout_for(self, node: Node, new: Rewriter) -> Axes | None:
        """The permutation to put off until after `node`, if that is likely to pay."""
        hopeful = node.output in self._hopeful or (self._hopeful and node.op in REDUCTIONS)
        data = list(each_input(_data(node)))
        # Such a result is larger than its operand, as a rule, and so costs more to transpose.
        if node.op in ("Resample", "BroadcastTo") and (node.output in self._needed or not hopeful):
            return None
        for x in data:
            if x in self._carried and (node.op not in ELEMENTWISE or x.shape == node.output.shape):
                perm = self._carried[x][1]
                inverse, uses = _inverse(perm), self._graph.consumers(x)
                if hopeful or (
                    all(use is node for use in uses)
                    and all(self._is_free(other, inverse, new) for other in data)
                ):
                    return perm
        return None

    def _source(self, x: Value, perm: Axes, new: Rewriter) -> tuple[Value, Axes]:
        """The new value, and the permutation of it, that give old `x` transposed by `perm`."""
        if x not in self._carried:
            return new.renamed(x), perm
        source, pending = self._carried[x]
        extra = len(perm) - len(pending)
        pending = (*range(extra), *(axis + extra for axis in pending))
        return source, tuple(pending[axis] for axis in perm)

    def _is_free(self, x: Value, perm: Axes, new: Rewriter) -> bool:
        source, perm = self._source(x, perm, new)
        return source.is_constant or _keeps_order(with_rank(source.shape, len(perm)), perm)

    def _view(self, x: Value, perm: Axes, new: Rewriter) -> Value:
        return self._transpose(*self._source(x, perm, new), new)

    def _transpose(self, source: Value, perm: Axes, new: Rewriter) -> Value:
        if (source, perm) not in self._transposed:
            y, shape = source, with_rank(source.shape, len(perm))
            if not _keeps_order(shape, perm):
                (y,) = new.add("Transpose", {"x": _reshaped(y, shape, new)}, {"perm": perm})
            self._transposed[source, perm] = _reshaped(y, tuple(shape[i] for i in perm), new)
        return self._transposed[source, perm]


def _reshaped(x: Value, shape: Shape, new: Rewriter) -> Value:
    return x if x.shape == shape else new.add("Reshape", {"x": x}, {"shape": shape})[0]


def _identity(rank: int) -> Axes:
    return tuple(range(rank))


def _inverse(perm: Axes) -> Axes:
    return tuple(map(perm.index, range(len(perm))))


def _keeps_order(shape: Shape, perm: Axes) -> bool:
    """Whether only axes of length 1 move, so that the transpose is a reshape."""
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved == sorted(moved)


def _permuted_attrs(node: Node, perm: Axes) -> Attrs:
    attrs = dict(node.attrs)
    if node.op not in ELEMENTWISE:
        for name in _LISTS_BY_AXIS.get(node.op, ()):
            attrs[name] = tuple(attrs[name][axis] for axis in _inverse(perm))
        if "axis" in attrs:
            attrs["axis"] = perm[attrs["axis"]]
        if "axes" in attrs:
            attrs["axes"] = tuple(sorted(perm[axis] for axis in attrs["axes"]))
    return attrs
