"""Inputs as ops need them: as Python numbers, in one dtype, along the channels, or in range."""

from typing import Any

from kernelry.engine.data import dtypes
from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.tables import listed
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.program import described
from kernelry.formats.tfjs.nodes import narrowed
from kernelry.graph.tracing import constant_storage
from kernelry.ops.elementwise import where
from kernelry.ops.promotion import cast

LAYOUTS = ("NWC", "NHWC", "NDHWC", "NCW", "NCHW", "NCDHW")


def ints(x: Tensor) -> list[Length]:
    return listed(x) if x.dtype.kind == "i" else [int(each) for each in listed(x)]


def number(x: Tensor) -> float:
    value: float = x.numpy().item()
    return value


def known_integer(x: Any) -> Length | None:
    """Its value, if it is an integer scalar that follows from constants and shapes."""
    is_scalar = isinstance(x, Tensor) and x.dtype.kind == "i" and not x.ndim
    return ints(x)[0] if is_scalar and constant_storage(x) is not None else None


def truth(predicate: Any) -> Tensor:
    if not isinstance(predicate, Tensor) or predicate.size != 1:
        raise ModelError(f"its predicate is {described(predicate)}, but must be one value.")
    return cast(predicate.reshape(()) if predicate.ndim else predicate, dtypes.bool_)


def holds(predicate: Any) -> bool:
    return bool(number(truth(predicate)))


def pairs(x: Tensor) -> list[tuple[Length, Length]]:
    flat = ints(x)
    if len(flat) % 2 or min(flat, default=0) < 0:
        raise ModelError(f"{x.numpy().tolist()} must be [before, after] pairs of 0 or more.")
    return list(zip(flat[::2], flat[1::2], strict=True))


def matched(*tensors: Tensor) -> list[Tensor]:
    """In the widest of their dtypes, where an int32 with a float32 is a float32."""
    widest = max((narrowed(x.dtype) for x in tensors), key=lambda dtype: "bifc".index(dtype.kind))
    return [cast(x, widest) for x in tensors]


def along_channels(parameter: Tensor, x: Tensor, data_format: str) -> Tensor:
    """A 1-D parameter, shaped to broadcast along the channels of `x`."""
    if not data_format.startswith("NC") or x.ndim <= 2 or parameter.ndim != 1:
        return parameter
    if parameter.size not in (1, x.shape[1]):
        raise ModelError(
            f"a parameter {parameter.shape} does not fit the channels of x {x.shape} in "
            f"{data_format}. If the channels come last, data_format must say so."
        )
    return parameter.reshape(parameter.size, *[1] * (x.ndim - 2))


def as_declared(y: Tensor, declared: DType | str | None) -> Tensor:
    """In the type that an attribute names, if that is one of a tensor's."""
    return y if declared is None or isinstance(declared, str) else cast(y, declared)


def within(indices: Tensor, lengths: Any, total: Length) -> Tensor:
    """An index out of its own range must not land in a neighbour's, so it is sent past them all."""
    return where((indices < 0) | (indices >= lengths), total, cast(indices, dtypes.int64))


def from_start(indices: Tensor) -> Tensor:
    """A negative index would count from the end, so it is sent past any end."""
    if indices.dtype.kind != "i":
        raise ModelError(f"its indices are {described(indices)}, but must be integers.")
    return where(indices < 0, 2**31 - 1, indices)
