"""Sequences and optionals. The trace knows their structure, so only their tensors reach a graph."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from kernelry.engine.data.dtypes import int64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import IndexingError, ModelError
from kernelry.formats.containers import NOTHING, TensorSequence
from kernelry.formats.limits import count_steps, refuse_many_outputs, shared_steps
from kernelry.formats.onnx.importers.operands import ints
from kernelry.formats.onnx.registry import imports
from kernelry.formats.onnx.subgraphs import Body
from kernelry.formats.program import described
from kernelry.ops.arguments import normalize_axis
from kernelry.ops.arrangement import stack, unstack
from kernelry.ops.creation import asarray
from kernelry.ops.manipulation import concat


def _items(sequence: Any) -> tuple[Tensor, ...]:
    if not isinstance(sequence, TensorSequence):
        raise ModelError(f"it needs a sequence, and is given {described(sequence)}.")
    return sequence.items


def _checked(items: Iterable[Any]) -> TensorSequence:
    items = (*items,)
    for x in items:
        if not isinstance(x, Tensor) or x.dtype != items[0].dtype:
            raise ModelError(
                f"a sequence holds tensors of one dtype, but {described(x)} is to join "
                f"{described(items[0])}."
            )
    return TensorSequence(items)


def _place(position: Tensor, length: int, last: int) -> int:
    (place,) = map(int, ints(position))
    if not -length <= place <= last:
        raise IndexingError(f"position {place} is out of range for a sequence of {length}.")
    return place + length if place < 0 else place


@imports("SequenceEmpty", since=11)
def empty(*, dtype: int = 1) -> TensorSequence:
    return TensorSequence(())


@imports("SequenceConstruct", since=11)
def construct(first: Tensor, *others: Tensor) -> TensorSequence:
    return _checked((first, *others))


@imports("SequenceLength", since=11)
def length(sequence: TensorSequence) -> Tensor:
    return asarray(len(_items(sequence)), int64)


@imports("SequenceAt", since=11)
def at(sequence: TensorSequence, position: Tensor) -> Tensor:
    items = _items(sequence)
    return items[_place(position, len(items), len(items) - 1)]


@imports("SequenceInsert", since=11)
def insert(sequence: TensorSequence, x: Tensor, position: Tensor | None = None) -> TensorSequence:
    items = _items(sequence)
    _checked((*items[:1], x))
    place = len(items) if position is None else _place(position, len(items), len(items))
    return TensorSequence((*items[:place], x, *items[place:]))


@imports("SequenceErase", since=11)
def erase(sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    items = _items(sequence)
    place = _place(asarray(-1) if position is None else position, len(items), len(items) - 1)
    return TensorSequence(items[:place] + items[place + 1 :])


@imports("SplitToSequence", since=11)
def split(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = normalize_axis("SplitToSequence", axis, x.ndim)
    total, sizes = x.shape[axis], [1] if split is None else ints(split)
    if split is None or split.ndim == 0:
        if (size := sizes[0]) < 1:
            raise ModelError(f"split is {size}, but a part needs a length of 1 or more.")
        refuse_many_outputs(parts := (total + size - 1) // size)
        ends = [*(i * size for i in range(parts)), total]
    elif sum(sizes) != total or any(size < 0 for size in sizes):
        raise ModelError(f"axis {axis} of x {x.shape} does not split into parts of {sizes}.")
    else:
        ends = [0, *accumulate(sizes)]
    # The standard ignores keepdims if there is a split. ONNX Runtime does not for a scalar, and
    # PyTorch exports `unbind` so.
    if not keepdims and (split is None or (split.ndim == 0 and sizes[0] == 1)):
        return TensorSequence((*unstack(x, axis=axis),))
    return TensorSequence(tuple(x[*[slice(None)] * axis, a:b] for a, b in pairwise(ends)))


@imports("ConcatFromSequence", since=11)
def join(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    if not (items := _items(sequence)):
        raise ModelError("its sequence is empty, and so has no shape to join.")
    return stack(items, axis=axis) if new_axis else concat(items, axis=axis)


@imports("SequenceMap", since=17, max_outputs=None)
@shared_steps()
def for_each(sequence: TensorSequence, *others: Any, body: Body) -> list[TensorSequence]:
    """Tensors among the `others` go to every call."""
    count = len(_items(sequence))
    columns = [[x] * count if isinstance(x, Tensor) else _items(x) for x in (sequence, *others)]
    if any(len(column) != count for column in columns):
        raise ModelError(f"its sequences differ in length: {[*map(len, columns)]}.")
    count_steps(count)
    rows = [body(*given) for given in zip(*columns, strict=True)]
    return [_checked(row[i] for row in rows) for i in range(len(body.outputs))]


@imports("Optional", since=15)
def optional(x: Any = None, *, type: str = "") -> Any:
    return NOTHING if x is None else x


@imports("OptionalHasElement", since=15)
def has_element(x: Any = None) -> Tensor:
    return asarray(x is not None and x is not NOTHING)


@imports("OptionalGetElement", since=15)
def get_element(x: Any) -> Any:
    if x is NOTHING:
        raise ModelError("its optional is empty. Pass a value for it.")
    return x
