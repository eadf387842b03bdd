"""Tracing a Python function: its arguments, its results, and the tensors that outlive it."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import ref

from typing_extensions import override

from kernelry.engine.data.conversion import StandIn, as_tensor
from kernelry.engine.data.spec import Inputs, Spec, map_inputs
from kernelry.engine.data.storage import Absent, Storage
from kernelry.engine.data.tensor import Tensor, assignments
from kernelry.engine.data.weak import Weak, exact_of
from kernelry.engine.errors import TraceError
from kernelry.engine.execution.routing import Request
from kernelry.engine.execution.scope import current_scope
from kernelry.graph import constants
from kernelry.graph.arguments import ARGUMENTS, RESULTS, Arguments
from kernelry.graph.ir import Graph, Value
from kernelry.graph.rewriting import live_nodes
from kernelry.graph.tracing import Symbol, Trace
from kernelry.graph.trees import Flat

_Log = list[tuple[ref[Tensor], Storage]]


def trace(f: Callable[..., Any], *example_inputs: Any) -> Graph:
    """The graph of `f` for arguments like these. Arrays that `f` closes over are constants."""
    arguments = Arguments.of("trace", *ARGUMENTS.flatten(example_inputs))
    return record(f, arguments, exact=False).graph


class Recording(NamedTuple):
    """The graph's inputs end with the `lent` tensors, and its outputs with the `kept` ones."""

    graph: Graph
    # Which results are Python numbers.
    weak: list[bool]
    # The places among `lent` of those whose data Python has read, so that it is not free after all.
    read: set[int]
    # Traced tensors that the function left in objects. They have no data yet.
    kept: list[Tensor]


def record(
    f: Callable[..., Any],
    arguments: Arguments,
    *,
    exact: bool,
    specs: Sequence[Spec] | None = None,
    lent: Sequence[Tensor] = (),
    reachable: Callable[[list[Any]], Iterable[Tensor]] = lambda statics: (),
) -> Recording:
    """`lent` are tensors that `f` finds by itself, and that are to be inputs all the same.

    `reachable` lists the tensors in objects once `f` has returned, given the result's static parts.
    If `exact`, a result that is a Python number keeps its digits. `specs` replace the arguments'.
    """
    trace = _FunctionTrace()
    specs = specs or [x._storage.spec for x in arguments.tensors]
    inputs = [*map(Value, specs), *(Value(x._storage.spec) for x in lent)]
    count = len(arguments.tensors)
    with leaving_outer_tensors_alone("jit") as log:
        with _lending(trace, lent, inputs[count:]), trace.recording():
            given = arguments.holding([trace.tensor_of(value) for value in inputs[:count]])
            flat = Flat(RESULTS, f(*given))
            for static in flat.statics:
                if type(static) is StandIn:  # the caller expects the array itself
                    static._refuse()
            # Copies, since a result may be a lent tensor, which is about to be given back.
            results = [as_tensor("trace", y).copy() for y in flat.leaves]
        weak = [exact and type(y) is Weak for y in results]
        outputs = [trace.value_of(exact_of(y) if exact else y) for y in results]
        found = [x for y in reachable(flat.statics) for x in (y, getattr(y, "exact", None))]
        kept = [x for x in found if x is not None and trace.owns(x)]
        outputs += map(trace.value_of, kept)
        result_tree = flat.tree
        del given, flat
        spared = set(map(id, kept))
        log[:] = [entry for entry in log if id(entry[0]()) not in spared]
    sources = trace.sources_of_reads()
    read = {i for i, value in enumerate(inputs[count:]) if value in sources}
    graph = Graph(inputs, trace.nodes, outputs, (arguments.tree, result_tree))
    return Recording(graph, weak, read, kept)


class _FunctionTrace(Trace):
    """Graphs for different shapes share the weights that a function closes over."""

    def __init__(self) -> None:
        super().__init__()
        self._readable: list[Symbol] = []

    @override
    def call(self, request: Request, inputs: Inputs) -> Sequence[Tensor]:
        shared = map_inputs(lambda x: Tensor(constants.shared_copy(x._storage), x.device), inputs)
        return super().call(request, shared)

    @override
    def tensor_of(self, value: Value, derived: Storage | None = None) -> Tensor:
        tensor = super().tensor_of(value, derived)
        if derived is not None and isinstance(tensor._storage, Symbol):
            self._readable.append(tensor._storage)
        return tensor

    def owns(self, tensor: Tensor) -> bool:
        return isinstance(tensor._storage, Symbol) and tensor._storage.owner is self._token

    def sources_of_reads(self) -> set[Value]:
        """The values whose data has reached Python."""
        read = [symbol.value for symbol in self._readable if symbol.was_read]
        return {*read, *(x for node in live_nodes(self.nodes, read) for x in node.operands())}


@contextmanager
def _lending(trace: Trace, tensors: Sequence[Tensor], values: Sequence[Value]) -> Iterator[None]:
    """Each tensor stands for an input meanwhile. It stays readable, for other threads too."""
    before = [x._storage for x in tensors]
    symbols = [trace.tensor_of(*pair)._storage for pair in zip(values, before, strict=True)]
    is_done = False
    try:
        for x, symbol in zip(tensors, symbols, strict=True):
            x._storage = symbol
        yield
        is_done = True
    finally:
        for x, storage, symbol in zip(tensors, before, symbols, strict=True):
            if x._storage is symbol or not is_done:
                x._storage = storage


@contextmanager
def leaving_outer_tensors_alone(op: str) -> Iterator[_Log]:
    """Undoes and refuses assignments to tensors that outlive the trace: a plan repeats none."""
    log: _Log = []
    # A tensor from outside has data, or stands in for some in a trace or a vmap around this one.
    around = [getattr(each, "__self__", each) for each in current_scope().interceptors]
    owners = [each._token if isinstance(each, Trace) else each for each in around]

    def note(x: Tensor) -> None:
        if not isinstance(x._storage, Absent) or getattr(x._storage, "owner", None) in owners:
            log.append((ref(x), x._storage))

    token = assignments.set(note)
    try:
        yield log
        if any(tensor() is not None for tensor, _ in log):
            gc.collect()  # the function's own tensor may only be caught in a cycle
    finally:
        assignments.reset(token)
        outer = [(x, storage) for tensor, storage in log if (x := tensor()) is not None]
        for x, storage in reversed(outer):
            x._storage = storage
    if outer:
        raise TraceError(
            f"{op}: the function assigns to a {outer[0][1].spec} tensor from outside it, which "
            "later calls would not repeat. Pass the tensor in, and return its new value."
        )
