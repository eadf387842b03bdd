"""What kernels are written against. One encoder launches at once; a plan's records instead."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeAlias

from kernelry_gpu.layout import Array, Block, DType, Shape, View, padding_for, round_up
from kernelry_gpu.limits import Tuning
from kernelry_gpu.sources import Source

if TYPE_CHECKING:
    from kernelry_gpu.programs import Program
    from kernelry_gpu.runtime import Runtime

# A call's input, a graph's value, or a View.
Operand: TypeAlias = Any
Rearrangement: TypeAlias = Callable[["Encoder", View], View]
_WORK_GROUP = 256


class Encoder:
    """Runs the launches of one kernel call. Temporaries return to the pool as they are dropped."""

    def __init__(self, runtime: "Runtime", tuning: Tuning) -> None:
        self.runtime, self.tuning = runtime, tuning

    def view(self, operand: Operand) -> View:
        if isinstance(operand, View):
            return operand
        return View.of(self._block_of(operand), operand.shape, operand.dtype)

    def read(self, operand: Operand) -> Array:
        array: Array = operand.numpy()
        return array

    def rearranged(self, operand: Operand, key: Hashable, make: Rearrangement) -> Block:
        """`operand` in a kernel's own layout: made once, and freed with the tensor."""
        block: Block = operand.cached(key, lambda: make(self, self.view(operand)).block)
        return block

    def empty(self, shape: Shape, dtype: DType, padding: int | None = None) -> View:
        """A new tensor, by default in the usual layout for its shape."""
        if padding is None:
            padding = padding_for(shape, dtype, self.tuning)
        return View.of(self._new_block(shape, dtype, padding), shape, dtype)

    def launch(
        self, source: Source, items: int, *arguments: Any, group: int = 0, work: int = 0
    ) -> None:
        """Run at least `items` work-items. The kernel must ignore those beyond.

        `work` counts its multiply-adds. Each byte of its arguments counts as one more.
        """
        if items:
            work += sum([x.stored_bytes for x in arguments if type(x) is Block])
            program = self.runtime.programs.get(source)
            # One size for each kernel, since PoCL compiles again for every size that it meets.
            if not group and not self.tuning.coarse:
                group = min(_WORK_GROUP, program.work_group, self.tuning.limits.work_group)
            self._submit(program, round_up(items, group or 1), group or 1, work, arguments)

    def _block_of(self, operand: Operand) -> Block:
        block: Block = operand.data
        return block

    def _new_block(self, shape: Shape, dtype: DType, padding: int) -> Block:
        return self.runtime.allocate(shape, dtype, padding)

    def _submit(
        self, program: "Program", items: int, group: int, work: int, arguments: tuple[Any, ...]
    ) -> None:
        self.runtime.bind(program.shared_kernel, enumerate(arguments))
        self.runtime.enqueue(program.shared_kernel, items, group, work)
