"""The engine's side of a started backend: its lock, its transfers and its handles' lifetimes."""

import threading
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np

from kernelry.engine.backend import Backend
from kernelry.engine.dtypes import Array
from kernelry.engine.errors import ShapeError
from kernelry.engine.flags import flags
from kernelry.engine.spec import Spec


class Traffic(threading.local):
    """The bytes that this thread has uploaded and downloaded."""

    moved = 0


traffic = Traffic()


class Buffer:
    """Owns one handle, and frees it when the last tensor that shares it lets go."""

    __slots__ = ("__weakref__", "device", "handle", "nbytes")

    def __init__(self, device: "Device", handle: Any, nbytes: int) -> None:
        self.device, self.handle, self.nbytes = device, handle, nbytes

    def __del__(self) -> None:
        self.device.release(self.handle)


class Device:
    """`with device:` surrounds every call into the backend."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.name = name
        self.backend = backend
        self.host_memory = backend.host_memory
        self.serial = not backend.thread_safe
        self.warned_of_float64 = False
        self.reset_lock()
        self._unfreed: deque[Any] = deque()
        self._buffers = weakref.WeakValueDictionary[Hashable, Buffer]()

    def reset_lock(self) -> None:
        """A forked child must not inherit a lock that another thread held."""
        self.lock = threading.RLock()
        self._depth = 0

    def __enter__(self) -> Backend:
        if self.serial:
            self.lock.acquire()
            self._depth += 1
        return self.backend

    def __exit__(self, *exception: object) -> None:
        if self.serial:
            self._depth = max(0, self._depth - 1)
            self.lock.release()
            self._free_if_idle()

    def adopt(self, handle: Any, nbytes: int) -> Buffer:
        """The owner of `handle`: the existing one if a kernel handed back a live handle."""
        key = ("address", handle) if isinstance(handle, int | str) else id(handle)
        buffer = self._buffers.get(key)
        if buffer is None:
            stated = getattr(handle, "nbytes", None)
            buffer = Buffer(self, handle, stated if isinstance(stated, int) else nbytes)
            self._buffers[key] = buffer
        return buffer

    def upload(self, array: Array) -> Any:
        traffic.moved += array.nbytes
        with self as backend:
            return backend.upload(array)

    def download(self, handle: Any, spec: Spec) -> Array:
        traffic.moved += spec.nbytes
        with self as backend:
            # Copied, since the backend may have handed out a view of memory that it will reuse.
            array = np.array(backend.download(handle, *spec), spec.dtype, order="C")
        if array.shape != spec.shape and (flags.strict or array.size != spec.size):
            raise ShapeError(
                f"Backend {self.name!r} downloaded shape {array.shape} for a tensor of shape "
                f"{spec.shape}. Check its download method and the kernel that made the tensor."
            )
        array.setflags(write=False)
        return array.reshape(spec.shape)

    def release(self, handle: Any) -> None:
        if self.serial:
            self._unfreed.append(handle)
            self._free_if_idle()
        else:
            self.backend.free(handle)

    def _free_if_idle(self) -> None:
        # A finalizer can fire on any thread, even inside a kernel, so it never waits or
        # re-enters: whoever is inside the backend frees the handle on the way out.
        while self._unfreed and self.lock.acquire(blocking=False):
            busy = self._depth > 0
            self._depth += 1
            try:
                if busy:
                    return
                while self._unfreed:
                    self.backend.free(self._unfreed.popleft())
            finally:
                self._depth -= 1
                self.lock.release()
