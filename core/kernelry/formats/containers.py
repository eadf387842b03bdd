"""Sequences and optionals, and the flat lists of tensors that stand for them in graphs.

A sequence's length, and whether an optional is empty, are known to the trace. An optional that has
an element is just that element.

    values      x           TensorSequence((a, b))      NOTHING
    tensors     x           a, b
    layout      "tensor"    2                           None
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, TypeAlias

from typing_extensions import override

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.program import Container

Layout: TypeAlias = tuple[Literal["tensor"] | int | None, ...]


@dataclass(frozen=True, eq=False)
class TensorSequence(Container):
    items: tuple[Tensor, ...]

    @override
    def __str__(self) -> str:
        return f"a sequence of {len(self.items)}"


class _Nothing(Container):
    @override
    def __str__(self) -> str:
        return "an empty optional"


NOTHING = _Nothing()


def flattened(names: Sequence[str], values: Sequence[Any]) -> tuple[list[Tensor], Layout | None]:
    """There is no layout if all the values are tensors."""
    if not any(isinstance(value, Container) for value in values):
        return [*values], None
    tensors: list[Tensor] = []
    layout: list[Any] = []
    for name, value in zip(names, values, strict=True):
        if isinstance(value, TensorSequence):
            tensors += value.items
            layout.append(len(value.items))
        elif value is NOTHING:
            layout.append(None)
        elif isinstance(value, Container):
            raise ModelError(f"The value {name!r} is {value}, which cannot leave the model.")
        else:
            tensors.append(value)
            layout.append("tensor")
    return tensors, (*layout,)


def regrouped(tensors: Sequence[Tensor], layout: Layout) -> list[Any]:
    rest = iter(tensors)
    return [
        next(rest)
        if n == "tensor"
        else NOTHING
        if n is None
        else TensorSequence((*islice(rest, n),))
        for n in layout
    ]


def flat_names(names: Sequence[str], layout: Layout) -> tuple[str, ...]:
    """One for each tensor."""
    return tuple(
        each
        for name, n in zip(names, layout, strict=True)
        for each in ([name] if n == "tensor" else (f"<{name}[{i}]>" for i in range(n or 0)))
    )
