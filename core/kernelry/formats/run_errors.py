"""A model's faults that show only when it runs. Each is a ModelError, and what the op raised."""

from functools import cache

from kernelry.engine.errors import ArgumentError, DTypeError, ModelError, ShapeError
from kernelry.ops.factorization import LinAlgError

# The others, such as a BackendError, are no fault of the model's or of its inputs.
MODEL_FAULTS = (ArgumentError, DTypeError, LinAlgError, MemoryError, ShapeError)


def is_foreign(error: Exception) -> bool:
    """Whether it is of a user's class, which may not be made from a message alone."""
    return not isinstance(error, MemoryError) and not type(error).__module__.startswith("kernelry.")


def as_model_error(error: Exception, place: str = "") -> ModelError:
    """`error`, one of `MODEL_FAULTS`, with the `place` in the model before its message."""
    if isinstance(error, MemoryError):
        cause = f" ({str(error).rstrip('.')})" if str(error) else ""
        message = f"{place or 'The model'} needs more memory than there is{cause}."
        return _made(MemoryError, message)
    return _made(type(error), f"{place}: {error}" if place else str(error))


def _made(kind: type, message: str) -> ModelError:
    return _also_model_error(kind)(message)


@cache
def _also_model_error(kind: type) -> type[ModelError]:
    members = {"__module__": __name__, "__reduce__": lambda self: (_made, (kind, str(self)))}
    return type(f"Model{kind.__name__}", (ModelError, kind), members)
