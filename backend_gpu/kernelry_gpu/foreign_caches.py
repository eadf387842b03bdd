"""The disk caches of pyopencl and PoCL, either of which would stop the backend if unusable."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import pyopencl as cl

_INVOKER = "pyopencl.invoker"


class KernelMaker:
    """Makes pyopencl's kernel objects, even where its cache is read-only or damaged.

    For each one pyopencl fetches a Python wrapper from a database, and fails without it.
    """

    def __init__(self) -> None:
        self._cache_works = sys.platform != "linux" or _can_write_to_cache("pytools")

    def __call__(self, program: Any, name: str) -> Any:
        if self._cache_works:
            try:
                return cl.Kernel(program, name)
            except cl.Error:
                raise
            except Exception:  # from the file system, sqlite or pickle
                self._cache_works = False
        with _no_wrappers():
            return cl.Kernel(program, name)


@contextmanager
def _no_wrappers() -> Iterator[None]:
    """We set arguments and launch without the wrapper. pyopencl has no public way to skip it."""
    stand_in: Any = ModuleType(_INVOKER)
    stand_in.generate_enqueue_and_set_args = lambda *_, **__: (None, None)
    real = sys.modules.get(_INVOKER)
    try:
        sys.modules[_INVOKER] = stand_in
        yield
    finally:
        if real is None:
            del sys.modules[_INVOKER]
        else:
            sys.modules[_INVOKER] = real


@contextmanager
def writable_pocl_cache() -> Iterator[None]:
    """PoCL lists no device unless it can write to its cache, as under a read-only home folder."""
    substitute = None
    by_default = os.name == "posix" and "POCL_CACHE_DIR" not in os.environ
    if by_default and not _can_write_to_cache("pocl/kcache"):
        with suppress(OSError):
            substitute = os.environ["POCL_CACHE_DIR"] = tempfile.mkdtemp(prefix="kernelry-pocl-")
            atexit.register(_remove, substitute, os.getpid())
    try:
        yield
    finally:
        if substitute is not None:
            del os.environ["POCL_CACHE_DIR"]


def _can_write_to_cache(folder: str) -> bool:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    nearest = os.path.abspath(os.path.join(caches, folder))
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
