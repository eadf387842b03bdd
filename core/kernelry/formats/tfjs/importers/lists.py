"""Tensor lists and tensor arrays.

An array has a handle, and a flow that orders its reads and writes. Here the flow is the array
itself, so the handle is not needed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kernelry.engine.data import dtypes
from kernelry.engine.data.dims import Length
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tables import shape_tensor
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.program import Container, described
from kernelry.formats.tfjs.importers.operands import ints
from kernelry.formats.tfjs.importers.slicing import pieces
from kernelry.formats.tfjs.importers.tensor_list import TensorList
from kernelry.formats.tfjs.nodes import DTYPES
from kernelry.formats.tfjs.registry import imports
from kernelry.graph.tracing import constant_storage
from kernelry.ops.creation import full, zeros
from kernelry.ops.manipulation import concat

_Declared = Sequence[Length | None] | None
_TYPED = {"element_dtype": DTYPES, "dtype": DTYPES}


class Handle(Container):
    """That of a tensor array."""


def _list(given: Any) -> TensorList:
    if not isinstance(given, TensorList):
        raise ModelError(
            f"it is given {described(given)} where it needs a tensor list, or the flow of an array."
        )
    return given


def _shape(given: Tensor | _Declared) -> Shape | None:
    """An element's shape, if all of it is known. A scalar stands for any rank."""
    if isinstance(given, Tensor):
        given = ints(given) if given.ndim and constant_storage(given) is not None else None
    known = tuple(n for n in given or () if n is not None and n >= 0)
    return known if given is not None and len(known) == len(given) else None


def _count(x: Tensor) -> Length:
    (count,) = ints(x)
    return count


def _length(items: Any) -> Tensor:
    return shape_tensor((_list(items).size,), dtypes.int32, ())


def _joined(items: TensorList) -> tuple[Tensor, Tensor]:
    """The elements end to end, and their lengths."""
    if items.written:
        parts = items.elements()
        return concat(parts), shape_tensor(tuple(x.shape[0] for x in parts), dtypes.int32)
    if items.size == 0 and items.is_blank:
        return zeros((0, *(items.declared or ())[1:]), dtype=items.dtype), zeros(0, dtype="int32")
    count, length, *rest = (rows := items.stacked()).shape
    return rows.reshape(count * length, *rest), full(count, int(length), dtype=dtypes.int32)


def _split(items: TensorList, x: Tensor, lengths: Tensor) -> TensorList:
    parts = pieces(x, ints(lengths), 0)
    return items.put(range(len(parts)), parts)


@imports("TensorListReserve", only=_TYPED)
def reserved(shape: Tensor, size: Tensor, *, element_dtype: DType) -> TensorList:
    return TensorList(element_dtype, _count(size), _shape(shape))


@imports("EmptyTensorList", only=_TYPED)
def empty(shape: Tensor, most: Tensor, *, element_dtype: DType) -> TensorList:
    return TensorList(element_dtype, 0, _shape(shape), grows=True)


@imports("TensorListScatter", "TensorListScatterV2")
def scattered(x: Tensor, indices: Tensor, shape: Tensor, size: Tensor | None = None) -> TensorList:
    count = -1 if size is None else _count(size)
    return TensorList(x.dtype, max(count, 0), x.shape[1:], count < 0).scatter(indices, x)


@imports("TensorListSetItem")
def with_item(
    items: Any, index: Tensor, item: Tensor, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList:
    grows = resize_if_index_out_of_bounds or _list(items).grows
    return replace(_list(items), grows=grows).set(index, item)


@imports("TensorListStack")
def stacked(items: Any, shape: Tensor, *, num_elements: int = -1) -> Tensor:
    if num_elements not in (-1, _list(items).size):
        raise ModelError(f"it expects {num_elements} elements, but is given {items}.")
    return _list(items).expecting(_shape(shape)).stacked()


@imports("TensorListPopBack", max_outputs=2)
def popped(items: Any, shape: Tensor) -> tuple[TensorList, Tensor]:
    last = _list(items).expecting(_shape(shape)).at(items.size - 1)
    return items.resized(items.size - 1), last


@imports("TensorListConcat", "TensorListConcatV2", max_outputs=2)
def list_joined(
    items: Any,
    shape: Tensor | None = None,
    leading_dims: Tensor | None = None,
    *,
    element_shape: _Declared = None,
) -> tuple[Tensor, Tensor]:
    return _joined(_list(items).expecting(_shape(element_shape if shape is None else shape)))


imports("TensorListFromTensor")(lambda x, shape: TensorList(x.dtype, 0).holding(x))
imports("TensorListGetItem")(lambda items, i, shape: _list(items).expecting(_shape(shape)).get(i))
imports("TensorListGather")(
    lambda items, indices, shape: _list(items).expecting(_shape(shape)).gather(indices)
)
imports("TensorListPushBack")(lambda items, item: _list(items).put([items.size], [item]))
imports("TensorListSplit")(lambda x, shape, lengths: _split(TensorList(x.dtype, 0), x, lengths))
imports("TensorListResize")(lambda items, size: _list(items).resized(_count(size)))
imports("TensorListLength")(lambda items: _length(items))


@imports("TensorArrayV3", only=_TYPED, max_outputs=2)
def array(
    size: Tensor, *, dtype: DType, element_shape: _Declared = None, dynamic_size: bool = False
) -> tuple[Handle, TensorList]:
    return Handle(), TensorList(dtype, _count(size), _shape(element_shape), dynamic_size)


@imports("TensorArrayGatherV3")
def gathered(
    handle: Handle, indices: Tensor, flow: Any, *, element_shape: _Declared = None
) -> Tensor:
    return _list(flow).expecting(_shape(element_shape)).gather(indices)


@imports("TensorArrayConcatV3", max_outputs=2)
def array_joined(
    handle: Handle, flow: Any, *, element_shape_except0: _Declared = None
) -> tuple[Tensor, Tensor]:
    rest = _shape(element_shape_except0) if _list(flow).size == 0 else None
    return _joined(flow.expecting(None if rest is None else (0, *rest)))


imports("TensorArrayWriteV3")(lambda handle, index, item, flow: _list(flow).set(index, item))
imports("TensorArrayReadV3")(lambda handle, index, flow: _list(flow).get(index))
imports("TensorArrayScatterV3")(lambda handle, indices, x, flow: _list(flow).scatter(indices, x))
imports("TensorArraySplitV3")(lambda handle, x, lengths, flow: _split(_list(flow), x, lengths))
imports("TensorArraySizeV3")(lambda handle, flow: _length(flow))
imports("TensorArrayCloseV3")(lambda handle: handle)
