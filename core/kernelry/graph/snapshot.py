"""The state that a jitted function can reach, to tell when its plan is out of date.

For `net.layers = [dense]`, `dense.w = <tensor>` and `dense.rate = 0.1`, a snapshot of `net` has

    outline   id(net), ("layers",), (list, 1), id(dense), ("w", "rate"), "0.1", float32[3, 2]
    tensors   [dense.w]

The walk goes through classes and functions too, and follows only the attributes that their code
names. Of what a function closes over, it leaves out arrays and numbers, which are constants.
"""

import io
import logging
import pickle
import sys
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MappingView
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from operator import attrgetter, methodcaller
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from kernelry.engine.data.conversion import StandIn
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.storage import Absent
from kernelry.engine.data.tensor import Tensor
from kernelry.graph.arguments import is_foreign
from kernelry.graph.attributes import has_identity, in_slot, per_class, slots_of
from kernelry.graph.guards import Guards
from kernelry.graph.trees import ATOMS, LONG, is_record
from kernelry.graph.usage import CONSTRUCTORS, Author, author_of, usage_of

# Past this many values, running the function costs less than checking on it.
_MAX_VALUES = 20_000
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
_COLLECTIONS = (list, tuple, set, frozenset, deque, UserList, MappingView)
_CALLABLES = (FunctionType, MethodType, partial, type, ModuleType, attrgetter, methodcaller)
# Special methods that take no part in computing.
_INERT = (*CONSTRUCTORS, "__repr__", "__init_subclass__", "__annotate_func__")
_WRAPPERS = (MethodType, BuiltinMethodType, staticmethod, classmethod, property, type(cache(len)))
Held = Iterable[Any]


class Reach(NamedTuple):
    """The attributes that count. If `reflects`, code may compute names, so all of them do."""

    names: frozenset[str] = frozenset()
    reflects: bool = False

    def counts(self, name: str) -> bool:
        return self.reflects or name in self.names

    def widened(self, roots: list[Any]) -> tuple["Reach", "Snapshot"]:
        """With the names in all the code that can be reached from `roots`."""
        snapshot = Snapshot(roots, self)
        wider = Reach(self.names.union(*snapshot.names), self.reflects or snapshot.reflects)
        return (self, snapshot) if wider == self else wider.widened(roots)


class _Methods:
    """A class as the type of an instance, which is not constructed again."""

    def __init__(self, kind: type) -> None:
        self.kind = kind


_methods_of = per_class(_Methods)


class Snapshot:
    def __init__(self, roots: Iterable[Any], reach: Reach) -> None:
        self.outline: list[Any] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[Array] = []
        # The lists and dicts, objects' own among them.
        self.mutables: list[Any] = []
        self.guards = Guards()
        # What the functions that were met may read.
        self.names: list[frozenset[str]] = []
        self.reflects = False
        # The ids of tensors that a function closes over.
        self.constants: set[int] = set()
        # False if there is state that cannot be read, such as an iterator's, or too much of it.
        self.is_whole = True
        # Each object is held, so that no other can take its id.
        self.seen: dict[int, tuple[int, Any]] = {}
        self._reach = reach
        self._walk(list(roots))

    def _walk(self, pending: list[Any]) -> None:
        outline, seen = self.outline, self.seen
        while pending:
            item = pending.pop()
            kind = type(item)
            if kind in ATOMS:
                outline.append((kind, item))
            elif kind is float or kind is complex:
                outline.append(repr(item))  # tells 0.0 from -0.0, and equals for NaN
            elif id(item) in seen:
                outline.append(seen[id(item)][0])
            else:
                seen[id(item)] = len(seen), item
                pending += _reader(kind)(self, item)
            if len(outline) + len(pending) > _MAX_VALUES:
                self.is_whole = False
                return

    def _tensor(self, x: Tensor) -> Held:
        self.outline.append((type(x), self.guards.read(partial(getattr, x, "_storage")).spec))
        self.tensors.append(x)
        return ()

    def _array(self, array: Array) -> Held:
        self.outline.append((type(array), array.dtype.str, array.shape))
        if array.dtype.hasobject:
            self.guards.suffice = False
            return [array.tolist()]
        self.arrays.append(array)
        if type(array) is np.ndarray:  # spares it the import of numpy.ma
            return ()
        return [self.guards.read(partial(np.ma.getmask, array))]

    def _foreign(self, array: Any) -> Held:
        self.guards.suffice = False
        try:
            data = np.asarray(array)
        except Exception:  # each library has its own, as for an array on a device
            return self._unreadable(array)
        self.outline.append(type(array))
        return [data, *(self._stored(array) if _author(type(array)) is Author.USER else ())]

    def _collection(self, held: Any) -> Held:
        self.outline.append((type(held), len(held)))
        self.mutables += [held] if type(held) in (list, dict) else []
        values = self._each(held.values()) if isinstance(held, _MAPPINGS) else ()
        factory = [held.default_factory] if hasattr(type(held), "default_factory") else ()
        return [*self._each(held), *values, *factory, *self._stored(held)]

    def _each(self, collection: Collection[Any]) -> Held:
        items = self.guards.listed(collection)
        kinds = set(map(type, items))
        if len(kinds) != 1 or not kinds <= ATOMS:
            return items
        self.outline.append((kinds, items))  # a vocabulary counts as one value
        return ()

    def _object(self, item: Any) -> Held:
        kind: Any = type(item)
        by_attributes = kind is SimpleNamespace or (
            type(kind.__eq__) is FunctionType and _author(kind) is not Author.KNOWN
        )
        if has_identity(item) or kind.__hash__ is None:
            self.outline.append(id(item))
        elif by_attributes and not isinstance(item, int | float | str | bytes):
            self.outline.append(kind)
        else:  # a value, such as a dtype, a path or a member of an IntEnum
            self.outline.append((kind, repr(item)))
            if _author(kind) is not Author.USER:
                return ()
        return self._stored(item)

    def _stored(self, item: Any) -> list[Any]:
        """Its attributes, and its class."""
        kind = type(item)
        author = _author(kind)
        self.reflects |= author is Author.STRANGER
        # The code of a queue or a property is not read, so it is taken to use all that they store.
        # So does `tree_map` with a tree.
        is_tree = is_record(item) or isinstance(item, list | tuple | dict)
        counts = self._reach.counts if author is Author.USER and not is_tree else _always
        found = []
        if kind.__dictoffset__:
            self.mutables.append(self.guards.read(partial(vars, item)))
            found = self._named(self.mutables[-1], counts)
        for name, slot in slots_of(kind):
            found += [self.guards.read(partial(in_slot, slot, item))] if counts(name) else []
        return [*found, _methods_of(kind)] if author is Author.USER else found

    def _named(self, stored: Mapping[str, Any], counts: Callable[[str], bool]) -> list[Any]:
        names = tuple([name for name in self.guards.listed(stored) if counts(name)])
        self.outline.append(names)
        return [self.guards.read(partial(stored.get, name)) for name in names]

    def _class(self, kind: type, is_constructed: bool = True) -> Held:
        self.outline.append(id(kind))
        self.reflects |= _author(kind) is Author.STRANGER
        if _author(kind) is not Author.USER:
            return ()
        stored, reach = vars(kind), self._reach

        def counts(name: str) -> bool:
            if name in _INERT:
                return name in reach.names or (is_constructed and name in CONSTRUCTORS)
            if name.startswith("__"):  # Python calls these without their names
                return callable(stored[name]) or isinstance(stored[name], classmethod)
            return reach.counts(name) and name != "_abc_impl"

        bases = kind.__bases__ if is_constructed else map(_methods_of, kind.__bases__)
        return [*self._named(stored, counts), *bases]

    def _module(self, module: ModuleType) -> Held:
        self.outline.append(id(module))
        author = author_of(module.__name__)
        self.reflects |= author is Author.STRANGER
        names = self._reach.names
        return self._named(vars(module), names.__contains__) if author is Author.USER else ()

    def _function(self, f: FunctionType) -> Held:
        self.outline.append(id(f))
        code, scope = f.__code__, f.__globals__
        cells = zip(code.co_freevars, f.__closure__ or (), strict=True)
        reads = [partial(getattr, c, "cell_contents") for name, c in cells if name != "__class__"]
        author, held = author_of(scope.get("__name__", "")), []
        self.reflects |= author is Author.STRANGER
        if author is Author.USER:
            usage = usage_of(code)
            self.names.append(usage.attributes)
            self.reflects |= not all(_is_known(scope.get(name or "")) for name in usage.reflected)
            reads += [partial(scope.get, name) for name in usage.globals if name in scope]
            for name in usage.imports:  # which may be relative
                both = name, f"{scope.get('__package__')}.{name}".rstrip(".")
                reads += [partial(sys.modules.get, each) for each in both]
            defaults = (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values())
            held = [*filter(self._is_followed, defaults), *self._named(vars(f), self._reach.counts)]
        for read in reads:
            with suppress(ValueError):  # the cell is empty
                held += self._bound(read)
        return held

    def _bound(self, read: Callable[[], Any]) -> Held:
        """What a global or a cell holds, unless that is a constant."""
        value = read()
        if self._is_followed(value):
            return [self.guards.read(read)]
        if value is None or isinstance(value, list | dict):  # it may yet get an object
            self.guards.read(read)
            held = value.values() if isinstance(value, dict) else () if value is None else value
            (self.guards.count if len(held) > LONG else self.guards.listed)(held)
        return ()

    def _is_followed(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            self.constants.add(id(value))
            return False
        return _leads_to_state(value)

    def _partial(self, f: "partial[Any]") -> Held:
        self.outline.append(id(f))
        return filter(_leads_to_state, [f.func, *f.args, *self.guards.listed(f.keywords.values())])

    def _getter(self, getter: Any) -> Held:
        self.reflects = True
        return [repr(getter)]

    def _holder(self, item: Any) -> Held:
        """A method, a property or a wrapper such as jit's, in which only its function counts."""
        self.outline.append(getattr(item, "__name__", None))
        if not isinstance(item, MethodType | BuiltinMethodType):  # those are made at each use
            self.outline.append(id(item))
        parts = ("__self__", "__func__", "__wrapped__", "fget", "fset")
        return [getattr(item, name, None) for name in parts]

    def _random(self, generator: Any) -> Held:
        self.guards.suffice = False
        try:
            return [pickle.dumps(generator)]
        except NotImplementedError:  # the system's own has no state to show
            return self._unreadable(generator)

    def _unreadable(self, item: Any) -> Held:
        self.is_whole = False
        return ()


def _always(name: str) -> bool:
    return True


@per_class
def _author(kind: type) -> Author:
    is_namespace = issubclass(kind, SimpleNamespace) or kind.__name__ == "Namespace"
    return Author.USER if is_namespace else author_of(kind.__module__)


def _is_known(value: Any) -> bool:
    return isinstance(value, ModuleType) and author_of(value.__name__) is Author.KNOWN


def _leads_to_state(value: Any, depth: int = 6) -> bool:
    """Not so a list of numbers or NumPy arrays, in which a function may also take notes."""
    kind = type(value)
    if kind in ATOMS or kind is float or is_foreign(kind) or _is_known(value):
        return False
    if isinstance(value, Tensor):
        return not isinstance(value._storage, Absent)
    if isinstance(value, _CALLABLES) or _author(kind) is not Author.KNOWN:
        return True
    if not isinstance(value, (*_MAPPINGS, *_COLLECTIONS)):
        return callable(value) and hasattr(value, "__wrapped__")
    parts: Any = (value, value.values()) if isinstance(value, _MAPPINGS) else (value,)
    items = [item for part in parts for item in islice(part, 1 if len(part) > LONG else None)]
    return depth > 0 and any(_leads_to_state(item, depth - 1) for item in items)


@per_class
def _reader(kind: type) -> Callable[[Snapshot, Any], Held]:
    """What adds an instance to the outline, and returns the values that it holds."""
    readers: list[tuple[Any, Callable[[Snapshot, Any], Held]]] = [
        (Tensor, Snapshot._tensor),
        (StandIn, lambda _, x: [x._tensor]),
        (np.ndarray, Snapshot._array),
        (np.generic, lambda _, x: [np.asarray(x)]),
        ((*_MAPPINGS, *_COLLECTIONS), Snapshot._collection),
        (_Methods, lambda snapshot, x: snapshot._class(x.kind, is_constructed=False)),
        (type, Snapshot._class),
        (ModuleType, Snapshot._module),
        (FunctionType, Snapshot._function),
        (partial, Snapshot._partial),
        ((attrgetter, methodcaller), Snapshot._getter),
        (ref, lambda snapshot, reference: [snapshot.guards.read(reference)]),
        ((*_WRAPPERS, io.IOBase, logging.Logger, logging.LoggerAdapter), Snapshot._holder),
        ((Iterator, threading.local), Snapshot._unreadable),
    ]
    if reader := next((each for bases, each in readers if issubclass(kind, bases)), None):
        return reader
    if is_foreign(kind):
        return Snapshot._foreign
    home = kind.__module__ if _author(kind) is Author.KNOWN else ""
    if home.startswith(("random", "numpy.random")):
        return Snapshot._random
    return Snapshot._holder if home.startswith("kernelry") else Snapshot._object
