"""Inputs that ops take as Python numbers, and TF.js's rule for mixed dtypes."""

from kernelry.engine.errors import ModelError
from kernelry.engine.length_tensors import listed
from kernelry.engine.tensor import Tensor
from kernelry.formats.tfjs.nodes import narrowed
from kernelry.ops.promotion import cast


def ints(x: Tensor) -> list[int]:
    return listed(x) if x.dtype.kind == "i" else [int(each) for each in listed(x)]


def number(x: Tensor) -> float:
    value: float = x.numpy().item()
    return value


def pairs(x: Tensor) -> list[tuple[int, int]]:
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
    if data_format.startswith("NC") and x.ndim > 2 and parameter.shape == x.shape[1:2]:
        return parameter.reshape(parameter.size, *[1] * (x.ndim - 2))
    return parameter
