"""The engine's side of a started backend: its lock, its transfers and its handles' lifetimes."""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Spec
from kernelry.engine.errors import ShapeError
from kernelry.engine.flags import flags
from kernelry.engine.registry.backend import Backend

Result = TypeVar("Result")


class Traffic(threading.local):
    """The bytes that this thread has uploaded and downloaded."""

    moved = 0


traffic = Traffic()


class Buffer:
    """Owns one handle, until the last tensor that shares it lets go."""

    __slots__ = ("__weakref__", "device", "handle", "nbytes")

    def __init__(self, device: "Device", handle: Any, nbytes: int) -> None:
        self.device, self.handle, self.nbytes = device, handle, nbytes


class _FreedBuffer(Buffer):
    """For a backend that has a `free`. Others are spared a finalizer, which can swallow Ctrl-C."""

    __slots__ = ()

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self.device.release(self.handle)


class Device:
    """Every call into the backend goes through `call`."""

    def __init__(self, name: str, backend: Backend, backend_name: str) -> None:
        self.name, self.backend_name = name, backend_name  # such as "gpu:1" and "gpu"
        self.backend = backend
        self.host_memory = backend.host_memory
        self.serial = not backend.thread_safe
        self.warned_of_float64 = False
        self.reset_lock()
        self._unfreed: deque[Any] = deque()
        self._buffers: dict[Hashable, weakref.ref[Buffer]] = {}

    def reset_lock(self) -> None:
        """A forked child must not inherit a lock that another thread held."""
        self.lock = threading.RLock()
        self._owner: int | None = None  # the thread that is inside the backend

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)`, on one thread at a time unless the backend is thread safe."""
        if not self.serial:
            return function(*arguments)
        if (thread := threading.get_ident()) == self._owner:
            return function(*arguments)
        # Ctrl-C can strike inside an `__exit__` written in Python, but not inside the lock's own.
        try:
            with self.lock:
                try:
                    self._owner = thread
                    return function(*arguments)
                finally:
                    self._owner = None
        finally:
            self._free_if_idle()

    def adopt(self, handle: Any, nbytes: int) -> Buffer:
        """The owner of `handle`: the existing one if a kernel handed back a live handle."""
        key = ("address", handle) if isinstance(handle, int | str) else id(handle)
        known = self._buffers.get(key)
        buffer = None if known is None else known()
        if buffer is None:
            stated = getattr(handle, "nbytes", None)
            frees = getattr(self.backend.free, "__func__", None) is not Backend.free
            kind = _FreedBuffer if frees else Buffer
            buffer = kind(self, handle, stated if isinstance(stated, int) else nbytes)
            self._buffers[key] = weakref.ref(buffer, partial(self._buffers.pop, key))
        return buffer

    def upload(self, array: Array) -> Any:
        traffic.moved += array.nbytes
        return self.call(self.backend.upload, array)

    def download(self, handle: Any, spec: Spec[int]) -> Array:
        traffic.moved += spec.nbytes
        array = self.call(self._downloaded, handle, spec)
        if array.shape != spec.shape and (flags.strict or array.size != spec.size):
            raise ShapeError(
                f"Backend {self.name!r} downloaded shape {array.shape} for a tensor of shape "
                f"{spec.shape}. Check its download method and the kernel that made the tensor."
            )
        array.setflags(write=False)
        return array.reshape(spec.shape)

    def _downloaded(self, handle: Any, spec: Spec[int]) -> Array:
        """Copied, unless nothing else refers to it: the backend may reuse what it hands out."""
        array, unshared = self.backend.download(handle, *spec), object()
        is_new = sys.getrefcount(array) == sys.getrefcount(unshared)
        is_ours = is_new and type(array) is np.ndarray and array.flags.owndata
        return np.array(array, spec.dtype, order="C", copy=None if is_ours else True)

    def release(self, handle: Any) -> None:
        if self.serial:
            self._unfreed.append(handle)
            self._free_if_idle()
        else:
            self.backend.free(handle)

    def _free_if_idle(self) -> None:
        # A finalizer can fire on any thread, even inside a kernel, so it never waits or
        # re-enters: whoever is inside the backend frees the handle on the way out.
        while self._unfreed and (thread := threading.get_ident()) != self._owner:
            try:
                if not self.lock.acquire(blocking=False):
                    return
                self._owner = thread
                while self._unfreed:
                    self.backend.free(self._unfreed.popleft())
            finally:
                if self._owner == thread:
                    self._owner = None
                try:  # noqa: SIM105 - Ctrl-C could strike in `suppress`
                    self.lock.release()
                except RuntimeError:
                    pass  # it was not acquired
