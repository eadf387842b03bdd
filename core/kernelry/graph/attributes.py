"""What an object stores, read without running any code of its own."""

from collections.abc import Callable
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, TypeVar

Answer = TypeVar("Answer")


def per_class(f: Callable[[type], Answer]) -> Callable[[type], Answer]:
    """`f`, which remembers its answers."""
    return lru_cache(maxsize=1024)(f)


def attributes_of(item: Any) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots, by name."""
    found = dict(vars(item)) if type(item).__dictoffset__ else {}
    for name, slot in slots_of(type(item)):
        if (value := in_slot(slot, item)) is not slot:
            found[name] = value
    return found


def in_slot(slot: Any, item: Any) -> Any:
    """What `item` has in `slot`, or the slot itself if it is not set."""
    try:
        return slot.__get__(item)
    except AttributeError:
        return slot


def has_identity(item: Any) -> bool:
    """Whether it is equal to itself alone, so that a copy cannot stand for it."""
    kind: Any = type(item)
    return kind.__eq__ is object.__eq__


def has_attributes(kind: type) -> bool:
    return bool(kind.__dictoffset__ or slots_of(kind))


@per_class
def slots_of(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    ]
