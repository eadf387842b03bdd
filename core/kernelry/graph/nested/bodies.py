"""Loops and branches over flat lists of tensors, for importers and for the rules of transforms.

Each traces its functions once. Any tensor that they use from outside becomes a capture, so that a
tape or a trace around the call sees all that the result depends on.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from typing_extensions import override

from kernelry.engine.data.dims import Length
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.engine.execution.scope import current_scope
from kernelry.graph.ir import Graph, Schedule, Value
from kernelry.graph.nested.nodes import COND, SCAN, WHILE
from kernelry.graph.rewriting import live_nodes
from kernelry.graph.tracing import Symbol, Trace

Flat: TypeAlias = Callable[..., Sequence[Tensor]]


class BodyTrace(Trace):
    """Traces functions into bodies that share their captures."""

    def __init__(self) -> None:
        super().__init__()
        self._captures: dict[Storage, tuple[Value, Tensor]] = {}
        self._readable: list[Symbol] = []
        self._watched = [
            x for each in current_scope().interceptors if (x := getattr(each, "watched", None))
        ]

    def traced(self, f: Flat, specs: Sequence[Spec]) -> tuple[list[Value], list[Value]]:
        """The inputs and the outputs of `f`."""
        inputs = [*map(Value, specs)]
        with self.recording():
            return inputs, [*map(self.value_of, f(*map(self.tensor_of, inputs)))]

    def closed(
        self, *sides: tuple[Sequence[Value], Sequence[Value]]
    ) -> tuple[list[Graph], tuple[Tensor, ...]]:
        """A body for each pair of inputs and outputs, and the tensors that they capture."""
        nodes = [live_nodes(self.nodes, outputs) for _, outputs in sides]
        used = {x for own in nodes for node in own for x in node.operands()}
        used.update(y for _, outputs in sides for y in outputs)
        captures = {value: tensor for value, tensor in self._captures.values() if value in used}
        if any(symbol.was_read for symbol in self._readable):
            for storage in self._captures:
                if isinstance(storage, Symbol) and storage.derived is not None:
                    storage.was_read = True
        pairs = zip(sides, nodes, strict=True)
        bodies = [Graph([*inputs, *captures], own, outputs) for (inputs, outputs), own in pairs]
        return bodies, (*captures.values(),)

    @override
    def value_of(self, tensor: Tensor) -> Value:
        storage = tensor._storage
        if isinstance(storage, Symbol) and storage.owner is self._token:
            return storage.value
        if storage not in self._captures:
            self._captures[storage] = Value(storage.spec), Tensor(storage, self._backend)
        return self._captures[storage][0]

    @override
    def tensor_of(self, value: Value, derived: Storage | None = None) -> Tensor:
        tensor = super().tensor_of(value, derived)
        if derived is not None and isinstance(tensor._storage, Symbol):
            self._readable.append(tensor._storage)
        return tensor

    @override
    def data_of(self, tensor: Tensor) -> Storage | None:
        """To read what follows from a differentiated tensor would drop its gradient."""
        is_watched = any(tensor._storage in each for each in self._watched)
        return None if is_watched else super().data_of(tensor)


def scanned(
    step: Flat,
    carries: Sequence[Tensor],
    xs: Sequence[Tensor],
    length: Length,
    reverse: bool = False,
) -> list[Tensor]:
    """`step(*carries, *rows)` gives the next carries and then its ys. So does this, stacked."""
    trace, rows = BodyTrace(), [Spec(x.shape[1:], x.dtype) for x in xs]
    (body,), captures = trace.closed(trace.traced(step, [*specs_of(carries), *rows]))
    inputs = {"carries": (*carries,), "xs": (*xs,), "captures": captures}
    return _call(SCAN, inputs, {"body": body, "length": length, "reverse": reverse}, body)


def repeated(holds: Callable[..., Tensor], step: Flat, carries: Sequence[Tensor]) -> list[Tensor]:
    """The carries after `step(*carries)` has replaced them for as long as `holds(*carries)`."""
    trace, specs = BodyTrace(), specs_of(carries)
    sides = trace.traced(lambda *given: [holds(*given)], specs), trace.traced(step, specs)
    (condition, body), captures = trace.closed(*sides)
    inputs = {"carries": (*carries,), "captures": captures}
    return _call(WHILE, inputs, {"condition": condition, "body": body}, body)


def branched(predicate: Tensor, if_true: Flat, if_false: Flat) -> list[Tensor]:
    """The results of one of the functions, which take no arguments."""
    trace = BodyTrace()
    (first, second), captures = trace.closed(trace.traced(if_true, ()), trace.traced(if_false, ()))
    inputs = {"predicate": predicate, "captures": captures}
    return _call(COND, inputs, {"if_true": first, "if_false": second}, first)


def called(body: Graph, *tensors: Tensor) -> list[Tensor]:
    """Dispatches its nodes one by one, so that a trace or a transform around it sees them."""
    return Schedule(body, body.nodes).run(tensors)


def specs_of(tensors: Sequence[Tensor]) -> list[Spec[Any]]:
    return [x._storage.spec for x in tensors]


def _call(op: str, inputs: Inputs, attrs: Attrs, body: Graph) -> list[Tensor]:
    return [*as_tuple(dispatch(op, inputs, attrs))] if body.outputs else []
