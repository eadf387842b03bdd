"""Backends that installed packages announce through the `kernelry.backends` entry points.

What is registered on such a backend while its package is imported, or while the backend starts,
is its own, whichever function makes the call. Any other kernel on it is a user's override.
"""

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING

from kernelry.engine.errors import BackendError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

# A second import would trip over what the first one registered, and hide the real fault.
_failures: dict[str, str] = {}


class _Thread(threading.local):
    """The packages that the engine is setting up on this thread."""

    packages: tuple[str | None, ...] = ()


_thread = _Thread()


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
        with setting_up(name):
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


@contextmanager
def setting_up(name: str) -> Iterator[None]:
    """Inside, this thread imports or starts backend `name`."""
    outer = _thread.packages
    try:
        _thread.packages = (*outer, _package_of(name))
        yield
    finally:
        _thread.packages = outer


def is_setting_up(name: str) -> bool:
    """Whether this thread is importing part of an installed backend's package, or starting it."""
    package = _package_of(name)
    if package in _thread.packages or _is_importing(installed()[name].module):
        return True
    return any(_is_importing(each) for each in list(sys.modules) if _top(each) == package)


def comes_from_package(name: str, factory: object) -> bool:
    """Whether the package of backend `name` defines this class or function."""
    while isinstance(factory, partial):
        factory = factory.func
    return _top(getattr(factory, "__module__", None) or "") == _package_of(name)


def borrows_compiler(name: str, kind: type) -> bool:
    """Whether a user's backend inherits `can_compile` from an installed one, which may grow."""
    if name in installed():
        return False
    owner = next(each for each in kind.__mro__ if "can_compile" in vars(each))
    return any(_top(owner.__module__) == _package_of(each) for each in installed())


def _package_of(name: str) -> str | None:
    point = installed().get(name)
    return None if point is None else _top(point.module)


def _top(module: str) -> str:
    return module.partition(".")[0]


def _is_importing(module: str) -> bool:
    """For an import that the engine did not start, such as a script's `import kernelry_wasm`."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    # Python has no public mark of an unfinished import. Without this one, such kernels would
    # count as overrides, and a script that imports wasm first would lose its plans, with the
    # same results (benchmarks/wasm.py times them).
    if not getattr(spec, "_initializing", False):
        return False
    with suppress(Exception):  # whoever began the import gets its error
        importlib.import_module(module)  # waits for another thread's import, but not for our own
    return bool(getattr(spec, "_initializing", False))
