"""The parts of a jitted function's arguments that are not inputs of its graph."""

from kernelry.engine.errors import ArgumentError
from kernelry.graph.trees import Tree


def hashable(tree: Tree, in_object: bool = False) -> Tree:
    """`tree` without the static values that only a snapshot compares.

    Those are the ones inside a dataclass or an attribute, and those that cannot be hashed.
    """
    kind, static, children, attributes = tree
    if children is not None:
        in_object = in_object or not issubclass(kind, list | tuple | dict)
        named = attributes and tuple(
            (name, hashable(part, True) if isinstance(part, Tree) else part)
            for name, part in attributes
        )
        return Tree(kind, static, tuple([hashable(child, in_object) for child in children]), named)
    if in_object:
        return Tree(kind)
    try:
        hash(static)
    except TypeError as error:
        if kind in (set, slice):
            raise ArgumentError(
                f"jit: a static argument is not hashable ({error}). Pass arrays, numbers, "
                "strings, None and objects, in lists, tuples, dicts and dataclasses."
            ) from None
        return Tree(kind, id(static))
    return tree
