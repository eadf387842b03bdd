"""Running generated code with each buffer against a page that cannot be touched.

Under `guard_pages()`, every program runs twice: with the page just before each buffer, and just
after it. A stray access on cpu ends the process, and on wasm it traps. Memory that was never
written holds 0xff, which is NaN in every float.
"""

import copy
import ctypes
import mmap
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np

import kernelry_cpu.backend
import kernelry_wasm.executable
from kernelry_cpu.kernels.products.attention import Attention
from kernelry_cpu.kernels.products.gemm import Gemm
from kernelry_cpu.kernels.products.winograd import Winograd
from kernelry_cpu.native import executable
from kernelry_cpu.program.views import View

PAGE = mmap.PAGESIZE
_LIBC = None if sys.platform == "win32" else ctypes.CDLL(None)
_WasmExecutable = kernelry_wasm.executable.Executable


def _allow(page, allowed):
    if sys.platform == "win32":
        no_access, read_write, before = 1, 4, ctypes.byref(ctypes.c_ulong())
        access = read_write if allowed else no_access
        assert ctypes.windll.kernel32.VirtualProtect(page, PAGE, access, before)
    else:
        assert _LIBC.mprotect(page, PAGE, (mmap.PROT_READ | mmap.PROT_WRITE) * allowed) == 0


def _fenced(start, nbytes, at_end, undo, slack=0):
    """The address for `nbytes` within `nbytes + 5 * PAGE` from `start`, between two guards."""
    first, room = start + -start % PAGE, nbytes + slack + -(nbytes + slack) % PAGE
    ctypes.memset(first + PAGE, 0xFF, room)
    for page in map(ctypes.c_void_p, (first, first + PAGE + room)):
        _allow(page, False)
        undo.callback(_allow, page, True)
    return first + PAGE + (room - nbytes - slack) * at_end


class _Guarded:
    """A runtime. As outputs, the scratch buffers leave the arena and get memory of their own."""

    def __init__(self, load, program):
        views = [x for step in program.steps for x in step.arguments if isinstance(x, View)]
        scratch = {x.buffer for x in views if not x.buffer.is_given and x.buffer.targets is None}
        scratch -= {view.buffer for view in program.results}
        self._program, self._count = copy.copy(program), len(program.outputs)
        self._program.outputs = [*program.outputs, *(View.whole(x, (x.size,)) for x in scratch)]
        self._loaded = load(self._program)
        self.given, self.address_of = self._loaded.given, self._loaded.address_of

    def run(self, addresses, owners):
        for at_end in (False, True):
            with ExitStack() as undo:
                results = self._run(addresses, at_end, undo)
        return (*results[: self._count], *results[len(self._program.outputs) :])

    def timed(self, addresses, owners):
        return self.run(addresses, owners), [(step.name, 0.0) for step in self._program.steps]


class _OnCpu(_Guarded):
    def __init__(self, program):
        super().__init__(executable.Executable, program)

    def _run(self, addresses, at_end, undo):
        def allocate(shape, dtype):
            nbytes = int(np.prod(shape)) * dtype.itemsize
            pages = np.empty(nbytes + 5 * PAGE, np.uint8)
            undo.callback(len, pages)  # keeps them until the guards are lifted
            address = _fenced(pages.ctypes.data, nbytes, at_end, undo)
            return np.ndarray(shape, dtype, pages, address - pages.ctypes.data), address

        moved = [allocate((x.size,), x.dtype)[1] for x in self.given]
        for buffer, old, new in zip(self.given, addresses, moved, strict=True):
            ctypes.memmove(new, old, buffer.nbytes)
        with mock.patch.multiple(
            executable, aligned_empty=allocate, new_result=allocate, _arenas=[]
        ):
            return [y.copy() for y in self._loaded.run(moved, None)]


class _OnWasm(_Guarded):
    def __init__(self, sandbox, program):
        super().__init__(partial(_WasmExecutable, sandbox), program)
        self._sandbox = sandbox
        # The microkernel loads whole vectors of a row, which the sandbox allows for.
        templates = [kernel.template for kernel in program.kernels()]
        self._slack = 16 * any(isinstance(x, Gemm | Winograd | Attention) for x in templates)

    def _run(self, addresses, at_end, undo):
        sandbox, plain = self._sandbox, self._sandbox.allocate

        def allocate(nbytes):
            block = plain(nbytes + 5 * PAGE)
            undo.callback(id, block)  # keeps it until the guards are lifted
            base = sandbox._space.base
            address = _fenced(base + block.address, nbytes, at_end, undo, self._slack) - base
            return SimpleNamespace(address=address, nbytes=nbytes)

        def copied(address, into):
            sandbox.write(into.address, sandbox._space.base + address, into.nbytes)
            return into

        pairs = zip(self.given, addresses, strict=True)
        moved = [copied(address, allocate(buffer.nbytes)).address for buffer, address in pairs]
        with mock.patch.object(sandbox, "allocate", allocate):
            results = self._loaded.run(moved, None)
        return [copied(y.address, plain(y.nbytes)) for y in results]


@contextmanager
def guard_pages():
    """For the plans that are made and run within it."""
    with (
        mock.patch.object(kernelry_cpu.backend, "Executable", _OnCpu),
        mock.patch.object(kernelry_wasm.executable, "Executable", _OnWasm),
    ):
        yield
