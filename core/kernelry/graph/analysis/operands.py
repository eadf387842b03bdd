"""Recognising a node's constant operands."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Shape
from kernelry.graph import constants
from kernelry.graph.ir import Node, Value
from kernelry.ops.arguments import with_rank

# A larger constant is a weight. Passes run for each new input shape, so they do not read those.
MAX_READ = 1 << 16


def small_constant(value: Value) -> Array | None:
    # Read, not peeked at: the next constant of a long chain starts from this one's data.
    storage = value._storage
    return storage.read() if storage is not None and 0 < value.spec.size <= MAX_READ else None


def stays_small(constants: Iterable[Array | Value]) -> bool:
    """Whether arithmetic on these, which broadcasts, gives a small constant."""
    return math.prod(np.broadcast_shapes(*(each.shape for each in constants))) <= MAX_READ


def uniform_value(value: Value) -> float | None:
    """The real number that fills `value`, if there is one."""
    array = small_constant(value)
    if array is None or array.dtype.kind == "c":
        return None
    first: float = array.item(0)
    return first if array.item(-1) == first and (array == first).all() else None


def peak(value: Value) -> float:
    """A bound on the magnitudes in a constant; infinity for any other value."""
    return np.inf if value._storage is None else constants.peak(value._storage)


def either_order(node: Node) -> Iterator[tuple[Value, Value]]:
    a, b = node.operands()
    yield a, b
    yield b, a


def varying_axes(shape: Shape) -> frozenset[int]:
    return frozenset(axis for axis, length in enumerate(shape) if length != 1)


def with_constant(node: Node, commuting: str, inverse: str) -> tuple[Value, Value] | None:
    """`(x, c)` if `node` is `x op c`, where `c` is a small constant that does not stretch `x`."""
    if node.op in (commuting, inverse):
        for x, c in either_order(node):
            small = c.is_constant and 0 < c.spec.size <= MAX_READ
            if small and not x.is_constant and x.shape == node.output.shape:
                return x, c
            if node.op != commuting:
                break
    return None


def as_scale(node: Node) -> tuple[Value, Array] | None:
    """`(x, s)` if `node` is `x * s`. The scale is in float64, and has the rank of `x`."""
    found = _widened(with_constant(node, "Multiply", "RealDiv"))
    if found is None or node.op == "Multiply":
        return found
    with np.errstate(all="ignore"):
        return found[0], np.asarray(1 / found[1])


def as_shift(node: Node) -> tuple[Value, Array] | None:
    """`(x, c)` if `node` is `x + c`, in the form of `as_scale`."""
    found = _widened(with_constant(node, "Add", "Sub"))
    return found if found is None or node.op == "Add" else (found[0], np.asarray(-found[1]))


def _widened(found: tuple[Value, Value] | None) -> tuple[Value, Array] | None:
    if found is None or found[0].dtype.kind != "f":
        return None
    x, c = found
    return x, np.asarray(small_constant(c), np.float64).reshape(with_rank(c.shape, len(x.shape)))
