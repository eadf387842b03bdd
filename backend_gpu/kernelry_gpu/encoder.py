"""What kernels are written against. One encoder launches at once; a plan's records instead."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeAlias

import kernelry as kr
from kernelry_gpu.layout import Array, Block, DType, Shape, View, padding_for, round_up
from kernelry_gpu.limits import Tuning
from kernelry_gpu.sources import Source

if TYPE_CHECKING:
    from kernelry_gpu.programs import Program
    from kernelry_gpu.runtime import Runtime

# A call's input, a graph's constant, a plan's variable, or a View.
Operand: TypeAlias = Any
Rearrangement: TypeAlias = Callable[["Encoder", View], View]
# What an index that is out of range becomes.
Complaint: TypeAlias = Callable[[int], Exception]
LARGEST_GROUP = 256


class BuildError(kr.BackendError):
    """The driver has refused one of the backend's own programs."""


class Encoder:
    """Runs the launches of one kernel call. Temporaries return to the pool as they are dropped."""

    def __init__(self, runtime: "Runtime", tuning: Tuning) -> None:
        self.runtime, self.tuning = runtime, tuning

    def strided(self, operand: Operand) -> View:
        """The operand where it lies."""
        if isinstance(operand, View):
            return operand
        return View.of(operand.data, operand.shape, operand.dtype)

    def view(self, operand: Operand) -> View:
        """The operand as a whole block."""
        return self.strided(operand)

    def read(self, operand: Operand) -> Array | None:
        """None if the host cannot know it yet."""
        array: Array = operand.numpy()
        return array

    def encoding(self, operand: Operand) -> str:
        """The narrower type that a weight is known to fit, if any."""
        return ""

    def rearranged(self, operand: Operand, key: Hashable, make: Rearrangement) -> Block:
        """`operand` in a kernel's own layout: made once, and freed with the tensor."""
        if isinstance(operand, View):
            return make(self, operand).block
        block: Block = operand.cached(key, lambda: make(self, self.strided(operand)).block)
        return block

    def fault(self, dtype: DType, complaint: Complaint) -> tuple[Block, int]:
        """Where a launch leaves an index that `read` did not give, and the number to leave."""
        raise NotImplementedError

    def empty(self, shape: Shape, dtype: DType, padding: int | None = None) -> View:
        """A new tensor, by default in the usual layout for its shape."""
        if padding is None:
            padding = padding_for(shape, dtype, self.tuning)
        return View.of(self._new_block(shape, dtype, padding), shape, dtype)

    def group_for(self, source: Source) -> int:
        """One size for each kernel, since PoCL compiles again for every size that it meets."""
        if self.tuning.coarse:
            return 1
        limits = LARGEST_GROUP, self.runtime.programs.get(source).work_group
        return 1 << min(*limits, self.tuning.limits.work_group).bit_length() - 1

    def launch(
        self, source: Source, items: int, *arguments: Any, group: int = 0, work: int = 0
    ) -> None:
        """Run at least `items` work-items. The kernel must ignore those beyond.

        `work` counts its multiply-adds. Each byte of its arguments counts as one more.
        """
        if items:
            work += sum([x.stored_bytes for x in arguments if type(x) is Block])
            # A user's kernel may not allow for the offsets of a launch that is cut.
            work *= source.own_text is None
            program, group = self.runtime.programs.get(source), group or self.group_for(source)
            self._submit(program, round_up(items, group), group, work, arguments)

    def _new_block(self, shape: Shape, dtype: DType, padding: int) -> Block:
        return self.runtime.allocate(shape, dtype, padding)

    def _submit(
        self, program: "Program", items: int, group: int, work: int, arguments: tuple[Any, ...]
    ) -> None:
        self.runtime.bind(program.shared_kernel, enumerate(arguments))
        self.runtime.enqueue(program.shared_kernel, items, group, work)
