"""A digest of all that decides what a graph computes."""

import pickle
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from kernelry.engine.data.dims import Dim
from kernelry.engine.data.spec import map_inputs
from kernelry.engine.data.storage import Storage
from kernelry.engine.errors import ArgumentError

if TYPE_CHECKING:
    from kernelry.graph.ir import Graph, Value

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
# The graphs for other shapes have the same weights.
_digests = WeakKeyDictionary[Storage, str]()


def fingerprint(graph: "Graph") -> str:
    made = (value for node in graph.nodes for value in node.outputs)
    numbers = {value: i for i, value in enumerate([*graph.inputs, *made])}

    def known_as(value: "Value") -> int | str:
        if value._storage is not None:
            return _constant(value._storage)
        return numbers.setdefault(value, len(numbers))

    lines: list[Any] = [[str(value.spec) for value in graph.inputs]]
    for node in graph.nodes:
        attrs = [(name, _attribute(node.op, name, node.attrs[name])) for name in sorted(node.attrs)]
        results = [str(value.spec) for value in node.outputs]
        lines.append(
            (node.op, node.traits.built_in, map_inputs(known_as, node.inputs), attrs, results)
        )
    lines.append([known_as(value) for value in graph.outputs])
    return _digest(repr(lines).encode())


def _constant(storage: Storage) -> str:
    if storage not in _digests:
        contents = np.ascontiguousarray(storage.peek()).reshape(-1).view(np.uint8)
        _digests[storage] = f"{storage.spec} {_digest(contents.data)}"
    return _digests[storage]


def _attribute(op: str, name: str, value: Any) -> Any:
    if type(value) in _PLAIN or isinstance(value, np.dtype):
        return value
    if hasattr(type(value), "fingerprint"):  # a body
        return "graph", value.fingerprint()
    if type(value) is Dim:
        return "formula", repr(value)
    if isinstance(value, tuple | frozenset):
        items = [repr(_attribute(op, name, item)) for item in value]
        return items if isinstance(value, tuple) else ("set", sorted(items))
    try:  # its repr may hold an address
        return pickle.dumps(value, protocol=5)
    except Exception as error:
        raise ArgumentError(
            f"fingerprint: attribute {name} of {op} is a {type(value).__name__}, which another "
            "process could not recognize. Use numbers, strings and tuples."
        ) from error


def _digest(data: bytes | memoryview) -> str:
    import hashlib  # slow to import

    return hashlib.sha256(data).hexdigest()
