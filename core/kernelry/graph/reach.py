"""What a function can reach, judged from its code: attribute names, and objects it closes over.

For `lambda x: net(x)`, the object is `net`, and the names are those in `Net.__call__` and in all
that this calls. A log that none of them names, such as `net.history`, can change freely.
"""

import dis
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, partialmethod
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from kernelry.engine.storage import Absent
from kernelry.engine.tensor import Tensor
from kernelry.graph.arguments import is_foreign
from kernelry.graph.attributes import has_attributes
from kernelry.graph.snapshot import CODE, Snapshot, is_library, is_users
from kernelry.graph.trees import PLAIN_CONTAINERS

# Code with one of these names may read attributes that it does not name.
_REFLECTION = {
    *("getattr", "setattr", "vars", "dir", "eval", "__dict__", "__getattribute__", "__slots__"),
    *("attrgetter", "getmembers", "fields", "asdict", "astuple"),
}
# A large library is not read to its end, and is taken to reflect.
_MAX_VALUES = 5000


@dataclass(frozen=True)
class Reach:
    names: frozenset[str] = frozenset()
    objects: tuple[Any, ...] = ()
    # The ids of tensors that are closed over themselves, and so are constants.
    constants: frozenset[int] = frozenset()

    @cached_property
    def reflects(self) -> bool:
        return not self.names.isdisjoint(_REFLECTION)

    def snapshot(self, roots: Iterable[Any]) -> Snapshot:
        return Snapshot(roots, self.names, self.reflects)

    @staticmethod
    def of(f: Any, arguments: Sequence[Any], known: "Reach") -> "Reach":
        """For `f` with these static arguments. It has at least the names that are `known`."""
        survey = _Survey(known.names)
        survey.close_over([f])
        while True:
            size = len(survey.names), len(survey.seen)
            reach = Reach(frozenset(survey.names), (*survey.objects,), frozenset(survey.constants))
            survey.close_over(reach.snapshot([*arguments, *reach.objects]).code, watch=False)
            survey.close_over(value for module in survey.modules for value in survey.named(module))
            if size == (len(survey.names), len(survey.seen)):
                return reach


class _Survey:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)
        self.objects: list[Any] = []
        self.modules: list[ModuleType] = []
        self.constants: set[int] = set()
        self.seen: dict[int, Any] = {}

    def close_over(self, values: Iterable[Any], watch: bool = True) -> None:
        """Unless `watch`, they are code that a snapshot already includes."""
        pending = [value for value in values if watch or not isinstance(value, type)]
        while pending and len(self.seen) < _MAX_VALUES:
            value = pending.pop()
            if id(value) not in self.seen:
                self.seen[id(value)] = value
                pending += self._held_by(value)
        if pending:
            self.names.add("getattr")

    def named(self, module: ModuleType) -> list[Any]:
        return [value for name, value in list(vars(module).items()) if name in self.names]

    def _held_by(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if isinstance(value, Tensor):
            self.constants.add(id(value))
        elif kind is FunctionType:
            return self._read_by(value)
        elif kind is MethodType:
            return [value.__func__, value.__self__]
        elif isinstance(value, partial | partialmethod):
            return [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, ModuleType):
            self.modules += [] if is_library(value.__name__) else [value]
        elif isinstance(value, CODE):
            return [getattr(value, name, None) for name in ("fget", "fset", "func")]
        elif isinstance(value, list | tuple | dict) and not is_users(kind):
            items = list(value.values() if isinstance(value, dict) else value)
            if not any(isinstance(x, Tensor) and not isinstance(x._storage, Absent) for x in items):
                return [x for x in items if type(x) in PLAIN_CONTAINERS or has_attributes(type(x))]
            self.objects.append(value)
        elif isinstance(value, type):
            self.objects += [] if is_library(value.__module__) else [value]
        elif is_users(kind) and not is_foreign(kind):
            self.objects.append(value)
        elif callable(value):
            return [getattr(value, "__wrapped__", None)]
        return ()

    def _read_by(self, f: FunctionType) -> Iterator[Any]:
        for cell in f.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield cell.cell_contents
        if not is_library(f.__globals__.get("__name__")):
            names = _names_in(f.__code__)
            self.names |= names
            yield from (f.__globals__[name] for name in sorted(names) if name in f.__globals__)
            yield from (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values())


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    names = set(code.co_names)
    if code.co_name in ("__init__", "__post_init__"):
        # It sets every attribute, which says nothing about which are read.
        names = {step.argval for step in dis.get_instructions(code) if _loads_by_name(step)}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
        elif isinstance(constant, tuple):  # the keywords of a class pattern, for one
            names.update(each for each in constant if isinstance(each, str))
    return frozenset(names)


def _loads_by_name(step: dis.Instruction) -> bool:
    return step.opcode in dis.hasname and not step.opname.startswith("STORE")
