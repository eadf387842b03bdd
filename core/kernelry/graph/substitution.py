"""A graph with numbers, or other formulas, in place of its free lengths."""

from collections.abc import Callable
from functools import cache

from kernelry.engine.data.dims import Dim, Length, Symbols, dims_in, map_dims
from kernelry.engine.data.spec import Spec, map_inputs
from kernelry.engine.data.tables import Table
from kernelry.graph import constants
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.nested.nodes import all_graphs, bodies_of
from kernelry.graph.rewriting import Rewriter


def substituted(graph: Graph, convert: Callable[[Dim], Length], fold: bool) -> Graph:
    """With `fold`, what follows from tables that have become constants is a constant too."""
    convert, rewriter, new = cache(convert), Rewriter(), dict[Value, Value]()

    def renamed(value: Value) -> Value:
        if not value.is_constant and value not in new:
            if value._table is None:
                new[value] = Value(Spec(map_dims(convert, value.shape), value.dtype))
            else:
                data = value._table.converted(convert)
                new[value] = Value._of(
                    data if type(data) is Table else constants.interned(data.read())
                )
        return new.get(value, value)

    inputs = [*map(renamed, graph.inputs)]
    for node in graph.nodes:
        operands = map_inputs(renamed, node.inputs)
        attrs = {name: map_dims(convert, given) for name, given in node.attrs.items()}
        attrs |= {name: substituted(x, convert, fold) for name, x in bodies_of(node).items()}
        if fold and all(renamed(value).is_constant for value in node.operands()):
            new.update(zip(node.outputs, rewriter.add(node.op, operands, attrs), strict=True))
        else:
            rewriter.nodes.append(Node(node.op, operands, attrs, (*map(renamed, node.outputs),)))
    return Graph(inputs, rewriter.nodes, [*map(renamed, graph.outputs)], graph._trees)


def is_free(graph: Graph, symbols: Symbols) -> bool:
    """Whether anything in it depends on these symbols."""
    if not symbols.has_free:
        return False
    nodes = [node for each in all_graphs(graph) for node in each.nodes]
    values = {y for each in all_graphs(graph) for y in each.outputs}
    values.update(x for node in nodes for x in (*node.operands(), *node.outputs))
    lengths = [value._table.lengths if value._table else value.shape for value in values]
    lengths += [(*node.attrs.values(),) for node in nodes]
    return any(dim._symbols is symbols for dim in dims_in((*lengths,)))


def with_hints(node: Node, convert: Callable[[Dim], int] = Dim.hint) -> Node:
    """The node at the lengths of the call that is being traced, for code that needs numbers."""
    shapes = (value.shape for value in (*node.operands(), *node.outputs))
    if next(dims_in((*shapes, *node.attrs.values())), None) is None:
        return node

    def plain(value: Value) -> Value:
        return (
            value if value.is_constant else Value(Spec(map_dims(convert, value.shape), value.dtype))
        )

    attrs = {name: map_dims(convert, given) for name, given in node.attrs.items()}
    return Node(node.op, map_inputs(plain, node.inputs), attrs, (*map(plain, node.outputs),))
