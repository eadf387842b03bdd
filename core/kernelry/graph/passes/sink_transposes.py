"""Put off each transpose for as long as possible, so that it meets its inverse.

A value is carried as another value and the permutation that is still to be applied to it.
"""

from kernelry.engine.data.dims import Dim
from kernelry.engine.data.spec import Shape, each_input, map_inputs
from kernelry.engine.registry.backends import current_device
from kernelry.graph.analysis import layouts
from kernelry.graph.analysis.axes import VIEWS, Axes, axis_map
from kernelry.graph.analysis.flattening import flattened_transposes
from kernelry.graph.analysis.layouts import has_layouts, identity, inverse, laid_out
from kernelry.graph.analysis.regrouping import regrouping
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.passes.inline import inline
from kernelry.graph.rewriting import Rewriter, rewrite
from kernelry.graph.support import is_users
from kernelry.ops.arguments import with_rank


def sink_transposes(graph: Graph) -> Graph:
    sunk = _sunk(graph)
    # A norm is tied to the last axis, and its pieces are not.
    if norms := _norms_in_the_way(sunk):
        return min(sunk, _sunk(inline(sunk, norms.__contains__)), key=_count)
    return sunk


def _sunk(graph: Graph) -> Graph:
    if not (before := sum(node.op == "Transpose" for node in graph.nodes)):
        return graph
    sunk = rewrite(graph, _Sinker(graph, _values_before_transposes(graph)).visit)
    if _count(sunk) <= before:
        return sunk
    # Without hopes of a later transpose, each one moves along a single path and cannot multiply.
    return rewrite(graph, _Sinker(graph, set()).visit)


def _count(graph: Graph) -> int:
    """The transposes, other than those that `fold_flattening` will remove."""
    return sum(node.op == "Transpose" for node in graph.nodes) - len(flattened_transposes(graph))


def _passes_on(node: Node) -> bool:
    return node.op == "Reshape" or has_layouts(node)


def _values_before_transposes(graph: Graph) -> set[Value]:
    """The values from which a permutation can travel to a transpose, or to a reduction."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        is_goal = node.op == "Transpose" or node.traits.kind == "reduction"
        if is_goal or (node.output in found and _passes_on(node)):
            found.update(node.operands())
    return found


def _norms_in_the_way(graph: Graph) -> set[Node]:
    """The rowwise layers that stand between a transpose and where it could end."""
    transposed: set[Value] = set()
    norms = []
    for node in graph.nodes:
        if node.op == "Transpose":
            transposed.add(node.output)
        elif not transposed.isdisjoint(node.operands()) and _passes_on(node):
            transposed.add(node.output)
            if node.traits.layer and "rowwise" in node.traits.properties:
                norms.append(node)
    hopeful = _values_before_transposes(graph) if norms else ()
    return {n for n in norms if n.output in hopeful and not is_users(n, current_device())}


class _Sinker:
    def __init__(self, graph: Graph, hopeful: set[Value]) -> None:
        self._graph, self._hopeful = graph, hopeful
        # An old value is this new value, transposed by this permutation.
        self._carried: dict[Value, tuple[Value, Axes]] = {}
        self._transposed: dict[tuple[Value, Axes], Value] = {}
        self._needed = set(graph.outputs)
        for node in graph.nodes:
            if node.op not in VIEWS and not has_layouts(node):
                self._needed.update(node.operands())
            elif len(data := laid_out(node)) < len(node.inputs):
                tables = {name: x for name, x in node.inputs.items() if name not in data}
                self._needed.update(each_input(tables))

    def visit(self, node: Node, new: Rewriter) -> Value | None:
        if node.op == "Transpose":
            source, perm = self._source(node.inputs["x"], node.attrs["perm"], new)
            return self._carry(node, source, perm, new)
        if node.op == "Reshape" and node.inputs["x"] in self._carried:
            return self._reshape(node, node.inputs["x"], new)
        if node.op == "Reshape":
            return self._flat_rows(node, new)
        if self._carried.keys().isdisjoint(node.operands()) or not has_layouts(node):
            return None
        chosen = self._layout_for(node, new)
        if chosen is None:
            inputs = map_inputs(lambda x: self._view(x, identity(x.ndim), new), node.inputs)
            return new.add(node.op, inputs, node.attrs)[0]
        inputs = map_inputs(new.renamed, node.inputs)
        inputs |= map_inputs(lambda x: self._view(x, inverse(chosen), new), laid_out(node))
        (result,) = new.add(node.op, inputs, layouts.attrs_in(node, chosen))
        return self._carry(node, result, layouts.perm_after(node, chosen), new)

    def _flat_rows(self, end: Node, new: Rewriter) -> Value | None:
        """A rowwise node between a flatten and its inverse takes a row's elements in any order."""
        node = self._graph.producer(end.inputs["x"])
        if not (node and "rowwise" in node.traits.properties):
            return None
        rows = next(node.operands())
        start = self._graph.producer(rows)
        if not (start and start.op == "Reshape" and self._graph.sole_consumer(node.output)):
            return None
        x, outer = start.inputs["x"], rows.ndim - 1
        if x not in self._carried or x.shape != end.output.shape:
            return None
        source, perm = self._carried[x]
        if perm[:outer] != identity(outer) or x.shape[:outer] != rows.shape[:outer]:
            return None
        within = tuple(axis - outer for axis in inverse(perm)[outer:])

        def reordered(value: Value) -> Value:
            if value is rows:
                return _reshaped(source, rows.shape, new)
            row = _reshaped(new.renamed(value), x.shape[outer:], new)
            return _reshaped(self._transpose(row, within, new), value.shape, new)

        (result,) = new.add(node.op, map_inputs(reordered, node.inputs), node.attrs)
        return self._carry(end, _reshaped(result, source.shape, new), perm, new)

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
        if perm == identity(len(perm)):
            return source
        self._carried[node.output] = source, perm
        if node.output in self._needed:
            return self._transpose(source, perm, new)
        # Every consumer looks in `_carried`, so nothing uses this.
        return Value(node.output.spec)

    def _layout_for(self, node: Node, new: Rewriter) -> Axes | None:
        """The permutation to put off until after `node`, if that is likely to pay."""
        kind, data = node.traits.kind, list(each_input(laid_out(node)))
        hopeful = node.output in self._hopeful or (self._hopeful and kind == "reduction")
        # Such a result is larger than its operand, as a rule, and so costs more to transpose.
        if node.op in ("Resample", "BroadcastTo") and (node.output in self._needed or not hopeful):
            return None
        for x in data:
            if x in self._carried and (kind != "elementwise" or x.shape == node.output.shape):
                perm = self._carried[x][1]
                if not layouts.works_in(node, perm):
                    return None
                if hopeful or (
                    all(use is node for use in self._graph.consumers(x))
                    and all(self._is_free(other, inverse(perm), new) for other in data)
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
    return x if Dim.same(x.shape, shape) else new.add("Reshape", {"x": x}, {"shape": shape})[0]


def _keeps_order(shape: Shape, perm: Axes) -> bool:
    """Whether only axes of length 1 move, so that the transpose is a reshape."""
    moved = [axis for axis in perm if not Dim.is_one(shape[axis])]
    return moved == sorted(moved)
