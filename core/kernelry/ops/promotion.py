"""Bringing operands to one dtype."""

from typing import Any

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import PYTHON_DEFAULTS, PYTHON_NUMBERS, as_tensor, lend
from kernelry.engine.data.dims import Dim
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.spec import Inputs, each_input
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak, plain_cast
from kernelry.engine.errors import DTypeError

_WIDE = {narrow: wide for wide, narrow in PYTHON_DEFAULTS.items()}


def cast(x: Tensor, dtype: DType) -> Tensor:
    if type(x) is Weak:
        return fresh(x) if dtype is x.dtype else x.converted(dtype)
    return plain_cast(x, dtype)


def in_dtype(op: str, data: Any, x: Tensor, dtype: DType) -> Tensor:
    """`x`, which was made of `data`, in `dtype`. Python's floats are rounded once at most."""
    if (
        x.dtype is not dtype
        and x.dtype in _WIDE
        and (type(data) in PYTHON_NUMBERS or isinstance(data, list | tuple))
    ):
        direct = np.can_cast(x.dtype, dtype, "same_kind")
        x = as_tensor(op, data, dtype if direct else _WIDE[x.dtype])
    return cast(x, dtype)


def fresh(x: Tensor) -> Tensor:
    """`x` as a new object, for a result: assigning to it or disposing of it must leave `x`."""
    return Tensor(x._storage, x.device)


def promote(op: str, *operands: Any, inexact: bool = False) -> list[Tensor]:
    """The operands as tensors of one dtype, by NumPy's rules. Python numbers adapt to tensors."""
    given = [x if type(x) in PYTHON_NUMBERS else as_tensor(op, x) for x in operands]
    strong = {x.dtype for x in given if type(x) is Tensor}
    dtype = common_dtype(op, strong, [x for x in given if type(x) is not Tensor], inexact)
    return [
        in_dtype(op, data, x, dtype) if isinstance(x, Tensor) else as_tensor(op, x, dtype)
        for data, x in zip(operands, given, strict=True)
    ]


def common_dtype(op: str, strong: set[DType], numbers: list[Any], inexact: bool = False) -> DType:
    """The dtype for arrays of the `strong` dtypes together with Python `numbers`."""
    weak = [
        x.dtype.type(0).item() if type(x) is Weak else 0 if type(x) is Dim else x for x in numbers
    ]
    if not strong:
        dtype = as_tensor(op, weak).dtype
        return dtypes.float32 if inexact and dtype.kind not in "fc" else dtype
    dtype = np.result_type(*strong)
    if dtype.kind not in "fc" and (inexact or {float, complex} & set(map(type, weak))):
        dtype = np.result_type(dtype, dtypes.float32)
    return dtypes.as_dtype(op, np.result_type(dtype, *weak))


def promote_named(op: str, required: Inputs, **optional: Any) -> dict[str, Tensor]:
    """`promote` for the inputs of a kernel that computes a new array. None means absent."""
    present = {**required, **{name: x for name, x in optional.items() if x is not None}}
    kinds = {type(x) is Tensor and x._storage.spec.dtype.char for x in present.values()}
    if len(kinds) == 1 and False not in kinds:
        return present
    return dict(zip(present, promote(op, *(lend(op, x) for x in present.values())), strict=True))


def shared_dtype(op: str, inputs: Inputs, allowed: tuple[DType, ...]) -> DType:
    """For shape rules: the one dtype of all inputs."""
    found: list[DType] = list(dict.fromkeys(spec.dtype for spec in each_input(inputs)))
    if len(found) != 1:
        raise DTypeError(
            f"{op}: the kernel's inputs must share one dtype, but have "
            f"{', '.join(map(str, found))}. Convert with kr.astype."
        )
    dtypes.require_dtype(op, found[0], allowed)
    return found[0]
