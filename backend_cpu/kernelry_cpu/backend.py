"""The `cpu` backend: generated SIMD kernels for plans and large calls, NumPy for the rest."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import kernelry as kr
import kernelry_cpu.cache_folder  # noqa: F401 - defines the flag
from kernelry.graph import Graph, Node, Value
from kernelry_cpu import native_code
from kernelry_cpu.executable import Executable
from kernelry_cpu.impl import HostBackend
from kernelry_cpu.kernels import positions
from kernelry_cpu.kernels.binding import BoundProgram, EagerPrograms, packing_meanwhile
from kernelry_cpu.kernels.lowering import HEADS, can_lower, lower
from kernelry_cpu.simd.targets import NATIVE_TARGETS

kr.flags.define(
    "cpu_target", "host", "The instruction set of cpu's kernels.", choices=("host", *NATIVE_TARGETS)
)
kr.flags.define(
    "cpu_small_call_limit",
    4096,
    "Eager calls whose arrays all have fewer elements go to NumPy.",
    minimum=0,
)


class CpuBackend(HostBackend):
    forward_to = "reference"

    def __init__(self) -> None:
        self.eager = EagerPrograms(self._build)

    @property
    def small_call_limit(self) -> int:  # type: ignore[override]
        return int(kr.flags.cpu_small_call_limit)

    def can_compile(self, node: Node) -> bool:
        return can_lower(node) and native_code.is_available()

    def compile(self, graph: Graph) -> Callable[..., tuple[Any, ...]]:
        try:
            return self._build(graph, [])
        except native_code.NotExecutableError:
            return lambda *arrays: _in_numpy(graph, *arrays)

    def _build(self, graph: Graph, weights: list[Value]) -> BoundProgram:
        if not native_code.is_available():
            raise native_code.NotExecutableError
        target = NATIVE_TARGETS.get(kr.flags.cpu_target) or native_code.host_target()
        assert target is not None
        program = lower(graph, target, kr.flags.num_threads, weights)
        shapes = [value.shape for value in graph.outputs]
        compiles = program.threads > 1 and not all(map(native_code.is_loaded, program.kernels()))
        with packing_meanwhile(program, self.upload) if compiles else nullcontext():
            executable = Executable(program, shapes)
        return BoundProgram(executable, graph, self)


def _is_worth_generated_code(call: kr.Call) -> bool:
    # A lone column would be packed into a panel many times its size, to be read once.
    dot_product = "MatMul" in call.name and math.prod(call.outputs[0].shape[1:]) == 1
    return not dot_product and native_code.is_available()


def _run(call: kr.Call) -> Any:
    try:
        return call.backend.eager.run(call, (kr.flags.cpu_target, kr.flags.num_threads))
    except native_code.NotExecutableError:
        arrays = {name: x.data for name, x in call.inputs.items()}
        return _in_numpy(kr.run_kernel, call.name, arrays, call.attrs)[0]


def _in_numpy(function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """For a call that was routed here before the system first refused to run new code."""
    with kr.use_backend("reference"):
        results = function(*arguments)
    return tuple(y.numpy() for y in (results if isinstance(results, tuple | list) else [results]))


def _has_many_lines(call: kr.Call) -> bool:
    suits = positions.suits(call.inputs["x"].shape, call.attrs["axes"])
    return suits and native_code.is_available()


def _run_positions(call: kr.Call) -> Any:
    return _run(call).astype(call.outputs[0].dtype)


for _name in positions.POSITIONS:
    kr.register_kernel(_name, "cpu", dtypes=["float32"], supports=_has_many_lines)(_run_positions)
for _name in HEADS:
    kr.register_kernel(_name, "cpu", dtypes=["float32"], supports=_is_worth_generated_code)(_run)
