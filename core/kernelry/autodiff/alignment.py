"""Matching what a caller gives for a tree, such as its gradients or its axes, to its leaves."""

from collections.abc import Callable
from typing import Any

from kernelry.graph.trees import Tree, contents


def aligned(
    tree: Tree,
    given: Any,
    misfit: Callable[[Tree, Any], Exception],
    is_whole: Callable[[Any], bool] = lambda item: item is None,
) -> list[Any]:
    """What `given` holds for each leaf. An item that `is_whole` stands for all of a branch."""
    if tree.children is None:
        return [given] if tree.kind is None else []
    items = contents(given)
    if is_whole(given):
        items = [given] * len(tree.children)
    elif tree.static is not None:
        fits = isinstance(items, dict) and set(items) == set(tree.static)
        items = [items[key] for key in tree.static] if fits else None
    if not isinstance(items, tuple | list) or len(items) != len(tree.children):
        raise misfit(tree, given)
    pairs = zip(tree.children, items, strict=True)
    return [leaf for child, item in pairs for leaf in aligned(child, item, misfit, is_whole)]


def outline(tree: Tree) -> str:
    """A container, for an error message."""
    held = len(tree.children or ()) if tree.static is None else f"{[*tree.static]}"
    return f"a {tree.kind.__name__} of {held}"
