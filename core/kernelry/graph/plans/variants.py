"""A jitted function's plans for one kind of arguments: one for each state of what it reads.

When a tensor's data changes, there is one more trace, with that tensor as an input from then on.
Any other change is a new state, which gets a trace. If there is one at every call, the function
runs uncompiled until a state comes twice. It always does if it changes objects itself, since a
plan would not repeat that.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

from kernelry.engine.data.dims import Symbols, with_numbers
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.storage import Absent
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak, weakened
from kernelry.engine.errors import TraceError
from kernelry.graph.arguments import OPENED, Arguments
from kernelry.graph.attributes import has_identity
from kernelry.graph.collector import collector_paused
from kernelry.graph.ir import Schedule
from kernelry.graph.optimizer import optimize
from kernelry.graph.plans.free_axes import Lengths, free_plan, has_lengths, with_ints
from kernelry.graph.plans.free_plan import FreePlan, report_trace
from kernelry.graph.python_floats import Runner, plan_with_floats
from kernelry.graph.recording import Recording, record
from kernelry.graph.snapshot import Reach, Snapshot
from kernelry.graph.state import State
from kernelry.graph.trees import Flat, Tree, unflatten
from kernelry.graph.undo import Undo

_MAX_VARIANTS = 8
# Traces in a row that no later call used, and traces in a row that changed an object.
_MAX_MISSES = 8
_MAX_EFFECTS = 3
# The function must be called with its own arguments, uncompiled.
UNCOMPILED: Any = object()


class NeedsOriginals(Exception):
    """The function did not get by with copies of its dataclasses and stand-ins for arrays."""


class JitCall(NamedTuple):
    arguments: Arguments
    # The arguments' tree, made fit to compare, and what a snapshot must compare beside it.
    key: Tree
    statics: list[Any]
    # The objects of which the function gets copies.
    opened: list[Any]
    # If it has free axes.
    lengths: Lengths | None = None


class _Variant(NamedTuple):
    key: Tree
    state: State
    # Places among a snapshot's tensors: those that are inputs, and which of these may change.
    lent: list[int]
    free: set[int]
    plan: Runner | FreePlan
    result: Tree
    weak: list[bool] | None
    returns_lengths: bool

    def takes(self, call: JitCall) -> bool:
        if call.lengths and isinstance(self.plan, FreePlan):
            return self.key == call.key and self.plan.holds(call.lengths.numbers)
        return self.key == call.key

    def fits(self, call: JitCall, now: Snapshot) -> bool:
        changed = self.state.changed_tensors(now)
        return changed is not None and changed <= self.free and self.takes(call)

    def __call__(self, call: JitCall, now: Snapshot) -> Any:
        tensors, plan = call.arguments.tensors, self.plan
        if self.lent:
            tensors = [*tensors, *(now.tensors[i] for i in self.lent)]
        if not isinstance(plan, FreePlan):
            return self._result(plan(tensors))
        numbers = call.lengths.numbers if call.lengths else ()
        result = self._result(plan.run(numbers, tensors)[0])
        return with_ints(plan.symbols, numbers, result) if self.returns_lengths else result

    def _result(self, results: list[Tensor]) -> Any:
        return unflatten(self.result, weakened(results, self.weak) if self.weak else results)


class Variants:
    def __init__(self, f: Callable[..., Any]) -> None:
        self._f = f
        self._reach = Reach()
        self._variants: list[_Variant] = []
        self._latest: tuple[_Variant, list[Any], Snapshot] | None = None
        self._misses = self._effects = 0
        self._last_miss: State | None = None

    def run(self, call: JitCall, lock: AbstractContextManager[Any]) -> Any:
        """The result, or UNCOMPILED."""
        if self._latest:
            variant, statics, now = self._latest
            is_same = variant.takes(call) and all(map(is_, statics, call.statics))
            if is_same and now.guards.hold() and variant.state.has_arrays_of(now):
                self._require_no_aliases(call, now)
                self._misses = 0
                return variant(call, now)
        if self._effects >= _MAX_EFFECTS:
            return UNCOMPILED
        with lock:
            now = Snapshot([self._f, *call.statics], self._reach)
            found = next((v for v in self._variants if v.fits(call, now)), None)
            if not found or not now.is_whole:
                return self._first_run(call) if self._is_worth_tracing(now) else UNCOMPILED
            self._require_no_aliases(call, now)
            self._latest, self._misses = (found, call.statics, now), 0
        return found(call, now)

    def _is_worth_tracing(self, now: Snapshot) -> bool:
        self._misses += 1
        if self._misses <= _MAX_MISSES:
            return True
        last, self._last_miss = self._last_miss, State(now)
        return last is not None and last.holds_for(now)

    @staticmethod
    def _require_no_aliases(call: JitCall, now: Snapshot) -> None:
        """A copy would not be the same object, as a dict's key for one."""
        if call.opened and any(id(x) in now.seen and has_identity(x) for x in call.opened):
            raise NeedsOriginals

    def _first_run(self, call: JitCall) -> Any:
        self._reach, now = self._reach.widened([self._f, *call.statics])
        self._require_no_aliases(call, now)
        if not now.is_whole:
            self._effects = _MAX_EFFECTS
            return UNCOMPILED
        if call.lengths is None:
            return self._compiled(call, now, None, None)
        for variant in self._variants[:1]:
            if isinstance(variant.plan, FreePlan):
                variant.plan.explain(call.lengths.numbers)
        undo, state, symbols = Undo(now), State(now), Symbols()
        try:
            return self._compiled(call, now, symbols, call.lengths.symbolic(symbols, True))
        except Exception as error:
            undo()
            if isinstance(error, NeedsOriginals) or not self._still_holds(state, call):
                raise
            report_trace(f"its lengths cannot be free: {error}".rstrip("."))
        # If the fault is real, this raises it, with the numbers in its message.
        return self._compiled(
            call, now, symbols := Symbols(), call.lengths.symbolic(symbols, False)
        )

    def _compiled(
        self, call: JitCall, now: Snapshot, symbols: Symbols | None, specs: list[Spec] | None
    ) -> Any:
        arguments, state = call.arguments, State(now)
        lent = {i: now.tensors[i].copy() for i in self._changing_tensors(now)}
        recording = self._traced(call, state, Undo(now), [now.tensors[i] for i in lent], specs)
        tensors, graph = [*arguments.tensors, *lent.values()], recording.graph
        if recording.kept or not self._still_holds(state, call):
            self._effects += 1
            bound = symbols or Symbols(), call.lengths.numbers if call.lengths else ()
            results = with_numbers(*bound, Schedule(graph, graph.nodes).run, tensors)
            count = len(recording.weak)
            for x, y in zip(recording.kept, results[count:], strict=True):
                x._storage = y._storage
            result = unflatten(graph._trees[1], weakened(results[:count], recording.weak))
            return with_ints(*bound, result) if symbols and has_lengths(result) else result
        floats = [kind is Weak for kind in arguments.kinds] + [False] * len(lent)
        build = partial(plan_with_floats, given=floats, returned=recording.weak)
        with collector_paused():
            plan = free_plan(graph, symbols, build) if symbols else build(optimize(graph))
        free = {place for i, place in enumerate(lent) if i not in recording.read}
        weak = recording.weak if any(recording.weak) else None
        tree = graph._trees[1]
        returns_lengths = bool(symbols) and has_lengths(unflatten(tree, repeat(None)))
        variant = _Variant(call.key, state, list(lent), free, plan, tree, weak, returns_lengths)
        others = [
            v for v in self._variants if not v.takes(call) or v.state.changed_tensors(now) is None
        ]
        self._variants, self._latest = [variant, *others[: _MAX_VARIANTS - 1]], None
        self._effects = 0
        return variant(call, now)

    def _still_holds(self, state: State, call: JitCall) -> bool:
        return state.holds_for(Snapshot([self._f, *call.statics], self._reach))

    def _traced(
        self, call: JitCall, state: State, undo: Undo, lent: list[Tensor], specs: list[Spec] | None
    ) -> Recording:
        roots = [self._f, *call.statics]

        def reachable(returned: list[Any]) -> list[Tensor]:
            # All attributes, since one that is only written would be left without data too.
            everything = Snapshot([*roots, *returned], self._reach._replace(reflects=True))
            return [*everything.tensors, *Snapshot(roots, self._reach).tensors]

        try:
            f = self._on_copies if call.opened else self._called
            return record(
                f, call.arguments, exact=True, specs=specs, lent=lent, reachable=reachable
            )
        except Exception as error:
            has_stand_ins = not {Tensor, Weak}.issuperset(call.arguments.kinds)
            if not call.opened and not has_stand_ins:
                raise
            undo()
            if self._still_holds(state, call):
                raise NeedsOriginals from error
            if not has_stand_ins and not isinstance(error, NeedsOriginals):
                raise
            # To run it again would repeat what it has done so far.
            raise TraceError(
                "jit: the function changes state that cannot be restored, such as a random "
                "generator's, and it also changes a dataclass that it was given or uses another "
                "library's array as more than data. Return the new values and assign them outside "
                "it, and convert such an array with kr.asarray."
            ) from error

    def _called(self, args: Any, kwargs: Any) -> Any:
        return self._f(*args, **kwargs)

    def _on_copies(self, args: Any, kwargs: Any) -> Any:
        copies = Flat(OPENED._replace(items=lambda _: False), (args, kwargs)).opened
        before = State(Snapshot(copies, self._reach))
        result = self._f(*args, **kwargs)
        if not before.holds_for(Snapshot(copies, self._reach)):
            raise NeedsOriginals
        return result

    def _changing_tensors(self, now: Snapshot) -> list[int]:
        places: set[int] = set()
        for variant in self._variants:
            if (changed := variant.state.changed_tensors(now)) is not None:
                places.update(changed, variant.lent)
        return [i for i in sorted(places) if _can_lend(now.tensors[i], now)]


def _can_lend(x: Tensor, now: Snapshot) -> bool:
    return type(x) is Tensor and not isinstance(x._storage, Absent) and id(x) not in now.constants
