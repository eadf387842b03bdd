"""A loaded model's weights, which leave memory once a backend has made its own copy.

A packed copy cannot stand in for the original: scales have been folded into it, or Winograd's
transform. So the original goes to a temporary file that has no name, and comes back if the model
is saved, pickled, differentiated or run elsewhere. The model's own file is never read again.
"""

import os
import tempfile
import weakref
from contextlib import suppress
from typing import IO

import numpy as np
from typing_extensions import override

from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.storage import Storage

Grid = tuple[DType, float, float]

# In bytes. Smaller weights share their pages, so letting them go frees nothing.
_SMALLEST = 1 << 15
# Linux moves at most 2 GiB in a call.
_PART = 1 << 30
# A process may have as few as 256 descriptors. Further models keep their weights in memory.
_MOST_FILES = 32
_open_files = weakref.WeakSet[IO[bytes]]()


class Overflow:
    """The file for one model. Each weight has its place from the start, so a fork can share it."""

    def __init__(self) -> None:
        self.size = 0
        self._files: list[IO[bytes]] = []
        weakref.finalize(self, _close, self._files)

    def write(self, array: Array, offset: int) -> None:
        if not self._files:
            if len(_open_files) >= _MOST_FILES:
                raise OSError("Too many models have a temporary file.")
            # If two threads come here at once, both go on with the first.
            self._files.append(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            _open_files.add(self._files[0])
        data = array.reshape(-1).view(np.uint8).data
        while data:
            done = os.pwrite(self._files[0].fileno(), data[:_PART], offset)
            data, offset = data[done:], offset + done

    def read(self, spec: Spec, offset: int) -> Array:
        array = np.empty(spec.shape, spec.dtype)
        data = array.reshape(-1).view(np.uint8).data
        while data:
            if not (done := os.preadv(self._files[0].fileno(), [data[:_PART]], offset)):
                raise OSError("The temporary file of a model's weights was cut. Load it again.")
            data, offset = data[done:], offset + done
        array.setflags(write=False)
        return array


def _close(files: list[IO[bytes]]) -> None:
    while files:
        files.pop().close()


class Weight(Storage):
    """`encoding` names a type of the file's that no dtype has: "bfloat16" or "4-bit".

    If the file had it as levels, `grid` is their dtype, their scale and the least value.
    """

    __slots__ = ("_is_written", "_last", "_offset", "_overflow", "encoding", "grid")

    def __init__(
        self, host: Array, overflow: Overflow, encoding: str = "", grid: Grid | None = None
    ) -> None:
        super().__init__(Spec(host.shape, host.dtype), host)
        self.grid = grid
        self.encoding, self._overflow, self._offset = encoding, overflow, overflow.size
        self._is_written, self._last = False, weakref.ref(host)
        overflow.size += host.nbytes

    @override
    def peek(self) -> Array:
        return self.fetch() if (host := self.host) is None else host

    @override
    def fetch(self) -> Array:
        """A plan may still hold the array, as it does a table that is also a product's weights."""
        if (array := self._last()) is None:
            array = self._overflow.read(self.spec, self._offset)
            self._last = weakref.ref(array)
        return array

    @override
    def release(self) -> None:
        if (host := self.host) is None or host.nbytes < _SMALLEST or not hasattr(os, "preadv"):
            return
        with suppress(OSError):  # with no room for the file, it stays in memory
            if not self._is_written:
                self._overflow.write(host, self._offset)
            self._is_written, self.host, self.aliases = True, None, None
