"""The state of one lowering: the program so far, and where each value of the graph lies."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping

from kernelry.graph import Graph, Node, Value
from kernelry_cpu.kernels import elementwise
from kernelry_cpu.lowering import peepholes
from kernelry_cpu.lowering.expression import Literal, Operand
from kernelry_cpu.program.piecewise import Piecewise
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import Buffer, View
from kernelry_cpu.simd.elements import FLOAT16, FLOAT32


class Lowering:
    """`weights` are inputs that, like constants, keep a packed copy from call to call.

    `places` says where some values should be written, and `winograd` which convolutions may take
    that way.
    """

    def __init__(
        self,
        graph: Graph,
        program: Program,
        weights: Iterable[Value],
        places: Mapping[Value, View],
        winograd: Container[Node],
    ) -> None:
        self.graph, self.program, self.places, self.winograd = graph, program, places, winograd
        self.bakes = peepholes.may_bake(graph)
        self._weights = set(weights)
        self._values: dict[Value, View | Piecewise] = {}
        # A body's inputs that are not its own to write to.
        self.borrowed: Container[Buffer] = ()
        # The number of the region that is being lowered, and of the last that reads each value.
        self.turn, self.last_reads = 0, dict[Value, float]()
        self._shared: dict[Hashable, View] = {}

    def __setitem__(self, value: Value, where: View | Piecewise) -> None:
        self._values[value] = where

    def __getitem__(self, operand: Operand) -> View:
        """A pad or a join is stored now, if it was not yet."""
        found = self.in_pieces(operand)
        if isinstance(found, Piecewise):
            assert isinstance(operand, Value)
            found = elementwise.copy(self.program, self.place_for(operand), found)
            self._values[operand] = found
        return found

    def in_pieces(self, operand: Operand) -> View | Piecewise:
        """For a reader that can take a pad or a join as it lies."""
        if isinstance(operand, Literal):
            return self.program.filled(operand.number, operand.dtype)
        if operand not in self._values:
            buffer = Buffer(operand.spec.size, operand.dtype, operand)
            self._values[operand] = View.whole(buffer, operand.shape)
        return self._values[operand]

    def widened(self, value: Value) -> View:
        """For a kernel that cannot read float16."""
        if value.dtype != FLOAT16:
            return self[value]
        return elementwise.stored(self.program, self.in_pieces(value), FLOAT32)

    def shared(self, key: Hashable, make: Callable[[], View]) -> View:
        """Another form of a value, which is made once for all its readers."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def new(self, value: Value) -> View:
        return self.program.new(value.shape, value.dtype)

    def place_for(self, value: Value) -> View:
        return self.places.get(value) or self.new(value)

    def may_overwrite(self, value: Value, others: Container[Value]) -> bool:
        """Whether it is dense, in memory that no later region and none of the `others` can see."""
        view = self.in_pieces(value)
        if not isinstance(view, View) or not view.is_dense:
            return False
        return not (view.buffer.is_given or view.buffer in self.borrowed) and not any(
            self.lies_in(x, view.buffer)
            for x in self._values
            if x in others or self.last_reads.get(x, 0) > self.turn
        )

    def lies_in(self, value: Value, buffer: Buffer) -> bool:
        found = self.in_pieces(value)
        views = [found] if isinstance(found, View) else [piece.view for piece in found.pieces]
        return any(view.buffer is buffer for view in views)

    def name_steps(self, first: int, name: str) -> None:
        """What profiles call those from `first` on that have no name yet."""
        for step in self.program.steps[first:]:
            step.name = step.name or str(name)

    def is_weight(self, value: Value) -> bool:
        return value.is_constant or value in self._weights
