"""Ops that pass tensors on, describe them, or make new ones."""

from typing import Any

from kernelry.engine.data import dtypes
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.tables import shape_tensor
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.tfjs.importers.operands import as_declared, ints, matched, number
from kernelry.formats.tfjs.nodes import DTYPES
from kernelry.formats.tfjs.registry import imports
from kernelry.ops.arrangement import broadcast_shapes
from kernelry.ops.creation import arange, asarray, full, linspace
from kernelry.ops.dynamic_indexing import one_hot
from kernelry.ops.elementwise import where
from kernelry.ops.manipulation import broadcast_to
from kernelry.ops.promotion import cast
from kernelry.ops.stop_gradient import held_constant


# TF.js skips fake quantization, and checks and messages are not part of a result.
@imports("Identity", "Snapshot", "PlaceholderWithDefault", "CheckNumerics", "PreventGradient")
@imports("FakeQuantWithMinMaxVars", "Print", "EnsureShape")
def identity(x: Tensor, *ignored: Tensor) -> Tensor:
    return x


imports("StopGradient")(lambda x: held_constant(x) if x.dtype.kind in "fc" else x)


@imports("IdentityN", max_outputs=None)
def identities(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


def _int32(values: Any) -> Tensor:
    return asarray(values, dtypes.int32)


imports("Shape")(lambda x: shape_tensor(x.shape, dtypes.int32))
imports("ShapeN", max_outputs=None)(
    lambda *tensors: tuple(shape_tensor(x.shape, dtypes.int32) for x in tensors)
)
imports("Size")(lambda x: shape_tensor((x.size,), dtypes.int32).reshape(()))
imports("Rank")(lambda x: _int32(x.ndim))
imports("BroadcastArgs")(lambda a, b: _int32(broadcast_shapes(ints(a), ints(b))))
imports("OnesLike")(lambda x: full(x.shape, 1, dtype=x.dtype))
imports("ZerosLike")(lambda x: full(x.shape, 0, dtype=x.dtype))


@imports("Cast", only={"DstT": DTYPES})
def converted(x: Tensor, *, DstT: DType) -> Tensor:
    return cast(x.real if x.dtype.kind == "c" and DstT.kind in "fi" else x, DstT)


@imports("Fill")
def filled(shape: Tensor, value: Tensor, *, T: DType | None = None) -> Tensor:
    return broadcast_to(as_declared(value.reshape(()), T), ints(shape))


def _import_constant(op: str, value: int) -> None:
    @imports(op, only={"T": DTYPES})
    def constant(shape: Tensor, *, T: DType = dtypes.float32) -> Tensor:
        return full(ints(shape), value, dtype=T)


_import_constant("Ones", 1)
_import_constant("Zeros", 0)


@imports("Range")
def number_range(start: Tensor, stop: Tensor, step: Tensor, *, Tidx: DType | None = None) -> Tensor:
    bounds = matched(start, stop, step)
    numbers = [ints(x.reshape(()))[0] if x.dtype.kind == "i" else number(x) for x in bounds]
    return as_declared(arange(*numbers, dtype=bounds[0].dtype), Tidx)


@imports("LinSpace")
def evenly_spaced(start: Tensor, stop: Tensor, count: Tensor) -> Tensor:
    return linspace(number(start), number(stop), int(number(count)), dtype=dtypes.float32)


@imports("OneHot")
def one_hot_of_values(
    indices: Tensor,
    depth: Tensor,
    on: Tensor,
    off: Tensor,
    *,
    axis: int = -1,
    T: DType | None = None,
) -> Tensor:
    if number(depth) < 0:
        raise ModelError(f"depth is {number(depth)}, but must be 0 or more.")
    hits = one_hot(indices, int(number(depth)), dtype=dtypes.bool_, axis=axis)
    return where(hits, *(as_declared(each.reshape(()), T) for each in matched(on, off)))
