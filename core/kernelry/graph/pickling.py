"""The stored form of a graph. Pickles name `restore`, so it stays here and reads every version."""

from collections.abc import Callable
from typing import Any

from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.dtypes import as_dtype
from kernelry.engine.data.spec import Spec, map_inputs
from kernelry.engine.errors import ModelError
from kernelry.engine.registry.ops import op_named
from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.trees import Tree

# Form 2 adds the attributes to each branch of a tree.
_VERSION = 2


def require_version(kind: str, found: int, newest: int) -> None:
    if found > newest:
        raise ModelError(
            f"This {kind} was pickled in form {found} by a newer kernelry, and this one reads "
            f"forms up to {newest}. Upgrade kernelry."
        )


def reduce(graph: Graph) -> tuple[Any, ...]:
    """Values are numbered: the inputs, then the constants, then each node's outputs."""
    used = [*(value for node in graph.nodes for value in node.operands()), *graph.outputs]
    constants = [value for value in dict.fromkeys(used) if value.is_constant]
    made = (value for node in graph.nodes for value in node.outputs)
    number = {value: i for i, value in enumerate([*graph.inputs, *constants, *made])}.__getitem__
    state = {
        "inputs": [(value.shape, value.dtype.name) for value in graph.inputs],
        "constants": [value.constant for value in constants],
        "nodes": [(n.op, map_inputs(number, n.inputs), dict(n.attrs)) for n in graph.nodes],
        "outputs": list(map(number, graph.outputs)),
        "nesting": tuple(map(_plain, graph._trees)),
    }
    return restore, (_VERSION, state)


def restore(version: int, state: dict[str, Any]) -> Graph:
    """Each call is checked again, and its outputs come from today's shape rule."""
    require_version("graph", version, _VERSION)
    inputs = [Value(Spec(shape, as_dtype("unpickle", dtype))) for shape, dtype in state["inputs"]]
    storages = [borrow("unpickle", array)._storage for array in state["constants"]]
    values = [*inputs, *(Value(storage.spec, storage) for storage in storages)]
    nodes = []
    for name, numbers, given in state["nodes"]:
        op = op_named(name)
        operands, attrs = op.bind_inputs(numbers, values.__getitem__), op.bind_attrs(given)
        specs = op.output_specs(map_inputs(lambda value: value.spec, operands), attrs)
        nodes.append(Node(op.name, operands, attrs, tuple(map(Value, specs))))
        values += nodes[-1].outputs
    arguments, result = map(_tree, state["nesting"])
    return Graph(inputs, nodes, [values[i] for i in state["outputs"]], (arguments, result))


def _plain(tree: Tree) -> tuple[Any, ...]:
    kind, static, children, attributes = tree
    below = None if children is None else tuple(map(_plain, children))
    return kind, static, below, _each(_plain, attributes)


def _tree(plain: tuple[Any, ...]) -> Tree:
    kind, static, children, attributes = (*plain, None)[:4]
    return Tree(kind, static, children and tuple(map(_tree, children)), _each(_tree, attributes))


def _each(convert: Callable[[Any], Any], attributes: Any) -> Any:
    return attributes and tuple((k, v if isinstance(v, int) else convert(v)) for k, v in attributes)
