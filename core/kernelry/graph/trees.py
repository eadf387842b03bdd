"""Nested lists, tuples and dicts, taken apart into their leaves and put together again."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Tree(NamedTuple):
    """A structure without its leaves. Hashable if its static parts are."""

    kind: Any  # a type; None marks a leaf
    static: Any = None  # a dict's keys, or a value that is neither a leaf nor a container
    children: "tuple[Tree, ...] | None" = None


LEAF = Tree(None)


def flatten(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Tree]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, is_leaf, leaves)


def _flatten(item: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Tree:
    if is_leaf(item):
        leaves.append(item)
        return LEAF
    if not isinstance(item, list | tuple | dict):
        return Tree(type(item), item)
    keys, items = (tuple(item), item.values()) if isinstance(item, dict) else (None, item)
    return Tree(type(item), keys, tuple([_flatten(child, is_leaf, leaves) for child in items]))


def unflatten(tree: Tree, leaves: Iterable[Any]) -> Any:
    return _unflatten(tree, iter(leaves))


def _unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind is None:
        return next(leaves)
    if tree.children is None:
        return tree.static
    children = [_unflatten(child, leaves) for child in tree.children]
    if issubclass(tree.kind, dict):
        mapping = tree.kind()
        mapping.update(zip(tree.static, children, strict=True))
        return mapping
    return tree.kind(*children) if hasattr(tree.kind, "_fields") else tree.kind(children)


def sequence_of(count: int) -> Tree:
    return Tree(tuple, None, (LEAF,) * count)
