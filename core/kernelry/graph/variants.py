"""A jitted function's plans for one kind of arguments: one for each state of the objects it reads.

What has changed                      What happens
a tensor's data                       one more trace, with that tensor as an input from then on
anything else, such as a number       a trace for the new state
something at every call               the function runs uncompiled until a state comes twice
the function itself changes objects   it runs uncompiled, since a plan would not repeat that
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from kernelry.engine.storage import Absent
from kernelry.engine.tensor import Tensor
from kernelry.engine.weak import Weak, weakened
from kernelry.graph.arguments import Arguments
from kernelry.graph.collector import collector_paused
from kernelry.graph.ir import Schedule
from kernelry.graph.optimizer import optimize
from kernelry.graph.python_floats import Runner, plan_with_floats
from kernelry.graph.reach import Reach
from kernelry.graph.recording import Recording, record
from kernelry.graph.snapshot import Snapshot, State
from kernelry.graph.statics import has_opaque_parts, objects_in
from kernelry.graph.trees import Leaves, Tree, is_record, unflatten

_MAX_VARIANTS = 8
# Traces in a row that no later call used, and traces in a row that changed an object.
_MAX_MISSES = 8
_MAX_EFFECTS = 3
# The function must be called with its own arguments, uncompiled.
UNCOMPILED: Any = object()
_RECORDS = Leaves(is_record)


class _Variant(NamedTuple):
    tree: Tree
    state: State
    # Places among a snapshot's tensors: those that are inputs, and which of these may change.
    lent: list[int]
    free: set[int]
    run: Runner
    result: Tree
    weak: list[bool] | None

    def fits(self, tree: Tree, now: Snapshot) -> bool:
        changed = self.state.changed_tensors(now)
        return changed is not None and changed <= self.free and tree == self.tree

    def __call__(self, tensors: list[Tensor], now: Snapshot | None) -> Any:
        if now and self.lent:
            tensors = [*tensors, *(now.tensors[i] for i in self.lent)]
        results = self.run(tensors)
        return unflatten(self.result, weakened(results, self.weak) if self.weak else results)


class _CopyChanged(Exception):
    """The function assigned to a dataclass, of which it only had a copy."""


class Variants:
    def __init__(self, f: Callable[..., Any]) -> None:
        self._f = f
        self._reach = Reach()
        self._variants: list[_Variant] = []
        # The only variant, if it reads no objects.
        self._fixed: _Variant | None = None
        self._misses = self._effects = 0
        self._last_miss: State | None = None

    def call(self, arguments: Arguments, tree: Tree, lock: AbstractContextManager[Any]) -> Any:
        """The result, or UNCOMPILED. `tree` is that of the arguments, made fit to compare."""
        if (fixed := self._fixed) and fixed.tree == tree:
            return fixed(arguments.tensors, None)
        if self._effects >= _MAX_EFFECTS:
            return UNCOMPILED
        objects = objects_in(arguments.tree)
        now = self._reach.snapshot([*objects, *self._reach.objects])
        if not (variant := self._fitting(tree, now)):
            with lock:
                now = self._reach.snapshot([*objects, *self._reach.objects])
                if not (variant := self._fitting(tree, now)):
                    if not self._is_worth_tracing(now):
                        return UNCOMPILED
                    return self._first_call(arguments, tree, objects)
        self._misses = 0
        return variant(arguments.tensors, now)

    def _fitting(self, tree: Tree, now: Snapshot) -> _Variant | None:
        return next((v for v in self._variants if now.is_whole and v.fits(tree, now)), None)

    def _is_worth_tracing(self, now: Snapshot) -> bool:
        self._misses += 1
        if not now.is_whole or self._misses <= _MAX_MISSES:
            return now.is_whole
        last, self._last_miss = self._last_miss, State(now)
        return last is not None and last.holds_for(now)

    def _first_call(self, arguments: Arguments, tree: Tree, objects: Sequence[Any]) -> Any:
        self._reach = Reach.of(self._f, objects, self._reach)
        now = self._reach.snapshot([*objects, *self._reach.objects])
        if not now.is_whole:
            return UNCOMPILED
        try:
            recording, lent, state = self._traced(arguments, objects, now)
        except Exception as error:
            # Such an argument may be more than its arrays, and the function may need the rest.
            if not isinstance(error, _CopyChanged) and not has_opaque_parts(arguments):
                raise
            self._effects = _MAX_EFFECTS
            return UNCOMPILED
        tensors, graph = [*arguments.tensors, *lent.values()], recording.graph
        if state is None:
            self._effects += 1
            results = Schedule(graph, graph.nodes).run(tensors)
            count = len(recording.weak)
            for x, y in zip(recording.kept, results[count:], strict=True):
                x._storage = y._storage
            return unflatten(graph._trees[1], weakened(results[:count], recording.weak))
        floats = [kind is Weak for kind in arguments.kinds] + [False] * len(lent)
        with collector_paused():
            run = plan_with_floats(optimize(graph), floats, recording.weak)
        free = {place for i, place in enumerate(lent) if i not in recording.read}
        weak = recording.weak if any(recording.weak) else None
        variant = _Variant(tree, state, list(lent), free, run, graph._trees[1], weak)
        others = [
            v for v in self._variants if v.tree != tree or v.state.changed_tensors(now) is None
        ]
        self._variants, self._effects = [variant, *others[: _MAX_VARIANTS - 1]], 0
        self._fixed = None if objects or self._reach.objects else variant
        return variant._replace(lent=[])(tensors, None)

    def _traced(
        self, arguments: Arguments, objects: Sequence[Any], now: Snapshot
    ) -> tuple[Recording, dict[int, Tensor], State | None]:
        """Also the tensors that became inputs, and the state, unless the function changed that."""
        reach, before = self._reach, State(now)
        roots = [*objects, *reach.objects]

        def reachable(result: Tree) -> list[Tensor]:
            # All attributes, since one that is only written would be left without data too.
            everything = Snapshot([*objects_in(result), *roots], reach.names, reflects=True)
            return [*everything.tensors, *reach.snapshot(roots).tensors]

        copies = {i: now.tensors[i].copy() for i in self._changing_tensors(now)}
        lent = [now.tensors[i] for i in copies]
        recording = record(self._checked, arguments, exact=True, lent=lent, reachable=reachable)
        is_pure = not recording.kept and before.holds_for(reach.snapshot(roots))
        return recording, copies, before if is_pure else None

    def _changing_tensors(self, now: Snapshot) -> list[int]:
        places: set[int] = set()
        for variant in self._variants:
            if (changed := variant.state.changed_tensors(now)) is not None:
                places.update(changed, variant.lent)
        return [i for i in sorted(places) if self._can_lend(now.tensors[i])]

    def _can_lend(self, x: Tensor) -> bool:
        has_data = not isinstance(x._storage, Absent)
        return type(x) is Tensor and has_data and id(x) not in self._reach.constants

    def _checked(self, args: Any, kwargs: Any) -> Any:
        records = _RECORDS.flatten((args, kwargs))[0]
        before = State(self._reach.snapshot(records))
        result = self._f(*args, **kwargs)
        if not before.holds_for(self._reach.snapshot(records)):
            raise _CopyChanged
        return result
