"""What is known of a tensor without its data."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeAlias

from typing_extensions import NamedTuple, TypeVar, override

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import DType

Shape: TypeAlias = tuple[Length, ...]
Attrs: TypeAlias = Mapping[str, Any]
# Input name to one operand, or to a tuple of them for a variadic input.
Inputs: TypeAlias = Mapping[str, Any]
_Length = TypeVar("_Length", bound=Length, default=Length, covariant=True)


class Spec(NamedTuple, Generic[_Length]):
    """A shape and a dtype. A `Spec[int]` has no free lengths."""

    shape: tuple[_Length, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> _Length | int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> _Length | int:
        """The bytes that its elements take."""
        return self.size * self.dtype.itemsize  # type: ignore[return-value]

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
