"""Checks on the axes, shapes and numbers that ops are given."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from kernelry.engine.data.dims import Dim, Length, integer
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, IndexingError, ShapeError, TraceError, choices

# Generated code may hold a position or a step along one axis in 32 bits.
MAX_STEP = 2**31 - 1


def integers(op: str, name: str, given: Any) -> tuple[Length, ...]:
    """One int or a sequence of them, as a tuple."""
    several = isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0
    try:
        return tuple(map(integer, given if several else [given]))
    except TypeError as error:
        if type(error) is not TypeError:
            raise
        raise ArgumentError(f"{op}: {name} is {given!r}. Use an int or a tuple of ints.") from None


def real_number(op: str, name: str, given: Any) -> float:
    if type(given) is float:
        return given
    is_0d = isinstance(given, Tensor | np.ndarray) and given.ndim == 0
    if isinstance(given, numbers.Real) or (is_0d and given.dtype.kind in "biuf"):
        with suppress(OverflowError):
            # Through NumPy, so that a tensor which is being differentiated is refused.
            return float(np.asarray(given) if is_0d else given)
    raise ArgumentError(f"{op}: {name} is {given!r}. Use one real number.")


def require_float(op: str, name: str, given: Any) -> None:
    """For shape rules: a number attribute is a Python float."""
    if not isinstance(given, float):
        require_canonical(op, name, given, real_number(op, name, given))


def require_bool(op: str, name: str, given: Any) -> bool:
    if not isinstance(given, bool | np.bool_):
        raise ArgumentError(f"{op}: {name} is {given!r}. Pass True or False.")
    return bool(given)


def one_of(op: str, name: str, given: Any, valid: Iterable[str]) -> str:
    if not isinstance(given, str) or given not in valid:
        raise ArgumentError(f"{op}: unknown {name} {given!r}. {choices(given, valid)}")
    return given


def normalize_axes(op: str, given: Any, ndim: int) -> tuple[int, ...]:
    """Distinct non-negative axes, in the order given."""
    if type(given) is int and -ndim <= given < ndim:
        return (given % ndim,)
    axes = tuple(map(int, integers(op, "axis", given)))  # no axis stays a free length
    for axis in axes:
        if not -ndim <= axis < ndim:
            valid = f"Use {-ndim} to {ndim - 1}." if ndim else "It has no axes."
            raise IndexingError(f"{op}: axis {axis} is out of range for rank {ndim}. {valid}")
    result = tuple(axis % ndim for axis in axes)
    if len(set(result)) < len(result):
        raise ShapeError(f"{op}: axes {axes} repeat an axis. Name each once.")
    return result


def normalize_axis(op: str, given: Any, ndim: int) -> int:
    if type(given) is not int and isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0:
        raise ArgumentError(f"{op}: axis is {given!r}. Use one int.")
    return normalize_axes(op, given, ndim)[0]


def require_canonical(op: str, name: str, given: Any, canonical: Any) -> None:
    """For shape rules: kernels take only the form that the op's function would produce."""
    # By repr, since 2.0 == 2 and True == 1, and neither can be written into generated code.
    if repr(given) != repr(canonical):
        raise ArgumentError(f"{op}: the kernel takes {name} as {canonical!r}, not {given!r}.")


def checked_shape(op: str, given: Any) -> Shape:
    shape = integers(op, "shape", given)
    if any(length < 0 for length in shape):
        raise ShapeError(f"{op}: shape {shape} has a negative length. Use lengths of 0 or more.")
    return shape


def pairs(op: str, name: str, given: Any, count: int) -> tuple[tuple[Length, Length], ...]:
    """`count` pairs of non-negative (before, after) amounts, from one int or from pairs."""
    rows = given if isinstance(given, Iterable) else [(given, given)] * count
    try:
        result = tuple((integer(before), integer(after)) for before, after in rows)
    except (TypeError, ValueError):
        result = None
    if result is None or len(result) != count or any(n < 0 for pair in result for n in pair):
        raise ArgumentError(
            f"{op}: {name} is {given!r}. Use an int or {count} pairs (before, after), "
            "none negative."
        )
    return result


def pad_pairs(op: str, given: Any, ndim: int) -> tuple[tuple[Length, Length], ...]:
    """`pairs` for each axis, from the short forms that `numpy.pad` takes too."""
    given = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(given, list | tuple) and len(given) == 1:
        given = given[0]
    if isinstance(given, list | tuple) and len(given) == 2 and np.isscalar(given[0]):
        given = [given] * ndim
    return pairs(op, "pad_width", given, ndim)


@contextmanager
def shape_from_data(op: str) -> Iterator[None]:
    """Surrounds the reading of data that decides a shape, to explain why tracing cannot."""
    try:
        yield
    except TraceError as error:
        error.args = (
            f"{op}: the shape of the result depends on data, which is not known under jit or vmap. "
            "Do this outside jit, or keep the shape fixed with kr.where.",
        )
        raise


def broadcast_shapes(op: str, shapes: Mapping[str, Shape]) -> Shape:
    rank = max(map(len, shapes.values()))
    result = []
    for lengths in zip(*(with_rank(shape, rank) for shape in shapes.values()), strict=True):
        others = [*dict.fromkeys(n for n in lengths if type(n) is not int or n != 1)]
        # A free length that stands alone is the result even if it is 1, so it needs no guard.
        stretched = [n for n in others if len(others) == 1 or n != 1] or [1]
        if stretched.count(stretched[0]) < len(stretched):
            listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
            raise ShapeError(
                f"{op}: {listed} do not broadcast. "
                "Counting from the last axis, lengths must be equal or 1."
            )
        result.append(stretched[0])
    return tuple(result)


def require_broadcasts_to(op: str, name: str, shape: Shape, whole: str, target: Shape) -> None:
    aligned = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(
        not Dim.same(n, 1) and n not in (need, 1) for n, need in aligned
    ):
        raise ShapeError(
            f"{op}: {name} {shape} does not broadcast to {whole} {target}. "
            "Counting from the last axis, each length must match or be 1."
        )


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
