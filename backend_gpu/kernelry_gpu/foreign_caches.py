"""The disk caches of pyopencl and PoCL, either of which would stop the backend if unusable."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any


class _InMemory(dict[Any, Any]):
    store_if_not_present = dict.setdefault


def keep_invokers_in_memory(pyopencl: Any) -> None:
    """pyopencl keeps a wrapper for each kernel in a database, and fails if that is damaged.

    Its own switch would generate the wrapper again, and leak it, for every kernel object.
    """
    if "pyopencl.invoker" in sys.modules or not hasattr(pyopencl, "_PYOPENCL_NO_CACHE"):
        return
    chosen, pyopencl._PYOPENCL_NO_CACHE = pyopencl._PYOPENCL_NO_CACHE, True
    try:
        invoker: Any = import_module("pyopencl.invoker")
        invoker.invoker_cache = _InMemory()
    finally:
        pyopencl._PYOPENCL_NO_CACHE = chosen


@contextmanager
def writable_pocl_cache() -> Iterator[None]:
    """PoCL lists no device unless it can write to its cache, as under a read-only home folder."""
    substitute = None
    if os.name == "posix" and "POCL_CACHE_DIR" not in os.environ and not _can_write_to_default():
        with suppress(OSError):
            substitute = os.environ["POCL_CACHE_DIR"] = tempfile.mkdtemp(prefix="kernelry-pocl-")
            atexit.register(_remove, substitute, os.getpid())
    try:
        yield
    finally:
        if substitute is not None:
            del os.environ["POCL_CACHE_DIR"]


def _can_write_to_default() -> bool:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    nearest = os.path.abspath(os.path.join(caches, "pocl", "kcache"))
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
