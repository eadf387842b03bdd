"""The `cpu` backend: generated SIMD kernels for plans and large calls, NumPy for the rest."""

import math
from collections.abc import Hashable
from typing import Any

import kernelry as kr
import kernelry_cpu.cache_folder  # noqa: F401 - defines the flag
from kernelry.graph import Graph, Node, Value
from kernelry_cpu import native_code
from kernelry_cpu.executable import Executable
from kernelry_cpu.impl import HostBackend
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.kernels import binding
from kernelry_cpu.kernels.lowering import HEADS, can_lower, lower
from kernelry_cpu.simd.targets import NATIVE_TARGETS

_MAX_EAGER_PROGRAMS = 512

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
        self._eager: dict[Hashable, tuple[Executable, list[int | None]]] = {}

    @property
    def small_call_limit(self) -> int:  # type: ignore[override]
        return int(kr.flags.cpu_small_call_limit)

    def can_compile(self, node: Node) -> bool:
        return can_lower(node) and native_code.host_target() is not None

    def compile(self, graph: Graph) -> "CompiledGraph":
        return CompiledGraph(graph)

    def run_eagerly(self, call: kr.Call) -> Array:
        key = (binding.signature_of(call), kr.flags.cpu_target, kr.flags.num_threads)
        found = self._eager.get(key)
        if found is None:
            if len(self._eager) >= _MAX_EAGER_PROGRAMS:
                self._eager.clear()
            graph, weights = binding.graph_of(call)
            executable = _build(graph, weights)
            found = self._eager[key] = executable, _input_positions(executable, graph)
        executable, positions = found
        operands = binding.operands_of(call)
        arrays: list[Any] = [
            buffer.literal if at is None else binding.handle_of(buffer, operands[at], self.upload)
            for buffer, at in zip(executable.given, positions, strict=True)
        ]
        return executable.run([array.ctypes.data for array in arrays], arrays)[0]


class CompiledGraph:
    """A graph with its constants packed, as a function of its inputs' arrays."""

    def __init__(self, graph: Graph) -> None:
        self._executable = _build(graph, [])
        positions = _input_positions(self._executable, graph)
        self._inputs = [(slot, at) for slot, at in enumerate(positions) if at is not None]
        self._constants = [
            binding.handle_of(buffer, buffer.value, lambda array: array)
            if buffer.value is not None and buffer.value.is_constant
            else buffer.literal
            for buffer in self._executable.given
        ]
        self._addresses = [0 if array is None else array.ctypes.data for array in self._constants]

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        return self._executable.run(self._bind(inputs), (self, inputs))

    def timed(self, *inputs: Array) -> tuple[tuple[Array, ...], list[tuple[str, float]]]:
        return self._executable.timed(self._bind(inputs), (self, inputs))

    def _bind(self, inputs: tuple[Array, ...]) -> list[int]:
        addresses = self._addresses.copy()
        for slot, at in self._inputs:
            addresses[slot] = inputs[at].ctypes.data
        return addresses


def _build(graph: Graph, weights: list[Value]) -> Executable:
    target = NATIVE_TARGETS.get(kr.flags.cpu_target) or native_code.host_target()
    assert target is not None
    program = lower(graph, target, kr.flags.num_threads, weights)
    return Executable(program, [value.shape for value in graph.outputs])


def _input_positions(executable: Executable, graph: Graph) -> list[int | None]:
    positions = {value: i for i, value in enumerate(graph.inputs)}
    return [positions.get(buffer.value) for buffer in executable.given]


def _is_worth_generated_code(call: kr.Call) -> bool:
    # A lone column would be packed into a panel many times its size, to be read once.
    dot_product = "MatMul" in call.name and math.prod(call.outputs[0].shape[1:]) == 1
    return not dot_product and native_code.host_target() is not None


def _run(call: kr.Call) -> Array:
    backend: CpuBackend = call.backend
    return backend.run_eagerly(call)


for _name in HEADS:
    kr.register_kernel(_name, "cpu", dtypes=["float32"], supports=_is_worth_generated_code)(_run)
