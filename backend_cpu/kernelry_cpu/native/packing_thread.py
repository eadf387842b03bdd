"""Packing a program's weights while its kernels compile. Both NumPy and LLVM release the GIL."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context

from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.runtime.binding import Upload, handle_of, largest_first

# In bytes of weights.
_WORTH_A_THREAD = 8 << 20


@contextmanager
def packing_meanwhile(program: Program, upload: Upload) -> Iterator[None]:
    used = {x.buffer: None for step in program.steps for x in step.arguments if isinstance(x, View)}
    weights = [buffer for buffer in used if buffer.layout and buffer.value.is_constant]
    done = threading.Event()

    def pack() -> None:
        # Whatever is left, or fails, is for BoundProgram to do or to report.
        with suppress(Exception):
            for _, buffer in largest_first(weights):
                if not done.is_set():
                    handle_of(buffer, buffer.value, upload)

    thread = threading.Thread(target=copy_context().run, args=[pack], name="kernelry-packing")
    with suppress(RuntimeError):
        if sum(buffer.nbytes for buffer in weights) >= _WORTH_A_THREAD:
            thread.start()
    try:
        yield
    finally:
        # Never joined: it may be waiting for a lock that the caller holds.
        done.set()
