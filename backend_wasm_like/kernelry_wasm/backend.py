"""The `wasm` backend. Its kernels are the cpu backend's, generated for another target."""

import math
from typing import Any

import numpy as np

import kernelry as kr
import kernelry_cpu.cache_folder  # noqa: F401 - defines the flag
from kernelry.graph import Graph, Node, Value
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.kernels.binding import BoundProgram, EagerPrograms
from kernelry_cpu.kernels.lowering import KERNELS, can_lower, lower
from kernelry_cpu.simd.targets import WASM, WASM_RELAXED
from kernelry_wasm.heap import Block

kr.flags.define(
    "wasm_relaxed_simd", True, "Fused multiply-adds; off gives the same bits on every machine."
)


class WasmBackend(kr.Backend):
    """A handle is a `Block` of the linear memory, with its `address` and `nbytes`."""

    def __init__(self) -> None:
        from kernelry_wasm.sandbox import Sandbox  # loads wasmtime

        self.sandbox = Sandbox()
        self.eager = EagerPrograms(self._build)

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Block:
        """A handle for a kernel's result. Its contents are undefined."""
        return self.sandbox.allocate(math.prod(shape) * np.dtype(dtype).itemsize)

    def upload(self, array: Array) -> Block:
        block = self.sandbox.allocate(array.nbytes)
        self.sandbox.write(block.address, array.ctypes.data, array.nbytes)
        return block

    def download(self, data: Block, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        if not isinstance(data, Block) or data.nbytes != array.nbytes:
            raise kr.BackendError(
                f"wasm: a kernel returned {data!r} for a {dtype} tensor of shape {shape}. "
                "Return what call.backend.allocate(*call.outputs[0]) gave."
            )
        self.sandbox.read(data.address, array.ctypes.data, array.nbytes)
        if dtype == kr.float32:
            # The one thing that WebAssembly leaves to the machine is the bits of a NaN.
            np.copyto(array, np.float32(np.nan), where=np.isnan(array))
        return array

    def can_compile(self, node: Node) -> bool:
        return can_lower(node)

    def compile(self, graph: Graph) -> BoundProgram:
        return self._build(graph, [])

    def _build(self, graph: Graph, weights: list[Value]) -> BoundProgram:
        from kernelry_wasm.executable import Executable

        relaxed = kr.flags.wasm_relaxed_simd
        program = lower(graph, WASM_RELAXED if relaxed else WASM, 1, weights, exact=not relaxed)
        return BoundProgram(Executable(self.sandbox, program), graph, self)


def _run(call: kr.Call) -> Any:
    if call.name == "Reshape":
        return call.inputs["x"].data
    return call.backend.eager.run(call, kr.flags.wasm_relaxed_simd)


for _name in KERNELS:
    kr.register_kernel(_name, "wasm", dtypes=["float32"])(_run)
