"""Nested lists, tuples and dicts, taken apart into their leaves and put together again."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from kernelry.engine.errors import ArgumentError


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


def tree_map(f: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """`f` applied to corresponding leaves of nested lists, tuples and dicts. None stays None."""
    return _map(f, (tree, *others), "")


def _map(f: Callable[..., Any], items: tuple[Any, ...], path: str) -> Any:
    first = items[0]
    outlines = [_outline(item) for item in items]
    if not isinstance(first, list | tuple | dict) and not any(outlines):
        return None if first is None else f(*items)
    if any(outline != outlines[0] for outline in outlines):
        found = " and ".join(outline or "a leaf" for outline in outlines)
        raise ArgumentError(
            f"tree_map: at {path or 'the top'}, the trees hold {found}. "
            "Pass trees of one structure."
        )
    keys = tuple(first) if isinstance(first, dict) else range(len(first))
    children = [_map(f, tuple(item[key] for item in items), f"{path}[{key!r}]") for key in keys]
    return unflatten(Tree(type(first), keys, (LEAF,) * len(children)), children)


def _outline(item: Any) -> str:
    if isinstance(item, dict):
        return f"keys {{{', '.join(sorted(map(repr, item)))}}}"
    return f"{len(item)} items" if isinstance(item, list | tuple) else ""


def sequence_of(count: int) -> Tree:
    return Tree(tuple, None, (LEAF,) * count)
