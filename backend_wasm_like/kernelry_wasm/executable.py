"""A program loaded into the sandbox, and run with no Python between its steps."""

import ctypes
import math
from functools import partial
from typing import Any

import numpy as np
import wasmtime

import kernelry as kr
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.program.words import Linker, Sizes
from kernelry_cpu.runtime.code_cache import cached_object
from kernelry_cpu.runtime.stopwatch import Stopwatch
from kernelry_cpu.simd.abi import Kernel
from kernelry_cpu.simd.compiler import Machine, compile_object
from kernelry_cpu.simd.function import ENTRY
from kernelry_cpu.simd.runner import BUDGET, SERIAL_HEADER, SerialRunner
from kernelry_cpu.simd.targets import WASM
from kernelry_wasm.heap import Block
from kernelry_wasm.sandbox import Sandbox, as_i32

_WORD_BYTES = 4


def _function(sandbox: Sandbox, generated: Kernel | SerialRunner) -> Any:
    def module() -> wasmtime.Module:
        machine = Machine(generated.target.triple, generated.target.features)
        key = repr((generated, machine))
        code = cached_object(key, lambda: compile_object(generated.source(), machine))
        return sandbox.compile(code)

    return sandbox.exports(generated, module)[ENTRY]


def _check_sizes(program: Program) -> None:
    """A broadcast takes no memory, so nothing else keeps its lengths within a word."""
    for step in program.steps:
        for view in step.arguments:
            if isinstance(view, View) and view.size >= 1 << 31:
                raise kr.BackendError(
                    f"wasm: {step.name} works on shape {view.shape}, but WebAssembly counts only "
                    "to 2^31 and its memory ends at 4 GiB. Split the tensor, or use 'cpu'."
                )


class Executable:
    def __init__(self, sandbox: Sandbox, program: Program) -> None:
        _check_sizes(program)
        self._sandbox, self._program, self._linker = sandbox, program, Linker(program)
        self.given = self._linker.given
        # The step and job that the runner has reached, then the bases.
        self._call = sandbox.allocate(_WORD_BYTES * (SERIAL_HEADER + self._linker.base_count))
        self._words = sandbox.allocate(_WORD_BYTES * len(self._linker.words(id)))
        self._link()

    def _link(self) -> None:
        sandbox = self._sandbox
        sandbox.renew_if_crowded()
        self._sizes = self._linker.sizer(
            lambda k: sandbox.index_of(k, partial(_function, sandbox, k))
        )
        self._written: Sizes | None = None
        self._runner = _function(sandbox, SerialRunner(WASM))
        self._generation = sandbox.generation

    def _write(self, block: Block, words: list[int]) -> None:
        array = (ctypes.c_uint32 * len(words))(*words)
        self._sandbox.write(block.address, array, ctypes.sizeof(array))

    @staticmethod
    def address_of(handle: Block) -> int:
        return handle.address

    def run(
        self, addresses: list[int], owners: object, watch: Stopwatch | None = None
    ) -> tuple[Block, ...]:
        blocks, steps = self._prepare(addresses), len(self._program.steps)
        sandbox, call, reached = self._sandbox, self._call.address, ctypes.c_uint32()
        places = [as_i32(at) for at in (self._words.address, call + SERIAL_HEADER * _WORD_BYTES)]
        while (step := reached.value) < steps:
            # A call for each job if they are timed, since the sandbox has no clock.
            sandbox.call("a generated kernel", self._runner, *places, steps, 1 if watch else BUDGET)
            sandbox.read(call, ctypes.byref(reached), _WORD_BYTES)
            if watch:
                watch(step)
        return tuple(blocks[1:])

    def timed(
        self, addresses: list[int], owners: object
    ) -> tuple[tuple[Block, ...], list[tuple[str, float]]]:
        watch = Stopwatch([step.name for step in self._program.steps])
        return self.run(addresses, owners, watch), watch.steps

    def _prepare(self, addresses: list[int]) -> list[Block]:
        """The arena and the results."""
        if self._generation != self._sandbox.generation:
            self._link()
        if (sizes := self._sizes()) is not self._written:
            words, self._written = sizes.words.astype(np.uint32), None
            self._sandbox.write(self._words.address, words.ctypes.data, words.nbytes)
            self._written = sizes
        counts = [
            sizes.arena,
            *(math.prod(shape) * dtype.itemsize for shape, dtype in sizes.results),
        ]
        blocks = [self._sandbox.allocate(count) for count in counts]
        self._write(self._call, [0, 0, *(block.address for block in blocks), *addresses])
        return blocks
