"""Sums of products over named axes, as matrix products."""

import math
import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from kernelry.engine.data import dtypes
from kernelry.engine.data.dims import Length
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.ops.arguments import checked_shape, normalize_axes, normalize_axis
from kernelry.ops.arrangement import as_matrices, moveaxis
from kernelry.ops.elementwise import conj
from kernelry.ops.manipulation import permute_dims, reshape, result_as
from kernelry.ops.promotion import cast, promote

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    """An operand, with one letter for each axis."""

    x: Tensor
    labels: str


def vecdot(a: Any, b: Any, /, *, axis: int = -1) -> Tensor:
    """The sum of `conj(a) * b` along `axis`; the other axes broadcast."""
    x, y = (
        moveaxis(v, normalize_axis("vecdot", axis, v.ndim), -1) for v in promote("vecdot", a, b)
    )
    if x.shape[-1] != y.shape[-1]:
        raise ShapeError(
            f"vecdot: along axis {axis}, the lengths {x.shape[-1]} and {y.shape[-1]} must be equal."
        )
    return ((conj(x) if x.dtype.kind == "c" else x) * y).sum(-1, x.dtype)


def tensordot(a: Any, b: Any, /, *, axes: Any = 2) -> Tensor:
    """The sum of products over the last `axes` of `a` and the first of `b`, or over two lists."""
    op = "tensordot"
    a, b = promote(op, a, b)
    if not isinstance(axes, Sequence):
        (count,) = checked_shape(op, [axes])
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"{op}: axes is {axes!r}. Use an int, or the axes of a and those of b.")
    left, right = normalize_axes(op, axes[0], a.ndim), normalize_axes(op, axes[1], b.ndim)
    if [a.shape[i] for i in left] != [b.shape[i] for i in right]:
        raise ShapeError(
            f"{op}: axes {left} of a {a.shape} and axes {right} of b {b.shape} must have equal "
            "lengths."
        )
    first = "".join(map(chr, range(a.ndim)))
    second = "".join(chr(left[right.index(i)] if i in right else a.ndim + i) for i in range(b.ndim))
    return _contract(_Term(a, first), _Term(b, second), set(first) ^ set(second)).x


def einsum(subscripts: str, /, *operands: Any, optimize: Any = True) -> Tensor:
    """As `numpy.einsum`. It always multiplies first the pair whose product is smallest."""
    tensors = promote("einsum", *operands)
    labels, output = _parse(subscripts, tensors)
    if tensors[0].dtype.kind == "b":
        return einsum(subscripts, *(cast(x, dtypes.float32) for x in tensors)) > 0
    lengths: dict[str, Length] = {}
    for label, length in (
        pair
        for own, x in zip(labels, tensors, strict=True)
        for pair in zip(own, x.shape, strict=True)
    ):
        if length != 1 and lengths.setdefault(label, length) != length:
            name = repr(label) if label.isascii() else "the ellipsis"
            raise ShapeError(
                f"einsum: in {subscripts!r}, {name} has lengths {lengths[label]} and {length}. "
                "They must be equal, or 1."
            )
    terms = [_with_distinct_labels(*term, lengths) for term in zip(tensors, labels, strict=True)]

    def needed(*pair: int) -> set[str]:
        return set(output).union(*(term.labels for i, term in enumerate(terms) if i not in pair))

    def cost(pair: tuple[int, int]) -> Length:
        kept = needed(*pair) & {label for i in pair for label in terms[i].labels}
        return math.prod(lengths.get(label, 1) for label in kept)

    while len(terms) > 1:
        i, j = min(combinations(range(len(terms)), 2), key=cost)
        terms[i] = _contract(terms[i], terms[j], needed(i, j))
        del terms[j]
    y, order = _summed(terms[0], set(output))
    return permute_dims(y, [order.index(label) for label in output])


def _parse(subscripts: str, operands: list[Tensor]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with each ellipsis spelt out."""
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    if len(terms) != len(operands) or not all(re.fullmatch(_TERM, t) for t in (*terms, right)):
        raise ArgumentError(
            f"einsum: {subscripts!r} does not describe {len(operands)} operands. "
            "Write letters and at most one '...' for each, as in 'ij,jk->ik'."
        )
    spare = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    batch = "".join(chr(256 + i) for i in range(max(spare)))
    for term, x, count in zip(terms, operands, spare, strict=True):
        if count < 0 or (count and "..." not in term):
            raise ShapeError(f"einsum: {term!r} does not fit shape {x.shape}. Name each axis.")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    labels = [
        term.replace("...", batch[len(batch) - count :])
        for term, count in zip(terms, spare, strict=True)
    ]
    output = right.replace("...", batch)
    if len(set(output)) < len(output) or not set(batch) <= set(output) <= set("".join(labels)):
        raise ArgumentError(
            f"einsum: the result of {subscripts!r} must name distinct labels of the operands, and "
            "keep their ellipsis."
        )
    return labels, output


def _with_distinct_labels(x: Tensor, labels: str, lengths: dict[str, Length]) -> _Term:
    """The diagonals of repeated labels, and no axes that merely broadcast."""
    for label in labels:
        while len(axes := [i for i, other in enumerate(labels) if other == label]) > 1:
            if x.shape[axes[0]] != x.shape[axes[1]]:
                raise ShapeError(f"einsum: the axes {label!r} of {x.shape} must be equally long.")
            x, labels = (
                diagonal(moveaxis(x, axes[:2], (-2, -1))),
                labels.replace(label, "", 2) + label,
            )
    real = {
        label: n for label, n in zip(labels, x.shape, strict=True) if n == lengths.get(label, 1)
    }
    return _Term(result_as(x, tuple(real.values())), "".join(real))


def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    """The diagonal of the last two axes that lies `offset` to the right of the main one."""
    matrices = as_matrices("diagonal", x)
    *batch, rows, columns = matrices.shape
    row, column = max(-offset, 0), max(offset, 0)
    count, first = max(min(rows - row, columns - column), 0), row * columns + column
    flat = reshape(matrices, (*batch, rows * columns))
    return flat[..., first : first + count * (columns + 1) : columns + 1]


def _summed(term: _Term, needed: set[str]) -> _Term:
    axes = [i for i, label in enumerate(term.labels) if label not in needed]
    kept = "".join(label for label in term.labels if label in needed)
    return _Term(term.x.sum(axes, term.x.dtype), kept) if axes else term


def _contract(a: _Term, b: _Term, needed: set[str]) -> _Term:
    a, b = _summed(a, needed | set(b.labels)), _summed(b, needed | set(a.labels))
    lengths = dict(zip(a.labels + b.labels, a.x.shape + b.x.shape, strict=True))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def grouped(term: _Term, *groups: list[str]) -> Tensor:
        order = [term.labels.index(label) for group in groups for label in group]
        x = term.x if order == sorted(order) else permute_dims(term.x, order)
        return reshape(x, [math.prod(lengths[label] for label in group) for group in groups])

    left, right = grouped(a, batch, rows, inner), grouped(b, batch, inner, columns)
    labels = "".join(batch + rows + columns)
    y = left @ right if inner else left * right
    return _Term(reshape(y, [lengths[label] for label in labels]), labels)
