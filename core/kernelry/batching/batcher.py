"""The interceptor behind `vmap`.

The function sees tensors with the shape of one example, whose storage holds the whole batch. A
call on any of them becomes, by the first of these that works:

    its family's rule       Exp(float32[3])  ->  Exp(float32[size, 3])
    its decomposition       whose pieces come back here
    a Scan over the batch

Those calls go on to the interceptors below, so a tape or a trace sees ordinary ops.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from kernelry.autodiff.tape import is_differentiating, named_like
from kernelry.batching.operands import BatchCall, Operand
from kernelry.batching.rules import rule_for
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dims import Length
from kernelry.engine.data.spec import Attrs, Inputs, Spec, each_input, map_inputs
from kernelry.engine.data.storage import Absent, Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import TraceError
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.engine.execution.routing import MAX_NESTING, Request
from kernelry.engine.execution.scope import intercept
from kernelry.graph.nested.bodies import Flat, scanned

_NO_DATA = (
    "stands for every example of a vmap, so it has no data: Python cannot branch on it or convert "
    "it, no shape may depend on it, and it must not be kept after that call. Use kr.where, "
    "kr.cond or kr.while_loop, or pass it with None in in_axes."
)


class Batched(Absent):
    __slots__ = ("owner", "whole")

    def __init__(self, whole: Storage, owner: "Batcher") -> None:
        super().__init__(Spec(whole.spec.shape[1:], whole.spec.dtype), TraceError, _NO_DATA)
        self.whole, self.owner = whole, owner


class Batcher:
    # Filled by the module that has those rules, which needs batchers itself.
    nested: ClassVar[dict[str, Callable[[BatchCall], list[Operand]]]] = {}

    def __init__(self, size: Length) -> None:
        self._size = size
        # The calls whose decompositions are running.
        self._inside: list[Hashable] = []

    def tensor_of(self, x: Operand) -> Tensor:
        storage = x.data._storage
        return Tensor(Batched(storage, self) if x.varies else storage, x.data.device)

    def operand_of(self, x: Tensor) -> Operand:
        storage = x._storage
        if type(storage) is Batched and storage.owner is self:
            return Operand(Tensor(storage.whole, x.device), True)
        return Operand(Tensor(storage, x.device), False)

    def __call__(self, name: str, inputs: Inputs, attrs: Attrs) -> Any:
        operands = map_inputs(self.operand_of, inputs)
        if not any(x.varies for x in each_input(operands)):
            return dispatch(name, inputs, attrs)
        request = Request.remembered(name, map_inputs(lambda x: x._storage.spec, inputs), attrs)
        call = BatchCall(name, operands, attrs, request.outputs, self._size)
        if name in self.nested:
            results = self.nested[name](call)
        elif (rule := rule_for(request.op)) and (ys := rule(call)) is not None:
            results = [Operand(y, True) for y in as_tuple(ys)]
        else:
            results = self._by_pieces(request, inputs) or _one_by_one(call)
        return self.tensor_of(results[0]) if len(results) == 1 else (*map(self.tensor_of, results),)

    def _by_pieces(self, request: Request, inputs: Inputs) -> list[Operand]:
        op = request.op
        # The pieces' gradient need not be the one that a user has declared.
        keeps_rule = op.grad and not op.traits.built_in and is_differentiating()
        if keeps_rule or request.key in self._inside or len(self._inside) >= MAX_NESTING:
            return []
        self._inside.append(request.key)
        try:
            for parts in (each for each in op.decompositions if not each.last_resort):
                with suppress(TraceError), intercept(self):  # it may read its inputs
                    ys = as_tuple(parts.fn(inputs, request.attrs))
                    return [self.operand_of(as_tensor(op.name, y)) for y in ys]
        finally:
            self._inside.pop()
        return []


def mapped(f: Flat, operands: Sequence[Operand], size: Length) -> list[Operand]:
    """`vmap` over flat lists."""
    batcher = Batcher(size)
    with intercept(batcher):
        return [*map(batcher.operand_of, f(*map(batcher.tensor_of, operands)))]


def _one_by_one(call: BatchCall) -> list[Operand]:
    operands = [*each_input(call.inputs)]

    def step(*given: Tensor) -> Sequence[Tensor]:
        rows = iter(given)
        own = named_like(call.inputs, (next(rows) if x.varies else x.data for x in operands))
        return as_tuple(dispatch(call.op, own, call.attrs))

    xs = [x.data for x in operands if x.varies]
    return [Operand(y, True) for y in scanned(step, [], xs, call.size)]
