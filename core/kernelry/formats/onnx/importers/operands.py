"""Inputs that ops take as Python numbers."""

from collections.abc import Sequence
from typing import TypeAlias

from kernelry.engine.errors import ModelError
from kernelry.engine.tensor import Tensor

Ints: TypeAlias = Sequence[int]


def ints(given: Tensor | Ints) -> list[int]:
    """The numbers of an input, or of the attribute that it was in an earlier opset."""
    return given.numpy().ravel().tolist() if isinstance(given, Tensor) else list(given)


def per_axis(name: str, given: Ints, count: int, default: int) -> list[int]:
    """`count` numbers, each `default` if none are given."""
    if given and len(given) != count:
        raise ModelError(f"{name} is {list(given)}, but needs {count} entries.")
    return list(given) or [default] * count
