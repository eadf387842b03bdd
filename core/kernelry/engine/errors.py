"""The error types, each also the built-in that NumPy would raise."""

import difflib
from collections.abc import Iterable


class KernelryError(Exception):
    """Base of every error that kernelry raises on purpose."""


class ShapeError(KernelryError, ValueError):
    """Shapes that do not fit the operation or each other."""


class IndexingError(ShapeError, IndexError):
    """An axis or an index out of range."""


class DTypeError(KernelryError, TypeError):
    """A dtype that the operation does not take."""


class ArgumentError(KernelryError, ValueError):
    """An argument outside its valid choices."""


class FlagError(ArgumentError, AttributeError):
    """An unknown flag, or a bad value for one."""


class BackendError(KernelryError, RuntimeError):
    """A backend that is unknown, cannot start, or broke its contract."""


class Declined(BackendError):
    """For a kernel or a compiled graph to raise if it finds late that it cannot run.

    The engine then asks `supports` and `can_compile` again, and takes another route.
    """


class KernelNotFoundError(BackendError, NotImplementedError):
    """A kernel that is unknown, or has no permitted route on the backend."""


class ModelError(KernelryError, ValueError):
    """A model that cannot be read or run."""


class TraceError(KernelryError, TypeError):
    """Data was needed from a tensor that is only being traced."""


class NumericsError(KernelryError, FloatingPointError):
    """A kernel made a NaN while `check_numerics` was on."""


def choices(wrong: object, valid: Iterable[str]) -> str:
    """The end of an error message: the likely intended name, then all valid ones."""
    names = list(valid)
    return f"{guess(wrong, names)}Valid choices: {', '.join(names) or 'none'}."


def guess(wrong: object, valid: Iterable[str]) -> str:
    """A sentence and a space that suggest the likely intended name, or nothing."""
    by_lower = {name.lower(): name for name in valid}
    close = difflib.get_close_matches(str(wrong).lower(), by_lower, n=1)
    return f"Did you mean {by_lower[close[0]]!r}? " if close else ""
