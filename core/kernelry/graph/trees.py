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

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError
from kernelry.graph.attributes import attributes_of, has_attributes

Test = Callable[[Any], bool]
ARRAYS = (Tensor, np.ndarray, np.generic)
ATOMS = frozenset({type(None), bool, int, str, bytes})
# A longer container is judged by its first item.
LONG = 1024
_CONTAINERS = (list, tuple, dict)
# An attribute that is the dict itself, so that its items can be read as attributes.
_ITSELF = -1


class Tree(NamedTuple):
    """A structure without its leaves. Hashable if its static parts are."""

    kind: Any  # a type; None marks a leaf
    static: Any = None  # keys or field names, or a value that is neither a leaf nor a container
    children: "tuple[Tree, ...] | None" = None
    # What an instance stores beside its children, by name. A number is the child that it repeats.
    # If None, its constructor sets it up.
    attributes: "tuple[tuple[str, Tree | int], ...] | None" = None


LEAF = Tree(None)


def is_array(item: Any) -> bool:
    return isinstance(item, ARRAYS)


def is_plain_array(item: Any) -> bool:
    """Whether a tensor can stand for it: not so for text, or for a masked array."""
    if type(item) is np.ndarray or isinstance(item, np.generic):
        return item.dtype.kind in "biufc"
    return isinstance(item, Tensor)


def is_record(item: Any) -> bool:
    """Whether it is an instance of a dataclass. One that is also a dict counts as that."""
    return hasattr(type(item), "__dataclass_fields__") and not isinstance(item, _CONTAINERS)


def is_container(item: Any) -> bool:
    return isinstance(item, _CONTAINERS) or (is_record(item) and holds(item))


def contents(item: Any) -> Any:
    """A record's fields as a dict. Any other container is its own contents."""
    if not is_record(item):
        return item
    stored = attributes_of(item)
    return {field.name: stored[field.name] for field in fields(item) if field.name in stored}


def holds(root: Any, is_leaf: Test = is_plain_array) -> bool:
    """Whether there is a leaf at or below `root`."""
    pending, seen = [root], set()
    while pending:
        if is_leaf(item := pending.pop()):
            return True
        if id(item) not in seen and (isinstance(item, _CONTAINERS) or is_record(item)):
            seen.add(id(item))
            items = _values(contents(item))
            pending += () if _is_long_and_static(items) else items
    return False


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _is_long_and_static(items: Any) -> bool:
    return len(items) > LONG and type(next(iter(items))) in (str, int, float)


def _never(item: Any) -> bool:
    return False


class Leaves(NamedTuple):
    """Which values are leaves: in general, inside a record, and among a subclass's attributes."""

    items: Test
    fields: Test = is_plain_array
    attributes: Test = _never
    # The records and the instances of subclasses that are static as a whole.
    keeps: Test = _never
    # A graph's pickle of form 1 knows none.
    has_attributes: bool = True

    def flatten(self, tree: Any) -> tuple[list[Any], Tree]:
        flat = Flat(self, tree)
        return flat.leaves, flat.tree


class Flat:
    """`root` taken apart."""

    __slots__ = ("_inside", "_rules", "leaves", "opened", "statics", "tree")

    def __init__(self, rules: Leaves, root: Any) -> None:
        self._rules = rules
        self._inside: list[int] = []
        self.leaves: list[Any] = []
        # The records and instances with attributes that were taken apart.
        self.opened: list[Any] = []
        # What equality of trees does not tell all about: it may change, or hold 1 or 1.0.
        self.statics: list[Any] = []
        self.tree = self._flatten(root, rules.items)

    def _flatten(self, item: Any, is_leaf: Test) -> Tree:
        if is_leaf(item):
            self.leaves.append(item)
            return LEAF
        kind = type(item)
        if isinstance(item, _CONTAINERS):
            is_plain = kind in _CONTAINERS
            keys, items = (tuple(item), item.values()) if isinstance(item, dict) else (None, item)
            if (is_plain or not self._rules.keeps(item)) and not (
                self._inside and _is_long_and_static(items)
            ):
                if keys:
                    self.statics += [key for key in keys if type(key) is not str]
                children = tuple([self._flatten(child, is_leaf) for child in items])
                return Tree(kind, keys, children, None if is_plain else self._attributes(item))
        elif is_record(item) and self._opens(item):
            named = contents(item)
            self.opened.append(item)
            self._inside.append(id(item))
            children = tuple([self._flatten(x, self._rules.fields) for x in named.values()])
            self._inside.pop()
            return Tree(kind, tuple(named), children, self._attributes(item))
        if self._inside or kind not in ATOMS:
            self.statics.append(item)
        return Tree(kind, item)

    def _opens(self, record: Any) -> bool:
        # It may point back to one that holds it.
        if id(record) in self._inside or self._rules.keeps(record):
            return False
        # One that cannot be hashed is known by its fields, with or without arrays.
        is_loose = type(record).__hash__ is None and not self._inside
        return is_loose or holds(record, self._rules.fields)

    def _attributes(self, item: Any) -> Any:
        self.statics.append(type(item))
        found = extras(item) if self._rules.has_attributes else None
        if not found:
            return found
        if not is_record(item):
            self.opened.append(item)
        return tuple([(name, self._attribute(part)) for name, part in found])

    def _attribute(self, part: Tree | int) -> Tree | int:
        if isinstance(part, Tree):
            if self._rules.attributes(part.static):
                self.leaves.append(part.static)
                return LEAF
            self.statics.append(part.static)
        return part


def extras(item: Any) -> tuple[tuple[str, Tree | int], ...] | None:
    """The `attributes` of a container's Tree, with every value static."""
    kind = type(item)
    if not has_attributes(kind) and not isinstance(item, defaultdict):
        return None
    if kind.__dictoffset__ and vars(item) is item:
        return (("__dict__", _ITSELF),)
    stored, held = attributes_of(item), contents(item)
    if isinstance(item, defaultdict):
        stored["default_factory"] = item.default_factory
    if held is not item:
        stored = {name: value for name, value in stored.items() if name not in held}
    # Equal ints and texts are often one object by chance.
    places = {id(x): i for i, x in enumerate(_values(held)) if stored and type(x) not in ATOMS}
    return tuple(
        (name, places.get(id(value), Tree(type(value), value)))
        for name, value in stored.items()
        if not isinstance(getattr(kind, name, None), cached_property)
    )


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
    if tree.attributes is None:
        return _constructed(tree, children)
    item, derived = _bare(tree, children), _derived(tree, children)
    for name, part in tree.attributes:
        if isinstance(part, Tree):
            value = derived[name] if name in derived else _unflatten(part, leaves)
        else:
            value = item if part == _ITSELF else children[part]
        object.__setattr__(item, name, value)
    return item


def _constructed(tree: Tree, children: list[Any]) -> Any:
    if issubclass(tree.kind, dict):
        mapping = tree.kind()
        mapping.update(zip(tree.static, children, strict=True))
        return mapping
    return tree.kind(*children) if hasattr(tree.kind, "_fields") else tree.kind(children)


def _bare(tree: Tree, children: list[Any]) -> Any:
    """Made without its constructor, whose arguments are unknown and whose work is done."""
    base: Any = next(b for b in (OrderedDict, *_CONTAINERS, object) if issubclass(tree.kind, b))
    item = base.__new__(tree.kind, children) if base is tuple else base.__new__(tree.kind)
    if base is list:
        list.extend(item, children)
    elif base is not tuple:
        store = object.__setattr__ if base is object else base.__setitem__
        for key, child in zip(tree.static, children, strict=True):
            store(item, key, child)
    return item


def _derived(tree: Tree, children: list[Any]) -> dict[str, Any]:
    """The attributes that a constructor makes of the items, made anew."""
    parts = tree.attributes or () if issubclass(tree.kind, _CONTAINERS) else ()
    names = [name for name, part in parts if isinstance(part, Tree) and holds(part.static)]
    try:
        made = attributes_of(_constructed(tree, children)) if names else {}
    except TypeError:  # it takes other arguments
        return {}
    # A dict is constructed empty, so any other array that it has is only a default.
    own = set(map(id, children))
    is_new = (lambda x: id(x) in own) if issubclass(tree.kind, dict) else is_plain_array
    return {name: made[name] for name in names if holds(made.get(name), is_new)}


def tree_map(f: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """`f` applied to corresponding leaves of nested lists, tuples, dicts and dataclasses.

    None stays None. In a dataclass only arrays are leaves; the rest is taken from `tree`.
    """
    return _map(f, (tree, *others), "", in_record=False)


def _map(f: Callable[..., Any], items: tuple[Any, ...], path: str, in_record: bool) -> Any:
    first = items[0]
    if in_record and not holds(first):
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
    return unflatten(Tree(type(first), keys, (LEAF,) * len(children), extras(first)), children)


def _outline(item: Any) -> str:
    if isinstance(item, dict):
        return f"keys {{{', '.join(sorted(map(repr, item)))}}}"
    return f"{len(item)} items" if isinstance(item, list | tuple) else ""


def sequence_of(count: int) -> Tree:
    return Tree(tuple, None, (LEAF,) * count)
