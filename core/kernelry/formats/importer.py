"""The function over ops that stands for a format's operator, and what it declares."""

import inspect
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from kernelry.engine.lazy import lazy

Function = TypeVar("Function", bound=Callable[..., Any])
# An importer that has this parameter is told how many outputs its node has.
_OUTPUT_COUNT = "output_count"
# One that has this is given a key, which its node's attribute `seed` bears on.
_RANDOM_KEY = "random_key"


@dataclass(frozen=True)
class Importer:
    """Takes a node's inputs by position (None if absent) and its attributes by keyword.

    The signature is the declaration: a node with any other attribute is refused.
    With `like`, its `**attrs` stands for that function's attributes. A class is for attributes
    that hold weights: it takes those, as arrays, once at load, and its instance takes the inputs.
    """

    function: Callable[..., Any]
    only: Mapping[str, Container[Any]]
    max_outputs: int | None
    like: Callable[..., Any] | None = None
    # Whether it is a user's.
    supplied: bool = False

    @property
    def is_class(self) -> bool:
        return isinstance(self.function, type)

    @lazy
    def _parameters(self) -> list[inspect.Parameter]:
        own = list(inspect.signature(self.function).parameters.values())
        if self.is_class:
            own = [*inspect.signature(vars(self.function)["__call__"]).parameters.values(), *own][
                1:
            ]
        if self.like is None:
            return own
        shared = inspect.signature(self.like).parameters.values()
        return own[:-1] + [p for p in shared if p.kind is p.KEYWORD_ONLY]

    @lazy
    def keywords(self) -> dict[str, inspect.Parameter]:
        """The attributes that it takes."""
        named = (p for p in self._parameters if p.kind is p.KEYWORD_ONLY)
        return {p.name: p for p in named if p.name not in (_OUTPUT_COUNT, _RANDOM_KEY)}

    @lazy
    def is_random(self) -> bool:
        return any(p.name == _RANDOM_KEY for p in self._parameters)

    def objections(
        self, inputs: Sequence[str], outputs: Sequence[str], attrs: Mapping[str, Any]
    ) -> Iterator[str]:
        """What is unsupported about such a node, in words that follow the operator's name."""
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters)
        for name, value in attrs.items():
            if name not in self.keywords and not takes_any:
                yield f"with the attribute {name}"
            elif name in self.only and not (
                isinstance(value, Hashable) and value in self.only[name]
            ):
                yield f"with {name}={value!r}"
        for name, parameter in self.keywords.items():
            if parameter.default is parameter.empty and name not in attrs:
                yield f"without the attribute {name}"
        positional = [p for p in self._parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        variadic = any(p.kind is p.VAR_POSITIONAL for p in self._parameters)
        required = sum(p.default is p.empty for p in positional)
        if len(inputs) < required or not all(inputs[:required]):
            yield "with an input missing"
        if len(inputs) > len(positional) and not variadic:
            yield f"with {len(inputs)} inputs"
        if self.max_outputs is not None and any(outputs[self.max_outputs :]):
            yield f"with {len(outputs)} outputs"

    def bind(self, outputs: Sequence[str]) -> Callable[..., Any]:
        if any(p.name == _OUTPUT_COUNT for p in self._parameters):
            return partial(self.function, output_count=len(outputs))
        return self.function
