"""Device buffers, kept for reuse after their owners let go."""

from collections import deque
from collections.abc import Callable
from typing import Any

import kernelry as kr

# Under `strict`, a buffer below this has its exact size, so that a bounds checker sees any overrun.
_EXACT_BYTES = 1 << 18
_MAX_SPARE_BYTES = 1 << 30
_MAX_SPARE_BUFFERS = 1024


class Pool:
    """A buffer may be reused while kernels that read it are queued, as the queue runs in order."""

    def __init__(self, create: Callable[[int], Any], largest: int, memory: int) -> None:
        self._create, self._largest = create, largest
        self._budget = min(memory // 8, _MAX_SPARE_BYTES)
        # By size, the least recently returned size first.
        self._spare: dict[int, list[Any]] = {}
        self._spare_count = 0
        self.spare_bytes = 0
        # Finalizers append to this from any thread; `collect` sorts it out.
        self.returned: deque[tuple[int, Any]] = deque()

    def take(self, nbytes: int) -> tuple[int, Any]:
        """A buffer of at least `nbytes`, after its size. Append both to `returned` when done."""
        self.collect()
        size = max(nbytes, 1)  # OpenCL has no empty buffers
        if size > _EXACT_BYTES or not kr.flags.strict:
            # Few sizes, so that shapes which keep changing find spare buffers.
            step = 1 << max(size.bit_length() - 4, 0)
            size = min(-(-size // step) * step, self._largest)
        return size, self._pop(size) if size in self._spare else self._create(size)

    def collect(self) -> None:
        while self.returned:
            size, buffer = self.returned.popleft()
            buffers = [*self._spare.get(size, ()), buffer]
            if size in self._spare:
                del self._spare[size]
            self._spare[size] = buffers
            self._spare_count += 1
            self.spare_bytes += size
        while self.spare_bytes > self._budget or self._spare_count > _MAX_SPARE_BUFFERS:
            self._pop(next(iter(self._spare)))

    def clear(self) -> None:
        self.collect()
        self._spare, self._spare_count, self.spare_bytes = {}, 0, 0

    def _pop(self, size: int) -> Any:
        # With no call in between, at which Ctrl-C could leave an empty list or a wrong count.
        *self._spare[size], buffer = self._spare[size]
        if not self._spare[size]:
            del self._spare[size]
        self._spare_count -= 1
        self.spare_bytes -= size
        return buffer
