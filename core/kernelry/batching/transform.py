"""From a function of one example to a function of a batch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from kernelry.autodiff.alignment import aligned, outline
from kernelry.autodiff.sources import require_function
from kernelry.batching.batcher import Batcher
from kernelry.batching.operands import Operand, moved
from kernelry.engine.data.conversion import PYTHON_NUMBERS, as_tensor
from kernelry.engine.data.dims import Length
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, DTypeError, IndexingError, ShapeError
from kernelry.engine.execution.scope import intercept
from kernelry.graph.arguments import is_foreign
from kernelry.graph.nested.functions import names_of
from kernelry.graph.recording import leaving_outer_tensors_alone
from kernelry.graph.trees import Tree, flatten, is_array, is_container, is_record, unflatten


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`f`, applied to each slice of its arguments along `in_axes`, and stacked along `out_axes`.

    An axis is an int, or None for a value that all examples share. One axis serves all of a nested
    value, or the axes are nested like it; `in_axes` then has an entry for each positional argument.
    Keyword arguments are mapped along their first axis. `f` runs once, whatever the batch's size.
    """
    require_function("vmap", f)

    @functools.wraps(f, updated=())
    def over_batch(*args: Any, **kwargs: Any) -> Any:
        given, tree = flatten((args, kwargs), _is_argument)
        positional, keywords = tree.children or ()
        places = [*_axes("in_axes", in_axes, "args", positional), *_axes("", 0, "kwargs", keywords)]
        batches = {
            i: _batch(name, given[i], axis)
            for i, (name, axis) in enumerate(places)
            if axis is not None
        }
        size = _size({places[i][0]: x.shape[0] for i, x in batches.items()})
        batcher = Batcher(size)
        with leaving_outer_tensors_alone("vmap"), intercept(batcher):
            own = (
                batcher.tensor_of(Operand(batches[i], True)) if i in batches else _shared(x)
                for i, x in enumerate(given)
            )
            results, result_tree = _results(f, *unflatten(tree, own))
        pairs = zip(results, _axes("out_axes", out_axes, "result", result_tree), strict=True)
        return unflatten(result_tree, [_stacked(batcher, size, y, *place) for y, place in pairs])

    return over_batch


def _is_numeric(item: Any) -> bool:
    return is_array(item) or type(item) in PYTHON_NUMBERS


def _is_argument(item: Any) -> bool:
    """Also an object that cannot be mapped, so that asking for that is an error."""
    return not (item is None or isinstance(item, str) or is_container(item))


def _shared(leaf: Any) -> Any:
    """An array is one that the function can assign to without changing its caller's."""
    return as_tensor("vmap", leaf).copy() if is_array(leaf) else leaf


def _results(f: Callable[..., Any], args: Any, kwargs: Any) -> tuple[list[Any], Tree]:
    """Copies, so that the tensors that `f` has assigned to are gone when this returns."""
    leaves, tree = flatten(f(*args, **kwargs), _is_numeric)
    return [*map(_shared, leaves)], tree


def _axes(label: str, axes: Any, root: str, tree: Tree) -> Iterator[tuple[str, int | None]]:
    """The name and the axis of each leaf."""

    def misfit(part: Tree, found: Any) -> ArgumentError:
        return ArgumentError(
            f"vmap: {label} has {found!r} for {outline(part)} in the {root}. Give an int or None "
            "for all of it, or an entry for each of its items."
        )

    def is_whole(item: Any) -> bool:
        return not is_container(item) and not is_record(item)

    for name, axis in zip(names_of(tree, root), aligned(tree, axes, misfit, is_whole), strict=True):
        if axis is not None and (isinstance(axis, bool) or not hasattr(axis, "__index__")):
            raise ArgumentError(f"vmap: {label} has {axis!r} for {name}. Use an int or None.")
        yield name, None if axis is None else int(axis)


def _batch(name: str, leaf: Any, axis: int) -> Tensor:
    fix = "Pass it by position, with None in in_axes, if all examples share it."
    if not (_is_numeric(leaf) or is_foreign(leaf.__class__)):
        raise DTypeError(f"vmap: {name} is a {type(leaf).__name__}, and no array to map. {fix}")
    x = as_tensor("vmap", leaf)
    if not -x.ndim <= axis < x.ndim:
        raise IndexingError(f"vmap: {name} has shape {x.shape}, and no axis {axis} to map. {fix}")
    return moved(x, axis % x.ndim, 0)


def _size(lengths: dict[str, Length]) -> Length:
    if not lengths:
        raise ArgumentError("vmap: no array is mapped. Give in_axes an int for at least one.")
    first, *others = lengths.values()
    if any(length != first for length in others):
        found = ", ".join(f"{name}: {length}" for name, length in lengths.items())
        raise ShapeError(
            f"vmap: the mapped axes have the lengths {found}. Give them one length, or put None in "
            "in_axes for a value that all examples share."
        )
    return first


def _stacked(batcher: Batcher, size: Length, leaf: Any, name: str, axis: int | None) -> Any:
    y = batcher.operand_of(as_tensor("vmap", leaf))
    if axis is None:
        if y.varies:
            raise ArgumentError(
                f"vmap: out_axes has None for {name}, which differs between examples. Use an int."
            )
        return leaf
    rank = len(y.shape) + 1
    if not -rank <= axis < rank:
        raise IndexingError(
            f"vmap: out_axes has {axis} for {name}, which has shape {y.shape} in each example. "
            f"Use an axis from {-rank} to {rank - 1}."
        )
    return moved(y.whole(size), 0, axis % rank)
