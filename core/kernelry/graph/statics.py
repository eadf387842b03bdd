"""The parts of a jitted function's arguments that are not inputs of its graph."""

from typing import Any

from kernelry.engine.errors import ArgumentError
from kernelry.engine.tensor import Tensor
from kernelry.engine.weak import Weak
from kernelry.graph.arguments import Arguments
from kernelry.graph.attributes import has_attributes
from kernelry.graph.snapshot import ATOMS
from kernelry.graph.trees import PLAIN_CONTAINERS, Tree, branches


def objects_in(tree: Tree) -> list[Any]:
    """The values of which equality does not tell all: they may change, or hold 1 or 1.0."""
    found = []
    for kind, static, children, _ in branches(tree):
        if children is None:
            found += [] if kind is None or kind in ATOMS else [static]
            continue
        found += [] if kind in PLAIN_CONTAINERS else [kind]
        found += [key for key in static or () if type(key) is not str]
    return found


def hashable(tree: Tree, in_object: bool = False) -> Tree:
    """`tree` without the static values that cannot be hashed, which only a snapshot compares."""
    kind, static, children, attributes = tree
    if children is not None:
        in_object = in_object or not issubclass(kind, list | tuple | dict)
        named = attributes and tuple(
            (name, hashable(part, True) if isinstance(part, Tree) else part)
            for name, part in attributes
        )
        return Tree(kind, static, tuple(hashable(child, in_object) for child in children), named)
    try:
        hash(static)
    except TypeError as error:
        if not in_object and not has_attributes(kind):
            raise ArgumentError(
                f"jit: a static argument is not hashable ({error}). Pass arrays, numbers, "
                "strings, None and objects, in lists, tuples, dicts and dataclasses."
            ) from None
        return Tree(kind, id(static) if has_attributes(kind) else None)
    return tree


def has_opaque_parts(arguments: Arguments) -> bool:
    """Whether there is another library's array, or a dataclass that is known by its identity."""
    return not {Tensor, Weak}.issuperset(arguments.kinds) or any(
        children is not None and kind.__hash__ is not None and not issubclass(kind, tuple)
        for kind, _, children, _ in branches(arguments.tree)
    )
