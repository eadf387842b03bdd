"""The table of importers: the functions over ops that stand for the ops of TF.js."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from kernelry.formats.importer import Function, Importer
from kernelry.formats.tfjs.attributes import changes_nothing
from kernelry.formats.tfjs.nodes import FileNode

IMPORTERS: dict[str, Importer] = {}
# The one string whose case matters.
_CASED = "equation"


def imports(
    *ops: str, only: Mapping[str, Container[Any]] | None = None, max_outputs: int | None = 1
) -> Callable[[Function], Function]:
    """Register the importer of `ops`. `only` limits attributes' values, given in capitals."""

    def register(function: Function) -> Function:
        IMPORTERS.update(dict.fromkeys(ops, Importer(function, only or {}, max_outputs)))
        return function

    return register


def attributes_of(node: FileNode) -> dict[str, Any]:
    """Those that the node's importer takes, and those that it must object to."""
    taken = IMPORTERS[node.op].keywords
    given = {k: v if k == _CASED else _in_capitals(v) for k, v in node.attrs.items()}
    return {k: v for k, v in given.items() if k in taken or not changes_nothing(node.op, k, v)}


def _in_capitals(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_in_capitals, value))
    return value.upper() if isinstance(value, str) else value
