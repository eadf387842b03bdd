"""The state of the objects that a jitted function reads, to tell when its plan is out of date.

For `net.layers = [dense]`, `dense.w = <tensor>` and `dense.rate = 0.1`, a snapshot of `net` has

    outline   id(net), ("layers",), list, 1, id(dense), ("w", "rate"), float32[3, 2], float, "0.1"
    tensors   [dense.w]

The walk follows only attributes whose names are in the function's code, as `Reach` lists them.
"""

import io
import pickle
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property, partial, partialmethod
from types import FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import ref

import numpy as np

from kernelry.engine.conversion import StandIn
from kernelry.engine.dtypes import Array
from kernelry.engine.tensor import Tensor
from kernelry.engine.weak import exact_of
from kernelry.graph.arguments import is_foreign
from kernelry.graph.attributes import attributes_of, has_attributes, per_class

# Past this many values, running the function costs less than checking on it.
_MAX_VALUES = 20_000
ATOMS = frozenset({type(None), bool, int, str, bytes})
MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
SEQUENCES = (list, tuple, set, frozenset, deque, UserList)
CODE = (FunctionType, ModuleType, partial, partialmethod, property, cached_property)
_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"numpy", "kernelry"}


def is_library(module: Any) -> bool:
    """Whether the module of this name is one whose code reads no attributes of a user's."""
    return str(module).partition(".")[0] in _LIBRARIES


class Snapshot:
    """If `reflects`, the code may compute names, so every attribute of a user's object counts."""

    def __init__(self, roots: Iterable[Any], names: Container[str], reflects: bool) -> None:
        self.outline: list[Any] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[Array] = []
        # Functions and classes, which may read more.
        self.code: list[Any] = []
        # False if there is state that cannot be read, such as an iterator's, or too much of it.
        self.is_whole = True
        self._names, self._reflects = names, reflects
        # Each object is held, so that no other can take its id.
        self.seen: dict[int, tuple[int, Any]] = {}
        self._walk(list(roots)[::-1])

    def _walk(self, pending: list[Any]) -> None:
        outline, seen = self.outline, self.seen
        while pending:
            item = pending.pop()
            kind = type(item)
            if kind in ATOMS:
                outline.append((kind, item))
            elif kind is float or kind is complex:
                outline.append((kind, repr(item)))  # tells 0.0 from -0.0, and equals for NaN
            elif id(item) in seen:
                outline.append(seen[id(item)][0])
            else:
                seen[id(item)] = len(seen), item
                pending += _reader(kind)(self, item)
            if len(outline) + len(pending) > _MAX_VALUES:
                self.is_whole = False
                return

    def _tensor(self, x: Tensor) -> Iterable[Any]:
        self.outline.append((type(x), x._storage.spec))
        self.tensors.append(x)
        return ()

    def _array(self, array: Array) -> Iterable[Any]:
        self.outline.append((type(array), array.dtype.str, array.shape))
        if array.dtype.hasobject:
            return [array.tolist()]
        self.arrays.append(array)
        # A masked array has its mask there.
        return attributes_of(array).values() if has_attributes(type(array)) else ()

    def _foreign(self, array: Any) -> Iterable[Any]:
        try:
            return [np.asarray(array), *self._object(array)]
        except Exception:  # each library has its own, as for an array on a device
            return self._unreadable(array)

    def _mapping(self, mapping: Any) -> Iterable[Any]:
        self.outline.append((type(mapping), len(mapping)))
        return [*self._each(mapping), *self._each(mapping.values()), *self._stored(mapping)]

    def _sequence(self, sequence: Any) -> Iterable[Any]:
        self.outline.append((type(sequence), len(sequence)))
        return [*self._each(sequence), *self._stored(sequence)]

    def _each(self, items: Iterable[Any]) -> Iterable[Any]:
        listed = list(items)
        kinds = set(map(type, listed))
        if len(kinds) != 1 or not kinds <= ATOMS:
            return listed
        self.outline.append((kinds, listed))  # a vocabulary counts as one value
        return ()

    def _code(self, code: Any) -> Iterable[Any]:
        self.outline.append(id(code))
        self.code.append(code)
        return ()

    def _method(self, method: Any) -> Iterable[Any]:
        return [method.__func__, getattr(method, "__self__", None)]

    def _class(self, kind: type) -> Iterable[Any]:
        self._code(kind)
        if not is_users(kind):
            return ()
        stored = {
            name: value
            for name, value in vars(kind).items()
            if self._counts(name, value) and name != "_abc_impl"
        }
        self.outline.append(tuple(stored))
        return [*stored.values(), *filter(is_users, kind.__bases__)]

    def _counts(self, name: str, value: Any) -> bool:
        if name.startswith("__"):  # Python calls these without their names
            return callable(value) or isinstance(value, classmethod)
        return self._reflects or name in self._names

    def _object(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        if kind.__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
            self.outline.append(id(item))
        else:
            self.outline.append(kind if is_users(kind) and has_attributes(kind) else repr(item))
        return self._stored(item)

    def _stored(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        if not has_attributes(kind):
            return [kind] if is_users(kind) else ()
        stored = attributes_of(item)
        if not (self._reflects and is_users(kind)):
            # A decorator that is an object, such as jit, holds its function as __wrapped__.
            names = self._names
            stored = {k: v for k, v in stored.items() if k in names or k == "__wrapped__"}
        self.outline.append(tuple(stored))
        return [*stored.values(), kind] if is_users(kind) else stored.values()

    def _random(self, generator: Any) -> Iterable[Any]:
        try:
            return [pickle.dumps(generator)]
        except NotImplementedError:  # the system's own has no state to show
            return self._unreadable(generator)

    def _unreadable(self, item: Any) -> Iterable[Any]:
        self.is_whole = False
        return ()


@per_class
def is_users(kind: type) -> bool:
    is_namespace = issubclass(kind, SimpleNamespace) or kind.__name__ == "Namespace"
    return is_namespace or not is_library(kind.__module__)


@per_class
def _reader(kind: type) -> Callable[[Snapshot, Any], Iterable[Any]]:
    """What adds an instance to the outline, and returns the values that it holds."""
    readers: list[tuple[Any, Callable[[Snapshot, Any], Iterable[Any]]]] = [
        (Tensor, Snapshot._tensor),
        (StandIn, lambda _, x: [x._tensor]),
        (np.ndarray, Snapshot._array),
        (np.generic, lambda _, x: [np.asarray(x)]),
        (MAPPINGS, Snapshot._mapping),
        (SEQUENCES, Snapshot._sequence),
        (type, Snapshot._class),
        (CODE, Snapshot._code),
        ((MethodType, staticmethod, classmethod), Snapshot._method),
        (ref, lambda _, reference: [reference()]),
        (io.IOBase, Snapshot._object),
        (Iterator, Snapshot._unreadable),
    ]
    if kind.__module__.startswith(("random", "numpy.random")) and is_library(kind.__module__):
        return Snapshot._random
    other = Snapshot._foreign if is_foreign(kind) else Snapshot._object
    return next((reader for bases, reader in readers if issubclass(kind, bases)), other)


class State:
    """A snapshot that later changes do not reach."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._outline, self._seen = snapshot.outline, snapshot.seen
        self._storages = [exact_of(x)._storage for x in snapshot.tensors]
        self._contents = [bytearray(_bytes_of(array)) for array in snapshot.arrays]

    def changed_tensors(self, now: Snapshot) -> set[int] | None:
        """The places of those that have new data. None if anything else has changed."""
        if now.outline != self._outline:
            return None
        if now.arrays and self._contents != list(map(_bytes_of, now.arrays)):
            return None
        pairs = enumerate(zip(now.tensors, self._storages, strict=True))
        return {i for i, (x, storage) in pairs if exact_of(x)._storage is not storage}

    def holds_for(self, now: Snapshot) -> bool:
        return self.changed_tensors(now) == set()


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
