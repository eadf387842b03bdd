"""The `cpu` backend: generated SIMD kernels for plans and large calls, NumPy for the rest."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from typing_extensions import override

import kernelry as kr
import kernelry_cpu.impl  # first, as its docstring explains
import kernelry_cpu.irregular
import kernelry_cpu.runtime.cache_folder  # noqa: F401 - defines the flag
from kernelry.graph import Graph, Node, Value
from kernelry_cpu.impl import HostBackend
from kernelry_cpu.lowering.lower import lower
from kernelry_cpu.lowering.support import (
    FLOAT_ANCHORS,
    LAYERS,
    QUANTIZED_PRODUCTS,
    can_lower,
    suits,
    takes,
)
from kernelry_cpu.native import loader
from kernelry_cpu.native.executable import Executable
from kernelry_cpu.native.heap import return_free_pages
from kernelry_cpu.native.packing_thread import packing_meanwhile
from kernelry_cpu.numba_kernel import NumbaKernel
from kernelry_cpu.runtime.binding import BoundProgram, Compiling
from kernelry_cpu.runtime.eager import EagerPrograms
from kernelry_cpu.simd.targets import ALL_TARGETS

kr.flags.define(
    "cpu_target", "host", "The instruction set of cpu's kernels.", choices=("host", *ALL_TARGETS)
)
kr.flags.define(
    "cpu_small_call_limit",
    4096,
    "Eager calls whose arrays all have fewer elements go to NumPy.",
    minimum=0,
)

# In bytes, packed.
_MANY_WEIGHTS = 1 << 26


class CpuBackend(Compiling, HostBackend):
    forward_to = "reference"
    computes_float16 = False

    def __init__(self) -> None:
        self.eager = EagerPrograms(self._build)

    @property
    @override
    def small_call_limit(self) -> int:  # type: ignore[override]
        return int(kr.flags.cpu_small_call_limit)

    @override
    def can_compile(self, node: Node) -> bool:
        return can_lower(node) and loader.is_available()

    @override
    def link_kernel(self, kernel: Callable[[kr.Call], Any], call: kr.Call) -> object:
        if not isinstance(kernel, NumbaKernel) or not loader.is_available():
            return None
        from kernelry_cpu.native.numba_entry import entry_for  # imports numba

        return entry_for(kernel, call)

    @override
    def compile(self, graph: Graph) -> BoundProgram | None:
        try:
            return self._build(graph, [])
        except loader.NotExecutableError:
            return None

    @override
    def export(self, request: kr.ExportRequest) -> dict[str, bytes]:
        from kernelry_cpu.exporting.native import export

        return export(request)

    def _build(self, graph: Graph, weights: list[Value]) -> BoundProgram:
        if not loader.is_available():
            raise loader.NotExecutableError
        program = lower(
            graph, loader.target_named(kr.flags.cpu_target), kr.flags.num_threads, weights
        )
        compiles = program.threads > 1 and not all(map(loader.is_loaded, program.kernels()))
        with packing_meanwhile(program, self.upload) if compiles else nullcontext():
            executable = Executable(program)
        bound = BoundProgram(executable, program, graph, self)
        if not weights and sum(x.nbytes for x in executable.given if x.layout) > _MANY_WEIGHTS:
            return_free_pages()
        return bound


def _is_worth_generated_code(call: kr.Call) -> bool:
    # A lone column would be packed into a panel many times its size, to be read once.
    dot_product = "MatMul" in call.name and math.prod(call.outputs[0].shape[1:]) == 1
    return not dot_product and loader.is_available()


def _run(call: kr.Call) -> Any:
    try:
        return call.backend.eager.run(call, (kr.flags.cpu_target, kr.flags.num_threads))
    except loader.NotExecutableError:
        # The call was routed here before the system first refused to run new code.
        arrays = {name: x.data for name, x in call.inputs.items()}
        with kr.use_backend("reference"):
            y = kr.run_kernel(call.name, arrays, call.attrs)
        return tuple(each.numpy() for each in y) if isinstance(y, tuple) else y.numpy()


def _has_many_lines(call: kr.Call) -> bool:
    """Whether an argmax beats NumPy's, which is as fast along a long line."""
    shape, axes = call.inputs["x"].shape, call.attrs["axes"]
    if not axes or 0 in shape or axes[-1] - axes[0] >= len(axes):
        return False
    length, side_by_side = math.prod(shape[axis] for axis in axes), math.prod(shape[axes[-1] + 1 :])
    return (length <= 64 or side_by_side >= 32) and loader.is_available()


def _suits(call: kr.Call) -> bool:
    return suits(str(call.name), call.inputs, call.attrs) and loader.is_available()


for _name in LAYERS:
    _dtypes = [x for x in (kr.float16, kr.float32, kr.float64) if takes(_name, [x])]
    kr.register_kernel(_name, "cpu", _dtypes, supports=_suits, replaceable=True)(_run)
for _name in ("ArgMax", "ArgMin"):
    kr.register_kernel(_name, "cpu", dtypes=["float32"], supports=_has_many_lines)(_run)
kr.register_kernel("TopK", "cpu", supports=lambda _: loader.is_available(), replaceable=True)(_run)
for _name in QUANTIZED_PRODUCTS:
    _dtypes = [kr.float32] if _name == "MatMulNBits" else [kr.int8, kr.uint8]
    kr.register_kernel(_name, "cpu", _dtypes, supports=_suits, replaceable=True)(_run)
for _name in FLOAT_ANCHORS:
    kr.register_kernel(_name, "cpu", dtypes=["float32"], supports=_is_worth_generated_code)(_run)
