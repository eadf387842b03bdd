"""Inputs, in the forms that ops take."""

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import float16, float32, float64
from kernelry.engine.data.tables import listed
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.ops.creation import astype
from kernelry.ops.manipulation import reshape

Ints: TypeAlias = Sequence[int]
_Length = TypeVar("_Length", bound=Length)


def ints(given: Tensor | Ints) -> list[Length]:
    """The numbers of an input, or of the attribute that it was in an earlier opset."""
    return listed(given) if isinstance(given, Tensor) else list(given)


def per_axis(name: str, given: Sequence[_Length], count: int, default: _Length) -> list[_Length]:
    """`count` numbers, each `default` if none are given."""
    if given and len(given) != count:
        raise ModelError(f"{name} is {list(given)}, but needs {count} entries.")
    return list(given) or [default] * count


def wide(x: Tensor) -> Tensor:
    """`x` as floats in which sums can be taken."""
    return astype(x, float32 if x.dtype == float16 else x.dtype if x.dtype.kind == "f" else float64)


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """`vector` along axis 1 of `x`."""
    return reshape(vector, (x.shape[1], *[1] * (x.ndim - 2)))
