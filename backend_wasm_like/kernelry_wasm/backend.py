"""The `wasm` backend. Its kernels are the cpu backend's, generated for another target."""

import math
from typing import Any

import numpy as np
from typing_extensions import override

import kernelry as kr
import kernelry_cpu.runtime.cache_folder  # noqa: F401 - defines the flag
from kernelry.graph import Graph, Node, Value
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.lowering import support
from kernelry_cpu.lowering.lower import lower
from kernelry_cpu.runtime.binding import BoundProgram, Compiling
from kernelry_cpu.runtime.eager import EagerPrograms
from kernelry_cpu.simd.targets import WASM, WASM_RELAXED
from kernelry_wasm.heap import Block

kr.flags.define(
    "wasm_relaxed_simd", True, "Fused multiply-adds; off gives the same bits on every machine."
)


class WasmBackend(Compiling, kr.Backend[Block]):
    """A handle is a `Block` of the linear memory, with its `address` and `nbytes`."""

    computes_float16 = False

    def __init__(self) -> None:
        from kernelry_wasm.sandbox import Sandbox  # loads wasmtime

        self.sandbox = Sandbox()
        self.eager = EagerPrograms(self._build)

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Block:
        """A handle for a kernel's result. Its contents are undefined."""
        return self.sandbox.allocate(math.prod(shape) * np.dtype(dtype).itemsize)

    @override
    def upload(self, array: Array) -> Block:
        block = self.sandbox.allocate(array.nbytes)
        self.sandbox.write(block.address, array.ctypes.data, array.nbytes)
        return block

    @override
    def download(self, data: Block, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        if not isinstance(data, Block) or data.nbytes != array.nbytes:
            raise kr.BackendError(
                f"wasm: a kernel returned {data!r} for a {dtype} tensor of shape {shape}. "
                "Return what call.backend.allocate(*call.outputs[0]) gave."
            )
        self.sandbox.read(data.address, array.ctypes.data, array.nbytes)
        if dtype.kind == "f":
            # The one thing that WebAssembly leaves to the machine is the bits of a NaN.
            np.copyto(array, np.nan, where=np.isnan(array))
        return array

    @override
    def can_compile(self, node: Node) -> bool:
        return support.can_lower(node)

    @override
    def compile(self, graph: Graph) -> BoundProgram:
        return self._build(graph, [])

    @override
    def export(self, request: kr.ExportRequest) -> dict[str, bytes]:
        from kernelry_wasm.exporting import export

        return export(request)

    def _build(self, graph: Graph, weights: list[Value]) -> BoundProgram:
        from kernelry_wasm.executable import Executable

        relaxed = kr.flags.wasm_relaxed_simd
        program = lower(graph, WASM_RELAXED if relaxed else WASM, 1, weights, exact=not relaxed)
        return BoundProgram(Executable(self.sandbox, program), program, graph, self)


def _run(call: kr.Call) -> Any:
    if call.name == "Reshape":
        return call.inputs["x"].data
    return call.backend.eager.run(call, kr.flags.wasm_relaxed_simd)


def _takes(call: kr.Call) -> bool:
    # A call's other inputs have the dtype of its result, or are indices and conditions.
    first = next(iter(call.inputs.values()))
    dtypes = [(first[0] if type(first) is tuple else first).dtype, call.outputs[0].dtype]
    op = str(call.name)
    return support.takes(op, dtypes) and support.suits(op, call.inputs, call.attrs)


# To go before one of these on float32, a user's kernel needs `override=True`. Users may already
# have their own for any other name or dtype, so those stay replaceable.
_RESERVED = {
    *support.FLOAT_ANCHORS,
    *support.MOVEMENTS,
    *support.GATHERS,
    *("Add", "Sub", "Multiply", "RealDiv", "Maximum", "Minimum", "Neg", "Abs", "Square", "Sqrt"),
    *("Exp", "Expm1", "Log", "Log1p", "Pow", "Floor", "Ceil", "Trunc", "Round", "Sign", "Erf"),
    *("SquaredDifference", "Tanh", "Relu", "Relu6", "ClipByValue", "Prelu", "LeakyRelu", "Elu"),
    *("Sigmoid", "SelectGreater", "StopGradient", "FusedBatchNorm", "Softmax"),
    *("Sum", "Mean", "Max", "Min"),
}
_DTYPES = [np.dtype(code) for code in "?bhiqBHIQefd"]

for _name in support.KERNELS:
    _dtypes = [
        x
        for x in _DTYPES
        if support.takes(_name, [x])
        and not (x == kr.float32 and _name in _RESERVED)
        and (x.kind == "f" or _name not in (*support.LAYERS, "MatMulNBits"))
        and (x in (kr.int8, kr.uint8) or _name not in support.INTEGER_PRODUCTS)
        and (x.kind == "f" or _name not in ("Quantize", "Dequantize"))
    ]
    kr.register_kernel(_name, "wasm", _dtypes, supports=_takes, replaceable=True)(_run)
    if _name in _RESERVED:
        kr.register_kernel(_name, "wasm", dtypes=["float32"])(_run)
