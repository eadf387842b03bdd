"""A call as a batching rule sees it. A batch always lies along the first axis."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from kernelry.engine.data.dims import Dim, Length
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec, each_input, map_inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.ops.arguments import with_rank
from kernelry.ops.manipulation import broadcast_to, permute_dims, reshape


class Operand(NamedTuple):
    """A value for each example if it `varies`, else one for all."""

    data: Tensor
    varies: bool

    @property
    def shape(self) -> Shape:
        """That of one example."""
        return self.data.shape[self.varies :]

    def whole(self, size: Length) -> Tensor:
        """With a batch axis, repeated along that if need be."""
        return self.data if self.varies else broadcast_to(self.data, (size, *self.shape))

    def aligned(self, rank: int) -> Tensor:
        """Such that it broadcasts against a batch of examples of this rank."""
        if not self.varies:
            return self.data
        return shaped(self.data, (self.data.shape[0], *with_rank(self.shape, rank)))


class BatchCall(NamedTuple):
    """`inputs` are Operands. `attrs` and `outputs` are those for one example."""

    op: str
    inputs: Inputs
    attrs: Attrs
    outputs: tuple[Spec, ...]
    size: Length

    def varies_only_in(self, *names: str) -> bool:
        others = {name: x for name, x in self.inputs.items() if name not in names}
        return not any(x.varies for x in each_input(others))

    def again(self, attrs: Attrs | None = None, /, **inputs: Any) -> Any:
        """The same kernel on the operands' data, with some attributes and inputs changed."""
        given = map_inputs(lambda x: x.data, self.inputs) | inputs
        return dispatch(self.op, given, {**self.attrs, **(attrs or {})})

    def batch_of(self, y: Tensor) -> Tensor:
        """The result, from its elements in the right order."""
        return shaped(y, (self.size, *self.outputs[0].shape))


# Gives a batch for each output, or None if it does not cover the call.
Rule: TypeAlias = Callable[[BatchCall], Any]


def shaped(x: Tensor, shape: Shape) -> Tensor:
    is_same = len(shape) == x.ndim and all(map(Dim.same, shape, x.shape))
    return x if is_same else reshape(x, shape)


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """With no copy if only axes of length 1 move."""
    long = [i for i in order if not Dim.same(x.shape[i], 1)]
    if long == sorted(long):
        return shaped(x, tuple(x.shape[i] for i in order))
    return permute_dims(x, order)


def moved(x: Tensor, source: int, target: int) -> Tensor:
    order = [i for i in range(x.ndim) if i != source]
    return permuted(x, [*order[:target], source, *order[target:]])


def merged(x: Tensor, axis: int = 0) -> Tensor:
    """A batch in which the examples follow each other along their own `axis`."""
    size, *shape = x.shape
    return shaped(moved(x, 0, axis), (*shape[:axis], size * shape[axis], *shape[axis + 1 :]))


def parted(y: Tensor, size: Length, shape: Shape, axis: int = 0) -> Tensor:
    """The reverse of `merged`, for examples of `shape`."""
    return moved(shaped(y, (*shape[:axis], size, *shape[axis:])), axis, 0)
