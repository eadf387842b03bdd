"""Tracing a model into stages: one graph, or more where a shape depends on the inputs' values.

    mask = Greater(x, 0)        stage 1: x -> (count, mask)
    at = NonZero(mask)          reads count, which becomes a symbol like the inputs' lengths
    y = Mul(at, 2)              stage 2, for any count over 1: mask -> y

When an importer reads a traced tensor, the graph so far becomes a stage, and runs. Its results are
that tensor and the others that Python still holds. A few integers become symbols, and any other
data a constant, for which alone the next stage holds. PyTorch calls this a graph break.

A later call goes from stage to stage while their guards hold. Where none does, the model is traced
from its start, with the answers so far, and only the remaining stages are built.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from typing_extensions import override

from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.dims import Numbers, Symbols, map_dims
from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.storage import Absent, Storage
from kernelry.engine.data.tables import LONGEST_SHAPE, shape_tensor
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import TraceError
from kernelry.engine.execution.scope import changed, current_scope
from kernelry.formats.containers import Layout, flattened, regrouped
from kernelry.formats.program import Program, applied
from kernelry.graph.ir import Graph, Value
from kernelry.graph.plans.free_plan import FreePlan
from kernelry.graph.rewriting import live_nodes
from kernelry.graph.tracing import DataNeeded, Symbol, Trace

# After so many reads in one step, such as a loop, all that the step holds is read at once.
_MOST_READS = 8


class Break(NamedTuple):
    """A stage's results are the tensors that are `read`, and then the `live` ones, by number."""

    read: list[int]
    live: list[int]
    as_lengths: bool
    label: str

    def answers(self, results: list[Tensor]) -> list[Array]:
        try:
            # Through NumPy, so that a tensor which is being differentiated is refused.
            return [np.array(x) for x in results[: len(self.read)]]
        except DataNeeded as error:
            error.args = (
                f"The model takes a shape from its inputs' values, at {self.label}, "
                "and a traced tensor has none. Call it outside jit, or make that input static.",
            )
            raise
        except TraceError as error:
            if any(isinstance(x._storage, Absent) for x in results[: len(self.read)]):
                raise TraceError(
                    "vmap: the model takes a shape or a count of steps from its inputs' values, "
                    f"at {self.label}, and those differ between examples. Call it on each example, "
                    "or pass that input with None in in_axes."
                ) from error
            raise TraceError(
                f"grad: {self.label} reads a value that is being differentiated, "
                "and the rest of the model would treat it as a constant and drop its gradient. "
                "Differentiate only by inputs that this node does not depend on."
            ) from error


@dataclass(frozen=True, eq=False)
class Stage:
    plan: FreePlan
    # None for the last.
    ends_at: Break | None
    # For each of the inputs' lengths, the key of its symbol. None if nothing could be free.
    keys: Sequence[Hashable] | None
    # Of the last one's results, if there are sequences or optionals among them.
    layout: Layout | None = None


class Run:
    """One call of a model, as far as it has come."""

    def __init__(self, key: Hashable, numbers: Numbers, tensors: list[Tensor]) -> None:
        # The next stage is one of those under this key that holds for these numbers.
        self.key, self.numbers, self.tensors = key, numbers, tensors
        self.path: list[tuple[Stage, list[Array]]] = []
        self.unshared: Sequence[bool] | None = None

    def through(self, stage: Stage) -> None:
        results, unshared = stage.plan.run(self.numbers, self.tensors)
        if (end := stage.ends_at) is None:
            if stage.layout is not None:
                results, unshared = regrouped(results, stage.layout), [False] * len(stage.layout)
            self.tensors, self.unshared = results, unshared
            return
        answers, self.label = end.answers(results), end.label
        self.path.append((stage, answers))
        self.tensors = results[len(end.read) :]
        if end.as_lengths:
            self.key, self.numbers = stage, (*self.numbers, *answers[0].ravel().tolist())
        else:
            self.key = stage, *(answer.tobytes() for answer in answers)


class _Failure(Exception):
    """Carries an earlier stage's error past the step that reads, which is not at fault."""


class StageTrace(Trace):
    """`stop(graph, where)` makes a stage and runs it. The `earlier` ones have run already."""

    def __init__(
        self,
        symbols: Symbols,
        frees_counts: bool,
        stop: Callable[[Graph, Break], list[Array]],
        earlier: Sequence[tuple[Stage, list[Array]]] = (),
    ) -> None:
        super().__init__()
        self._symbols, self._frees_counts, self._stop = symbols, frees_counts, stop
        self._earlier, self._outer = iter(earlier), current_scope().interceptors
        # The tensors without data that Python holds, by number, and the values that have data.
        self._live, self._numbers = WeakValueDictionary[int, Symbol](), count()
        self._derived: set[Value] = set()
        self.layout: Layout | None = None

    @override
    def tensor_of(self, value: Value, derived: Storage | None = None) -> Tensor:
        tensor = super().tensor_of(value, derived)
        if derived is not None:
            self._derived.add(value)
        elif isinstance(tensor._storage, Symbol):
            self._live[next(self._numbers)] = tensor._storage
        return tensor

    def last_graph(
        self,
        program: Program,
        inputs: Mapping[str, Value],
        wanted: Sequence[str],
        grouped: tuple[Sequence[str], Layout] | None = None,
    ) -> Graph:
        """If the `inputs` are parts of sequences or optionals, `grouped` has the whole ones."""
        outputs = program.values_of(wanted)
        self._inputs, self._token.provide = [*inputs.values()], self._provide
        names, given = [*inputs], [*map(self.tensor_of, self._inputs)]
        if grouped is not None:
            names, given = [*grouped[0]], regrouped(given, grouped[1])
        values = {**program.weights, **dict(zip(names, given, strict=True))}
        del given  # an input that is still held would pass through every stage
        try:
            with self.recording():
                for step in applied(program.steps_for(outputs), values, set(outputs)):
                    self._symbols.asker, self._reads = step.label, 0
                    # What tells the step's own tensors from the others.
                    self._own: tuple[int, Any] = (
                        next(self._numbers),
                        {id(getattr(values[x], "_storage", None)) for x in step.inputs if x},
                    )
        except _Failure as failure:
            raise failure.args[0] from failure.args[0].__cause__
        finally:
            self._token.provide = None
        results, self.layout = flattened(outputs, [values[name] for name in outputs])
        return self._graph([*map(self.value_of, results)])

    def _graph(self, results: list[Value]) -> Graph:
        return Graph(self._inputs, live_nodes(self.nodes, results), results)

    def _provide(self, wanted: Symbol, as_lengths: bool) -> None:
        held, label = dict(self._live), self._symbols.asker
        if stage_and_answers := next(self._earlier, None):
            stage, answers = stage_and_answers
            end = stage.ends_at
            assert end
        else:
            end = self._break_at(wanted, as_lengths, held)
            try:
                with changed(interceptors=self._outer):
                    answers = self._stop(
                        self._graph([held[i].value for i in end.read + end.live]), end
                    )
            except Exception as error:
                raise _Failure(error) from None
        self._symbols.asker = label
        for number, answer in zip(end.read, answers, strict=True):
            data = borrow("run", answer)
            if end.as_lengths:
                items = (
                    self._symbols.add(f"a count at {label}", n) for n in answer.ravel().tolist()
                )
                data = shape_tensor((*items,), answer.dtype, answer.shape)
            if symbol := self._live.pop(number, None):
                symbol.value, symbol.derived = self.value_of(data), data._storage
        # What only a cycle held in an earlier trace is gone in this one, and is not used again.
        self._inputs = [
            held[i].value if i in held else Value(Spec((), np.dtype(bool))) for i in end.live
        ]
        self._live = WeakValueDictionary({i: held[i] for i in end.live if i in held})
        self.nodes[:] = [node for node in self.nodes if node.output in self._derived]
        self._reads += 1

    def _break_at(self, wanted: Symbol, as_lengths: bool, held: dict[int, Symbol]) -> Break:
        first, given = self._own
        # Under a transform, such as grad, only what is wanted may be read.
        is_late = self._reads >= _MOST_READS and not self._outer
        read = [
            i for i, x in held.items() if x is wanted or (is_late and (i > first or id(x) in given))
        ]
        for number in read:
            map_dims(int, held[number].spec.shape)  # an answer has one shape
        is_short = wanted.spec.dtype.kind in "iu" and wanted.spec.size <= LONGEST_SHAPE
        as_lengths = as_lengths and self._frees_counts and not is_late and is_short
        return Break(read, [i for i in held if i not in read], as_lengths, self._symbols.asker)
