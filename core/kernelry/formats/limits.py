"""Bounds on what a model may ask for, so that a small file cannot take endless time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from kernelry.engine.data.dims import Length
from kernelry.engine.errors import ModelError

# NumPy's limits for the widest dtype. They hold for an empty array's other lengths too.
MAX_RANK, MAX_ELEMENTS = 64, 2**59
# Of functions and subgraphs, or of JSON. Python's own limit on recursion is well beyond it.
MAX_NESTING = 64
MAX_INLINED_NODES = 200_000
MAX_OUTPUTS = 1 << 16
MAX_UNROLLED_STEPS = 100_000
# Of one loop that has a condition or a trip count.
MAX_UNROLLED_ITERATIONS = 10_000

_unrolled = ContextVar[list[Length] | None]("unrolled", default=None)


def refuse_oversized(owner: str, shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise ModelError(f"{owner} has {len(shape)} dimensions, and the most is {MAX_RANK}.")
    if math.prod(filter(None, shape)) >= MAX_ELEMENTS:
        raise ModelError(f"{owner} has shape {shape}, more bytes than any file holds.")


def refuse_nesting(what: str, depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"{what} more than {MAX_NESTING} deep, which is the most that is read.")


def refuse_many_outputs(count: Length) -> None:
    if count > MAX_OUTPUTS:
        raise ModelError(f"it would have {count} outputs, and the most is {MAX_OUTPUTS}.")


@contextmanager
def shared_steps() -> Iterator[None]:
    """A loop's extent. Whatever is unrolled inside counts against the outermost loop's limit."""
    token = _unrolled.set(_unrolled.get() or [0])
    try:
        yield
    finally:
        _unrolled.reset(token)


def count_steps(count: Length) -> None:
    """Called before `count` steps are unrolled."""
    total = _unrolled.get() or [0]
    total[0] += count
    if total[0] > MAX_UNROLLED_STEPS:
        raise ModelError(
            f"it takes more than {MAX_UNROLLED_STEPS} steps, with any loops around it, and that "
            "is the most that are unrolled. Use a shorter sequence or a smaller window."
        )
