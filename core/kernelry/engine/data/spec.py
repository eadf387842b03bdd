"""What is known of a tensor without its data."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from typing_extensions import override

from kernelry.engine.data.dtypes import DType

Shape: TypeAlias = tuple[int, ...]
Attrs: TypeAlias = Mapping[str, Any]
# Input name to one operand, or to a tuple of them for a variadic input.
Inputs: TypeAlias = Mapping[str, Any]


class Spec(NamedTuple):
    """A shape and a dtype."""

    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take."""
        return self.size * self.dtype.itemsize

    @override
    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def map_inputs(convert: Callable[[Any], Any], inputs: Inputs) -> dict[str, Any]:
    """`inputs` with each operand converted, those of variadic inputs too."""
    return {
        name: tuple(map(convert, given)) if type(given) is tuple else convert(given)
        for name, given in inputs.items()
    }


def each_input(inputs: Inputs) -> Iterator[Any]:
    """Every operand in `inputs`, in order."""
    for given in inputs.values():
        if type(given) is tuple:
            yield from given
        else:
            yield given
