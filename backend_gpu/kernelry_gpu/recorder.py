"""Turning a graph's regions into launches, on blocks that have no buffers yet."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

import kernelry as kr
from kernelry.graph import Node, Region, Value
from kernelry_gpu.encoder import BuildError, Complaint, Encoder, Operand, Rearrangement
from kernelry_gpu.kernels import Task, encode
from kernelry_gpu.kernels.formulas import computed
from kernelry_gpu.kernels.mapping import as_usual, as_whole
from kernelry_gpu.layout import INT32, Array, Block, DType, Shape, View

if TYPE_CHECKING:
    from kernelry_gpu.programs import Program


@dataclass(slots=True)
class Launch:
    # The op that it is for.
    name: str
    program: "Program"
    items: int
    group: int
    work: int
    arguments: tuple[Any, ...]


@dataclass(eq=False, slots=True)
class Variable:
    """A value that is no constant, with the numbers of this recording."""

    shape: Shape
    dtype: DType
    view: Any = None
    # The copy that kernels share if they cannot follow its strides.
    whole: View | None = None


class Recorder(Encoder):
    """Work on constants is done at once. `numbered` fills in the free lengths of a shape."""

    def __init__(
        self, immediate: Encoder, numbered: Callable[[Any], Any], broken: set[Hashable]
    ) -> None:
        super().__init__(immediate.runtime, immediate.tuning)
        self._immediate, self._numbered, self._broken = immediate, numbered, broken
        self._variables: dict[Value, Variable] = {}
        self._signatures: dict[Value, Hashable] = {}
        self.name = "Reshape"
        self.launches: list[Launch] = []
        self.faults: Block | None = None
        self.complaints: list[tuple[DType, Complaint]] = []

    def operand(self, value: Value) -> Operand:
        if value.is_constant:
            return value
        if value not in self._variables:
            self._variables[value] = Variable(self._numbered(value.shape), value.dtype)
        return self._variables[value]

    def add(self, region: Region, order: Shape | None) -> None:
        first, *rest = tasks = [*map(self._task, region.nodes)]
        self._signatures[region.result] = tasks[-1].signature
        if rest:
            self.name, count = str(region.main.op), len(self.launches)
            try:
                fused = (computed if region.kind == "formula" else encode)(
                    self, first._replace(then=(*rest,))
                )
            except BuildError:
                del self.launches[count:]
                self._forget_copies()
            else:
                tasks[-1].output.view = fused
                return
        for task in tasks:
            self.name = task.name
            try:
                task.output.view = encode(self, task._replace(order=order))
            except BuildError as error:
                self._broken.add(task.signature)
                raise kr.Declined(str(error)) from None

    def stored(self, value: Value) -> View:
        """As an output of the graph."""
        try:
            return as_usual(self, self.strided(self.operand(value)))
        except BuildError as error:
            self._broken.add(self._signatures.get(value))
            raise kr.Declined(str(error)) from None

    def _forget_copies(self) -> None:
        for variable in self._variables.values():
            variable.whole = None

    def _task(self, node: Node) -> Task:
        inputs = {
            name: (*map(self.operand, x),) if isinstance(x, Sequence) else self.operand(x)
            for name, x in node.inputs.items()
        }
        attrs = {name: self._numbered(x) for name, x in node.attrs.items()}
        return Task(str(node.op), inputs, attrs, self.operand(node.output))

    @override
    def strided(self, operand: Operand) -> View:
        view: View = operand.view if type(operand) is Variable else super().strided(operand)
        return view

    @override
    def view(self, operand: Operand) -> View:
        if type(operand) is not Variable:
            return as_whole(self, self.strided(operand))
        operand.whole = operand.whole or as_whole(self, operand.view)
        return operand.whole

    @override
    def read(self, operand: Operand) -> Array | None:
        return None if type(operand) is Variable else operand.constant

    @override
    def encoding(self, operand: Operand) -> str:
        return operand.encoding if isinstance(operand, Value) else ""

    @override
    def rearranged(self, operand: Operand, key: Hashable, make: Rearrangement) -> Block:
        if not isinstance(operand, Value):
            return make(self, self.strided(operand)).block

        def from_host() -> Block:
            # Not operand.data, which would keep a second copy of every weight on the device.
            constant: Any = operand.constant
            plain = View.of(self.runtime.upload(constant, 0), constant.shape, constant.dtype)
            return make(self._immediate, plain).block

        block: Block = operand.cached(key, from_host)
        return block

    @override
    def fault(self, dtype: DType, complaint: Complaint) -> tuple[Block, int]:
        self.faults = self.faults or self.runtime.upload(np.zeros(4, INT32), 0)
        self.complaints.append((dtype, complaint))
        return self.faults, len(self.complaints)

    @override
    def _new_block(self, shape: Shape, dtype: DType, padding: int) -> Block:
        return self.runtime.block(shape, dtype, padding)

    @override
    def _submit(
        self, program: "Program", items: int, group: int, work: int, arguments: tuple[Any, ...]
    ) -> None:
        self.launches.append(Launch(self.name, program, items, group, work, arguments))
