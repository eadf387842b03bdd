"""Backends that installed packages announce through the `kernelry.backends` entry points."""

import importlib
import sys
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from kernelry.engine.errors import BackendError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

# A second import would trip over what the first one registered, and hide the real fault.
_failures: dict[str, str] = {}


@cache
def installed() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points  # slow to import

    return {point.name: point for point in entry_points(group="kernelry.backends")}


def import_plugin(name: str) -> None:
    """Let the package behind backend `name`, if any, register its kernels and flags."""
    point = installed().get(name)
    if point is None:
        return
    if point.module in _failures:
        raise BackendError(f"Backend {name!r} {_failures[point.module]}")
    try:
        importlib.import_module(point.module)
    except (Exception, SystemExit) as error:
        _failures[point.module] = (
            f"is installed, but importing {point.module} failed: "
            f"{type(error).__name__}: {error}. Repair or uninstall its package."
        )
        raise BackendError(f"Backend {name!r} {_failures[point.module]}") from error


def import_all_plugins() -> None:
    for name in installed():
        with suppress(BackendError):  # reported when that backend is asked for
            import_plugin(name)


def caller_is_foreign(backend: str) -> bool:
    """Whether `backend` comes from a package, and our caller was called from outside that one."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    point = installed().get(backend)
    return point is not None and module.partition(".")[0] != point.module.partition(".")[0]
