"""What a function may read, judged from its code, and whose code that is.

`def f(self, x): return x * self.w * scale` uses the attribute `w` and the global `scale`. A log
that no code names, such as `self.history`, can change freely.
"""

import dis
import re
import sys
from enum import Enum
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
# Code with one of these names may read attributes that it does not name.
_REFLECTION = {
    *("vars", "dir", "eval", "__dict__", "__getattribute__", "__slots__"),
    *("attrgetter", "methodcaller", "getmembers", "fields", "asdict", "astuple"),
}
_BY_NAME = ("getattr", "setattr", "hasattr")
# An object, a constant name, perhaps a constant default, and the call.
_WRITTEN_OUT = re.compile(
    r"LOAD\w+( LOAD_ATTR)* LOAD_CONST( LOAD_CONST| LOAD_SMALL_INT)? (PRE)?CALL"
)
_KNOWN = (sys.stdlib_module_names - {"__main__"}) | {"numpy", "kernelry"}


class Author(Enum):
    USER = "its code is read"
    KNOWN = "Python, NumPy or kernelry, which read no attribute of a user's"
    STRANGER = "an installed package that does not use kernelry, and may read any attribute"


class Usage(NamedTuple):
    attributes: frozenset[str]
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    # The globals, or None for any other object, of which it reads an attribute by a computed name.
    reflected: frozenset[str | None]


def author_of(module: Any) -> Author:
    """Of the module with this name. An extension's class may have anything in place of one."""
    return _author(module) if isinstance(module, str) else Author.STRANGER


@lru_cache(maxsize=1024)
def _author(name: str) -> Author:
    if name.partition(".")[0] in _KNOWN:
        return Author.KNOWN
    contents = getattr(sys.modules.get(name), "__dict__", {})
    package = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None) or ""
    installed = "site-packages" in package or "dist-packages" in package
    if installed and not any(map(_is_kernelrys, list(contents.values()))):
        return Author.STRANGER
    return Author.USER


def _is_kernelrys(value: Any) -> bool:
    if isinstance(value, ModuleType):
        home = vars(value).get("__name__")
    else:
        home = value.__module__ if type(value) in (type, FunctionType) else None
    return isinstance(home, str) and home.partition(".")[0] == "kernelry"


@lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
    attributes, names, imports, reflected = set(_texts(code.co_consts)), [], [], set[str | None]()
    for i, step in enumerate(steps):
        if step.opname == "MATCH_CLASS":
            reflected.add(None)
        elif step.opcode not in dis.hasname:
            continue
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.append(step.argval)
        # A constructor sets every attribute, which says nothing about which are read.
        elif not (step.opname.startswith("STORE") and code.co_name in CONSTRUCTORS):
            attributes.add(step.argval)
        if step.argval in _REFLECTION:
            reflected.add(None)
        elif step.argval in _BY_NAME:
            reflected.update(_reflected(steps[i + 1 : i + 12]))
    # It may construct an object of a class that it does not name.
    if "type" in names or "__class__" in attributes or code.co_varnames[:1] == ("cls",):
        attributes.update(CONSTRUCTORS)
    for inner in (usage_of(each) for each in code.co_consts if isinstance(each, CodeType)):
        attributes |= inner.attributes
        names += inner.globals
        imports += inner.imports
        reflected |= inner.reflected
    return Usage(frozenset(attributes), (*dict.fromkeys(names),), (*imports,), frozenset(reflected))


def _texts(constants: tuple[Any, ...]) -> list[str]:
    nested = [text for each in constants if type(each) is tuple for text in _texts(each)]
    return nested + [each for each in constants if type(each) is str]


def _reflected(arguments: list[dis.Instruction]) -> list[str | None]:
    """For `getattr(a.b, name)`: nothing if the name is written out, else `a` if it is a global."""
    if _WRITTEN_OUT.match(" ".join(step.opname for step in arguments)):
        return []
    return [arguments[0].argval if arguments[0].opname == "LOAD_GLOBAL" else None]
