"""Telling where an exception left a user's own code."""

import sys
import traceback

_LIBRARIES = {"kernelry", "numpy", "numba", *sys.stdlib_module_names}


def origin(error: BaseException) -> str | None:
    """The innermost line outside kernelry's core and the libraries that kernels are made of."""
    found = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        spec = frame.f_globals.get("__spec__")  # under `python -m`, __name__ is "__main__"
        module = spec.name if spec else frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _LIBRARIES:
            found = f"{frame.f_code.co_filename}, line {line}"
    return found


def described(error: BaseException) -> str:
    """The exception in one line, with its origin."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")
    place = origin(error)
    return f"{text} ({place})" if place else text
