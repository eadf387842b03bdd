"""Names of built-in ops that a user's program may have taken before they were built in.

    GELU = NewName("Gelu")      GELU == "Gelu", and both mean the built-in op
    register_op("Gelu", ...)    GELU != "Gelu": the text means the user's op, GELU the built-in one

Kernels, routes and nodes hold their op's own name object, so all that was made before keeps its
meaning. Code that calls such a built-in op must pass the object too, and not the text.
"""

from typing import Any

from typing_extensions import override

_names: dict[str, "NewName"] = {}


class NewName(str):
    is_shadowed = False

    def __new__(cls, text: str) -> "NewName":
        return _names.setdefault(text, super().__new__(cls, text))

    @override
    def __eq__(self, other: object) -> bool:
        return self is other if self.is_shadowed else str.__eq__(self, other)

    @override
    def __ne__(self, other: object) -> bool:
        return self is not other if self.is_shadowed else str.__ne__(self, other)

    __hash__ = str.__hash__

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return NewName, (str(self),)


def built_in_name(name: str) -> NewName | None:
    """The new name with this text, if there is one."""
    return _names.get(str(name))
