"""Nested lists, tuples, dicts and dataclasses, taken apart into their leaves and put together.

    flatten({"w": w, "layer": Dense(b, rate=0.1)}, is_array)

gives `[w, b]` and a Tree that holds the rest: the keys, the class and the 0.1. A dataclass is a
container only if it holds arrays, and only those are its leaves.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kernelry.engine.errors import ArgumentError
from kernelry.engine.tensor import Tensor
from kernelry.graph.attributes import attributes_of, has_attributes

Test = Callable[[Any], bool]
ARRAYS = (Tensor, np.ndarray, np.generic)
_CONTAINERS = (list, tuple, dict)
PLAIN_CONTAINERS = frozenset(_CONTAINERS)
# Attributes by which a dict's items can be read: one that repeats its item, or its own __dict__.
_ITEM, _ITSELF = "item", "itself"


class Tree(NamedTuple):
    """A structure without its leaves. Hashable if its static parts are."""

    kind: Any  # a type; None marks a leaf
    static: Any = None  # keys or field names, or a value that is neither a leaf nor a container
    children: "tuple[Tree, ...] | None" = None
    # What an instance stores beside its children, by name. If None, its constructor sets it up.
    attributes: "tuple[tuple[str, Tree | str], ...] | None" = None


LEAF = Tree(None)


def is_array(item: Any) -> bool:
    return isinstance(item, ARRAYS)


def is_record(item: Any) -> bool:
    """Whether it is an instance of a dataclass. One that is also a dict counts as that."""
    return hasattr(type(item), "__dataclass_fields__") and not isinstance(item, _CONTAINERS)


def is_container(item: Any) -> bool:
    if is_record(item):
        return bool(flatten(item, is_array)[0])
    return isinstance(item, _CONTAINERS)


def contents(item: Any) -> Any:
    """A record's fields as a dict. Any other container is its own contents."""
    if not is_record(item):
        return item
    stored = attributes_of(item)
    return {field.name: stored[field.name] for field in fields(item) if field.name in stored}


def _never(item: Any) -> bool:
    return False


class Leaves(NamedTuple):
    """Which values are leaves: in general, inside a record, and among a subclass's attributes."""

    items: Test
    fields: Test = is_array
    attributes: Test = _never
    # If not, a record is static and attributes are dropped, as in a graph's pickle of form 1.
    opens_objects: bool = True

    def flatten(self, tree: Any) -> tuple[list[Any], Tree]:
        leaves: list[Any] = []
        return leaves, self._flatten(tree, self.items, leaves, ())

    def _flatten(
        self, item: Any, is_leaf: Test, leaves: list[Any], inside: tuple[int, ...]
    ) -> Tree:
        if is_leaf(item):
            leaves.append(item)
            return LEAF
        kind = type(item)
        if isinstance(item, _CONTAINERS):
            keys, items = (tuple(item), item.values()) if isinstance(item, dict) else (None, item)
            children = tuple([self._flatten(child, is_leaf, leaves, inside) for child in items])
            if kind in PLAIN_CONTAINERS or not self.opens_objects:
                return Tree(kind, keys, children)
            return Tree(kind, keys, children, self.attributes_of(item, leaves))
        # A record may point back to one that holds it.
        if is_record(item) and self.opens_objects and id(item) not in inside:
            named, count, inside = contents(item), len(leaves), (*inside, id(item))
            children = tuple(
                [self._flatten(x, self.fields, leaves, inside) for x in named.values()]
            )
            # One that cannot be hashed is known by its fields, with or without arrays.
            if len(leaves) > count or (kind.__hash__ is None and len(inside) == 1):
                return Tree(kind, tuple(named), children, self.attributes_of(item, leaves))
        return Tree(kind, item)

    def attributes_of(self, item: Any, leaves: list[Any]) -> Any:
        kind = type(item)
        if not has_attributes(kind) and not isinstance(item, defaultdict):
            return None
        if kind.__dictoffset__ and vars(item) is item:
            return (("__dict__", _ITSELF),)
        stored, listed = attributes_of(item), contents(item) if is_record(item) else ()
        if isinstance(item, defaultdict):
            stored["default_factory"] = item.default_factory
        found: list[tuple[str, Tree | str]] = []
        for name, value in stored.items():
            if name in listed or isinstance(getattr(kind, name, None), cached_property):
                continue
            if isinstance(item, dict) and name in item and item[name] is value:
                found.append((name, _ITEM))
            elif self.attributes(value):
                leaves.append(value)
                found.append((name, LEAF))
            else:
                found.append((name, Tree(type(value), value)))
        return tuple(found)


def flatten(tree: Any, is_leaf: Test) -> tuple[list[Any], Tree]:
    """The attributes of a subclass of list, tuple or dict are carried along as they are."""
    return Leaves(is_leaf).flatten(tree)


def unflatten(tree: Tree, leaves: Iterable[Any]) -> Any:
    return _unflatten(tree, iter(leaves))


def _unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind is None:
        return next(leaves)
    if tree.children is None:
        return tree.static
    children = [_unflatten(child, leaves) for child in tree.children]
    if tree.attributes is not None:
        return _instance(tree, children, leaves)
    if issubclass(tree.kind, dict):
        mapping = tree.kind()
        mapping.update(zip(tree.static, children, strict=True))
        return mapping
    return tree.kind(*children) if hasattr(tree.kind, "_fields") else tree.kind(children)


def _instance(tree: Tree, children: list[Any], leaves: Iterator[Any]) -> Any:
    """Made without its constructor, whose arguments are unknown and whose work is done."""
    base: Any = next(
        b for b in (OrderedDict, dict, list, tuple, object) if issubclass(tree.kind, b)
    )
    item = base.__new__(tree.kind, children) if base is tuple else base.__new__(tree.kind)
    if base is list:
        list.extend(item, children)
    store = object.__setattr__ if base is object else getattr(base, "__setitem__", None)
    for key, child in zip(tree.static or (), children, strict=False):
        store(item, key, child)  # type: ignore[misc]
    for name, part in tree.attributes or ():
        if isinstance(part, Tree):
            object.__setattr__(item, name, _unflatten(part, leaves))
        else:
            object.__setattr__(item, name, item if part == _ITSELF else item[name])
    return item


def branches(tree: Tree) -> Iterator[Tree]:
    """`tree` and all that is below it."""
    yield tree
    for below in (*(tree.children or ()), *(part for _, part in tree.attributes or ())):
        if isinstance(below, Tree):
            yield from branches(below)


def tree_map(f: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """`f` applied to corresponding leaves of nested lists, tuples, dicts and dataclasses.

    None stays None. In a dataclass only arrays are leaves; the rest is taken from `tree`.
    """
    return _map(f, (tree, *others), "", in_record=False)


def _map(f: Callable[..., Any], items: tuple[Any, ...], path: str, in_record: bool) -> Any:
    first = items[0]
    if in_record and not flatten(first, is_array)[0]:
        return first
    opened = [contents(item) for item in items] if is_container(first) else items
    outlines = [_outline(item) for item in opened]
    if not any(outlines):
        return None if first is None else f(*items)
    if any(outline != outlines[0] for outline in outlines):
        found = " and ".join(outline or "a leaf" for outline in outlines)
        raise ArgumentError(
            f"tree_map: at {path or 'the top'}, the trees hold {found}. "
            "Pass trees of one structure."
        )
    keys = tuple(opened[0]) if isinstance(opened[0], dict) else None
    in_record = in_record or is_record(first)
    children = [
        _map(f, tuple(item[key] for item in opened), f"{path}[{key!r}]", in_record)
        for key in (range(len(first)) if keys is None else keys)
    ]
    attributes = Leaves(_never).attributes_of(first, [])
    return unflatten(Tree(type(first), keys, (LEAF,) * len(children), attributes), children)


def _outline(item: Any) -> str:
    if isinstance(item, dict):
        return f"keys {{{', '.join(sorted(map(repr, item)))}}}"
    return f"{len(item)} items" if isinstance(item, list | tuple) else ""


def sequence_of(count: int) -> Tree:
    return Tree(tuple, None, (LEAF,) * count)
