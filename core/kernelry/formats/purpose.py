"""What a model is being traced for, which decides the form that its loops can take."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto


class Purpose(Enum):
    RUN = auto()
    # For `model.trace`. The graph may be differentiated later, as may a jitted function's.
    GRAPH = auto()
    # Nothing that depends on the inputs can be read.
    JIT = auto()
    # Reverse mode does not pass through a While.
    GRADIENT = auto()
    # Each loop as its steps and each branch as the side taken, so that constants stay constants.
    UNROLLED = auto()


purpose = ContextVar("purpose", default=Purpose.RUN)


@contextmanager
def tracing_for(given: Purpose) -> Iterator[None]:
    token = purpose.set(given)
    try:
        yield
    finally:
        purpose.reset(token)
