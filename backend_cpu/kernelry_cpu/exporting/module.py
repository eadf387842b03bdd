"""One LLVM module for a whole model: its kernels, its bytecode and the driver."""

from collections.abc import Iterable, Mapping, Sequence

import kernelry as kr
from kernelry_cpu.exporting.bytecode import Bound, Registers, record
from kernelry_cpu.exporting.driver import Driver, constant, kernel_name
from kernelry_cpu.exporting.weights import Weights
from kernelry_cpu.program.program import Program
from kernelry_cpu.simd.compiler import Machine, compile_object
from kernelry_cpu.simd.runner import SerialRunner
from kernelry_cpu.simd.targets import Target


def bound(variant: kr.ExportVariant, program: Program) -> Bound:
    inputs = {value: i for i, value in enumerate(variant.graph.inputs)}
    places = {value: i for value, i in inputs.items() if value not in variant.scalars}
    return Bound(program, variant.guards, places, variant.scalars)  # type: ignore[arg-type]


class Module:
    """Each of the `tables` is the variants of one entry point. `attributes` are the driver's."""

    def __init__(
        self,
        request: kr.ExportRequest,
        target: Target,
        tables: Mapping[str, Sequence[Bound]],
        weights: Weights,
        attributes: str = "",
    ) -> None:
        programs = [each.program for table in tables.values() for each in table]
        self.kernels = kernels = [
            *dict.fromkeys(kernel for each in programs for kernel in each.kernels())
        ]
        counts = len(request.lengths), len(request.inputs), len(request.outputs)
        registers = Registers(*counts, kernels)
        self.records = {
            name: [record(each, registers, weights.offset_of) for each in table]
            for name, table in tables.items()
        }
        count = max(each.registers for records in self.records.values() for each in records)
        self.driver = Driver(target, registers, count, weights.stamp, attributes)
        self._parts = self.driver.shared()
        self._parts += SerialRunner(target).function().parts("runner", linkage="internal")
        for i, kernel in enumerate(kernels):
            self._parts += kernel.function().parts(kernel_name(i), linkage="internal")
        for name, records in self.records.items():
            data = b"".join(each.data for each in records) + b"\0"
            self._parts.append(f"@{name} = internal constant {constant(data)}")

    def compiled(self, entries: Iterable[str], machine: Machine) -> bytes:
        return compile_object("\n".join(dict.fromkeys([*self._parts, *entries])), machine)
